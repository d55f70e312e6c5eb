"""Implicit GEMM, whose inputs are expressions of the indices: tiled where that pays, else one sum to a thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from dnnjit.backends.gpu.elements import Write, fold, read, write, written
from dnnjit.backends.gpu.indexing import ALWAYS, ONE, ZERO, Index, argument, digits, plus, size, times, where
from dnnjit.backends.gpu.kernels import BATCH, COLUMN, ROW, GemmKernel, K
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
FEW_RESULTS = 1 << 16  # too few to fill a device, so that a long K is split into slices
SLICE = 2048  # the least K of a slice
MOST_SLICES = 256

Bounds = Callable[[Index], tuple[Expr, Expr]]
Finish = Callable[[Index, Expr], list[Write]]  # gives what is written for an index and its sum
Loader = Callable[[Index, Index], Expr]  # of the result's index and the term's


@dataclass(frozen=True)
class GemmInput:
    load: Loader
    dtype: DType  # holds each of its values exactly
    along_k: bool  # whether the last axis of the terms steps through its memory


@dataclass(frozen=True)
class ImplicitGemm:
    """RESULT[index] = sum over the terms of a b. Axes that are neither `rows` nor `columns` are the batch's."""

    name: str
    shape: Shape
    rows: Sequence[int]  # b does not depend on these axes
    columns: Sequence[int]  # nor a on these
    terms: Shape
    a: GemmInput
    b: GemmInput
    compute_type: DType
    integer: bool = False  # whether the factors are 64-bit integers
    k_range: Bounds | None = None  # for a batch, the numbers of the terms that count
    m_range: Bounds | None = None  # and of the rows that exist
    present: Loader | None = None  # where this fails, a is 0 and the term does not count even if b is infinite

    @staticmethod
    def of(name: str, shape: Shape, rows: int, terms: Shape, a: GemmInput, b: GemmInput, kind: DType) -> "ImplicitGemm":
        """Where the last axis is the columns, and the `rows` axes before it are the rows."""
        last = len(shape) - 1
        return ImplicitGemm(name, shape, range(last - rows, last), [last], terms, a, b, kind)

    @property
    def accumulator(self) -> DType:
        if not self.integer:
            return self.compute_type
        return S32 if prod(self.terms) * magnitude(self.a.dtype) * magnitude(self.b.dtype) < 2**31 else S64

    def factors(self, index: Index, number: Expr) -> list[Expr]:
        term = digits(number, self.terms)
        values = [factor.load(index, term) for factor in (self.a, self.b)]
        return [to_integer(value, S32.bits) for value in values] if self.accumulator is S32 else values

    def range(self, index: Index) -> tuple[Expr, Expr]:
        return self.k_range(index) if self.k_range else (ZERO, argument(prod(self.terms)))

    def folded(self, index: Index, start: Expr, stop: Expr) -> Expr:
        a, b = self.factors(index, TERM)
        counts = self.present(index, digits(TERM, self.terms)) if self.present else ALWAYS
        return fold("sum", TERM, start, stop, where(counts, a * b, 0))


def are_bytes(a: View, b: View) -> bool:
    return is_byte(a.dtype) and is_byte(b.dtype)


def steps_along(view: View, axis: int) -> bool:
    return view.shape[axis] > 1 and abs(view.strides[axis]) == view.dtype.size


def contract(schedule: Schedule, gemm: ImplicitGemm, epilogue: Epilogue) -> None:
    """Computes the product and its epilogue, with the sums of a and b that zero points need."""
    extra: dict[Expr, View] = {}
    ones = GemmInput(lambda index, term: ONE, gemm.a.dtype, True)
    if mentions(epilogue, SUM_OF_A):
        extra[SUM_OF_A] = _stored(schedule, replace(gemm, b=ones), gemm.columns)
    inside = gemm.present and replace(ones, load=lambda i, t: to_integer(gemm.present(i, t), S64.bits))  # type: ignore[misc]
    counted, same_rows = replace(gemm, a=inside or ones), () if inside else gemm.rows
    if mentions(epilogue, SUM_OF_B):
        extra[SUM_OF_B] = _stored(schedule, counted, same_rows)
    if mentions(epilogue, TERMS):
        extra[TERMS] = _stored(schedule, replace(counted, b=ones), [*same_rows, *gemm.columns])

    def finish(index: Index, total: Expr) -> list[Write]:
        known: Mapping[Expr, Expr] = {leaf: as_f64(read(view, index, integer=True)) for leaf, view in extra.items()}
        if not gemm.integer:
            return written(epilogue, gemm.compute_type, index, {RESULT: total})
        exact = Expr("exact")
        values = rewrite(epilogue.values, lambda node: exact if node is EXACT else None)
        known = {**known, exact: as_f64(total), RESULT: to_real(total)}
        return written(replace(epilogue, values=values), gemm.compute_type, index, known)

    launch(schedule, gemm, finish, epilogue.outputs[0].order)


