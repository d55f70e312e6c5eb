"""Derivatives of the activations, and of any formula.

Each gives its limit at an infinity. At a kink it takes oneDNN's side, and where the slope is 0 over a whole range the
gradient is selected away, not multiplied, so that an infinite dy leaves no NaN there.
"""

import math
from collections.abc import Callable

from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.expr import functions
from dnnjit.expr.activations import activation, parameters, scaled
from dnnjit.expr.functions import exp, exp_nonpositive, log, logistic
from dnnjit.expr.node import COMPARISON_OPS, Expr, Like, X, apply, lift, number, substitute, walk
from dnnjit.expr.primitives import at_most, clamp, equal, fma, rint, select, sqrt

FLAT = 800.0  # e^-this is 0 in f64
GAUSSIAN_FLAT = 40.0  # and so is e^(-this^2 / 2)
MISH_FLAT = 20.0  # from here mish's slope is 1 in f64, and e^(4 this) is still finite in f32
ONE = lift(1.0)


def _logistic_pair(x: Expr) -> tuple[Expr, Expr]:
    """logistic(x) and its slope, through e^-|x| so that nothing overflows or cancels."""
    e = exp_nonpositive(-abs(x))
    upper = 1 / (1 + e)
    lower = e * upper
    return select(x < 0, lower, upper), lower * upper


def _swish_slope(y: Expr) -> Expr:
    """Of x logistic(alpha x), for y = alpha x."""
    gate, slope = _logistic_pair(y)
    return fma(clamp(y, -FLAT, FLAT), slope, gate)


def _gelu_tanh_slope(x: Expr) -> Expr:
    x, gain = clamp(x, -GAUSSIAN_FLAT, GAUSSIAN_FLAT), 2 * math.sqrt(2 / math.pi)
    gate, slope = _logistic_pair(x * fma(x * x, 0.044715 * gain, gain))
    return fma(x * fma(x * x, 3 * 0.044715 * gain, gain), slope, gate)


def _mish_slope(x: Expr) -> Expr:
    """With e = e^x and n = e (e + 2), tanh(log(1 + e)) is n / (n + 2), whose slope is 4 e (e + 1) / (n + 2)^2."""
    x = clamp(x, -FLAT, MISH_FLAT)
    e = exp(x)
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    return fma(4 * x * fma(e, e, e), inverse, n) * inverse


def _relu(dy: Expr, x: Expr, alpha: float) -> Expr:
    return select(x <= 0, 0.0, dy) if alpha == 0 else select(x > 0, dy, scaled(alpha, dy))


def _abs(dy: Expr, x: Expr) -> Expr:
    return select(x > 0, dy, select(x < 0, -dy, 0.0))


