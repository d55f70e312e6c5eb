"""Matrix products: plain, quantized, grouped, sparse and recurrent."""

from dataclasses import replace

from dnnjit.backends.gpu.elements import fold, read
from dnnjit.backends.gpu.indexing import Index, argument, divided
from dnnjit.backends.gpu.kernels import COLUMN
from dnnjit.backends.gpu.rules.contracting import GemmInput, ImplicitGemm, are_bytes, contract, steps_along
from dnnjit.backends.gpu.rules.nests import TERM, check_range, pointwise
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import equal, not_equal
from dnnjit.ir.families import Contraction, SparseProduct, ends_message
from dnnjit.ir.recurrence import Recurrence
from dnnjit.ir.segments import SegmentProduct


def _group(ends: View, group: Expr) -> tuple[Expr, Expr]:
    return read(ends, [group - 1], group > 0, integer=True), read(ends, [group], integer=True)


def check_ends(schedule: Schedule, ends: View, rows: int) -> None:
    start, stop = _group(ends, COLUMN)
    is_wrong = (stop < start) | equal(COLUMN, argument(ends.size - 1)) & not_equal(stop, argument(rows))
    schedule.check(ends.size, is_wrong, ends_message(rows))


def contraction_rule(schedule: Schedule, form: Contraction) -> None:
    (*batch, height, width), k = form.epilogue.shape, form.a.shape[-1]
    a, b = form.a.broadcast((*batch, height, k)), form.b.broadcast((*batch, k, width))
    scales = [view.broadcast((*batch, view.shape[-2], width)) for view in form.scales]
    integer = not scales and are_bytes(a, b)

    def weight(index: Index, term: Index) -> Expr:
        value = read(b, [*index[:-2], *term, index[-1]], integer=integer)
        if not scales:
            return value
        run = divided(term[0], form.run or k // max(scales[0].shape[-2], 1), k)
        scale, *zero_point = (read(view, [*index[:-2], run, index[-1]]) for view in scales)
        return (value - zero_point[0] if zero_point else value) * scale

    left = GemmInput(lambda index, term: read(a, [*index[:-1], *term], integer=integer), a.dtype, steps_along(a, -1))
    right = GemmInput(weight, form.compute_type if scales else b.dtype, steps_along(b, -2))
    shared = [axis for axis in range(len(batch)) if not form.ends and not any(v.strides[axis] for v in (b, *scales))]
    gemm = ImplicitGemm.of("gemm", form.epilogue.shape, 1, (k,), left, right, form.compute_type)
    gemm = replace(gemm, rows=[*shared, len(batch)], integer=integer)
    if ends := form.ends:
        check_ends(schedule, ends, height)
        gemm = replace(gemm, m_range=lambda index: _group(ends, index[0]))
    contract(schedule, gemm, form.epilogue)


def segments_rule(schedule: Schedule, form: SegmentProduct) -> None:
    check_ends(schedule, form.ends, form.a.shape[0])
    a = GemmInput(lambda index, term: read(form.a, [*term, index[1]]), form.a.dtype, steps_along(form.a, 0))
    b = GemmInput(lambda index, term: read(form.b, [*term, index[2]]), form.b.dtype, steps_along(form.b, 0))
    gemm = ImplicitGemm.of("segments", form.epilogue.shape, 1, form.a.shape[:1], a, b, form.compute_type)
    contract(schedule, replace(gemm, k_range=lambda index: _group(form.ends, index[0])), form.epilogue)


def sparse_rule(schedule: Schedule, form: SparseProduct) -> None:
    starts, columns, values = form.a

    def total(index: Index) -> Expr:
        term = read(values, [TERM]) * read(form.b, [read(columns, [TERM], integer=True), index[1]])
        start, stop = (read(starts, [index[0] + side], integer=True) for side in (0, 1))
        return fold("sum", TERM, start, stop, term)

    pointwise(schedule, "sparse", form, total, values.size // form.epilogue.shape[0] + 1)


def recurrence_rule(schedule: Schedule, form: Recurrence) -> None:
    if form.lengths:
        check_range(schedule, form.lengths, *form.allowed)
    schedule.add(*form.unrolled())
