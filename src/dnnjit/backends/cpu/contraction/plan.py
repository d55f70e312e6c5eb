"""Chooses how a matrix product runs: as it is, in words, on a matrix unit, or in slices of K."""

from dataclasses import replace
from importlib import import_module
from math import prod
from typing import Any

from dnnjit.backends.cpu.contraction.costs import Method, outer_cycles, rated_methods
from dnnjit.backends.cpu.contraction.gemm import CheckEnds
from dnnjit.backends.cpu.contraction.launch import launch_gemm
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import F32
from dnnjit.core.view import View, ceil_div, pieces
from dnnjit.expr.node import lift
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged, with_result
from dnnjit.ir.families import Contraction, Nest, ends_message
from dnnjit.ir.integers import is_byte
from dnnjit.jit.specs import runtime

SPLIT_K = 4096  # K is cut into slices this long, by shape alone, where M and N leave threads nothing to share
SPLIT_OUTPUTS = 64 * 64


def plan_contraction(schedule: Schedule, form: Contraction) -> None:
    if form.dot is None and not form.scales and is_byte(form.a.dtype) and is_byte(form.b.dtype):
        _in_words().plan_bytes(schedule, form)
    else:
        plan_product(schedule, form)


def plan_product(schedule: Schedule, form: Contraction) -> None:
    if form.ends:
        message = ends_message(form.a.shape[-2])
        schedule.check(CheckEnds(form.compute_type, Ref.of(form.ends), *map(runtime, form.a.shape[:2])), message)
    else:
        form = _simplified(form)
    *batch, m, n = form.epilogue.shape
    k_size = form.a.shape[-1]
    if form.ends or form.scales:
        cycles = outer_cycles(schedule, form) / (batch[0] if form.ends else 1)
        launch_gemm(schedule, Method("gemm_grouped" if form.ends else "gemm_scaled", cycles, form, False))
    elif form.dot and form.dot.style == "matrix":
        import_module("dnnjit.backends.cpu.contraction.amx").plan_matrices(schedule, form)
    elif k_size == 0:
        schedule.add(Nest(with_result(form.epilogue, lift(0.0)), form.compute_type))
    elif k_size >= 2 * SPLIT_K and prod(batch) * m * n <= SPLIT_OUTPUTS and form.dot is None:
        _plan_slices(schedule, form)
    elif form.compute_type is F32 and form.a.dtype.is_float and (dot := _float_dot(schedule, form)):
        _in_words().plan_vnni(schedule, form, dot)
    else:
        methods = {method.name: method for method in rated_methods(schedule, form)}
        launch_gemm(schedule, methods[schedule.choose({name: method.cycles for name, method in methods.items()})])


def _simplified(form: Contraction) -> Contraction:
    """With as few batch axes as possible. One that B does not follow joins M."""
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


def _in_words() -> Any:
    """The rewrite for dot-product instructions. A product of f32 has no use for it, so it is imported on first need."""
    return import_module("dnnjit.backends.cpu.contraction.dot_products")


def _float_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    rows = *schedule.target.dots, *schedule.target.matrices
    is_offered = any((dot.a, dot.b) == (form.a.dtype, form.b.dtype) for dot in rows)
    return _in_words().float_dot(schedule, form) if is_offered else None
