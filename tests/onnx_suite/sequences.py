"""Cases of attention, rotary embedding and the recurrent networks."""

import numpy as np

from onnx_suite.cases import BOOL, S32, S64, generator

ATTENTION = {"magnitude": 8, "single": True}


def _joined(x):
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def _angles(d, shape, dtype):
    angles = d.reals(*shape)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@generator("RotaryEmbedding", "ms.RotaryEmbedding")
def rotary_embedding(d):
    batch, heads, tokens, width, dtype = d.size(), d.between(1, 3), d.size(), d.pick(4, 8, 34), d.dtype()
    x, turned = d.terms((batch, heads, tokens, width), dtype), d.maybe(2, 4, width)
    x, pairs = d.pick(x, _joined(x)), (turned or width) // 2
    options = {"interleaved": d.maybe(0, 1), "num_heads": heads, "rotary_embedding_dim": turned, "judged": ATTENTION}
    positions, tables = d.integers((batch, tokens), 0, 11), _angles(d, (12, pairs), dtype)
    if d.operator != "RotaryEmbedding":
        return d.node(x, d.pick(positions, np.int64([3])), *tables, **options)
    return d.node(x, *d.pick((*tables, positions), _angles(d, (batch, tokens, pairs), dtype)), **options)


@generator("Attention")
def attention(d):
    batch, shared, group, tokens, keys = d.size(), d.between(1, 2), d.between(1, 2), d.size(), d.size()
    width, values, past, dtype = d.pick(4, 17), d.pick(4, 8), d.pick(None, None, 0, 3), d.dtype()
    shapes = (shared * group, tokens, width), (shared, keys, width), (shared, keys, values)
    operands, options = [d.reals(batch, *shape, dtype=dtype) for shape in shapes], {}
    if d.flag():
        operands, options = list(map(_joined, operands)), {"q_num_heads": shared * group, "kv_num_heads": shared}
    total = keys + (past or 0)
    shape = (*d.within((batch, shared * group)), tokens, total)
    additive = np.where(d.tensor(shape, BOOL) & d.has_edges, -np.inf, d.reals(*shape)).astype(dtype)
    operands.append(d.maybe(d.tensor(shape, BOOL), additive))
    if past is not None:
        operands += [d.reals(batch, shared, past, n, dtype=dtype) for n in (width, values)]
    else:
        options["nonpad_kv_seqlen"] = d.maybe(d.integers(batch, min(1, keys), keys))
    options |= {"is_causal": d.maybe(0, 1), "scale": d.maybe(0.3), "softcap": d.maybe(0.0, 2.0)}
    options |= {f"{side}_window_size": d.maybe(-1, 0, 2) for side in ("left", "right")}
    options |= {"qk_matmul_output_mode": d.maybe(0, 1, 2, 3), "softmax_precision": d.maybe(1)}
    outputs = d.pick("y", "y,,,scores") if past is None else d.pick("y,k,v", "y,k,v,scores")
    is_disputed = options["qk_matmul_output_mode"] == 2 or (tokens == 1 and bool(past))
    return d.node(*operands, outputs=outputs, judged=ATTENTION | {"disputed": is_disputed}, **options)


def _padded_options(d, batch, heads, tokens, keys, dtype):
    """A mask, a bias and the attributes."""
    masks = [d.integers(shape, 0, 1, S32) for shape in ((batch, keys), (batch, tokens, keys))]
    for mask in masks:  # in a wholly masked row, the penalty swallows the scores' digits
        mask[..., 0] = 1
    bias = d.maybe(d.reals(d.pick(1, batch), d.pick(1, heads), tokens, keys, dtype=dtype))
    options = {"num_heads": heads, "scale": d.maybe(0.3), "mask_filter_value": d.maybe(-100.0, -2.0)}
    options |= {"attention_bias": bias, "unidirectional": d.maybe(0, 1), "judged": ATTENTION}
    return d.maybe(d.integers(batch, 1, keys, S32), *masks), options


@generator("ms.Attention")
def projected_attention(d):
    batch, heads, tokens, past, dtype = d.size(0), d.between(1, 3), d.size(0), d.pick(0, 0, 3), d.dtype()
    sizes = [heads * 4, heads * 4, heads * (4 if past else d.pick(4, 8))]
    mask, options = _padded_options(d, batch, heads, tokens, tokens + past, dtype)
    x, w, shift = (
        d.reals(batch, tokens, 6, dtype=dtype),
        d.reals(6, sum(sizes), dtype=dtype) / 2,
        d.reals(sum(sizes), dtype=dtype),
    )
    options["qkv_hidden_sizes"] = sizes if sizes[0] != sizes[2] or d.flag() else None
    options["attention_bias"] = None if past else options["attention_bias"]  # ONNX Runtime takes only one of them
    cache = d.reals(2, batch, heads, past, 4, dtype=dtype) if past else None
    return d.node(x, w.astype(dtype), shift, mask, cache, outputs="y,present" if past else "y", **options)


