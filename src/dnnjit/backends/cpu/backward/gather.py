"""Gather-form backward: each result gathers the pixels that its axes list, a few vectors of channels at a time.

So the gradients of pooling and resampling need no atomics and no pass of zeros, and each is rounded once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod

from dnnjit.backends.cpu.contraction.tile import lane_counts
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, whole
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, even_length, pieces
from dnnjit.ir.adjoints import WINNER, WindowGather
from dnnjit.ir.epilogue import RESULT
from dnnjit.ir.families import Nest
from dnnjit.jit.specs import Spec, constant, runtime
from dnnjit.jit.values import I1, I64, Int, Value

MOST_VECTORS = 8  # the most vectors of channels in a tile; half as many where each has an argmax beside it
STORE_CYCLES, PIXEL_CYCLES = 2, 10  # for each vector of results, and for finding each pixel's lists
MOST_IMAGES = 4  # the most images in a tile: each is one more stream in every operand


@dataclass(frozen=True)
class _Term:
    index: tuple[Int, ...]
    weight: Value | None


@dataclass(frozen=True)
class _Vector:
    """Some channels of one image."""

    x: Ref
    routes: Ref | None
    out: BoundEpilogue
    channel: Int
    count: int

    def read(self, v: Vectors, ref: Ref, term: _Term) -> Value:
        return v.load(ref.at(*term.index, self.channel).address, ref.dtype, self.count, ref.strides[-1])


@dataclass(frozen=True, kw_only=True)
class GatherWindows(Spec):
    """A cache block's units are images and outputs."""

    compute_type: DType
    kind: str
    x: Ref
    routes: Ref | None
    lists: tuple[tuple[Ref, Ref, Ref | None], ...]
    epilogue: BoundEpilogue
    blocks: CacheBlocks
    extents: tuple[Int, ...]  # the extents of the image in which argmax positions are counted
    channels: int
    width: int
    singles: int  # how many leading axes list one input at most, which is then looked up once for a whole row
    images: int  # images in a tile, which share the work of walking the lists

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        for block in self.blocks.each(k, task):
            for index in k.grid(block.counts[:-1]):
                place = [start + i for start, i in zip(block.starts, index)]
                batch = len(place) + 1 - len(self.lists)
                images = [(*place[: batch - 1], place[batch - 1] * self.images + i) for i in range(self.images)]
                self._row(v, epilogue, images, place[batch:], (block.starts[-1], block.stops[-1]))

    def _row(
        self,
        v: Vectors,
        epilogue: BoundEpilogue,
        images: Sequence[Sequence[Int]],
        above: Sequence[Int],
        pixels: Sequence[Int],
    ) -> None:
        k, ranges = v.k, [self._range(v, axis, output) for axis, output in enumerate(above)]
        start, is_empty = _Term((), None), k.constant(I1, 0)
        for low, high in ranges[: self.singles]:
            start, is_empty = self._extended(v, start, low), is_empty | low.eq(high)
        sources = [(self.x.at(*image), self.routes and self.routes.at(*image)) for image in images]
        rows = [epilogue.at(*image, *above) for image in images]
        for pixel in k.loop(*pixels):
            low, high = self._range(v, -1, pixel)
            bounds = [*ranges, [low, k.select(is_empty, low, high)]]
            for j, columns in Run.of(self.channels, self.width, constant).each(k, self.width):
                vectors = [
                    _Vector(*source, row, j * self.width + n * v.lanes, count)
                    for source, row in zip(sources, rows)
                    for n, count in enumerate(lane_counts(v, columns))
                ]
                if self.kind == "max":
                    results = self._largest(v, vectors, bounds)
                else:
                    results = self._sums(v, vectors, self._terms(v, bounds, start), [*above, pixel])
                for vector, found in zip(vectors, results):
                    known = {leaf: [value] for leaf, value in zip((RESULT, WINNER), found)}
                    vector.out.moved(pixel, vector.channel).store(v, 1, vector.count, known)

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
        """A term extended by entry `j` of the next axis's lists. The entry at their end may be read too."""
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
        self, v: Vectors, vectors: Sequence[_Vector], terms: Iterator[_Term], output: Sequence[Int]
    ) -> list[list[Value]]:
        sums = [v.k.var(v.constant(0)) for _ in vectors]
        position = self._position(v, output) if self.routes else None
        for term in terms:
            for total, vector in zip(sums, vectors):
                value = vector.read(v, vector.x, term)
                if vector.routes:
                    value = v.k.select(vector.read(v, vector.routes, term).eq(position), value, 0)
                total.value = total.value + value if term.weight is None else v.fma(value, term.weight, total.value)
        return [[total.value] for total in sums]

    def _largest(self, v: Vectors, vectors: Sequence[_Vector], bounds: Sequence[Sequence[Int]]) -> list[list[Value]]:
        k = v.k
        # The first term stands until one is larger, even if it is minus infinity. A list can be read at its end.
        firsts = [k.load(I64, lists[1].at(low).address) for lists, (low, _) in zip(self.lists, bounds)]
        start = self._position(v, firsts)
        for low, high in bounds:
            start = k.select(low < high, start, -1)
        found = [(k.var(v.constant(-inf)), k.var(start)) for _ in vectors]
        for term in self._terms(v, bounds, _Term((), None)):
            position = self._position(v, term.index)
            for (largest, winner), vector in zip(found, vectors):
                value = vector.read(v, vector.x, term)
                wins = (value > largest.value) | value.ne(value)
                largest.value = k.select(wins, value, largest.value)
                winner.value = k.select(wins, position, winner.value)
        return [[largest.value, winner.value] for largest, winner in found]


