"""Running sums. Each lane has a sum of its own, so the order of the additions is that of the plain loop.

A chain of additions is as long as the axis, so a long one is made in f64 whatever the type, as in PyTorch.
"""

from dataclasses import dataclass, replace
from math import prod

from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import F64, DType
from dnnjit.core.view import ceil_div
from dnnjit.ir.families import Scan
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import I64, Int, Value

LONGEST_CHAIN = 256  # the most terms that are summed in f32, whose error then stays under 1e-5


@dataclass(frozen=True, kw_only=True)
class RunningSums(Spec):
    """A unit is one vector of columns. Its rows go in square tiles, so that the summed axis may have unit stride."""

    compute_type: DType
    x: Ref
    epilogue: BoundEpilogue
    outer: tuple[Int, ...]
    rows: Int
    columns: Run
    units: Int
    tasks: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, reader = v.k, self.epilogue.prepared(v), replace(v, whole=not self.x.dtype.is_float)
        for unit in k.loop(*share(task, self.tasks, self.units)):
            *index, vector = k.digits(unit, [*self.outer, self.columns.total])
            for number, count in self.columns.each(k, v.lanes, vector, vector + 1):
                total = k.var(k.constant(v.type.of(I64) if reader.whole else v.type, -0.0))
                tiled = self.rows // v.lanes * v.lanes
                for start, stop, height in ((0, tiled, v.lanes), (tiled, self.rows, 1)):
                    for row in k.loop(start, stop, height):
                        sums = []
                        for term in self.x.at(*index).moved(row, number * v.lanes).read(reader, height, count):
                            total.value += term
                            sums.append(total.value)
                        epilogue.at(*index).moved(row, number * v.lanes).tile(v, height, count, sums)


def plan_scan(schedule: Schedule, scan: Scan) -> None:
    *outer, rows, columns = scan.x.shape
    lanes = schedule.lanes(compute_type := scan.compute_type if rows <= LONGEST_CHAIN else F64)
    units = prod(outer) * ceil_div(columns, lanes)
    cycles = units * rows * schedule.model.add_latency
    tasks = schedule.tasks(cycles, units)
    spec = RunningSums(
        compute_type=compute_type,
        x=Ref.of(scan.x, len(outer)),
        epilogue=BoundEpilogue.of(scan.epilogue, len(outer)),
        outer=tuple(map(runtime, outer)),
        rows=runtime(rows),
        columns=Run.of(columns, lanes),
        units=runtime(units),
        tasks=runtime(tasks),
    )
    schedule.launch(spec, tasks, cycles)
