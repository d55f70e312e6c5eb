"""Rules for products, attention, convolution, pooling and the norms, and for their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import Node

from dnnjit import backward
from dnnjit.core.dtypes import S64
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.common.indexing import flattened
from dnnjit.frontends.common.norms import fixed_batch_norm
from dnnjit.frontends.common.types import Ints, Maybe, Results
from dnnjit.frontends.pytorch.arithmetic import scaled
from dnnjit.frontends.pytorch.conversions import typed, widened
from dnnjit.frontends.pytorch.table import AtenCall, name_of, rule, scalars_as_vectors
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops import functions
from dnnjit.ops.functions import attention, eltwise, full, matmul, safe_softmax

Sizes = Ints | int  # one for each spatial axis, or one for all
Options = dict[str, Any]  # an operation's keywords


def _require_float(c: AtenCall) -> None:
    if not c.dtype.is_float:
        raise Unimplemented("its images are integers")


@rule("addmm baddbmm addmv", deferred=(2,))
def _product(c: AtenCall, bias: Maybe, a: Tracer, b: Node, *, beta: float = 1, alpha: float = 1) -> Tracer:
    if not c.dtype.is_float:  # in s64, which wraps around
        product: Any = scaled(c, matmul(a, c.weights(b), out_dtype=S64), alpha)
        return product if bias is None else product + typed(scaled(c, bias, beta), S64)
    if alpha == 1 and beta == 1:
        return matmul(a, c.weights(b), bias, out_dtype=c.dtype)
    steps = [("mul", float(alpha)), *([("add", widened(bias) * float(beta))] if beta and bias is not None else [])]
    return matmul(a, c.weights(b), post_ops=steps, out_dtype=c.dtype)


rule("mm bmm mv dot", deferred=(1,))(lambda c, a, b: _product(c, None, a, b))


def _unrepeated(c: AtenCall, node: Node) -> Tracer:
    """The keys or values before grouped-query attention repeated their heads: `attention` needs no such copy."""
    source = node
    for names in (("aten::view.default", "aten::_unsafe_view.default"), ("aten::clone.default",)):
        if name_of(source) not in names:
            return c.value(node)
        source = source.args[0]
    repeated, whole = c.value(source), c.value(node)
    if repeated.ndim != 5 or repeated.strides[2] or not repeated.size:
        return whole
    batch, heads, group, *rest = repeated.shape
    return repeated[:, :, 0] if whole.shape == (batch, heads * group, *rest) else whole


@rule("_scaled_dot_product_flash_attention_for_cpu", deferred=(1, 2))
def _attention(
    c: AtenCall, q: Tracer, k: Node, v: Node, p: float = 0, causal: bool = False,
    *, attn_mask: Maybe = None, scale: float | None = None
) -> Results:  # fmt: skip
    if p:
        raise Unimplemented("it has dropout, which PyTorch's own kernel refuses")
    keys, values = _unrepeated(c, k), _unrepeated(c, v)
    if keys.shape[1] != values.shape[1]:
        keys, values = c.value(k), c.value(v)
    found = attention(q, keys, values, attn_mask, causal=causal, scale=scale, return_stats=c.needs(1))
    return (found[0], found[1].reshape(q.shape[:-1])) if c.needs(1) else (found, None)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    c: AtenCall, *arguments: Tracer, attn_mask: Maybe = None, scale: float | None = None
) -> Results:
    dy, q, k, v, y, log_sum, _, causal = arguments
    return backward.attention(dy, q, k, v, y, log_sum, attn_mask, causal=causal, scale=scale, wrt=("q", "k", "v"))


def _per_axis(given: Sizes, axes: int) -> list[int]:
    """One number for each spatial axis."""
    listed = [given] if isinstance(given, int) else list(given)
    return listed * axes if len(listed) == 1 else listed


def _geometry(
    x: Tracer, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: int
) -> Options:
    named = {"stride": stride, "padding": padding, "dilation": dilation}
    named |= {"output_padding": extra} if transposed else {}
    return {"groups": groups, **{name: _per_axis(given, x.ndim - 2) for name, given in named.items()}}


def _gradients(find: Callable[..., Sequence[Tracer]], names: Sequence[str], mask: Sequence[bool]) -> Results:
    """One for each name, with None for those that the mask leaves out."""
    wanted = tuple(name for name, is_wanted in zip(names, mask) if is_wanted)
    found = dict(zip(wanted, find(wrt=wanted))) if wanted else {}
    return [found.get(name) for name in names]


@rule("convolution")
def _convolution(c: AtenCall, x: Tracer, w: Tracer, bias: Maybe, *geometry: Any) -> Tracer:
    _require_float(c)
    return (functions.deconv if geometry[3] else functions.conv)(x, w, bias, **_geometry(x, *geometry))


@rule("convolution_backward")
def _convolution_backward(c: AtenCall, dy: Tracer, x: Tracer, w: Tracer, _: object, *rest: Any) -> Results:
    *geometry, mask = rest
    find = partial(backward.deconv if geometry[3] else backward.conv, dy, x, w, **_geometry(x, *geometry))
    return *_gradients(find, ("x", "w"), mask), dy.sum((0, *range(2, dy.ndim))) if mask[2] else None


def _batched(axes: int, function: Callable[..., Any], *operands: Tracer) -> Any:
    """PyTorch's poolings also take one image with no axis for the batch."""
    if operands[0].ndim == axes + 2:
        return function(*operands)
    found = function(*(x[None] for x in operands))
    return [x[0] for x in found] if isinstance(found, tuple) else found[0]


