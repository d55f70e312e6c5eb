"""The Graph operations that work element by element or row by row, and those that move or convert."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dnnjit.bench.call import spread
from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles import dropout, gradients, pointwise
from dnnjit.bench.oracles.graphs.estimates import SUM_ERROR, Estimate, linear, probed

Attributes = dict[str, Any]
Rule = Callable[..., Estimate | Sequence[Estimate]]  # of the attributes and the inputs

_PLAIN = ("Abs", "Exp", "Log", "Mish", "Round", "Sqrt", "Square", "Tanh")
_ACTIVATIONS: dict[str, Callable[[Attributes], tuple[Any, ...]]] = {
    **{name: lambda _, n=name: (n.lower(),) for name in _PLAIN},
    "Clamp": lambda a: ("clip_v2", a["min"], a["max"]),
    "Elu": lambda a: ("elu", a["alpha"]),
    "GELU": lambda a: (a.get("mode", "gelu_erf"),),
    "HardSigmoid": lambda a: ("hardsigmoid", a["alpha"], a["beta"]),
    "HardSwish": lambda _: ("hardswish", 1 / 6, 0.5),
    "LeakyReLU": lambda a: ("relu", a["alpha"]),
    "Pow": lambda a: ("pow", 1, a["beta"]),
    "Reciprocal": lambda _: ("pow", 1, -1.0),
    "ReLU": lambda _: ("relu", 0),
    "Sigmoid": lambda _: ("logistic",),
    "SoftPlus": lambda a: ("soft_relu", a.get("beta", 1)),
}
_FROM_RESULT = ("Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh")


def _activation(kind: str, a: Attributes, x: Estimate) -> Estimate:
    name, *parameters = _ACTIVATIONS[kind](a)
    result = Estimate.of(pointwise.eltwise(x.bounds, name, tuple(parameters), False))
    return result.widened(0, 2 * EPS * (1 + x.value**2)) if name.startswith("hard") else result


def _activation_gradient(kind: str, a: Attributes, x: Estimate, dy: Estimate) -> Estimate:
    name, *parameters = _ACTIVATIONS[kind](a)
    table = gradients.SLOPES_FROM_RESULT if kind in _FROM_RESULT and a.get("use_dst", 1) else gradients.SLOPES
    slope = Estimate.of(x.bounds.map(lambda value: np.asarray(table[name](value, *parameters), np.float64)))
    jump = np.where(np.isnan(slope.value), 2 + sum(map(abs, parameters)), 0)  # where rounding decides the side
    slope = Estimate(np.nan_to_num(slope.value), slope.error + jump)
    return multiply(slope.widened(pointwise.TRANSCENDENTAL_ERROR, 4 * EPS), dy)


def add(a: Estimate, b: Estimate) -> Estimate:
    return Estimate(a.value + b.value, a.error + b.error)


def _subtract(a: Estimate, b: Estimate) -> Estimate:
    return Estimate(a.value - b.value, a.error + b.error)


def multiply(a: Estimate, b: Estimate) -> Estimate:
    error = 0.0 if a.is_exact else a.error * (abs(b.value) + b.error)
    return Estimate(a.value * b.value, error if b.is_exact else error + b.error * abs(a.value))


def _divide(a: Estimate, b: Estimate) -> Estimate:
    quotient = a.value / b.value
    error = a.error if b.is_exact else a.error + abs(quotient) * b.error
    return Estimate(quotient, error / np.maximum(abs(b.value) - b.error, 1e-300))


def _extreme(function: np.ufunc, a: Estimate, b: Estimate) -> Estimate:
    return Estimate(function(a.value, b.value), np.maximum(a.error, b.error))


def _at_least(a: Estimate, b: Estimate) -> Estimate:
    difference = _subtract(a, b)
    doubt = abs(difference.value) < difference.error
    return Estimate(np.where(doubt, 0.5, a.value >= b.value), doubt / 2)


def _select(_: Attributes, condition: Estimate, a: Estimate, b: Estimate) -> Estimate:
    holds = condition.value != 0
    error: np.ndarray | float = 0.0 if a.is_exact and b.is_exact else np.where(holds, a.error, b.error)
    if not condition.is_exact:
        error = error + np.where(condition.error > 0, abs(a.value - b.value) + b.error, 0)
    return Estimate(np.where(holds, a.value, b.value), error)


def on_axis(vector: Estimate, axis: int, rank: int) -> Estimate:
    return vector.moved(lambda v: v.reshape([-1 if each == axis % rank else 1 for each in range(rank)]))


def channel_axis(a: Attributes) -> int:
    return 1 if a.get("data_format", "NXC") == "NCX" else -1


def _bias_gradient(a: Attributes, dy: Estimate) -> Estimate:
    return linear(lambda values: np.moveaxis(values, channel_axis(a), 0).sum(tuple(range(1, values.ndim))), dy)


def _slope(a: Attributes, x: Estimate, slope: Estimate) -> Estimate:
    is_per_channel = len(slope.shape) == 1 < len(x.shape) and a.get("per_channel_broadcast", 1)
    return on_axis(slope, channel_axis(a), len(x.shape)) if is_per_channel else slope


def _prelu(a: Attributes, x: Estimate, slope: Estimate) -> Estimate:
    below = multiply(Estimate(np.minimum(x.value, 0), x.error), _slope(a, x, slope))
    return add(Estimate(np.maximum(x.value, 0), x.error), below)


def _prelu_gradients(a: Attributes, x: Estimate, slope: Estimate, dy: Estimate) -> tuple[Estimate, Estimate]:
    shaped, rank = _slope(a, x, slope), len(x.shape)
    gain = _select(a, _at_least(Estimate(np.zeros(())), x), shaped, Estimate(np.ones(())))
    axes = tuple(i for i, n in enumerate([1] * (rank - len(shaped.shape)) + list(shaped.shape)) if n == 1)
    terms = multiply(Estimate(np.minimum(x.value, 0), x.error), dy)
    return multiply(gain, dy), linear(lambda values: values.sum(axes).reshape(slope.shape), terms)


def _dropout(_: Attributes, x: Estimate, seed: Estimate, offset: Estimate, p: Estimate) -> tuple[Estimate, Estimate]:
    kept = dropout.kept(x.shape, p.value.item(), seed.stored.item(), offset.stored.item())
    return multiply(x, Estimate(kept / (1 - p.value.item()))).widened(2 * EPS), Estimate(kept)


def _factors(a: Attributes, x: Estimate, given: Estimate | list[float] | None) -> Estimate:
    values = given.value if isinstance(given, Estimate) else np.array(given or [0], np.float32).astype(np.float64)
    if values.size == 1:
        return Estimate(values.reshape(()))
    if "mask" in a and values.ndim != len(x.shape):
        values = values.reshape([n if a["mask"] >> i & 1 else 1 for i, n in enumerate(x.shape)])
    if "mask" in a or a.get("qtype") == "per_group":
        return Estimate(spread(values, x.shape))
    return on_axis(Estimate(values), a.get("axis", 1), len(x.shape))


def _dequantize(a: Attributes, x: Estimate, scales: Estimate | None = None, zps: Estimate | None = None) -> Estimate:
    centred = _subtract(x, _factors(a, x, zps or a.get("zps")))
    return multiply(centred, _factors(a, x, scales or a["scales"]))


def _quantize(a: Attributes, x: Estimate, scales: Estimate | None = None, zps: Estimate | None = None) -> Estimate:
    scaled = _divide(x, _factors(a, x, scales or a["scales"])).widened(2 * EPS)
    return add(scaled, _factors(a, x, zps or a.get("zps"))).widened(EPS)


def _reshape(a: Attributes, x: Estimate) -> Estimate:
    shape = [x.shape[i] if n == 0 and a["special_zero"] else n for i, n in enumerate(a["shape"])]
    return x.moved(lambda values: values.reshape(shape))


def _indices(a: Attributes, x: Estimate) -> Estimate:
    counted = on_axis(Estimate(np.arange(x.shape[a["axis"]], dtype=np.int32)), a["axis"], len(x.shape))
    return counted.moved(lambda values: np.broadcast_to(values, x.shape))


def _concat(a: Attributes, *parts: Estimate) -> Estimate:
    errors = [np.broadcast_to(part.error, part.shape) for part in parts]
    return Estimate(np.concatenate([part.value for part in parts], a["axis"]), np.concatenate(errors, a["axis"]))


def _softmax(a: Attributes, x: Estimate, logarithm: bool = False) -> tuple[Estimate, Estimate]:
    """The log-sum-exp moves by no more than its terms' errors, averaged as the softmax weighs them."""
    axis = a.get("axis", -1 if logarithm else 1)
    top = x.value.max(axis, keepdims=True, initial=-np.inf)
    is_masked = (top == -np.inf) & (a.get("mode") == "inf_as_zero")
    shifted = x.value - np.where(is_masked, 0, top)
    weights = np.exp(shifted)
    total = np.where(is_masked, 1, weights.sum(axis, keepdims=True))
    weights /= total
    own = np.where(weights > 0, x.error - EPS * shifted, 0)
    common = np.log1p((weights * np.expm1(own)).sum(axis, keepdims=True)) + SUM_ERROR
    statistics = Estimate(np.where(is_masked, 0, top) + np.log(total), common).widened(2 * EPS)
    if logarithm:
        return Estimate(shifted - np.log(total), x.error + common).widened(2 * EPS), statistics
    return Estimate(weights, weights * np.expm1(own + common) + pointwise.SMALLEST_NORMAL), statistics


