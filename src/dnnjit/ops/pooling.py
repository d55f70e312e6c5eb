"""Pooling, resampling and local response normalization."""

from math import prod
from typing import Any

import numpy as np

from dnnjit.core.dtypes import F32
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.memory import check_size
from dnnjit.core.view import View, ceil_div
from dnnjit.expr.functions import power
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import fma, sqrt
from dnnjit.forms.body import RESULT, Body, load, merged
from dnnjit.forms.windows import Interpolation, Stencil, Taps, Window
from dnnjit.ops.epilogue import Output
from dnnjit.ops.normalization import float_result
from dnnjit.ops.operands import Trace, as_flag, as_integer, as_real, precision
from dnnjit.ops.windows import LARGEST_OPTION, channels_last, per_axis, slide, spatial_rank

POOLING = ("max", "avg_include_padding", "avg_exclude_padding")


def _taps_within(window: Window, outputs: int, low: int, high: int) -> np.ndarray:
    """For each output, how many of its taps lie in the inputs from `low` to `high`."""
    starts = np.arange(outputs) * window.stride - window.before
    first, last = (np.clip(ceil_div(bound - starts, window.dilation), 0, window.taps) for bound in (low, high))
    return np.asarray(last - first)


def pool(
    t: Trace,
    output: Output,
    x: Any,
    algorithm: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
) -> View:
    x, algorithm = t.operand("x", x), one_of("algorithm", algorithm, POOLING)
    rank = spatial_rank(x)
    kernel = x.shape[2:] if kernel is None else per_axis("kernel", kernel, rank)
    stride = [max(1, taps) for taps in kernel] if stride is None else stride
    windows, extents, pads = slide(x.shape[2:], kernel, stride, padding, dilation, as_flag("ceil_mode", ceil_mode))
    view, real = output.view(x.shape[:2] + extents, x.dtype or F32, x.order), precision(x.dtype)
    check_size(8 * max(extents))
    divisor, tables = 1, []
    for axis, (window, n, (before, after)) in enumerate(zip(windows, x.shape[2:], pads) if algorithm != "max" else ()):
        low, high = (-before, n + after) if algorithm == "avg_include_padding" else (0, n)
        counts = _taps_within(window, extents[axis], low, high)
        if counts.min() == counts.max():
            divisor *= int(counts[0])
        else:
            tables.append(load(t.constant(counts.astype(real.numpy).reshape(-1, *[1] * (rank - 1 - axis)))))
    value = RESULT if algorithm == "max" else RESULT / prod(tables, start=number(divisor))
    body = output.body(t, value, view).map(channels_last)
    t.add(Stencil(channels_last(t.viewed(x, real)), windows, body, real, "max" if algorithm == "max" else "sum"))
    return view


def _taps(t: Trace, inputs: int, outputs: int, linear: bool, real: Any) -> Taps:
    """With half-pixel centres, output o lies at input ((2 o + 1) inputs - outputs) / (2 outputs)."""
    doubled = (2 * np.arange(outputs, dtype=np.int64)[:, None] + 1) * inputs
    if not linear or inputs in (1, outputs):
        return Taps(t.constant(doubled // (2 * outputs)), None)
    left, beyond = np.divmod(np.maximum(doubled - outputs, 0), 2 * outputs)
    weights = np.hstack([2 * outputs - beyond, beyond]) / (2 * outputs)
    return Taps(t.constant(np.hstack([left, np.minimum(left + 1, inputs - 1)])), t.constant(weights.astype(real.numpy)))


def resample(t: Trace, output: Output, x: Any, size: Any, algorithm: Any) -> View:
    x, linear = t.operand("x", x), one_of("algorithm", algorithm, ("nearest", "linear")) == "linear"
    extents, real = per_axis("size", size, spatial_rank(x)), precision(x.dtype)
    if not all(x.shape[2:]):
        raise InvalidArguments(f"x has shape {x.shape}, so there is nothing to sample")
    view = output.view(x.shape[:2] + extents, x.dtype or F32, x.order)
    taps = tuple(_taps(t, n, m, linear, real) for n, m in zip(x.shape[2:], extents))
    t.add(Interpolation(channels_last(t.viewed(x, real)), taps, output.body(t, RESULT, view).map(channels_last), real))
    return view


def _divided(x: Expr, base: Expr, beta: float) -> Expr:
    if beta == 0.75:
        return x / (sqrt(base) * sqrt(sqrt(base)))
    return x / sqrt(base) if beta == 0.5 else x / base if beta == 1 else x * power(base, number(-beta))


def lrn(t: Trace, output: Output, x: Any, size: Any, alpha: Any, beta: Any, k: Any, algorithm: Any) -> View:
    x, size = t.operand("x", x), as_integer("size", size, 1)
    across = one_of("algorithm", algorithm, ("across_channels", "within_channel")) == "across_channels"
    if not 2 <= len(x.shape) <= 5:
        raise InvalidArguments(f"x has shape {x.shape}; use (N, C) and up to three spatial dimensions")
    if size > LARGEST_OPTION:
        raise InvalidArguments(f"size is {size}; at most {LARGEST_OPTION} is allowed")
    view, real = output.view(x.shape, float_result(x), x.order), precision(x.dtype)
    source, terms = t.viewed(x, real), size if across else size ** len(x.shape[2:])
    base = fma(RESULT, number(as_real("alpha", alpha) / terms), number(as_real("k", k)))
    body = output.body(t, _divided(load(source), base, as_real("beta", beta)), view)
    views = [source, *body.views]
    if across:  # the channels are the window's one axis, and the pixels fill the lanes
        views = merged(views, 2, source.rank) or [operand.move(1, -2) for operand in views]
        reach = [0] * (views[0].rank - 3) + [(size - 1) // 2]
    else:
        views = [channels_last(operand) if operand.rank > 2 else operand.insert(1) for operand in views]
        reach = [(size - 1) // 2] * (views[0].rank - 2)
    halves = [min(half, max(0, n - 1)) for half, n in zip(reach, views[0].shape[1:])]
    windows = tuple(Window(2 * half + 1, before=half) for half in halves)
    t.add(Stencil(views[0], windows, Body(tuple(views[1:]), body.values, body.numbers), real, "squares"))
    return view
