"""Collections: each result gathers the pixels that its axes list, a few vectors of channels at a time.

So the gradients of pooling and resampling need no atomics and no pass of zeros, and each is rounded once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, even_length
from dnnjit.cpu.contraction.tile import lane_counts
from dnnjit.cpu.formula import Formula, Ref
from dnnjit.cpu.runs import Run
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows.boxes import Boxes, whole
from dnnjit.forms.adjoints import WINNER, Collection
from dnnjit.forms.body import RESULT
from dnnjit.forms.families import Nest
from dnnjit.jit.specs import Spec, fixed, given
from dnnjit.jit.values import I1, I64, Int, Value

MOST_VECTORS = 8  # of channels in a tile; half as many where each has a position beside it


@dataclass(frozen=True)
class _Term:
    index: tuple[Int, ...]
    weight: Value | None


@dataclass(frozen=True)
class Collect(Spec):
    """A box's units are images and outputs."""

    real: DType
    kind: str
    x: Ref
    routes: Ref | None
    lists: tuple[tuple[Ref, Ref, Ref | None], ...]
    formula: Formula
    boxes: Boxes
    extents: tuple[Int, ...]  # of the image that positions count through
    channels: int
    width: int
    singles: int  # so many first axes list one input at most, which is looked up once for a whole row

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula = v.k, self.formula.prepared(v)
        for box in self.boxes.each(k, task):
            for index in k.grid(box.counts[:-1]):
                place = [start + i for start, i in zip(box.starts, index)]
                batch = len(place) + 1 - len(self.lists)
                image, above = place[:batch], place[batch:]
                ranges = [self._range(v, axis, output) for axis, output in enumerate(above)]
                start, is_empty, out = _Term((), None), k.constant(I1, 0), formula.at(*place)
                for low, high in ranges[: self.singles]:
                    start, is_empty = self._extended(v, start, low), is_empty | low.eq(high)
                for pixel in k.loop(box.starts[-1], box.stops[-1]):
                    low, high = self._range(v, -1, pixel)
                    bounds = [*ranges, [low, k.select(is_empty, low, high)]]
                    for j, columns in Run.of(self.channels, self.width, fixed).each(k, self.width):
                        counts, first = lane_counts(v, columns), j * self.width
                        if self.kind == "max":
                            results = self._largest(v, image, bounds, first, counts)
                        else:
                            results = self._sums(
                                v, image, self._terms(v, bounds, start), first, counts, [*above, pixel]
                            )
                        for n, (count, found) in enumerate(zip(counts, results)):
                            here = out.moved(pixel, first + n * v.lanes)
                            known = {leaf: [value] for leaf, value in zip((RESULT, WINNER), found)}
                            here.store(v, 1, count, known)

    def _range(self, v: Vectors, axis: int, output: Int) -> list[Int]:
        return [v.k.load(I64, self.lists[axis][0].at(output + end).address) for end in (0, 1)]

    def _terms(self, v: Vectors, bounds: Sequence[Sequence[Int]], outer: _Term) -> Iterator[_Term]:
        if len(outer.index) == len(bounds):
            yield outer
            return
        low, high = bounds[len(outer.index)]
        if len(outer.index) < self.singles:
            with v.k.when(low < high):
                yield self._extended(v, outer, low)
            return
        for j in v.k.loop(low, high):
            yield from self._terms(v, bounds, self._extended(v, outer, j))

    def _extended(self, v: Vectors, outer: _Term, j: Int) -> _Term:
        """With entry `j` of the next axis's lists. Their end may be read too."""
        _, indices, weights = self.lists[len(outer.index)]
        weight = outer.weight
        if weights:
            own = v.broadcast(weights.at(j).address, weights.dtype)
            weight = own if weight is None else weight * own
        return _Term((*outer.index, v.k.load(I64, indices.at(j).address)), weight)

    def _position(self, v: Vectors, index: Sequence[Int]) -> Value:
        position = index[0]
        for i, extent in zip(index[1:], self.extents[1:]):
            position = position * extent + i
        return v.k.index(position).cast("sitofp", v.type).splat(v.lanes)

    def _sums(
        self,
        v: Vectors,
        image: Sequence[Int],
        terms: Iterator[_Term],
        first: Int,
        counts: Sequence[int],
        output: Sequence[Int],
    ) -> list[list[Value]]:
        sums = [v.k.var(v.constant(0)) for _ in counts]
        position = self._position(v, output) if self.routes else None
        for term in terms:
            for n, (total, count) in enumerate(zip(sums, counts)):
                place = (*image, *term.index, first + n * v.lanes)
                value = _read(v, self.x, place, count)
                if self.routes:
                    value = v.k.select(_read(v, self.routes, place, count).eq(position), value, 0)
                total.value = total.value + value if term.weight is None else v.fma(value, term.weight, total.value)
        return [[total.value] for total in sums]

    def _largest(
        self, v: Vectors, image: Sequence[Int], bounds: Sequence[Sequence[Int]], first: Int, counts: Sequence[int]
    ) -> list[list[Value]]:
        k = v.k
        # The first term stands until one is larger, even if it is minus infinity. A list can be read at its end.
        start = self._position(
            v, [k.load(I64, lists[1].at(low).address) for lists, (low, _) in zip(self.lists, bounds)]
        )
        for low, high in bounds:
            start = k.select(low < high, start, -1)
        found = [(k.var(v.constant(-inf)), k.var(start)) for _ in counts]
        for term in self._terms(v, bounds, _Term((), None)):
            position = self._position(v, term.index)
            for n, ((largest, winner), count) in enumerate(zip(found, counts)):
                value = _read(v, self.x, (*image, *term.index, first + n * v.lanes), count)
                wins = (value > largest.value) | value.ne(value)
                largest.value = k.select(wins, value, largest.value)
                winner.value = k.select(wins, position, winner.value)
        return [[largest.value, winner.value] for largest, winner in found]


