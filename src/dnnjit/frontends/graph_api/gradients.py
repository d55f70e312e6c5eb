"""The backward kinds."""

from typing import Any

from dnnjit import backward
from dnnjit.core.errors import InvalidArguments
from dnnjit.frontends.graph_api import layers
from dnnjit.frontends.graph_api.pointwise import ACTIVATIONS, activation, slopes
from dnnjit.frontends.graph_api.schema import DATA_FORMAT, ON, SOME_INTEGERS, Attribute, Context, kind
from dnnjit.ops.functions import deconv, full, reduce

_FROM_SRC = ("Abs", "GELU", "HardSigmoid", "HardSwish", "Mish", "SoftPlus")
_FROM_DST = ("Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh")
_NORM_GRADIENTS = ("x", "scale", "shift")


def _enter_activation(name: str) -> None:
    attributes = {**ACTIVATIONS[name][1], **({"use_dst": ON} if name in _FROM_DST else {})}

    @kind(f"{name}Backward", attributes, inputs=(2,), in_place=True)
    def lower(op: Context, x: Any, dy: Any) -> Any:
        use_dst = op.attributes.get("use_dst", False)
        return backward.eltwise(dy, x, *activation(op, name), use_dst=use_dst, out_dtype=op.dtype)


for _name in _FROM_SRC + _FROM_DST:
    _enter_activation(_name)


def _shaped(op: Context, name: str, like: Any) -> Any:
    """For an operand whose values a gradient does not depend on: zeros of the shape that an attribute gives."""
    if len(shape := op[name]) != like.ndim or min(shape, default=0) < 0:
        raise InvalidArguments(f"{name} is {shape}; give all {like.ndim} sizes of the result")
    return full((), 0, out_dtype=op.dtype or like.dtype).broadcast_to(shape)


@kind("BiasAddBackward", DATA_FORMAT)
def _bias_add(op: Context, dy: Any) -> Any:
    channels = op.channel_axis(dy.ndim)
    return reduce(dy, "sum", [axis for axis in range(dy.ndim) if axis != channels], out_dtype=op.dtype)


@kind("PReLUBackward", DATA_FORMAT, inputs=(3,), outputs=(2,))
def _prelu(op: Context, x: Any, slope: Any, dy: Any) -> Any:
    dx, d_slope = backward.prelu(dy, x, slopes(op, x, slope))
    return dx, d_slope.reshape(slope.shape)


@kind("SoftMaxBackward", {"axis": Attribute("s64", 1)}, inputs=(2,), in_place=True)
def _softmax(op: Context, dy: Any, y: Any) -> Any:
    return backward.softmax(dy, y, op["axis"], out_dtype=op.dtype)


@kind("LogSoftmaxBackward", {"axis": Attribute("s64", -1)}, inputs=(2,), in_place=True)
def _log_softmax(op: Context, dy: Any, y: Any) -> Any:
    return backward.log_softmax(dy, y, op["axis"], out_dtype=op.dtype)


def _affine(op: Context, gamma: Any, length: int) -> tuple[Any, Any]:
    """A scale and a shift for the gradients that are asked for. That of the shift depends on neither."""
    if gamma is None and op.results > 1:
        gamma = full(length, 1.0)
    return gamma, gamma if op.results > 2 else None


@kind("BatchNormTrainingBackward", layers.BATCH_NORM, inputs=(4, 5), outputs=(1, 2, 3))
def _batch_norm(op: Context, x: Any, dy: Any, mean: Any, variance: Any, gamma: Any = None) -> Any:
    operands = op.channels_first(dy), op.channels_first(x), *_affine(op, gamma, mean.size), mean, variance
    dx, *others = backward.batch_norm(*operands, eps=op["epsilon"], wrt=_NORM_GRADIENTS[: op.results])
    return op.in_data_format(dx), *others


