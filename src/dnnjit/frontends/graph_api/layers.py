"""The kinds that combine many elements: products, windows, norms and reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, prod
from typing import Any

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape
from dnnjit.frontends.common.indexing import flattened
from dnnjit.frontends.common.types import Maybe, Results
from dnnjit.frontends.graph_api import schema
from dnnjit.frontends.graph_api.schema import DATA_FORMAT, OFF, ON, SOME_INTEGERS, Attribute, OpInfo, choice, kind
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.contractions import ACCUMULATION_MODES
from dnnjit.ops.operands import Array
from dnnjit.ops.options import as_axis
from dnnjit.ops.windows import per_axis

_WINDOW = {
    **DATA_FORMAT,
    **dict.fromkeys(("strides", "pads_begin", "pads_end", "dilations"), SOME_INTEGERS),
    "auto_pad": choice("None", "SAME_UPPER", "SAME_LOWER", "VALID"),
}
CONVOLUTION = {**_WINDOW, "groups": Attribute("s64", 1), "weights_format": choice("XIO", "OIX")}
TRANSPOSED = {**CONVOLUTION, "weights_format": choice("XOI", "IOX"), "output_padding": SOME_INTEGERS}
POOL = {**_WINDOW, "kernel": schema.INTEGERS, "rounding_type": choice("floor", "ceil")}
AVERAGE = {**POOL, "exclude_pad": schema.FLAG}
INTERPOLATE = {
    **DATA_FORMAT,
    "mode": Attribute("string", choices=("nearest", "linear", "bilinear", "trilinear")),
    "sizes": SOME_INTEGERS,
    "scales": Attribute("f32[]", ()),
    "coordinate_transformation_mode": choice("half_pixel", "align_corners"),
}
BATCH_NORM = {**DATA_FORMAT, "epsilon": schema.FLOAT}
_ROWS = {"epsilon": Attribute("f32", 1e-5), "begin_norm_axis": Attribute("s64", -1)}
LAYER_NORM = {**_ROWS, "use_affine": ON}
_GROUP_NORM = {**DATA_FORMAT, "groups": schema.INTEGER, "epsilon": _ROWS["epsilon"], "use_affine": ON, "keep_stats": ON}
_MATMUL = {"transpose_a": OFF, "transpose_b": OFF, "accumulation_mode": choice(*ACCUMULATION_MODES)}
_REDUCE = {"axes": SOME_INTEGERS, "keep_dims": OFF}
_REDUCTIONS = {
    **{name: (name.lower(), 2) for name in ("Max", "Mean", "Min", "Sum")},
    "Prod": ("mul", 2),
    "L1": ("norm_lp_power_p_sum", 1),
    "L2": ("norm_lp_sum", 2),
}


@kind("MatMul", _MATMUL, inputs=(2, 3), takes_quantized=True)
def _matmul(op: OpInfo, a: Array, b: Array, bias: Maybe = None) -> Tracer:
    def transposed(x: schema.Factor, wanted: bool) -> schema.Factor:
        rank: int = len(x.shape)
        return schema.permuted(x, (*range(rank - 2), rank - 1, rank - 2)) if wanted and rank > 1 else x

    a, b = transposed(a, op["transpose_a"]), transposed(b, op["transpose_b"])
    return dj.matmul(a, b, bias, out_dtype=op.dtype, fpmath=op.fpmath, accumulation=op["accumulation_mode"])


def spatial(op: OpInfo, name: str, rank: int, default: int) -> Shape:
    """An attribute with an entry for each spatial axis. oneDNN writes a default out for all twelve."""
    given = op.attributes.get(name, ())
    is_default = all(n == default for n in given)
    return (default,) * rank if is_default else per_axis(name, given, rank, default)


def geometry(op: OpInfo, extents: Shape, kernel: Sequence[int], transposed: bool = False) -> dict[str, Any]:
    """The stride, dilation and padding of a window that slides over `extents`, or of its transpose."""
    rank = len(extents)
    if not 1 <= rank <= 3 or len(kernel) != rank:
        raise InvalidArguments(f"the image has the sizes {extents} and the kernel {kernel}; use 1 to 3 for both")
    strides, dilations = spatial(op, "strides", rank, 1), spatial(op, "dilations", rank, 1)
    padding = [(0, 0)] * rank
    if op["auto_pad"] == "None":
        padding = list(zip(spatial(op, "pads_begin", rank, 0), spatial(op, "pads_end", rank, 0)))
    elif op["auto_pad"] != "VALID":
        for axis, (n, taps, stride, dilation) in enumerate(zip(extents, kernel, strides, dilations)):
            total = max((taps - 1) * dilation + 1 - (stride if transposed else n % stride or stride), 0)
            before = (total + (op["auto_pad"] == "SAME_LOWER")) // 2
            padding[axis] = before, total - before
    return {"stride": strides, "dilation": dilations, "padding": padding}


def filter_axes(op: OpInfo, rank: int) -> tuple[int, ...]:
    """The order that takes weights in their `weights_format` to that of `conv`, or of `deconv`."""
    is_spatial_first = op["weights_format"].startswith("X") and rank > 2
    return (rank - 1, rank - 2, *range(rank - 2)) if is_spatial_first else tuple(range(rank))


def filters(op: OpInfo, w: schema.Factor) -> schema.Factor:
    return schema.permuted(w, filter_axes(op, len(w.shape)))


def product_options(op: OpInfo) -> dict[str, Any]:
    return {"groups": op["groups"], "out_dtype": op.dtype, "fpmath": op.fpmath}


@kind("Convolution", CONVOLUTION, inputs=(2, 3), takes_quantized=True)
@kind("ConvTransposeBackwardData", TRANSPOSED, inputs=(2,))
def _convolution(op: OpInfo, x: Array, w: Array, bias: Maybe = None) -> Tracer:
    x, w = op.channels_first(x), filters(op, w)
    return op.in_data_format(dj.conv(x, w, bias, **geometry(op, x.shape[2:], w.shape[2:]), **product_options(op)))


@kind("ConvTranspose", TRANSPOSED, inputs=(2, 3), takes_quantized=True)
def _transposed(op: OpInfo, x: Array, w: Array, bias: Maybe = None) -> Tracer:
    x, w = op.channels_first(x), filters(op, w)
    options = geometry(op, x.shape[2:], w.shape[2:], transposed=True) | product_options(op)
    extra = spatial(op, "output_padding", len(x.shape) - 2, 0)
    return op.in_data_format(dj.deconv(x, w, bias, output_padding=extra, **options))


def pooling(op: OpInfo, extents: Shape) -> dict[str, Any]:
    excludes = op.attributes.get("exclude_pad")
    algorithm = "max" if excludes is None else "avg_exclude_padding" if excludes else "avg_include_padding"
    options = {"algorithm": algorithm, "kernel": op["kernel"], "ceil_mode": op["rounding_type"] == "ceil"}
    return options | geometry(op, extents, op["kernel"])


@kind("MaxPool", POOL)
@kind("AvgPool", AVERAGE)
def _pool(op: OpInfo, x: Tracer) -> Tracer:
    x = op.channels_first(x)
    return op.in_data_format(dj.pool(x, **pooling(op, x.shape[2:]), out_dtype=op.dtype))


def resampling(op: OpInfo, extents: Shape) -> tuple[Shape, str]:
    """The result's sizes and the algorithm."""
    sizes, scales = op["sizes"], op["scales"]
    if bool(sizes) == bool(scales) or len(sizes or scales) != len(extents):
        raise InvalidArguments(f"give either sizes or scales, with an entry for each of the image's {extents}")
    scaled = [n * scale for n, scale in zip(extents, scales)]
    if not all(map(isfinite, scaled)):
        raise InvalidArguments(f"scales is {scales}; use finite numbers")
    return sizes or tuple(map(int, scaled)), "nearest" if op["mode"] == "nearest" else "linear"


