"""To and from `Quantized`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import NamedTuple

from dnnjit.core.dtypes import E2M1, E4M3, E8M0, F32, DType, as_dtype
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.node import lift
from dnnjit.ops.base import Fusing, Op, Results, function
from dnnjit.ops.movement import Reorder
from dnnjit.ops.operands import Array, DTypeLike, PostOps, Quantized, Trace, float_precision
from dnnjit.ops.options import as_group, axis_set, describe
from dnnjit.ops.output import Output
from dnnjit.ops.scales import check_narrow, largest_finite, representable, write_dynamic

__all__ = ["dequantize", "quantize"]


class Scheme(NamedTuple):
    values: DType
    scale: DType = F32
    group: int | None = None
    has_global_scale: bool = False


SCHEMES = {"mxfp8": Scheme(E4M3, E8M0, 32), "mxfp4": Scheme(E2M1, E8M0, 32), "nvfp4": Scheme(E2M1, E4M3, 16, True)}


def as_scheme(given: object) -> Scheme:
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


def _scale_shape(shape: Shape, group: object, axis: object) -> Shape:
    rank = len(shape)
    if axis is not None and isinstance(group, list | tuple):
        raise InvalidArguments("group has a length for each axis, so leave axis out")
    if axis is None:
        axis = tuple(range(rank)) if group is None or isinstance(group, list | tuple) else max(rank - 2, 0)
    shared, lengths = axis_set(axis, rank), as_group("group", group, rank)
    return tuple(n if i not in shared else ceil_div(n, lengths[i]) if lengths else 1 for i, n in enumerate(shape))


class Quantize(Op):
    """x as narrow values with scales that fit them. `scheme` is a type of 8 or 4 bits, "mxfp8", "mxfp4" or "nvfp4".

    Signed and float types have scale = max|x| / the type's largest value. Unsigned ones have a zero point too, and
    span min(x, 0) to max(x, 0), as in ONNX's DynamicQuantizeLinear. An e8m0 scale follows OCP's MX rule.

    Values that differ only along `axis` share a scale: all of them, or runs of `group`. With neither, there is one
    scale. A `group` alone runs along axis -2, the K of matmul's (K, N) weights; activations want `axis=-1`.

    >>> import numpy as np, dnnjit as dj
    >>> q = dj.quantize(np.float32([[127, 1], [-2, 254]]), "s8", axis=0)
    >>> q.values.tolist(), q.scale.tolist()
    ([[127, 0], [-2, 127]], [[1.0, 2.0]])
    """

    name = "quantize"
    prefers_numpy_nibbles = True

    x: Array
    scheme: DTypeLike
    _: KW_ONLY
    group: int | Sequence[int] | None = None
    axis: int | Sequence[int] | None = None
    scale_dtype: DTypeLike = None
    post_ops: PostOps = None

    def lower(self, t: Trace, output: Output) -> Results:
        """The values, the scale, and the zero point or the global scale if the scheme has one."""
        x, scheme = t.operand("x", self.x), as_scheme(self.scheme)
        scale_type = scheme.scale if self.scale_dtype is None else as_dtype(self.scale_dtype, "scale_dtype")
        if output.out is not None:
            out = output.out
            if not isinstance(out, Quantized) or not out.dynamic:
                raise InvalidArguments(f"out is {describe(out)}; use a Quantized with dynamic=True, or reorder into it")
            if (self.group, self.axis, self.scale_dtype) != (None, None, None):
                raise InvalidArguments("out's own scales say how it is grouped; leave out group, axis and scale_dtype")
            if isinstance(out.values, View) and out.values.dtype is not scheme.values:
                raise InvalidArguments(f"out has type {out.values.dtype}, but the scheme's values are {scheme.values}")
            view = output.view(x.shape, F32, x.order)
            t.map(x.shape, output.stores(t, x.value, view))
            return view
        if not scale_type.is_float or scale_type is E2M1:
            raise InvalidArguments(f"scale_dtype is {scale_type}; use f32, bf16, f16, f8_e4m3, f8_e5m2 or e8m0")
        group = scheme.group if self.group is None else self.group
        values = Output().view(x.shape, scheme.values, x.order)
        scale = View.dense(_scale_shape(x.shape, group, self.axis), scale_type, x.order or None)
        zero_point = View.dense(scale.shape, values.dtype, scale.order) if values.dtype.kind == "unsigned" else None
        value, rounding = output.unrounded(t, x.value, values)
        overall = View.dense((), F32) if scheme.has_global_scale else None
        if overall and values.size:  # it brings the greatest of the groups' scales to the top of their type
            compute_type, reach = float_precision(x.dtype), largest_finite(value)
            ideal = reach / (values.dtype.largest * min(scale_type.largest, E4M3.largest))
            t.map(
                x.shape,
                [(overall, representable(reach, ideal, F32, compute_type))],
                compute_type,
                tuple(range(values.rank)),
            )
        elif overall:
            t.map((), [(overall, lift(1.0))])
        write_dynamic(t, value, Quantized(values, scale, zero_point, overall, group), rounding)
        return values, scale, *(view for view in (zero_point, overall) if view)

    def public(self, result: Array) -> Quantized:
        if type(result) is not tuple:  # it is `out`
            return result
        (values, scale, *third), named = result, as_scheme(self.scheme)
        parts = (None, *third) if named.has_global_scale else (*third, None, None)[:2]
        return Quantized(values, scale, parts[0], parts[1], named.group if self.group is None else self.group)


class Dequantize(Fusing):
    """(values - zero_point) * scale * global_scale, in f32 by default.

    >>> import numpy as np, dnnjit as dj
    >>> dj.dequantize(dj.Quantized(np.uint8([0, 10, 20]), np.float32([1, 2]), 10, group=2))
    array([-10.,   0.,  20.], dtype=float32)
    """

    name = "dequantize"

    q: Quantized

    def lower(self, t: Trace, output: Output) -> Results:
        if not isinstance(self.q, Quantized):
            raise InvalidArguments(f"q is {describe(self.q)}; use a Quantized")
        return Reorder(self.q).lower(t, output)


quantize = function(Quantize)
dequantize = function(Dequantize)
