"""The gradients of recurrent networks."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from dnnjit.api import dispatch, recurrent
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.elementwise import binary
from dnnjit.api.types import Array, PostOps
from dnnjit.core.errors import InvalidArguments
from dnnjit.ops.gradients import wanted
from dnnjit.ops.options import describe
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
    add_to: Mapping[str, Array] | None = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
) -> Any:
    """The gradients of sum(dy * y) + sum(dh * h) + sum(dc * c), for (y, h, c) = `dnnjit.rnn` of the same arguments.

    `workspace` is what `return_workspace=True` gave, and is left as it is. `dy`, `dh` and `dc` may be None for zeros.
    `wrt` names the operands, and is by default all that are given, in the order of the parameters.
    `add_to` maps some of those names to arrays: each has its gradient added in place, and is given in its stead.

    >>> import numpy as np, dnnjit as dj
    >>> x, w = np.float32([[[1]], [[2]]]), np.ones((1, 1, 1, 1, 1), np.float32)
    >>> y, _, _, saved = dj.rnn(x, w, w, cell="vanilla", activation="relu", return_workspace=True)
    >>> dx, _, _ = dj.backward.rnn(np.ones_like(y), None, None, saved, x, w, w, cell="vanilla", activation="relu")
    >>> dx.ravel()
    array([2., 1.], dtype=float32)
    """
    operands = x, w_layer, w_iter, bias, h0, c0, w_peephole, w_projection, attention
    options = cell, direction, activation, alpha
    arguments = (dy, dh, dc), operands, workspace, lengths, options, fpmath
    if add_to is None:
        return dispatch.call(_RNN, out, out_dtype, post_ops, *arguments, wrt)
    with dispatch.named_errors(_RNN.name):
        names = wanted(wrt, [name for name, given in zip(OPERANDS, operands) if given is not None])
        if not isinstance(add_to, Mapping) or not all(
            name in names and hasattr(add_to[name], "shape") for name in add_to
        ):
            raise InvalidArguments(f"add_to is {describe(add_to)}; use a dict of arrays, by any of {', '.join(names)}")
        if out is not None or out_dtype is not None or post_ops:
            raise InvalidArguments("add_to goes with no plan, out, out_dtype or post_ops; leave them out")
    return _adding()(arguments, names, dict(add_to))


def _added(arguments: Sequence[Any], names: Sequence[str], totals: dict[str, Any]) -> tuple[Any, ...]:
    gradients = dict(zip(names, dispatch.call(_RNN, None, None, None, *arguments, names)))
    for name, total in totals.items():
        if total.shape != (shape := gradients[name].shape):
            raise InvalidArguments(f"{_RNN.name}: add_to[{name!r}] has shape {total.shape}, but {name} has {shape}")
        gradients[name] = binary(total, gradients[name], "add", out=total)
    return tuple(gradients.values())


@cache
def _adding() -> Any:
    """A graph, since a single operation writes only one of its caller's arrays."""
    return import_module("dnnjit.api.graph").Graph(_added)


@rule(recurrent.rnn, *OPERANDS)
def _rnn(call: Call) -> tuple[Any, Pullback]:
    results = call.run(return_workspace=True)
    saved = results[3], call.x, call.w_layer, call.w_iter, call.bias, call.h0, call.c0
    options = call.options(*OPERANDS[6:], "cell", "direction", "lengths", "activation", "alpha", "fpmath")
    pullback = Pullback(rnn, saved, {**options, "wrt": call.wanted}, takes=3)
    return results if call.return_workspace else results[:3], pullback
