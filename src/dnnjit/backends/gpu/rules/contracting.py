"""A sum of products whose factors are formulas of the indices: tiled where that pays, else one sum to a thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from dnnjit.backends.gpu.indexing import (
    ALWAYS,
    ONE,
    ZERO,
    Index,
    Write,
    argument,
    digits,
    fold,
    plus,
    read,
    size,
    times,
    where,
    write,
    written,
)
from dnnjit.backends.gpu.kernels import BATCH, COLUMN, DEPTH, ROW, Product
from dnnjit.backends.gpu.rules.nests import TERM, lanes_for, spread
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.dtypes import S32, S64, DType
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.node import Expr, apply, rewrite
from dnnjit.expr.primitives import as_f64, at_most, not_equal, select, to_integer, to_real
from dnnjit.ir.epilogue import RESULT, Epilogue
from dnnjit.ir.integers import EXACT, SUM_OF_A, SUM_OF_B, TERMS, is_byte, magnitude, mentions

THIN = 4  # with fewer rows or columns, a tile would be nearly empty
WIDE = 16  # columns that make even one row worth a tile, where a back end has one for that
FEW_RESULTS = 1 << 16  # too few to fill a device, so that a deep sum is cut into slices
SLICE = 2048  # the least depth of one
MOST_SLICES = 256

Bounds = Callable[[Index], tuple[Expr, Expr]]
Loader = Callable[[Index, Index], Expr]  # of the result's index and the term's


@dataclass(frozen=True)
class Factor:
    load: Loader
    dtype: DType  # holds each of its values exactly
    along_depth: bool  # whether the last axis of the terms steps through its memory


@dataclass(frozen=True)
class Sums:
    """RESULT[index] = sum over the terms of a b. Axes that are neither `rows` nor `columns` are the batch's."""

    name: str
    shape: Shape
    rows: Sequence[int]  # b does not depend on these axes
    columns: Sequence[int]  # nor a on these
    terms: Shape
    a: Factor
    b: Factor
    compute_type: DType
    whole: bool = False  # whether the factors are 64-bit integers
    depths: Bounds | None = None  # for a batch, the numbers of the terms that count
    heights: Bounds | None = None  # and of the rows that exist
    present: Loader | None = None  # where this fails, a is 0 and the term does not count even if b is infinite

    @property
    def accumulator(self) -> DType:
        if not self.whole:
            return self.compute_type
        return S32 if prod(self.terms) * magnitude(self.a.dtype) * magnitude(self.b.dtype) < 2**31 else S64

    def factors(self, index: Index, number: Expr) -> list[Expr]:
        term = digits(number, self.terms)
        values = [factor.load(index, term) for factor in (self.a, self.b)]
        return [to_integer(value, S32.bits) for value in values] if self.accumulator is S32 else values

    def range(self, index: Index) -> tuple[Expr, Expr]:
        return self.depths(index) if self.depths else (ZERO, argument(prod(self.terms)))

    def folded(self, index: Index, start: Expr, stop: Expr) -> Expr:
        a, b = self.factors(index, TERM)
        counts = self.present(index, digits(TERM, self.terms)) if self.present else ALWAYS
        return fold("sum", TERM, start, stop, where(counts, a * b, 0))


def are_whole(a: View, b: View) -> bool:
    return is_byte(a.dtype) and is_byte(b.dtype)


def steps_along(view: View, axis: int) -> bool:
    return view.shape[axis] > 1 and abs(view.strides[axis]) == view.dtype.size


def contract(schedule: Schedule, sums: Sums, epilogue: Epilogue) -> None:
    """The body, with RESULT and the sums that zero points need."""
    extra: dict[Expr, View] = {}
    ones = Factor(lambda index, term: ONE, sums.a.dtype, True)
    if mentions(epilogue, SUM_OF_A):
        extra[SUM_OF_A] = _stored(schedule, replace(sums, b=ones), sums.columns)
    inside = sums.present and replace(ones, load=lambda i, t: to_integer(sums.present(i, t), S64.bits))  # type: ignore[misc]
    counted, same_rows = replace(sums, a=inside or ones), () if inside else sums.rows
    if mentions(epilogue, SUM_OF_B):
        extra[SUM_OF_B] = _stored(schedule, counted, same_rows)
    if mentions(epilogue, TERMS):
        extra[TERMS] = _stored(schedule, replace(counted, b=ones), [*same_rows, *sums.columns])

    def finish(index: Index, total: Expr) -> list[Write]:
        known: Mapping[Expr, Expr] = {leaf: as_f64(read(view, index, whole=True)) for leaf, view in extra.items()}
        if not sums.whole:
            return written(epilogue, sums.compute_type, index, {RESULT: total})
        exact = Expr("exact")
        values = rewrite(epilogue.values, lambda node: exact if node is EXACT else None)
        known = {**known, exact: as_f64(total), RESULT: to_real(total)}
        return written(replace(epilogue, values=values), sums.compute_type, index, known)

    launch(schedule, sums, finish, epilogue.outputs[0].order)