def _is_crossed(view: View) -> bool:
    return view.shape[-1] > 1 and view.strides[-1] not in (0, view.dtype.size)


def _channels_last(schedule: Schedule, view: View) -> View:
    if _is_crossed(view):
        schedule.add(Nest.copy(view, view := View.dense(view.shape, view.dtype)))
    return view


def plan_window_gather(schedule: Schedule, form: WindowGather) -> None:
    """Operands that are not channels-last are transposed into copies first."""
    epilogue, axis = form.epilogue, form.x.rank - 2 - len(form.lists)
    x, routes = _channels_last(schedule, form.x), form.routes and _channels_last(schedule, form.routes)
    outputs = [View.dense(view.shape, view.dtype) if _is_crossed(view) else view for view in epilogue.outputs]
    most = MOST_VECTORS // (2 if form.kind == "max" and schedule.target.registers < 32 else 1)
    vectors = even_length(ceil_div(epilogue.shape[-1], schedule.lanes(form.compute_type)), most)
    images = 1 if schedule.steady or schedule.general else min(MOST_IMAGES, most // vectors)
    for number, count, size in pieces(epilogue.shape[axis], images):
        part = partial(View.slice, axis=axis, start=number * images, count=count * size)
        own = replace(epilogue, views=(*outputs, *epilogue.inputs)).map(part)
        _launch(schedule, replace(form, x=part(x), routes=routes and part(routes), epilogue=own), vectors, size)
    schedule.add(*(Nest.copy(own, view) for own, view in zip(outputs, epilogue.outputs) if own is not view))


def _launch(schedule: Schedule, form: WindowGather, vectors: int, images: int) -> None:
    (*units, channels), lanes, x, rank = form.epilogue.shape, schedule.lanes(form.compute_type), form.x, len(form.lists)
    units[-rank - 1] //= images
    terms = prod(lists.indices.size / n for lists, n in zip(form.lists, units[-rank:]))
    each = images * ceil_div(channels, lanes) * (STORE_CYCLES + terms * (1 if form.kind == "sum" else 2))
    cycles = prod(units) * (each + PIXEL_CYCLES + terms)
    blocks, tasks = whole(units).shared(schedule, [1] * (len(units) - 1) + [0], cycles).blocks(schedule, cycles)
    spec = GatherWindows(
        compute_type=form.compute_type,
        kind=form.kind,
        x=Ref.of(x, x.rank - 2),
        routes=Ref.of(form.routes, x.rank - 2) if form.routes else None,
        lists=tuple((Ref.exact(a), Ref.exact(b), Ref.exact(c) if c else None) for a, b, c, _ in form.lists),
        epilogue=BoundEpilogue.of(form.epilogue, x.rank - 2),
        blocks=blocks,
        extents=tuple(map(runtime, x.shape[-1 - rank : -1] if form.kind == "max" else units[-rank:])),
        channels=channels,
        width=vectors * lanes,
        singles=0
        if form.kind == "max"
        else next((axis for axis, own in enumerate(form.lists) if not own.single), rank),
        images=images,
    )
    schedule.launch(spec, tasks, cycles, name=f"collect_{form.kind}")
