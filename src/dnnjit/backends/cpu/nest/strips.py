"""Element-wise kernels for rows of a vector or two, as the blocks of a blocked layout are.

A row is written out in full and several make a tile, so that starting one costs nothing. Where the operands disagree on
the order of the two axes above, a few rows are taken through all of the other axis while their lines are in the cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.epilogues import BoundEpilogue
from dnnjit.backends.cpu.nest.traffic import prefers_non_temporal
from dnnjit.backends.cpu.runs import is_, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.ir.epilogue import Epilogue
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

WIDEST_ROW = 16  # elements
FEWEST_ROWS = 8
PREFETCH_ROWS = 16  # the prefetch distance: each index of the middle axis is a stream, and the hardware follows few
STRIP_ROWS, STRIP_ELEMENTS = 32, 4096  # the fewest rows, and elements, of a strip across the middle axis


@dataclass(frozen=True, kw_only=True)
class Strips(Spec):
    """The axes are `outer`, a middle one, rows and lanes. A unit is `length` rows, at every index of the middle."""

    outer: tuple[Int, ...]
    middle: Int
    rows: Int
    length: Int
    units: Int
    tasks: Int

    @staticmethod
    def of(schedule: Schedule, shape: Sequence[int], length: int, cycles: float) -> tuple["Strips", int]:
        """Strips with at most `length` rows in a unit, and the number of tasks."""
        *outer, middle, rows, _ = shape
        tasks = schedule.tasks(cycles, prod(outer) * ceil_div(rows, FEWEST_ROWS))
        if prod(outer) < 4 * tasks and prod(outer) % tasks:  # whole planes would not share out evenly
            length = min(length, round_up(ceil_div(rows, tasks), FEWEST_ROWS))
        units = prod(outer) * ceil_div(rows, length)
        tasks = min(tasks, units)
        strips = Strips(
            outer=tuple(map(runtime, outer)),
            middle=runtime(middle),
            rows=runtime(rows),
            length=runtime(length),
            units=runtime(units),
            tasks=runtime(tasks),
        )
        return strips, tasks

    def each_unit(self, k: Kernel, task: Value) -> Iterator[tuple[list[Int], Int, Int]]:
        """Each unit's outer index, its first row, and how many it has."""
        for unit in k.loop(*share(task, self.tasks, self.units)):
            *index, number = k.digits(unit, [*self.outer, ceil_div(self.rows, self.length)])
            yield index, number * self.length, k.min(self.length, self.rows - number * self.length)

    def each(self, k: Kernel, task: Value) -> Iterator[tuple[list[Int], Int]]:
        """The index of each strip's first row, and how many it has."""
        for index, top, rows in self.each_unit(k, task):
            for middle in k.loop(self.middle):
                yield [*index, middle, top], rows


@dataclass(frozen=True, kw_only=True)
class ShortRows(Spec):
    compute_type: DType
    epilogue: BoundEpilogue
    strips: Strips
    columns: int
    height: int  # rows of a tile
    non_temporal: bool  # whether to use non-temporal stores
    gathers: bool  # whether the middle axis is the innermost loop, so that the result is written in order

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        for writer in v.non_temporal_if(self.non_temporal, self.epilogue.refs[0].address):
            for tile, height in self._tiles(writer, task):
                for left in range(0, self.columns, v.lanes):
                    tile.moved(left).tile(writer, height, min(v.lanes, self.columns - left))
        v.fence(self.non_temporal)

    def _tiles(self, v: Vectors, task: Value) -> Iterator[tuple[BoundEpilogue, int]]:
        k, epilogue = v.k, self.epilogue.prepared(v)
        if not self.gathers:
            for (*index, top), rows in self.strips.each(k, task):
                yield from self._down(k, epilogue.at(*index).moved(top, 0), rows)
            return
        for index, top, rows in self.strips.each_unit(k, task):
            for tiles, height in self._down(k, epilogue.at(*index).moved(top, 0), rows):
                for middle in k.loop(self.strips.middle):
                    tile = tiles.at(middle)
                    for ref in filter(lambda ref: not is_(ref.strides[0], 0), tile.refs[1:]):
                        k.prefetch(ref.moved(PREFETCH_ROWS, 0).address, 2)
                    yield tile, height

    def _down(self, k: Kernel, strip: BoundEpilogue, rows: Int) -> Iterator[tuple[BoundEpilogue, int]]:
        grouped = rows // self.height * self.height
        for start, stop, height in [(0, grouped, self.height), (grouped, rows, 1)][: 1 + (self.height > 1)]:
            for row in k.loop(start, stop, height):
                yield strip.moved(row, 0), height


def has_short_rows(epilogue: Epilogue) -> bool:
    """Whether the rows are short and many, and lie along memory in every operand."""
    *above, columns = epilogue.shape
    is_along = all(view.strides[-1] in (0, view.dtype.size) for view in epilogue.views)
    return is_along and columns <= WIDEST_ROW and max(above[-2:]) >= FEWEST_ROWS


def _crosses(view: View) -> bool:
    return 0 < abs(view.strides[-3]) < abs(view.strides[-2])


def launch_short_rows(schedule: Schedule, epilogue: Epilogue, compute_type: DType, height: int, cycles: float) -> None:
    if len(epilogue.shape) > 2 and epilogue.shape[-3] > epilogue.shape[-2] < STRIP_ROWS:
        epilogue = epilogue.map(lambda view: view.move(-2, -3))
    if len(epilogue.shape) > 2 and any(map(_crosses, epilogue.views)):
        length = max(STRIP_ROWS, round_up(STRIP_ELEMENTS // (epilogue.shape[-3] * epilogue.shape[-1]), FEWEST_ROWS))
    elif len(epilogue.shape) > 2 and prod(epilogue.shape[:-3]) >= schedule.tasks(cycles, prod(epilogue.shape)):
        length = epilogue.shape[-2]  # whole planes, with no division between one and the next
    else:
        epilogue, length = epilogue.map(lambda view: view.insert(-3)), epilogue.shape[-2]
    strips, tasks = Strips.of(schedule, epilogue.shape, length, cycles)
    out, columns = epilogue.outputs[0], epilogue.shape[-1]
    # Only a result that is written in order can take non-temporal stores, as where blocks become channels-last.
    in_order = [view.move(-2, -3) for view in epilogue.outputs]
    gathers = _crosses(out) and prefers_non_temporal(schedule, epilogue, compute_type, in_order)
    non_temporal = gathers or prefers_non_temporal(schedule, epilogue, compute_type, epilogue.outputs)
    height = max(1, LINE // (columns * compute_type.size)) if gathers else height
    spec = ShortRows(
        compute_type=compute_type,
        epilogue=BoundEpilogue.of(epilogue, len(epilogue.shape) - 2),
        strips=strips,
        columns=columns,
        height=height,
        non_temporal=non_temporal,
        gathers=gathers,
    )
    schedule.launch(spec, tasks, cycles, name="map")
