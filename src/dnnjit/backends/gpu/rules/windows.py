"""Convolution, pooling, resampling and their gradients. A window is arithmetic on indices, and padding is a mask."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from dnnjit.backends.gpu import indexing
from dnnjit.backends.gpu.elements import fold, read, serial_fold, written
from dnnjit.backends.gpu.indexing import ZERO, Index, argument, both, digits, numbered, plus, size, times, where
from dnnjit.backends.gpu.kernels import ROW
from dnnjit.backends.gpu.rules.contracting import GemmInput, ImplicitGemm, Loader, are_bytes, contract, steps_along
from dnnjit.backends.gpu.rules.nests import TERM, pointwise, spread
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import equal, not_equal, select, to_real
from dnnjit.ir.adjoints import WINNER, WeightGradient, WindowGather
from dnnjit.ir.epilogue import RESULT
from dnnjit.ir.windows import ChannelSums, Convolution, Interpolation, Stencil, Window

# From the result's index and the term's: x's group and image, the output pixel, the tap, and x's channel.
WindowIndex = Callable[[Index, Index], tuple[Index, Index, Index, Expr]]


def _slid(
    windows: Sequence[Window], inputs: Sequence[int], outputs: Sequence[int], place: Index, taps: Index
) -> tuple[list[Expr], list[Expr]]:
    """The input that a tap reads, and for each axis whether that lies inside the image."""
    index, inside = [], []
    for window, extent, count, o, t in zip(windows, inputs, outputs, place, taps, strict=True):
        index.append(i := plus(times(o, window.stride), times(t, window.dilation), size(-window.before)))
        inside.append((i >= 0) & (i < argument(extent)) if window.is_padded(extent, count) else both())
    return index, inside


def _window_input(
    form: Convolution | WeightGradient, outputs: Sequence[int], axes: WindowIndex, k_axis: int, integer: bool = False
) -> tuple[GemmInput, Loader]:
    """x as the left input of an implicit GEMM, and the mask of the terms that count."""

    def pixel(index: Index, term: Index) -> Expr:
        outer, output, tap, channel = axes(index, term)
        place, inside = _slid(form.windows, form.x.shape[2:-1], outputs, output, tap)
        return read(form.x, [*outer, *place, channel], both(*inside), integer)

    def present(index: Index, term: Index) -> Expr:
        _, inside = _slid(form.windows, form.x.shape[2:-1], outputs, *axes(index, term)[1:3])
        return both(*(ok for ok, window in zip(inside, form.windows) if window.skips or integer))

    return GemmInput(pixel, form.x.dtype, steps_along(form.x, k_axis)), present


def convolution_rule(schedule: Schedule, form: Convolution) -> None:
    w, shape, integer = form.w, form.epilogue.shape, are_bytes(form.x, form.w)
    a, present = _window_input(form, shape[2:-1], lambda i, t: (i[:2], i[2:-1], t[:-1], t[-1]), -1, integer)
    b = GemmInput(lambda i, t: read(w, [i[0], *t, i[-1]], integer=integer), w.dtype, steps_along(w, -2))
    masks = present if present([ZERO] * len(shape), [ZERO] * (w.rank - 2)) is not both() else None
    gemm = ImplicitGemm.of("conv", shape, len(shape) - 2, w.shape[1:-1], a, b, form.compute_type)
    contract(schedule, replace(gemm, integer=integer, present=masks), form.epilogue)


def weight_gradient_rule(schedule: Schedule, form: WeightGradient) -> None:
    dy, shape = form.dy, form.epilogue.shape
    a, present = _window_input(form, dy.shape[2:-1], lambda i, t: ([i[0], t[0]], t[1:], i[1:-2], i[-2]), -2)
    b = GemmInput(lambda i, t: read(dy, [i[0], *t, i[-1]]), dy.dtype, steps_along(dy, -2))
    masks = present if any(window.skips for window in form.windows) else None
    gemm = ImplicitGemm.of("conv_weights", shape, len(shape) - 2, dy.shape[1:-1], a, b, form.compute_type)
    contract(schedule, replace(gemm, present=masks), form.epilogue)


def stencil_rule(schedule: Schedule, form: Stencil) -> None:
    """Operations describe narrow groups as a `Convolution`, so a weighted result has one input."""
    x, taps, spatial = form.x, [window.taps for window in form.windows], slice(1 + form.has_blocks, -1)

    def joined(index: Index) -> Expr:
        tap = digits(TERM, taps)
        place, inside = _slid(form.windows, x.shape[spatial], form.epilogue.shape[spatial], index[spatial], tap)
        value = read(x, [*index[: spatial.start], *place, index[-1]], both(*inside))
        if form.w is not None:
            term = where(both(*inside), value * read(form.w, [*index[: form.has_blocks], *tap, ZERO, index[-1]]), 0.0)
        else:
            term = {"sum": value, "squares": value * value}.get(form.kind, where(both(*inside), value, float("-inf")))
        return serial_fold(form.reduction, TERM, prod(taps), term)

    pointwise(schedule, "stencil", form, joined, prod(taps))


def channel_sums_rule(schedule: Schedule, form: ChannelSums) -> None:
    *_, blocks, _, length = form.x.shape

    def joined(index: Index) -> Expr:
        *outer, block, pixel, lane = index
        channel = plus(times(block, length), lane, TERM, size(-form.reach))
        inside = (channel >= 0) & (channel < argument(form.channels))
        block, lane = digits(where(inside, channel, ZERO), (blocks, length))
        value = read(form.x, [*outer, block, pixel, lane], inside)
        return fold("sum", TERM, ZERO, argument(2 * form.reach + 1), value * value if form.squares else value)

    pointwise(schedule, "channel_sums", form, joined, 2 * form.reach + 1)


def interpolation_rule(schedule: Schedule, form: Interpolation) -> None:
    batch = form.x.rank - 1 - len(form.taps)

    def blended(index: Index, place: Index = ()) -> Expr:
        if len(place) == len(form.taps):
            return read(form.x, [*index[:batch], *place, index[-1]])
        (indices, weights), o = form.taps[len(place)], index[batch + len(place)]
        total = None
        for t in map(size, range(indices.shape[1])):
            value = blended(index, [*place, read(indices, [o, t], integer=True)])
            value = value if weights is None else value * read(weights, [o, t])
            total = value if total is None else total + value
        return to_real(ZERO) if total is None else total

    pointwise(schedule, "interpolate", form, blended)


def window_gather_rule(schedule: Schedule, form: WindowGather) -> None:
    epilogue, x, spatial = form.epilogue, form.x, slice(-1 - len(form.lists), -1)
    index = spread(epilogue.shape, (ROW, epilogue.outputs[0].order))
    entries = [indexing.variable(f"entry{axis}") for axis in range(len(form.lists))]
    place = [read(each.indices, [j], integer=True) for each, j in zip(form.lists, entries)]
    source = [*index[: spatial.start], *place, index[-1]]

    def over(kind: str, term: Expr) -> Expr:
        for each, o, j in reversed(list(zip(form.lists, index[spatial], entries))):
            start, stop = (read(each.starts, [o + side], integer=True) for side in (0, 1))
            term = fold(kind, j, start, stop, term)
        return term

    value = read(x, source)
    if form.kind == "max":
        position, largest, none = numbered(place, x.shape[spatial]), over("max", value), prod(x.shape[spatial])
        last_nan = over("max", select(not_equal(value, value), position, -1))
        first = over("min", select(equal(value, largest), position, argument(none)))
        winner = select(last_nan >= 0, last_nan, select(first < argument(none), first, -1))
        known = {RESULT: largest, WINNER: to_real(winner)}
    elif form.routes is not None:
        is_mine = equal(read(form.routes, source, integer=True), numbered(index[spatial], epilogue.shape[spatial]))
        known = {RESULT: over("sum", select(is_mine, value, 0))}
    else:
        weights = [read(each.weights, [j]) for each, j in zip(form.lists, entries) if isinstance(each.weights, View)]
        known = {RESULT: over("sum", prod(weights, start=value))}
    schedule.map("collect", form.compute_type, written(epilogue, form.compute_type, index, known), prod(epilogue.shape))
