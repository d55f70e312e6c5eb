"""The operations that every back end spells, beside `Expr`'s operators. Everything else is written in these."""

from typing import NamedTuple

from dnnjit.core.dtypes import DType
from dnnjit.expr.node import Expr, Like, X, apply

OPERANDS = X, Expr("y")


def select(condition: Expr, a: Like, b: Like) -> Expr:
    """`a` where the condition holds, else `b`."""
    return apply("select", condition, a, b)


def equal(a: Like, b: Like) -> Expr:
    return apply("eq", a, b)


def not_equal(a: Like, b: Like) -> Expr:
    """True where either side is NaN, as in IEEE 754."""
    return apply("ne", a, b)


def fma(a: Like, b: Like, c: Like) -> Expr:
    """a * b + c: rounded once where the hardware fuses them, else twice."""
    return apply("fma", a, b, c)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def rint(x: Expr) -> Expr:
    """The nearest whole number, ties to even."""
    return apply("rint", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def trunc(x: Expr) -> Expr:
    """The nearest whole number towards zero."""
    return select(x < 0, ceil(x), floor(x))


def quotient(a: Expr, b: Expr) -> Expr:
    """Of integers, cut towards zero. No lane of `b` may be 0 or -1."""
    return apply("quotient", a, b)


def rarely(condition: Expr, formula: Expr, usual: Expr, *operands: Expr) -> Expr:
    """`formula`, with the operands for `OPERANDS`, where the condition holds. It is free if no neighbour needs it."""
    return apply("rarely", condition, usual, *operands, payload=formula)


def at_least(x: Like, bound: Like) -> Expr:
    """max(x, bound) in one instruction: a NaN in `x` stays, one in `bound` is ignored."""
    return select(apply("lt", x, bound), bound, x)


def at_most(x: Like, bound: Like) -> Expr:
    """min(x, bound) in one instruction: a NaN in `x` stays, one in `bound` is ignored."""
    return select(apply("lt", bound, x), bound, x)


def clamp(x: Like, low: Like, high: Like) -> Expr:
    """min(max(x, low), high), where a NaN in `x` stays."""
    return at_most(at_least(x, low), high)


def maximum(a: Expr, b: Expr) -> Expr:
    """NaN where either side is NaN."""
    return select(not_equal(b, b), b, at_least(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    """NaN where either side is NaN."""
    return select(not_equal(b, b), b, at_most(a, b))


def bits(x: Expr) -> Expr:
    """The integer, of the same width, that has a float's bits."""
    return apply("bits", x)


def from_bits(i: Expr) -> Expr:
    return apply("from_bits", i)


def to_real(i: Expr) -> Expr:
    """A signed integer's value, or a condition as 1 and 0, in the compute type."""
    return apply("to_real", i)


def to_integer(x: Expr, width: int) -> Expr:
    """An integer of `width` bits: a float that is in range truncated, or another integer cut or zero-extended."""
    return apply("to_integer", x, payload=width)


def as_f64(x: Expr) -> Expr:
    """A float widened to f64, whatever the compute type. Arithmetic on it stays in f64 until `narrow`."""
    return apply("as_f64", x)


def narrow(x: Expr) -> Expr:
    """A float rounded to the compute type."""
    return apply("narrow", x)


class Rounding(NamedTuple):
    dtype: DType
    is_conversion: bool  # whether the program asked for a narrower type, and did not just compute in this one


def rounded(x: Expr, dtype: DType, is_conversion: bool) -> Expr:
    """What a store of x in a float type and a load of it would give."""
    return apply("rounded", x, payload=Rounding(dtype, is_conversion))
