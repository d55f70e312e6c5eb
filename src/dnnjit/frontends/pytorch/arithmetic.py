"""Rules for element-wise operators, with PyTorch's promotion of types."""

import math
from functools import partial
from typing import Any

import torch

from dnnjit import backward
from dnnjit.core.dtypes import BOOL, F32, S8, S64, DType, as_dtype
from dnnjit.core.errors import Unimplemented
from dnnjit.core.view import View
from dnnjit.expr import functions
from dnnjit.expr.node import Expr, X
from dnnjit.expr.primitives import fma
from dnnjit.frontends.common.types import Value
from dnnjit.frontends.pytorch.conversions import fitted, typed, widened
from dnnjit.frontends.pytorch.table import AtenCall, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.base import Typed
from dnnjit.ops.functions import binary, eltwise, select
from dnnjit.ops.indexing import refuse_if
from dnnjit.ops.operands import Array, Trace, broadcast_shape, float_precision, result_type
from dnnjit.ops.output import Output, order_like

_DIVISIONS = ("floor_div", "trunc_div", "mod", "fmod")
_SCALINGS = ("mul", "div", "floor_div", "trunc_div")  # in a 16-bit float, these keep a scalar on their right in f32


def _operand(x: Value, dtype: DType) -> Value:
    """Converted to the result's type, unless that holds it. Integers are computed in s64, and wrap when stored."""
    if not dtype.is_float:
        return typed(typed(x, dtype), S64)
    is_held = isinstance(x, Tracer) and x.view.dtype.is_float and x.view.dtype.bits == 16 and dtype is F32
    return x if is_held else typed(x, dtype)


def _is_scalar(x: Value) -> bool:
    return not isinstance(x, Tracer) or x.size == 1


def _binary(algorithm: str, c: AtenCall, a: Value, b: Value) -> Tracer:
    if c.dtype is BOOL and algorithm in ("and", "or", "xor") and isinstance(b, Tracer):
        return binary(a, b, f"logical_{algorithm}")
    if not c.dtype.is_float:
        a, b = _operand(a, c.dtype), _operand(b, c.dtype)
        if algorithm in _DIVISIONS and (isinstance(b, Tracer) or not b) and (not isinstance(a, Tracer) or a.size):
            refuse_if(b == 0, "ZeroDivisionError: an integer is divided by zero")
        return binary(a, b, algorithm, out_dtype=S64)
    compute_type = float_precision(c.dtype) if algorithm in _SCALINGS and _is_scalar(b) else c.dtype
    a, b = _operand(a, c.dtype), _operand(b, compute_type)
    if algorithm == "trunc_div":
        return eltwise(binary(a, b, "div", out_dtype=compute_type), "trunc")
    if algorithm == "floor_div":
        return _floored_quotient(a, b, compute_type)
    if algorithm == "mod":  # unlike Python's, a zero has the sign of the dividend
        rest, is_above = _remainder(a, b, compute_type)
        return select(is_above, binary(rest, b, "add", out_dtype=compute_type), rest, out_dtype=compute_type)
    return binary(a, b, algorithm, out_dtype=c.dtype)


def _remainder(a: Value, b: Value, compute_type: DType) -> tuple[Tracer, Tracer]:
    """The remainder of the truncated quotient, and whether that quotient is above the floored one."""
    rest, compare = binary(a, b, "fmod", out_dtype=compute_type), partial(binary, out_dtype=BOOL)
    return rest, compare(rest, 0, "ne") & (compare(rest, 0, "lt") ^ compare(b, 0, "lt"))


