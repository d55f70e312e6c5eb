"""The gradients of convolution, deconvolution, pooling, resampling and LRN."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import S32, S64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, ceil_div, channels_last_order
from dnnjit.expr.node import lift, number
from dnnjit.expr.primitives import equal, fma, select
from dnnjit.forms.adjoints import Collection, Correlation, Lists
from dnnjit.forms.blocked import is_stand_in
from dnnjit.forms.body import RESULT, Body, load
from dnnjit.forms.windows import Window
from dnnjit.ops import convolution, pooling
from dnnjit.ops.epilogue import Output, view_of
from dnnjit.ops.gradients import aimed, incoming, outputs, place, store_sum, wanted
from dnnjit.ops.operands import Operand, Trace, float_precision, precision
from dnnjit.ops.options import as_integer, as_real
from dnnjit.ops.products import check_math_modes
from dnnjit.ops.windows import channels_last, slide, spatial_rank, spread


def _saved(t: Trace, name: str, given: Any, dy: Operand, is_read: bool) -> Operand:
    """A forward operand. One whose values are not read may be only a shape, and is then taken to be like dy."""
    if not (isinstance(given, tuple | list) and all(isinstance(n, int) for n in given)):
        return t.operand(name, given)
    if is_read:
        raise InvalidArguments(f"{name} is only a shape, but the gradients that are asked for need its values")
    shape = tuple(as_integer(f"{name}'s shape", n, 0) for n in given)
    order = dy.order if name == "x" and len(shape) == len(dy.shape) else tuple(range(len(shape)))
    return Operand(name, shape, dy.dtype, lift(0.0), None, order)


def _convolution_gradients(
    t: Trace,
    output: Output,
    given: tuple[Any, Any, Any, Any],
    groups: Any,
    modes: tuple[Any, Any, Any],
    wrt: Any,
    geometry: Callable[[Operand, Operand], tuple[tuple[Window, ...], Shape]],
    transposed: bool,
) -> tuple[View, ...]:
    """`geometry` gives the windows and the forward result's extents. The windows slide over the wider image."""
    names = wanted(wrt, ("x", "w") if given[3] is None else ("x", "w", "bias"))
    dy, groups = t.operand("dy", given[0]), as_integer("groups", groups, 1)
    x, w = _saved(t, "x", given[1], dy, "w" in names), _saved(t, "w", given[2], dy, "x" in names)
    algorithm = one_of("algorithm", modes[0], convolution.ALGORITHMS)
    check_math_modes(*modes[1:])
    convolution.check_filters(x, w, groups, transposed)
    channels = w.shape[1] * groups if transposed else w.shape[0]
    windows, extents = geometry(x, w)
    incoming(t, given[0], (x.shape[0], channels, *extents))
    wide, narrow = (dy, x) if transposed else (x, dy)
    places, results = outputs(output, names), {}

    if "w" in names:
        real, results["w"] = float_precision(x.dtype, dy.dtype), place(places["w"], w)
        body = places["w"].body(t, RESULT, results["w"])
        body = body.map(lambda view: convolution.grouped_filters(view, groups))
        sides = [convolution.grouped(t.viewed(side, real), groups) for side in (wide, narrow)]
        t.add(Correlation(sides[0], sides[1], windows, body, real, algorithm))
    if "bias" in names:
        bias = _saved(t, "bias", given[3], dy, False)
        if bias.shape != (channels,):
            raise InvalidArguments(f"bias has shape {bias.shape}, but there are {channels} output channels")
        results["bias"], total = place(places["bias"], bias), View.dense([channels], precision(dy.dtype, bias.dtype))
        store_sum(t, Output(), total.split(0, channels, *[1] * len(extents)), dy.value, dy.shape)
        t.map(total.shape, places["bias"].stores(t, load(total), results["bias"]))
    if "x" in names and not all(x.shape[2:]):
        results["x"] = place(places["x"], x)
    elif "x" in names:
        # The padding after is whatever makes the extents come out, since a stride may have left some inputs unread.
        sizes = zip(windows, narrow.shape[2:], wide.shape[2:])
        pads = [(window.before, window.span(m) - window.before - n) for window, m, n in sizes]
        strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
        forward = (t, aimed(t, places["x"], x), given[0], given[2], None, strides, pads)
        if transposed:
            results["x"] = convolution.conv(*forward, dilations, groups, *modes)
        else:
            results["x"] = convolution.deconv(*forward, 0, dilations, groups, *modes)
    return tuple(results[name] for name in names)


def conv(
    t: Trace,
    output: Output,
    dy: Any,
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
    fpmath: Any,
    accumulation: Any,
    wrt: Any,
) -> tuple[View, ...]:
    def geometry(x: Operand, w: Operand) -> tuple[tuple[Window, ...], Shape]:
        return slide(x.shape[2:], w.shape[2:], stride, padding, dilation)[:2]

    return _convolution_gradients(
        t, output, (dy, x, w, bias), groups, (algorithm, fpmath, accumulation), wrt, geometry, False
    )


def deconv(
    t: Trace,
    output: Output,
    dy: Any,
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
    fpmath: Any,
    accumulation: Any,
    wrt: Any,
) -> tuple[View, ...]:
    def geometry(x: Operand, w: Operand) -> tuple[tuple[Window, ...], Shape]:
        return spread(x.shape, w.shape, stride, padding, output_padding, dilation)

    return _convolution_gradients(
        t, output, (dy, x, w, bias), groups, (algorithm, fpmath, accumulation), wrt, geometry, True
    )


