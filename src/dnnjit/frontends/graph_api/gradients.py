"""The backward kinds."""

from functools import partial

from dnnjit import backward
from dnnjit.core.errors import InvalidArguments
from dnnjit.frontends.common.types import Maybe, Results
from dnnjit.frontends.graph_api import layers
from dnnjit.frontends.graph_api.pointwise import ACTIVATIONS, activation, slopes
from dnnjit.frontends.graph_api.schema import DATA_FORMAT, ON, SOME_INTEGERS, Attribute, OpInfo, kind
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import deconv, full, reduce

_FROM_SRC = ("Abs", "GELU", "HardSigmoid", "HardSwish", "Mish", "SoftPlus")
_FROM_DST = ("Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh")
_CONVOLUTION_DATA = {**layers.CONVOLUTION, "output_padding": SOME_INTEGERS, "dst_shape": SOME_INTEGERS}
_NORM_GRADIENTS = ("x", "scale", "shift")


def _activation(name: str, op: OpInfo, x: Tracer, dy: Tracer) -> Tracer:
    use_dst = op.attributes.get("use_dst", False)
    return backward.eltwise(dy, x, *activation(op, name), use_dst=use_dst, out_dtype=op.dtype)


for _name in _FROM_SRC + _FROM_DST:
    _attributes = {**ACTIVATIONS[_name][1], **({"use_dst": ON} if _name in _FROM_DST else {})}
    kind(f"{_name}Backward", _attributes, inputs=(2,), in_place=True)(partial(_activation, _name))


def _shaped(op: OpInfo, name: str, like: Tracer) -> Tracer:
    """For an operand whose values a gradient does not depend on: zeros of the shape that an attribute gives."""
    if len(shape := op[name]) != like.ndim or min(shape, default=0) < 0:
        raise InvalidArguments(f"{name} is {shape}; give all {like.ndim} sizes of the result")
    return full((), 0, out_dtype=op.dtype or like.dtype).broadcast_to(shape)


@kind("BiasAddBackward", DATA_FORMAT)
def _bias_add(op: OpInfo, dy: Tracer) -> Tracer:
    channels = op.channel_axis(dy.ndim)
    return reduce(dy, "sum", [axis for axis in range(dy.ndim) if axis != channels], out_dtype=op.dtype)


@kind("PReLUBackward", DATA_FORMAT, inputs=(3,), outputs=(2,))
def _prelu(op: OpInfo, x: Tracer, slope: Tracer, dy: Tracer) -> Results:
    dx, d_slope = backward.prelu(dy, x, slopes(op, x, slope))
    return dx, d_slope.reshape(slope.shape)


@kind("SoftMaxBackward", {"axis": Attribute("s64", 1)}, inputs=(2,), in_place=True)
def _softmax(op: OpInfo, dy: Tracer, y: Tracer) -> Tracer:
    return backward.softmax(dy, y, op["axis"], out_dtype=op.dtype)


@kind("LogSoftmaxBackward", {"axis": Attribute("s64", -1)}, inputs=(2,), in_place=True)
def _log_softmax(op: OpInfo, dy: Tracer, y: Tracer) -> Tracer:
    return backward.log_softmax(dy, y, op["axis"], out_dtype=op.dtype)


def _affine(op: OpInfo, gamma: Maybe, length: int) -> tuple[Maybe, Maybe]:
    """A scale and a shift for the gradients that are asked for. That of the shift depends on neither."""
    if gamma is None and op.results > 1:
        gamma = full(length, 1.0)
    return gamma, gamma if op.results > 2 else None


@kind("BatchNormTrainingBackward", layers.BATCH_NORM, inputs=(4, 5), outputs=(1, 2, 3))
def _batch_norm(op: OpInfo, x: Tracer, dy: Tracer, mean: Tracer, variance: Tracer, gamma: Maybe = None) -> Results:
    operands = op.channels_first(dy), op.channels_first(x), *_affine(op, gamma, mean.size), mean, variance
    dx, *others = backward.batch_norm(*operands, eps=op["epsilon"], wrt=_NORM_GRADIENTS[: op.results])
    return op.in_data_format(dx), *others


