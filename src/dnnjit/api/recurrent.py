"""Recurrent networks."""

from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Capture, Operation
from dnnjit.api.types import Array
from dnnjit.ops.recurrent import forward


def _public(cell: str, results: tuple[Any, ...]) -> tuple[Any, ...]:
    """With None for the empty c of a cell that has none."""
    return results if cell == "lstm" else (*results[:2], None, *results[3:])


_RNN = Operation("rnn", forward.rnn, assemble=lambda arguments, results: _public(arguments[4][0], results))


def rnn(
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
    return_workspace: bool = False,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
) -> Any:
    """h[t] = cell(x[t] @ w_layer + bias, h[t - 1] @ w_iter), through every layer. Gives (y, h, c).

    `x` is (steps, batch, channels), the weights are (layers, directions, in, gates, out), and the states are
    (layers, directions, batch, channels). `y` is the last layer's h at every step. `c` is None but for an LSTM.

    `cell` is "vanilla" (with `activation` "tanh", "relu" or "logistic"), "lstm" (gates i, f, c, o), or "gru",
    "lbr_gru", "augru" or "lbr_augru" (gates u, r, o). `direction` is "forward", "reverse", "concat" or "sum"; each
    direction runs all the layers by itself. Past a row's `lengths`, `y` is 0 and the states do not change.
    `return_workspace` adds a fourth result, for `backward.rnn`.

    >>> import numpy as np, dnnjit as dj
    >>> w = np.ones((1, 1, 1, 1, 1), np.float32)
    >>> y, h, c = dj.rnn(np.float32([[[1]], [[2]], [[3]]]), w, w, cell="vanilla", activation="relu")
    >>> y.ravel(), h.ravel(), c
    (array([1., 3., 6.], dtype=float32), array([6.], dtype=float32), None)
    """
    operands = x, w_layer, w_iter, bias, h0, c0, w_peephole, w_projection, attention
    options = cell, direction, activation, alpha
    results = dispatch.call(_RNN, out, out_dtype, None, operands, lengths, options, fpmath, return_workspace)
    return results if isinstance(out, Capture) else _public(cell, results)
