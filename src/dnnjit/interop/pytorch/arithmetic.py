"""Rules for element-wise operators and reductions, with PyTorch's promotion of types."""

import math
from functools import partial
from typing import Any

import torch

from dnnjit.api import tensors
from dnnjit.api.backward import elementwise as backward
from dnnjit.api.elementwise import binary, eltwise, select
from dnnjit.api.indexing import gather
from dnnjit.api.movement import reduce
from dnnjit.api.random import dropout
from dnnjit.api.tracing.values import Tracer
from dnnjit.core.dtypes import BOOL, F32, F64, S64, DType
from dnnjit.core.errors import Unimplemented
from dnnjit.expr import functions
from dnnjit.expr.node import X
from dnnjit.interop.pytorch.table import RANDOM, Call, rule, typed
from dnnjit.ops.operands import float_precision


def _operand(x: Any, dtype: DType) -> Any:
    """For arithmetic whose result has `dtype`. Integers work in s64 and are then cut, so that they wrap around."""
    if not isinstance(x, Tracer):
        return float(x) if dtype.is_float else int(x)
    if not dtype.is_float:
        return typed(x, S64)
    is_held = x.view.dtype.is_float and (x.view.dtype is F64) == (dtype is F64)
    return x if is_held else typed(x, float_precision(dtype))


def _binary(algorithm: str, c: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    b = b if alpha == 1 else _binary("mul", c, b, alpha)
    if c.dtype is BOOL and algorithm in ("and", "or", "xor") and isinstance(b, Tracer):
        return binary(a, b, f"logical_{algorithm}")
    return binary(_operand(a, c.dtype), _operand(b, c.dtype), algorithm, out_dtype=c.dtype if c.dtype.is_float else S64)


def _compare(algorithm: str, c: Call, a: Any, b: Any) -> Any:
    """Both sides are first rounded to their common type."""
    examples = [arg.meta["val"] if isinstance(x, Tracer) else x for arg, x in zip(c.node.args, (a, b))]
    stand_ins = [torch.empty((1,) * min(x.ndim, 1), dtype=x.dtype) if torch.is_tensor(x) else x for x in examples]
    common = torch.result_type(*stand_ins)
    b = typed(b, common) if isinstance(b, Tracer) else torch.tensor(b, dtype=_holding(b)).to(common).item()
    return binary(typed(a, common), int(b) if isinstance(b, bool) else b, algorithm, out_dtype=BOOL)


def _holding(number: Any) -> Any:
    return torch.float64 if isinstance(number, float) else torch.int64


for _name, _algorithm in {
    **{name: name for name in ("add", "sub", "mul", "div", "fmod")},
    "remainder": "mod",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
}.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_binary, _algorithm))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _name))
for _name in ("logical_and", "logical_or", "logical_xor"):
    rule(_name)(partial(lambda algorithm, c, a, b: binary(typed(a, BOOL), typed(b, BOOL), algorithm), _name))