def _window(
    axes: int, kernel: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1, ceil: bool = False
) -> Options:
    named = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    return {"ceil_mode": ceil, **{name: _per_axis(given, axes) for name, given in named.items()}}


def _max_pool(axes: int, c: AtenCall, x: Tracer, *arguments: Any) -> Results:
    _require_float(c)
    window = _window(axes, *arguments)
    found = _batched(axes, partial(functions.pool, algorithm="max", return_indices=c.needs(1), **window), x)
    return found if c.needs(1) else (found, None)


def _max_pool_backward(axes: int, c: AtenCall, dy: Tracer, x: Tracer, *rest: Any) -> Tracer:
    def find(dy: Tracer, x: Tracer, indices: Tracer) -> Tracer:
        return backward.pool(dy, x, "max", indices=typed(indices, "s32"), **_window(axes, *rest[:-1]))

    return _batched(axes, find, dy, x, rest[-1])


def _average(
    axes: int, kernel: Sizes, stride: Sizes = (), padding: Sizes = 0,
    ceil: bool = False, padded: bool = True, by: int | None = None
) -> Options:  # fmt: skip
    if by is not None:
        raise Unimplemented("divisor_override is set")
    algorithm = "avg_include_padding" if padded else "avg_exclude_padding"
    return {"algorithm": algorithm, **_window(axes, kernel, stride, padding, 1, ceil)}


