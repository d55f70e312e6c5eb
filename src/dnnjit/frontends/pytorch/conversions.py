"""Values and numbers in another type, as PyTorch converts them."""

import platform
from typing import overload

import torch

from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, U8, DType, as_dtype
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.common.types import Value
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import binary, cast, select
from dnnjit.ops.operands import DTypeLike, float_precision, precision

# A float that no integer holds becomes the least one on x86. Other processors saturate, as `cast` does.
_SATURATES = platform.machine().lower() not in ("x86_64", "amd64")


@overload
def typed(x: Tracer, dtype: DTypeLike) -> Tracer: ...
@overload
def typed(x: float, dtype: DTypeLike) -> float: ...
def typed(x: Value, dtype: DTypeLike) -> Value:
    """A traced value or a number. A narrow integer keeps the low bits, and a 16-bit float is rounded from an f32."""
    dtype = as_dtype(dtype)
    if not isinstance(x, Tracer):
        return _typed_number(x, dtype)
    if (source := x.view.dtype) is dtype:
        return x
    if source.is_float and not dtype.is_float and dtype is not BOOL:
        x = _truncated(x, S64 if dtype in (S64, U8) else S32)
    elif dtype.is_float and dtype.bits == 16 and precision(source) is F64:
        return cast(cast(x, F32), dtype)
    return x if x.view.dtype is dtype else cast(x, dtype)


def fitted(x: Value, dtype: DType) -> Value:
    """As `typed`, for an operator that checks its number's range. One that does not fit is left to PyTorch."""
    if not isinstance(x, Tracer):
        try:
            torch.full((2,), x, dtype=getattr(torch, dtype.numpy_name), device="cpu")  # one element is not checked
        except RuntimeError as error:
            raise Unimplemented(f"{x} is out of the range of {dtype.numpy_name}") from error
    return typed(x, dtype)


def widened(x: Tracer) -> Tracer:
    """In the compute type of an operator's steps, so that its result is rounded only once."""
    return typed(x, float_precision(x.view.dtype))


def _truncated(x: Tracer, dtype: DType) -> Tracer:
    if _SATURATES:
        return cast(x, dtype)
    least = dtype.limits[0]
    return select(binary(x, -float(least), "lt", out_dtype=BOOL), cast(x, dtype), least, out_dtype=dtype)


def _typed_number(number: float, dtype: DType) -> float:
    is_integer = isinstance(number, int) and S64.limits[0] <= number <= S64.limits[1]
    number, wide = (number, torch.int64) if is_integer else (float(number), torch.float64)
    exact = torch.tensor(number, dtype=wide, device="cpu")
    converted = exact.to(getattr(torch, dtype.numpy_name)).item()
    return converted if dtype.is_float else int(converted)