@generator("ms.MultiHeadAttention")
def multi_head_attention(d):
    batch, heads, tokens, past, dtype = d.size(0), d.between(1, 3), d.size(0), d.pick(0, 0, 3), d.dtype()
    keys, values = d.pick(tokens, d.size(0)), 4 if past else d.pick(4, 8)
    mask, options = _padded_options(d, batch, heads, tokens, keys + past, dtype)
    q, k, v = (d.reals(batch, heads, *shape, dtype=dtype) for shape in ((tokens, 4), (keys, 4), (keys, values)))
    k, v = (k, v) if not past and d.flag(0.3) else (_joined(k), _joined(v))
    if past:
        options["past_key"], options["past_value"] = d.reals(2, batch, heads, past, 4, dtype=dtype)
    shift = d.maybe(d.reals(heads * (8 + values), dtype=dtype))
    return d.node(_joined(q), k, v, shift, mask, outputs="y,k,v" if past else "y", **options)


@generator("ms.GroupQueryAttention")
def group_query_attention(d):
    shared, group, past, dtype = d.between(1, 2), d.between(1, 2), d.pick(0, 4), d.dtype()
    tokens = d.pick(1, 3, 5)
    batch = 1 if past and tokens > 1 else d.between(1, 2)
    parts = [d.reals(batch, tokens, 16 * n, dtype=dtype) for n in (shared * group, shared, shared)]
    parts = d.pick(parts, [np.concatenate(parts, -1), None, None])
    before = d.integers(batch, 1, past) if past else np.zeros(batch, S64)
    is_filled = (np.arange(past) < before[:, None])[:, None, :, None]
    caches = [np.where(is_filled, d.reals(batch, shared, past, 16), 0).astype(dtype) if past else None for _ in "kv"]
    options = {"scale": d.maybe(0.3), "softcap": d.maybe(2.0), "local_window_size": d.maybe(-1, 1, 2)}
    if d.flag():
        options["cos_cache"], options["sin_cache"] = _angles(d, (12, 8), dtype)
        positions = d.maybe(d.integers((batch, tokens), 0, 11)) if past else None
        options |= {"do_rotary": 1, "rotary_interleaved": d.maybe(0, 1), "position_ids": positions}
    lengths = (before + tokens - 1).astype(S32), np.int32(past + tokens)
    heads = {"num_heads": shared * group, "kv_num_heads": shared}
    return d.node(*parts, *caches, *lengths, outputs="y,k,v", judged=ATTENTION, **heads, **options)


@generator("RNN", "GRU", "LSTM")
def recurrence(d):
    steps, batch, inputs, hidden, dtype = d.size(), d.size(), d.size(0), d.pick(1, 3, 17), d.dtype()
    gates, direction = {"RNN": 1, "GRU": 3, "LSTM": 4}[d.operator], d.maybe("forward", "reverse", "bidirectional")
    directions, layout = 1 + (direction == "bidirectional"), d.pick(None, 0, 0, 1) if d.has("layout") else None

    def reals(*shape):
        return (d.reals(*shape) / 2).astype(dtype)

    def turned(x):
        return x.swapaxes(0, 1).copy() if layout else x

    operands = turned(reals(steps, batch, inputs)), *(reals(directions, gates * hidden, n) for n in (inputs, hidden))
    usual = {
        "RNN": [d.pick("Tanh", "Relu", "Sigmoid")],
        "GRU": ["Sigmoid", "Tanh"],
        "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    }
    options = {name: d.maybe(turned(reals(directions, batch, hidden))) for name in ("initial_h", "initial_c")}
    options |= {
        "B": d.maybe(reals(directions, 2 * gates * hidden)),
        "P": d.maybe(reals(directions, 3 * hidden)),
        "sequence_lens": None if layout else d.maybe(d.integers(batch, 0, steps, S32)),
        "activations": d.maybe(usual[d.operator] * directions),
        "linear_before_reset": d.maybe(0, 1),
        "clip": 1.0 if d.flag(0.03) else None,
    }
    outputs = d.pick("y", "y,h", ",h", *["y,h,c", ",,c"] * (gates == 4))
    return d.node(
        *operands, hidden_size=hidden, direction=direction, layout=layout, outputs=outputs, judged=ATTENTION, **options
    )
