"""Convolution, and deconvolution as one dense convolution for each phase of its stride."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import Any

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.forms.body import RESULT, Body, load, with_result
from dnnjit.forms.windows import Convolution, Window
from dnnjit.ops.epilogue import Output, post_op_list
from dnnjit.ops.integers import epilogue_type, factor, scaled_sum
from dnnjit.ops.operands import Operand, Trace
from dnnjit.ops.options import as_integer
from dnnjit.ops.products import check_math_modes, product_types
from dnnjit.ops.windows import slide, spatial_rank, spread

ALGORITHMS = ("auto", "direct", "winograd")
MOST_PHASES = 4096
# What a depthwise post-op reads is cut where it would outgrow a last cache, into bands that stay there.
LARGEST_MIDDLE, BAND_BYTES = 16 << 20, 4 << 20
MOST_BANDS = 128  # about: past so many, they grow
LEAST_BAND_ROWS = 8  # since neighbouring bands both compute the rows between them


def check_filters(x: Operand, w: Operand, groups: int, transposed: bool) -> None:
    """Of a convolution, or if `transposed` of a deconvolution."""
    if len(w.shape) != spatial_rank(x) + 2:
        raise InvalidArguments(f"x {x.shape} has {len(x.shape)} dimensions, but w {w.shape} has {len(w.shape)}")
    if w.shape[0] % groups:
        raise InvalidArguments(f"w {w.shape} has {w.shape[0]} filters, which groups={groups} does not divide")
    inputs = w.shape[0] if transposed else w.shape[1] * groups
    if x.shape[1] != inputs:
        grouping = "" if transposed else f" with groups={groups}"
        raise InvalidArguments(f"x has {x.shape[1]} channels, but w {w.shape}{grouping} needs {inputs}")


def _operands(t: Trace, x: Any, w: Any, groups: Any, transposed: bool) -> tuple[Operand, Operand, int]:
    x, w, groups = t.operand("x", x), t.operand("w", w), as_integer("groups", groups, 1)
    check_filters(x, w, groups, transposed)
    return x, w, groups


def grouped(view: View, groups: int) -> View:
    """(N, C, spatial...) as (group, N, spatial..., channel)."""
    return view.split(1, groups, view.shape[1] // groups).move(2, -1).move(1, 0)


def grouped_filters(view: View, groups: int) -> View:
    """(OC, IC / groups, taps...) as (group, taps..., input, output)."""
    return view.split(0, groups, view.shape[0] // groups).move(2, -1).move(1, -1)


def _form(
    t: Trace,
    output: Output,
    x: Operand,
    w: Operand,
    bias: Any,
    shape: Shape,
    groups: int,
    algorithm: Any,
    channel_axis: int = 0,
) -> tuple[View, Convolution]:
    """The result, and a form that still lacks its windows and has the weights as they were given.

    `channel_axis` is the axis of the weights that the result's channels follow.
    """
    (dtype, real), value = product_types(x, w), RESULT
    if bias is not None:
        channels = t.viewed(t.operand("bias", bias), real)
        if channels.shape != shape[1:2]:
            raise InvalidArguments(f"bias has shape {channels.shape}, but there are {shape[1]} output channels")
        value += load(channels.extended(len(shape[2:])))
    view = output.view(shape, dtype, x.order)
    body = output.body(t, value, view)
    one_of("algorithm", algorithm, ALGORITHMS)
    first = factor(t, x, range(1, len(shape)))
    second = factor(t, w, [axis for axis in range(len(shape)) if axis != channel_axis or (channel_axis and groups > 1)])
    if first and second:
        ones = (1,) * len(shape[2:])
        images = first.placed(lambda p: p.restride((shape[0], 1, *ones), p.strides))
        filters = second.placed(lambda p: p.restride((shape[1], *ones), p.strides[channel_axis:][:1] + p.strides[2:]))
        inputs, weights, real = first.values, second.values, epilogue_type(body)
        body = with_result(body, scaled_sum(images, filters))
    else:
        inputs, weights = t.viewed(x, real), t.viewed(w, real)
        algorithm = "direct" if x.is_integer and w.is_integer else algorithm  # on reals, Winograd rounds
    body = body.map(lambda operand: grouped(operand, groups))
    return view, Convolution(grouped(inputs, groups), weights, (), body, real, algorithm)


def is_depthwise(post_op: Sequence[Any]) -> bool:
    return isinstance(post_op[0], str) and post_op[0] == "depthwise"


def split_at_depthwise(post_ops: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """The post-ops before the last depthwise one, its four parameters, and the post-ops after it."""
    steps = post_op_list(post_ops)
    at = max(i for i, step in enumerate(steps) if is_depthwise(step))
    if len(steps[at]) != 5:
        raise InvalidArguments("the post-op 'depthwise' is written ('depthwise', w, bias, stride, padding)")
    return steps[:at], list(steps[at][1:]), steps[at + 1 :]


def _in_bands(first: Any, second: Any, middle: View) -> Iterator[Convolution]:
    """Two convolutions take turns, on a few images or a few rows of one, so that `middle` is never whole."""
    (images, channels, height, *rest), window = middle.shape, second.windows[0]
    size, outputs = max(BAND_BYTES, middle.buffer.nbytes // MOST_BANDS), second.body.shape[2]
    each = middle.buffer.nbytes // images
    several, rows = max(1, size // each), max(LEAST_BAND_ROWS, ceil_div(outputs, ceil_div(each, size)))

    def cut(form: Convolution, image: int, count: int, row: int, length: int) -> Convolution:
        body = form.body.map(lambda view: view.slice(1, image, count).slice(2, row, length))
        own, *others = form.windows
        return replace(form, body=body, windows=(own._replace(before=own.before - row * own.stride), *others))

    for image, row in product(range(0, images, several), range(0, outputs, rows)):
        count, length, top = min(several, images - image), min(rows, outputs - row), row * window.stride - window.before
        low, high = (min(max(edge, 0), height) for edge in (top, top + window.span(length)))
        band = View.dense((count, channels, high - low, *rest), middle.dtype, middle.order)
        writer, reader = cut(first, image, count, low, high - low), cut(second, image, count, row, length)
        views = (grouped(band, first.x.shape[0]), *writer.body.inputs)
        yield replace(writer, x=first.x.slice(1, image, count), body=replace(writer.body, views=views))
        yield replace(
            reader, x=grouped(band, channels), windows=(window._replace(before=low - top), *second.windows[1:])
        )


def conv(
    t: Trace,
    output: Output,
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    algorithm: Any,
    fpmath: Any = None,
    accumulation: Any = None,
) -> View:
    check_math_modes(fpmath, accumulation)
    if any(map(is_depthwise, post_op_list(output.post_ops))):
        before, arguments, after = split_at_depthwise(output.post_ops)
        real = product_types(t.operand("x", x), t.operand("w", w))
        first = Output(None, real[1], before)
        middle = conv(t, first, x, w, bias, stride, padding, dilation, groups, algorithm)
        writer, last = len(t.forms) - 1, replace(output, post_ops=after)
        last = last if output.out is not None or output.dtype is not None else replace(last, dtype=real[0])
        result = conv(t, last, middle, *arguments, 1, max(1, middle.shape[1]), algorithm)  # type: ignore[call-arg]
        if middle.buffer.nbytes > LARGEST_MIDDLE and not any(map(is_depthwise, before)):
            t.forms.extend(_in_bands(t.forms.pop(writer), t.forms.pop(), middle))
        return result

    x, w, groups = _operands(t, x, w, groups, transposed=False)
    windows, extents, _ = slide(x.shape[2:], w.shape[2:], stride, padding, dilation)
    view, form = _form(t, output, x, w, bias, (x.shape[0], w.shape[0], *extents), groups, algorithm)
    t.add(replace(form, w=grouped_filters(form.w, groups), windows=windows))
    return view


def deconv(
    t: Trace,
    output: Output,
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
) -> View:
    check_math_modes(fpmath, accumulation)
    x, w, groups = _operands(t, x, w, groups, transposed=True)
    plain, extents = spread(x.shape, w.shape, stride, padding, output_padding, dilation)
    phases = [range(min(window.stride, n)) for window, n in zip(plain, extents)]
    if (count := prod(map(len, phases))) > MOST_PHASES:
        raise InvalidArguments(f"the strides' product is {count}; at most {MOST_PHASES} is allowed")

    view, form = _form(t, output, x, w, bias, (x.shape[0], w.shape[1] * groups, *extents), groups, algorithm, 1)
    weights = form.w.split(0, groups, w.shape[0] // groups).move(1, -1).move(1, -1)
    for phase in product(*phases):
        taps, views, windows = weights, form.body.views, []
        for axis, (first, window) in enumerate(zip(phase, plain)):
            before = window.before
            # Output first + stride * o takes input o + (first + before - tap * dilation) / stride, where that is whole.
            step = window.stride // gcd(window.stride, window.dilation)
            last_taps = range(window.taps - 1, max(-1, window.taps - 1 - step), -1)
            last = next((k for k in last_taps if (first + before - k * window.dilation) % window.stride == 0), None)
            used = 0 if last is None else last // step + 1
            taps = taps.slice(1 + axis, last or 0, used, -step)
            shift = ((last or 0) * window.dilation - first - before) // window.stride
            dense = Window(used, 1, window.dilation * step // window.stride, shift)
            outputs = len(range(first, extents[axis], window.stride))
            windows.append(dense._replace(skips=taps.dtype.is_float and dense.is_padded(x.shape[2 + axis], outputs)))
            views = tuple(operand.slice(2 + axis, first, outputs, window.stride) for operand in views)
        t.add(replace(form, w=taps, windows=tuple(windows), body=Body(views, form.body.values, form.body.numbers)))
    return view
