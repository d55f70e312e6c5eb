"""Gathers and scatters: rows that are moved whole, each to or from the place that an index names."""

from dataclasses import dataclass, replace

from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.nest.strips import FEWEST_ROWS, Strips
from dnnjit.backends.cpu.runs import Run, is_, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import F32, F64, DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.epilogue import RESULT, merged
from dnnjit.ir.indexed import Indexed
from dnnjit.jit.specs import Spec, runtime, specialized
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

VECTORS = 4  # vectors of a row that are moved in one step
LEAST_RUN = 128  # the fewest contiguous rows in a strip that the hardware prefetcher takes as a stream
CYCLES_PER_ROW = 8
CYCLES_PER_VECTOR = 3
CYCLES_PER_LANE = 0.7


@dataclass(frozen=True, kw_only=True)
class CheckRange(Spec):
    """Refuses a call unless every integer lies from `least` to `most`."""

    compute_type: DType
    integers: Ref
    shape: tuple[Int, ...]
    least: Int
    most: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k = v.k
        for place in k.grid(self.shape):
            integer = self.integers.at(*place).integer(k)
            with k.when((integer < self.least) | (integer > self.most), rare=True):
                k.store(1, scratch)


def check_range(schedule: Schedule, integers: View, least: int, most: int, message: str) -> None:
    integers = integers.distinct()
    integers = integers.merge(0, integers.rank) or integers
    ref, shape = Ref.of(integers, integers.rank), tuple(map(runtime, integers.shape))
    spec = CheckRange(compute_type=F32, integers=ref, shape=shape, least=runtime(least), most=runtime(most))
    schedule.check(spec, message)