def _collect(
    t: Trace, output: Output, x: Operand, dy: Operand, lists: Sequence[Lists], real: DType, routes: View | None = None
) -> View:
    view = place(output, x)
    body, source = output.body(t, RESULT, view).map(channels_last), channels_last(t.viewed(dy, real))
    t.add(Collection(source, tuple(lists), body, real, "routed" if routes else "sum", routes and channels_last(routes)))
    return view


def pool(
    t: Trace,
    output: Output,
    dy: Any,
    x: Any,
    algorithm: Any,
    kernel: Any,
    indices: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
) -> View:
    is_max = one_of("algorithm", algorithm, pooling.POOLING) == "max"
    x = _saved(t, "x", x, t.operand("dy", dy), is_max and indices is None)
    windows, extents, divisors = pooling.pool_windows(x, algorithm, kernel, stride, padding, dilation, ceil_mode)
    dy = incoming(t, dy, x.shape[:2] + extents)
    real, lists = pooling.position_precision(x, dy.dtype) if is_max else precision(x.dtype, dy.dtype), []
    if indices is not None:
        indices = t.array("indices", indices, any_type=True)
        if not is_max:
            raise InvalidArguments(f"algorithm is {algorithm!r}, which has no indices; leave them out")
        if indices.shape != dy.shape or indices.dtype not in (S32, S64):
            raise InvalidArguments(f"indices are {indices.dtype} {indices.shape}; use s32 or s64 of shape {dy.shape}")
    elif is_max:
        indices = pooling.find_maxima(t, x, windows, extents, [])
    if is_max and prod(extents) == 1 and prod(x.shape):
        return _to_the_maxima(t, output, x, dy, indices, real)
    is_global = prod(extents) == 1 and all(w == Window(n, w.stride) for w, n in zip(windows, x.shape[2:]))
    if is_global and not is_max and prod(x.shape):  # every element has the same share
        view = place(output, x)
        t.map(x.shape, output.stores(t, dy.value * number(1 / prod(int(n[0]) for n in divisors)), view), real)
        return view
    overlaps = [min(m, ceil_div(window.taps * window.dilation, window.stride)) for window, m in zip(windows, extents)]
    real = pooling.summing_precision(real, overlaps)
    for axis, (window, n, m) in enumerate(zip(windows, x.shape[2:], extents)):
        result, source = pooling.window_pairs(window, n, m)
        weights = None if is_max else (1 / divisors[axis][result]).astype(real.numpy)
        lists.append(pooling.listed(t, n, source, result, weights))
    return _collect(t, output, x, dy, lists, real, indices)


def _to_the_maxima(t: Trace, output: Output, x: Operand, dy: Operand, indices: View, real: DType) -> View:
    """With one window for the whole image, each element need only ask whether it is the one."""
    view, positions = place(output, x), np.arange(prod(x.shape[2:]), dtype=real.numpy).reshape(x.shape[2:])
    value = select(equal(load(indices), load(t.constant(positions))), dy.value, 0.0)
    t.map(x.shape, output.stores(t, value, view), real)
    return view


def resample(t: Trace, output: Output, dy: Any, x: Any, algorithm: Any) -> View:
    dy, linear = t.operand("dy", dy), one_of("algorithm", algorithm, ("nearest", "linear")) == "linear"
    x = _saved(t, "x", x, dy, False)
    if spatial_rank(x) != spatial_rank(dy) or x.shape[:2] != dy.shape[:2] or not all(x.shape[2:] + dy.shape[2:]):
        raise InvalidArguments(f"dy {dy.shape} is no resampling of x {x.shape}: only the spatial extents may differ")
    repeats = [ceil_div(m, n) * (1 + linear) for n, m in zip(x.shape[2:], dy.shape[2:])]
    real, lists = pooling.summing_precision(precision(x.dtype, dy.dtype), repeats), []
    place(output, x)  # refuses a size that no table could be made for
    for n, m in zip(x.shape[2:], dy.shape[2:]):
        sources, weights = pooling.sample_taps(n, m, linear)
        results = np.repeat(np.arange(m), sources.shape[1])
        flat = None if weights is None else weights.ravel().astype(real.numpy)
        lists.append(pooling.listed(t, n, sources.ravel(), results, flat))
    return _collect(t, output, x, dy, lists, real)


def lrn(t: Trace, output: Output, dy: Any, x: Any, size: Any, alpha: Any, beta: Any, k: Any, algorithm: Any) -> View:
    """With y = x / base ** beta: dx = dy / base ** beta - 2 beta alpha / n * x * sum of the neighbours' dy y / base."""
    x = t.operand("x", x)
    (size, across, terms), dy = pooling.lrn_options(x, size, algorithm), incoming(t, dy, x.shape)
    view, real = place(output, x), precision(x.dtype, dy.dtype)
    source, scale, beta = t.viewed(x, real), as_real("alpha", alpha) / terms, as_real("beta", beta)
    rank = len(x.shape)  # the temporaries lie as the stencil's lanes want them
    own, shares = (View.dense(x.shape, real, None if across else channels_last_order(rank)) for _ in range(2))
    if is_stand_in(source) and is_stand_in(view):
        own, shares = (view_of(Desc(x.shape, real, source.buffer.blocked.desc.tag)) for _ in range(2))
    base = fma(RESULT, number(scale), number(as_real("k", k)))
    direct = pooling.divided(dy.value, base, beta)
    first = Body.of(x.shape, [(own, direct), (shares, direct * load(source) / base)])
    t.add(pooling.neighbourhood(source, first, size, across, real, "squares"))
    second = output.body(t, fma(RESULT * load(source), number(-2 * beta * scale), load(own)), view)
    t.add(pooling.neighbourhood(shares, second, size, across, real, "sum"))
    return view
