"""Attention and rotary embedding, as ONNX and ONNX Runtime define them."""

from functools import reduce
from math import inf
from typing import Annotated

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.common.types import Ints, Maybe, Results
from dnnjit.frontends.onnx.conversions import compute_type, widened
from dnnjit.frontends.onnx.rules import NodeInfo, Only, Static, as_type, rule, scalar
from dnnjit.frontends.tracing.values import Tracer


def _heads(x: Tracer, count: int) -> Tracer:
    """(batch, tokens, heads * width) as (batch, heads, tokens, width)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _merged_heads(x: Tracer) -> Tracer:
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def _with_past(past: Maybe, new: Tracer) -> Tracer:
    return new if past is None else dj.concat([past, new], 2)


def _masked(mask: Maybe, is_visible: Tracer) -> Tracer:
    if mask is None:
        return is_visible
    return mask & is_visible if mask.dtype == bool else dj.select(is_visible, mask, -inf)


def _rotated(x: Tracer, cos: Tracer, sin: Tracer, interleaved: int) -> Tracer:
    """`x` has heads, and the angles are (batch, tokens, pairs). What lies past the pairs stays as it is."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    halves = [slice(i, 2 * pairs, 2) if interleaved else slice(i * pairs, (i + 1) * pairs) for i in range(2)]
    a, b = (widened(x[..., half]) for half in halves)
    rotated = [as_type(part, x.dtype) for part in (a * cos - b * sin, a * sin + b * cos)]
    if interleaved:
        rotated = [dj.concat([part[..., None] for part in rotated], -1).reshape(*x.shape[:-1], 2 * pairs)]
    parts = rotated if 2 * pairs == x.shape[-1] else [*rotated, x[..., 2 * pairs :]]
    return parts[0] if len(parts) == 1 else dj.concat(parts, -1)


