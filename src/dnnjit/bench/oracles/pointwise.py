"""Eltwise and binary algorithms, from their formulas."""

import math
from collections.abc import Callable

import numpy as np

from dnnjit.bench.oracles.bounds import Bounds

TRANSCENDENTAL_ERROR = 4e-6  # benchdnn's tightest eltwise threshold; it allows 4e-5 for seven of these
CANCELLATION_ERROR = 1e-7
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _gelu_erf(x: np.ndarray) -> np.ndarray:
    return x / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))


# One operation of IEEE arithmetic, or none.
SIMPLE: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "clip": np.clip,
    "clip_v2": np.clip,
    "relu": lambda x, alpha: np.where(x < 0, alpha * x if alpha else 0, x),
    "round": np.rint,
    "sqrt": np.sqrt,
    "square": np.square,
}
TRANSCENDENTAL: dict[str, Callable[..., np.ndarray]] = {
    "exp": np.exp,
    "log": np.log,
    "logistic": _logistic,
    "pow": lambda x, alpha, beta: alpha * x**beta,
    "tanh": np.tanh,
}
CANCELLING: dict[str, Callable[..., np.ndarray]] = {
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu_erf": _gelu_erf,
    "gelu_tanh": lambda x: x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "soft_relu": lambda x, alpha: np.logaddexp(0, alpha * x) / alpha,
    "swish": lambda x, alpha: x * _logistic(alpha * x),
}
# Where these have their minimum; for swish, at an alpha of 1. Any other that turns does so at 0.
TURNS = {"gelu_erf": -0.7517915247, "gelu_tanh": -0.7524614221, "mish": -1.1924312145, "swish": -1.2784645428}
BINARY: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
}


def binary(x: Bounds, y: Bounds, name: str, in_f64: bool) -> Bounds:
    def against(other: np.ndarray) -> Bounds:
        turn = other if name in ("eq", "ne") else 0.0 if name == "prelu" else None
        return x.map(lambda value: np.asarray(BINARY[name](value, other), np.float64), turn)

    result = against(y.low)
    if y.low is not y.high:
        upper = against(y.high)
        result = Bounds(np.minimum(result.low, upper.low), np.fmax(result.high, upper.high))
    return result.rounded(in_f64)


def with_constant(x: Bounds, constant: np.ndarray | float, name: str, in_f64: bool) -> Bounds:
    return binary(x, Bounds.exact(np.asarray(constant).astype(np.float64)), name, in_f64)


def eltwise(x: Bounds, name: str, parameters: tuple[float, ...], in_f64: bool) -> Bounds:
    if name in ("linear", "hardsigmoid", "hardswish"):
        alpha, beta = parameters
        result = with_constant(with_constant(x, alpha, "mul", in_f64), beta, "add", in_f64)
        if name != "linear":
            result = result.map(lambda value: np.clip(value, 0, 1))
        return binary(x, result, "mul", in_f64) if name == "hardswish" else result
    function = (SIMPLE | TRANSCENDENTAL | CANCELLING)[name]
    turn = TURNS.get(name, 0.0) / ((parameters[0] or 1) if name == "swish" else 1)
    result = x.map(lambda value: function(value, *parameters), turn)
    if name not in SIMPLE:
        result = result.widened(TRANSCENDENTAL_ERROR, CANCELLATION_ERROR if name in CANCELLING else SMALLEST_NORMAL)
    return result.rounded(in_f64)


def select(condition: np.ndarray, x: Bounds, y: Bounds) -> Bounds:
    low = np.where(condition != 0, x.low, y.low)
    exact = x.low is x.high and y.low is y.high
    return Bounds(low, low if exact else np.where(condition != 0, x.high, y.high))
