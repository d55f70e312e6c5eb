"""Chooses the kernel for a convolution or a stencil."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from dnnjit.core.view import View, pieces
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.windows import stencil
from dnnjit.cpu.windows.direct import direct_cycles, plan_direct
from dnnjit.cpu.windows.plan_winograd import best_winograd, plan_winograd
from dnnjit.expr.node import lift
from dnnjit.forms.body import Body, load, merged, reduced, with_result
from dnnjit.forms.families import Contraction, Nest
from dnnjit.forms.windows import Convolution, Stencil, Window

LANE_BLOCK = 64
LARGE_WINDOW = 256  # taps: so many are better summed as a nest, whose chains of sums stay short


def plan_convolution(schedule: Schedule, form: Convolution) -> None:
    if not form.x.size or not form.w.size:
        schedule.add(Nest(with_result(form.body, lift(0.0)), form.real))
        return
    form = _without_unit_axes(form)
    if simpler := _as_stencil(schedule, form) or _as_product(form):
        reason = "the groups are narrower than a vector" if isinstance(simpler, Stencil) else "there is only one tap"
        for name in ("winograd", "direct"):
            schedule.refuse(name, reason)
        schedule.add(simpler)
        return
    choice = "only the direct sums were allowed" if form.algorithm == "direct" else best_winograd(schedule, form)
    if isinstance(choice, str):
        schedule.refuse("winograd", choice)
    elif (ratio := choice.cycles / direct_cycles(schedule, form)) < 1 or form.algorithm == "winograd":
        schedule.refuse(
            "direct", f"estimated at {1 / ratio:.2f} times the cycles" + ", but not asked for" * (ratio > 1)
        )
        plan_winograd(schedule, form, choice)
        return
    else:
        schedule.refuse(choice.name, f"estimated at {ratio:.2f} times the cycles")
    plan_direct(schedule, form)


def _without_unit_axes(form: Convolution) -> Convolution:
    for axis in reversed(range(len(form.windows))):
        window, extents = form.windows[axis], (form.x.shape[2 + axis], form.body.shape[2 + axis])
        if len(form.windows) > 1 and window.taps == 1 and window.before == 0 and extents == (1, 1):
            windows = form.windows[:axis] + form.windows[axis + 1 :]
            body = replace(form.body, views=tuple(view.at(2 + axis, 0) for view in form.body.views))
            form = replace(form, x=form.x.at(2 + axis, 0), w=form.w.at(1 + axis, 0), windows=windows, body=body)
    return form


def _as_stencil(schedule: Schedule, form: Convolution) -> Stencil | None:
    """Where a vector holds several whole groups."""
    (groups, *_, inputs, outputs), lanes = form.w.shape, schedule.lanes(form.real)
    if groups == 1 or inputs > outputs or outputs >= lanes or lanes % outputs:
        return None
    w = form.w.move(0, -2).merge(form.w.rank - 2, form.w.rank)
    views = merged([view.move(0, -2) for view in (form.x, *form.body.views)], form.x.rank - 2, form.x.rank)
    if views is None or w is None:
        return None
    return Stencil(
        views[0], form.windows, replace(form.body, views=tuple(views[1:])), form.real, "weighted", w, outputs
    )


def _as_product(form: Convolution) -> Contraction | None:
    """Where there is one tap, no padding, and the pixels are one axis of rows."""
    x, w, last = form.x, form.w, form.x.rank - 1
    if x.dtype is not form.real:  # a product would convert the whole image first
        return None
    for axis, (window, outputs) in enumerate(zip(form.windows, form.body.shape[2:]), 2):
        if window.taps > 1 or window.is_padded(x.shape[axis], outputs):
            return None
        x, w = x.slice(axis, -window.before, outputs, window.stride), w.at(1, 0)
    if (views := merged([x, *form.body.views], 2, last)) is None:
        return None
    b = w.insert(1).broadcast((*x.shape[:2], *w.shape[1:]))
    return Contraction(views[0], b, replace(form.body, views=tuple(views[1:])), form.real)


def _in_lane_blocks(form: Stencil) -> Iterator[Stencil]:
    """With blocks of the channels as one more spatial axis, so that a patch need not hold them all."""
    for start, count, size in pieces(form.x.shape[-1], LANE_BLOCK):
        x, *views = (
            view.slice(-1, start * LANE_BLOCK, count * size).split(-1, count, size).move(-2, 1)
            for view in (form.x, *form.body.views)
        )
        yield replace(form, x=x, windows=(Window(1), *form.windows), body=replace(form.body, views=tuple(views)))


def plan_stencil(schedule: Schedule, form: Stencil) -> None:
    x, outputs, rank = form.x, form.body.shape[1:-1], len(form.windows)
    padded = any(w.is_padded(n, m) for w, n, m in zip(form.windows, x.shape[1:], outputs))
    if x.strides[-1] != x.dtype.size and x.shape[-1] > 2 * LANE_BLOCK and not form.w:
        schedule.add(*_in_lane_blocks(form))
        return
    if form.w or padded or (prod(outputs) > 1 and prod(w.taps for w in form.windows) < LARGE_WINDOW):
        stencil.plan_stencil(schedule, form)
        return
    steps = x.strides[1:-1]
    windows = x.restride(
        (*form.body.shape, *(w.taps for w in form.windows)),
        (
            x.strides[0],
            *(w.stride * step for w, step in zip(form.windows, steps)),
            x.strides[-1],
            *(w.dilation * step for w, step in zip(form.windows, steps)),
        ),
        -sum(w.before * step for w, step in zip(form.windows, steps)),
    )
    value = load(windows) * load(windows) if form.kind == "squares" else load(windows)
    totals = View.dense(form.body.shape, form.real, form.body.outputs[0].order)
    wide = totals.restride(totals.shape + (1,) * rank, totals.strides + (0,) * rank)
    store = wide, reduced("max" if form.kind == "max" else "sum", value)
    schedule.add(Nest(Body.of(windows.shape, [store]), form.real, tuple(range(x.rank, x.rank + rank))))
    schedule.add(Nest(with_result(form.body, load(totals)), form.real))