@dataclass(frozen=True, kw_only=True)
class IndexedRows(Spec):
    """A gather's tasks share the rows. A scatter's share the indices' values, so that each element has one writer."""

    compute_type: DType
    source: Ref
    indices: Ref
    epilogue: BoundEpilogue
    steps: tuple[Int, ...]
    extent: Int
    outer: tuple[Int, ...]
    rows: Int  # over all outer axes
    columns: Run  # in steps of VECTORS vectors
    scatters: bool
    raw: bool
    is_whole: bool
    tasks: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, v = v.k, self.epilogue.prepared(v), replace(v, raw=self.raw)
        first, last = (0, self.rows) if self.scatters else share(task, self.tasks, self.rows)
        *planes, height = self.outer
        for plane in k.loop(first // height, ceil_div(last, height)):
            place, top = k.digits(plane, planes), plane * height
            for row in k.loop(k.max(first - top, 0), k.min(last - top, height)):
                index = self.indices.at(*place, row).integer(k)
                index = k.select(index < 0, index + self.extent, index)
                source, *refs = (
                    replace(ref, address=ref.address + index * step).at(*place, row)
                    for ref, step in zip((self.source, *epilogue.refs), self.steps)
                )
                with k.when(not self.scatters or is_(self.tasks, 1) or (index % self.tasks).eq(task)):
                    self._move(v, source, replace(epilogue, refs=tuple(refs)))

    def _move(self, v: Vectors, source: Ref, epilogue: BoundEpilogue) -> None:
        for number, columns in self.columns.each(v.k, VECTORS * v.lanes):
            for left in range(0, columns, v.lanes):
                column, count = number * VECTORS * v.lanes + left, min(v.lanes, columns - left)
                reader = replace(v, whole=self.is_whole)
                value = reader.load(source.moved(column).address, source.dtype, count, source.strides[-1])
                epilogue.moved(column).folded(v).tile(v, 1, count, [value])


@dataclass(frozen=True, kw_only=True)
class GatherLanes(Spec):
    """Each lane has an index of its own, which serves a whole strip of rows."""

    compute_type: DType
    source: Ref
    indices: Ref
    epilogue: BoundEpilogue
    step: Int
    extent: Int
    strips: Strips
    columns: Run  # in vectors
    raw: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, v = v.k, self.epilogue.prepared(v), replace(v, raw=self.raw)
        for (*place, top), rows in self.strips.each(k, task):
            source, indices, out = self.source.at(*place), self.indices.at(*place), epilogue.at(*place).moved(top, 0)
            for number, count in self.columns.each(k, v.lanes):
                left, starts = number * v.lanes, []
                for lane in range(count):
                    index = indices.moved(left + lane).integer(k)
                    index = k.select(index < 0, index + self.extent, index)
                    starts.append(source.moved(top, left + lane).address + index * self.step)
                for row in k.loop(rows, hot=True):
                    value = v.gather([start + row * source.strides[-2] for start in starts], source.dtype)
                    out.moved(row, left).tile(v, 1, count, [value])


def _as_strips(form: Indexed) -> list[View] | None:
    """The indices, source and epilogue's views, where the index changes along the result's rows but not down."""
    out = form.epilogue.outputs[0]
    views = [form.indices, form.source, *form.epilogue.views]
    views = [view.permute([axis for axis in out.order if out.shape[axis] > 1]) for view in views]
    if form.scatters or any(form.steps[1:]) or views[0].rank < 2 or not views[0].strides[-1]:
        return None
    for axis in reversed(range(views[0].rank - 2)):
        views = merged(views, axis, axis + 2) or views
    *above, _ = views[0].shape
    rows = max(range(len(above)), key=lambda axis: (not views[0].strides[axis]) * above[axis])
    if views[0].strides[rows] or above[rows] < 2:
        return None
    views = [view.move(rows, -2) for view in views]
    return views if views[0].rank > 2 and views[0].strides[-3] else [view.insert(-3) for view in views]


def _launch_lanes(schedule: Schedule, form: Indexed, views: list[View], compute_type: DType, raw: bool) -> None:
    indices, source, *own = views
    (*outer, middle, _, columns), cycles = source.shape, source.size * CYCLES_PER_LANE
    # Several vectors take their lanes from one line of the source, so a strip's source stays in L1.
    least = LEAST_RUN if abs(source.strides[-2]) <= LINE else FEWEST_ROWS
    length = max(least, schedule.model.l1.size // 2 // (middle * columns * source.dtype.size))
    strips, tasks = Strips.of(schedule, source.shape, length, cycles)
    cold = len(outer) + 1
    spec = GatherLanes(
        compute_type=compute_type,
        source=Ref.of(source, cold),
        indices=Ref.of(indices, cold),
        epilogue=BoundEpilogue.of(replace(form.epilogue, views=tuple(own)), cold),
        step=form.steps[0] if form.steps[0] == source.dtype.size else runtime(form.steps[0]),
        extent=runtime(form.extent),
        strips=strips,
        columns=Run.of(columns, schedule.lanes(compute_type)),
        raw=raw,
    )
    schedule.launch(spec, tasks, cycles, name="gather")


def _as_rows(views: list[View], plain: View) -> list[View]:
    """The views with a last axis along which the index, the first view, is constant. `plain` is the unindexed side."""
    order = [axis for axis in plain.order if plain.shape[axis] > 1]
    if not order or views[0].strides[order[-1]]:
        return [view.insert(0).insert(-1) for view in views]
    views = [view.move(order[-1], -1) for view in views]
    while views[0].rank > 2 and views[0].shape[-2] > 1 and (joined := merged(views, views[0].rank - 2, views[0].rank)):
        views = joined
    return [view.insert(0) for view in views]


def plan_indexed(schedule: Schedule, form: Indexed) -> None:
    epilogue, extent, out = form.epilogue, form.extent, form.epilogue.outputs[0]
    check_range(schedule, form.indices, *form.allowed)
    raw = epilogue.values == (RESULT,) and form.source.dtype is out.dtype
    compute_type = (F64 if out.dtype.size == F64.size else F32) if raw else form.compute_type
    if in_strips := _as_strips(form):
        _launch_lanes(schedule, form, in_strips, compute_type, raw)
        return
    plain = form.source if form.scatters else out
    indices, source, *views = _as_rows([form.indices, form.source, *epilogue.views], plain)
    (*outer, columns), lanes = source.shape, schedule.lanes(compute_type)
    rows = source.size // columns
    cycles = rows * (CYCLES_PER_ROW + CYCLES_PER_VECTOR * ceil_div(columns, lanes))
    # Every task of a scatter reads all of the indices, which only long rows repay.
    tasks = min(schedule.team(cycles), ceil_div(columns, lanes)) if form.scatters else schedule.tasks(cycles, rows)
    spec = IndexedRows(
        compute_type=compute_type,
        source=Ref.of(source, len(outer)),
        indices=Ref.of(indices, len(outer)),
        epilogue=BoundEpilogue.of(replace(epilogue, views=tuple(views)), len(outer)),
        steps=tuple(map(runtime, form.steps)),
        extent=runtime(extent),
        outer=tuple(map(runtime, outer)),
        rows=runtime(rows),
        columns=Run.of(columns, VECTORS * lanes, specialized),
        scatters=form.scatters,
        raw=raw,
        is_whole=form.is_integer,
        tasks=runtime(tasks) if columns > lanes or not form.scatters else 1,
    )
    schedule.launch(spec, tasks, cycles, name="scatter" if form.scatters else "gather")
