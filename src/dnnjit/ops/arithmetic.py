"""The arithmetic that frameworks have beside oneDNN's: exact 64-bit integers, bits, remainders and powers."""

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import BOOL, S64, DType
from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.view import View
from dnnjit.expr import functions
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import (
    OPERANDS,
    at_least,
    at_most,
    bits,
    equal,
    not_equal,
    quotient,
    rarely,
    rint,
    select,
    to_integer,
    to_real,
)
from dnnjit.ir.epilogue import load_integer
from dnnjit.ops.operands import Trace
from dnnjit.ops.output import BINARY

Binary = Callable[[Expr, Expr], Expr]

_UNWRAPPED = 2.0**62  # what is smaller in f64, for all its rounding errors, is within s64


def is_whole(given: object) -> bool:
    """Whether an argument is an integer, or an array of integers or booleans."""
    return isinstance(given, Integral) or (isinstance(given, View) and not given.dtype.is_float)


def exactly(t: Trace, name: str, given: Any) -> Expr:
    """An argument that `is_whole`, as 64 bits."""
    if isinstance(given, View):
        return load_integer(given)
    if not S64.limits[0] <= given <= S64.limits[1]:
        raise InvalidArguments(f"{name} is {shown(given)}, which s64 cannot hold")
    return load_integer(t.constant(np.array(given, np.int64)))


def saturated(value: Expr, dtype: DType) -> Expr:
    """An integer as a store to `dtype` should see it. Left alone, the store would keep its low bits."""
    if dtype.is_float:
        return to_real(value)
    return value if dtype in (S64, BOOL) else at_most(at_least(value, dtype.limits[0]), dtype.limits[1])


def unwrapped(exact: Expr, rough: Expr) -> Expr:
    """As an f64, a value that is known both in 64 bits, where it may have wrapped around, and roughly in f64."""
    return select(abs(rough) < _UNWRAPPED, to_real(exact), rough)


def _bit(condition: Expr) -> Expr:
    return to_integer(condition, 64)


def _signs_differ(rest: Expr, b: Expr) -> Expr:
    """Whether a quotient that was cut towards zero, and left `rest`, is above its floor."""
    return not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


def _floored(rest: Expr, b: Expr) -> Expr:
    return select(_signs_differ(rest, b), rest + b, rest)


def _real_trunc_div(a: Expr, b: Expr) -> Expr:
    rest = functions.fmod(a, b)
    return _with_zero_as(select(equal(rest, rest), rint((a - rest) / b), a / b), a / b)


def _real_floor_div(a: Expr, b: Expr) -> Expr:
    """As Python's, but that a divisor of 0 gives a / b. An infinite dividend has no remainder, and gives NaN."""
    rest = functions.fmod(a, b)
    floored = rint((a - rest) / b) - to_real(_signs_differ(rest, b))
    return select(equal(b, 0), a / b, _with_zero_as(floored, a / b))


def _with_zero_as(value: Expr, model: Expr) -> Expr:
    """Where the value is 0, it takes the sign of `model`. Neither side changes any other value, or the slope."""
    return select(bits(model) < 0, -(0.0 - value), value + 0.0)


def _trunc_div(a: Expr, b: Expr) -> Expr:
    """0 for a divisor of 0. That one and -1 never reach the instruction, which would trap."""
    is_zero, negates = equal(b, 0), equal(b, -1)
    return select(is_zero, 0, select(negates, -a, quotient(a, select(is_zero | negates, 1, b))))


def _fmod(a: Expr, b: Expr) -> Expr:
    return select(equal(b, 0), 0, a - _trunc_div(a, b) * b)


def _by_squaring(a: Expr, b: Expr, digits: int) -> Expr:
    """a^b, for a b of so many binary digits."""
    result, square = select(equal(b & 1, 0), 1, a), a
    for bit in range(1, digits):
        square *= square
        result = select(equal(b >> bit & 1, 0), result, result * square)
    return result


def _power(a: Expr, b: Expr) -> Expr:
    """A negative exponent gives 0, except for the bases -1 and 1, where only its parity counts."""
    result = rarely(b > 63, _by_squaring(*OPERANDS, 63), _by_squaring(a, b, 6), a, b)
    return select((b < 0) & not_equal(a, 1) & not_equal(a, -1), 0, result)


def _shift(b: Expr) -> Expr:
    return select((b < 0) | (b > 63), 63, b)


def _logical(combine: Binary) -> Binary:
    return lambda a, b: to_real(combine(not_equal(a, 0), not_equal(b, 0)))


ON_REALS: dict[str, Binary] = {
    **BINARY,
    "pow": functions.power,
    "trunc_div": _real_trunc_div,
    "floor_div": _real_floor_div,
    "fmod": functions.fmod,
    "mod": lambda a, b: _with_zero_as(_floored(functions.fmod(a, b), b), b),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
}
ON_INTEGERS: dict[str, Binary] = {
    **{name: BINARY[name] for name in ("add", "sub", "mul")},
    "min": at_most,
    "max": at_least,
    "pow": _power,
    "trunc_div": _trunc_div,
    "floor_div": lambda a, b: _trunc_div(a, b) - _bit(_signs_differ(_fmod(a, b), b)),
    "fmod": _fmod,
    "mod": lambda a, b: _floored(_fmod(a, b), b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: select(equal(_shift(b), b), a << _shift(b), 0),
    "shr": lambda a, b: a >> _shift(b),
}
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")  # one formula serves reals and integers, and gives a real
UNARY_ON_INTEGERS: dict[str, Callable[[Expr], Expr]] = {
    "abs": lambda x: select(x < 0, -x, x),
    "neg": operator.neg,
    "sign": lambda x: _bit(x > 0) - _bit(x < 0),
    "square": lambda x: x * x,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
}
