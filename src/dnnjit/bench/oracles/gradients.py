"""Backward passes, from their formulas. An error bound follows the sizes of the terms where they cancel."""

import math
from collections.abc import Callable

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.dtypes import EPS, F64
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.oracles.pointwise import SMALLEST_NORMAL, TRANSCENDENTAL, TRANSCENDENTAL_ERROR

SUM_ERROR = 8 * EPS  # of the sum of the terms' sizes
CANCELLING = ("gelu_erf", "gelu_tanh", "swish", "mish", "hardswish")
_logistic = TRANSCENDENTAL["logistic"]


def _gate_slope(x: np.ndarray) -> np.ndarray:
    return _logistic(x) * _logistic(-x)


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    gain = 2 * math.sqrt(2 / math.pi)
    u = gain * (x + 0.044715 * x**3)
    return _logistic(u) + x * _gate_slope(u) * gain * (1 + 3 * 0.044715 * x**2)


def _gelu_erf(x: np.ndarray) -> np.ndarray:
    below = np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2
    return below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _mish(x: np.ndarray) -> np.ndarray:
    soft = np.logaddexp(0, x)
    return np.tanh(soft) + x * _logistic(x) * 4 * _gate_slope(2 * soft)


def _hard(x: np.ndarray, alpha: float, beta: float, inside: np.ndarray | float, above: float) -> np.ndarray:
    """NaN, which allows anything, where rounding the gate decides the side."""
    gate = alpha * x + beta
    slope = np.where(gate <= 0, 0, np.where(gate >= 1, above, inside))
    doubt = (gate != gate.astype(np.float32)) & (np.minimum(abs(gate), abs(gate - 1)) < 2 * EPS * (1 + abs(beta)))
    return np.where(doubt, np.nan, slope)


SLOPES: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.sign,
    "clip": lambda x, alpha, beta: (alpha < x) & (x <= beta),
    "clip_v2": lambda x, alpha, beta: (alpha < x) & (x < beta),
    "elu": lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
    "exp": np.exp,
    "gelu_erf": _gelu_erf,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x, alpha, beta: _hard(x, alpha, beta, alpha, 0),
    "hardswish": lambda x, alpha, beta: _hard(x, alpha, beta, 2 * alpha * x + beta, 1),
    "linear": lambda x, alpha, beta: np.full_like(x, alpha),
    "log": np.reciprocal,
    "logistic": _gate_slope,
    "mish": _mish,
    "pow": lambda x, alpha, beta: alpha * beta * x ** (beta - 1) if beta else np.zeros_like(x),
    "relu": lambda x, alpha: np.where(x > 0, 1, alpha),
    "soft_relu": lambda x, alpha: _logistic(alpha * x),
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "square": lambda x: 2 * x,
    "swish": lambda x, alpha: _logistic(alpha * x) + alpha * x * _gate_slope(alpha * x),
    "tanh": lambda x: 4 * _gate_slope(2 * x),
}
SLOPES_FROM_RESULT: dict[str, Callable[..., np.ndarray]] = SLOPES | {
    "elu": lambda y, alpha: np.where(y > 0, 1, y + alpha),
    "exp": lambda y: y,
    "logistic": lambda y: y * (1 - y),
    "sqrt": lambda y: 0.5 / y,
    "tanh": lambda y: 1 - y * y,
}


def _arrays(call: BackwardCall) -> list[np.ndarray]:
    return [operand.as_f64() for operand in call.given]


def eltwise(call: BackwardCall) -> dict[str, Bounds]:
    (dy, x), (name, *parameters), in_f64 = _arrays(call), call.forward.options.values(), call.dst.values.dtype == F64
    slope = (SLOPES_FROM_RESULT if call.options["use_dst"] else SLOPES)[name](x, *parameters).astype(np.float64)
    rounded = slope if in_f64 else slope.astype(np.float32)
    dx = dy * np.where(np.isinf(rounded), rounded, slope)  # the slope may overflow before dy scales it
    floor = (4 * EPS if name in CANCELLING else 4 * SMALLEST_NORMAL) * np.maximum(abs(dy), 1)
    bounds = Bounds.exact(dx).widened(TRANSCENDENTAL_ERROR, floor).rounded(in_f64)
    if name.startswith("hard"):
        bounds = Bounds(bounds.low, np.where(np.isnan(slope), np.inf, bounds.high))
    return {"x": bounds}