def _floored_quotient(a: Value, b: Value, compute_type: DType) -> Tracer:
    """Python's algorithm, with each step rounded: subtract the remainder, divide, and correct the rounding."""
    step, compare = partial(binary, out_dtype=compute_type), partial(binary, out_dtype=BOOL)
    (rest, is_above), plain = _remainder(a, b, compute_type), step(a, b, "div")
    quotient = step(step(step(a, rest, "sub"), b, "div"), is_above, "sub")
    whole = eltwise(quotient, "floor")
    whole = step(whole, compare(step(quotient, whole, "sub"), 0.5, "gt"), "add")
    return select(compare(b, 0, "eq"), plain, select(compare(quotient, 0, "eq"), step(plain, 0.0, "mul"), whole))


def scaled(c: AtenCall, x: Value, alpha: float) -> Value:
    """x * alpha, for a sum that rounds or wraps only afterwards."""
    if alpha == 1:
        return x
    compute_type = float_precision(c.dtype) if c.dtype.is_float else S64
    return binary(_operand(x, c.dtype), typed(alpha, c.dtype), "mul", out_dtype=compute_type)


class _MultiplyAdd(Typed):
    """a + alpha b. As in eager, the product is not rounded where the processor has fused multiply-add."""

    name = "multiply_add"

    a: Array
    b: Array
    alpha: Array

    def lower(self, t: Trace, output: Output) -> View:
        a, b, alpha = t.operand("a", self.a), t.operand("b", self.b), t.operand("alpha", self.alpha)
        shape = broadcast_shape(("a", a.shape), ("b", b.shape))
        view = output.view(shape, result_type(a, b), order_like(a if a.shape else b, len(shape)))
        t.map(shape, output.stores(t, fma(b.value, alpha.value, a.value), view))
        return view


def _sum(algorithm: str, c: AtenCall, a: Value, b: Value, alpha: float = 1) -> Tracer:
    if alpha == 1 or not c.dtype.is_float:
        return _binary(algorithm, c, a, scaled(c, b, alpha))
    factor = typed(alpha if algorithm == "add" else -alpha, c.dtype)
    return _MultiplyAdd(_operand(a, c.dtype), _operand(b, c.dtype), factor, out_dtype=c.dtype)()


def _compare(algorithm: str, c: AtenCall, a: Value, b: Value) -> Tracer:
    """Both sides are first converted to their common type."""
    examples: list[Any] = [arg.meta["val"] if isinstance(x, Tracer) else x for arg, x in zip(c.node.args, (a, b))]
    proxies = [torch.empty((1,) * min(x.ndim, 1), dtype=x.dtype) if torch.is_tensor(x) else x for x in examples]
    common = as_dtype(torch.result_type(*proxies))
    return binary(typed(a, common), typed(b, common), algorithm, out_dtype=BOOL)


_BITWISE = {f"bitwise_{name}": name for name in ("and", "or", "xor")}
for _name, _algorithm in {"mul": "mul", "div": "div", "fmod": "fmod", "remainder": "mod", **_BITWISE}.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_binary, _algorithm))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _name))
for _name in ("logical_and", "logical_or", "logical_xor"):
    rule(_name)(partial(lambda algorithm, c, a, b: binary(typed(a, BOOL), typed(b, BOOL), algorithm), _name))
rule("add.Tensor add.Scalar")(partial(_sum, "add"))
rule("sub.Tensor sub.Scalar")(partial(_sum, "sub"))
rule("true_divide.Tensor")(partial(_binary, "div"))
rule("maximum")(partial(_binary, "max"))
rule("minimum")(partial(_binary, "min"))
rule("floor_divide")(partial(_binary, "floor_div"))
rule("pow.Tensor_Tensor pow.Scalar")(partial(_binary, "pow"))
rule("rsub.Tensor rsub.Scalar")(lambda c, a, b, alpha=1: _sum("sub", c, b, a, alpha))
rule("logical_not")(lambda c, x: binary(x, 0, "eq", out_dtype=BOOL))
rule("bitwise_not")(lambda c, x: ~x)
rule("isnan")(lambda c, x: x != x)
rule("isinf")(lambda c, x: abs(widened(x)) == math.inf)
rule("isposinf")(lambda c, x: widened(x) == math.inf)
rule("isneginf")(lambda c, x: widened(x) == -math.inf)


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(c: AtenCall, a: Value, b: Value, *, rounding_mode: str | None) -> Tracer:
    return _binary(f"{rounding_mode}_div" if rounding_mode else "div", c, a, b)


