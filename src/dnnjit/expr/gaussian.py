"""erf, gelu and its slope in primitives, from the tail of the normal distribution."""

import math

from dnnjit.expr.coefficients import ERF, EXP2, GELU_SLOPE, NORMAL_TAIL
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.precision import Precision, polynomial
from dnnjit.expr.primitives import at_least, at_most, bits, fma, from_bits, select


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


def gelu_erf(p: Precision, x: Expr) -> Expr:
    """max(x, 0) - |x| tail(|x|). The second term is dropped beyond its reach, by making |x| zero."""
    a = select(bits(abs(x)) < bits(lift(_reach(p))), abs(x), 0.0)  # an integer comparison spares the multipliers
    return fma(-a, _tail(p, a), at_least(x, 0.0))


def gelu_slope(p: Precision, x: Expr) -> Expr:
    """At -|x| it is tail(|x|) - |x| density(x), and at |x| it is 1 minus that.

    The tail is the density times the Mills ratio, so both terms share e^(-x^2 / 2), which is 2^(-a^2). What is left is
    1/2 plus a times a rational function. At the clamp, 2^n has an exponent field of 0, and is 0.
    """
    numerator, denominator, reach = GELU_SLOPE[p.width]
    a = at_most(abs(x) * math.sqrt(0.5 / math.log(2)), reach)
    rounder = p.rounder + p.bias
    rounded = fma(-a, a, rounder)
    bell = polynomial(fma(-a, a, rounder - rounded), EXP2[p.width]) * from_bits(p.exponent_field(rounded))
    left = bell * fma(a, polynomial(a, numerator) / polynomial(a, denominator), 0.5)
    return select(bits(x) < 0, left, 1 - left)  # a blend reads the sign bit itself
