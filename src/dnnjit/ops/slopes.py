"""The gradients of element-wise formulas."""

from collections.abc import Callable
from typing import Any

from dnnjit.core.errors import InvalidArguments
from dnnjit.expr.derivatives import along, derivative, gradient, gradient_from_result
from dnnjit.expr.node import Expr, X, lift, rewrite
from dnnjit.expr.primitives import equal, select
from dnnjit.ops.arithmetic import ON_REALS
from dnnjit.ops.output import choose, unary

ZERO = lift(0.0)


def _greater(dy: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A tie shares dy, as in PyTorch."""
    share = select(equal(a, b), dy * 0.5, dy)
    return select(a < b, 0.0, share), select(b < a, 0.0, share)


# The gradients of a and b, from dy, a and b. Those of a comparison or a rounded quotient are 0.
_PAIRS: dict[str, Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]] = {
    "add": lambda dy, a, b: (dy, dy),
    "sub": lambda dy, a, b: (dy, -dy),
    "mul": lambda dy, a, b: (dy * b, dy * a),
    "div": lambda dy, a, b: (dy / b, -(dy / b) * (a / b)),
    "max": _greater,
    "min": lambda dy, a, b: _greater(dy, b, a),
    "prelu": lambda dy, x, w: (select(x > 0, dy, dy * w), select(x > 0, 0.0, dy * x)),
}


def pair_gradients(name: str, dy: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if name in _PAIRS:
        return _PAIRS[name](dy, a, b)
    if name not in ("pow", "mod", "fmod"):
        return ZERO, ZERO
    first, second = Expr("a"), Expr("b")
    slopes = [derivative(ON_REALS[name](first, second), variable) for variable in (first, second)]
    da, db = rewrite(slopes, {first: a, second: b}.get)
    return dy * da, dy * db


def chosen_gradients(dy: Expr, condition: Expr) -> tuple[Expr, Expr]:
    return choose(condition, dy, ZERO), choose(condition, ZERO, dy)


def unary_gradient(
    algorithm: Any, dy: Expr, x: Expr, alpha: Any = None, beta: Any = None, from_result: bool = False
) -> Expr:
    """dy times the slope of an eltwise algorithm or a user's formula, at `x` or where its value is `x`."""
    formula = unary(algorithm, X, alpha, beta)
    if not isinstance(algorithm, Expr):
        return (gradient_from_result if from_result else gradient)(algorithm, dy, x, alpha, beta)
    if from_result:
        raise InvalidArguments("a formula's slope cannot be told from its result; give x")
    return along(formula, dy, x)
