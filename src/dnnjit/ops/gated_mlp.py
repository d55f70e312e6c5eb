"""The gated feed-forward layer, as three matrix products, and its gradients."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.activations import ACTIVATIONS
from dnnjit.expr.derivatives import derivative
from dnnjit.expr.node import Expr
from dnnjit.ir.epilogue import RESULT, Epilogue, Store, load, with_result
from dnnjit.ops.base import Backward, Fusing, Names, Typed, function
from dnnjit.ops.gradients import destinations, incoming, place, wanted
from dnnjit.ops.operands import Array, Operand, Trace, float_precision, result_type
from dnnjit.ops.output import Output, unary
from dnnjit.ops.products import Matmul

__all__ = ["gated_mlp"]

NAMES = ("x", "w_gate", "w_up", "w_down")


@dataclass(frozen=True)
class _Into(Output):
    """An epilogue that is already written, as a formula of RESULT."""

    written: Epilogue = field(kw_only=True)

    def view(self, *_: Any, **__: Any) -> View:
        return self.written.outputs[0]

    def stores(self, t: Trace, value: Expr, view: View) -> list[Store]:
        return with_result(self.written, value).stores()


def multiply(t: Trace, a: View, b: Any, stores: list[Store]) -> None:
    Matmul(a, b).lower(t, _Into(written=Epilogue.of(stores[0][0].shape, stores)))


def checked_layer(
    t: Trace, given: tuple[Any, ...], activation: Any
) -> tuple[list[Operand], DType, Callable[[Expr], Expr]]:
    """The operands, the precision and the activation."""
    x, gate, up, down = operands = [t.operand(name, operand) for name, operand in zip(NAMES, given)]
    matrices = len(gate.shape) == len(down.shape) == 2 and gate.shape == up.shape
    if not matrices or x.shape[-1:] != gate.shape[:1] or gate.shape[1] != down.shape[0]:
        shapes = ", ".join(f"{operand.name} is {operand.shape}" for operand in operands)
        raise InvalidArguments(f"{shapes}; use (..., K), (K, H), (K, H) and (H, N)")
    if not (x.dtype and x.dtype.is_float):
        raise InvalidArguments(f"x has type {x.dtype}; use floats or a Quantized")
    if not isinstance(activation, Expr):
        one_of("activation", activation, ACTIVATIONS)
    return operands, float_precision(result_type(*operands)), lambda value: unary(activation, value)


class _Gating(Typed):
    x: Array
    w_gate: Array
    w_up: Array
    w_down: Array
    _: KW_ONLY
    activation: str | Expr = "swish"


class GatedMlp(_Gating, Fusing):
    """(activation(x @ w_gate) * (x @ w_up)) @ w_down, for x (..., K) and weights (K, H), (K, H) and (H, N).

    The hidden layer is not rounded to x's type, and of many rows only a small share is held at a time.

    >>> import numpy as np, dnnjit as dj
    >>> w = np.float32([[1, -1]])
    >>> dj.gated_mlp(np.float32([[3]]), w, w, np.float32([[1], [1]]), activation="relu")
    array([[9.]], dtype=float32)
    """

    name = "gated_mlp"
    differentiable = NAMES

    def lower(self, t: Trace, output: Output) -> View:
        operands, compute_type, activate = checked_layer(
            t, (self.x, self.w_gate, self.w_up, self.w_down), self.activation
        )
        x, (width, columns) = t.viewed(operands[0], compute_type), operands[3].shape
        view = output.view((*x.shape[:-1], columns), result_type(*operands))
        epilogue = output.epilogue(t, RESULT, view)
        up, hidden = (View.dense((*x.shape[:-1], width), compute_type) for _ in range(2))
        multiply(t, x, self.w_up, [(up, RESULT)])
        multiply(t, x, self.w_gate, [(hidden, activate(RESULT) * load(up))])
        multiply(t, hidden, self.w_down, epilogue.stores())
        return view


class GatedMlpBackward(_Gating, Backward):
    """The gradients of x and of the three weights, or of those that `wrt` names.

    >>> import numpy as np, dnnjit as dj
    >>> one = np.float32([[1]])
    >>> dj.backward.gated_mlp(one, 3 * one, one, one, one, activation="relu", wrt=("x",))
    (array([[6.]], dtype=float32),)
    """

    forward = GatedMlp

    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        """The hidden layer is computed again. Forms whose results no wanted gradient needs are dropped afterwards."""
        operands, compute_type, activate = checked_layer(
            t, (self.x, self.w_gate, self.w_up, self.w_down), self.activation
        )
        x, gate_weights, up_weights, down_weights = (t.viewed(operand, compute_type) for operand in operands)
        dy = t.viewed(incoming(t, self.dy, (*x.shape[:-1], down_weights.shape[1])), compute_type)
        gate, up, hidden, d_gate, d_up = (
            View.dense((*x.shape[:-1], down_weights.shape[0]), compute_type) for _ in range(5)
        )
        d_hidden, from_up = View.dense(gate.shape, compute_type), View.dense(x.shape, compute_type)
        multiply(t, x, self.w_gate, [(gate, RESULT)])
        multiply(t, x, self.w_up, [(up, RESULT)])
        multiply(t, dy, down_weights.mT, [(d_hidden, RESULT)])
        gated, slope = activate(load(gate)), derivative(activate(load(gate)), load(gate))
        stores = [
            (hidden, gated * load(up)),
            (d_up, load(d_hidden) * gated),
            (d_gate, load(d_hidden) * load(up) * slope),
        ]
        t.map(gate.shape, stores, compute_type)
        multiply(t, d_up, up_weights.mT, [(from_up, RESULT)])

        factors, results = {"w_gate": (x, d_gate), "w_up": (x, d_up), "w_down": (hidden, dy)}, []
        for name, own in destinations(output, wanted(self.wrt, NAMES)).items():
            results.append(view := place(own, operands[NAMES.index(name)]))
            if name == "x":
                multiply(t, d_gate, gate_weights.mT, own.stores(t, RESULT + load(from_up), view))
            else:
                a, b = (t.joined(factor, 0, factor.rank - 1) for factor in factors[name])
                multiply(t, a.mT, b, own.stores(t, RESULT, view))
        return tuple(results)


gated_mlp = function(GatedMlp)
