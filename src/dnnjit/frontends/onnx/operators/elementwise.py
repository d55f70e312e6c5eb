"""Element-wise operators."""

from collections.abc import Callable
from functools import reduce
from math import inf, isnan, log, nan
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit import formulas as f
from dnnjit.core.dtypes import BF16, F16, F32, as_dtype
from dnnjit.expr.activations import ACTIVATIONS, parameters
from dnnjit.formulas import X
from dnnjit.frontends.common.types import Maybe, Value
from dnnjit.frontends.onnx.conversions import converted, in_f32
from dnnjit.frontends.onnx.model import element_type
from dnnjit.frontends.onnx.rules import INTERNAL, NodeInfo, Static, as_type, is_float, only, rule, scalar
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.indexing import refuse_if

_FAR = 2.0**27  # from here on, x^2 + 1 rounds to x^2 even in f64


def _with_sign(magnitude: dj.Expr) -> dj.Expr:
    return f.select(X < 0, -magnitude, magnitude)


def _arc(x: dj.Expr, excess: dj.Expr) -> dj.Expr:
    """log(1 + excess), which tends to log(2 x) before the square in `excess` overflows."""
    return f.select(x > _FAR, f.log(x) + log(2), f.log1p(excess))


def _gated(name: str, alpha: float | None = None, beta: float | None = None) -> dj.Expr:
    """An activation that multiplies an infinity by 0 is NaN there in ONNX. dnnjit's own give their limit."""
    value = ACTIVATIONS[name].build(X, **parameters(name, alpha, beta))
    return f.select(-inf < (X if alpha is None or alpha > 0 else X * float(np.sign(alpha))), value, nan)


_ROOT = f.exp(abs(X) * 0.5)  # e^|x| overflows before its half does
_HALF_EXP = _ROOT * 0.5 * _ROOT
_UNARY: dict[str, str | dj.Expr] = {
    **{name: name.lower() for name in ("Ceil", "Floor", "Round", "Sqrt", "Reciprocal")},
    **{name: name.lower() for name in ("Exp", "Log", "Sin", "Cos", "Tanh")},
    **{name: _gated(name.lower()) for name in ("Mish", "HardSwish")},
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
    "com.microsoft.Gelu": _gated("gelu_erf"),
}
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}
_WRAPPING: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "mod": np.mod, "fmod": np.fmod}


def _unary(algorithm: str | dj.Expr) -> Callable[..., Tracer]:
    return lambda node, x: dj.eltwise(x, algorithm)


def _number(node: NodeInfo, x: Value, other: Tracer) -> Value:
    """A float constant of one element as a number, where it does not affect the result's shape."""
    if isinstance(x, Tracer) and (known := node.known(x)) is not None and x.size == 1:
        return float(known.item()) if x.ndim <= other.ndim and is_float(x) else x
    return x


def arithmetic(node: NodeInfo, a: Tracer, b: Tracer, algorithm: str) -> Tracer:
    """Integers wrap, and their division by zero is an error."""
    if is_float(a):
        return dj.binary(a, _number(node, b, a), algorithm, out_dtype=a.dtype)
    if algorithm in ("div", "mod", "fmod") and a.size and ((known := node.known(b)) is None or not known.all()):
        refuse_if(b == 0, "an integer is divided by zero")
    if algorithm in _WRAPPING:
        return _WRAPPING[algorithm](a, b)
    return as_type(dj.binary(a, b, "trunc_div", out_dtype="s64"), a.dtype)


def _arithmetic(algorithm: str) -> Callable[..., Tracer]:
    return lambda node, a, b: arithmetic(node, a, b, algorithm)


def _binary(algorithm: str, dtype: str | None = None) -> Callable[..., Tracer]:
    return lambda node, a, b: dj.binary(a, b, algorithm, out_dtype=dtype)


def _variadic(algorithm: str) -> Callable[..., Tracer]:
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
for _name in ("Min", "Max"):
    rule(_name)(_variadic(_name.lower()))

