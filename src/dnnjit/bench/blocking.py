"""Blocked layouts, built and read from the tag alone. Nothing here uses the library's own code."""

import math

import numpy as np

from dnnjit.bench.call import PADDING, Call, place
from dnnjit.bench.dtypes import is_nibble, pack_nibbles, unpack_nibbles
from dnnjit.bench.syntax.tags import Tag

DIRT = 7  # the bits in padding that has yet to be cleared; they fit in a nibble


class BlockedCopy:
    """The bytes of an array in a blocked layout, with zeros in the padding.

    Each dimension is padded and split into a count and its blocks. Memory holds the counts in the order of the
    tag's letters, and inside them the blocks in the order of the tag's suffix.
    """

    def __init__(self, values: np.ndarray, tag: Tag) -> None:
        self.values, self.tag = values, tag
        parts: list[tuple[int, int]] = []  # (position in memory, extent), in logical order
        padded_shape, order = [], tag.order(values.ndim)
        for axis, size in enumerate(values.shape):
            blocks = [(values.ndim + at, block) for at, (block, owner) in enumerate(tag.blocks) if owner == axis]
            whole_block = math.prod(block for _, block in blocks)
            count = -(-size // whole_block)
            parts += [(order.index(axis), count), *blocks]
            padded_shape.append(count * whole_block)
        self._parts, self._padded_shape = parts, padded_shape
        self._inside = tuple(map(slice, values.shape))
        self._bits = np.dtype(f"u{values.itemsize}")
        self.buffer = place(self._encode(0))

    def _encode(self, padding: int) -> np.ndarray:
        padded = np.full(self._padded_shape, padding, self._bits)
        padded[self._inside] = self.values.view(self._bits)
        positions, extents = zip(*self._parts)
        flat = padded.reshape(extents).transpose(np.argsort(positions)).ravel()
        return pack_nibbles(flat) if is_nibble(self.values.dtype) else flat.view(np.uint8)

    def soil_padding(self) -> None:
        self.buffer[...] = self._encode(DIRT)

    def read_back(self) -> int:
        """Copies the buffer's values to the array, and counts the elements of padding that are not zero."""
        flat = unpack_nibbles(self.buffer) if is_nibble(self.values.dtype) else self.buffer.view(self._bits)
        stored = flat[: math.prod(self._padded_shape)].reshape([extent for _, extent in sorted(self._parts)])
        padded = stored.transpose([position for position, _ in self._parts]).reshape(self._padded_shape)
        self.values.view(self._bits)[...] = padded[self._inside]
        return int(np.count_nonzero(padded) - np.count_nonzero(padded[self._inside]))


class BlockedCopies:
    """The blocked copies that take the place of a call's arrays while it runs."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.by_id = {id(values): BlockedCopy(values, tag) for values, tag in call.blocked}
        self.outputs = [copy for array in call.written().values() if (copy := self.by_id.get(id(array)))]

    def soil_outputs(self) -> None:
        """An output that is also an operand keeps its zeros, on which an implementation may rely."""
        for copy in self.outputs:
            if not any(copy.values is operand.values for operand in self.call.given):
                copy.soil_padding()

    def written(self) -> dict[str, np.ndarray]:
        dirt = [copy.read_back() for copy in self.outputs]
        return self.call.written() | ({PADDING: np.array([sum(dirt)], np.int64)} if dirt else {})
