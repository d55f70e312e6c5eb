"""Every element type to and from floats, as `Expr`: devices need only 8-, 16-, 32- and 64-bit loads and stores.

A narrow code is a 32-bit integer. Each conversion rounds once, to nearest even, and agrees with the CPU's bit for bit.
"""

import numpy as np

from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, U8, U16, DType
from dnnjit.expr.node import Expr, apply
from dnnjit.expr.primitives import bits, equal, from_bits, narrow, not_equal, rint, select, to_integer, to_real
from dnnjit.expr.short_floats import Arithmetic, shortened, widened


def _on_expressions(compute_type: DType) -> Arithmetic[Expr]:
    """Numbers stay Python's, so their bits are found here, as those of a `compute_type`."""

    def bits_of(x: Expr | float) -> Expr | int:
        return bits(x) if isinstance(x, Expr) else int(np.array(x, compute_type.numpy).view(f"i{compute_type.size}"))

    return Arithmetic(
        select=select,
        equal=equal,
        is_nan=lambda x: not_equal(x, x),
        like=lambda x, number: number,
        bits=bits_of,
        as_f32=lambda i: apply("as_f32", i),
        shift_down=lambda i, count: i >> count,
    )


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
    """In the compute type."""
    if not dtype.is_float:
        return to_real(_small_integer(code, dtype))
    if dtype in (F32, F64):
        return narrow(code)
    return narrow(from_bits(widened(_on_expressions(F32), code, dtype)))


def encode(value: Expr, kind: DType, dtype: DType) -> Expr:
    """What is stored for a value of `kind`. The store itself cuts a 32-bit code to its width."""
    width = 64 if dtype is S64 else 32
    if dtype in (F32, F64):
        return apply(f"as_{dtype.name}", value)
    if dtype is BOOL:
        return to_integer(value if kind is BOOL else not_equal(value, 0), 32)
    if not kind.is_float:  # an integer expression leaves its low bits
        return to_integer(value & 15 if dtype.bits == 4 else value, width)
    if dtype.is_float:
        return to_integer(shortened(_on_expressions(kind), value, kind, dtype), 32)
    # Integers saturate, and NaN gives 0. `high + 1` is a power of two, so every precision holds it exactly.
    low, high = dtype.limits
    whole = rint(select(not_equal(value, value), 0, select(value < low, low, value)))
    beyond = whole >= float(high + 1)
    integer = select(beyond, high, to_integer(select(beyond, 0, whole), width))
    return integer & 15 if dtype.bits == 4 else integer


def rounded(value: Expr, kind: DType, dtype: DType) -> Expr:
    """What a store of a float of `kind` and a load of it would give."""
    return decode(encode(narrow(value) if value.op == "const" else value, kind, dtype), dtype)


def joined(parts: list[Expr], dtype: DType) -> Expr:
    """An element's code from its bytes, the lowest first."""
    code = to_integer(parts[0], 64 if dtype.size == S64.size else S32.bits)
    for place, part in enumerate(parts[1:], 1):
        code |= (to_integer(part, 64) if dtype.size == S64.size else part) << 8 * place
    return from_bits(code) if dtype in (F32, F64) else code


def parted(code: Expr, dtype: DType) -> list[Expr]:
    whole = bits(code) if dtype in (F32, F64) else code
    return [to_integer(whole >> 8 * place, 32) for place in range(dtype.size)]