@rule("RotaryEmbedding")
def rotary_embedding(
    node: NodeInfo, x: Tracer, cos: Tracer, sin: Tracer, positions: Maybe = None,
    *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tracer:  # fmt: skip
    if positions is not None:
        cos, sin = dj.gather(cos, positions), dj.gather(sin, positions)
    heads = _heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    y = _rotated(heads, cos[..., :pairs], sin[..., :pairs], interleaved)
    return y if x.ndim == 4 else _merged_heads(y)


@rule("com.microsoft.RotaryEmbedding")
def runtime_rotary_embedding(
    node: NodeInfo, x: Tracer, positions: Tracer, cos: Tracer, sin: Tracer,
    *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
    scale: Annotated[float, Only(1.0)] = 1.0, is_packed_batching: Annotated[int, Only(0)] = 0,
) -> Tracer:  # fmt: skip
    if positions.ndim < 2:  # the first token's
        positions = (positions + dj.arange(x.shape[-2]))[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(node, x, cos, sin, positions, **options)


@rule("Attention")
def attention(
    node: NodeInfo, q: Tracer, k: Tracer, v: Tracer, mask: Maybe = None, past_k: Maybe = None, past_v: Maybe = None,
    lengths: Maybe = None,
    *, is_causal: int = 0, q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None,
    softcap: float = 0.0, softmax_precision: int = 0, qk_matmul_output_mode: int = 0, left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tracer]:  # fmt: skip
    queries = _heads(q, q_num_heads)
    k, v = _with_past(past_k, _heads(k, kv_num_heads)), _with_past(past_v, _heads(v, kv_num_heads))
    tokens, keys = queries.shape[2], k.shape[2]
    if mask is not None and mask.shape[-1] < keys:
        padding = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        mask = dj.pad(mask, padding, value=False if mask.dtype == bool else -inf)
    first = lengths.reshape(-1, 1, 1, 1) - tokens if lengths is not None else 0 if past_k is None else past_k.shape[2]
    distance = dj.arange(keys) - (dj.arange(tokens)[:, None] + first)  # from the query to each key
    # ONNX Runtime's kernel lets one step of a decoder see all keys, and gives a masked score as the least number.
    has_kernel = node.opset < 25 and q.dtype != np.float64
    if has_kernel and tokens == 1 and past_k is not None and past_k.shape[2]:
        is_causal = 0
    causal = bool(is_causal) and past_k is None and lengths is None and node.outputs < 4
    limits = [distance <= 0] if is_causal and not causal else []
    limits += [distance >= -left_window_size] if left_window_size >= 0 else []
    limits += [distance <= right_window_size] if right_window_size >= 0 else []
    limited = reduce(_masked, limits, mask)
    y = dj.attention(queries, k, v, limited, causal=causal, scale=scale, softcap=softcap or None, key_length=lengths)
    results = [y if q.ndim == 4 else _merged_heads(y), k, v]
    if node.outputs < 4:
        return results
    limits += [] if lengths is None else [dj.arange(keys) < lengths.reshape(-1, 1, 1, 1)]
    stages = _scores(queries, k, mask, limits, scale, softcap, -as_dtype(q.dtype).largest if has_kernel else -inf)
    return [*results, as_type(stages[qk_matmul_output_mode], q.dtype)]


def _scores(
    q: Tracer, k: Tracer, mask: Maybe, limits: list[Tracer], scale: float | None, softcap: float, hidden: float
) -> list[Tracer]:
    """The scores that fused attention never stores: the product, then capped, then masked, and then the softmax."""
    (batch, heads, tokens, width), (_, shared, keys, _) = q.shape, k.shape
    queries = q.reshape(batch, shared, heads // shared, tokens, width)
    grouped = dj.matmul(queries, k[:, :, None].mT, out_dtype=compute_type(q))
    raw = grouped.reshape(batch, heads, tokens, keys) * (width**-0.5 if scale is None else scale)
    capped = biased = np.tanh(raw / softcap) * softcap if softcap else raw
    if mask is not None:
        biased, limits = (capped, [*limits, mask]) if mask.dtype == bool else (capped + mask, limits)
    is_visible = reduce(_masked, limits, None)
    shown, masked = (biased if is_visible is None else dj.select(is_visible, biased, fill) for fill in (hidden, -inf))
    return [raw, capped, shown, dj.safe_softmax(masked)]


def _padded_attention(
    q: Tracer, k: Tracer, v: Tracer, padding: Maybe, bias: Maybe, past: int | None, scale: float, penalty: float
) -> Tracer:
    """`padding` is each batch's number of keys, or 0 for each key that gets the `penalty`.

    It is causal where `past`, the number of keys before the first query's own, is given. As in ONNX Runtime, the
    last query then sees all keys, however many there are.
    """
    if padding is not None:
        mask = dj.arange(k.shape[2]) < padding[:, None] if padding.shape == q.shape[:1] else padding
        if mask.ndim not in (2, 3):
            allowed = "(batch,), (batch, keys) or (batch, tokens, keys)"
            raise Unimplemented(f"the mask has shape {mask.shape}; use {allowed}")
        hidden = dj.select(mask[:, None, None] if mask.ndim == 2 else mask[:, None], 0.0, penalty, out_dtype="f32")
        bias = hidden if bias is None else hidden + bias
    tokens, keys = q.shape[2], k.shape[2]
    causal: bool | str = past == keys - tokens and "bottom_right"
    if past is not None and not causal:
        queries = dj.arange(tokens)[:, None]
        bias = _masked(bias, (dj.arange(keys) <= queries + past) | (queries == tokens - 1))
    return _merged_heads(dj.attention(q, k, v, bias, causal=causal, scale=scale or None))


def _split_qkv(x: Tracer, first: int, second: int) -> tuple[Tracer, Tracer, Tracer]:
    return x[..., :first], x[..., first : first + second], x[..., first + second :]


@rule("com.microsoft.Attention")
def projected_attention(
    node: NodeInfo, x: Tracer, w: Tracer, shift: Maybe = None, padding: Maybe = None, past: Maybe = None,
    bias: Maybe = None,
    *, num_heads: int, unidirectional: int = 0, qkv_hidden_sizes: Ints | None = None, scale: float = 0.0,
    mask_filter_value: float = -10000.0, do_rotary: Annotated[int, Only(0)] = 0,
    past_present_share_buffer: Annotated[int, Only(0)] = 0,
) -> Results:  # fmt: skip
    sizes = qkv_hidden_sizes or [w.shape[1] // 3] * 3
    q, k, v = (_heads(part, num_heads) for part in _split_qkv(dj.matmul(x, node.as_quantized(w), shift), *sizes[:2]))
    if past is not None:
        k, v = _with_past(past[0], k), _with_past(past[1], v)
    earlier = k.shape[2] - q.shape[2] if unidirectional else None
    y = _padded_attention(q, k, v, padding, bias, earlier, scale, mask_filter_value)
    return [y, dj.concat([k[None], v[None]]) if node.outputs > 1 else None]


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: NodeInfo, q: Tracer, k: Maybe = None, v: Maybe = None, shift: Maybe = None, padding: Maybe = None,
    bias: Maybe = None, past_k: Maybe = None, past_v: Maybe = None,
    *, num_heads: int, unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = -10000.0,
) -> list[Tracer]:  # fmt: skip
    if k is None or v is None:
        raise Unimplemented("the keys and values are packed; give them apart")
    if shift is not None:  # keys and values that already have heads have had theirs
        shifts = _split_qkv(shift, q.shape[-1], q.shape[-1])
        q, k, v = (x + part if x.ndim == 3 else x for x, part in zip((q, k, v), shifts))
    k, v = _with_past(past_k, _heads(k, num_heads)), _with_past(past_v, _heads(v, num_heads))
    past = None if not unidirectional else 0 if past_k is None else past_k.shape[2]
    y = _padded_attention(_heads(q, num_heads), k, v, padding, bias, past, scale, mask_filter_value)
    return [y, k, v]


def _cached(past: Maybe, new: Tracer, positions: Tracer, capacity: int) -> Tracer:
    if past is None:
        return new
    present = dj.pad(past, [(0, 0), (0, 0), (0, max(capacity - past.shape[2], 0)), (0, 0)])
    return dj.scatter(new, positions[:, None, :, None], 2, along=True, out=present)


@rule("com.microsoft.GroupQueryAttention", static=["total"])
def group_query_attention(
    node: NodeInfo, q: Tracer, k: Maybe, v: Tracer, past_k: Maybe, past_v: Maybe, last: Tracer, total: Static,
    cos: Maybe = None, sin: Maybe = None, position_ids: Maybe = None,
    *, num_heads: int, kv_num_heads: int, scale: float = 0.0, softcap: float = 0.0, do_rotary: int = 0,
    rotary_interleaved: int = 0, local_window_size: int = -1, smooth_softmax: Annotated[int, Only(0, -1)] = 0,
) -> list[Tracer]:  # fmt: skip
    """`last` is each batch's last key, and `total` the most keys of any. A first prompt is padded on the right."""
    if k is None:
        width = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = _split_qkv(q, num_heads * width, kv_num_heads * width)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    tokens, lengths = q.shape[2], as_type(last.reshape(-1), np.int64) + 1
    is_first = tokens == scalar(total)
    positions = dj.arange(tokens)[None] if is_first else dj.arange(tokens) + (lengths[:, None] - tokens)
    if do_rotary:
        cosines, sines = (dj.gather(table, positions if position_ids is None else position_ids) for table in (cos, sin))
        q, k = (_rotated(x, cosines, sines, rotary_interleaved) for x in (q, k))
    k, v = _cached(past_k, k, positions, scalar(total)), _cached(past_v, v, positions, scalar(total))
    window = local_window_size
    mask = positions[:, None, :, None] - dj.arange(k.shape[2]) < window if window > 0 else None
    causal: bool | str = is_first or "bottom_right"
    y = dj.attention(q, k, v, mask, causal=causal, scale=scale or None, softcap=softcap or None, key_length=lengths)
    return [_merged_heads(y), k, v]
