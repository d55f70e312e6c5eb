"""Memory descriptors: a shape, a type and a layout, without data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from copy import copy
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.tags import Blocks, format_tag, parse_tag
from dnnjit.core.view import MAX_RANK, Buffer, Shape, View, round_up


def _whole_numbers(name: str, given: object, rank: int | None = None, optional: bool = False) -> tuple[Any, ...]:
    if (
        isinstance(given, list | tuple)
        and (len(given) <= MAX_RANK if rank is None else len(given) == rank)
        and all((optional and n is None) or (isinstance(n, Integral) and 0 <= int(n) < 2**62) for n in given)
    ):
        return tuple(None if n is None else int(n) for n in given)
    count = f"up to {MAX_RANK}" if rank is None else rank
    raise InvalidArguments(f"Desc: {name} is {shown(given)}; use {count} whole numbers, none negative")


class Desc:
    """`layout` is strides in elements, a oneDNN tag, "any", or None for row-major. A dimension of None varies.

    >>> import dnnjit as dj
    >>> desc = dj.Desc((1, 3, 2, 2), "f32", "nChw8c")
    >>> desc.padded_shape, desc.nbytes
    ((1, 8, 2, 2), 128)
    """

    shape: tuple[Any, ...]
    offset: int  # elements before the first

    def __init__(self, shape: Sequence[int | None], dtype: object, layout: str | Sequence[int] | None = None) -> None:
        self.shape, self.offset = _whole_numbers("shape", shape, optional=True), 0
        self._type, rank = as_dtype(dtype), len(self.shape)
        self._order: Shape = tuple(range(rank))
        self._blocks: Blocks = ()
        self._strides: Shape | None = None  # of whole blocks; None where they follow from the order
        self.is_any = isinstance(layout, str) and layout == "any"
        if isinstance(layout, str) and not self.is_any:
            self._order, self._blocks = parse_tag(layout, rank)
        elif layout is not None and not self.is_any:
            self._strides = strides = _whole_numbers("layout", layout, rank)
            self._order = tuple(sorted(range(rank), key=lambda axis: -strides[axis]))

    @property
    def dtype(self) -> np.dtype:
        return self._type.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocks)

    @property
    def is_complete(self) -> bool:
        """Whether it says where every element lies."""
        return not self.is_any and None not in self.shape

    @property
    def tag(self) -> str:
        return "any" if self.is_any else format_tag(self._order, self._blocks)

    def _block(self, axis: int) -> int:
        return prod(size for owner, size in self._blocks if owner == axis)

    @property
    def padded_shape(self) -> tuple[Any, ...]:
        return tuple(n and round_up(n, self._block(axis)) for axis, n in enumerate(self.shape))

    @property
    def strides(self) -> Shape | None:
        """In elements. None where strides cannot express the layout, or it is not known yet."""
        return self._outer_strides() if self.is_complete and not self._blocks else None

    def _outer_strides(self) -> Shape:
        if not self.is_complete:
            raise InvalidArguments(f"{self} has no size yet; give it every dimension and a layout")
        if self._strides is not None:
            return self._strides
        strides, step = [0] * self.ndim, prod(size for _, size in self._blocks)
        for axis in reversed(self._order):
            strides[axis] = step
            step *= max(1, self.padded_shape[axis] // self._block(axis))
        return tuple(strides)

    @property
    def digits(self) -> list[Shape]:
        """For each axis, the extents of its digits: the whole blocks, then each inner block."""
        return [
            (n // self._block(axis), *(size for owner, size in self._blocks if owner == axis))
            for axis, n in enumerate(self.padded_shape)
        ]

    def physical(self) -> View:
        """A fresh buffer, with an axis for each of `digits`."""
        sizes, strides = [size for _, size in self._blocks], []
        for axis, outer in enumerate(self._outer_strides()):
            strides += [outer, *(prod(sizes[i + 1 :]) for i, (owner, _) in enumerate(self._blocks) if owner == axis)]
        shape, size = tuple(n for digits in self.digits for n in digits), self._type.size
        elements = prod(shape) and self.offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
        return View(Buffer(elements * size), self._type, shape, tuple(s * size for s in strides), self.offset * size)

    @property
    def nbytes(self) -> int:
        nbytes = self.physical().buffer.nbytes
        return (nbytes + 1) // 2 if self._type.bits == 4 else nbytes

    def _with(self, **changes: object) -> Desc:
        changed = copy(self)
        vars(changed).update(changes)
        return changed

    def resolved(self, shape: Sequence[int]) -> Desc:
        """With its run-time dimensions taken from `shape`."""
        shape = _whole_numbers("shape", shape)
        if len(shape) != self.ndim or any(own not in (None, n) for own, n in zip(self.shape, shape)):
            raise InvalidArguments(f"the shape is {tuple(shape)}, but its Desc has {self.shape}")
        return self._with(shape=tuple(shape))

    def sub_memory(self, shape: Sequence[int], offsets: Sequence[int]) -> Desc:
        """A sub-array of this layout, for a `Memory` over the same buffer. It must not cut through a block."""
        strides = self._outer_strides()
        shape, offsets = _whole_numbers("shape", shape, self.ndim), _whole_numbers("offsets", offsets, self.ndim)
        for axis, (n, start, whole) in enumerate(zip(shape, offsets, self.shape)):
            block = self._block(axis)
            if start + n > whole or start % block or (n % block and start + n < whole):
                where = f"on blocks of {block} " * (block > 1)
                span = f"axis {axis} runs {start} to {start + n}"
                raise InvalidArguments(f"sub_memory: {span}; keep it {where}within {whole}")
        shift = sum(start // self._block(axis) * strides[axis] for axis, start in enumerate(offsets))
        return self._with(shape=shape, offset=self.offset + shift, _strides=strides)

    def permute(self, axes: Sequence[int]) -> Desc:
        """The same memory, where the new axis i is the old `axes[i]`, as in `np.transpose`."""
        axes = _whole_numbers("axes", axes, self.ndim)
        if sorted(axes) != list(range(self.ndim)):
            raise InvalidArguments(f"permute: axes is {axes}; name each of 0 to {self.ndim - 1} once")
        return self._with(
            shape=tuple(self.shape[axis] for axis in axes),
            _order=tuple(map(axes.index, self._order)),
            _blocks=tuple((axes.index(axis), size) for axis, size in self._blocks),
            _strides=self._strides and tuple(self._strides[axis] for axis in axes),
        )

    def reshape(self, shape: Sequence[int]) -> Desc:
        """The same memory in another shape. Axes that are joined must be adjacent in memory, and blocked ones stay."""
        shape, old = _whole_numbers("shape", shape), View(Buffer(), self._type, self.shape, self._outer_strides())
        problem = InvalidArguments(f"reshape: {self} cannot become {shape} without a copy; use reorder first")
        if prod(shape) != old.size:
            raise InvalidArguments(f"reshape: {self.shape} has {old.size} elements, but {shape} has {prod(shape)}")
        if not old.size:
            return Desc(shape, self._type)
        strides, moved, i, j = [1] * len(shape), {}, 0, 0
        while i < self.ndim:  # the shortest runs of old and of new axes that hold as many elements
            if self.shape[i] == 1 and self._block(i) == 1:
                i += 1
                continue
            while j < len(shape) and shape[j] == 1 != self.shape[i]:
                j += 1
            stop, end = i + 1, j + 1
            while (have := prod(self.shape[i:stop])) != (want := prod(shape[j:end])):
                stop, end = (stop + 1, end) if have < want else (stop, end + 1)
            joined, blocked = old.merge(i, stop), any(self._block(axis) > 1 for axis in range(i, stop))
            if joined is None or end > len(shape) or (blocked and (stop - i, end - j) != (1, 1)):
                raise problem
            strides[j:end] = joined.split(i, *shape[j:end]).strides[i : i + end - j]
            moved[i], i, j = j, stop, end
        blocks = tuple((moved[axis], size) for axis, size in self._blocks if size > 1)
        return Desc(shape, self._type, strides)._with(offset=self.offset, _blocks=blocks)

    @property
    def _key(self) -> Hashable:
        if not self.is_complete:
            return self.shape, self._type.name, self.tag, self._strides
        view = self.physical()
        strides = tuple(stride if n > 1 else 0 for n, stride in zip(view.shape, view.strides))
        return self.shape, self._type.name, view.shape, strides, self.offset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Desc) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        layout = self._strides if self._strides is not None and not self._blocks else self.tag
        return f"Desc({self.shape}, {self._type.name!r}, {layout!r})"

    def __reduce__(self) -> Reduced:
        # Only public terms are stored, so that a pickle does not depend on the fields above.
        state = {"strides": self._strides, "offset": self.offset}
        return *as_call("Desc", self.shape, self._type.name, self.tag or None), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._strides, self.offset = state["strides"], state["offset"]
