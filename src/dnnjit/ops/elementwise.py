"""Operations that compute each element from the same element of their operands."""

from collections.abc import Sequence
from typing import Any

from dnnjit.core.errors import one_of
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.ops.epilogue import BINARY, Output, choose, order_like, unary
from dnnjit.ops.epilogue import prelu as leaky
from dnnjit.ops.operands import Operand, Trace, broadcast_shape, result_type


def _map(t: Trace, output: Output, value: Expr, operands: Sequence[Operand], typed: Sequence[Operand] = ()) -> View:
    shape = broadcast_shape(*((operand.name, operand.shape) for operand in operands))
    first = next((operand for operand in operands if operand.shape), operands[0])
    view = output.view(shape, result_type(*(typed or operands)), order_like(first, len(shape)))
    t.map(shape, output.stores(t, value, view))
    return view


def eltwise(t: Trace, output: Output, x: Any, algorithm: Any, alpha: Any, beta: Any) -> View:
    x = t.operand("x", x)
    return _map(t, output, unary(algorithm, x.value, alpha, beta), [x])


def binary(t: Trace, output: Output, a: Any, b: Any, algorithm: Any) -> View:
    a, b = t.operand("a", a), t.operand("b", b)
    return _map(t, output, BINARY[one_of("algorithm", algorithm, BINARY)](a.value, b.value), [a, b])


def select(t: Trace, output: Output, condition: Any, a: Any, b: Any) -> View:
    condition, a, b = t.operand("condition", condition), t.operand("a", a), t.operand("b", b)
    return _map(t, output, choose(condition.value, a.value, b.value), [condition, a, b], [a, b])


def prelu(t: Trace, output: Output, x: Any, w: Any) -> View:
    x, w = t.operand("x", x), t.operand("w", w)
    return _map(t, output, leaky(x.value, w.value), [x, w], [x])
