"""A widely dilated window as dense ones, so that a packed input need not hold the gaps between its taps.

With p = dilation / gcd(stride, dilation), outputs that are p apart read inputs that are whole dilations apart: a dense
window on a thinned-out axis. The p phases become one more spatial axis, with a single tap.
"""

from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import gcd, prod
from typing import TypeVar

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.view import View
from dnnjit.ir.windows import Convolution, Stencil, Window

Windowed = TypeVar("Windowed", Convolution, Stencil)
Edges = tuple[int, int, int]


def window_bytes(form: Convolution | Stencil) -> int:
    """The bytes of the packed input for one output."""
    return int(prod(w.span() for w in form.windows) * form.x.shape[-1] * form.compute_type.size)


def too_dilated(schedule: Schedule, form: Convolution | Stencil) -> bool:
    return window_bytes(form) > schedule.model.l2.size and any(w.span() > w.taps for w in form.windows)


def _runs(count: int, key: Callable[[int], Edges]) -> Iterator[tuple[Edges, int, int]]:
    """Each key, its first index and how many have it. A key does not come back, so the ends are found by halving."""
    start = 0
    while start < count:
        own = key(start)
        stop = bisect(range(count), False, start, key=lambda index: key(index) != own)
        yield own, start, stop - start
        start = stop


def by_phases(form: Windowed) -> Iterator[Windowed]:
    """For the axis with the widest gaps: one form for each run of phases that meet the image's edges alike."""
    gaps = [w.span() / w.taps for w in form.windows]
    number: int = gaps.index(max(gaps))
    axis: int = number - len(form.windows) - 1
    window: Window = form.windows[number]
    common = gcd(window.stride, window.dilation)
    inputs, outputs, period = form.x.shape[axis], form.epilogue.shape[axis], window.dilation // common

    def edges(phase: int) -> Edges:
        """The padding before the thinned-out axis, its inputs, and its outputs."""
        skipped, first = divmod(phase * window.stride - window.before, window.dilation)
        return -skipped, len(range(first, inputs, window.dilation)), len(range(phase, outputs, period))

    def thinned(view: View, first: int, phases: int, phase_step: int, count: int, step: int) -> View:
        stride = view.strides[axis]
        return view.restride(
            (*view.shape[:axis], phases, count, *view.shape[axis + 1 :]),
            (*view.strides[:axis], phase_step * stride, step * stride, *view.strides[axis + 1 :]),
            first * stride,
        )

    for (before, reads, writes), phase, phases in _runs(min(period, outputs), edges):
        first = (phase * window.stride - window.before) % window.dilation
        dense = Window(window.taps, window.stride // common, 1, before, window.skips)
        views = tuple(thinned(view, phase, phases, 1, writes, period) for view in form.epilogue.views)
        changed = replace(
            form,
            x=thinned(form.x, first, phases, window.stride, reads, window.dilation),
            windows=(*form.windows[:number], Window(1), dense, *form.windows[number + 1 :]),
            epilogue=replace(form.epilogue, views=views),
        )
        yield changed if form.w is None else replace(changed, w=form.w.insert(axis - 2))
