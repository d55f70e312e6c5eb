"""Convolution, deconvolution as one dense convolution for each phase of its stride, and their gradients.

Shapes are (N, C, *spatial), and channels-last strides are the fastest.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, replace
from itertools import product
from math import gcd, prod
from typing import Any

from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View
from dnnjit.ir.adjoints import WeightGradient
from dnnjit.ir.epilogue import RESULT, Epilogue, load, with_result
from dnnjit.ir.windows import Convolution, Window
from dnnjit.ops.base import Backward, Fusing, Names, function
from dnnjit.ops.contractions import check_math_modes, product_types
from dnnjit.ops.gradients import aimed, destinations, incoming, place, saved, store_sum, unread_factors, wanted
from dnnjit.ops.integers import epilogue_type, factor, scaled_sum
from dnnjit.ops.operands import Array, Operand, PostOps, Trace, float_precision, precision
from dnnjit.ops.options import as_integer
from dnnjit.ops.output import Output, post_op_list
from dnnjit.ops.windows import Padding, PerAxis, slide, spatial_rank, spread

__all__ = ["conv", "deconv"]

ALGORITHMS = ("auto", "direct", "winograd")
MOST_PHASES = 4096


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


def grouped(view: View, groups: int) -> View:
    """(N, C, spatial...) as (group, N, spatial..., channel)."""
    return view.split(1, groups, view.shape[1] // groups).move(2, -1).move(1, 0)


def grouped_filters(view: View, groups: int) -> View:
    """(OC, IC / groups, taps...) as (group, taps..., input, output)."""
    return view.split(0, groups, view.shape[0] // groups).move(2, -1).move(1, -1)


def is_depthwise(post_op: Sequence[object]) -> bool:
    return isinstance(post_op[0], str) and post_op[0] == "depthwise"


def split_at_depthwise(post_ops: PostOps) -> tuple[list[Any], list[Any], list[Any]]:
    """The post-ops before the last depthwise one, its four parameters, and the post-ops after it."""
    steps = post_op_list(post_ops)
    at = max(i for i, step in enumerate(steps) if is_depthwise(step))
    if len(steps[at]) != 5:
        raise InvalidArguments("the post-op 'depthwise' is written ('depthwise', w, bias, stride, padding)")
    return steps[:at], list(steps[at][1:]), steps[at + 1 :]


class _Convolving(Fusing):
    x: Array
    w: Array
    bias: Array = None
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    algorithm: str = "auto"
    fpmath: str | None = None
    accumulation: str | None = None

    def _operands(self, t: Trace, transposed: bool) -> tuple[Operand, Operand, int]:
        check_math_modes(self.fpmath, self.accumulation)
        x, w, groups = t.operand("x", self.x), t.operand("w", self.w), as_integer("groups", self.groups, 1)
        check_filters(x, w, groups, transposed)
        return x, w, groups

    def _form(
        self, t: Trace, output: Output, x: Operand, w: Operand, shape: Shape, channel_axis: int = 0
    ) -> tuple[View, Convolution]:
        """The result, and a form that still lacks its windows and has the weights as they were given.

        `channel_axis` is the axis of the weights that the result's channels follow.
        """
        bias, groups, algorithm = self.bias, self.groups, self.algorithm
        (dtype, compute_type), value = product_types(x, w), RESULT
        if bias is not None:
            channels = t.viewed(t.operand("bias", bias), compute_type)
            if channels.shape != shape[1:2]:
                raise InvalidArguments(f"bias has shape {channels.shape}, but there are {shape[1]} output channels")
            value += load(channels.extended(len(shape[2:])))
        view = output.view(shape, dtype, x.order)
        epilogue = output.epilogue(t, value, view)
        one_of("algorithm", algorithm, ALGORITHMS)
        first = factor(t, x, range(1, len(shape)))
        second = factor(
            t, w, [axis for axis in range(len(shape)) if axis != channel_axis or (channel_axis and groups > 1)]
        )
        if first and second:
            ones = (1,) * len(shape[2:])
            images = first.placed(lambda p: p.restride((shape[0], 1, *ones), p.strides))
            filters = second.placed(
                lambda p: p.restride((shape[1], *ones), p.strides[channel_axis:][:1] + p.strides[2:])
            )
            inputs, weights, compute_type = first.values, second.values, epilogue_type(epilogue)
            epilogue = with_result(epilogue, scaled_sum(images, filters))
        else:
            inputs, weights = t.viewed(x, compute_type), t.viewed(w, compute_type)
            algorithm = "direct" if x.is_integer and w.is_integer else algorithm  # on reals, Winograd rounds
        epilogue = epilogue.map(lambda operand: grouped(operand, groups))
        return view, Convolution(grouped(inputs, groups), weights, (), epilogue, compute_type, algorithm)


class Conv(_Convolving):
    """y[n, o, p] = bias[o] + sum over i and t of x[n, i, p * stride + t * dilation - padding] * w[o, i, t].

    `w` is (OC, IC / groups, *kernel). `algorithm` is "auto", "direct" or "winograd".

    >>> import numpy as np, dnnjit as dj
    >>> dj.conv(np.float32([[[1, 2, 4]]]), np.float32([[[-1, 1]]]), padding=[(1, 0)])
    array([[[1., 1., 2.]]], dtype=float32)
    """

    name = "conv"
    differentiable = ("x", "w", "bias")
    takes_images = prefers_channels_last = True

    def lower(self, t: Trace, output: Output) -> View:
        x, w, groups = self._operands(t, transposed=False)
        if any(map(is_depthwise, post_op_list(output.post_ops))):
            return self._with_depthwise(t, output, *product_types(x, w))
        windows, extents, _ = slide(x.shape[2:], w.shape[2:], self.stride, self.padding, self.dilation)
        view, form = self._form(t, output, x, w, (x.shape[0], w.shape[0], *extents))
        t.add(replace(form, w=grouped_filters(form.w, groups), windows=windows))
        return view

    def depthwise(self, middle: Array, w: Array, bias: Array, stride: PerAxis, padding: Padding) -> "Conv":
        """The convolution that a depthwise post-op stands for."""
        return self.replace(
            x=middle, w=w, bias=bias, stride=stride, padding=padding, dilation=1, groups=max(1, middle.shape[1])
        )

    def _with_depthwise(self, t: Trace, output: Output, dtype: DType, compute_type: DType) -> View:
        before, arguments, after = split_at_depthwise(output.post_ops)
        middle = self.lower(t, Output(None, compute_type, before))
        last = replace(output, post_ops=after)
        last = last if output.out is not None or output.dtype is not None else replace(last, dtype=dtype)
        return self.depthwise(middle, *arguments).lower(t, last)


class Deconv(_Convolving):
    """The transpose of `conv`: x[n, i, p] * w[i, o, t] is added to y[n, o, p * stride + t * dilation - padding].

    `w` is (IC, OC / groups, *kernel).

    >>> import numpy as np, dnnjit as dj
    >>> dj.deconv(np.float32([[[1, 10]]]), np.float32([[[1, 2, 3]]]), stride=2)
    array([[[ 1.,  2., 13., 20., 30.]]], dtype=float32)
    """

    name = "deconv"
    differentiable = ("x", "w", "bias")
    takes_images = prefers_channels_last = True

    _: KW_ONLY
    output_padding: PerAxis = 0

    def lower(self, t: Trace, output: Output) -> View:
        x, w, groups = self._operands(t, transposed=True)
        plain, extents = spread(x.shape, w.shape, self.stride, self.padding, self.output_padding, self.dilation)
        phases = [range(min(window.stride, n)) for window, n in zip(plain, extents)]
        if (count := prod(map(len, phases))) > MOST_PHASES:
            raise InvalidArguments(f"the strides' product is {count}; at most {MOST_PHASES} is allowed")

        view, form = self._form(t, output, x, w, (x.shape[0], w.shape[1] * groups, *extents), 1)
        weights = form.w.split(0, groups, w.shape[0] // groups).move(1, -1).move(1, -1)
        for phase in product(*phases):
            taps, views, windows = weights, form.epilogue.views, []
            for axis, (first, window) in enumerate(zip(phase, plain)):
                before = window.before
                # Output first + stride * o takes input o + (first + before - tap * dilation) / stride, if whole.
                step = window.stride // gcd(window.stride, window.dilation)
                last_taps = range(window.taps - 1, max(-1, window.taps - 1 - step), -1)
                last = next((k for k in last_taps if (first + before - k * window.dilation) % window.stride == 0), None)
                used = 0 if last is None else last // step + 1
                taps = taps.slice(1 + axis, last or 0, used, -step)
                shift = ((last or 0) * window.dilation - first - before) // window.stride
                dense = Window(used, 1, window.dilation * step // window.stride, shift)
                outputs = len(range(first, extents[axis], window.stride))
                windows.append(
                    dense._replace(skips=taps.dtype.is_float and dense.is_padded(x.shape[2 + axis], outputs))
                )
                views = tuple(operand.slice(2 + axis, first, outputs, window.stride) for operand in views)
            t.add(
                replace(
                    form,
                    w=taps,
                    windows=tuple(windows),
                    epilogue=Epilogue(views, form.epilogue.values, form.epilogue.numbers),
                )
            )
        return view


class _ConvolvingBackward(_Convolving, Backward):
    """An operand whose values are not read may be only its shape."""

    _: KW_ONLY
    wrt: Names = None

    @property
    def unread(self) -> tuple[str, ...]:
        return unread_factors(self.wrt, "x", "w")

    def _gradients(
        self,
        t: Trace,
        output: Output,
        geometry: Callable[[Shape, Shape], tuple[tuple[Window, ...], Shape]],
        transposed: bool,
    ) -> tuple[View, ...]:
        """`geometry` gives the windows and the forward result's extents. The windows slide over the wider image."""
        names = wanted(self.wrt, ("x", "w") if self.bias is None else ("x", "w", "bias"))
        dy, groups = t.operand("dy", self.dy), as_integer("groups", self.groups, 1)
        x, w = saved(t, "x", self.x, dy, "w" in names), saved(t, "w", self.w, dy, "x" in names)
        algorithm = one_of("algorithm", self.algorithm, ALGORITHMS)
        check_math_modes(self.fpmath, self.accumulation)
        check_filters(x, w, groups, transposed)
        channels = w.shape[1] * groups if transposed else w.shape[0]
        windows, extents = geometry(x.shape, w.shape)
        incoming(t, self.dy, (x.shape[0], channels, *extents))
        wide, narrow = (dy, x) if transposed else (x, dy)
        places, results = destinations(output, names), {}

        if "w" in names:
            compute_type, results["w"] = float_precision(x.dtype, dy.dtype), place(places["w"], w)
            epilogue = places["w"].epilogue(t, RESULT, results["w"])
            epilogue = epilogue.map(lambda view: grouped_filters(view, groups))
            sides = [grouped(t.viewed(side, compute_type), groups) for side in (wide, narrow)]
            t.add(WeightGradient(sides[0], sides[1], windows, epilogue, compute_type, algorithm))
        if "bias" in names:
            bias = saved(t, "bias", self.bias, dy, False)
            if bias.shape != (channels,):
                raise InvalidArguments(f"bias has shape {bias.shape}, but there are {channels} output channels")
            results["bias"], total = (
                place(places["bias"], bias),
                View.dense([channels], precision(dy.dtype, bias.dtype)),
            )
            store_sum(t, Output(), total.split(0, channels, *[1] * len(extents)), dy.value, dy.shape)
            t.map(total.shape, places["bias"].stores(t, load(total), results["bias"]))
        if "x" in names and not all(x.shape[2:]):
            results["x"] = place(places["x"], x)
        elif "x" in names:
            # The padding after is whatever makes the extents come out, since a stride may have left some inputs unread.
            sizes = zip(windows, narrow.shape[2:], wide.shape[2:])
            pads = [(window.before, window.span(m) - window.before - n) for window, m, n in sizes]
            strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
            opposite = (Conv if transposed else Deconv)(
                self.dy, self.w, stride=strides, padding=pads, dilation=dilations
            )
            results["x"] = opposite.replace(groups=groups, algorithm=algorithm).lower(t, aimed(t, places["x"], x))
        return tuple(results[name] for name in names)


