"""Chooses how a matrix product runs: with FMAs, with dot instructions, on a matrix unit, or split along K."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.backends.cpu.contraction.amx import matrix_dot, plan_matrices
from dnnjit.backends.cpu.contraction.costs import Method, outer_cycles, rated_methods
from dnnjit.backends.cpu.contraction.gemm import check_ends
from dnnjit.backends.cpu.contraction.launch import launch_gemm
from dnnjit.backends.cpu.contraction.seven_bits import plan_both_ways
from dnnjit.backends.cpu.contraction.vnni import (
    choose_dot,
    integer_sum,
    is_raw,
    summed,
    vnni_operand,
    with_integer_sums,
    with_sums,
)
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import F32, F64
from dnnjit.core.view import View, ceil_div, pieces
from dnnjit.expr.node import lift
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged, with_result
from dnnjit.ir.families import Contraction, Nest
from dnnjit.ir.integers import SUM_OF_A, SUM_OF_B, is_byte

SPLIT_K = 4096  # K is cut into slices this long, by shape alone, where M and N leave threads nothing to share
SPLIT_OUTPUTS = 64 * 64


def plan_contraction(schedule: Schedule, form: Contraction) -> None:
    if form.dot is None and not form.scales and is_byte(form.a.dtype) and is_byte(form.b.dtype):
        _plan_bytes(schedule, form)
    else:
        _plan_product(schedule, form)


def _plan_product(schedule: Schedule, form: Contraction) -> None:
    if form.ends:
        check_ends(schedule, form.ends, form.a.shape[0], form.a.shape[1], form.compute_type)
    else:
        form = _simplified(form)
    *batch, m, n = form.epilogue.shape
    k_size = form.a.shape[-1]
    if form.ends or form.scales:
        cycles = outer_cycles(schedule, form) / (batch[0] if form.ends else 1)
        launch_gemm(schedule, Method("gemm_grouped" if form.ends else "gemm_scaled", cycles, form, False))
    elif form.dot and form.dot.style == "matrix":
        plan_matrices(schedule, form)
    elif k_size == 0:
        schedule.add(Nest(with_result(form.epilogue, lift(0.0)), form.compute_type))
    elif k_size >= 2 * SPLIT_K and prod(batch) * m * n <= SPLIT_OUTPUTS and form.dot is None:
        _plan_slices(schedule, form)
    elif form.compute_type is F32 and form.a.dtype.is_float and (dot := _float_dot(schedule, form)):
        _plan_vnni(schedule, form, dot)
    else:
        methods = {method.name: method for method in rated_methods(schedule, form)}
        launch_gemm(schedule, methods[schedule.choose({name: method.cycles for name, method in methods.items()})])


def _simplified(form: Contraction) -> Contraction:
    """The same product with as few batch axes as possible. An axis along which B is broadcast joins M."""
    axes = [axis for axis, n in enumerate(form.epilogue.shape) if n != 1 or axis >= form.a.rank - 2]
    rights = [view.permute(axes) for view in (form.b, *form.scales)]
    views, count = [view.permute(axes) for view in (form.a, *form.epilogue.views)], len(rights)
    for axis in reversed(range(len(axes) - 2)):
        if axis < views[0].rank - 3:
            joined = merged([*rights, *views], axis, axis + 2) or [*rights, *views]
            rights, views = joined[:count], joined[count:]
        elif not any(view.strides[axis] for view in rights) and (fewer := merged(views, axis, axis + 2)):
            rights, views = [view.at(axis, 0) for view in rights], fewer
    epilogue = replace(form.epilogue, views=tuple(views[1:]))
    return replace(form, a=views[0], b=rights[0], epilogue=epilogue, scales=tuple(rights[1:]))


def _plan_slices(schedule: Schedule, form: Contraction) -> None:
    parts = View.dense([ceil_div(form.a.shape[-1], SPLIT_K), *form.epilogue.shape], form.compute_type)
    for start, count, k_size in pieces(form.a.shape[-1], SPLIT_K):
        a, b = (
            view.slice(-1, start * SPLIT_K, count * k_size).split(-1, count, k_size).move(-2, 0)
            for view in (form.a, form.b.mT)
        )
        out = parts.slice(0, start, count)
        schedule.add(Contraction(a, b.mT, Epilogue((out,), (RESULT,)), form.compute_type))
    total = View.dense(form.epilogue.shape, form.compute_type)
    schedule.add(Nest.reduce("sum", parts, total, form.compute_type))
    schedule.add(Nest(with_result(form.epilogue, load(total)), form.compute_type))


def _plan_bytes(schedule: Schedule, form: Contraction) -> None:
    """A product of 8-bit integers, by dot instructions. Zero points become sums of each operand."""
    k_size, rank = form.a.shape[-1], form.a.rank
    dot = choose_dot(schedule, form.a, form.b, k_size) if k_size else None
    dot = dot and (matrix_dot(schedule, form) or dot)
    if form.ends and form.compute_type is F64 and not is_raw(form.epilogue):
        dot = None  # groups' rows are known only to the kernel, so their epilogue cannot be a pass of its own
    epilogue = form.epilogue
    for leaf, view, axis in ((SUM_OF_A, form.a, rank - 1), (SUM_OF_B, form.b, rank - 2)):
        epilogue = with_sums(epilogue, leaf, partial(summed, schedule, view, range(axis, axis + 1)))
    if dot is None:  # f64 holds every sum exactly
        _plan_product(schedule, replace(form, epilogue=epilogue, compute_type=F64))
        return

    def plan(epilogue: Epilogue) -> None:
        plan_with = partial(_plan_vnni, schedule, replace(form, epilogue=epilogue))
        # The two instructions would pad K differently, and so could not share a packed B.
        if form.ends or (form.b.buffer.constant and k_size % 4):
            plan_with(dot)
        else:
            plan_both_ways(schedule, form.a, form.b, prod(epilogue.shape) * k_size, dot, plan_with)

    total = integer_sum(schedule, form.a.dtype, dot, form.b, range(rank - 2, rank - 1))
    with_integer_sums(schedule, epilogue, form.compute_type, total, plan)


def _plan_vnni(schedule: Schedule, form: Contraction, dot: Dot) -> None:
    a = vnni_operand(schedule, form.a, -1, dot.a, dot.style == "matrix")
    b = vnni_operand(schedule, form.b, -2, dot.b, False)
    _plan_product(schedule, replace(form, a=a, b=b, compute_type=F32, dot=dot))


def _float_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    return matrix_dot(schedule, form) or choose_dot(schedule, form.a, form.b, form.a.shape[-1])
