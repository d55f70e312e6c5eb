"""Reductions, softmax and the norms."""

from collections.abc import Callable
from math import inf, prod
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.interop.norms import fixed_batch_norm
from dnnjit.interop.onnx.rules import (
    INTERNAL,
    Call,
    Ints,
    Only,
    Value,
    along,
    as_matrix,
    as_type,
    constant,
    is_real,
    rule,
    scalar,
    sliced,
)
from dnnjit.ops.options import as_axis

MOST_TOP = 512  # each result of TopK is a few steps of the program


def _wide(x: Value) -> Value:
    """In a type that holds sums and squares."""
    return as_type(x, np.float32 if is_real(x) and x.dtype != np.float64 else np.float64)


def _limits(x: Value) -> tuple[float, float]:
    return (-inf, inf) if is_real(x) else as_dtype(x.dtype).limits


def _extreme(algorithm: str) -> Callable[..., Value]:
    def apply(x: Value, axes: Ints) -> Value:
        if all(x.shape[axis] for axis in axes):
            return dj.reduce(x, algorithm, axes, keepdims=True)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        return dj.full(shape, _limits(x)[algorithm == "min"], out_dtype=x.dtype)

    return apply


def _total(x: Value, axes: Ints) -> Value:
    return x.sum(axes, keepdims=True)


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    top = _extreme("max")(x := _wide(x), axes)
    shift = dj.select(abs(top) < inf, top, 0)
    return np.log(_total(np.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "Max": _extreme("max"),
    "Min": _extreme("min"),
    "Sum": _total,
    "Mean": lambda x, axes: (x if is_real(x) else _wide(x)).mean(axes, keepdims=True),
    "Prod": lambda x, axes: x.prod(axes, keepdims=True),
    "L1": lambda x, axes: _total(abs(x), axes),
    "L2": lambda x, axes: np.sqrt(_total(np.square(_wide(x)), axes)),
    "SumSquare": lambda x, axes: _total(np.square(_wide(x) if is_real(x) else x), axes),
    "LogSum": lambda x, axes: np.log(_total(_wide(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(reduced: Callable[..., Value]) -> Callable[..., Value]:
    def apply(node: Call, x: Value, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        axes = [as_axis(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))]
        y = as_type(reduced(x, axes), x.dtype)
        return y if keepdims else y.squeeze(tuple(axes))

    return apply


def _position(find: Callable[..., Value]) -> Callable[..., Value]:
    def apply(node: Call, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        return find(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))

    return apply


def _rowwise(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def apply(node: Call, x: Value, *, axis: int | None = None) -> Value:
        if node.opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, -1 if axis is None else axis)
        return function(as_matrix(x, 1 if axis is None else axis), -1).reshape(x.shape)

    return apply


def _hardmax(x: Value, axis: int) -> Value:
    return as_type(dj.argmax(x, axis, keepdims=True) == dj.iota(x.shape, axis), x.dtype)


for _name, _reduced in _REDUCTIONS.items():
    rule(f"Reduce{_name}", static=["axes"])(_reduction(_reduced))
rule("ArgMax")(_position(dj.argmax))
rule("ArgMin")(_position(dj.argmin))
rule("Softmax")(_rowwise(dj.softmax))
rule(f"{INTERNAL}SafeSoftmax")(_rowwise(dj.safe_softmax))
rule("LogSoftmax")(_rowwise(dj.log_softmax))
rule("Hardmax")(_rowwise(_hardmax))


@rule("TopK", static=["k"])
def top_k(node: Call, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """One pass for each result, which takes the first extreme of those that are left. A NaN comes before all."""
    axis, k = as_axis(axis, x.ndim), scalar(k)
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArguments(f"k is {k}; use 0 to {x.shape[axis]}")
    if k > MOST_TOP:
        raise Unimplemented(f"k is {k}; use up to {MOST_TOP}")
    if not k or not x.size:
        nothing = sliced(x, axis, slice(k))
        return [nothing, as_type(nothing, np.int64)]
    worst = constant(_limits(x)[not largest], x.dtype)
    places, left, found = along(dj.arange(x.shape[axis]), axis, x.ndim), constant(True), []
    for _ in range(k):
        best = dj.reduce(dj.select(left, x, worst), "max" if largest else "min", axis, keepdims=True)
        found.append(dj.argmax(left & ((x == best) | (x != x)), axis, keepdims=True))
        left = left & (places != found[-1])
    indices = dj.concat(found, axis)
    return [dj.gather(x, indices, axis, along=True), indices]


@rule("CumSum", static=["axis"])
def cumulative_sum(node: Call, x: Value, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = as_axis(scalar(axis), x.ndim)
    if exclusive and x.size:
        shift = (-1, 1) if reverse else (1, -1)
        x = dj.pad(x, [shift if a == axis else (0, 0) for a in range(x.ndim)])
    return as_type(dj.cumsum(x, axis, reverse=bool(reverse)), x.dtype)


@rule("LpNormalization")
def lp_normalization(node: Call, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = dj.reduce(_wide(x), "norm_lp_sum", axis, keepdims=True, p=p)
    return dj.select(norm == 0, 0, x / norm, out_dtype=x.dtype)


@rule("MeanVarianceNormalization")
def mean_variance_normalization(node: Call, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centred = x - x.mean(axes, keepdims=True)
    return centred / (np.sqrt(np.square(centred).mean(axes, keepdims=True)) + epsilon)


def _normalized(x: Value, scale: Value, shift: Value, axis: int, eps: float, centre: bool, stats: bool) -> list[Value]:
    """Over the axes from `axis` on. With `stats`, the mean (if it is taken) and 1 / deviation follow the result."""
    axis = as_axis(axis, x.ndim)
    rows, width = x.shape[:axis], prod(x.shape[axis:])
    is_fused = all(p is None or p.shape == x.shape[axis:] for p in (scale, shift))
    gain, bias = (p.reshape(width) if is_fused and p is not None else None for p in (scale, shift))
    norm = dj.layer_norm if centre else dj.rms_norm
    found = norm(x.reshape(*rows, width), gain, shift=bias, eps=eps, return_stats=stats)
    y, *moments = found if stats else [found]
    y = y.reshape(x.shape)
    if not is_fused:
        y = y * scale if shift is None else y * scale + shift
    if stats:
        moments[-1] = dj.eltwise(moments[-1] + eps, "rsqrt")
    return [y, *(as_type(moment, np.float32).reshape(*rows, *[1] * (x.ndim - axis)) for moment in moments)]


@rule("LayerNormalization")
def layer_normalization(
    node: Call,
    x: Value,
    scale: Value,
    shift: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    return _normalized(x, scale, shift, axis, epsilon, centre=True, stats=node.outputs > 1)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: Call, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, *rest = _normalized(x, scale, None, axis, epsilon, centre=False, stats=node.outputs > 1)
    return [as_type(y, scale.dtype), *rest]


@rule("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    node: Call, x: Value, skip: Value, scale: Value, shift: Value = None, bias: Value = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = (x if bias is None else x + bias) + skip
    return [dj.layer_norm(total, scale, shift, eps=epsilon), None, None, total]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    node: Call, x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = (x if bias is None else x + bias) + skip
    return [dj.rms_norm(total, scale, eps=epsilon), None, None, total]


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: Call,
    ids: Value,
    segment_ids: Value,
    words: Value,
    positions: Value,
    segments: Value,
    scale: Value,
    shift: Value,
    mask: Value = None,
    position_ids: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    places = dj.arange(ids.shape[1]) if position_ids is None else position_ids
    total = dj.gather(words, ids) + dj.gather(positions, places)
    if segment_ids is not None:
        total = total + dj.gather(segments, segment_ids)
    lengths = dj.full(ids.shape[0], 0, out_dtype="s32") if mask is None else (mask == 1).sum(1)
    return [dj.layer_norm(total, scale, shift, eps=epsilon), lengths, total]


@rule("BatchNormalization")
def batch_normalization(
    node: Call,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: Annotated[int, Only(1)] = 1,
) -> list[Value]:
    if not training_mode:
        return [fixed_batch_norm(x, scale, shift, mean, variance, epsilon)]
    y, *moments = dj.batch_norm(x, scale, shift, eps=epsilon, return_stats=True)
    running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), moments))
    return [y, *(as_type(moment, mean.dtype) for moment in running)]


@rule("InstanceNormalization")
def instance_normalization(node: Call, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return dj.group_norm(x, x.shape[1], scale, shift, eps=epsilon)


@rule("GroupNormalization")
def group_normalization(
    node: Call, x: Value, scale: Value, shift: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Before opset 21 there is one scale for each group, and not for each channel."""
    scale, shift = (along(p, 0, 2).broadcast_to(p.size, x.shape[1] // p.size).reshape(-1) for p in (scale, shift))
    return dj.group_norm(x, num_groups, scale, shift, eps=epsilon)