rule("maximum")(partial(_binary, "max"))
rule("minimum")(partial(_binary, "min"))
rule("floor_divide")(partial(_binary, "floor_div"))
rule("pow.Tensor_Tensor pow.Scalar")(partial(_binary, "pow"))
rule("rsub.Tensor rsub.Scalar")(lambda c, a, b, alpha=1: _binary("sub", c, b, a, alpha=alpha))
rule("logical_not")(lambda c, x: binary(x, 0, "eq", out_dtype=BOOL))
rule("bitwise_not")(lambda c, x: ~x)
rule("isnan")(lambda c, x: x != x)
rule("isinf")(lambda c, x: abs(_operand(x, float_precision(x.view.dtype))) == math.inf)


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(c: Call, a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    return _binary(f"{rounding_mode}_div" if rounding_mode else "div", c, a, b)


@rule("pow.Tensor_Scalar")
def _power(c: Call, x: Any, exponent: Any) -> Any:
    if root := {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent):  # as in PyTorch; they differ from pow at -inf and -0
        return _unary(root, c, x)
    return _unary("pow", c, x, 1.0, float(exponent)) if c.dtype.is_float else _binary("pow", c, x, exponent)


@rule("where.self")
def _where(c: Call, condition: Any, a: Any, b: Any) -> Any:
    a, b = (typed(x, c.dtype) if isinstance(x, Tracer) else _operand(x, c.dtype) for x in (a, b))
    return select(condition, a, b, out_dtype=c.dtype)


rule("masked_fill.Scalar masked_fill.Tensor")(lambda c, x, mask, value: _where(c, mask, value, x))


@rule("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def _clamp(c: Call, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _binary("max", c, x, min)
    return x if max is None else _binary("min", c, x, max)


rule("clamp_max clamp_max.Tensor")(lambda c, x, max: _clamp(c, x, None, max))
rule("hardtanh")(lambda c, x, min_val=-1, max_val=1: _clamp(c, x, min_val, max_val))


def _unary(algorithm: Any, c: Call, x: Any, *parameters: float) -> Any:
    return eltwise(_operand(x, c.dtype), algorithm, *parameters, out_dtype=c.dtype if c.dtype.is_float else S64)


_SAME_NAME = "abs ceil cos erf exp floor hardsigmoid hardswish log mish neg reciprocal round rsqrt sin sqrt tanh trunc"
for _name, _formula in {
    **{name: name for name in _SAME_NAME.split()},
    "sigmoid": "logistic",
    "silu": "swish",
    "expm1": functions.expm1(X),
    "log1p": functions.log1p(X),
    "log2": functions.log(X) * math.log2(math.e),
    "log10": functions.log(X) * math.log10(math.e),
}.items():
    rule(_name)(partial(_unary, _formula))

_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}
rule("relu")(lambda c, x: _unary("relu", c, x) if c.dtype.is_float else _binary("max", c, x, 0))
rule("sign sgn")(lambda c, x: select(x > 0, 1, select(x < 0, -1, 0, out_dtype=F32), out_dtype=F32))
rule("gelu")(lambda c, x, approximate="none": _unary(_GELUS[approximate], c, x))
rule("leaky_relu")(lambda c, x, negative_slope=0.01: _unary("relu", c, x, negative_slope))
rule("gelu_backward")(lambda c, dy, x, approximate="none": backward.eltwise(dy, x, _GELUS[approximate]))
rule("silu_backward")(lambda c, dy, x: backward.eltwise(dy, x, "swish"))
rule("mish_backward")(lambda c, dy, x: backward.eltwise(dy, x, "mish"))
rule("tanh_backward")(lambda c, dy, y: backward.eltwise(dy, y, "tanh", use_dst=True))
rule("sigmoid_backward")(lambda c, dy, y: backward.eltwise(dy, y, "logistic", use_dst=True))
rule("threshold_backward")(lambda c, dy, x, threshold: select(x <= threshold, 0.0, dy))
rule("native_dropout_backward")(lambda c, dy, mask, scale: select(mask, dy * scale, 0.0))


@rule("native_dropout", RANDOM)
def _dropout(c: Call, x: Any, p: float, train: bool | None) -> Any:
    return dropout(x, 0.0 if train is False else p, seed=c.seed(), return_mask=True)


def _axes(x: Any, dim: Any) -> Any:
    """To PyTorch, an empty list means every axis, and a scalar has an axis 0."""
    return None if dim is None or dim == [] or not x.ndim else dim if isinstance(dim, int) else list(dim)


def _reduce(algorithm: str, c: Call, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x if dtype is None else typed(x, dtype)
    if algorithm in ("sum", "mul") and not c.dtype.is_float:
        x = typed(x, S64)
    return reduce(x, algorithm, _axes(x, dim), keepdims=keepdim, out_dtype=c.dtype if c.dtype.is_float else None)


rule("sum sum.dim_IntList")(partial(_reduce, "sum"))
rule("mean mean.dim")(partial(_reduce, "mean"))
rule("prod prod.dim_int")(partial(_reduce, "mul"))
rule("amax max")(partial(_reduce, "max"))
rule("amin min")(partial(_reduce, "min"))
rule("any any.dim")(partial(_reduce, "any"))
rule("all all.dim")(partial(_reduce, "all"))
rule("argmax")(lambda c, x, dim=None, keepdim=False: tensors.argmax(x, dim, keepdims=keepdim))
rule("argmin")(lambda c, x, dim=None, keepdim=False: tensors.argmin(x, dim, keepdims=keepdim))
rule("cumsum")(lambda c, x, dim, dtype=None: tensors.cumsum(typed(x, c.dtype), dim))


def _extreme(find: Any, c: Call, x: Any, dim: int, keepdim: bool = False) -> Any:
    where = find(x, dim, keepdims=True)
    return [each if keepdim else each.squeeze(dim) for each in (gather(x, where, dim, along=True), where)]


rule("max.dim")(partial(_extreme, tensors.argmax))
rule("min.dim")(partial(_extreme, tensors.argmin))


@rule("var_mean.correction")
def _variance_and_mean(c: Call, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    x, axes = typed(x, float_precision(c.dtype)), _axes(x, dim)
    mean = x.mean(axes, keepdims=True)
    freedom = max(x.size // max(mean.size, 1) - (1 if correction is None else correction), 0)
    variance = eltwise(x - mean, "square").sum(axes, keepdims=keepdim) / float(freedom)
    return variance, mean.reshape(variance.shape)


rule("var.correction")(lambda *arguments, **options: _variance_and_mean(*arguments, **options)[0])


@rule("linalg_vector_norm")
def _norm(c: Call, x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = typed(x, c.dtype)
    if math.isinf(ord):
        return _reduce("max" if ord > 0 else "min", c, abs(x), dim, keepdim)
    if ord < 1:
        raise Unimplemented(f"ord is {ord}, and dnnjit's norms start at 1")
    return reduce(x, "norm_lp_sum", _axes(x, dim), keepdims=keepdim, p=ord)
