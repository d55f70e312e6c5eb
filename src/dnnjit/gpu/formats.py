"""Every element type to and from reals, as `Expr`: devices need only 8-, 16-, 32- and 64-bit loads and stores.

A narrow code is a 32-bit integer. Each conversion rounds once, to nearest even, and agrees with the CPU's bit for bit.
"""

from dnnjit.core.dtypes import BF16, BOOL, E8M0, F32, F64, S32, S64, U8, U16, DType
from dnnjit.expr.node import Expr, apply
from dnnjit.expr.primitives import bits, equal, from_bits, narrow, not_equal, rint, select, to_integer, to_real


def storage(dtype: DType) -> DType:
    """How an element is loaded."""
    return {1: U8, 2: U16}.get(dtype.size, dtype)


def _small_integer(code: Expr, dtype: DType) -> Expr:
    if dtype is BOOL:
        return to_integer(not_equal(code, 0), 32)
    if dtype.kind == "signed" and dtype.bits < 32:
        return (code & (1 << dtype.bits) - 1 ^ 1 << dtype.bits - 1) - (1 << dtype.bits - 1)
    return code & 15 if dtype.bits == 4 else code


def decode_integer(code: Expr, dtype: DType) -> Expr:
    return code if dtype is S64 else apply("widen", _small_integer(code, dtype))


def decode(code: Expr, dtype: DType) -> Expr:
    """In the kernel's precision."""
    if not dtype.is_float:
        return to_real(_small_integer(code, dtype))
    if dtype in (F32, F64):
        return narrow(code)
    if dtype is BF16:
        return narrow(from_bits(code << 16))
    if dtype is E8M0:
        return narrow(from_bits(select(equal(code, 255), 0x7FC00000, select(equal(code, 0), 1 << 22, code << 23))))
    top = (1 << dtype.bits - 1) - 1
    magnitude = code & top
    normal = (magnitude << F32.mantissa - dtype.mantissa) + (F32.bias - dtype.bias << F32.mantissa)
    small = bits(apply("as_f32", magnitude) * 2.0 ** (1 - dtype.bias - dtype.mantissa))
    result = select(magnitude < 1 << dtype.mantissa, small, normal)
    if dtype.specials != "none":
        first = top if dtype.specials == "nan" else top >> dtype.mantissa << dtype.mantissa
        result = select(magnitude >= first, normal | 0x7F800000, result)
    return narrow(from_bits(result | (code & top + 1) << 32 - dtype.bits))


def encode(value: Expr, kind: DType, dtype: DType) -> Expr:
    """What is stored for a value of `kind`. The store itself cuts a 32-bit code to its width."""
    width = 64 if dtype is S64 else 32
    if dtype in (F32, F64):
        return apply(f"as_{dtype.name}", value)
    if dtype is BOOL:
        return to_integer(value if kind is BOOL else not_equal(value, 0), 32)
    if not kind.is_float:  # an integer formula leaves its low bits
        return to_integer(value & 15 if dtype.bits == 4 else value, width)
    if dtype.is_float:
        return to_integer(_exponent(value, kind) if dtype is E8M0 else _shorten(value, kind, dtype), 32)
    # Integers saturate, and NaN gives 0. `high + 1` is a power of two, so every precision holds it exactly.
    low, high = dtype.limits
    whole = rint(select(not_equal(value, value), 0, select(value < low, low, value)))
    beyond = whole >= float(high + 1)
    integer = select(beyond, high, to_integer(select(beyond, 0, whole), width))
    return integer & 15 if dtype.bits == 4 else integer


def _exponent(value: Expr, wide: DType) -> Expr:
    """e8m0's code: ties go up, and zero, negative values and overflow give NaN."""
    code = ((bits(value) >> wide.mantissa - 1) + 1 >> 1) - (wide.bias - F32.bias)
    least = 3 << F32.mantissa - 2 if wide is F32 else 2 * (F64.bias - F32.bias) + 1 << F64.mantissa - 1
    code = select(bits(value) < least, 0, code)
    return select((bits(value) <= 0) | (code > 255), 255, code)


def _shorten(value: Expr, wide: DType, dtype: DType) -> Expr:
    """The code of the nearest short float. Overflow gives infinity, else NaN, else the largest: what the type has."""
    shift, top = wide.mantissa - dtype.mantissa, (1 << dtype.bits - 1) - 1
    magnitude, rebias = bits(abs(value)), wide.bias - dtype.bias << wide.mantissa
    code = (magnitude + (magnitude >> shift & 1) + ((1 << shift - 1) - 1 - rebias)) >> shift
    if rebias:  # adding a number whose last place is the least subnormal does the rounding
        exponent = 1 - dtype.bias + shift
        small = bits(abs(value) + 2.0**exponent) - (exponent + wide.bias << wide.mantissa)
        code = select(abs(value) < 2.0 ** (1 - dtype.bias), small, code)
    overflow = top >> dtype.mantissa << dtype.mantissa if dtype.specials == "ieee" else top
    nan = {"ieee": overflow | 1 << dtype.mantissa - 1, "nan": top, "none": 0}[dtype.specials]
    code = select(not_equal(value, value), nan, select(code > overflow, overflow, code))
    return code | bits(value) >> wide.bits - dtype.bits & top + 1


def joined(parts: list[Expr], dtype: DType) -> Expr:
    """An element's code from its bytes, the lowest first."""
    code = to_integer(parts[0], 64 if dtype.size == S64.size else S32.bits)
    for place, part in enumerate(parts[1:], 1):
        code |= (to_integer(part, 64) if dtype.size == S64.size else part) << 8 * place
    return from_bits(code) if dtype in (F32, F64) else code


def parted(code: Expr, dtype: DType) -> list[Expr]:
    whole = bits(code) if dtype in (F32, F64) else code
    return [to_integer(whole >> 8 * place, 32) for place in range(dtype.size)]
