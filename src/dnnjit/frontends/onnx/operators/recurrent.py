"""RNN, GRU and LSTM."""

from collections.abc import Callable
from typing import Annotated, Any

import dnnjit as dj
from dnnjit.frontends.common.types import Maybe
from dnnjit.frontends.onnx.conversions import widened
from dnnjit.frontends.onnx.rules import NodeInfo, Only, only, rule
from dnnjit.frontends.tracing.values import Tracer

_DIRECTIONS = {"forward": "forward", "reverse": "reverse", "bidirectional": "concat"}
_ACTIVATIONS = {"Tanh": "tanh", "Relu": "relu", "Sigmoid": "logistic"}


def _gates(x: Tracer, order: tuple[int, ...]) -> Tracer:
    """(directions, gates * hidden, ...) as (directions, gates, hidden, ...), with the gates in this order."""
    gates = x.reshape(x.shape[0], len(order), -1, *x.shape[2:])
    return gates if sorted(order) == list(order) else dj.concat([gates[:, g : g + 1] for g in order], 1)


def _network(cell: str, order: tuple[int, ...], usual: list[str]) -> Callable[..., list[Tracer]]:
    def apply(
        node: NodeInfo, x: Tracer, w: Tracer, r: Tracer, bias: Maybe = None, lengths: Maybe = None, h0: Maybe = None,
        c0: Maybe = None, peephole: Maybe = None,
        *, hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: list[str] | None = None,
        linear_before_reset: int = 0, input_forget: Annotated[int, Only(0)] = 0,
    ) -> list[Tracer]:  # fmt: skip
        directions, hidden = w.shape[0], r.shape[-1]
        options: dict[str, Any] = {"cell": "lbr_gru" if linear_before_reset else cell, "lengths": lengths}
        if activations and cell == "vanilla":
            only("activations", activations[:directions], *([name] * directions for name in _ACTIVATIONS))
            options["activation"] = _ACTIVATIONS[activations[0]]
        elif activations:
            only("activations", activations, usual * directions)
        elif cell == "vanilla":
            options["activation"] = "tanh"
        if peephole is not None:
            options["w_peephole"] = _gates(peephole, (0, 2, 1))[None]
        if bias is not None:
            first, second = (_gates(half, order) for half in widened(bias).reshape(directions, 2, -1).swapaxes(0, 1))
            parts = [first[:, :2] + second[:, :2], first[:, 2:], second[:, 2:]] if linear_before_reset else None
            bias = (dj.concat(parts, 1) if parts else first + second)[None]

        def time_major(value: Tracer) -> Tracer:
            return value.swapaxes(0, 1) if layout else value

        w_layer, w_iter = (_gates(each, order).transpose(0, 3, 1, 2)[None] for each in (w, r))
        h0, c0 = (None if state is None else time_major(state)[None] for state in (h0, c0))
        y, *states = dj.rnn(time_major(x), w_layer, w_iter, bias, h0, c0, direction=_DIRECTIONS[direction], **options)
        if not len(y):
            states = [s if s is None else dj.full(s.shape, 0, out_dtype=s.dtype) for s in states]
        elif lengths is not None:  # in ONNX Runtime an empty sequence ends with zeros, whatever it starts with
            states = [s if s is None else dj.select(lengths[:, None] > 0, s, 0) for s in states]
        y = y.reshape(*y.shape[:2], directions, hidden)
        return [y.swapaxes(0, 1) if layout else y.swapaxes(1, 2), *(time_major(s[0]) for s in states if s is not None)]

    return apply


rule("RNN")(_network("vanilla", (0,), ["Tanh"]))
rule("GRU")(_network("gru", (0, 1, 2), ["Sigmoid", "Tanh"]))
rule("LSTM")(_network("lstm", (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"]))