@kind("LayerNormBackward", layers.LAYER_NORM, inputs=(4, 5, 6), outputs=(1, 3))
def _layer_norm(op: Context, x: Any, dy: Any, mean: Any, variance: Any, *affine: Any) -> Any:
    if op["use_affine"] and not affine:
        raise InvalidArguments("use_affine is true, but gamma is not among the inputs; give it, or set use_affine")
    rows, *gamma = layers.as_rows(op, x, *affine[: op["use_affine"]])
    if dy.shape != x.shape:
        raise InvalidArguments(f"diff_dst is {dy.shape}, but src is {x.shape}; use equal shapes")
    operands = dy.reshape(rows.shape), rows, *_affine(op, gamma[0] if gamma else None, rows.shape[-1]), mean, variance
    dx, *others = backward.layer_norm(*operands, eps=op["epsilon"], wrt=_NORM_GRADIENTS[: op.results])
    return dx.reshape(x.shape), *(
        d.reshape(affine[0].shape) if affine and d.size == affine[0].size else d for d in others
    )


@kind(
    "ConvolutionBackwardData",
    {**layers.CONVOLUTION, "output_padding": SOME_INTEGERS, "dst_shape": SOME_INTEGERS},
    inputs=(2, 3),
    sizes_at=2,
)
def _convolution_data(op: Context, dy: Any, w: Any) -> Any:
    """A transposed convolution, whose padding after each axis is whatever gives that axis its size."""
    x, dy, w = op.channels_first(_shaped(op, "dst_shape", dy)), op.channels_first(dy), layers.filters(op, w)
    options, padding = layers.geometry(op, x.shape[2:], w.shape[2:]), []
    for n, m, taps, stride, dilation, (before, after) in zip(x.shape[2:], dy.shape[2:], w.shape[2:], *options.values()):
        span = (taps - 1) * dilation + 1
        if (n + before + after - span) // stride + 1 != m and not any(op["output_padding"]):
            raise InvalidArguments(
                f"diff_dst has the sizes {dy.shape[2:]}, which dst_shape's {x.shape[2:]} do not give"
            )
        padding.append((before, (m - 1) * stride + span - before - n))
    options["padding"] = padding
    dx = deconv(dy, w, **options, **layers.product_options(op))
    if dx.shape != x.shape:
        raise InvalidArguments(f"dst_shape is {op['dst_shape']}, but the inputs give {op.in_data_format(dx).shape}")
    return op.in_data_format(dx)


@kind("ConvolutionBackwardWeights", {**layers.CONVOLUTION, "weights_shape": SOME_INTEGERS}, inputs=(2, 3), sizes_at=2)
def _convolution_weights(op: Context, x: Any, dy: Any) -> Any:
    x, dy, w = op.channels_first(x), op.channels_first(dy), layers.filters(op, _shaped(op, "weights_shape", x))
    options = layers.geometry(op, x.shape[2:], w.shape[2:])
    (dw,) = backward.conv(dy, x, w, **options, groups=op["groups"], wrt=("w",))
    return dw.transpose([layers.filter_axes(op, w.ndim).index(axis) for axis in range(w.ndim)])


@kind("ConvTransposeBackwardWeights", {**layers.TRANSPOSED, "weights_shape": SOME_INTEGERS}, inputs=(2, 3), sizes_at=2)
def _transposed_weights(op: Context, x: Any, dy: Any) -> Any:
    return _convolution_weights(op, dy, x)


@kind("MaxPoolBackward", layers.POOL, inputs=(2,))
def _pool(op: Context, x: Any, dy: Any) -> Any:
    x, dy = op.channels_first(x), op.channels_first(dy)
    return op.in_data_format(backward.pool(dy, x, **layers.pooling(op, x.shape[2:]), out_dtype=op.dtype))


@kind("AvgPoolBackward", {**layers.AVERAGE, "src_shape": SOME_INTEGERS}, inputs=(1, 2), sizes_at=1)
def _average(op: Context, dy: Any) -> Any:
    return _pool(op, _shaped(op, "src_shape", dy), dy)


@kind("InterpolateBackward", layers.INTERPOLATE, inputs=(2, 3), sizes_at=2)
def _interpolate(op: Context, x: Any, dy: Any) -> Any:
    x, dy = op.channels_first(x), op.channels_first(dy)
    sizes, algorithm = layers.resampling(op, x.shape[2:])
    if dy.shape[2:] != sizes:
        raise InvalidArguments(f"diff_dst has the sizes {dy.shape[2:]}, but the attributes give {sizes}")
    return op.in_data_format(backward.resample(dy, x, algorithm, out_dtype=op.dtype))