def _softmax_gradient(a: Attributes, dy: Estimate, y: Estimate) -> Estimate:
    return multiply(y, _subtract(dy, linear(partial(np.sum, axis=a.get("axis", 1), keepdims=True), multiply(dy, y))))


def _log_softmax_gradient(a: Attributes, dy: Estimate, y: Estimate) -> Estimate:
    total = linear(partial(np.sum, axis=a.get("axis", -1), keepdims=True), dy)
    return _subtract(dy, multiply(_activation("Exp", a, y), total))


def _reduction(kind: str, a: Attributes, x: Estimate) -> Estimate | list[Estimate]:
    if not a.get("axes"):
        return x
    along: dict[str, Any] = {"axis": tuple(a["axes"]), "keepdims": bool(a.get("keep_dims"))}
    if kind in ("Max", "Min"):
        return Estimate.of(x.bounds.map(partial(np.max if kind == "Max" else np.min, **along)))
    if kind == "Prod":
        count = np.prod([x.shape[axis] for axis in a["axes"]])
        return probed(lambda values: [Estimate(values.prod(**along)).widened(count * EPS / 2)], [x])
    if kind == "L2":
        return _activation("Sqrt", a, linear(partial(np.sum, **along), multiply(x, x)))
    terms = Estimate(abs(x.value), x.error) if kind == "L1" else x
    return linear(lambda values: values.mean(**along) if kind == "Mean" else values.sum(**along), terms)