def _read(v: Vectors, ref: Ref, place: Sequence[Int], count: int) -> Value:
    return v.load(ref.at(*place).address, ref.dtype, count, ref.strides[-1])


def _is_crossed(view: View) -> bool:
    return view.shape[-1] > 1 and view.strides[-1] not in (0, view.dtype.size)


def _channels_last(schedule: Schedule, view: View) -> View:
    if _is_crossed(view):
        schedule.add(Nest.copy(view, view := View.dense(view.shape, view.dtype)))
    return view


def plan_collection(schedule: Schedule, form: Collection) -> None:
    """Operands whose channels are not neighbours pass through copies, which transpose whole squares."""
    (*units, channels), lanes, body = form.body.shape, schedule.lanes(form.real), form.body
    x, routes = _channels_last(schedule, form.x), form.routes and _channels_last(schedule, form.routes)
    outputs = [View.dense(view.shape, view.dtype) if _is_crossed(view) else view for view in body.outputs]
    rank = len(form.lists)
    terms = prod(lists.indices.size / n for lists, n in zip(form.lists, units[-rank:]))
    cycles = prod(units) * (ceil_div(channels, lanes) * (2 + terms * (1 if form.kind == "sum" else 2)) + 10)
    boxes, tasks = whole(units).shared(schedule, [1] * (len(units) - 1) + [0], cycles).boxes(schedule, cycles)
    vectors = ceil_div(channels, lanes)
    most = MOST_VECTORS // (2 if form.kind == "max" and schedule.target.registers < 32 else 1)
    spec = Collect(
        form.real,
        form.kind,
        Ref.of(x, x.rank - 2),
        Ref.of(routes, x.rank - 2) if routes else None,
        tuple((Ref.exact(a), Ref.exact(b), Ref.exact(c) if c else None) for a, b, c, _ in form.lists),
        Formula.of(replace(body, views=(*outputs, *body.inputs)), x.rank - 2),
        boxes,
        tuple(map(given, x.shape[-1 - rank : -1] if form.kind == "max" else units[-rank:])),
        channels,
        even_length(vectors, most) * lanes,
        0 if form.kind == "max" else next((axis for axis, own in enumerate(form.lists) if not own.single), rank),
    )
    schedule.launch(spec, tasks, cycles, name=f"collect_{form.kind}")
    schedule.add(*(Nest.copy(own, view) for own, view in zip(outputs, body.outputs) if own is not view))
