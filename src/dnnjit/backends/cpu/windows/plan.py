"""Chooses the kernel for a convolution."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.backends.cpu.contraction.seven_bits import plan_both_ways
from dnnjit.backends.cpu.contraction.vnni import EXACT_IN_S32, choose_dot, integer_sum, with_integer_sums
from dnnjit.backends.cpu.schedule import Schedule, varies
from dnnjit.backends.cpu.windows.dilation import by_phases, too_dilated
from dnnjit.backends.cpu.windows.direct import direct_cycles, plan_direct
from dnnjit.backends.cpu.windows.integers import in_floats, in_vnni_groups, terms, with_window_sums
from dnnjit.backends.cpu.windows.plan_stencil import groups_share_vectors
from dnnjit.backends.cpu.windows.plan_winograd import ONLY_DIRECT, ONLY_WINOGRAD, Choice, best_winograd, plan_winograd
from dnnjit.backends.cpu.windows.planar import plan_planar, planar_cycles
from dnnjit.core.dtypes import F32, S16
from dnnjit.core.view import View
from dnnjit.core.vnni import vnni_group
from dnnjit.expr.node import lift, number
from dnnjit.expr.primitives import as_f64
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import Epilogue, merged, with_result
from dnnjit.ir.families import Contraction, Nest
from dnnjit.ir.integers import SUM_OF_A, SUM_OF_B, TERMS, is_byte, magnitude, mentions
from dnnjit.ir.windows import Convolution, Stencil

SHORT_ROW = 12  # a row of more pixels than this fills its tiles well


def plan_convolution(schedule: Schedule, form: Convolution) -> None:
    if not form.x.size or not form.w.size:
        epilogue = form.epilogue
        for leaf in (SUM_OF_A, SUM_OF_B, TERMS):
            epilogue = with_result(epilogue, as_f64(lift(0.0)), leaf)
        schedule.add(Nest(with_result(epilogue, lift(0.0)), form.compute_type))
        return
    form = _without_unit_axes(form)
    dot = choose_dot(schedule, form.x, form.w, terms(form))
    is_integer = is_byte(form.x.dtype) and is_byte(form.w.dtype)
    if is_integer and (dot is None or _as_stencil(schedule, form)):
        form, dot = replace(in_floats(schedule, form), algorithm="direct"), None
    if simpler := _as_stencil(schedule, form) or _as_product(schedule, form, dot):
        reason = "the groups are narrower than a vector" if isinstance(simpler, Stencil) else "there is only one tap"
        for name in ("winograd", "direct"):
            schedule.refuse(name, reason)
        schedule.add(simpler)
        return
    if too_dilated(schedule, form):
        schedule.add(*by_phases(form))
        return
    if dot and is_integer:
        _plan_integers(schedule, form, dot)
        return
    winograd = ONLY_DIRECT if form.algorithm == "direct" else best_winograd(schedule, form)
    estimates = {"direct": direct_cycles(schedule, form), "planar": planar_cycles(schedule, form)}
    estimates |= {"winograd": winograd} if isinstance(winograd, str) else {winograd.name: winograd.cycles}
    if form.algorithm == "winograd" and not isinstance(winograd, str):
        estimates |= dict.fromkeys(("direct", "planar"), ONLY_WINOGRAD)
    best = schedule.choose(estimates)
    # The planar kernel has code for each remainder of a row. The direct one has not, and adds in the same order.
    if dot and form.compute_type is F32 and best in ("direct", "planar"):
        plan_direct(schedule, in_vnni_groups(schedule, form, dot))
    elif best == "direct" or (best == "planar" != schedule.preferred and varies(form.layer, form.epilogue.shape[2:-1])):
        plan_direct(schedule, form)
    elif best == "planar":
        plan_planar(schedule, form, float(estimates[best]))
    elif not isinstance(winograd, str):
        plan_winograd(schedule, form, winograd)


def _plan_integers(schedule: Schedule, form: Convolution, dot: Dot) -> None:
    winograd = _choose_exact(schedule, form, dot)
    dot = winograd[0] if winograd else dot

    def plan(epilogue: Epilogue) -> None:
        with_dot = partial(in_vnni_groups, schedule, replace(form, epilogue=epilogue))
        if winograd is None:
            products = prod(epilogue.shape) * terms(form)
            plan_both_ways(schedule, form.x, form.w, products, dot, lambda own: plan_direct(schedule, with_dot(own)))
        else:
            plan_winograd(schedule, with_dot(dot), winograd[1])

    total = integer_sum(schedule, form.x.dtype, dot, form.w, range(1, form.w.rank - 1))
    with_integer_sums(schedule, with_window_sums(schedule, form, form.epilogue), form.compute_type, total, plan)


def _choose_exact(schedule: Schedule, form: Convolution, direct: Dot) -> tuple[Dot, Choice] | None:
    """The dot instruction for 16-bit pairs and a Winograd tile, where they beat the `direct` instruction."""
    pairs = next((dot for dot in schedule.target.dots if dot.a is S16), None)
    largest = terms(form) * magnitude(form.x.dtype) * magnitude(form.w.dtype) << len(form.windows)
    if form.algorithm == "direct" or pairs is None or largest > EXACT_IN_S32:
        schedule.refuse("winograd", ONLY_DIRECT if form.algorithm == "direct" else "its sums would not be exact")
        return None
    trial = replace(schedule, launches=[])
    if isinstance(choice := best_winograd(schedule, in_vnni_groups(trial, form, pairs)), str):
        schedule.refuse("winograd", choice)
        return None
    # The estimates count one instruction a step, as with VNNI. Without it, pairs take two, and bytes three.
    cycles = direct_cycles(schedule, in_vnni_groups(trial, form, direct)) * (3 / 2 if direct.limit else 1)
    estimates: dict[str, float | str] = {
        "direct": ONLY_WINOGRAD if form.algorithm == "winograd" else cycles,
        "winograd": choice.cycles,
    }
    return (pairs, choice) if schedule.choose(estimates) == "winograd" else None


def _without_unit_axes(form: Convolution) -> Convolution:
    for axis in reversed(range(len(form.windows))):
        window, extents = form.windows[axis], (form.x.shape[2 + axis], form.epilogue.shape[2 + axis])
        if len(form.windows) > 1 and window.taps == 1 and window.before == 0 and extents == (1, 1):
            windows = form.windows[:axis] + form.windows[axis + 1 :]
            epilogue = replace(form.epilogue, views=tuple(view.at(2 + axis, 0) for view in form.epilogue.views))
            form = replace(form, x=form.x.at(2 + axis, 0), w=form.w.at(1 + axis, 0), windows=windows, epilogue=epilogue)
    return form


def _as_stencil(schedule: Schedule, form: Convolution) -> Stencil | None:
    """The convolution as a stencil, if a vector holds several whole groups."""
    if not groups_share_vectors(form.w.shape, schedule.lanes(form.compute_type)):
        return None
    w = form.w.move(0, -2).merge(form.w.rank - 2, form.w.rank)
    views = merged([view.move(0, -2) for view in (form.x, *form.epilogue.views)], form.x.rank - 2, form.x.rank)
    if views is None or w is None:
        return None
    epilogue = replace(form.epilogue, views=tuple(views[1:]))
    return Stencil(views[0], form.windows, epilogue, form.compute_type, "weighted", w, group=form.w.shape[-1])


def _as_product(schedule: Schedule, form: Convolution, dot: Dot | None) -> Contraction | None:
    """The convolution as a GEMM, if it has one tap and no padding, and its pixels make one axis of rows."""
    x, w, last = form.x, form.w, form.x.rank - 1
    is_ready = x.dtype is form.compute_type or (dot and vnni_group(x.dtype, dot.a).is_ready)
    if not is_ready and (dot is None or x.size * form.compute_type.size > schedule.model.l3.size // 4):
        # A product would convert the whole image first.
        return None
    for axis, (window, outputs) in enumerate(zip(form.windows, form.epilogue.shape[2:]), 2):
        if window.taps > 1 or window.is_padded(x.shape[axis], outputs):
            return None
        x, w = x.slice(axis, -window.before, outputs, window.stride), w.at(1, 0)
    if (views := merged(form.epilogue.views, 2, last)) is None:
        return None
    if x.merge(2, last) is None:  # short rows make poor tiles, so a small image is gathered first
        if x.shape[-2] > SHORT_ROW or x.size * x.dtype.size > schedule.model.l3.size // 4:
            return None
        schedule.add(Nest.copy(x, x := View.dense(x.shape, x.dtype)))
    if (rows := x.merge(2, last)) is None:
        return None
    b = w.insert(1).broadcast((*x.shape[:2], *w.shape[1:]))
    epilogue = replace(form.epilogue, views=tuple(views))
    if mentions(epilogue, TERMS):
        epilogue = with_result(epilogue, as_f64(number(terms(form))), TERMS)
    return Contraction(rows, b, epilogue, form.compute_type)