rule("Abs")(lambda node, x: abs(x))
rule("Neg")(lambda node, x: -x)
rule("Sum")(in_f32(_variadic("add")))
rule("Mean")(in_f32(lambda node, *terms: _variadic("add")(node, *terms) / len(terms)))
rule("Erf")(lambda node, x: converted(dj.eltwise(x if is_float(x) else as_type(x, np.float32), "erf"), x.dtype))
rule("Identity")(lambda node, x: x)
rule("Not")(lambda node, x: np.logical_not(x))
rule("BitwiseNot")(lambda node, x: ~x)
rule("IsNaN")(lambda node, x: dj.binary(x, x, "ne", out_dtype="bool"))
rule("Where")(lambda node, condition, a, b: dj.select(condition, a, b))
rule("BitShift")(lambda node, a, b, *, direction: dj.binary(a, b, {"LEFT": "shl", "RIGHT": "shr"}[direction]))
rule("Mod")(lambda node, a, b, *, fmod=0: arithmetic(node, a, b, "fmod" if fmod else "mod"))
rule("Gelu")(lambda node, x, *, approximate="none": dj.eltwise(x, _gated(_GELUS[approximate])))
rule("Relu")(lambda node, x: dj.eltwise(x, "relu") if is_float(x) else dj.binary(x, 0, "max"))
rule("Elu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, "elu", alpha))
rule("Celu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, f.select(X > 0, X, f.expm1(X / alpha) * alpha)))
rule("ThresholdedRelu")(lambda node, x, *, alpha=1.0: dj.eltwise(x, f.select(alpha < X, X, 0)))
rule("Swish")(lambda node, x, *, alpha=1.0: dj.eltwise(x, _gated("swish", alpha)))
rule("com.microsoft.QuickGelu")(lambda node, x, *, alpha=1.702: dj.eltwise(x, _gated("swish", alpha)))
rule("com.microsoft.BiasGelu")(in_f32(lambda node, x, bias: dj.eltwise(x + bias, _gated("gelu_erf"))))


@rule("LeakyRelu")
def leaky_relu(node: NodeInfo, x: Tracer, *, alpha: float = 0.01) -> Tracer:
    return dj.eltwise(x, "relu", alpha) if alpha else dj.eltwise(x, _gated("relu"))


@rule("HardSigmoid")
def hard_sigmoid(node: NodeInfo, x: Tracer, *, alpha: float = 0.2, beta: float = 0.5) -> Tracer:
    return dj.eltwise(x, "hardsigmoid", alpha, beta) if alpha else dj.eltwise(x, _gated("hardsigmoid", alpha, beta))


@rule("com.microsoft.FastGelu")
@in_f32
def fast_gelu(node: NodeInfo, x: Tracer, bias: Maybe = None) -> Tracer:
    return dj.eltwise(x if bias is None else x + bias, _gated("gelu_tanh"))


@rule(f"{INTERNAL}SpelledGelu")
def spelled_gelu(node: NodeInfo, x: Tracer, *, halves_last: bool) -> Tracer:
    """As its primitives give it, 2 x may overflow before it is halved."""
    value = _gated("gelu_erf")
    return dj.eltwise(x, f.select(as_dtype(x.dtype).largest / 2 < X, inf, value) if halves_last else value)


@rule("Sign")
def sign(node: NodeInfo, x: Tracer) -> Tracer:
    """ONNX Runtime keeps a NaN only in f32 and f64."""
    is_narrow = is_float(x) and x.dtype.itemsize < 4
    return dj.eltwise(x, f.select(X > 0, 1, f.select(X < 0, -1, 0)) if is_narrow else "sign")


@rule("PRelu")
def prelu(node: NodeInfo, x: Tracer, slope: Tracer) -> Tracer:
    return dj.prelu(x, slope) if is_float(x) else dj.select(x < 0, arithmetic(node, x, slope, "mul"), x)


@rule("Selu")
def selu(node: NodeInfo, x: Tracer, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tracer:
    return dj.eltwise(x, "elu", alpha, post_ops=[("mul", gamma)])


@rule("Shrink")
def shrink(node: NodeInfo, x: Tracer, *, bias: float = 0.0, lambd: float = 0.5) -> Tracer:
    value = f.select(-lambd > X, X + bias, f.select(lambd < X, X - bias, 0))
    return converted(dj.eltwise(x if is_float(x) else as_type(x, np.float32), value), x.dtype)


@rule("IsInf")
def is_infinite(node: NodeInfo, x: Tracer, *, detect_negative: int = 1, detect_positive: int = 1) -> Tracer:
    below = f.select(f.equal(X, -inf), detect_negative, 0)
    return dj.eltwise(x, f.select(f.equal(X, inf), detect_positive, below), out_dtype="bool")


@rule("Pow")
def power(node: NodeInfo, x: Tracer, exponent: Tracer) -> Tracer:
    if not is_float(x):
        return converted(dj.binary(x, exponent, "pow", out_dtype="f64" if is_float(exponent) else "s64"), x.dtype)
    if isinstance(p := _number(node, exponent, x), float) and not isnan(p):
        return dj.eltwise(x, "pow", 1.0, p)
    return dj.binary(x, p, "pow", out_dtype=x.dtype)


@rule("Clip")
def clip(node: NodeInfo, x: Tracer, min: Value | None = None, max: Value | None = None) -> Tracer:
    """A bound that is left out is the last finite number of the type it is computed in. One that is NaN is ignored."""
    dtype = as_dtype(x.dtype)
    limited = F32 if node.opset < (12 if dtype is F16 else 11) or dtype is BF16 else dtype
    ends = (-limited.largest, limited.largest) if dtype.is_float else (None, None)
    for bound, end, algorithm in zip((min, max), ends, ("max", "min")):
        bound = end if bound is None else _number(node, bound, x)
        if isinstance(bound, Tracer) and dtype.is_float:
            x = dj.select(x < bound if algorithm == "max" else bound < x, bound, x)
        elif isinstance(bound, Tracer) or (bound is not None and not isnan(bound)):
            x = dj.binary(x, bound, algorithm)
    return x


@rule("Dropout", static=("ratio", "training_mode"))
def dropout(
    node: NodeInfo, x: Tracer, ratio: Static | None = 0.5, training_mode: Static = False, *, seed: int = 0
) -> list[Tracer]:
    only("training_mode", bool(scalar(training_mode)) and (ratio is None or scalar(ratio) > 0), False)
    return [x, dj.full(x.shape, True, out_dtype="bool" if node.opset >= 10 else x.dtype)]


rule("Cast")(lambda node, x, *, to, saturate=1, round_mode="up": converted(x, element_type(to), saturate))
rule("CastLike")(lambda node, x, like, *, saturate=1, round_mode="up": converted(x, like.dtype, saturate))
