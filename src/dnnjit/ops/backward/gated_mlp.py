"""The gradients of the gated feed-forward layer."""

from typing import Any

from dnnjit.core.view import View
from dnnjit.expr.derivatives import derivative
from dnnjit.forms.body import RESULT, load
from dnnjit.ops import gradients
from dnnjit.ops.epilogue import Output
from dnnjit.ops.gated_mlp import NAMES, checked_layer, multiply
from dnnjit.ops.operands import Trace


def gated_mlp_backward(
    t: Trace, output: Output, dy: Any, x: Any, w_gate: Any, w_up: Any, w_down: Any, activation: Any, wrt: Any
) -> tuple[View, ...]:
    """The hidden layer is computed again. Forms whose results no wanted gradient needs are dropped afterwards."""
    operands, real, activate = checked_layer(t, (x, w_gate, w_up, w_down), activation)
    x, gate_weights, up_weights, down_weights = (t.viewed(operand, real) for operand in operands)
    dy = t.viewed(gradients.incoming(t, dy, (*x.shape[:-1], down_weights.shape[1])), real)
    gate, up, hidden, d_gate, d_up = (View.dense((*x.shape[:-1], down_weights.shape[0]), real) for _ in range(5))
    d_hidden, from_up = View.dense(gate.shape, real), View.dense(x.shape, real)
    multiply(t, x, w_gate, [(gate, RESULT)])
    multiply(t, x, w_up, [(up, RESULT)])
    multiply(t, dy, down_weights.mT, [(d_hidden, RESULT)])
    gated, slope = activate(load(gate)), derivative(activate(load(gate)), load(gate))
    stores = [(hidden, gated * load(up)), (d_up, load(d_hidden) * gated), (d_gate, load(d_hidden) * load(up) * slope)]
    t.map(gate.shape, stores, real)
    multiply(t, d_up, up_weights.mT, [(from_up, RESULT)])

    factors, results = {"w_gate": (x, d_gate), "w_up": (x, d_up), "w_down": (hidden, dy)}, []
    for name, own in gradients.outputs(output, gradients.wanted(wrt, NAMES)).items():
        results.append(view := gradients.place(own, operands[NAMES.index(name)]))
        if name == "x":
            multiply(t, d_gate, gate_weights.mT, own.stores(t, RESULT + load(from_up), view))
        else:
            a, b = (t.joined(factor, 0, factor.rank - 1) for factor in factors[name])
            multiply(t, a.mT, b, own.stores(t, RESULT, view))
    return tuple(results)
