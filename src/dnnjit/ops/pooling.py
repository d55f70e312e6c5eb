"""Pooling, resampling and local response normalization."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from dnnjit.core.dtypes import F32, F64, S32, DType
from dnnjit.core.errors import InvalidArguments, Unimplemented, one_of
from dnnjit.core.memory import check_size
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.functions import power
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import fma, sqrt
from dnnjit.forms.adjoints import WINNER, Collection, Lists
from dnnjit.forms.body import RESULT, Body, Store, load, merged, with_result
from dnnjit.forms.families import Nest
from dnnjit.forms.windows import Interpolation, Stencil, Taps, Window
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Operand, Trace, float_or_f32, precision
from dnnjit.ops.options import as_flag, as_integer, as_real
from dnnjit.ops.windows import LARGEST_OPTION, channels_last, for_each_axis, per_axis, slide, spatial_rank

LONG_ROW = 8  # pixels that fill the lanes
POOLING = ("max", "avg_include_padding", "avg_exclude_padding")
BYTES_PER_ENTRY = 64  # while a table is being made
LONGEST_CHAIN = 512  # terms that a windowed kernel adds one by one in f32. More would drift, and are added in f64


def check_tables(entries: int) -> None:
    """Planning makes tables along each axis, and they must fit as any array must."""
    check_size(BYTES_PER_ENTRY * entries, f"an axis's table of {entries} entries")


def taps_within(window: Window, outputs: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output, the first of its taps that lie in the inputs from `low` to `high`, and how many do."""
    check_tables(outputs)
    starts = np.arange(outputs) * window.stride - window.before
    first, last = (np.clip(ceil_div(bound - starts, window.dilation), 0, window.taps) for bound in (low, high))
    return first, last - first


def pool_windows(
    x: Operand, algorithm: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[tuple[Window, ...], Shape, list[np.ndarray]]:
    """The windows, the result's extents, and for an average each axis's factor of every output's divisor."""
    algorithm, rank = one_of("algorithm", algorithm, POOLING), spatial_rank(x)
    kernel = x.shape[2:] if kernel is None else per_axis("kernel", kernel, rank)
    stride = [max(1, taps) for taps in kernel] if stride is None else stride
    windows, extents, pads = slide(x.shape[2:], kernel, stride, padding, dilation, as_flag("ceil_mode", ceil_mode))
    check_size(prod(x.shape[:2] + extents), f"the result of shape {x.shape[:2] + extents}", is_local=False)
    counts = []
    for window, n, outputs, (before, after) in zip(windows, x.shape[2:], extents, pads) if algorithm != "max" else ():
        low, high = (-before, n + after) if algorithm == "avg_include_padding" else (0, n)
        counts.append(taps_within(window, outputs, low, high)[1])
    return windows, extents, counts


def summing_precision(real: DType, terms: Sequence[int]) -> DType:
    """For sums over a window that has at most so many terms along each axis."""
    return F64 if prod(terms) > LONGEST_CHAIN else real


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
    maximum: str = "max",
) -> View:
    """`maximum` is the reduction that "max" stands for."""
    x = t.operand("x", x)
    windows, extents, divisors = pool_windows(x, algorithm, kernel, stride, padding, dilation, ceil_mode)
    view, real = output.view(x.shape[:2] + extents, x.dtype or F32, x.order), precision(x.dtype)
    is_padded = any(w.is_padded(n, m) for w, n, m in zip(windows, x.shape[2:], extents))
    if divisors and is_padded:  # without padding, a large window is summed as a reduction is
        real = summing_precision(real, [window.taps for window in windows])
    divisor, tables = 1, []
    for axis, counts in enumerate(divisors):
        if counts.min() == counts.max():
            divisor *= int(counts[0])
        else:
            tables.append(load(t.constant(counts.astype(real.numpy).reshape(-1, *[1] * (len(extents) - 1 - axis)))))
    value = RESULT if algorithm == "max" else RESULT / prod(tables, start=number(divisor))
    body = output.body(t, value, view).map(channels_last)
    t.add(Stencil(channels_last(t.viewed(x, real)), windows, body, real, maximum if algorithm == "max" else "sum"))
    return view


