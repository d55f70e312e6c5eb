"""Transcendental functions. Each is one node until `expand` writes it in primitives for a precision.

Every one is within 4 ulp over all of f32 and f64, keeps a NaN, and gives its limit at an infinity.
"""

from collections.abc import Callable, Iterable

from dnnjit.expr import circular, exponentials, gaussian, logarithms
from dnnjit.expr.node import Expr, Like, apply, rewrite
from dnnjit.expr.precision import Precision


def exp(x: Expr) -> Expr:
    """e^x."""
    return apply("exp", x)


def exp_nonpositive(x: Expr) -> Expr:
    """e^x for x <= 0 or NaN: exactly 1 at 0 and 0 at -inf. A result under the least normal float may be 0."""
    return apply("exp_nonpositive", x)


def expm1(x: Expr) -> Expr:
    """e^x - 1."""
    return apply("expm1", x)


def log(x: Expr) -> Expr:
    """The natural logarithm: -inf at 0 and NaN below."""
    return apply("log", x)


def log2(x: Expr) -> Expr:
    """The logarithm to base 2, which is whole at every power of two."""
    return apply("log2", x)


def log10(x: Expr) -> Expr:
    """The logarithm to base 10, which is whole at the normal float that is nearest to any power of ten."""
    return apply("log10", x)


def log1p(x: Expr) -> Expr:
    """log(1 + x)."""
    return apply("log1p", x)


def power(x: Like, y: Like) -> Expr:
    """x^y, with the special cases of C's pow."""
    return apply("pow", x, y)


def tanh(x: Expr) -> Expr:
    """(e^2x - 1) / (e^2x + 1)."""
    return apply("tanh", x)


def sin(x: Expr) -> Expr:
    """The sine of x radians. NaN at an infinity."""
    return apply("sin", x)


def cos(x: Expr) -> Expr:
    """The cosine of x radians. NaN at an infinity."""
    return apply("cos", x)


def fmod(x: Expr, y: Expr) -> Expr:
    """x - trunc(x / y) y, exactly."""
    return apply("fmod", x, y)


def erf(x: Expr) -> Expr:
    """2 / sqrt(pi) times the integral of e^(-t^2) from 0 to x."""
    return apply("erf", x)


def logistic(x: Expr) -> Expr:
    """1 / (1 + e^-x)."""
    return apply("logistic", x)


def silu(x: Expr) -> Expr:
    """x logistic(x)."""
    return apply("silu", x)


def swish(x: Expr, alpha: Like) -> Expr:
    """x logistic(alpha x), for an alpha other than 0."""
    return apply("swish", x, alpha)


def soft_relu(x: Expr, alpha: Like = 1.0) -> Expr:
    """log(1 + e^(alpha x)) / alpha."""
    return apply("soft_relu", x, alpha)


def mish(x: Expr) -> Expr:
    """x tanh(log(1 + e^x))."""
    return apply("mish", x)


def gelu_erf(x: Expr) -> Expr:
    """x (1 + erf(x / sqrt(2))) / 2. Where that sum cancels, the error is under 1e-7 (2e-16 in f64)."""
    return apply("gelu_erf", x)


def gelu_slope(x: Expr) -> Expr:
    """The derivative of `gelu_erf`. Its error is absolute, since it passes through 0."""
    return apply("gelu_slope", x)


def gelu_tanh(x: Expr) -> Expr:
    """x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2. Where that sum cancels, the error is as `gelu_erf`'s."""
    return apply("gelu_tanh", x)


def binade(x: Expr) -> Expr:
    """The greatest power of two up to |x|: 0 for a subnormal, and infinity for a NaN."""
    return apply("binade", x)


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "binade": Precision.binade,
    "exp": exponentials.exp,
    "exp_nonpositive": exponentials.exp_nonpositive,
    "expm1": exponentials.expm1,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "log1p": logarithms.log1p,
    "pow": exponentials.power,
    "tanh": exponentials.tanh,
    "sin": circular.sin,
    "cos": circular.cos,
    "fmod": circular.fmod,
    "erf": gaussian.erf,
    "logistic": exponentials.logistic,
    "silu": exponentials.silu,
    "swish": exponentials.swish,
    "soft_relu": exponentials.soft_relu,
    "mish": exponentials.mish,
    "gelu_erf": gaussian.gelu_erf,
    "gelu_slope": gaussian.gelu_slope,
    "gelu_tanh": exponentials.gelu_tanh,
}
FUNCTIONS = frozenset(_EXPANSIONS)


def expand(roots: Iterable[Expr], bits: int, fused: bool) -> tuple[Expr, ...]:
    """`roots` in primitives alone, for floats of `bits` bits on a target with or without a fused multiply-add."""
    precision = Precision(bits, fused)
    return rewrite(roots, lambda node: _EXPANSIONS[node.op](precision, *node.args) if node.op in FUNCTIONS else None)
