"""Every element type to and from the reals that kernels compute in. Each conversion rounds once, to nearest even."""

from dnnjit.core.dtypes import BF16, BOOL, E4M3, E5M2, E8M0, F16, F32, F64, U16, DType
from dnnjit.core.words import Word
from dnnjit.cpu.dots import decode_words, encode_words
from dnnjit.isa.target import Target
from dnnjit.jit.values import FLOAT, HALF, I16, I32, I64, Type, Value, float_type


def storage(dtype: DType) -> Type:
    """How an element is loaded."""
    return float_type(dtype.bits) if dtype in (F32, F64) else Type(f"i{8 * dtype.size}")


def decode_integer(raw: Value, dtype: DType, whole: Type) -> Value:
    if dtype is BOOL:
        return raw.ne(0).resize(whole)
    signed = dtype.kind == "signed"
    if dtype.bits == 4:  # ml_dtypes ignores the byte's upper half
        integer = raw.resize(I32)
        raw = integer << 28 >> 28 if signed else integer & 15
    return raw.resize(whole, signed)


def decode(target: Target, raw: Value, dtype: DType, real: Type) -> Value:
    if isinstance(dtype, Word):
        return decode_words(raw, dtype)
    if dtype is BOOL:
        return raw.ne(0).cast("uitofp", real)
    if not dtype.is_float:
        return decode_integer(_in_order(target, raw, dtype), dtype, I64 if dtype.bits == 64 else I32).cast(
            "sitofp", real
        )
    if dtype in (F16, E5M2, E4M3) and target.converts_f16:
        raw = _through_f16(raw.resize(I16, signed=True), dtype)
    elif dtype not in (F32, F64):
        raw = _widen(raw.resize(I32), dtype)
    return raw.resize(real)


def encode(target: Target, value: Value, dtype: DType) -> Value:
    k = value.k
    if isinstance(dtype, Word):
        return encode_words(value, dtype)
    if dtype in (F32, F64):
        return value.resize(storage(dtype))
    if dtype is BOOL:
        return value.ne(0).resize(storage(dtype))
    if not value.type.is_float:  # an integer formula leaves its low bits
        return (value & 15 if dtype.bits == 4 else value).resize(storage(dtype))
    if dtype is F16 and target.converts_f16 and value.type.bits == 32:
        return value.resize(HALF).bitcast(value.type.of(storage(dtype)))
    if dtype is E8M0:
        return _exponent(value).resize(storage(dtype))
    if dtype.is_float:
        return _shorten(value, dtype).resize(storage(dtype))
    # Integers saturate, and NaN gives 0. `high + 1` is a power of two, so every precision holds it exactly.
    low, high = dtype.limits
    above = k.select(value > low, value, low)
    whole = nearest_even(target, k.select(value.ne(value), 0, above) if low else above)
    if dtype.bits < 32:
        integer = k.select(whole > high, high, whole).cast("fptosi", I32)
    else:
        integer = k.select(whole >= high + 1, high, whole.cast("fptosi", storage(dtype)))
    return _in_order(target, (integer & 15 if dtype.bits == 4 else integer).resize(storage(dtype)), dtype)


def _in_order(target: Target, raw: Value, dtype: DType) -> Value:
    return raw.k.intrinsic("bswap", raw) if dtype is U16 and target.big_endian else raw


def nearest_even(target: Target, x: Value) -> Value:
    """The nearest whole number, in any rounding mode. Power has only the instruction that takes ties away from zero."""
    k = x.k
    if target.architecture != "powerpc64le":
        return k.intrinsic("roundeven", x)
    away = k.intrinsic("round", x)
    return k.select(abs(away - x).eq(0.5), 2 * k.intrinsic("round", x * 0.5), away)


def _through_f16(code: Value, dtype: DType) -> Value:
    """e5m2 is the upper half of an f16. e4m3, one bit lower, is an f16 of 1/256 of its value, subnormals included."""
    if dtype is E4M3:  # the exponent's top bit holds a copy of the sign; it must be set only for NaN, which carries
        code = code << 7 ^ (code + 1 << 7) & 0x4000
    value = (code << 8 if dtype is E5M2 else code).bitcast(code.type.of(HALF)).resize(FLOAT)
    return value * 256 if dtype is E4M3 else value


def _widen(code: Value, dtype: DType) -> Value:
    """A short float's code, as f32. No step meets an f32 subnormal, which would be slow, or flushed."""
    k, real, shift = code.k, code.type.of(FLOAT), F32.mantissa - dtype.mantissa
    if dtype is BF16:
        return (code << 16).bitcast(real)
    if dtype is E8M0:
        return k.select(code.eq(255), 0x7FC00000, k.select(code.eq(0), 1 << 22, code << 23)).bitcast(real)
    top = (1 << dtype.bits - 1) - 1
    magnitude = code & top
    normal = (magnitude << shift) + (F32.bias - dtype.bias << F32.mantissa)
    small = (magnitude.cast("sitofp", real) * 2.0 ** (1 - dtype.bias - dtype.mantissa)).bitcast(code.type)
    result = k.select(magnitude < 1 << dtype.mantissa, small, normal)
    if dtype.specials != "none":
        first = top if dtype.specials == "nan" else top >> dtype.mantissa << dtype.mantissa
        result = k.select(magnitude >= first, normal | 0x7F800000, result)
    return (result | (code & top + 1) << 32 - dtype.bits).bitcast(real)


def _exponent(value: Value) -> Value:
    """e8m0's code, as ml_dtypes rounds: ties go up, and zero, negative values and overflow give NaN."""
    k, wide, bits = value.k, F32 if value.type.bits == 32 else F64, value.bitcast(value.type.as_integer)
    code = ((bits >> wide.mantissa - 1) + 1 >> 1) - (wide.bias - F32.bias)
    least = 3 << F32.mantissa - 2 if wide is F32 else 2 * (F64.bias - F32.bias) + 1 << F64.mantissa - 1
    code = k.select(bits < least, 0, code)  # the bits of 1.5 * 2^-127, which is subnormal in f32
    return k.select((bits <= 0) | (code > 255), 255, code)


def _shorten(value: Value, dtype: DType) -> Value:
    """The code of the nearest short float. Overflow gives infinity, else NaN, else the largest: what the type has."""
    k, wide = value.k, F32 if value.type.bits == 32 else F64
    whole, shift, top = value.type.as_integer, wide.mantissa - dtype.mantissa, (1 << dtype.bits - 1) - 1
    magnitude = abs(value).bitcast(whole)
    rebias = wide.bias - dtype.bias << wide.mantissa
    code = (magnitude + (magnitude >> shift & 1) + ((1 << shift - 1) - 1 - rebias)) >> shift
    if rebias:  # adding a number whose last place is the least subnormal does the rounding
        magic = value.like(2.0 ** (1 - dtype.bias + shift))
        small = (abs(value) + magic).bitcast(whole) - magic.bitcast(whole)
        code = k.select(abs(value) < 2.0 ** (1 - dtype.bias), small, code)
    overflow = top >> dtype.mantissa << dtype.mantissa if dtype.specials == "ieee" else top
    nan = {"ieee": overflow | 1 << dtype.mantissa - 1, "nan": top, "none": 0}[dtype.specials]
    code = k.select(value.ne(value), nan, k.select(code > overflow, overflow, code))
    return code | value.bitcast(whole).shift_down(wide.bits - dtype.bits) & top + 1
