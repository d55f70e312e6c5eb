"""The gradients of attention, the gated MLP and gather."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

from dnnjit.api import attention as forward
from dnnjit.api import dispatch, indexing
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.movement import reorder
from dnnjit.api.types import Array
from dnnjit.expr.node import Expr
from dnnjit.ops.backward import attention as attention_gradients
from dnnjit.ops.backward.gated_mlp import gated_mlp_backward
from dnnjit.ops.gated_mlp import NAMES
from dnnjit.ops.indexing import gather_backward
from dnnjit.ops.operands import Dropout

_ATTENTION = Operation("backward.attention", attention_gradients.attention)
_GATED_MLP = Operation("backward.gated_mlp", gated_mlp_backward)
_GATHER = Operation("backward.gather", gather_backward)


def attention(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    log_sum: Array,
    mask: Array = None,
    *,
    causal: bool | str = False,
    scale: float | Array = None,
    softcap: float | None = None,
    score: Expr | None = None,
    key_length: Array = None,
    dropout: Dropout | None = None,
    wrt: Sequence[str] | None = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Any:
    """(dq, dk, dv), from the `y` and `log_sum` that `attention(..., return_stats=True)` gave for the same options.

    With weights P and dS = P * (dy @ v.T - sum(y * dy)): dv = P.T @ dy, dk = scale dS.T @ q and dq = scale dS @ k.
    Memory is linear, unless `wrt` names "mask", whose gradient is dS.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.zeros((2, 1), np.float32)
    >>> y, log_sum = dj.attention(x, x, x, causal=True, return_stats=True)
    >>> dj.backward.attention(x + 1, x, x, x, y, log_sum, causal=True, wrt=("v",))[0].round(4)
    array([[1.5],
           [0.5]], dtype=float32)
    """
    options = causal, scale, softcap, score, key_length, dropout, wrt
    return dispatch.call(_ATTENTION, out, out_dtype, None, dy, q, k, v, y, log_sum, mask, *options)


def gated_mlp(
    dy: Array,
    x: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    *,
    activation: str | Expr = "swish",
    wrt: Sequence[str] | None = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Any:
    """The gradients of x and of the three weights, or of those that `wrt` names.

    >>> import numpy as np, dnnjit as dj
    >>> one = np.float32([[1]])
    >>> dj.backward.gated_mlp(one, 3 * one, one, one, one, activation="relu", wrt=("x",))
    (array([[6.]], dtype=float32),)
    """
    return dispatch.call(_GATED_MLP, out, out_dtype, None, dy, x, w_gate, w_up, w_down, activation, wrt)


def gather(
    dy: Array,
    indices: Array,
    shape: Sequence[int],
    axis: int = 0,
    *,
    along: bool = False,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """dx[a, j, b] = the sum of dy[a, i, b] over indices[i] == j, taken in order, for an x of `shape`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.gather(np.float32([1, 2, 4]), np.int64([2, 0, 2]), (3,))
    array([2., 0., 5.], dtype=float32)
    """
    return dispatch.call(_GATHER, out, out_dtype, None, dy, indices, shape, axis, along)


@rule(forward.attention, "q", "k", "v", "mask", saves_result=True)
def _attention(call: Call) -> tuple[Any, Pullback]:
    y, log_sum = call.run(return_stats=True)
    options = call.options("causal", "scale", "softcap", "score", "key_length", "dropout")
    if drop := call.dropout:  # the draws are made again, and by then the caller may have moved on to the next step's
        seed, offset = (n if isinstance(n, Number | None) else call.apply(reorder, n) for n in (drop.seed, drop.offset))
        options["dropout"] = replace(drop, seed=seed, offset=offset)
    pullback = Pullback(attention, (call.q, call.k, call.v, y, log_sum, call.mask), {**options, "wrt": call.wanted})
    return (y, log_sum) if call.return_stats else y, pullback


@rule(forward.gated_mlp, *NAMES)
def _gated_mlp(call: Call) -> tuple[Any, Pullback]:
    options = {"activation": call.activation, "wrt": call.wanted}
    return call.run(), Pullback(gated_mlp, tuple(call.options(*NAMES).values()), options)


@rule(indexing.gather, "x")
def _gather(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(
        gather, (call.indices,), {"shape": tuple(call.x.shape), **call.options("axis", "along")}
    )
