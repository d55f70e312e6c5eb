"""The two halves of a transformer layer."""

from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation, Outputs
from dnnjit.api.types import Array, PostOps
from dnnjit.expr.node import Expr
from dnnjit.ops import attention as attending
from dnnjit.ops import gated_mlp as gating
from dnnjit.ops.operands import Dropout

_ATTENTION = Operation("attention", attending.attention)
_GATED_MLP = Operation("gated_mlp", gating.gated_mlp)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    causal: bool | str = False,
    scale: float | Array = None,
    softcap: float | None = None,
    score: Expr | None = None,
    key_length: Array = None,
    dropout: Dropout | None = None,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """softmax(scale * q @ k.T + mask) @ v, for arrays of (batch, heads, tokens, width), in linear memory.

    q may have a multiple of k's and v's heads. `scale` is 1 / sqrt(width) by default. A boolean `mask` is true where
    a query sees a key, and one that sees none gives zeros. With `causal`, query i sees the keys up to i, or for
    "bottom_right" the last query sees up to the last key. Before the mask, each score s goes through the formula
    `score`, and then becomes softcap * tanh(s / softcap). `key_length`, one integer or one for each batch, says how
    many of the keys exist. `dropout` acts on the softmax. `return_stats` also gives each query's log-sum-exp.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.zeros((1, 1, 2, 4), np.float32)
    >>> dj.attention(x, x, np.float32([[[[2], [4]]]]), causal=True)
    array([[[[2.],
             [3.]]]], dtype=float32)
    """
    outputs = out if dropout is None else Outputs((out, dropout))
    return dispatch.call(
        _ATTENTION, outputs, out_dtype, post_ops, q, k, v, mask, causal, scale, softcap, score, key_length, return_stats
    )


def gated_mlp(
    x: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    *,
    activation: str | Expr = "swish",
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """(activation(x @ w_gate) * (x @ w_up)) @ w_down, for x (..., K) and weights (K, H), (K, H) and (H, N).

    The hidden layer is not rounded to x's type, and of many rows only a small share is held at a time.

    >>> import numpy as np, dnnjit as dj
    >>> w = np.float32([[1, -1]])
    >>> dj.gated_mlp(np.float32([[3]]), w, w, np.float32([[1], [1]]), activation="relu")
    array([[9.]], dtype=float32)
    """
    return dispatch.call(_GATED_MLP, out, out_dtype, post_ops, x, w_gate, w_up, w_down, activation)