def _hardsigmoid(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    gate = activation("linear", x, alpha, beta)
    return select((gate > 0) & (gate < 1), scaled(alpha, dy), 0.0)


def _hardswish(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    gate = activation("linear", x, alpha, beta)
    slope = fma(number(alpha), x, gate) if alpha else gate
    return select(gate <= 0, 0.0, select(gate >= 1, dy, dy * slope))


def _clip(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    return select((x > number(alpha)) & (x <= number(beta)), dy, 0.0)


def _clip_v2(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    return select((x > number(alpha)) & (x < number(beta)), dy, 0.0)


def _pow(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    return lift(0.0) if beta == 0 else dy * activation("pow", x, alpha * beta, beta - 1)


# dy times the slope, from dy, x and the parameters.
_FROM_INPUT: dict[str, Callable[..., Expr]] = {
    "abs": _abs,
    "clip": _clip,
    "clip_v2": _clip_v2,
    "elu": lambda dy, x, alpha: select(x > 0, dy, dy * scaled(alpha, exp_nonpositive(at_most(x, 0.0)))),
    "exp": lambda dy, x: dy * exp(x),
    "gelu_erf": lambda dy, x: dy * functions.gelu_slope(x),
    "gelu_tanh": lambda dy, x: dy * _gelu_tanh_slope(x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "linear": lambda dy, x, alpha, beta: scaled(alpha, dy),
    "log": lambda dy, x: dy / x,
    "logistic": lambda dy, x: dy * _logistic_pair(x)[1],
    "mish": lambda dy, x: dy * _mish_slope(x),
    "pow": _pow,
    "relu": _relu,
    "round": lambda dy, x: lift(0.0),
    "soft_relu": lambda dy, x, alpha: dy * logistic(scaled(alpha, x)),
    "sqrt": lambda dy, x: dy * 0.5 / sqrt(x),
    "sign": lambda dy, x: lift(0.0),
    "square": lambda dy, x: dy * (x + x),
    "swish": lambda dy, x, alpha: dy * (_swish_slope(scaled(alpha, x)) if alpha else 0.5),
    "tanh": lambda dy, x: dy * (4 * _logistic_pair(x + x)[1]),
}
# The same from the activation's result, where that says enough.
FROM_RESULT: dict[str, Callable[..., Expr]] = {
    "clip_v2": _clip_v2,
    "elu": lambda dy, y, alpha: select(y > 0, dy, dy * (y + number(alpha))),
    "exp": lambda dy, y: dy * y,
    "linear": _FROM_INPUT["linear"],
    "logistic": lambda dy, y: dy * (y * (1 - y)),
    "relu": _relu,
    "sqrt": lambda dy, y: dy * 0.5 / y,
    "tanh": lambda dy, y: dy * ((1 - y) * (1 + y)),
}


def gradient(name: str, dy: Expr, x: Expr, alpha: float | None = None, beta: float | None = None) -> Expr:
    """dy times the named activation's slope at x."""
    values = parameters(name, alpha, beta)
    if name in _FROM_INPUT:
        return _FROM_INPUT[name](dy, x, **values)
    return along(activation(name, X, alpha, beta), dy, x)


def slope(name: str, x: Expr, alpha: float | None = None, beta: float | None = None) -> Expr:
    return gradient(name, ONE, x, alpha, beta)


def gradient_from_result(name: str, dy: Expr, y: Expr, alpha: float | None = None, beta: float | None = None) -> Expr:
    """dy times the named activation's slope where its value is y."""
    values = parameters(name, alpha, beta)
    if name not in FROM_RESULT:
        raise InvalidArguments(f"{name}'s slope cannot be told from its result; that of {', '.join(FROM_RESULT)} can")
    if name in ("relu", "elu") and values["alpha"] < 0:
        raise InvalidArguments(f"with alpha={alpha}, {name}'s result does not tell the sign of x; give x")
    return FROM_RESULT[name](dy, y, **values)


def _power_slope(x: Expr, y: Expr) -> Expr:
    if y.op == "const":
        return lift(0.0) if y.payload == 0 else y * functions.power(x, y.payload - 1)
    return select(equal(y, 0), 0.0, y * functions.power(x, y - 1))


# A node's slope along each of its arguments, from the node and its arguments.
_PARTIALS: dict[str, Callable[..., tuple[Like, ...]]] = {
    "add": lambda f, a, b: (ONE, ONE),
    "sub": lambda f, a, b: (ONE, -1.0),
    "neg": lambda f, a: (-1.0,),
    "mul": lambda f, a, b: (b, a),
    "div": lambda f, a, b: (1 / b, -f / b),
    "fma": lambda f, a, b, c: (b, a, ONE),
    "pow": lambda f, x, y: (_power_slope(x, y), select(equal(x, 0) & (y >= 0), 0.0, f * log(x))),
    "fmod": lambda f, a, b: (ONE, rint((f - a) / b)),
    "sqrt": lambda f, x: (0.5 / f,),
    "exp": lambda f, x: (f,),
    "exp_nonpositive": lambda f, x: (f,),
    "expm1": lambda f, x: (exp(x),),
    "log": lambda f, x: (1 / x,),
    "log2": lambda f, x: (math.log2(math.e) / x,),
    "log10": lambda f, x: (math.log10(math.e) / x,),
    "log1p": lambda f, x: (1 / (1 + x),),
    "erf": lambda f, x: (exp_nonpositive(-(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda f, x: (apply("cos", x),),
    "cos": lambda f, x: (-apply("sin", x),),
    "silu": lambda f, x: (_swish_slope(x),),
    **{name: lambda f, x: (slope(f.op, x),) for name in ("abs", "tanh", "logistic", "mish", "gelu_erf", "gelu_tanh")},
}
# These are flat between their jumps.
_STEPS = ("rint", "floor", "ceil", "trunc", "to_real", "bits", *COMPARISON_OPS, "and", "or", "xor", "not")


def derivative(formula: Expr, variable: Expr) -> Expr:
    """d formula / d variable.

    It is built from the leaves up, so a `select` chooses between finished slopes: a NaN on the side that is not taken,
    as in `select(X > 0, log(X), 0)`, stays out of the gradient as it stays out of the value.
    """
    slopes: dict[Expr, Expr] = {variable: ONE}  # of the nodes that move with the variable
    for node in walk([formula], lambda node: node is variable):
        if node is variable or node.op in _STEPS or not any(arg in slopes for arg in node.args):
            continue
        if node.op == "select":
            slopes[node] = select(node.args[0], *(slopes.get(arg, 0.0) for arg in node.args[1:]))
        elif node.op in _PARTIALS:
            pairs = zip(_PARTIALS[node.op](node, *node.args), node.args)
            terms = [_product(lift(partial), slopes[arg]) for partial, arg in pairs if arg in slopes]
            slopes[node] = sum(terms[1:], terms[0])
        else:
            raise Unimplemented(f"the formula has {node.op}, which has no derivative")
    return slopes.get(formula, lift(0.0))


def along(formula: Expr, dy: Expr, x: Expr) -> Expr:
    """dy times the slope at x of a formula of `X`."""
    found = derivative(formula, X)
    return found if found is lift(0.0) else _product(dy, substitute(found, X, x))


def _product(a: Expr, b: Expr) -> Expr:
    return b if a is ONE else a if b is ONE else a * b
