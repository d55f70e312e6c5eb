"""A grouped matmul's weight gradient: each tile sums over its own group's rows, whose number is read at run time."""

from dataclasses import dataclass, replace

from dnnjit.backends.cpu.contraction.blocking import tile_shape
from dnnjit.backends.cpu.contraction.gemm import check_ends
from dnnjit.backends.cpu.contraction.tile import Tile, finish, lane_counts
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import RowTiles, Run, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.families import Nest
from dnnjit.ir.segments import SegmentProduct
from dnnjit.jit.specs import Spec, runtime, specialized
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE, odd_lines


@dataclass(frozen=True, kw_only=True)
class Segments(Spec):
    """A unit is one group's strip of `width` columns, which stays in the cache while every tile of rows passes it."""

    compute_type: DType
    a: Ref
    b: Ref
    ends: Ref
    epilogue: BoundEpilogue
    rows: RowTiles
    width: int
    strips: Run
    groups: Int
    tasks: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        for unit in k.loop(*share(task, self.tasks, self.groups * self.strips.total)):
            group, strip = k.digits(unit, [self.groups, self.strips.total])
            start = k.select(group > 0, self.ends.moved(k.max(group - 1, 0)).integer(k), 0)
            stop, plane = self.ends.moved(group).integer(k), epilogue.at(group)
            for _, columns in self.strips.each(k, self.width, strip, strip + 1):
                self._strip(v, plane, start, stop, strip * self.width, columns)

    def _strip(self, v: Vectors, plane: BoundEpilogue, start: Int, stop: Int, left: Int, columns: int) -> None:
        counts = lane_counts(v, columns)
        for _, top, height in self.rows.each(v.k, 0, self.rows.count):
            tile = Tile(v, height, len(counts))
            for r in v.k.loop(start, stop, hot=True):
                line = [v.load(self.b.moved(r, left + j * v.lanes).address, None, n) for j, n in enumerate(counts)]
                for i, accumulators in enumerate(tile.accumulators):
                    factor = v.broadcast(self.a.moved(r, top + i).address)
                    for total, vector in zip(accumulators, line):
                        total.value = v.fma(factor, vector, total.value)
            finish(v, plane.moved(top, left), tile.values(), columns)


def _spread(schedule: Schedule, view: View, compute_type: DType) -> View:
    """A matrix in the compute type, whose rows are contiguous and fall in different cache sets. It may be a copy."""
    rows, columns = view.shape
    is_plain = view.dtype is compute_type and (columns == 1 or view.strides[1] == compute_type.size)
    if is_plain and (not view.strides[0] or view.strides[0] % (8 * LINE)):
        return replace(view, strides=(view.strides[0], compute_type.size))
    pitch = odd_lines(columns * compute_type.size) // compute_type.size
    copy = View.dense((rows, pitch), compute_type).slice(1, 0, columns)
    schedule.add(Nest.copy(view, copy))
    return copy


def plan_segments(schedule: Schedule, form: SegmentProduct) -> None:
    (groups, m, n), k_size, lanes = form.epilogue.shape, form.a.shape[0], schedule.lanes(form.compute_type)
    check_ends(schedule, form.ends, groups, k_size, form.compute_type)
    a, b = (Ref.of(_spread(schedule, view, form.compute_type)) for view in (form.a, form.b))
    most, vectors = tile_shape(schedule.target, m, ceil_div(n, lanes))
    cycles, width = (k_size * schedule.model.fma_cycles + groups) * m * ceil_div(n, lanes), vectors * lanes
    tasks = schedule.tasks(cycles, groups * ceil_div(n, width))
    spec = Segments(
        compute_type=form.compute_type,
        a=a,
        b=b,
        ends=Ref.of(form.ends),
        epilogue=BoundEpilogue.of(form.epilogue, 1),
        rows=RowTiles.of(m, most),
        width=width,
        strips=Run.of(n, width, specialized),
        groups=runtime(groups),
        tasks=runtime(tasks),
    )
    schedule.launch(spec, tasks, cycles)