@kind("Interpolate", INTERPOLATE, inputs=(1, 2), sizes_at=1)
def _interpolate(op: OpInfo, x: Tracer) -> Tracer:
    x = op.channels_first(x)
    return op.in_data_format(dj.resample(x, *resampling(op, x.shape[2:]), out_dtype=op.dtype))


@kind("SoftMax", {"axis": Attribute("s64", 1), "mode": choice("none", "inf_as_zero")}, outputs=(1, 2), in_place=True)
def _softmax(op: OpInfo, x: Tracer) -> Results:
    if op["mode"] == "inf_as_zero":
        return dj.safe_softmax(x, op["axis"], return_stats=op.results == 2, out_dtype=op.dtype)
    statistics = dj.safe_softmax(x, op["axis"], return_stats=True)[1] if op.results == 2 else None
    return dj.softmax(x, op["axis"], out_dtype=op.dtype), statistics


@kind("LogSoftmax", {"axis": Attribute("s64", -1)}, in_place=True)
def _log_softmax(op: OpInfo, x: Tracer) -> Tracer:
    return dj.log_softmax(x, op["axis"], out_dtype=op.dtype)


@kind("BatchNormInference", BATCH_NORM, inputs=(5,), in_place=True)
def _batch_norm(op: OpInfo, x: Tracer, gamma: Tracer, beta: Tracer, mean: Tracer, variance: Tracer) -> Tracer:
    x = op.channels_first(x)
    y = dj.batch_norm(x, gamma, beta, mean=mean, variance=variance, eps=op["epsilon"], out_dtype=op.dtype)
    return op.in_data_format(y)