@rule("pow.Tensor_Scalar")
def _power(c: AtenCall, x: Tracer, exponent: float) -> Tracer:
    if not c.dtype.is_float and exponent < 0:
        raise Unimplemented("an integer has a negative exponent, which PyTorch refuses")
    if root := {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent):  # as in PyTorch; they differ from pow at -inf and -0
        return _unary(root, c, x)
    return _unary("pow", c, x, 1.0, typed(exponent, c.dtype)) if c.dtype.is_float else _binary("pow", c, x, exponent)


@rule("where.self")
def _where(c: AtenCall, condition: Tracer, a: Value, b: Value) -> Tracer:
    return select(condition, typed(a, c.dtype), typed(b, c.dtype), out_dtype=c.dtype)


rule("masked_fill.Scalar masked_fill.Tensor")(lambda c, x, mask, value: _where(c, mask, fitted(value, c.dtype), x))


@rule("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def _clamp(c: AtenCall, x: Tracer, min: Value | None = None, max: Value | None = None) -> Tracer:
    x = x if min is None else _binary("max", c, x, fitted(min, c.dtype))
    return x if max is None else _binary("min", c, x, fitted(max, c.dtype))


rule("clamp_max clamp_max.Tensor")(lambda c, x, max: _clamp(c, x, None, max))
rule("hardtanh")(lambda c, x, min_val=-1, max_val=1: _clamp(c, x, min_val, max_val))


def _unary(algorithm: str | Expr, c: AtenCall, x: Tracer, *parameters: float) -> Tracer:
    return eltwise(_operand(x, c.dtype), algorithm, *parameters, out_dtype=c.dtype if c.dtype.is_float else S64)


_SAME_NAME = """
    abs ceil cos erf exp floor hardsigmoid hardswish log log10 log2 mish neg reciprocal round rsqrt sin sqrt tanh trunc
"""
for _name in _SAME_NAME.split():
    rule(_name)(partial(_unary, _name))
rule("sigmoid")(partial(_unary, "logistic"))
rule("silu")(partial(_unary, "swish"))
rule("expm1")(partial(_unary, functions.expm1(X)))
rule("log1p")(partial(_unary, functions.log1p(X)))

_SIXTH = typed(1 / 6, F32)  # eager's slope is an f32, even for an f64
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}
rule("relu")(lambda c, x: _unary("relu", c, x) if c.dtype.is_float else _binary("max", c, x, 0))
rule("sign sgn")(lambda c, x: binary(x, 0, "gt", out_dtype=S8) - binary(x, 0, "lt", out_dtype=S8))
rule("gelu")(lambda c, x, approximate="none": _unary(_GELUS[approximate], c, x))
rule("leaky_relu")(lambda c, x, negative_slope=0.01: _unary("relu", c, x, negative_slope))
rule("gelu_backward")(lambda c, dy, x, approximate="none": backward.eltwise(dy, x, _GELUS[approximate]))
rule("silu_backward")(lambda c, dy, x: backward.eltwise(dy, x, "swish"))
rule("mish_backward")(lambda c, dy, x: backward.eltwise(dy, x, "mish"))
rule("tanh_backward")(lambda c, dy, y: backward.eltwise(dy, y, "tanh", use_dst=True))
rule("sigmoid_backward")(lambda c, dy, y: backward.eltwise(dy, y, "logistic", use_dst=True))
rule("hardsigmoid_backward")(lambda c, dy, x: select(abs(x) < 3, widened(dy) * _SIXTH, 0.0))
rule("threshold_backward")(lambda c, dy, x, threshold: select(widened(x) <= threshold, 0.0, dy))
