"""erf and gelu in primitives, from the tail of the normal distribution."""

import math

from dnnjit.expr.coefficients import ERF, EXP2, NORMAL_TAIL
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.precision import Precision, polynomial
from dnnjit.expr.primitives import at_least, bits, fma, from_bits, select


def _tail(p: Precision, a: Expr) -> Expr:
    """The chance that a standard normal variable exceeds a, for a from 0 to `_reach`: 2^(y - 1), with y rational.

    A rational function for the tail itself needs as many operations, and its numerator cancels.
    """
    numerator, denominator, _ = NORMAL_TAIL[p.width]
    y = a * polynomial(a, numerator) / polynomial(a, denominator)
    rounded = y + (p.rounder - 1)
    r = y - (rounded - (p.rounder - 1))
    return from_bits(bits(polynomial(r, EXP2[p.width])) + p.exponent_field(rounded))


def _reach(p: Precision) -> float:
    """Beyond this, a times the tail is under a quarter of an ulp of 1/2."""
    return NORMAL_TAIL[p.width][2]


def erf(p: Precision, x: Expr) -> Expr:
    """An odd polynomial below 1, and 1 - 2 tail(sqrt(2) |x|) above."""
    a = abs(x) * math.sqrt(2)
    far = select(a > _reach(p), 1.0, fma(_tail(p, a), -2, 1))
    return select(abs(x) >= 1, p.with_sign(far, x), fma(polynomial(x * x, ERF[p.width]), x, x))


def normal(p: Precision, x: Expr) -> Expr:
    tail = select(abs(x) > _reach(p), 0.0, _tail(p, abs(x)))
    return select(x < 0, tail, select(x >= 0, 1 - tail, x))


def gelu_erf(p: Precision, x: Expr) -> Expr:
    """max(x, 0) - |x| tail(|x|). The second term is dropped beyond its reach, by making |x| zero."""
    a = select(bits(abs(x)) < bits(lift(_reach(p))), abs(x), 0.0)  # an integer comparison spares the multipliers
    return fma(-a, _tail(p, a), at_least(x, 0.0))
