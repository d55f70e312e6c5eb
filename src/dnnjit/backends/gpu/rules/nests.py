"""Maps, reductions, scans, gathers and scatters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from dnnjit.backends.gpu.elements import evaluated, fold, read, serial_fold, with_axis, write, written
from dnnjit.backends.gpu.indexing import ZERO, Index, argument, digits, size, times, variable
from dnnjit.backends.gpu.kernels import COLUMN, ROW
from dnnjit.backends.gpu.kinds import kinds_of
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.dtypes import S64, DType
from dnnjit.core.view import View, ceil_div
from dnnjit.expr.node import Expr, walk
from dnnjit.expr.primitives import at_most, select
from dnnjit.ir.epilogue import RESULT, Epilogue, merged
from dnnjit.ir.families import Nest, Scan, SparseProduct
from dnnjit.ir.indexed import Indexed
from dnnjit.ir.windows import ChannelSums, Interpolation, Stencil

SHARED_FROM = 64  # a row so long is worth sharing among threads
MANY_ROWS = 4096  # so many fill a device even at one thread each
PIECE = 16384  # of a longer row, where there are too few rows
FEW_ROWS = 64
RADIX = 32  # terms that one pass of a scan adds

TERM = variable("term")
Pointwise = Scan | SparseProduct | Stencil | ChannelSums | Interpolation


def spread(shape: Sequence[int], *parts: tuple[Expr, Sequence[int]]) -> list[Expr]:
    """An index, in which each variable counts through some of the axes, the last of them fastest."""
    index = [ZERO] * len(shape)
    for counter, axes in parts:
        for axis, digit in zip(axes, digits(counter, [shape[axis] for axis in axes])):
            index[axis] = digit
    return index


def pointwise(schedule: Schedule, name: str, form: Pointwise, result: Callable[[Index], Expr], terms: int = 1) -> None:
    """A form's epilogue, with one thread for each element, in the order of its output's memory."""
    index = spread(form.epilogue.shape, (ROW, form.epilogue.outputs[0].order))
    writes = written(form.epilogue, form.compute_type, index, {RESULT: result(index)})
    schedule.map(name, form.compute_type, writes, prod(form.epilogue.shape), terms=terms)


def check_range(schedule: Schedule, integers: View, least: int, most: int, message: str) -> None:
    integers = integers.distinct()
    value = read(integers, digits(COLUMN, integers.shape), integer=True)
    schedule.check(integers.size, (value < argument(least)) | (value > argument(most)), message)


def lanes_for(rows: int, columns: int, is_contiguous: bool) -> str:
    return "columns" if columns >= SHARED_FROM and (is_contiguous or rows < MANY_ROWS) else "rows"


def _compact(nest: Nest) -> tuple[Epilogue, int]:
    """With its axes in the order of memory, the reduced ones last, and merged. Also gives how many are not reduced."""
    epilogue = nest.epilogue
    model = max(epilogue.views, key=lambda view: view.distinct().size) if nest.reduced else epilogue.outputs[0]
    kept, summed = ([a for a in model.order if (a in nest.reduced) == side] for side in (False, True))
    views, outer = [view.permute([*kept, *summed]) for view in epilogue.views], len(kept)
    for axis in reversed(range(1, len(epilogue.shape))):
        if axis != len(kept) and (joined := merged(views, axis - 1, axis + 1)):
            views, outer = joined, outer - (axis < len(kept))
    return Epilogue(tuple(views), epilogue.values, epilogue.numbers), outer


def nest_rule(schedule: Schedule, nest: Nest) -> None:
    epilogue, outer = _compact(nest)
    rows, columns = prod(epilogue.shape[:outer]), prod(epilogue.shape[outer:])
    if rows < FEW_ROWS and columns > 2 * PIECE and any(node.op == "reduce" for node in walk(epilogue.values)):
        return _in_pieces(schedule, epilogue, outer, nest.compute_type)

    def folded(node: Expr) -> Expr | None:
        if node.op != "reduce":
            return None
        if lanes == "rows":
            return serial_fold(node.payload, COLUMN, columns, node.args[0])
        return fold(node.payload, COLUMN, ZERO, size(columns), node.args[0])

    index = [*digits(ROW, epilogue.shape[:outer]), *digits(COLUMN, epilogue.shape[outer:])]
    is_contiguous = columns > 1 and any(view.strides[-1] == view.dtype.size for view in epilogue.views)
    name, lanes = "reduce" if nest.reduced else "map", lanes_for(rows, columns, is_contiguous)
    writes = written(epilogue, nest.compute_type, index, {}, folded)
    schedule.map(name, nest.compute_type, writes, rows, columns, lanes)


def _in_pieces(schedule: Schedule, epilogue: Epilogue, outer: int, compute_type: DType) -> None:
    """Few, long rows: each reduction is one launch over pieces and one over their results. Then comes a map."""
    kept, summed = epilogue.shape[:outer], epilogue.shape[outer:]
    rows, columns = prod(kept), prod(summed)
    pieces, totals = ceil_div(columns, PIECE), dict[Expr, View]()

    def values(roots: Sequence[Expr], row: Expr, column: Expr) -> tuple[Expr, ...]:
        marks = {node: Expr("total", (), number) for number, node in enumerate(totals)}
        expressions = _replaced(roots, marks)
        known = {marks[node]: read(view, [row], integer=view.dtype is S64) for node, view in totals.items()}
        index = [*digits(row, kept), *digits(column, summed)]
        return evaluated(Epilogue(epilogue.views, expressions, epilogue.numbers), compute_type, index, known)

    for node in (node for node in walk(epilogue.values) if node.op == "reduce"):
        row, piece = digits(ROW, (rows, pieces))
        (term,), start = values(node.args, row, COLUMN), times(piece, PIECE)
        kind = kinds_of([term], compute_type)[term]
        parts, total = (View.dense(shape, kind if kind.is_float else S64) for shape in ((rows, pieces), (rows,)))
        partial = fold(node.payload, COLUMN, start, at_most(start + PIECE, argument(columns)), term)
        schedule.map("reduce", compute_type, [write(parts, [row, piece], partial)], rows * pieces, 1, "columns", PIECE)
        part = read(parts, [ROW, COLUMN], integer=not kind.is_float)
        joined = fold(node.payload, COLUMN, ZERO, argument(pieces), part)
        schedule.map("reduce", compute_type, [write(total, [ROW], joined)], rows, lanes="columns")
        totals[node] = total
    is_spread = any(any(view.strides[outer:]) for view in epilogue.outputs)
    row, column = digits(ROW, (rows, columns if is_spread else 1))
    index = [*digits(row, kept), *digits(column, summed)]
    writes = [write(view, index, value) for view, value in zip(epilogue.outputs, values(epilogue.values, row, column))]
    schedule.map("map", compute_type, writes, rows * (columns if is_spread else 1))


def _replaced(roots: Sequence[Expr], marks: dict[Expr, Expr]) -> tuple[Expr, ...]:
    """From the top down, so that a marked node is found even where it has marked nodes below it."""
    new = dict(marks)
    for node in walk(roots, marks.__contains__):
        if node not in new:
            new[node] = Expr(node.op, tuple(new[arg] for arg in node.args), node.payload)
    return tuple(new[root] for root in roots)


def scan_rule(schedule: Schedule, form: Scan) -> None:
    """After each pass, an element holds the sum of RADIX times as many of those up to it."""
    integer, source, step = not form.x.dtype.is_float, form.x, 1

    def total(index: Index) -> Expr:
        earlier = index[-2] - times(TERM, step)
        term = read(source, [*index[:-2], earlier, index[-1]], earlier >= 0, integer)
        return fold("sum", TERM, ZERO, argument(RADIX), term)

    while True:
        is_last = step * RADIX >= source.shape[-2]
        target = View.dense(source.shape, S64 if integer else form.compute_type, source.order)
        epilogue = form.epilogue if is_last else Epilogue((target,), (RESULT,))
        pointwise(schedule, "scan", replace(form, epilogue=epilogue), total, RADIX)
        if is_last:
            return
        source, step = target, step * RADIX


def indexed_rule(schedule: Schedule, form: Indexed) -> None:
    """A scatter's thread takes, in order, all of the positions that could write one element."""
    shape, extent, out = form.epilogue.shape, form.extent, form.epilogue.outputs[0]
    check_range(schedule, form.indices, *form.allowed)
    serial = [axis for axis in range(out.rank) if form.scatters and not out.strides[axis]]
    parallel = [axis for axis in out.order if axis not in serial]
    index = spread(shape, (ROW, parallel), (COLUMN, serial))
    chosen = read(form.indices, index, integer=True)
    index = [select(chosen < 0, chosen + argument(extent), chosen), *index]
    source, *views = (with_axis(view, step) for view, step in zip((form.source, *form.epilogue.views), form.steps))
    epilogue = Epilogue(tuple(views), form.epilogue.values, form.epilogue.numbers)
    writes = written(epilogue, form.compute_type, index, {RESULT: read(source, index, integer=form.is_integer)})
    rows, columns = (prod(shape[axis] for axis in axes) for axes in (parallel, serial))
    name, lanes = "scatter" if form.scatters else "gather", "ordered" if columns > 1 else "rows"
    schedule.map(name, form.compute_type, writes, rows, columns, lanes)
