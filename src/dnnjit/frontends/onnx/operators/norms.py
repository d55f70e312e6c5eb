"""The norms."""

from math import prod
from typing import Annotated

import numpy as np

import dnnjit as dj
from dnnjit.frontends.common.norms import fixed_batch_norm
from dnnjit.frontends.onnx.conversions import compute_type, in_f32, widened
from dnnjit.frontends.onnx.rules import Call, Ints, Only, Value, along, as_type, rule
from dnnjit.ops.options import as_axis


@rule("LpNormalization")
@in_f32
def lp_normalization(node: Call, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = dj.reduce(x, "norm_lp_sum", axis, keepdims=True, p=p)
    return dj.select(norm == 0, 0, x / norm)


@rule("MeanVarianceNormalization")
@in_f32
def mean_variance_normalization(node: Call, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """ONNX Runtime adds nothing to the deviation in the opsets that have no such attribute."""
    axes, epsilon = axes or None, epsilon if node.opset >= 29 else 0
    centred = x - x.mean(axes, keepdims=True)
    return centred / (np.sqrt(np.square(centred).mean(axes, keepdims=True)) + epsilon)


def _normalized(x: Value, scale: Value, shift: Value, axis: int, eps: float, centre: bool, stats: bool) -> list[Value]:
    """Over the axes from `axis` on. With `stats`, the mean (if it is taken) and 1 / deviation follow the result."""
    axis = as_axis(axis, x.ndim)
    rows, width = x.shape[:axis], prod(x.shape[axis:])
    is_fused = all(p is None or p.shape == x.shape[axis:] for p in (scale, shift))
    gain, bias = (p.reshape(width) if is_fused and p is not None else None for p in (scale, shift))
    norm, dtype = dj.layer_norm if centre else dj.rms_norm, scale.dtype if is_fused else compute_type(x)
    found = norm(x.reshape(*rows, width), gain, shift=bias, eps=eps, return_stats=stats, out_dtype=dtype)
    y, *moments = found if stats else [found]
    y = y.reshape(x.shape)
    if not is_fused:
        y = as_type(y * scale if shift is None else y * scale + shift, scale.dtype)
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
    return _normalized(x, scale, None, axis, epsilon, centre=False, stats=node.outputs > 1)


@rule("com.microsoft.SkipLayerNormalization")
@in_f32
def skip_layer_normalization(
    node: Call, x: Value, skip: Value, scale: Value, shift: Value = None, bias: Value = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = (x if bias is None else x + bias) + skip
    return [dj.layer_norm(total, scale, shift, eps=epsilon), None, None, total]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
@in_f32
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
    total = widened(dj.gather(words, ids)) + dj.gather(positions, places)
    if segment_ids is not None:
        total = total + dj.gather(segments, segment_ids)
    lengths = (
        dj.full(ids.shape[0], 0, out_dtype="s32") if mask is None else dj.reduce(mask == 1, "sum", 1, out_dtype="s32")
    )
    return [
        dj.layer_norm(total, scale, shift, eps=epsilon, out_dtype=words.dtype),
        lengths,
        as_type(total, words.dtype),
    ]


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
    running = (widened(old) * momentum + new * (1 - momentum) for old, new in zip((mean, variance), moments))
    return [y, *(as_type(moment, mean.dtype) for moment in running)]


@rule("InstanceNormalization")
def instance_normalization(node: Call, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return dj.group_norm(x, max(x.shape[1], 1), scale, shift, eps=epsilon)


@rule("GroupNormalization")
def group_normalization(
    node: Call, x: Value, scale: Value, shift: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Before opset 21 there is one scale for each group, and not for each channel."""
    scale, shift = (
        along(p, 0, 2).broadcast_to(p.size, x.shape[1] // max(p.size, 1)).reshape(-1) for p in (scale, shift)
    )
    return dj.group_norm(x, num_groups, scale, shift, eps=epsilon)
