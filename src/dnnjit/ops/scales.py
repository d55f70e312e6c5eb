"""Scales and zero points that are computed from the values that they will serve."""

import math
from collections.abc import Callable
from dataclasses import replace

from dnnjit.core.dtypes import BOOL, E8M0, F32, F64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.functions import binade
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import at_least, at_most, equal, rint, select
from dnnjit.expr.rounding import INFINITY, nearest, saturated
from dnnjit.ir.epilogue import Epilogue, reduced
from dnnjit.ir.families import Nest
from dnnjit.ops.groups import Grouping
from dnnjit.ops.operands import Quantized, Trace, float_precision, group_lengths, stored_types
from dnnjit.ops.options import as_group, describe

Rounding = Callable[[Expr], Expr]


def check_narrow(name: str, dtype: DType) -> None:
    if dtype.bits > 8 or dtype in (BOOL, E8M0):
        raise InvalidArguments(f"{name} is {dtype}; scales are computed for s8, u8, s4, u4, f8 and f4 values")


def largest_finite(x: Expr) -> Expr:
    return reduced("max_skipping_nan", select(abs(x) < INFINITY, abs(x), 0))


def _span(x: Expr, dtype: DType, centred: bool) -> tuple[Expr, Expr, Expr | None]:
    """How far a group's values reach, the scale that fits that to the type, and the least of them if it counts."""
    if not centred:
        low, high = at_most(reduced("min", x), 0), at_least(reduced("max", x), 0)
        steps, reach = float(2**dtype.bits - 1), high - low
        ideal = select(reach < INFINITY, reach / steps, high / steps - low / steps)
        return select(reach < INFINITY, reach, ideal), ideal, low
    # A type that has a NaN keeps it in its place. In any other, only the scale can tell of it.
    reach = largest_finite(x) if dtype.is_float and dtype.specials != "none" else reduced("max", abs(x))
    return reach, reach / dtype.largest, None


def representable(reach: Expr, ideal: Expr, dtype: DType, compute_type: DType) -> Expr:
    """The scale as its type holds it: never 0, infinite or an f32 subnormal. It is 1 for zeros, and NaN for NaN."""
    holder = compute_type if dtype in (F64, E8M0) else dtype
    least = max(holder.least_normal * 2.0**-holder.mantissa, F32.least_normal)
    scale = at_most(at_least(ideal, least), min(dtype.largest, compute_type.largest))
    scale = scale if holder is compute_type else nearest(scale, dtype)
    return select(equal(reach, 0), 1, select(reach < INFINITY, scale, float("nan")))


def _formulas(
    x: Expr, out: Quantized, overall: Expr | None, compute_type: DType, rounding: Rounding | None
) -> list[Expr]:
    """Of the values, the scale and perhaps the zero point."""
    dtype, scale_type = out.values.dtype, out.scale.dtype
    x = x if overall is None else x / overall
    reach, ideal, low = _span(x, dtype, out.zero_point is None)
    if scale_type is E8M0:  # OCP's MX rule: the largest value lands in the type's top binade
        ideal = binade(reach) * 2.0 ** -math.floor(math.log2(dtype.largest))
    scale = representable(reach, ideal, scale_type, compute_type)
    value = x * (1 / scale) if scale_type is E8M0 else x / scale
    if low is None:
        value = saturated(value, dtype) if dtype.is_float else at_least(value, -dtype.largest)
        return [rounding(value) if rounding else value, scale]
    zero_point = rint(at_most(dtype.limits[0] - low / scale, dtype.largest))
    return [(rounding or rint)(value) + zero_point, scale, zero_point]


def _written(name: str, given: object) -> View:
    if not isinstance(given, View) or given.buffer.constant:
        raise InvalidArguments(f"{name} is {describe(given)}, but it is to be computed; use a writeable array")
    return given


def _parameters(out: Quantized) -> list[View]:
    """The scale and perhaps the zero point, checked, at the values' rank."""
    values, scale = out.values, _written("out.scale", out.scale)
    check_narrow("out's type", values.dtype)
    if not scale.dtype.is_float or (scale.dtype.specials == "none"):
        raise InvalidArguments(f"out.scale has type {scale.dtype}; use f32, bf16, f16, f8 or e8m0")
    parameters = [scale]
    if out.zero_point is not None:
        parameters.append(zero_point := _written("out.zero_point", out.zero_point))
        if values.dtype.is_float or scale.dtype is E8M0:
            raise InvalidArguments("out has a zero point, which needs integer values and a scale other than e8m0")
        (low, high), own = values.dtype.limits, zero_point.dtype
        too_narrow = own.bits < 16 if own.is_float else own.limits[0] > low or own.limits[1] < high
        if zero_point.shape != scale.shape or too_narrow:
            raise InvalidArguments(
                f"out.zero_point is {own} of shape {zero_point.shape}; use {values.dtype} of the scale's {scale.shape}"
            )
    return parameters


def write_dynamic(t: Trace, x: Expr, out: Quantized, rounding: Rounding | None = None) -> None:
    """Computes `out`'s scales and zero points from `x`, which has its shape, and then its values."""
    parameters, shape = _parameters(out), out.values.shape
    group = as_group("out.group", out.group, len(shape))
    lengths = group_lengths("out.scale", out.scale.shape, shape, group)
    own = (1,) * (len(shape) - out.scale.rank) + out.scale.shape
    parameters = [view.broadcast(own) for view in parameters]
    if not out.values.size:
        t.map(own, list(zip(parameters, (lift(1.0), lift(0.0)))), F32)
        return
    overall = None
    if out.global_scale is not None:
        overall, _ = t.quantization("out.global", Quantized(None, out.global_scale), (1,) * len(shape))
    compute_type = float_precision(*stored_types([(out.scale, x)]))
    stores = zip([out.values] * 3, _formulas(x, out, overall, compute_type, rounding))
    epilogue = Epilogue.of(shape, list(stores)[: 1 + len(parameters)])
    spread = [own[axis] if axis in lengths else n for axis, n in enumerate(shape)]
    whole = [axis for axis, n in enumerate(own) if n == 1]
    for box in Grouping(shape, lengths).boxes():
        views = [box.elements(view) for view in epilogue.views]
        views[1 : 1 + len(parameters)] = [box.groups(view.broadcast(spread)) for view in parameters]
        axes = sorted([*map(box.axis, whole), *(box.axis(axis) + 1 for axis in lengths)])
        t.add(Nest(replace(epilogue, views=tuple(views)), compute_type, tuple(axes)))
