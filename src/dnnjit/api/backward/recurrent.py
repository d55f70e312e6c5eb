"""The gradients of recurrent networks."""

from typing import Any

from dnnjit.api import dispatch, recurrent
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops.recurrent import backward
from dnnjit.ops.recurrent.network import OPERANDS

_RNN = Operation("backward.rnn", backward.rnn)


def rnn(
    dy: Array,
    dh: Array,
    dc: Array,
    workspace: Array,
    x: Array,
    w_layer: Array,
    w_iter: Array,
    bias: Array = None,
    h0: Array = None,
    c0: Array = None,
    *,
    cell: str,
    direction: str = "forward",
    lengths: Array = None,
    w_peephole: Array = None,
    w_projection: Array = None,
    attention: Array = None,
    activation: str | None = None,
    alpha: float | None = None,
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
) -> Any:
    """The gradients of sum(dy * y) + sum(dh * h) + sum(dc * c), for (y, h, c) = `dnnjit.rnn` of the same arguments.

    `workspace` is what `return_workspace=True` gave, and is left as it is. `dy`, `dh` and `dc` may be None for zeros.
    `wrt` names the operands, and is by default all that are given, in the order of the parameters.

    >>> import numpy as np, dnnjit as dj
    >>> x, w = np.float32([[[1]], [[2]]]), np.ones((1, 1, 1, 1, 1), np.float32)
    >>> y, _, _, saved = dj.rnn(x, w, w, cell="vanilla", activation="relu", return_workspace=True)
    >>> dx, _, _ = dj.backward.rnn(np.ones_like(y), None, None, saved, x, w, w, cell="vanilla", activation="relu")
    >>> dx.ravel()
    array([2., 1.], dtype=float32)
    """
    operands = x, w_layer, w_iter, bias, h0, c0, w_peephole, w_projection, attention
    options = cell, direction, activation, alpha
    return dispatch.call(
        _RNN, out, out_dtype, post_ops, (dy, dh, dc), operands, workspace, lengths, options, fpmath, wrt
    )


@rule(recurrent.rnn, *OPERANDS)
def _rnn(call: Call) -> tuple[Any, Pullback]:
    results = call.run(return_workspace=True)
    saved = results[3], call.x, call.w_layer, call.w_iter, call.bias, call.h0, call.c0
    options = call.options(*OPERANDS[6:], "cell", "direction", "lengths", "activation", "alpha", "fpmath")
    pullback = Pullback(rnn, saved, {**options, "wrt": call.wanted}, takes=3)
    return results if call.return_workspace else results[:3], pullback