def _summed(terms: np.ndarray, shape: tuple[int, ...]) -> Bounds:
    """Over the axes along which `shape` broadcasts."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(axis for axis, (n, m) in enumerate(zip(padded, terms.shape)) if n != m)
    total, size = (each.sum(axes).reshape(shape) for each in (terms, abs(terms)))
    return Bounds.exact(total).widened(absolute=SUM_ERROR * size)


def prelu(call: BackwardCall) -> dict[str, Bounds]:
    dy, x, w = _arrays(call)
    return {"x": Bounds.exact(np.where(x > 0, dy, dy * w)), "w": _summed(np.where(x > 0, 0, dy * x), w.shape)}


def softmax(call: BackwardCall) -> dict[str, Bounds]:
    (dy, y), axis = _arrays(call), call.options["axis"]
    if call.forward.op == "log_softmax":
        first, share, terms = dy, np.exp(y), dy
    else:
        first, share, terms = y * dy, y, y * dy
    size = abs(first) + share * abs(terms).sum(axis, keepdims=True)
    dx = first - share * terms.sum(axis, keepdims=True)
    return {"x": Bounds.exact(dx).widened(absolute=SUM_ERROR * size + SMALLEST_NORMAL)}


def shuffle(call: BackwardCall) -> dict[str, Bounds]:
    (dy,), groups, axis = _arrays(call), call.options["groups"], call.options["axis"]
    places = [member * groups + group for group in range(groups) for member in range(dy.shape[axis] // groups)]
    return {"x": Bounds.exact(dy.take(places, axis))}


def inner_product(call: BackwardCall) -> dict[str, Bounds]:
    dy, x, w, *_ = _arrays(call)
    left, right = (dy, w) if call.names[0] == "x" else (dy.T, x)
    size = np.tensordot(abs(left), abs(right), 1)
    slices = 1 if call.names[0] == "x" else len(call.forward.dst.values) / max(len(dy), 1)  # their sums are added
    error = 0 if 4 * slices * size.max(initial=0) <= 2**24 else SUM_ERROR * size  # whole numbers times quarters
    product = Bounds.exact(np.tensordot(left, right, 1)).widened(absolute=error)
    return {call.names[0]: product, "bias": _summed(dy, dy.shape[1:])}


def normalization(call: BackwardCall) -> dict[str, Bounds]:
    op, options, (dy, x, *_) = call.forward.op, call.options, _arrays(call)
    shape, scale, gradients = x.shape, 1.0 if options["scale"] is None else options["scale"].astype(np.float64), {}
    if "relu" in options:
        dy = np.where(options["relu"], dy, 0)
        gradients["addend"] = Bounds.exact(dy)
    own: tuple[int, ...] = shape[-1:]
    axes: tuple[int, ...] = (-1,)
    if op in ("batch_norm", "group_norm"):
        groups: int = options.get("groups") or shape[1]
        own, axes = (groups, shape[1] // groups, 1), (2, 3) if op == "group_norm" else (0, 2, 3)
        dy, x = (each.reshape(shape[0], *own[:2], math.prod(shape[2:])) for each in (dy, x))
        scale = scale.reshape(own) if isinstance(scale, np.ndarray) else scale
    mean = np.expand_dims(options["mean"], axes) if "mean" in options else 0
    inverse = 1 / np.sqrt(np.expand_dims(options["variance"].astype(np.float64), axes) + options["eps"])
    h, g = (x - mean) * inverse, dy * scale
    dx, size = g, abs(g)
    for factor in () if options["global_stats"] else (h,) if op == "rms_norm" else (h, 1):
        dx = dx - factor * (g * factor).mean(axes, keepdims=True)
        size = size + abs(factor) * abs(g * factor).mean(axes, keepdims=True)
    gradients["x"] = Bounds.exact(dx * inverse).widened(absolute=SUM_ERROR * (size * inverse)).reshaped(shape)
    for name, terms in (("scale", dy * h), ("shift", dy)):
        gradients[name] = _summed(terms, own).reshaped((-1,))
    return gradients
