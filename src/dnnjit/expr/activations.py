"""oneDNN's element-wise algorithms, by name.

A value of alpha or beta that allows a shorter formula is compiled in. Any other reaches the kernel as an argument.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.expr import functions
from dnnjit.expr.exponentials import SHORT_POWERS
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import at_least, at_most, ceil, clamp, floor, fma, not_equal, rint, select, sqrt, trunc


@dataclass(frozen=True)
class Activation:
    formula: str
    build: Callable[..., Expr]  # of x and the parameters
    defaults: Mapping[str, float | None] = field(default_factory=dict)  # its parameters; None where one must be given


def scaled(factor: float, x: Expr) -> Expr:
    return x if factor == 1 else number(factor) * x


def _linear(x: Expr, alpha: float, beta: float) -> Expr:
    if alpha == 0:  # beta at an infinity too
        return select(not_equal(x, x), x, number(beta))
    if beta == 0:
        return scaled(alpha, x)
    return x + number(beta) if alpha == 1 else fma(number(alpha), x, number(beta))


def _relu(x: Expr, alpha: float) -> Expr:
    return at_least(x, 0.0) if alpha == 0 else select(x > 0, x, scaled(alpha, x))


def _elu(x: Expr, alpha: float) -> Expr:
    return select(x > 0, x, scaled(alpha, functions.expm1(x)))


def _clip(x: Expr, alpha: float, beta: float) -> Expr:
    if alpha > beta:
        raise InvalidArguments(f"clip: the lower bound alpha={alpha} is above the upper bound beta={beta}; swap them")
    return clamp(x, number(alpha), number(beta))


def _hardsigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clamp(_linear(x, alpha, beta), 0.0, 1.0)


def _hardswish(x: Expr, alpha: float, beta: float) -> Expr:
    gate = _linear(x, alpha, beta)
    return select(gate <= 0, 0.0, x * at_most(gate, 1.0))


def _swish(x: Expr, alpha: float) -> Expr:
    if alpha == 0:
        return x * 0.5
    return functions.silu(x) if alpha == 1 else functions.swish(x, number(alpha))


def _soft_relu(x: Expr, alpha: float) -> Expr:
    if alpha == 0:
        raise InvalidArguments("soft_relu: alpha is 0, but the formula divides by it; use 1 for softplus")
    if abs(alpha) == 1:
        return functions.soft_relu(x) if alpha == 1 else -functions.soft_relu(-x)
    return functions.soft_relu(x, number(alpha))


def _pow(x: Expr, alpha: float, beta: float) -> Expr:
    return scaled(alpha, functions.power(x, beta if beta in SHORT_POWERS else number(beta)))


_CLIP = Activation("min(max(x, alpha), beta)", _clip, {"alpha": None, "beta": None})
_HARD = {"alpha": 1 / 6, "beta": 0.5}

ACTIVATIONS: dict[str, Activation] = {
    "abs": Activation("|x|", abs),
    "clip": _CLIP,
    "clip_v2": _CLIP,  # differs only in its gradient at beta
    "elu": Activation("x if x > 0 else alpha (e^x - 1)", _elu, {"alpha": 1.0}),
    "exp": Activation("e^x", functions.exp),
    "gelu_erf": Activation("x (1 + erf(x / sqrt(2))) / 2", functions.gelu_erf),
    "gelu_tanh": Activation("x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2", functions.gelu_tanh),
    "hardsigmoid": Activation("min(max(alpha x + beta, 0), 1)", _hardsigmoid, _HARD),
    "hardswish": Activation("x min(max(alpha x + beta, 0), 1)", _hardswish, _HARD),
    "linear": Activation("alpha x + beta", _linear, {"alpha": 1.0, "beta": 0.0}),
    "log": Activation("log(x)", functions.log),
    "logistic": Activation("1 / (1 + e^-x)", functions.logistic),
    "mish": Activation("x tanh(log(1 + e^x))", functions.mish),
    "pow": Activation("alpha x^beta", _pow, {"alpha": 1.0, "beta": None}),
    "relu": Activation("x if x > 0 else alpha x", _relu, {"alpha": 0.0}),
    "round": Activation("x to the nearest whole number, ties to even", rint),
    "soft_relu": Activation("log(1 + e^(alpha x)) / alpha", _soft_relu, {"alpha": 1.0}),
    "sqrt": Activation("sqrt(x)", sqrt),
    "square": Activation("x^2", lambda x: x * x),
    "swish": Activation("x / (1 + e^(-alpha x))", _swish, {"alpha": 1.0}),
    "tanh": Activation("tanh(x)", functions.tanh),
    # Beyond oneDNN's
    "ceil": Activation("the least whole number that is not under x", ceil),
    "cos": Activation("cos(x)", functions.cos),
    "erf": Activation("erf(x)", functions.erf),
    "floor": Activation("the greatest whole number that is not over x", floor),
    "log2": Activation("log(x) / log(2)", functions.log2),
    "log10": Activation("log(x) / log(10)", functions.log10),
    "neg": Activation("-x", lambda x: -x),
    "reciprocal": Activation("1 / x", lambda x: 1 / x),
    "rsqrt": Activation("1 / sqrt(x)", lambda x: 1 / sqrt(x)),
    "sign": Activation("1 if x > 0, -1 if x < 0, else x", lambda x: select(x > 0, 1.0, select(x < 0, -1.0, x))),
    "sin": Activation("sin(x)", functions.sin),
    "trunc": Activation("x to the nearest whole number towards zero", trunc),
}


def parameters(name: str, alpha: float | None = None, beta: float | None = None) -> dict[str, float]:
    """The parameters that the activation has, checked, with defaults for those that are None."""
    entry = ACTIVATIONS[one_of("the eltwise algorithm", name, ACTIVATIONS)]
    values: dict[str, float] = {}
    for key, given in (("alpha", alpha), ("beta", beta)):
        value = entry.defaults.get(key, 0.0) if given is None else given
        if value is None:
            raise InvalidArguments(f"{name} is {entry.formula}, and {key} has no default; give {key}")
        if not isinstance(value, Real) or math.isnan(value):
            raise InvalidArguments(f"{name}: {key} is {value!r}; give a real number")
        if key in entry.defaults:
            values[key] = float(value)
        elif value != 0:
            raise InvalidArguments(f"{name} is {entry.formula}, which has no {key}, but {key}={value}; leave it out")
    return values


def activation(name: str, x: Expr, alpha: float | None = None, beta: float | None = None) -> Expr:
    """The named function of `x`, with oneDNN's meaning of alpha and beta. None gives the usual function."""
    values = parameters(name, alpha, beta)
    return ACTIVATIONS[name].build(x, **values)
