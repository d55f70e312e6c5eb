"""To and from `Quantized`, and the sums that go with int8 weights."""

from typing import Any, NamedTuple

from dnnjit.core.dtypes import E2M1, E4M3, E8M0, F32, F64, S32, DType, as_dtype
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.node import lift
from dnnjit.forms.body import load, reduced
from dnnjit.ops.epilogue import Output
from dnnjit.ops.movement import reorder
from dnnjit.ops.operands import Quantized, Trace, float_precision
from dnnjit.ops.options import as_axis, as_group, describe
from dnnjit.ops.scales import check_narrow, largest_finite, representable, write_dynamic

COMPENSATIONS = {"zero_point": -1.0, "s8s8": -128.0}


class Scheme(NamedTuple):
    values: DType
    scale: DType = F32
    group: int | None = None
    has_global_scale: bool = False


SCHEMES = {"mxfp8": Scheme(E4M3, E8M0, 32), "mxfp4": Scheme(E2M1, E8M0, 32), "nvfp4": Scheme(E2M1, E4M3, 16, True)}


def as_scheme(given: Any) -> Scheme:
    if isinstance(given, str) and given in SCHEMES:
        return SCHEMES[given]
    try:
        dtype = as_dtype(given)
    except InvalidArguments:
        raise InvalidArguments(
            f"scheme is {describe(given)}; use s8, u8, s4, u4, f8_e4m3, f8_e5m2, f4_e2m1, {', '.join(SCHEMES)}"
        ) from None
    check_narrow("scheme", dtype)
    return Scheme(dtype)


def _axes(given: Any, rank: int) -> set[int]:
    return {as_axis(axis, rank) for axis in (given if isinstance(given, list | tuple) else [given])}


def _scale_shape(shape: Shape, group: Any, axis: Any) -> Shape:
    rank = len(shape)
    if axis is not None and isinstance(group, list | tuple):
        raise InvalidArguments("group has a length for each axis, so leave axis out")
    if axis is None:
        axis = tuple(range(rank)) if group is None or isinstance(group, list | tuple) else max(rank - 2, 0)
    shared, lengths = _axes(axis, rank), as_group("group", group, rank)
    return tuple(n if i not in shared else ceil_div(n, lengths[i]) if lengths else 1 for i, n in enumerate(shape))


def quantize(t: Trace, output: Output, x: Any, scheme: Any, group: Any, axis: Any, scale_dtype: Any) -> Any:
    """The values, the scale, and the zero point or the global scale if the scheme has one."""
    x, scheme = t.operand("x", x), as_scheme(scheme)
    scale_type = scheme.scale if scale_dtype is None else as_dtype(scale_dtype, "scale_dtype")
    if output.out is not None:
        out = output.out
        if not isinstance(out, Quantized) or not out.dynamic:
            raise InvalidArguments(f"out is {describe(out)}; use a Quantized with dynamic=True, or reorder into it")
        if (group, axis, scale_dtype) != (None, None, None):
            raise InvalidArguments("out's own scales say how it is grouped; leave out group, axis and scale_dtype")
        if isinstance(out.values, View) and out.values.dtype is not scheme.values:
            raise InvalidArguments(f"out has type {out.values.dtype}, but the scheme's values are {scheme.values}")
        view = output.view(x.shape, F32, x.order)
        t.map(x.shape, output.stores(t, x.value, view))
        return view
    if not scale_type.is_float or scale_type is E2M1:
        raise InvalidArguments(f"scale_dtype is {scale_type}; use f32, bf16, f16, f8_e4m3, f8_e5m2 or e8m0")
    group = scheme.group if group is None else group
    values = Output().view(x.shape, scheme.values, x.order)
    scale = View.dense(_scale_shape(x.shape, group, axis), scale_type, x.order or None)
    zero_point = View.dense(scale.shape, values.dtype, scale.order) if values.dtype.kind == "unsigned" else None
    value, rounding = output.unrounded(t, x.value, values)
    overall = View.dense((), F32) if scheme.has_global_scale else None
    if overall and values.size:  # it brings the greatest of the groups' scales to the top of their type
        real, reach = float_precision(x.dtype), largest_finite(value)
        ideal = reach / (values.dtype.largest * min(scale_type.largest, E4M3.largest))
        t.map(x.shape, [(overall, representable(reach, ideal, F32, real))], real, tuple(range(values.rank)))
    elif overall:
        t.map((), [(overall, lift(1.0))])
    write_dynamic(t, value, Quantized(values, scale, zero_point, overall, group), rounding)
    return values, scale, *(view for view in (zero_point, overall) if view)


def dequantize(t: Trace, output: Output, q: Any) -> View:
    if not isinstance(q, Quantized):
        raise InvalidArguments(f"q is {describe(q)}; use a Quantized")
    return reorder(t, output, q, None)


def compensated_reorder(t: Trace, output: Output, x: Any, layout: Any, kinds: Any, channels: Any) -> tuple[View, ...]:
    """The reorder, and for each kind a multiple of the stored values' sums over all axes but `channels`."""
    kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
    factors = [COMPENSATIONS[one_of("compensation", kind, COMPENSATIONS)] for kind in kinds]
    if isinstance(output.out, Quantized) and output.out.dynamic:
        raise InvalidArguments("compensation needs out's scales to be given, not dynamic")
    view = reorder(t, output, x, layout)
    if view.dtype.is_float or view.dtype.bits > 8:
        raise InvalidArguments(f"compensation is for integer weights, but the result is {view.dtype}; use s8")
    kept = _axes(channels, view.rank)
    summed = tuple(axis for axis in range(view.rank) if axis not in kept)
    shape = tuple(1 if axis in summed else n for axis, n in enumerate(view.shape))
    results = [View.dense(shape, S32) for _ in factors]
    total = reduced("sum", load(view)) if view.size else lift(0.0)
    stores = [(result, total * factor) for result, factor in zip(results, factors)]
    if stores:
        t.map(view.shape if view.size else shape, stores, F64, summed)
    return view, *(result.permute(sorted(kept)) for result in results)