def _adaptive(x: Tracer, size: Sequence[int]) -> Options:
    pairs = list(zip(x.shape[-len(size) :], size))
    if any(not new or old % new for old, new in pairs):
        raise Unimplemented("the output's size does not divide the image's, so the windows differ")
    return _average(len(size), [old // new for old, new in pairs])


def _average_pool(axes: int, c: AtenCall, x: Tracer, *window: Any) -> Tracer:
    _require_float(c)
    return _batched(axes, partial(functions.pool, **_average(axes, *window)), x)


def _average_pool_backward(axes: int, c: AtenCall, dy: Tracer, x: Tracer, *window: Any) -> Tracer:
    options = _average(axes, *window) if window else _adaptive(x, dy.shape[-axes:])
    return _batched(axes, partial(backward.pool, **options), dy, x)


for _axes in (2, 3):
    rule(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    rule(f"max_pool{_axes}d_with_indices_backward")(partial(_max_pool_backward, _axes))
    rule(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    rule(f"avg_pool{_axes}d_backward _adaptive_avg_pool{_axes}d_backward")(partial(_average_pool_backward, _axes))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(c: AtenCall, x: Tracer, size: Sequence[int]) -> Tracer:
    return _batched(len(size), partial(functions.pool, **_adaptive(x, size)), x)


_SOFTMAXES: dict[str, Callable[..., Tracer]] = {
    "_softmax": lambda c, x, dim, half_to_float: functions.softmax(x, dim, out_dtype=c.dtype),
    "_log_softmax": lambda c, x, dim, half_to_float: functions.log_softmax(x, dim, out_dtype=c.dtype),
    "_safe_softmax": lambda c, x, dim, dtype=None: safe_softmax(typed(x, c.dtype), dim),
    "_softmax_backward_data": lambda c, dy, y, dim, dtype: backward.softmax(dy, y, dim),
    "_log_softmax_backward_data": lambda c, dy, y, dim, dtype: backward.log_softmax(dy, y, dim),
}
for _name, _function in _SOFTMAXES.items():
    rule(_name)(scalars_as_vectors(_function))


def _inverse_deviation(variance: Tracer, eps: float) -> Tracer:
    return eltwise(variance + eps, "rsqrt")


def _variance(inverse_deviation: Tracer) -> Tracer:
    """The variance plus eps. PyTorch saves 1 / sqrt(variance + eps), where dnnjit's gradients take the variance."""
    inverse = widened(inverse_deviation)
    return 1.0 / (inverse * inverse)


def _rows(x: Maybe, axes: int) -> Maybe:
    return None if x is None else flattened(x, x.ndim - axes)


@rule("native_layer_norm")
def _layer_norm(c: AtenCall, x: Tracer, shape: Sequence[int], scale: Maybe, shift: Maybe, eps: float) -> Results:
    operands = [_rows(each, len(shape)) for each in (x, scale, shift)]
    if not c.needs(1, 2):
        return functions.layer_norm(*operands, eps=eps).reshape(x.shape), None, None
    y, mean, variance = functions.layer_norm(*operands, eps=eps, return_stats=True)
    kept = (*mean.shape, *[1] * len(shape))
    return y.reshape(x.shape), mean.reshape(kept), _inverse_deviation(variance, eps).reshape(kept)


@rule("native_layer_norm_backward")
def _layer_norm_backward(c: AtenCall, dy: Tracer, x: Tracer, shape: Ints, *rest: Any) -> Results:
    mean, inverse, scale, shift, mask = rest
    operands = [_rows(each, len(shape)) for each in (dy, x, scale, shift)]
    statistics = [each.reshape(x.shape[: x.ndim - len(shape)]) for each in (mean, _variance(inverse))]
    found = _gradients(partial(backward.layer_norm, *operands, *statistics, eps=0), ("x", "scale", "shift"), mask)
    return [None if each is None else each.reshape(list(like)) for each, like in zip(found, (x.shape, shape, shape))]


@rule("native_group_norm")
def _group_norm(c: AtenCall, x: Tracer, scale: Maybe, shift: Maybe, *rest: Any) -> Results:
    *_, groups, eps = rest
    y, mean, variance = functions.group_norm(x, groups, scale, shift, eps=eps, return_stats=True)
    return y, mean, _inverse_deviation(variance, eps)


@rule("native_group_norm_backward")
def _group_norm_backward(c: AtenCall, dy: Tracer, x: Tracer, mean: Tracer, inverse: Tracer, *rest: Any) -> Results:
    scale, *_, groups, mask = rest
    find = partial(backward.group_norm, dy, x, groups, scale, None, mean, _variance(inverse), eps=0)
    return _gradients(find, ("x", "scale", "shift"), mask)


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    c: AtenCall, x: Tracer, scale: Maybe, shift: Maybe, means: Any, variances: Any, *rest: float
) -> Results:
    """The result, the batch's statistics, and the new running ones, whose variance is the unbiased one."""
    training, momentum, eps = rest
    if not training:
        y, nothing = fixed_batch_norm(x, scale, shift, means, variances, eps), full(0, 0.0)
        return y, nothing, nothing, means, variances
    y, mean, variance = functions.batch_norm(x, scale, shift, eps=eps, return_stats=True)
    if means is not None:
        count = x.size // max(x.shape[1], 1)
        means = mean * momentum + widened(means) * (1 - momentum)
        variances = variance * (momentum * count / max(count - 1, 1)) + widened(variances) * (1 - momentum)
    return y, mean, _inverse_deviation(variance, eps), means, variances


rule("_native_batch_norm_legit_no_training")(lambda c, *args: _batch_norm(c, *args[:5], False, *args[5:])[:3])
rule("_native_batch_norm_legit.no_stats")(lambda c, x, w, b, *rest: _batch_norm(c, x, w, b, None, None, *rest)[:3])


@rule("native_batch_norm_backward")
def _batch_norm_backward(c: AtenCall, dy: Tracer, x: Tracer, scale: Maybe, *rest: Any) -> Results:
    means, variances, mean, inverse, training, eps, mask = rest
    statistics = (mean, _variance(inverse)) if training else (means, variances)
    options: Options = {"eps": 0 if training else eps, "global_stats": not training}
    find = partial(backward.batch_norm, dy, x, scale, None, *statistics, **options)
    return _gradients(find, ("x", "scale", "shift"), mask)
