"""Conversions between every element type and the compute types. Each rounds once, to nearest even."""

from collections.abc import Sequence

from dnnjit.backends.cpu.dots import decode_vnni, encode_vnni
from dnnjit.core.dtypes import BOOL, E4M3, E5M2, F16, F32, F64, U16, DType
from dnnjit.core.vnni import VnniGroup
from dnnjit.expr.short_floats import Arithmetic, shortened, widened
from dnnjit.jit.values import FLOAT, HALF, I8, I16, I32, I64, Type, Value, float_type
from dnnjit.machine.target import Target

_ON_VECTORS = Arithmetic(
    select=lambda condition, a, b: condition.k.select(condition, a, b),
    equal=Value.eq,
    is_nan=lambda x: x.ne(x),
    like=Value.like,
    bits=lambda x: x.bitcast(x.type.as_integer),
    as_f32=lambda i: i.cast("sitofp", FLOAT),
    shift_down=Value.shift_down,
)

AVX2_FLOATS = FLOAT.times(8)


def storage(dtype: DType) -> Type:
    """The LLVM type in which an element is loaded and stored."""
    return float_type(dtype.bits) if dtype in (F32, F64) else Type(f"i{8 * dtype.size}")


def decode_integer(raw: Value, dtype: DType, whole: Type) -> Value:
    if dtype is BOOL:
        return raw.ne(0).resize(whole)
    signed = dtype.kind == "signed"
    if dtype.bits == 4:  # ml_dtypes ignores the byte's upper half
        integer = raw.resize(I32)
        raw = integer << 28 >> 28 if signed else integer & 15
    return raw.resize(whole, signed)


def decode(target: Target, raw: Value, dtype: DType, compute_type: Type) -> Value:
    if isinstance(dtype, VnniGroup):
        return decode_vnni(raw, dtype)
    if dtype is BOOL:
        return raw.ne(0).cast("uitofp", compute_type)
    if not dtype.is_float:
        integer = decode_integer(_in_order(target, raw, dtype), dtype, I64 if dtype.bits == 64 else I32)
        return integer.cast("sitofp", compute_type)
    if dtype in (F16, E5M2, E4M3) and target.converts_f16:
        raw = _through_f16(raw.resize(I16, signed=True), dtype)
    elif dtype not in (F32, F64):
        raw = widened(_ON_VECTORS, raw.resize(I32), dtype).bitcast(raw.type.of(FLOAT))
    return raw.resize(compute_type)


def encode(target: Target, value: Value, dtype: DType) -> Value:
    k = value.k
    if isinstance(dtype, VnniGroup):
        return encode_vnni(value, dtype)
    if dtype in (F32, F64):
        return value.resize(storage(dtype))
    if dtype is BOOL:
        return value.ne(0).resize(storage(dtype))
    if not value.type.is_float:  # an integer result is truncated to its low bits
        return (value & 15 if dtype.bits == 4 else value).resize(storage(dtype))
    if dtype is F16 and target.converts_f16 and value.type.bits == 32:
        return value.resize(HALF).bitcast(value.type.of(storage(dtype)))
    if dtype.is_float:
        return shortened(_ON_VECTORS, value, F32 if value.type.bits == 32 else F64, dtype).resize(storage(dtype))
    # Integers saturate, and NaN gives 0. `high + 1` is a power of two, so every precision holds it exactly.
    low, high = dtype.limits
    above = k.select(value > low, value, low)
    whole = nearest_even(target, k.select(value.ne(value), 0, above) if low else above)
    if dtype.bits < value.type.bits:
        integer = k.select(whole > high, high, whole).cast("fptosi", I32)
        if dtype.bits == 8:  # this changes nothing, but lets the narrowing be done by instructions that saturate
            integer = k.intrinsic("smin", k.intrinsic("smax", integer, low), high)
    else:
        integer = k.select(whole >= high + 1, high, whole.cast("fptosi", storage(dtype)))
    return _in_order(target, (integer & 15 if dtype.bits == 4 else integer).resize(storage(dtype)), dtype)


def packed_bytes(values: Sequence[Value], dtype: DType) -> Value:
    """`encode` of up to four vectors on AVX2, in the fewest steps. NaN and whatever is too low become the least s32."""
    k, (low, high), integers = values[0].k, dtype.limits, list[Value]()
    for value in [*values, *[values[-1]] * (4 - len(values))]:
        below = k.select(value > high, high, value)
        whole = k.intrinsic("roundeven", k.select(value.ne(value), 0, below) if low else below)
        integers.append(k.pure_call("llvm.x86.avx.cvtt.ps2dq.256", I32.times(8), whole))
    halves = [k.pure_call("llvm.x86.avx2.packssdw", I16.times(16), *integers[i : i + 2]) for i in (0, 2)]
    packed = k.pure_call(f"llvm.x86.avx2.pack{'ss' if low else 'us'}wb", I8.times(32), *halves)
    return packed.bitcast(I32.times(8)).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).bitcast(packed.type)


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
