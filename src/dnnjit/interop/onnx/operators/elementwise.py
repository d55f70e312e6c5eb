"""Element-wise operators."""

from collections.abc import Callable
from functools import reduce
from math import inf, log
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit import formulas as f
from dnnjit.core.dtypes import E4M3, E5M2, S4, U4, as_dtype
from dnnjit.formulas import X
from dnnjit.interop.onnx.model import element_type
from dnnjit.interop.onnx.rules import Call, Value, as_type, is_real, only, rule, scalar

_FAR = 2.0**27  # from here on, x^2 + 1 rounds to x^2 even in f64


def _with_sign(magnitude: dj.Expr) -> dj.Expr:
    return f.select(X < 0, -magnitude, magnitude)


def _arc(x: dj.Expr, excess: dj.Expr) -> dj.Expr:
    """log(1 + excess), which tends to log(2 x) before the square in `excess` overflows."""
    return f.select(x > _FAR, f.log(x) + log(2), f.log1p(excess))


_ROOT = f.exp(abs(X) * 0.5)  # e^|x| overflows before its half does
_HALF_EXP = _ROOT * 0.5 * _ROOT
_UNARY: dict[str, str | dj.Expr] = {
    **{name: name.lower() for name in ("Abs", "Neg", "Ceil", "Floor", "Round", "Sign", "Sqrt", "Reciprocal")},
    **{name: name.lower() for name in ("Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Mish", "HardSwish")},
    "Sigmoid": "logistic",
    "Softplus": "soft_relu",
    "Softsign": X / (1 + abs(X)),
    "Expm1": f.expm1(X),
    "Log1p": f.log1p(X),
    "Tan": f.sin(X) / f.cos(X),
    "Sinh": _with_sign(_HALF_EXP * -f.expm1(abs(X) * -2)),
    "Cosh": _HALF_EXP + 0.25 / _HALF_EXP,
    "Asinh": _with_sign(_arc(abs(X), abs(X) + X * X / (1 + f.sqrt(X * X + 1)))),
    "Acosh": _arc(X, X - 1 + f.sqrt(X - 1) * f.sqrt(X + 1)),
    "Atanh": _with_sign(f.log1p(2 * abs(X) / (1 - abs(X))) * 0.5),
    "com.microsoft.Gelu": "gelu_erf",
}


def _unary(algorithm: str | dj.Expr) -> Callable[..., Value]:
    return lambda node, x: dj.eltwise(x, algorithm)


def _number(node: Call, x: Value, other: Value) -> Any:
    """A real constant of one element as a number, where it has no say in the shape."""
    known = node.known(x)
    return float(known.item()) if known is not None and x.size == 1 and x.ndim <= other.ndim and is_real(x) else x


def _arithmetic(algorithm: str) -> Callable[..., Value]:
    def apply(node: Call, a: Value, b: Value) -> Value:
        if is_real(a):
            return dj.binary(a, _number(node, b, a), algorithm, out_dtype=a.dtype)
        # ONNX's integers wrap, where a store would saturate.
        exact = dj.binary(a, b, "trunc_div" if algorithm == "div" else algorithm, out_dtype="s64")
        return as_type(exact, a.dtype)

    return apply


def _binary(algorithm: str, dtype: str | None = None) -> Callable[..., Value]:
    return lambda node, a, b: dj.binary(a, b, algorithm, out_dtype=dtype)


def _variadic(algorithm: str) -> Callable[..., Value]:
    return lambda node, first, *rest: reduce(lambda a, b: dj.binary(a, b, algorithm), rest, first)


for _name, _algorithm in _UNARY.items():
    rule(_name)(_unary(_algorithm))
for _name in ("Add", "Sub", "Mul", "Div"):
    rule(_name)(_arithmetic(_name.lower()))
for _name in ("And", "Or", "Xor"):
    rule(_name)(_binary(f"logical_{_name.lower()}"))
    rule(f"Bitwise{_name}")(_binary(_name.lower()))
for _name, _test in dict(Equal="eq", Less="lt", Greater="gt", LessOrEqual="le", GreaterOrEqual="ge").items():
    rule(_name)(_binary(_test, "bool"))
for _name, _combination in dict(Min="min", Max="max", Sum="add").items():
    rule(_name)(_variadic(_combination))

