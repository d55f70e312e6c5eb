"""A form's axes as digits, in which its blocked operands are strided.

Channel c of `nChw8c` lies at digits (c // 8, c % 8). Where every view of a form has that axis split alike, each is an
ordinary strided view. So a form becomes a few boxes of digits: the whole blocks, and what is left. If every view has
room for it, the last block is computed whole instead, and a mask puts zeros in its padding.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import prod

import numpy as np

from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import Buffer, Shape, View, round_up
from dnnjit.expr.node import Expr, rewrite, walk
from dnnjit.expr.primitives import not_equal, select
from dnnjit.ir.blocked import Blocked, Span, cover
from dnnjit.ir.epilogue import NOWHERE, REDUCTIONS, Epilogue
from dnnjit.ir.families import Nest

Constant = Callable[[np.ndarray], View]  # gives the view of a table that the program carries

TABLE_READS = 64  # of each element of a small operand: from so many on, a padded copy is cheaper than a partial block


@dataclass(frozen=True)
class Placed:
    """A part of a logical view, in terms of the blocked tensor's indices."""

    view: View
    origin: Shape
    moves: dict[int, tuple[int, int]]  # for each axis that moves: the tensor's axis, and the step along that

    @staticmethod
    def of(view: View) -> "Placed | None":
        """None where an axis of the view runs on from one of the tensor's into another."""
        whole = view.buffer.blocked.logical_view()
        if not view.size or view.dtype.size != whole.dtype.size or min(view.strides, default=0) < 0:
            return None
        outermost_first = [axis for axis in whole.order if whole.shape[axis] > 1]
        origin = tuple(view.offset // stride % n for n, stride in zip(whole.shape, whole.strides))
        moves, last = {}, list(origin)
        for own, (n, stride) in enumerate(zip(view.shape, view.strides)):
            if n > 1 and stride:
                axis = next((axis for axis in outermost_first if whole.strides[axis] <= stride), None)
                if axis is None or stride % whole.strides[axis]:
                    return None
                moves[own] = axis, stride // whole.strides[axis]
                last[axis] += (n - 1) * moves[own][1]
        return Placed(view, origin, moves) if all(i < n for i, n in zip(last, whole.shape)) else None

    @property
    def blocked(self) -> Blocked:
        return self.view.buffer.blocked

    def across_blocks(self) -> dict[int, list[int]]:
        """For each of the tensor's axes along which the view leaves a block, the view's axes that run along it."""
        found = {}
        for axis, digits in enumerate(self.blocked.desc.digits):
            if len(digits) > 1 and self.origin[axis] // digits[-1] != self.last(axis) // digits[-1]:
                found[axis] = self.along(axis)
        return found

    def along(self, axis: int) -> list[int]:
        return [own for own, move in self.moves.items() if move[0] == axis]

    def last(self, axis: int) -> int:
        return self.origin[axis] + sum((self.view.shape[own] - 1) * self.moves[own][1] for own in self.along(axis))

    @property
    def is_aligned(self) -> bool:
        """Whether its indices have the digits of the tensor's."""
        return all(
            len(own) == 1 and self.moves[own[0]][1] == 1 and not self.origin[axis] % self.blocked.units(axis)[0]
            for axis, own in self.across_blocks().items()
        )

    def units(self, own: int) -> Shape:
        """What the digits count that one of the view's axes needs."""
        crossed = [axis for axis, axes in self.across_blocks().items() if own in axes]
        return self.blocked.units(crossed[0]) if crossed else ()

    def room(self, own: int) -> int:
        """How long one of the view's axes may be, with the padding."""
        axis, step = self.moves[own]
        is_simple = step == 1 and self.along(axis) == [own] and not self.origin[axis] % self.blocked.units(axis)[0]
        return self.blocked.desc.padded_shape[axis] - self.origin[axis] if is_simple else 0

    def reaches_padding(self, axis: int) -> bool:
        desc = self.blocked.desc
        return bool(self.last(axis) + 1 == desc.shape[axis] < desc.padded_shape[axis])

    def box(self, spans: Sequence[Span], digits: Sequence[Shape]) -> View:
        """On the blocked memory."""
        origin, shape, strides = list(self.origin), list[int](), list[int]()
        for own, ((start, counts), extents) in enumerate(zip(spans, digits)):
            shape += counts
            if own not in self.moves:
                strides += [0] * len(counts)
                continue
            axis, step = self.moves[own]
            origin[axis] += start * step
            strides += [self.blocked.offset(axis, prod(extents[i + 1 :]) * step) for i in range(len(counts))]
        shift = sum(self.blocked.offset(axis, index) for axis, index in enumerate(origin))
        return replace(self.blocked.physical.restride(shape, strides, shift), dtype=self.view.dtype)


def _box(view: View, spans: Sequence[Span]) -> View:
    for axis, (start, counts) in reversed(list(enumerate(spans))):
        view = view.slice(axis, start, prod(counts)).split(axis, *counts)
    return view


@dataclass(frozen=True)
class Split:
    """Views of one rank, with each axis in digits. An axis that has several has one extent in all of the views."""

    views: tuple[View, ...]
    placed: tuple[Placed | None, ...]  # None for a view that is strided as it is
    units: tuple[Shape, ...]  # for each axis, what its digits count: the largest first, and 1 last
    widened: dict[int, int]  # the axes that run on through the padding, and their new extents
    preparations: tuple[Nest, ...] = ()  # they fill the padded copies of small strided operands

    @staticmethod
    def of(views: Sequence[View], direct: Collection[Buffer]) -> "Split | None":
        """None where no digits make the views of the `direct` logical buffers strided."""
        placed = [Placed.of(view) if view.buffer in direct else None for view in views]
        if any(view.buffer in direct and not (place and place.is_aligned) for view, place in zip(views, placed)):
            return None
        units = [
            tuple(sorted({1, *(unit for place in placed if place for unit in place.units(axis))}, reverse=True))
            for axis in range(views[0].rank)
        ]
        if any(large % small for each in units for large, small in pairwise(each)):
            return None
        return Split(tuple(views), tuple(placed), tuple(units), {})

    def through_padding(self, epilogue: Epilogue, axes: Collection[int]) -> "Split":
        """With those of `axes` in whole blocks that can be. The views start with the epilogue's."""
        if epilogue.is_copy and not is_exact_in_f32(epilogue.outputs[0].dtype):
            return self
        if any(node.op == "load_integer" for node in walk(epilogue.values)):  # the padding could hold a divisor
            return self
        split = self
        for axis in axes:
            if (extent := split._whole_blocks(axis, len(epilogue.values))) > epilogue.shape[axis]:
                split = split._widened(axis, extent)
        return split

    def _whole_blocks(self, axis: int, outputs: int) -> int:
        """The extent with which an axis fills the outputs' padding, or 0 where a view has no room for that."""
        moving = [i for i, view in enumerate(self.views) if view.strides[axis] and view.shape[axis] > 1]
        places = {i: place for i in moving if (place := self.placed[i])}
        if not places or not all(i in places or (i >= outputs and self._is_table(self.views[i])) for i in moving):
            return 0
        blocks = {i: place.blocked.units(place.moves[axis][0]) for i, place in places.items()}
        extent = round_up(self.views[0].shape[axis], max(units[0] for units in blocks.values()))
        for i, place in places.items():
            is_filled = place.reaches_padding(place.moves[axis][0]) and place.room(axis) == extent
            if not (is_filled if i < outputs else place.room(axis) >= extent):
                return 0
            if len(blocks[i]) > 1 and extent > blocks[i][-2] and not place.units(axis):
                return 0  # it would leave its innermost block, and has no digits for that
        return int(extent)

    def _is_table(self, view: View) -> bool:
        """Whether it is read so often that a padded copy pays."""
        return view.buffer is not NOWHERE and view.distinct().size * TABLE_READS <= view.size

    def _widened(self, axis: int, extent: int) -> "Split":
        views, preparations = list(self.views), list(self.preparations)
        for i, (view, place) in enumerate(zip(self.views, self.placed)):
            if not place and view.strides[axis]:
                table = view.distinct()
                padded = View.dense(_with(table.shape, axis, extent), view.dtype)
                rest = padded.slice(axis, table.shape[axis], extent - table.shape[axis])
                preparations.append(Nest.copy(table, padded.slice(axis, 0, table.shape[axis])))
                preparations.append(Nest.fill(rest, 0.0))
                views[i] = padded.broadcast(_with(view.shape, axis, extent))
            elif not place:
                views[i] = view.restride(_with(view.shape, axis, extent), view.strides)
        return Split(tuple(views), self.placed, self.units, self.widened | {axis: extent}, tuple(preparations))

    def bare(self, outputs: int) -> set[Buffer]:
        """The logical buffers among the outputs whose padding lies next to what is written, and is left as it was."""
        return {
            place.view.buffer
            for place in self.placed[:outputs]
            if place
            for axis in range(len(place.origin))
            if place.reaches_padding(axis) and not self.widened.keys() & place.along(axis)
        }

    def _digits(self, axis: int) -> Shape:
        extent, units = self.widened.get(axis, self.views[0].shape[axis]), self.units[axis]
        return -(-extent // units[0]), *(large // small for large, small in pairwise(units))

    def spans(self, axis: int) -> list[Span]:
        return list(cover(0, self.widened.get(axis, self.views[0].shape[axis]), self._digits(axis)))

    def new_axes(self, axes: Collection[int]) -> Shape:
        """The digits of these axes, by their numbers in a box."""
        owners = [axis for axis, units in enumerate(self.units) for _ in units]
        return tuple(digit for digit, axis in enumerate(owners) if axis in axes)

    def boxes(
        self, epilogue: Epilogue, constant: Constant, reduced: Collection[int] = ()
    ) -> Iterator[tuple[Epilogue, list[View]]]:
        """For each box, the epilogue and the views after its own. Those keep their extents on uncut axes."""
        digits, count = [self._digits(axis) for axis in range(len(self.units))], len(epilogue.views)
        masks, values = self._masked(epilogue, constant, reduced)
        for spans in product(*map(self.spans, range(len(digits)))):
            views = []
            for view, place in zip(self.views, self.placed):
                own = [
                    span if len(self.units[axis]) > 1 or axis in self.widened else (0, (view.shape[axis],))
                    for axis, span in enumerate(spans)
                ]
                views.append(place.box(own, digits) if place else _box(view, own))
            boxed = (*views[:count], *(_box(mask, spans) for mask in masks))
            yield Epilogue(boxed, values, epilogue.numbers), views[count:]

    def _masked(
        self, epilogue: Epilogue, constant: Constant, reduced: Collection[int]
    ) -> tuple[list[View], tuple[Expr, ...]]:
        """The masks to add to the epilogue's views, and its values with zeros in the padding. Reductions skip that."""
        shape = [self.widened.get(axis, n) for axis, n in enumerate(epilogue.shape)]
        masks, values = list[View](), epilogue.values
        for axis, extent in self.widened.items():
            is_element = not_equal(Expr("load", (), len(epilogue.views) + len(masks)), 0)
            table = (np.arange(extent) < epilogue.shape[axis]).astype(np.float32)
            masks.append(constant(table.reshape(-1, *[1] * (len(shape) - 1 - axis))).broadcast(shape))
            values = _leaving_out(values, is_element) if axis in reduced else values
            values = tuple(
                select(is_element, value, 0.0) if view.strides[axis] else value
                for view, value in zip(epilogue.outputs, values)
            )
        return masks, values


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return *shape[:axis], extent, *shape[axis + 1 :]


def is_exact_in_f32(dtype: DType) -> bool:
    """Whether every bit of an element survives the way through f32."""
    return dtype is F32 or (not dtype.is_float and dtype.size <= 2)


def _leaving_out(values: Sequence[Expr], is_element: Expr) -> tuple[Expr, ...]:
    def masked(node: Expr) -> Expr | None:
        if node.op != "reduce":
            return None
        return Expr("reduce", (select(is_element, node.args[0], REDUCTIONS[node.payload]),), node.payload)

    return rewrite(values, masked)
