"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import F32, as_dtype
from dnnjit.core.view import ceil_div
from dnnjit.expr.node import X
from dnnjit.expr.primitives import select
from dnnjit.frontends.common.types import Ints, Maybe
from dnnjit.frontends.onnx.conversions import compute_type, in_f32
from dnnjit.frontends.onnx.rules import RULES, Factor, NodeInfo, Only, as_type, is_float, only, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Array, DTypeLike, PostOps
from dnnjit.ops.pooling import Pool
from dnnjit.ops.windows import slide

_FUSED = ("Identity", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish")


class _PoolSkippingNan(Pool):
    maximum = "max_skipping_nan"


@dataclass(frozen=True)
class WindowAttributes:
    """The attributes that convolutions and poolings share."""

    kernel_shape: Ints
    strides: Ints | None = None
    dilations: Ints | None = None
    pads: Ints | None = None
    auto_pad: str = "NOTSET"

    @staticmethod
    def of_filters(w: Factor, attributes: dict[str, Any]) -> "WindowAttributes":
        return WindowAttributes(
            w.shape[2:], **{name: value for name, value in attributes.items() if name != "kernel_shape"}
        )

    def axes(self, x: Factor) -> list[tuple[int, int, int]]:
        """For each spatial axis: its size, the stride, and the kernel's span."""
        ones = [1] * (len(x.shape) - 2)
        listed = zip(x.shape[2:], self.strides or ones, self.kernel_shape, self.dilations or ones, strict=True)
        return [(n, stride, (taps - 1) * dilation + 1) for n, stride, taps, dilation in listed]

    def halves(self, total: int) -> tuple[int, int]:
        """A negative total crops, and is halved towards zero as in ONNX Runtime."""
        before = int((total + (self.auto_pad != "SAME_UPPER")) / 2)
        return before, total - before

    def options(self, x: Factor, is_pooling: bool = False) -> dict[str, Any]:
        """Where SAME crops, ONNX Runtime crops one element less for a convolution than for a pooling."""
        only("auto_pad", self.auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        axes = self.axes(x)
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * len(axes)
        padding = list(zip(pads[: len(axes)], pads[len(axes) :], strict=True))
        if self.auto_pad.startswith("SAME"):
            totals = [(ceil_div(n, step) - 1) * step + span - n for n, step, span in axes]
            padding = [self.halves(total + (total < 0 and not is_pooling)) for total in totals]
        return {"stride": self.strides or 1, "dilation": self.dilations or 1, "padding": padding}


def convolved(x: Factor, w: Factor, bias: Maybe, dtype: DTypeLike, group: int = 1, **window: Any) -> Tracer:
    options = WindowAttributes.of_filters(w, window).options(x)
    return dj.conv(x, w, bias, groups=group, out_dtype=dtype, **options)


@rule("Conv")
def conv(node: NodeInfo, x: Tracer, w: Tracer, bias: Maybe = None, **attributes: Any) -> Tracer:
    # For a float image, constant filters are best dequantized once and packed.
    image = node.as_quantized(x)
    return convolved(image, w if image is x else node.as_quantized(w), bias, x.dtype, **attributes)


@rule("com.microsoft.FusedConv")
def fused_conv(
    node: NodeInfo, x: Tracer, w: Tracer, bias: Maybe = None, residual: Maybe = None,
    *, activation: Annotated[str, Only(*_FUSED)] = "Identity", activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tracer:  # fmt: skip
    y = convolved(x, w, bias, compute_type(x), **attributes)
    parameters = dict(zip(("min", "max") if activation == "Clip" else ("alpha", "beta"), activation_params))
    return as_type(RULES[activation].function(node, y if residual is None else y + residual, **parameters), x.dtype)


@rule("ConvTranspose")
def conv_transpose(
    node: NodeInfo, x: Tracer, w: Tracer, bias: Maybe = None,
    *, group: int = 1, output_padding: Ints | None = None, output_shape: Ints | None = None, **attributes: Any,
) -> Tracer:  # fmt: skip
    window = WindowAttributes.of_filters(w, attributes)
    options, axes = window.options(x), window.axes(x)
    extra, padding = output_padding or [0] * len(axes), options.pop("padding")
    if output_shape or window.auto_pad.startswith("SAME"):
        sizes = output_shape[-len(axes) :] if output_shape else [n * stride for n, stride, _ in axes]
        totals = [(n - 1) * step + span + more - size for (n, step, span), more, size in zip(axes, extra, sizes)]
        padding = [window.halves(max(total, 0)) for total in totals]
        extra = [more - min(total, 0) for more, total in zip(extra, totals)] if output_shape else extra
    return dj.deconv(x, w, bias, padding=padding, output_padding=extra, groups=group, **options)


def _pooling_options(x: Tracer, ceil_mode: int, window: WindowAttributes) -> dict[str, Any]:
    """ONNX Runtime pads for SAME as if there were no dilation, and lets an axis's only window overhang it."""
    padding, axes = replace(window, dilations=None).options(x, is_pooling=True)["padding"], window.axes(x)
    rooms = [n + sum(pair) - span for (n, _, span), pair in zip(axes, padding)]
    if not ceil_mode and min(rooms) < 0:  # the other axes lose what no window reaches, so that they keep their counts
        unused = [max(room, 0) % stride for room, (_, stride, _) in zip(rooms, axes)]
        ceil_mode, padding = 1, [(before, after - n) for (before, after), n in zip(padding, unused)]
    return window.options(x) | {"kernel": window.kernel_shape, "padding": padding, "ceil_mode": bool(ceil_mode)}


def whole_window_means(x: Tracer, ceil_mode: int, window: WindowAttributes) -> Tracer:
    """Each sum divided by the kernel's size, also where `ceil_mode` lets a window overhang the padding."""
    options = _pooling_options(x, ceil_mode, window)
    slid = (options[name] for name in ("stride", "padding", "dilation", "ceil_mode"))
    windows, extents, pads = slide(x.shape[2:], tuple(window.kernel_shape), *slid)
    padding = [(before, w.span(m) - n - before) for w, m, n, (before, _) in zip(windows, extents, x.shape[2:], pads)]
    options.update(padding=padding, ceil_mode=False)
    return dj.pool(x, "avg_include_padding", **options)


def _max_pooled(x: Tracer, ceil_mode: int, window: WindowAttributes, indices: bool = False) -> Array:
    return dj.pool(x, "max", **_pooling_options(x, ceil_mode, window), return_indices=indices)


def _max_skipping_nan(x: Tracer, ceil_mode: int, window: WindowAttributes, post_ops: PostOps = None) -> Tracer:
    return _PoolSkippingNan(x, "max", post_ops=post_ops, **_pooling_options(x, ceil_mode, window))()


def _first_taps(x: Tracer, ceil_mode: int, window: WindowAttributes) -> tuple[Tracer, Tracer]:
    """Each window's first element, and its position in the image."""
    (batch, channels, *image), equals = x.shape, dj.full((1, 1, *x.shape[2:]), 0.0, out_dtype="f32")
    places = _max_pooled(equals, ceil_mode, window, indices=True)[1]
    return dj.gather(x.reshape(batch, channels, prod(image)), places[0, 0], 2), places


@rule("MaxPool")
def max_pool(node: NodeInfo, x: Tracer, *, ceil_mode: int = 0, storage_order: int = 0, **attributes: Any) -> Array:
    """ONNX Runtime's usual kernel starts from the least finite f32, and so passes over NaNs.

    Its other one starts from a window's first element, so that a NaN wins there, and only there.
    """
    window = WindowAttributes(**attributes)
    if node.outputs == 1 and not is_float(x):
        return _max_pooled(x, ceil_mode, window)
    if node.outputs == 1 and x.dtype != np.float64 and not storage_order and max(window.dilations or [1]) == 1:
        return _max_skipping_nan(x, ceil_mode, window, [select(-inf < X, X, -F32.largest)])
    numbers = dj.eltwise(x, select(-inf < X, X, -inf)) if is_float(x) else x
    places: Array = 0
    if node.outputs == 1:
        y = _max_skipping_nan(x, ceil_mode, window)
    else:
        y, places = _max_pooled(numbers, ceil_mode, window, indices=True)
    if is_float(x):
        first, start = _first_taps(x, ceil_mode, window)
        y, places = dj.select(first == first, y, first), dj.select(first == first, places, start)
    places, image = as_type(places, np.int64), x.shape[2:]
    if storage_order:
        places = sum(places // prod(image[a + 1 :]) % n * prod(image[:a]) for a, n in enumerate(image))
    return y, places + (dj.arange(prod(x.shape[:2])) * prod(image)).reshape(*x.shape[:2], *[1] * len(image))


@rule("AveragePool")
def average_pool(node: NodeInfo, x: Tracer, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tracer:
    """Elements that a negative padding crops are left out of the mean, even where a window overhangs them."""
    options = _pooling_options(x, ceil_mode, WindowAttributes(**window))
    kept = [slice(n + min(after, 0)) for n, (_, after) in zip(x.shape[2:], options["padding"])]
    options["padding"] = [(before, max(after, 0)) for before, after in options["padding"]]
    return dj.pool(x[(..., *kept)], "avg_include_padding" if count_include_pad else "avg_exclude_padding", **options)


@rule("LpPool")
@in_f32
def lp_pool(node: NodeInfo, x: Tracer, *, ceil_mode: int = 0, p: int = 2, **attributes: Any) -> Tracer:
    window = WindowAttributes(**attributes)
    return (whole_window_means(abs(x) ** p, ceil_mode, window) * prod(window.kernel_shape)) ** (1 / p)


rule("GlobalAveragePool")(lambda node, x: x.mean(list(range(2, x.ndim)), keepdims=True))


@rule("GlobalMaxPool")
def global_max_pool(node: NodeInfo, x: Tracer) -> Tracer:
    """ONNX Runtime starts from the least finite f32, and passes over NaNs."""
    least = -as_dtype(compute_type(x)).largest
    numbers = dj.eltwise(x, select(least < X, X, least), out_dtype=compute_type(x))
    return as_type(numbers.max(list(range(2, x.ndim)), keepdims=True), x.dtype)


@rule("LRN")
@in_f32
def lrn(node: NodeInfo, x: Tracer, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tracer:
    if size % 2 or not x.size:
        return dj.lrn(x, size | 1, alpha=alpha, beta=beta, k=bias)
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], prod(x.shape[2:]))  # an even window reaches further up
    means = dj.pool(squares, "avg_include_padding", (size, 1), stride=1, padding=[(size // 2 - 1, size // 2), (0, 0)])
    return x * (means.reshape(x.shape) * alpha + bias) ** -beta