def _stored(schedule: Schedule, sums: Sums, constant: Sequence[int]) -> View:
    """Integer sums in a temporary. They do not vary along the `constant` axes."""
    shape = tuple(1 if axis in constant else n for axis, n in enumerate(sums.shape))
    target = View.dense(shape, S64)

    def finish(index: Index, total: Expr) -> list[Write]:
        return [write(target, index, apply("widen", total) if sums.accumulator is S32 else total)]

    launch(schedule, replace(sums, shape=shape, heights=None), finish, range(len(shape)))
    return target.broadcast(sums.shape)


def launch(schedule: Schedule, sums: Sums, finish: Callable[[Index, Expr], list[Write]], order: Sequence[int]) -> None:
    """`finish` gives what is written for an index and its sum. `order` is that of the output's memory."""
    depth, results = prod(sums.terms), prod(sums.shape)
    height, width = (prod(sums.shape[axis] for axis in axes) for axes in (sums.rows, sums.columns))
    is_thin = width < THIN or (height < THIN and not (schedule.splits_sums and width >= WIDE))
    is_deep = results < FEW_RESULTS and depth >= 4 * SLICE and not (sums.depths or sums.heights)
    if is_deep and (is_thin or not schedule.splits_sums):
        return _in_slices(schedule, sums, finish, order)
    if is_thin and not sums.heights:
        index = spread(sums.shape, (ROW, order))
        streamed = sums.b if height < width else sums.a
        lanes = lanes_for(results, depth, streamed.along_depth and sums.terms[-1:] > (THIN,))
        writes = finish(index, sums.folded(index, *sums.range(index)))
        return schedule.map(f"{sums.name}_thin", sums.compute_type, writes, results, 1, lanes, depth)
    batch = [axis for axis in range(len(sums.shape)) if axis not in (*sums.rows, *sums.columns)]
    outer = spread(sums.shape, (BATCH, batch))
    top, bottom = sums.heights(outer) if sums.heights else (ZERO, argument(height))
    inner = spread(sums.shape, (plus(top, ROW), sums.rows), (COLUMN, sums.columns))
    index = [plus(*pair) for pair in zip(outer, inner)]
    (start, stop), (a, b), total = sums.range(outer), sums.factors(index, DEPTH), Expr("sum", (), sums.accumulator)
    if sums.present and not sums.whole:  # a NaN may be 0 times a weight that is no term: then the sum is taken again
        is_nan = not_equal(total, total)
        total = select(is_nan, sums.folded(index, start, select(is_nan, stop, start)), total)
    hints = (sums.a.dtype, sums.b.dtype), (sums.a.along_depth, sums.b.along_depth)
    rows = bottom if top is ZERO else bottom - top
    outline = Product(sums.compute_type, (), rows, argument(width), start, stop, a, b, sums.accumulator, *hints)
    grid = results // max(height * width, 1), height, width
    schedule.launch(sums.name, outline, finish(index, total), grid, results * depth)


def _in_slices(
    schedule: Schedule, sums: Sums, finish: Callable[[Index, Expr], list[Write]], order: Sequence[int]
) -> None:
    depth, kind = prod(sums.terms), sums.accumulator
    length = max(SLICE, ceil_div(depth, MOST_SLICES))
    parts = View.dense((ceil_div(depth, length), *sums.shape), kind)

    def depths(index: Index) -> tuple[Expr, Expr]:
        return (start := times(index[0], length)), at_most(start + argument(length), argument(depth))

    def inner(load: Loader) -> Loader:
        return lambda index, term: load(index[1:], term)

    a, b = (replace(factor, load=inner(factor.load)) for factor in (sums.a, sums.b))
    rows, columns = ([axis + 1 for axis in axes] for axes in (sums.rows, sums.columns))
    sliced = replace(sums, shape=parts.shape, rows=rows, columns=columns, a=a, b=b, depths=depths)
    sliced = replace(sliced, present=sums.present and inner(sums.present))
    launch(schedule, sliced, lambda index, total: [write(parts, index, total)], range(parts.rank))
    index = spread(sums.shape, (ROW, order))
    part = read(parts, [TERM, *index], whole=sums.whole)
    total = fold("sum", TERM, ZERO, size(parts.shape[0]), to_integer(part, S32.bits) if kind is S32 else part)
    schedule.map("map", sums.compute_type, finish(index, total), prod(sums.shape))