@kind("LayerNormBackward", layers.LAYER_NORM, inputs=(4, 5, 6), outputs=(1, 3))
def _layer_norm(op: OpInfo, x: Tracer, dy: Tracer, mean: Tracer, variance: Tracer, *affine: Tracer) -> Results:
    if op["use_affine"] and not affine:
        raise InvalidArguments("use_affine is true, but gamma is not among the inputs; give it, or set use_affine")
    rows, *gamma = layers.as_rows(op, x, *affine[: op["use_affine"]])
    if dy.shape != x.shape:
        raise InvalidArguments(f"diff_dst is {dy.shape}, but src is {x.shape}; use equal shapes")
    operands = dy.reshape(rows.shape), rows, *_affine(op, gamma[0] if gamma else None, rows.shape[-1]), mean, variance
    dx, *others = backward.layer_norm(*operands, eps=op["epsilon"], wrt=_NORM_GRADIENTS[: op.results])
    others = [d.reshape(affine[0].shape) if affine and d.size == affine[0].size else d for d in others]
    return dx.reshape(x.shape), *others


@kind("ConvolutionBackwardData", _CONVOLUTION_DATA, inputs=(2, 3), sizes_at=2)
def _convolution_data(op: OpInfo, dy: Tracer, w: Tracer) -> Tracer:
    """A transposed convolution, whose padding after each axis is whatever gives that axis its size."""
    x, dy, w = op.channels_first(_shaped(op, "dst_shape", dy)), op.channels_first(dy), layers.filters(op, w)
    inputs, outputs, kernel = x.shape[2:], dy.shape[2:], w.shape[2:]
    options, padding = layers.geometry(op, inputs, kernel), []
    for n, m, taps, stride, dilation, (before, after) in zip(inputs, outputs, kernel, *options.values()):
        span = (taps - 1) * dilation + 1
        if (n + before + after - span) // stride + 1 != m and not any(op["output_padding"]):
            raise InvalidArguments(f"diff_dst has the sizes {outputs}, which dst_shape's {inputs} do not give")
        padding.append((before, (m - 1) * stride + span - before - n))
    options["padding"] = padding
    dx = deconv(dy, w, **options, **layers.product_options(op))
    if dx.shape != x.shape:
        raise InvalidArguments(f"dst_shape is {op['dst_shape']}, but the inputs give {op.in_data_format(dx).shape}")
    return op.in_data_format(dx)


@kind("ConvolutionBackwardWeights", {**layers.CONVOLUTION, "weights_shape": SOME_INTEGERS}, inputs=(2, 3), sizes_at=2)
def _convolution_weights(op: OpInfo, x: Tracer, dy: Tracer) -> Tracer:
    x, dy, w = op.channels_first(x), op.channels_first(dy), layers.filters(op, _shaped(op, "weights_shape", x))
    options = layers.geometry(op, x.shape[2:], w.shape[2:])
    (dw,) = backward.conv(dy, x, w, **options, groups=op["groups"], wrt=("w",))
    return dw.transpose([layers.filter_axes(op, w.ndim).index(axis) for axis in range(w.ndim)])


@kind("ConvTransposeBackwardWeights", {**layers.TRANSPOSED, "weights_shape": SOME_INTEGERS}, inputs=(2, 3), sizes_at=2)
def _transposed_weights(op: OpInfo, x: Tracer, dy: Tracer) -> Tracer:
    return _convolution_weights(op, dy, x)


@kind("MaxPoolBackward", layers.POOL, inputs=(2,))
def _pool(op: OpInfo, x: Tracer, dy: Tracer) -> Tracer:
    x, dy = op.channels_first(x), op.channels_first(dy)
    return op.in_data_format(backward.pool(dy, x, **layers.pooling(op, x.shape[2:]), out_dtype=op.dtype))


@kind("AvgPoolBackward", {**layers.AVERAGE, "src_shape": SOME_INTEGERS}, inputs=(1, 2), sizes_at=1)
def _average(op: OpInfo, dy: Tracer) -> Tracer:
    return _pool(op, _shaped(op, "src_shape", dy), dy)


@kind("InterpolateBackward", layers.INTERPOLATE, inputs=(2, 3), sizes_at=2)
def _interpolate(op: OpInfo, x: Tracer, dy: Tracer) -> Tracer:
    x, dy = op.channels_first(x), op.channels_first(dy)
    sizes, algorithm = layers.resampling(op, x.shape[2:])
    if dy.shape[2:] != sizes:
        raise InvalidArguments(f"diff_dst has the sizes {dy.shape[2:]}, but the attributes give {sizes}")
    return op.in_data_format(backward.resample(dy, x, algorithm, out_dtype=op.dtype))
