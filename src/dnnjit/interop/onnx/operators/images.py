"""Convolution, pooling and resizing."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite, prod
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.view import ceil_div
from dnnjit.interop.onnx.rules import RULES, Call, Ints, Only, Value, along, as_type, constant, is_real, only, rule
from dnnjit.ops.options import as_axis

LONGEST_RESIZED = 1 << 22  # an axis's taps are tabulated


@dataclass(frozen=True)
class Window:
    """The attributes that convolutions and poolings share."""

    kernel_shape: Ints = None
    strides: Ints = None
    dilations: Ints = None
    pads: Ints = None
    auto_pad: str = "NOTSET"

    def axes(self, x: Value) -> list[tuple[int, int, int]]:
        """For each spatial axis: its size, the stride, and the kernel's reach."""
        ones = [1] * (len(x.shape) - 2)
        listed = zip(x.shape[2:], self.strides or ones, self.kernel_shape, self.dilations or ones, strict=True)
        return [(n, stride, (taps - 1) * dilation + 1) for n, stride, taps, dilation in listed]

    def halves(self, total: int) -> tuple[int, int]:
        return (total // 2, total - total // 2)[:: 1 if self.auto_pad == "SAME_UPPER" else -1]  # type: ignore[return-value]

    def options(self, x: Value) -> dict[str, Any]:
        only("auto_pad", self.auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        axes = self.axes(x)
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * len(axes)
        padding = list(zip(pads[: len(axes)], pads[len(axes) :], strict=True))
        if self.auto_pad.startswith("SAME"):
            padding = [self.halves(max((ceil_div(n, step) - 1) * step + reach - n, 0)) for n, step, reach in axes]
        return {"stride": self.strides or 1, "dilation": self.dilations or 1, "padding": padding}


def convolved(x: Any, w: Any, bias: Any, dtype: Any, group: int = 1, **window: Any) -> Value:
    """`x` and `w` may be `Quantized`."""
    options = Window(**window | {"kernel_shape": w.shape[2:]}).options(x)
    return dj.conv(x, w, bias, groups=group, out_dtype=dtype, **options)


@rule("Conv")
def conv(node: Call, x: Value, w: Value, bias: Value = None, **attributes: Any) -> Value:
    # Under a real image, constant filters are best dequantized once and packed.
    return convolved(node.narrow(x), w if node.narrow(x) is x else node.narrow(w), bias, x.dtype, **attributes)


@rule("com.microsoft.FusedConv")
def fused_conv(
    node: Call,
    x: Value,
    w: Value,
    bias: Value = None,
    residual: Value = None,
    *,
    activation: Annotated[
        str, Only("Identity", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish")
    ] = "Identity",
    activation_params: Any = (),
    **attributes: Any,
) -> Value:
    y = conv(node, x, w, bias, **attributes)
    parameters = dict(zip(("min", "max") if activation == "Clip" else ("alpha", "beta"), activation_params))
    return RULES[activation].function(node, y if residual is None else y + residual, **parameters)


@rule("ConvTranspose")
def conv_transpose(
    node: Call,
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **attributes: Any,
) -> Value:
    window = Window(**attributes | {"kernel_shape": w.shape[2:]})
    options, axes = window.options(x), window.axes(x)
    extra, padding = output_padding or [0] * len(axes), options.pop("padding")
    if output_shape or window.auto_pad.startswith("SAME"):
        sizes = output_shape[-len(axes) :] if output_shape else [n * stride for n, stride, _ in axes]
        totals = [(n - 1) * step + reach + more - size for (n, step, reach), more, size in zip(axes, extra, sizes)]
        padding = [window.halves(max(total, 0)) for total in totals]
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    return dj.deconv(x, w, bias, padding=padding, output_padding=extra, groups=group, **options)


def _pooled(x: Value, algorithm: str, ceil_mode: int, window: Window, **options: Any) -> Value:
    is_ceiled = bool(ceil_mode) and window.auto_pad == "NOTSET"
    return dj.pool(x, algorithm, window.kernel_shape, ceil_mode=is_ceiled, **window.options(x), **options)


@rule("MaxPool")
def max_pool(node: Call, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Value:
    if node.outputs == 1:
        return _pooled(x, "max", ceil_mode, Window(**window))
    y, places = _pooled(x, "max", ceil_mode, Window(**window), return_indices=True)
    places, image = as_type(places, np.int64), x.shape[2:]
    if storage_order:
        places = sum(places // prod(image[a + 1 :]) % n * prod(image[:a]) for a, n in enumerate(image))
    return y, places + (dj.arange(prod(x.shape[:2])) * prod(image)).reshape(*x.shape[:2], *[1] * len(image))


@rule("AveragePool")
def average_pool(node: Call, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Value:
    return _pooled(
        x, "avg_include_padding" if count_include_pad else "avg_exclude_padding", ceil_mode, Window(**window)
    )


@rule("LpPool")
def lp_pool(node: Call, x: Value, *, ceil_mode: Annotated[int, Only(0)] = 0, p: int = 2, **attributes: Any) -> Value:
    window = Window(**attributes)
    return (_pooled(abs(x) ** p, "avg_include_padding", 0, window) * prod(window.kernel_shape)) ** (1 / p)


rule("GlobalAveragePool")(lambda node, x: x.mean(list(range(2, x.ndim)), keepdims=True))
rule("GlobalMaxPool")(lambda node, x: x.max(list(range(2, x.ndim)), keepdims=True))


@rule("LRN")
def lrn(node: Call, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    if size % 2:
        return dj.lrn(x, size, alpha=alpha, beta=beta, k=bias)
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], prod(x.shape[2:]))  # an even window reaches further up
    means = dj.pool(squares, "avg_include_padding", (size, 1), stride=1, padding=[(size // 2 - 1, size // 2), (0, 0)])
    return x * (means.reshape(x.shape) * alpha + bias) ** -beta


# Where the outputs p lie in an input of n, for a scale s. Unrounded, there would be n * s of them.
_COORDINATES: dict[str, Callable[[np.ndarray, int, float], np.ndarray]] = {
    "half_pixel": lambda p, n, s: (p + 0.5) / s - 0.5,
    "half_pixel_symmetric": lambda p, n, s: n / 2 * (1 - len(p) / (n * s)) + (p + 0.5) / s - 0.5,
    "pytorch_half_pixel": lambda p, n, s: (p + 0.5) / s - 0.5 if len(p) > 1 else p * 0.0,
    "align_corners": lambda p, n, s: p * (n - 1) / max(len(p) - 1, 1),
    "asymmetric": lambda p, n, s: p / s,
    "tf_half_pixel_for_nn": lambda p, n, s: (p + 0.5) / s,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _taps(places: np.ndarray, extent: int, mode: str, a: float, exclude_outside: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs around each place, and their weights, each of shape (taps, outputs). The cubic has the slope `a`."""
    indices = np.floor(places) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))[:, None]
    d = abs(indices - places)
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = 1 - d if mode == "linear" else cubic
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < extent))
        weights /= weights.sum(0)
    return indices.clip(0, extent - 1), weights


def _resized_axes(x: Value, scales: Any, sizes: Ints, axes: Ints, policy: str) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that changes."""
    axes = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    extents = [x.shape[axis] for axis in axes]
    if not sizes:
        sizes = [int(np.float32(n) * np.float32(scale)) for n, scale in zip(extents, scales, strict=True)]
    else:
        scales = [size / n for size, n in zip(sizes, extents, strict=True)]
        if policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [int(n * scale + 0.5) for n, scale in zip(extents, scales)]
    if not all(0 < size <= LONGEST_RESIZED for size, scale in zip(sizes, scales) if scale != 1):
        raise InvalidArguments(f"the new sizes are {sizes}; use 1 to {LONGEST_RESIZED}")
    return {axis: (size, scale) for axis, size, scale in zip(axes, sizes, scales) if scale != 1}


@rule("Resize", static=["roi", "scales", "sizes"])
def resize(
    node: Call,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Ints = None,
    *,
    mode: Annotated[str, Only("nearest", "linear", "cubic")] = "nearest",
    coordinate_transformation_mode: Annotated[str, Only(*_COORDINATES)] = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Ints = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: Annotated[int, Only(0)] = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if node.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    if mode != "nearest" and not is_real(x):
        raise Unimplemented(f"x is {x.dtype}; use a float type, or the mode 'nearest'")
    if not isfinite(cubic_coeff_a):
        raise InvalidArguments(f"cubic_coeff_a is {cubic_coeff_a}; use a finite number")
    changes = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    locate = _COORDINATES[coordinate_transformation_mode]
    places = {axis: locate(np.arange(size), x.shape[axis], scale) for axis, (size, scale) in changes.items()}
    centres = {axis: (np.arange(size) + 0.5) * x.shape[axis] / size - 0.5 for axis, (size, _) in changes.items()}
    if mode == "nearest":
        for axis, (_, scale) in changes.items():
            rounding = "ceil" if node.opset < 11 and scale < 1 else nearest_mode  # as in ONNX Runtime
            places[axis] = _ROUNDINGS[rounding](places[axis]).clip(0, x.shape[axis] - 1)
        centres = {axis: np.floor(found + 0.5) for axis, found in centres.items()}
    is_image = 2 < x.ndim < 6 and is_real(x) and min(changes, default=0) > 1 and mode != "cubic"
    if is_image and all(abs(places[axis] - centres[axis]).max() < 1e-9 for axis in changes):
        return dj.resample(x, [len(places[a]) if a in places else x.shape[a] for a in range(2, x.ndim)], mode)
    for axis, found in places.items():
        if mode == "nearest":
            x = dj.gather(x, constant(found, np.int64), axis)
            continue
        terms = [
            dj.gather(x, constant(indices, np.int64), axis) * along(constant(weights, x.dtype), axis, x.ndim)
            for indices, weights in zip(*_taps(found, x.shape[axis], mode, cubic_coeff_a, exclude_outside))
        ]
        x = dj.sum(terms)
    return x


@rule("Upsample", static=["scales"])
def upsample(
    node: Call, x: Value, scales: Any, *, mode: Annotated[str, Only("nearest", "linear")] = "nearest"
) -> Value:
    return resize(node, x, scales, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