@kind("BatchNormForwardTraining", {**BATCH_NORM, "momentum": Attribute("f32", 0.5)}, inputs=(3, 4, 5), outputs=(5,))
def _batch_norm_training(op: OpInfo, x: Tracer, mean: Tracer, variance: Tracer, *affine: Tracer) -> Results:
    y, *batch = _normalized(op, dj.batch_norm, op.channels_first(x), *affine)
    shares = op["momentum"], 1 - op["momentum"]
    running = (dj.sum([old, new], shares) for old, new in zip((mean, variance), batch))
    return op.in_data_format(y), *running, *batch


def _check_norm(op: OpInfo, affine: Sequence[Tracer]) -> None:
    if op["use_affine"] != bool(affine) or op["keep_stats"] != (op.results == 3):
        raise InvalidArguments(
            f"it has {1 + len(affine)} inputs and {op.results} outputs, but use_affine is {op['use_affine']} and "
            f"keep_stats is {op['keep_stats']}; the first adds gamma and beta, and the second mean and variance"
        )


def _normalized(op: OpInfo, norm: Callable[..., Array], *operands: object) -> Sequence[Tracer]:
    """The result, and then the statistics if the op has outputs for them."""
    results = norm(*operands, eps=op["epsilon"], return_stats=op.results > 1, out_dtype=op.dtype)
    return results if op.results > 1 else [results]


def as_rows(op: OpInfo, x: Tracer, *parameters: Tracer) -> list[Tracer]:
    """With the normalized axes as one, in x and in its gamma and beta."""
    axis = as_axis(op["begin_norm_axis"], x.ndim)
    if axis == x.ndim - 1:
        return [x, *parameters]
    length = prod(x.shape[axis:])
    whole = (p if p.size == length else p.broadcast_to(x.shape[axis:]) for p in parameters)
    return [flattened(x, axis), *(p.reshape(length) for p in whole)]


@kind("LayerNorm", {**LAYER_NORM, "keep_stats": ON}, inputs=(1, 3), outputs=(1, 3), in_place=True)
def _layer_norm(op: OpInfo, x: Tracer, *affine: Tracer) -> Results:
    _check_norm(op, affine)
    y, *statistics = _normalized(op, dj.layer_norm, *as_rows(op, x, *affine))
    return y.reshape(x.shape), *statistics


@kind("RMSNorm", _ROWS, inputs=(1, 2), outputs=(1, 2), in_place=True)
def _rms_norm(op: OpInfo, x: Tracer, *gamma: Tracer) -> Results:
    y, *statistics = _normalized(op, dj.rms_norm, *as_rows(op, x, *gamma))
    return y.reshape(x.shape), *(dj.eltwise(s, "linear", 1, op["epsilon"], post_ops=["rsqrt"]) for s in statistics)


@kind("GroupNorm", _GROUP_NORM, inputs=(1, 3), outputs=(1, 3))
def _group_norm(op: OpInfo, x: Tracer, *affine: Tracer) -> Results:
    _check_norm(op, affine)
    y, *statistics = _normalized(op, dj.group_norm, op.channels_first(x), op["groups"], *affine)
    return op.in_data_format(y), *statistics


def _reduce(algorithm: str, p: int, op: OpInfo, x: Tracer) -> Tracer:
    return dj.reduce(x, algorithm, op["axes"], keepdims=op["keep_dims"], p=p, out_dtype=op.dtype) if op["axes"] else x


for _name, _how in _REDUCTIONS.items():
    kind(f"Reduce{_name}", _REDUCE, inputs=(1, 2), sizes_at=1)(partial(_reduce, *_how))
