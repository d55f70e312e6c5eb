"""Logarithms in primitives.

With x = 2^k (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), log x = k ln 2 + 2 atanh(s), where s = f / (2 + f).
"""

import math

from dnnjit.expr.coefficients import ATANH
from dnnjit.expr.node import Expr, Like, lift
from dnnjit.expr.precision import Precision, ordered_sum, polynomial
from dnnjit.expr.primitives import bits, equal, fma, from_bits, select

LN2 = math.log(2)
_LN2_LOW = 2.3190468138462996e-17  # ln 2 - LN2
_LOG10_2_LOW = -2.8037281277851704e-18  # what math.log10(2) leaves out


def ln2_parts(p: Precision) -> tuple[float, float]:
    """ln 2 as a sum whose first part, times any exponent, is exact."""
    return p.split(LN2, _LN2_LOW, spare=p.width - p.mantissa - 1)


def _decompose(p: Precision, x: Expr) -> tuple[Expr, Expr]:
    """k and f of a positive normal x."""
    shifted = bits(x) + (bits(lift(1.0)) - bits(lift(math.sqrt(0.5))))  # carries into the exponent at sqrt(2)
    biased = shifted >> p.mantissa & 2 * p.bias + 1
    k = from_bits(biased | bits(lift(p.rounder))) - (p.rounder + p.bias)
    return k, from_bits((shifted & (1 << p.mantissa) - 1) + bits(lift(math.sqrt(0.5)))) - 1


def _decompose_subnormal(p: Precision, x: Expr) -> tuple[Expr, Expr]:
    """k and f of any positive finite x."""
    tiny = x < 2.0 ** (1 - p.bias)
    k, f = _decompose(p, select(tiny, x * 2.0**p.mantissa, x))
    return k - select(tiny, p.mantissa, 0.0), f


def _log_near_one(p: Precision, f: Expr, small: Like) -> Expr:
    """log(1 + f) + small. As 2 s = f - s f, the rounding of s touches only a small term."""
    s = f / (2 + f)
    z = s * s
    series = polynomial(z, [2 / 3, *(2 * c for c in ATANH[p.width])])
    return f + fma(s, fma(z, series, -f), small)


def _combine(p: Precision, k: Expr, f: Expr, correction: Expr | None = None) -> Expr:
    """k ln 2 + log(1 + f) + correction."""
    head, rest = ln2_parts(p)
    return fma(k, head, _log_near_one(p, f, k * rest if correction is None else fma(k, rest, correction)))


def _at_the_edges(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm` for a positive finite x, else what log x is there."""
    return select(x <= 0, select(equal(x, 0), -math.inf, math.nan), select(x < math.inf, logarithm, x))


def log(p: Precision, x: Expr) -> Expr:
    return _at_the_edges(x, _combine(p, *_decompose_subnormal(p, x)))


def log2(p: Precision, x: Expr) -> Expr:
    """k + log(1 + f) / ln 2, which is k itself at a power of two."""
    k, f = _decompose_subnormal(p, x)
    return _at_the_edges(x, fma(_log_near_one(p, f, 0.0), math.log2(math.e), k))


def log10(p: Precision, x: Expr) -> Expr:
    """k log10(2) + log(1 + f) / ln 10. Only terms under 0.16 are inexact, so a power of ten rounds to its exponent."""
    k, f = _decompose_subnormal(p, x)
    head, rest = p.split(math.log10(2), _LOG10_2_LOW, spare=p.width - p.mantissa - 1)
    return _at_the_edges(x, fma(k, head, fma(_log_near_one(p, f, 0.0), math.log10(math.e), k * rest)))


def log1p(p: Precision, x: Expr) -> Expr:
    """log(u) + (x - (u - 1)) / u with u = 1 + x: the second term restores what rounding u lost."""
    u = 1 + x
    return select(equal(u, 1), x, _at_the_edges(u, _combine(p, *_decompose(p, u), (x - (u - 1)) / u)))


def log1p_of_fraction(p: Precision, x: Expr) -> Expr:
    """log(1 + x) for x from 0 to 1, where k is 0 or 1 and f needs no rounded 1 + x."""
    halved = x > math.sqrt(2) - 1
    return _combine(p, select(halved, 1.0, 0.0), select(halved, fma(x, 0.5, -0.5), x))


def log_in_two_words(p: Precision, x: Expr) -> tuple[Expr, Expr]:
    """log x as a sum, to 2^-10 ulp. The series' first two terms, 2 s + 2 s^3 / 3, are carried in two words."""
    k, f = _decompose_subnormal(p, x)
    divisor, divisor_low = ordered_sum(lift(2.0), f)
    s = f / divisor
    back, back_low = p.product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    z, z_low = p.product(s, s)
    cube, cube_low = p.product(z, s)
    factor, factor_rest = p.split(2 / 3, 2.0**-53 / 3)
    term, term_low = p.product(cube, lift(factor))
    term_low = fma(fma(z_low, s, cube_low), factor, term_low)
    term_low = fma(cube, fma(z, polynomial(z, [2 * c for c in ATANH[p.width]]), factor_rest), term_low)
    term_low = fma(s_low, polynomial(z, [2, 2, 2]), term_low)  # the derivative of 2 atanh(s) is 2 / (1 - z)
    head, rest = ln2_parts(p)
    series, series_low = ordered_sum(s + s, term)
    total, total_low = ordered_sum(k * head, series)
    high, low = ordered_sum(total, fma(k, rest, total_low + series_low + term_low))
    return _at_the_edges(x, high), low
