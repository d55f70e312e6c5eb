"""The gated feed-forward layer, as three matrix products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.activations import ACTIVATIONS
from dnnjit.expr.node import Expr
from dnnjit.forms.body import RESULT, Body, Store, load, with_result
from dnnjit.ops import products
from dnnjit.ops.epilogue import Output, unary
from dnnjit.ops.operands import Operand, Trace, float_precision, result_type

HIDDEN_BYTES = 16 << 20  # more rows than fill this are taken in turns
LEAST_ROWS = 512  # of a turn, since each reads all of the weights
MOST_TURNS = 128  # each is planned by itself, so past these the turns grow
NAMES = ("x", "w_gate", "w_up", "w_down")


@dataclass(frozen=True)
class _Into(Output):
    """An epilogue that is already written, as a formula of RESULT."""

    epilogue: Body = field(kw_only=True)

    def view(self, *_: Any, **__: Any) -> View:
        return self.epilogue.outputs[0]

    def stores(self, t: Trace, value: Expr, view: View) -> list[Store]:
        return with_result(self.epilogue, value).stores()


def multiply(t: Trace, a: View, b: Any, stores: list[Store]) -> None:
    products.matmul(t, _Into(epilogue=Body.of(stores[0][0].shape, stores)), a, b, None, None, None)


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


def _turns(rows: Shape, most: int) -> Iterator[list[tuple[int, int, int]]]:
    """Near-equal boxes of at most so many rows: the axis, start and count of each slice that makes one."""
    if prod(rows) <= most:
        yield []
        return
    parts = ceil_div(rows[0], max(most // prod(rows[1:]), 1))
    for part in range(parts):
        start, stop = (rows[0] * n // parts for n in (part, part + 1))
        for inner in _turns(rows[1:], most):
            yield [(0, start, stop - start), *((axis + 1, first, count) for axis, first, count in inner)]


def _sliced(view: View, slices: list[tuple[int, int, int]]) -> View:
    for axis, start, count in slices:
        view = view.slice(axis, start, count)
    return view


def gated_mlp(t: Trace, output: Output, x: Any, w_gate: Any, w_up: Any, w_down: Any, activation: Any) -> View:
    operands, real, activate = checked_layer(t, (x, w_gate, w_up, w_down), activation)
    x, (width, columns) = t.viewed(operands[0], real), operands[3].shape
    view = output.view((*x.shape[:-1], columns), result_type(*operands))
    body = output.body(t, RESULT, view)
    most = max(LEAST_ROWS, HIDDEN_BYTES // max(width * real.size, 1), ceil_div(prod(x.shape[:-1]), MOST_TURNS))
    for slices in _turns(x.shape[:-1], most):
        rows = _sliced(x, slices)
        up, hidden = (View.dense((*rows.shape[:-1], width), real) for _ in range(2))
        multiply(t, rows, w_up, [(up, RESULT)])
        multiply(t, rows, w_gate, [(hidden, activate(RESULT) * load(up))])
        multiply(t, hidden, w_down, body.map(partial(_sliced, slices=slices)).stores())
    return view
