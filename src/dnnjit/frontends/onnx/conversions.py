"""Changes of type, with ONNX Runtime's results."""

from collections.abc import Callable
from functools import wraps
from math import inf
from typing import TypeGuard

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import BOOL, E4M3, E5M2, F32, F64, S32, S64, DType, as_dtype
from dnnjit.expr.node import X
from dnnjit.expr.primitives import floor, select
from dnnjit.frontends.common.types import Maybe, Results
from dnnjit.frontends.onnx.rules import NodeInfo, as_type, is_float
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import DTypeLike

_HALF_AWAY = select(X < 0, -1, 1) * (floor(abs(X)) + select(abs(X) - floor(abs(X)) < 0.5, 0, 1))


def compute_type(x: Tracer) -> np.dtype:
    """The type of an operator's intermediate results, so that only its last step rounds or wraps."""
    return (S64 if not is_float(x) else F64 if x.dtype == np.float64 else F32).numpy


def widened(x: Tracer) -> Tracer:
    return as_type(x, compute_type(x))


def in_f32(function: Callable[..., Tracer | Results]) -> Callable[..., Tracer | Results]:
    """For a rule of several steps. It gets narrower floats as f32, and its results are rounded back once."""

    def is_narrow(x: Maybe) -> TypeGuard[Tracer]:
        return isinstance(x, Tracer) and is_float(x) and x.dtype.itemsize < F32.size

    @wraps(function)
    def apply(node: NodeInfo, *inputs: Maybe, **attributes: object) -> Tracer | Results:
        found = function(node, *(widened(x) if is_narrow(x) else x for x in inputs), **attributes)
        if (first := next(filter(is_narrow, inputs), None)) is None:
            return found
        if isinstance(found, Tracer):
            return as_type(found, first.dtype)
        return [as_type(y, first.dtype) if y is not None and is_float(y) else y for y in found]

    return apply


def saturated(x: Tracer, dtype: DTypeLike, saturate: int) -> Tracer:
    """Clamped to an 8-bit float's range, if that is asked for."""
    if not saturate or (target := as_dtype(dtype)) not in (E4M3, E5M2):
        return x
    return dj.eltwise(as_type(x, np.float32), "clip", -target.largest, target.largest)


def _to_integer(x: Tracer, target: DType) -> Tracer:
    """ONNX leaves a float out of range undefined. On x86 it becomes the least s32 or s64, and so does a NaN."""
    wide = S64 if target is S64 else S32
    value = select(-float(wide.limits[0]) > X, _HALF_AWAY if target.bits == 4 else X, -inf)
    return as_type(dj.cast(dj.eltwise(x, value, out_dtype=compute_type(x)), wide), target.numpy)


def converted(x: Tracer, dtype: DTypeLike, saturate: int = 1) -> Tracer:
    """As Cast does it. An integer keeps its low bits, and a narrow float is rounded from f32."""
    target = as_dtype(dtype)
    if x.dtype == target.numpy or target is BOOL:
        return as_type(x, target.numpy)
    if not target.is_float:
        return _to_integer(x, target) if is_float(x) else dj.cast(x, target)
    x = as_type(x, np.float32) if target.size < F32.size else x
    return as_type(saturated(x, target, saturate), target.numpy)
