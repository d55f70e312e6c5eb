"""A product of narrow operands, rewritten for dot-product instructions. Zero points become sums of each operand."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.backends.cpu.contraction.amx import matrix_dot
from dnnjit.backends.cpu.contraction.plan import plan_product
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
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import Contraction
from dnnjit.ir.integers import SUM_OF_A, SUM_OF_B


def plan_bytes(schedule: Schedule, form: Contraction) -> None:
    k_size, rank = form.a.shape[-1], form.a.rank
    dot = choose_dot(schedule, form.a, form.b, k_size) if k_size else None
    dot = dot and (matrix_dot(schedule, form) or dot)
    if form.ends and form.compute_type is F64 and not is_raw(form.epilogue):
        dot = None  # groups' rows are known only to the kernel, so their epilogue cannot be a pass of its own
    epilogue = form.epilogue
    for leaf, view, axis in ((SUM_OF_A, form.a, rank - 1), (SUM_OF_B, form.b, rank - 2)):
        epilogue = with_sums(epilogue, leaf, partial(summed, schedule, view, range(axis, axis + 1)))
    if dot is None:  # f64 holds every sum exactly
        plan_product(schedule, replace(form, epilogue=epilogue, compute_type=F64))
        return

    def plan(epilogue: Epilogue) -> None:
        plan_with = partial(plan_vnni, schedule, replace(form, epilogue=epilogue))
        if form.ends or (form.b.buffer.constant and k_size % 4):  # padded otherwise, the two ways could share no panels
            plan_with(dot)
        else:
            plan_both_ways(schedule, form.a, form.b, prod(epilogue.shape) * k_size, dot, plan_with)

    total = integer_sum(schedule, form.a.dtype, dot, form.b, range(rank - 2, rank - 1))
    with_integer_sums(schedule, epilogue, form.compute_type, total, plan)


def plan_vnni(schedule: Schedule, form: Contraction, dot: Dot) -> None:
    a, b = (
        vnni_operand(schedule, form.a, -1, dot.a, dot.style == "matrix"),
        vnni_operand(schedule, form.b, -2, dot.b, False),
    )
    plan_product(schedule, replace(form, a=a, b=b, compute_type=F32, dot=dot))


def float_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    return matrix_dot(schedule, form) or choose_dot(schedule, form.a, form.b, form.a.shape[-1])
