"""The codes of the floats shorter than f32, by integer arithmetic. Each conversion rounds once, to nearest even.

The CPU runs these on a kernel's vectors and a device on `Expr`, so the two agree bit for bit.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from dnnjit.core.dtypes import BF16, E8M0, F32, F64, DType
from dnnjit.expr.node import Expr

if TYPE_CHECKING:
    from dnnjit.jit.values import Value

V = TypeVar("V", Expr, "Value")
F32_INFINITY, F32_NAN = 0x7F800000, 0x7FC00000


class Arithmetic(NamedTuple, Generic[V]):
    """What the conversions need of their values, beside Python's operators."""

    select: Callable[[V, V | int, V | int], V]
    equal: Callable[[V, int], V]
    is_nan: Callable[[V], V]
    like: Callable[[V, float], V | float]  # a number, as a float of the same type as the first
    bits: Callable[[Any], Any]  # of a float, as a signed integer of its width
    as_f32: Callable[[V], V]  # an integer's value
    shift_down: Callable[[V, int], V]  # the bits that come in may be anything


def widened(a: Arithmetic[V], code: V, dtype: DType) -> V:
    """The bits of the f32 that a 32-bit code stands for. No step meets an f32 subnormal, which is slow, or flushed."""
    if dtype is BF16:
        return code << 16
    if dtype is E8M0:
        return a.select(a.equal(code, 255), F32_NAN, a.select(a.equal(code, 0), 1 << 22, code << 23))
    top = (1 << dtype.bits - 1) - 1
    magnitude = code & top
    normal = (magnitude << F32.mantissa - dtype.mantissa) + (F32.bias - dtype.bias << F32.mantissa)
    small = a.bits(a.as_f32(magnitude) * 2.0 ** (1 - dtype.bias - dtype.mantissa))
    result = a.select(magnitude < 1 << dtype.mantissa, small, normal)
    if dtype.specials != "none":
        result = a.select(magnitude >= _first_special(dtype), normal | F32_INFINITY, result)
    return result | (code & top + 1) << 32 - dtype.bits


def shortened(a: Arithmetic[V], value: V, wide: DType, dtype: DType) -> V:
    """The code nearest to a float of type `wide`. Overflow gives infinity, else NaN, else the largest value."""
    if dtype is E8M0:
        return _exponent(a, value, wide)
    shift, top = wide.mantissa - dtype.mantissa, (1 << dtype.bits - 1) - 1
    magnitude, rebias = a.bits(abs(value)), wide.bias - dtype.bias << wide.mantissa
    code = (magnitude + (magnitude >> shift & 1) + ((1 << shift - 1) - 1 - rebias)) >> shift
    if rebias:  # adding a number whose last place is the least subnormal does the rounding
        magic = a.like(value, dtype.least_normal * 2.0**shift)
        small = a.bits(abs(value) + magic) - a.bits(magic)  # one register holds it for both uses
        code = a.select(abs(value) < dtype.least_normal, small, code)
    overflow = _first_special(dtype)
    nan = {"ieee": overflow | 1 << dtype.mantissa - 1, "nan": top, "none": 0}[dtype.specials]
    code = a.select(a.is_nan(value), nan, a.select(code > overflow, overflow, code))
    return code | a.shift_down(a.bits(value), wide.bits - dtype.bits) & top + 1


def _first_special(dtype: DType) -> int:
    """The code of infinity, or else the greatest one without a sign."""
    top = (1 << dtype.bits - 1) - 1
    return top >> dtype.mantissa << dtype.mantissa if dtype.specials == "ieee" else top


def _exponent(a: Arithmetic[V], value: V, wide: DType) -> V:
    """e8m0's code, as ml_dtypes rounds: ties go up, and zero, negative values and overflow give NaN."""
    bits = a.bits(value)
    code = ((bits >> wide.mantissa - 1) + 1 >> 1) - (wide.bias - F32.bias)
    least = 3 << F32.mantissa - 2 if wide is F32 else 2 * (F64.bias - F32.bias) + 1 << F64.mantissa - 1
    code = a.select(bits < least, 0, code)  # the bits of 1.5 * 2^-127, which is subnormal in f32
    return a.select((bits <= 0) | (code > 255), 255, code)