rule("Mean")(lambda node, *terms: _variadic("add")(node, *terms) / len(terms))
rule("Identity")(lambda node, x: x)
rule("Not")(lambda node, x: np.logical_not(x))
rule("BitwiseNot")(lambda node, x: ~x)
rule("IsNaN")(lambda node, x: dj.binary(x, x, "ne", out_dtype="bool"))
rule("Where")(lambda node, condition, a, b: dj.select(condition, a, b))
rule("Mod")(lambda node, a, b, *, fmod=0: dj.binary(a, b, "fmod" if fmod else "mod"))
rule("BitShift")(lambda node, a, b, *, direction: dj.binary(a, b, {"LEFT": "shl", "RIGHT": "shr"}[direction]))
rule("PRelu")(lambda node, x, slope: dj.prelu(x, slope))
rule("Relu")(lambda node, x: dj.eltwise(x, "relu") if is_real(x) else dj.binary(x, 0, "max"))
rule("LeakyRelu")(lambda node, x, *, alpha=0.01: dj.eltwise(x, "relu", alpha))
rule("Elu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, "elu", alpha))
rule("Celu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, f.select(X > 0, X, f.expm1(X / alpha) * alpha)))
rule("ThresholdedRelu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, f.select(alpha < X, X, 0)))
rule("HardSigmoid")(lambda node, x, *, alpha=0.2, beta=0.5: dj.eltwise(x, "hardsigmoid", alpha, beta))
rule("Swish")(lambda node, x, *, alpha=1.0: dj.eltwise(x, "swish", alpha))
rule("com.microsoft.QuickGelu")(lambda node, x, *, alpha=1.702: dj.eltwise(x, "swish", alpha))
rule("com.microsoft.BiasGelu")(lambda node, x, bias: dj.eltwise(x + bias, "gelu_erf"))
rule("com.microsoft.FastGelu")(lambda node, x, bias=None: dj.eltwise(x if bias is None else x + bias, "gelu_tanh"))


@rule("Gelu")
def gelu(node: Call, x: Value, *, approximate: str = "none") -> Value:
    return dj.eltwise(x, {"none": "gelu_erf", "tanh": "gelu_tanh"}[approximate])


@rule("Selu")
def selu(node: Call, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return dj.eltwise(x, "elu", alpha, post_ops=[("mul", gamma)])


@rule("Shrink")
def shrink(node: Call, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return dj.eltwise(x, f.select(-lambd > X, X + bias, f.select(lambd < X, X - bias, 0)))


@rule("IsInf")
def is_infinite(node: Call, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below = f.select(f.equal(X, -inf), detect_negative, 0)
    return dj.eltwise(x, f.select(f.equal(X, inf), detect_positive, below), out_dtype="bool")


@rule("Pow")
def power(node: Call, x: Value, exponent: Value) -> Value:
    if not is_real(x):
        return as_type(dj.binary(x, exponent, "pow", out_dtype="f64" if is_real(exponent) else "s64"), x.dtype)
    exponent = _number(node, exponent, x)
    return x**exponent if isinstance(exponent, float) else dj.binary(x, exponent, "pow", out_dtype=x.dtype)


@rule("Clip")
def clip(node: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    for bound, algorithm in ((min, "max"), (max, "min")):
        if bound is not None:
            x = dj.binary(x, _number(node, bound, x), algorithm)
    return x


@rule("Dropout", static=("ratio", "training_mode"))
def dropout(node: Call, x: Value, ratio: Any = 0.5, training_mode: Any = False, *, seed: int = 0) -> Value:
    only("training_mode", bool(scalar(training_mode)) and (ratio is None or scalar(ratio) > 0), False)
    return x, dj.full(x.shape, True, out_dtype="bool" if node.opset >= 10 else x.dtype)


def saturated(x: Value, dtype: Any, saturate: int) -> Value:
    """Clamped to an 8-bit float's range, if that is asked for."""
    if not saturate or (target := as_dtype(dtype)) not in (E4M3, E5M2):
        return x
    return dj.eltwise(as_type(x, np.float32), "clip", -target.largest, target.largest)


def _cast(x: Value, dtype: Any, saturate: int) -> Value:
    if as_dtype(dtype) in (S4, U4) and is_real(x):  # out of range is undefined, and ONNX's reference gives 0
        low, high = as_dtype(dtype).limits
        x = dj.select((x > low - 1) & (x < high + 1), x, 0)
    return as_type(saturated(x, dtype, saturate), dtype)


rule("Cast")(lambda node, x, *, to, saturate=1, round_mode="up": _cast(x, element_type(to), saturate))
rule("CastLike")(lambda node, x, like, *, saturate=1, round_mode="up": _cast(x, like.dtype, saturate))
