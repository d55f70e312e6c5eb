"""A product of narrow operands, rewritten for dot-product instructions. Zero points become sums of each operand."""

from dataclasses import replace
from functools import partial

from dnnjit.core.dtypes import F32, F64
from dnnjit.cpu.contraction.matrices import matrix_dot
from dnnjit.cpu.contraction.plan import plan_product
from dnnjit.cpu.contraction.words import as_words, choose_dot, is_raw, offset_body, summed, with_integer_sums, with_sums
from dnnjit.cpu.schedule import Schedule
from dnnjit.forms.dots import Dot
from dnnjit.forms.families import Contraction
from dnnjit.forms.integers import SUM_OF_A, SUM_OF_B


def plan_bytes(schedule: Schedule, form: Contraction) -> None:
    depth, rank = form.a.shape[-1], form.a.rank
    dot = choose_dot(schedule, form.a, form.b, depth) if depth else None
    dot = dot and (matrix_dot(schedule, form) or dot)
    if form.ends and form.real is F64 and not is_raw(offset_body(form.body, form.a.dtype, dot)):
        dot = None  # groups' rows are known only to the kernel, so their epilogue cannot be a pass of its own
    body = offset_body(form.body, form.a.dtype, dot)
    for leaf, view, axis in ((SUM_OF_A, form.a, rank - 1), (SUM_OF_B, form.b, rank - 2)):
        body = with_sums(body, leaf, partial(summed, schedule, view, range(axis, axis + 1)))
    if dot is None:  # f64 holds every sum exactly
        plan_product(schedule, replace(form, body=body, real=F64))
    else:
        with_integer_sums(schedule, body, form.real, lambda own: plan_words(schedule, replace(form, body=own), dot))


def plan_words(schedule: Schedule, form: Contraction, dot: Dot) -> None:
    a, b = as_words(schedule, form.a, -1, dot.a, dot.style == "matrix"), as_words(schedule, form.b, -2, dot.b, False)
    plan_product(schedule, replace(form, a=a, b=b, real=F32, dot=dot))


def float_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    return matrix_dot(schedule, form) or choose_dot(schedule, form.a, form.b, form.a.shape[-1])
