"""Strided views of buffers: the operands of every operation while it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from dnnjit.core.dtypes import DType, as_dtype

Shape = tuple[int, ...]
MAX_RANK = 12


@dataclass(eq=False)
class Buffer:
    """Memory that a program names: an argument, a result, a temporary or a constant."""

    nbytes: int = 0
    constant: Any = None  # the `Packed` constant that this buffer holds
    blocked: Any = None  # for a logical view: the `Blocked` or `Nibbles` memory behind it
    is_in_place: bool = False  # whether this result lies on an input, under another buffer's name
    is_storage_only: bool = False  # whether a front end chose this temporary's type, and asks for no conversion to it


@dataclass(frozen=True)
class View:
    """Element `index` lies `offset + index . strides` bytes into `buffer`."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(array: np.ndarray) -> View:
        """A view with an array's type and layout, of a buffer that starts at its first element."""
        strides = tuple(0 if n == 1 else stride for n, stride in zip(array.shape, array.strides))
        return View(Buffer(), as_dtype(array.dtype, "an array"), array.shape, strides)

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """A fresh buffer. `order` lists the axes from the outermost to the innermost."""
        strides, step = [0] * len(shape), dtype.size
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return View(Buffer(prod(shape) * dtype.size), dtype, tuple(shape), tuple(strides))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def element_strides(self) -> Shape:
        return tuple(stride // self.dtype.size for stride in self.strides)

    @property
    def bounds(self) -> tuple[int, int]:
        """In its buffer: the first byte that it reaches, and the end. It must have elements."""
        low, high = reach(self.shape, self.strides)
        return self.offset + low, self.offset + high + self.dtype.size

    @property
    def order(self) -> Shape:
        """The axes from the longest stride to the shortest. Broadcast axes and those of size 1 keep their place."""
        moving = [i for i in range(self.rank) if self.shape[i] > 1 and self.strides[i]]
        ranked = iter(sorted(moving, key=lambda i: -abs(self.strides[i])))
        return tuple(next(ranked) if i in moving else i for i in range(self.rank))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a run of memory that starts at the first."""
        flat = self.permute(self.order).merge(0, self.rank)
        return flat is not None and (self.size <= 1 or flat.strides[0] == self.dtype.size)

    @property
    def overlaps_itself(self) -> bool:
        """False where each stride clears all that the shorter ones reach."""
        spanned = self.dtype.size
        for stride, n in sorted((abs(stride), n) for stride, n in zip(self.strides, self.shape) if n > 1):
            if stride < spanned:
                return bool(self.size)
            spanned += stride * (n - 1)
        return False

    def lies_in_order(self, order: Sequence[int] | None = None) -> bool:
        """Whether its strides are those of `View.dense` for this order, along every axis that has a second index."""
        dense = View.dense(self.shape, self.dtype, order)
        return all(n == 1 or own == wanted for n, own, wanted in zip(self.shape, self.strides, dense.strides))

    def distinct(self, axes: int | None = None) -> View:
        """Without the repeats along broadcast axes: all of them, or those among the first `axes`."""
        limit = self.rank if axes is None else axes
        shape = [min(n, 1) if axis < limit and not self.strides[axis] else n for axis, n in enumerate(self.shape)]
        return self.restride(shape, self.strides)

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def move(self, source: int, destination: int) -> View:
        """With axis `source` moved to position `destination`."""
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.permute(axes)

    @property
    def mT(self) -> View:
        return self.move(-1, -2)

    def insert(self, axis: int) -> View:
        """With a new axis of size 1 at position `axis`."""
        axis %= self.rank + 1
        return self._spliced(axis, axis, [1], [0])

    def _spliced(self, start: int, stop: int, shape: Sequence[int], strides: Sequence[int]) -> View:
        """With other axes in place of those from `start` up to `stop`."""
        shape = (*self.shape[:start], *shape, *self.shape[stop:])
        return self.restride(shape, (*self.strides[:start], *strides, *self.strides[stop:]))

    def extended(self, count: int) -> View:
        """With so many new axes of size 1 after its own."""
        return self.restride(self.shape + (1,) * count, self.strides + (0,) * count)

    def broadcast(self, shape: Sequence[int]) -> View:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        return self.restride(shape, [0] * (len(shape) - self.rank) + own)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def at(self, axis: int, index: int) -> View:
        """One index of `axis`, which is dropped."""
        axis %= self.rank
        return self.slice(axis, index, 1).permute([i for i in range(self.rank) if i != axis])

    def split(self, axis: int, *extents: int) -> View:
        """With `axis` written as digits of the given extents, the most significant first."""
        axis %= self.rank
        digits = [self.strides[axis] * prod(extents[i + 1 :]) for i in range(len(extents))]
        return self._spliced(axis, axis + 1, extents, digits)

    def merge(self, start: int, stop: int) -> View | None:
        """With axes `start` to `stop` as one, or None where no single stride steps through them."""
        digits = [(n, s) for n, s in zip(self.shape[start:stop], self.strides[start:stop]) if n != 1]
        if self.size and any(outer != n * inner for (_, outer), (n, inner) in pairwise(digits)):
            return None
        return self._spliced(start, stop, [prod(self.shape[start:stop])], [digits[-1][1] if digits else 0])


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How far the lowest element and the highest lie from the first."""
    steps = [(n - 1) * stride for n, stride in zip(shape, strides)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)


def channels_last_order(rank: int) -> Shape:
    """The axes of (N, C, *spatial), with C moved to the end."""
    return 0, *range(2, rank), 1


def ceil_div(a: Any, b: Any) -> Any:
    """For non-negative `a`. Works on a kernel's run-time integers too."""
    return (a + (b - 1)) // b


def round_up(a: Any, multiple: int) -> Any:
    return ceil_div(a, multiple) * multiple


def even_length(extent: int, most: int) -> int:
    """The longest of the fewest near-equal pieces that have at most so many each."""
    return int(ceil_div(extent, ceil_div(extent, most)))


def pieces(extent: int, length: int) -> list[tuple[int, int, int]]:
    """An axis as whole pieces and a shorter last one: for each kind, its first number, how many, and their length."""
    whole, rest = divmod(extent, length)
    return [kind for kind in ((0, whole, length), (whole, 1, rest)) if kind[1] and kind[2]]
