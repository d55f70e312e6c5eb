"""To and from `Quantized`."""

from collections.abc import Sequence
from typing import Any

from dnnjit.api import arrays, dispatch
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import quantization
from dnnjit.ops.operands import Quantized


def _as_quantized(parts: Any, scheme: Any, group: Any) -> Any:
    """The operation gives its arrays apart, unless it wrote to `out`."""
    if type(parts) is not tuple or isinstance(parts[0], Operation):
        return parts
    named = quantization.SCHEMES.get(scheme) if isinstance(scheme, str) else None
    if named is None:
        return Quantized(*parts[:3], group=group)  # type: ignore[misc]
    overall = parts[2] if named.has_global_scale else None
    return Quantized(parts[0], parts[1], None, overall, named.group if group is None else group)


_QUANTIZE = Operation(
    "quantize", quantization.quantize, assemble=lambda arguments, parts: _as_quantized(parts, *arguments[3:5])
)
_DEQUANTIZE = Operation("dequantize", quantization.dequantize)


def quantize(
    x: Array,
    scheme: Any,
    *,
    group: int | Sequence[int] | None = None,
    axis: int | Sequence[int] | None = None,
    scale_dtype: Any = None,
    post_ops: PostOps = None,
    out: Quantized | None = None,
) -> Quantized:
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
    if out is None and arrays.is_tensor(x):
        with dispatch.named_errors("quantize"):
            x = arrays.as_numpy(x) if quantization.as_scheme(scheme).values.bits == 4 else x  # torch has no such type
    parts = dispatch.call(_QUANTIZE, out, None, post_ops, x, scheme, group, axis, scale_dtype)
    return _as_quantized(parts, scheme, group)


def dequantize(q: Quantized, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None) -> Array:
    """(values - zero_point) * scale * global_scale, in f32 by default.

    >>> import numpy as np, dnnjit as dj
    >>> dj.dequantize(dj.Quantized(np.uint8([0, 10, 20]), np.float32([1, 2]), 10, group=2))
    array([-10.,   0.,  20.], dtype=float32)
    """
    return dispatch.call(_DEQUANTIZE, out, out_dtype, post_ops, q)
