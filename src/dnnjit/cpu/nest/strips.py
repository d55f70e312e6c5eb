"""Element-wise kernels for rows of a vector or two, as the blocks of a blocked layout are.

A row is written out in full and several make a tile, so that starting one costs nothing. Where the operands disagree on
the order of the two axes above, a few rows are taken through all of the other axis while their lines are in the cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.cpu.formula import Formula
from dnnjit.cpu.runs import share
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.vectors import Vectors
from dnnjit.forms.body import Body
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, given
from dnnjit.jit.values import Int, Value

WIDEST_ROW = 16  # elements
FEWEST_ROWS = 8
STRIP_ROWS, STRIP_ELEMENTS = 32, 4096  # of a strip across the middle axis: at least so many of both


@dataclass(frozen=True)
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
        """With at most `length` rows in a unit. Also gives the tasks."""
        *outer, middle, rows, _ = shape
        tasks = schedule.tasks(cycles, prod(outer) * ceil_div(rows, FEWEST_ROWS))
        if prod(outer) < 4 * tasks and prod(outer) % tasks:  # whole planes would not share out evenly
            length = min(length, round_up(ceil_div(rows, tasks), FEWEST_ROWS))
        units = prod(outer) * ceil_div(rows, length)
        tasks = min(tasks, units)
        return Strips(tuple(map(given, outer)), *map(given, (middle, rows, length, units, tasks))), tasks

    def each(self, k: Kernel, task: Value) -> Iterator[tuple[list[Int], Int]]:
        """The index of each strip's first row, and how many it has."""
        for unit in k.loop(*share(task, self.tasks, self.units)):
            *index, number = k.digits(unit, [*self.outer, ceil_div(self.rows, self.length)])
            top = number * self.length
            for middle in k.loop(self.middle):
                yield [*index, middle, top], k.min(self.length, self.rows - top)


@dataclass(frozen=True)
class ShortRows(Spec):
    real: DType
    formula: Formula
    strips: Strips
    columns: int
    height: int  # rows of a tile
    stream: bool  # whether to write around the caches

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        for writer in v.streaming(self.stream, self.formula.refs[0].address):
            self._emit(writer, task)
        v.finish_streams(self.stream)

    def _emit(self, v: Vectors, task: Value) -> None:
        k, formula = v.k, self.formula.prepared(v)
        for (*index, top), rows in self.strips.each(k, task):
            strip, grouped = formula.at(*index).moved(top, 0), rows // self.height * self.height
            for start, stop, height in [(0, grouped, self.height), (grouped, rows, 1)][: 1 + (self.height > 1)]:
                for row in k.loop(start, stop, height):
                    for left in range(0, self.columns, v.lanes):
                        strip.moved(row, left).tile(v, height, min(v.lanes, self.columns - left))


def has_short_rows(body: Body) -> bool:
    """Whether the rows are short and many, and lie along memory in every operand."""
    *above, columns = body.shape
    is_along = all(view.strides[-1] in (0, view.dtype.size) for view in body.views)
    return is_along and columns <= WIDEST_ROW and max(above[-2:]) >= FEWEST_ROWS


def _crosses(view: View) -> bool:
    return 0 < abs(view.strides[-3]) < abs(view.strides[-2])


def launch_short_rows(schedule: Schedule, body: Body, real: DType, height: int, cycles: float, stream: bool) -> None:
    if len(body.shape) > 2 and body.shape[-3] > body.shape[-2] < STRIP_ROWS:
        body = body.map(lambda view: view.move(-2, -3))
    if len(body.shape) > 2 and any(map(_crosses, body.views)):
        length = max(STRIP_ROWS, round_up(STRIP_ELEMENTS // (body.shape[-3] * body.shape[-1]), FEWEST_ROWS))
    elif len(body.shape) > 2 and prod(body.shape[:-3]) >= schedule.tasks(cycles, prod(body.shape)):
        length = body.shape[-2]  # whole planes, with no division between one and the next
    else:
        body, length = body.map(lambda view: view.insert(-3)), body.shape[-2]
    strips, tasks = Strips.of(schedule, body.shape, length, cycles)
    out = body.outputs[0]
    stream = stream and out.strides[-2] == out.shape[-1] * out.dtype.size and not out.shape[-1] % schedule.lanes(real)
    spec = ShortRows(real, Formula.of(body, len(body.shape) - 2), strips, body.shape[-1], height, stream)
    schedule.launch(spec, tasks, cycles, name="map")
