"""The norms."""

from math import prod
from typing import Annotated

import numpy as np

import dnnjit as dj
from dnnjit.frontends.common.indexing import along, flattened
from dnnjit.frontends.common.norms import fixed_batch_norm
from dnnjit.frontends.common.types import Ints, Maybe, Results
from dnnjit.frontends.onnx.conversions import compute_type, in_f32, widened
from dnnjit.frontends.onnx.rules import NodeInfo, Only, as_type, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.options import as_axis


@rule("LpNormalization")
@in_f32
def lp_normalization(node: NodeInfo, x: Tracer, *, axis: int = -1, p: int = 2) -> Tracer:
    norm = dj.reduce(x, "norm_lp_sum", axis, keepdims=True, p=p)
    return dj.select(norm == 0, 0, x / norm)


@rule("MeanVarianceNormalization")
@in_f32
def mean_variance_normalization(node: NodeInfo, x: Tracer, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tracer:
    """ONNX Runtime adds nothing to the deviation in the opsets that have no such attribute."""
    epsilon = epsilon if node.opset >= 29 else 0
    centred = x - x.mean(axes or None, keepdims=True)
    return centred / (np.sqrt(np.square(centred).mean(axes or None, keepdims=True)) + epsilon)


def _normalized(
    x: Tracer, scale: Tracer, shift: Maybe, axis: int, eps: float, centre: bool, stats: bool
) -> list[Tracer]:
    """Over the axes from `axis` on. With `stats`, the mean (if it is taken) and 1 / deviation follow the result."""
    axis = as_axis(axis, x.ndim)
    rows, width = x.shape[:axis], prod(x.shape[axis:])
    is_fused = all(p is None or p.shape == x.shape[axis:] for p in (scale, shift))
    gain, bias = (p.reshape(width) if is_fused and p is not None else None for p in (scale, shift))
    norm, dtype = dj.layer_norm if centre else dj.rms_norm, scale.dtype if is_fused else compute_type(x)
    found = norm(flattened(x, axis), gain, shift=bias, eps=eps, return_stats=stats, out_dtype=dtype)
    y, *moments = found if stats else [found]
    y = y.reshape(x.shape)
    if not is_fused:
        y = as_type(y * scale if shift is None else y * scale + shift, scale.dtype)
    if stats:
        moments[-1] = dj.eltwise(moments[-1] + eps, "rsqrt")
    return [y, *(as_type(moment, np.float32).reshape(*rows, *[1] * (x.ndim - axis)) for moment in moments)]


@rule("LayerNormalization")
def layer_normalization(
    node: NodeInfo, x: Tracer, scale: Tracer, shift: Maybe = None,
    *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> list[Tracer]:  # fmt: skip
    return _normalized(x, scale, shift, axis, epsilon, centre=True, stats=node.outputs > 1)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: NodeInfo, x: Tracer, scale: Tracer, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tracer]:
    return _normalized(x, scale, None, axis, epsilon, centre=False, stats=node.outputs > 1)


@rule("com.microsoft.SkipLayerNormalization")
@in_f32
def skip_layer_normalization(
    node: NodeInfo, x: Tracer, skip: Tracer, scale: Tracer, shift: Maybe = None, bias: Maybe = None,
    *, epsilon: float = 1e-12,
) -> Results:  # fmt: skip
    total = (x if bias is None else x + bias) + skip
    return [dj.layer_norm(total, scale, shift, eps=epsilon), None, None, total]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
@in_f32
def skip_rms_normalization(
    node: NodeInfo, x: Tracer, skip: Tracer, scale: Tracer, bias: Maybe = None, *, epsilon: float = 1e-12
) -> Results:
    total = (x if bias is None else x + bias) + skip
    return [dj.rms_norm(total, scale, eps=epsilon), None, None, total]


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: NodeInfo, ids: Tracer, segment_ids: Maybe, words: Tracer, positions: Tracer, segments: Tracer, scale: Tracer,
    shift: Tracer, mask: Maybe = None, position_ids: Maybe = None,
    *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Tracer]:  # fmt: skip
    places = dj.arange(ids.shape[1]) if position_ids is None else position_ids
    total = widened(dj.gather(words, ids)) + dj.gather(positions, places)
    if segment_ids is not None:
        total = total + dj.gather(segments, segment_ids)
    lengths = dj.full(len(ids), 0, out_dtype="s32") if mask is None else dj.reduce(mask == 1, "sum", 1, out_dtype="s32")
    y = dj.layer_norm(total, scale, shift, eps=epsilon, out_dtype=words.dtype)
    return [y, lengths, as_type(total, words.dtype)]


@rule("BatchNormalization")
def batch_normalization(
    node: NodeInfo, x: Tracer, scale: Tracer, shift: Tracer, mean: Tracer, variance: Tracer,
    *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: Annotated[int, Only(1)] = 1,
) -> list[Tracer]:  # fmt: skip
    if not training_mode:
        return [fixed_batch_norm(x, scale, shift, mean, variance, epsilon)]
    y, *moments = dj.batch_norm(x, scale, shift, eps=epsilon, return_stats=True)
    running = (widened(old) * momentum + new * (1 - momentum) for old, new in zip((mean, variance), moments))
    return [y, *(as_type(moment, mean.dtype) for moment in running)]


@rule("InstanceNormalization")
def instance_normalization(node: NodeInfo, x: Tracer, scale: Tracer, shift: Tracer, *, epsilon: float = 1e-5) -> Tracer:
    return dj.group_norm(x, max(x.shape[1], 1), scale, shift, eps=epsilon)


@rule("GroupNormalization")
def group_normalization(
    node: NodeInfo, x: Tracer, scale: Tracer, shift: Tracer,
    *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1,
) -> Tracer:  # fmt: skip
    """Before opset 21 there is one scale for each group, and not for each channel."""
    parts = (along(p, 0, 2).broadcast_to(p.size, x.shape[1] // max(p.size, 1)).reshape(-1) for p in (scale, shift))
    return dj.group_norm(x, num_groups, *parts, eps=epsilon)
