"""Rules for sums, extremes, moments and norms."""

import math
from collections.abc import Callable
from functools import partial

from dnnjit.core.dtypes import F32, F64, S64
from dnnjit.frontends.common.types import Results
from dnnjit.frontends.pytorch.conversions import typed, widened
from dnnjit.frontends.pytorch.table import AtenCall, Dims, rule, scalars_as_vectors
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops import functions
from dnnjit.ops.functions import binary, eltwise, gather, reduce
from dnnjit.ops.options import as_axes

Search = Callable[..., Tracer]  # argmax or argmin


def _axes(x: Tracer, dim: Dims) -> Dims:
    """To PyTorch, an empty list means every axis, and a scalar has an axis 0."""
    return None if dim is None or dim == [] or not x.ndim else dim if isinstance(dim, int) else list(dim)


def _reduce(
    algorithm: str, c: AtenCall, x: Tracer, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tracer:
    x = x if dtype is None else typed(x, dtype)
    result = c.dtype if c.dtype.is_float else S64 if algorithm in ("sum", "mul") else None
    return reduce(x, algorithm, _axes(x, dim), keepdims=keepdim, out_dtype=result)


def _test(algorithm: str, c: AtenCall, x: Tracer, dim: Dims = None, keepdim: bool = False) -> Tracer:
    """Here alone, an empty list means no axis."""
    return typed(x, bool) if dim == [] else _reduce(algorithm, c, x, dim, keepdim)


rule("sum sum.dim_IntList")(partial(_reduce, "sum"))
rule("mean mean.dim")(partial(_reduce, "mean"))
rule("prod prod.dim_int")(partial(_reduce, "mul"))
rule("amax max")(partial(_reduce, "max"))
rule("amin min")(partial(_reduce, "min"))
rule("any any.dim any.dims")(partial(_test, "any"))
rule("all all.dim all.dims")(partial(_test, "all"))


@rule("cumsum")
@scalars_as_vectors
def _cumsum(c: AtenCall, x: Tracer, dim: int, dtype: object = None) -> Tracer:
    return functions.cumsum(typed(x, c.dtype), dim, out_dtype=F64 if c.dtype is F32 else None)


def _position(find: Search, c: AtenCall, x: Tracer, dim: int | None = None, keepdim: bool = False) -> Tracer:
    return find(x, dim, keepdims=keepdim)


def _extreme(find: Search, c: AtenCall, x: Tracer, dim: int, keepdim: bool = False) -> Results:
    where = find(x, dim, keepdims=True)
    return tuple(each if keepdim else each.squeeze(dim) for each in (gather(x, where, dim, along=True), where))


for _name, _find in (("max", functions.argmax), ("min", functions.argmin)):
    rule(f"arg{_name}")(scalars_as_vectors(partial(_position, _find)))
    rule(f"{_name}.dim")(scalars_as_vectors(partial(_extreme, _find)))


def _moments(
    name: str, c: AtenCall, x: Tracer, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tracer | Results:
    """In f64 as in eager, where no f32's square overflows. An f64 is shifted by its first element instead."""
    dims, axes, origin = _axes(x, dim), as_axes(_axes(x, dim), x.ndim), None
    if x.view.dtype is F64 and x.size:
        origin = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    x, count = typed(x, F64) if origin is None else x - origin, math.prod(x.shape[axis] for axis in axes)
    mean = x.mean(dims, keepdims=True) if origin is None else (x * (1 / count)).sum(dims, keepdims=True)
    freedom = max(count - (1 if correction is None else correction), 0)
    variance = reduce(eltwise(x - mean, "square"), "sum", dims, keepdims=keepdim) / float(freedom)
    spread = eltwise(variance, "sqrt") if name.startswith("std") else variance
    if not name.endswith("mean"):
        return spread
    return spread, (mean if origin is None else mean + origin).reshape(spread.shape)


for _name in ("var", "std", "var_mean", "std_mean"):
    rule(f"{_name}.correction")(partial(_moments, _name))


@rule("linalg_vector_norm norm.ScalarOpt_dim")
def _norm(
    c: AtenCall, x: Tracer, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tracer:
    x, ord, axes = typed(x, c.dtype), 2 if ord is None else ord, _axes(x, dim)
    if ord == 0:
        return _reduce("sum", c, binary(x, 0, "ne"), dim, keepdim)
    if math.isinf(ord) or all(x.shape[axis] == 1 for axis in as_axes(axes, x.ndim)):
        return _reduce("max" if ord > 0 else "min", c, abs(x), dim, keepdim)
    if ord >= 1:
        return reduce(x, "norm_lp_sum", axes, keepdims=keepdim, p=ord)
    total = reduce(eltwise(abs(widened(x)), "pow", 1.0, ord), "sum", axes, keepdims=keepdim)
    return eltwise(total, "pow", 1.0, 1 / ord)