RULES: dict[str, Rule] = {
    **{kind: partial(_activation, kind) for kind in _ACTIVATIONS},
    **{f"{kind}Backward": partial(_activation_gradient, kind) for kind in _ACTIVATIONS},
    **{f"Reduce{kind}": partial(_reduction, kind) for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    **dict.fromkeys(("Dequantize", "DynamicDequantize"), _dequantize),
    **dict.fromkeys(("Quantize", "DynamicQuantize"), _quantize),
    **dict.fromkeys(("Reorder", "TypeCast"), lambda _, x: x),
    "Add": lambda _, a, b: add(a, b),
    "Subtract": lambda _, a, b: _subtract(a, b),
    "Multiply": lambda _, a, b: multiply(a, b),
    "Divide": lambda _, a, b: _divide(a, b),
    "Maximum": lambda _, a, b: _extreme(np.maximum, a, b),
    "Minimum": lambda _, a, b: _extreme(np.minimum, a, b),
    "SquaredDifference": lambda _, a, b: multiply(*[_subtract(a, b).widened(EPS)] * 2),
    "GreaterEqual": lambda _, a, b: _at_least(a, b),
    "Select": _select,
    "BiasAdd": lambda a, x, bias: add(x, on_axis(bias, channel_axis(a), len(x.shape))),
    "BiasAddBackward": _bias_gradient,
    "PReLU": _prelu,
    "PReLUBackward": _prelu_gradients,
    "Dropout": _dropout,
    "GenIndex": _indices,
    "Concat": _concat,
    "StaticReshape": _reshape,
    "StaticTranspose": lambda a, x: x.moved(lambda values: values.transpose(a["order"] or None)),
    "SoftMax": _softmax,
    "LogSoftmax": partial(_softmax, logarithm=True),
    "SoftMaxBackward": _softmax_gradient,
    "LogSoftmaxBackward": _log_softmax_gradient,
    "End": lambda *_: (),
}