def _stored(schedule: Schedule, gemm: ImplicitGemm, constant: Sequence[int]) -> View:
    """Integer sums in a temporary. They do not vary along the `constant` axes."""
    shape = tuple(1 if axis in constant else n for axis, n in enumerate(gemm.shape))
    target = View.dense(shape, S64)

    def finish(index: Index, total: Expr) -> list[Write]:
        return [write(target, index, apply("widen", total) if gemm.accumulator is S32 else total)]

    launch(schedule, replace(gemm, shape=shape, m_range=None), finish, range(len(shape)))
    return target.broadcast(gemm.shape)


def launch(schedule: Schedule, gemm: ImplicitGemm, finish: Finish, order: Sequence[int]) -> None:
    """`order` lists the output's axes as they lie in memory."""
    k, results = prod(gemm.terms), prod(gemm.shape)
    height, width = (prod(gemm.shape[axis] for axis in axes) for axes in (gemm.rows, gemm.columns))
    is_thin = width < THIN or (height < THIN and not (schedule.splits_k and width >= WIDE))
    is_deep = results < FEW_RESULTS and k >= 4 * SLICE and not (gemm.k_range or gemm.m_range)
    if is_deep and (is_thin or not schedule.splits_k):
        return _in_slices(schedule, gemm, finish, order)
    if is_thin and not gemm.m_range:
        index = spread(gemm.shape, (ROW, order))
        streamed = gemm.b if height < width else gemm.a
        lanes = lanes_for(results, k, streamed.along_k and gemm.terms[-1:] > (THIN,))
        writes = finish(index, gemm.folded(index, *gemm.range(index)))
        return schedule.map(f"{gemm.name}_thin", gemm.compute_type, writes, results, 1, lanes, k)
    batch = [axis for axis in range(len(gemm.shape)) if axis not in (*gemm.rows, *gemm.columns)]
    outer = spread(gemm.shape, (BATCH, batch))
    top, bottom = gemm.m_range(outer) if gemm.m_range else (ZERO, argument(height))
    inner = spread(gemm.shape, (plus(top, ROW), gemm.rows), (COLUMN, gemm.columns))
    index = [plus(*pair) for pair in zip(outer, inner)]
    (start, stop), (a, b), total = gemm.range(outer), gemm.factors(index, K), Expr("sum", (), gemm.accumulator)
    if gemm.present and not gemm.integer:  # a NaN may be 0 times a weight that is no term: then the sum is taken again
        is_nan = not_equal(total, total)
        total = select(is_nan, gemm.folded(index, start, select(is_nan, stop, start)), total)
    hints = (gemm.a.dtype, gemm.b.dtype), (gemm.a.along_k, gemm.b.along_k)
    rows = bottom if top is ZERO else bottom - top
    outline = GemmKernel(gemm.compute_type, (), rows, argument(width), start, stop, a, b, gemm.accumulator, *hints)
    grid = results // max(height * width, 1), height, width
    schedule.launch(gemm.name, outline, finish(index, total), grid, results * k)


def _in_slices(schedule: Schedule, gemm: ImplicitGemm, finish: Finish, order: Sequence[int]) -> None:
    k, kind = prod(gemm.terms), gemm.accumulator
    length = max(SLICE, ceil_div(k, MOST_SLICES))
    parts = View.dense((ceil_div(k, length), *gemm.shape), kind)

    def k_range(index: Index) -> tuple[Expr, Expr]:
        return (start := times(index[0], length)), at_most(start + argument(length), argument(k))

    def inner(load: Loader) -> Loader:
        return lambda index, term: load(index[1:], term)

    a, b = (replace(factor, load=inner(factor.load)) for factor in (gemm.a, gemm.b))
    rows, columns = ([axis + 1 for axis in axes] for axes in (gemm.rows, gemm.columns))
    sliced = replace(gemm, shape=parts.shape, rows=rows, columns=columns, a=a, b=b, k_range=k_range)
    sliced = replace(sliced, present=gemm.present and inner(gemm.present))
    launch(schedule, sliced, lambda index, total: [write(parts, index, total)], range(parts.rank))
    index = spread(gemm.shape, (ROW, order))
    part = read(parts, [TERM, *index], integer=gemm.integer)
    total = fold("sum", TERM, ZERO, size(parts.shape[0]), to_integer(part, S32.bits) if kind is S32 else part)
    schedule.map("map", gemm.compute_type, finish(index, total), prod(gemm.shape))