class ConvBackward(_ConvolvingBackward):
    """dx = deconv(dy, w); dw[o, i, t] = sum of dy[n, o, p] * x[n, i, p * stride + t * dilation - padding].

    The gradient of the bias is the sum of dy over n and p.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.conv(np.float32([[[1, 10]]]), np.float32([[[1, 2, 4]]]), np.float32([[[-1, 1]]]))
    (array([[[-1., -9., 10.]]], dtype=float32), array([[[21., 42.]]], dtype=float32))
    """

    forward = Conv

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        options = self.stride, self.padding, self.dilation
        return self._gradients(t, output, lambda x, w: slide(x[2:], w[2:], *options)[:2], transposed=False)


class DeconvBackward(_ConvolvingBackward):
    """dx = conv(dy, w); dw[i, o, t] = sum of x[n, i, p] * dy[n, o, p * stride + t * dilation - padding].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.deconv(np.float32([[[1, 2, 4]]]), np.float32([[[1, 10]]]), (1, 1, 2), wrt=("w",))
    (array([[[21., 42.]]], dtype=float32),)
    """

    forward = Deconv

    _: KW_ONLY
    output_padding: PerAxis = 0

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        options = self.stride, self.padding, self.output_padding, self.dilation
        return self._gradients(t, output, lambda x, w: spread(x, w, *options), transposed=True)


conv = function(Conv)
deconv = function(Deconv)
