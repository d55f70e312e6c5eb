"""Convolution, pooling, resampling and their gradients. A window is arithmetic on indices, and padding is a mask."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from dnnjit.backends.gpu.elements import fold, read, serial_fold, written
from dnnjit.backends.gpu.indexing import (
    ZERO,
    Index,
    argument,
    both,
    digits,
    numbered,
    plus,
    size,
    times,
    variable,
    where,
)
from dnnjit.backends.gpu.kernels import ROW
from dnnjit.backends.gpu.rules.contracting import GemmInput, ImplicitGemm, are_bytes, contract, steps_along
from dnnjit.backends.gpu.rules.nests import TERM, pointwise, spread
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import equal, not_equal, select, to_real
from dnnjit.ir.adjoints import WINNER, WeightGradient, WindowGather
from dnnjit.ir.epilogue import RESULT
from dnnjit.ir.windows import ChannelSums, Convolution, Interpolation, Stencil, Window


def _slid(
    windows: Sequence[Window], inputs: Sequence[int], outputs: Sequence[int], place: Index, taps: Index
) -> tuple[list[Expr], list[Expr]]:
    """The input that a tap reads, and for each axis whether that lies inside the image."""
    index, inside = [], []
    for window, extent, count, o, t in zip(windows, inputs, outputs, place, taps, strict=True):
        index.append(i := plus(times(o, window.stride), times(t, window.dilation), size(-window.before)))
        inside.append((i >= 0) & (i < argument(extent)) if window.is_padded(extent, count) else both())
    return index, inside


def convolution_rule(schedule: Schedule, form: Convolution) -> None:
    x, w, shape, integer = form.x, form.w, form.epilogue.shape, are_bytes(form.x, form.w)

    def slid(index: Index, term: Index) -> tuple[list[Expr], list[Expr]]:
        return _slid(form.windows, x.shape[2:-1], shape[2:-1], index[2:-1], term[:-1])

    def pixel(index: Index, term: Index) -> Expr:
        place, inside = slid(index, term)
        return read(x, [*index[:2], *place, term[-1]], both(*inside), integer)

    def present(index: Index, term: Index) -> Expr:
        return both(*(ok for ok, window in zip(slid(index, term)[1], form.windows) if window.skips or integer))

    a = GemmInput(pixel, x.dtype, steps_along(x, -1))
    b = GemmInput(
        lambda index, term: read(w, [index[0], *term, index[-1]], integer=integer), w.dtype, steps_along(w, -2)
    )
    origin = [ZERO] * len(shape), [ZERO] * (w.rank - 2)
    masks = present if present(*origin) is not both() else None
    gemm = ImplicitGemm.of("conv", shape, len(shape) - 2, w.shape[1:-1], a, b, form.compute_type)
    contract(schedule, replace(gemm, integer=integer, present=masks), form.epilogue)


def weight_gradient_rule(schedule: Schedule, form: WeightGradient) -> None:
    x, dy, shape = form.x, form.dy, form.epilogue.shape

    def slid(index: Index, term: Index) -> tuple[list[Expr], list[Expr]]:
        return _slid(form.windows, x.shape[2:-1], dy.shape[2:-1], term[1:], index[1:-2])

    def pixel(index: Index, term: Index) -> Expr:
        place, inside = slid(index, term)
        return read(x, [index[0], term[0], *place, index[-2]], both(*inside))

    def present(index: Index, term: Index) -> Expr:
        return both(*(ok for ok, window in zip(slid(index, term)[1], form.windows) if window.skips))

    a = GemmInput(pixel, x.dtype, steps_along(x, -2))
    b = GemmInput(lambda index, term: read(dy, [index[0], *term, index[-1]]), dy.dtype, steps_along(dy, -2))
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
    entries = [variable(f"entry{axis}") for axis in range(len(form.lists))]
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