def window_pairs(window: Window, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The output and the input of every tap that is not padding, by output."""
    first, counts = taps_within(window, outputs, 0, inputs)
    check_tables(int(counts.sum()))
    output = np.repeat(np.arange(outputs), counts)
    tap = np.arange(output.size) + (first + counts - np.cumsum(counts))[output]
    return output, output * window.stride + tap * window.dilation - window.before


def listed(t: Trace, count: int, owners: np.ndarray, members: np.ndarray, weights: np.ndarray | None = None) -> Lists:
    """For each of so many owners, its members in the order given. One more member ends the table."""
    check_tables(count)
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(count + 1))
    tables = (starts.astype(np.int64), np.append(members[order], 0).astype(np.int64))
    factors = None if weights is None else t.constant(np.append(weights[order], weights.dtype.type(0)))
    return Lists(t.constant(tables[0]), t.constant(tables[1]), factors, bool(np.diff(starts).max(initial=0) <= 1))


def position_precision(x: Operand, *others: DType | None) -> DType:
    """A real that holds these types, and every position in x's images."""
    return precision(x.dtype, *others, S32 if prod(x.shape[2:]) > 1 << 24 else F32)


def find_maxima(t: Trace, x: Operand, windows: Sequence[Window], extents: Shape, stores: Sequence[Store]) -> View:
    """The stores of RESULT, each window's maximum. Gives the maxima's positions."""
    shape, real = x.shape[:2] + extents, position_precision(x)
    indices = Output().view(shape, S32, x.order)
    if prod(x.shape[2:]) >= 1 << 31:
        raise Unimplemented(f"x has shape {x.shape}, but indices are s32; use images of under 2**31 pixels")
    lists = tuple(listed(t, m, *window_pairs(w, n, m)) for w, n, m in zip(windows, x.shape[2:], extents))
    body = Body.of(shape, [*stores, (indices, WINNER)]).map(channels_last)
    t.add(Collection(channels_last(t.viewed(x, real)), lists, body, real, "max"))
    return indices


def pool_with_indices(
    t: Trace,
    output: Output,
    x: Any,
    algorithm: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
) -> tuple[View, View]:
    x = t.operand("x", x)
    windows, extents, _ = pool_windows(x, algorithm, kernel, stride, padding, dilation, ceil_mode)
    if algorithm != "max":
        raise InvalidArguments(f"algorithm is {algorithm!r}, which has no indices; use 'max'")
    view = output.view(x.shape[:2] + extents, x.dtype or F32, x.order)
    return view, find_maxima(t, x, windows, extents, output.stores(t, RESULT, view))


def sample_taps(inputs: int, outputs: int, linear: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """With half-pixel centres, output o lies at input ((2 o + 1) inputs - outputs) / (2 outputs)."""
    check_tables(outputs * (1 + linear))
    doubled = (2 * np.arange(outputs, dtype=np.int64)[:, None] + 1) * inputs
    if not linear or inputs in (1, outputs):
        return doubled // (2 * outputs), None
    left, beyond = np.divmod(np.maximum(doubled - outputs, 0), 2 * outputs)
    weights = np.hstack([2 * outputs - beyond, beyond]) / (2 * outputs)
    return np.hstack([left, np.minimum(left + 1, inputs - 1)]), weights


def _taps(t: Trace, inputs: int, outputs: int, linear: bool, real: Any) -> Taps:
    indices, weights = sample_taps(inputs, outputs, linear)
    return Taps(t.constant(indices), None if weights is None else t.constant(weights.astype(real.numpy)))


def _resampled_extents(x: Operand, size: Any, factors: Any) -> Shape:
    if (size is None) == (factors is None):
        raise InvalidArguments("give the result's size or factors=, and only one of them")
    if factors is None:
        return per_axis("size", size, spatial_rank(x))
    reals = [as_real("factors", factor) for factor in for_each_axis("factors", factors, spatial_rank(x))]
    with np.errstate(all="ignore"):
        extents = np.array(x.shape[2:], np.float32) * np.array(reals, np.float32)
    if not all(1 <= n <= LARGEST_OPTION for n in extents):
        raise InvalidArguments(f"factors is {reals}, which must take each of {x.shape[2:]} to 1 to {LARGEST_OPTION}")
    return tuple(map(int, extents))


def resample(t: Trace, output: Output, x: Any, size: Any, algorithm: Any, factors: Any) -> View:
    x, linear = t.operand("x", x), one_of("algorithm", algorithm, ("nearest", "linear")) == "linear"
    extents, real = _resampled_extents(x, size, factors), precision(x.dtype)
    if not all(x.shape[2:]):
        raise InvalidArguments(f"x has shape {x.shape}, so there is nothing to sample")
    view = output.view(x.shape[:2] + extents, x.dtype or F32, x.order)
    source, body = t.viewed(x, real), output.body(t, RESULT, view)
    is_planar = view.order[-1] != 1 and x.shape[-1] >= LONG_ROW and not (source.buffer.blocked or view.buffer.blocked)
    if is_planar and not linear and not any(m % n for n, m in zip(x.shape[2:], extents)):
        t.add(Nest(_repeated(source, body), real))
        return view
    taps = tuple(_taps(t, n, m, linear, real) for n, m in zip(x.shape[2:], extents))
    t.add(Interpolation(channels_last(source), taps, body.map(channels_last), real))
    return view


def _repeated(source: View, body: Body) -> Body:
    """The nearest samples at whole factors: each spatial axis is two, and the source ignores the second."""
    views = list(body.views)
    for axis in reversed(range(2, source.rank)):
        inputs = source.shape[axis]
        views = [view.split(axis, inputs, view.shape[axis] // inputs) for view in views]
        source = source.insert(axis + 1)
    return with_result(replace(body, views=tuple(views)), load(source))


def divided(x: Expr, base: Expr, beta: float) -> Expr:
    if beta == 0.75:
        return x / (sqrt(base) * sqrt(sqrt(base)))
    return x / sqrt(base) if beta == 0.5 else x / base if beta == 1 else x * power(base, number(-beta))


def lrn_options(x: Operand, size: Any, algorithm: Any) -> tuple[int, bool, int]:
    """The size, whether the window runs across the channels, and the divisor of alpha."""
    size = as_integer("size", size, 1)
    across = one_of("algorithm", algorithm, ("across_channels", "within_channel")) == "across_channels"
    if not 2 <= len(x.shape) <= 5:
        raise InvalidArguments(f"x has shape {x.shape}; use (N, C) and up to three spatial dimensions")
    if size > LARGEST_OPTION:
        raise InvalidArguments(f"size is {size}; at most {LARGEST_OPTION} is allowed")
    return size, across, size if across else size ** len(x.shape[2:])


def neighbourhood(source: View, body: Body, size: int, across: bool, real: DType, kind: str) -> Stencil:
    """The stencil over each element's neighbours in LRN."""
    views = [source, *body.views]
    if across:  # the channels are the window's one axis, and the pixels fill the lanes
        views = merged(views, 2, source.rank) or [operand.move(1, -2) for operand in views]
        reach = [0] * (views[0].rank - 3) + [(size - 1) // 2]
    else:
        views = [channels_last(operand) if operand.rank > 2 else operand.insert(1) for operand in views]
        reach = [(size - 1) // 2] * (views[0].rank - 2)
    halves = [min(half, max(0, n - 1)) for half, n in zip(reach, views[0].shape[1:])]
    windows = tuple(Window(2 * half + 1, before=half) for half in halves)
    return Stencil(views[0], windows, Body(tuple(views[1:]), body.values, body.numbers), real, kind)


def lrn(t: Trace, output: Output, x: Any, size: Any, alpha: Any, beta: Any, k: Any, algorithm: Any) -> View:
    x = t.operand("x", x)
    size, across, terms = lrn_options(x, size, algorithm)
    view, real = output.view(x.shape, float_or_f32(x.dtype), x.order), precision(x.dtype)
    source = t.viewed(x, real)
    base = fma(RESULT, number(as_real("alpha", alpha) / terms), number(as_real("k", k)))
    body = output.body(t, divided(load(source), base, as_real("beta", beta)), view)
    t.add(neighbourhood(source, body, size, across, real, "squares"))
    return view
