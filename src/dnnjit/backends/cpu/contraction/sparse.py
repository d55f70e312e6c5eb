"""A sparse matrix times a dense one: each stored element adds a multiple of one dense row to its row's accumulators."""

from dataclasses import dataclass

from dnnjit.backends.cpu import formats
from dnnjit.backends.cpu.contraction.tile import Tile, finish, lane_counts
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, tree
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.epilogue import RESULT, Epilogue, load, with_result
from dnnjit.ir.families import Nest, SparseProduct
from dnnjit.jit.specs import Spec, runtime, specialized
from dnnjit.jit.values import I64, Int, Value

VECTORS = 8  # accumulators for one row: enough to hide the FMA's latency
ROW_CYCLES = 20  # starting and finishing one row, with its mispredicted branch
CHAINS = 4  # the most independent chains of accumulators, where a row has fewer vectors


@dataclass(frozen=True, kw_only=True)
class SparseRows(Spec):
    compute_type: DType
    starts: Ref
    columns: Ref
    values: Ref
    b: Ref
    epilogue: BoundEpilogue
    rows: Int
    groups: Run  # of VECTORS vectors
    tasks: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, width = v.k, self.epilogue.prepared(v), VECTORS * v.lanes

        def index(ref: Ref, place: Int) -> Value:
            return k.load(formats.storage(ref.dtype), ref.moved(place).address).resize(I64)

        for group, columns in self.groups.each(k, width):  # outermost, so that this strip of B stays in the cache
            counts = lane_counts(v, columns)
            for row in k.loop(*share(task, self.tasks, self.rows)):
                # Each row of the tile is an independent chain, and the stored elements go to the chains in turn.
                tile = Tile(v, min(CHAINS, VECTORS // len(counts)), len(counts))
                places = k.loop(index(self.starts, row), index(self.starts, row + 1), unroll=tile.rows, hot=True)
                for copy, place in enumerate(places):
                    factor = v.broadcast(self.values.moved(place).address, self.values.dtype)
                    line = self.b.moved(index(self.columns, place), group * width)
                    for j, (total, count) in enumerate(zip(tile.accumulators[copy % tile.rows], counts)):
                        column = v.load(line.moved(j * v.lanes).address, line.dtype, count)
                        total.value = v.fma(factor, column, total.value)
                sums = [tree(Value.__add__, chains) for chains in zip(*tile.values())]
                finish(v, epilogue.moved(row, group * width), [sums], columns)


def plan_sparse(schedule: Schedule, form: SparseProduct) -> None:
    b, epilogue, (rows, columns), lanes = form.b, form.epilogue, form.epilogue.shape, schedule.lanes(form.compute_type)
    if columns > 1 and (b.strides[1] != b.dtype.size or b.dtype is not form.compute_type):
        schedule.add(Nest.copy(b, b := View.dense(b.shape, form.compute_type)))
    crossed = columns > 1 and epilogue.outputs[0].strides[1] != epilogue.outputs[0].dtype.size
    if crossed:  # one row at a time would store element by element
        epilogue = Epilogue((View.dense(epilogue.shape, form.compute_type),), (RESULT,))
    each = max(schedule.model.fma_latency, ceil_div(columns, lanes))
    cycles = form.a.values.size * each + rows * (ROW_CYCLES + columns / lanes)
    tasks = schedule.tasks(cycles, rows)
    starts, indices, values = map(Ref.of, form.a)
    groups = Run.of(columns, VECTORS * lanes, specialized)
    spec = SparseRows(
        compute_type=form.compute_type,
        starts=starts,
        columns=indices,
        values=values,
        b=Ref.of(b),
        epilogue=BoundEpilogue.of(epilogue),
        rows=runtime(rows),
        groups=groups,
        tasks=runtime(tasks),
    )
    schedule.launch(spec, tasks, cycles)
    if crossed:
        schedule.add(Nest(with_result(form.epilogue, load(epilogue.outputs[0])), form.compute_type))
