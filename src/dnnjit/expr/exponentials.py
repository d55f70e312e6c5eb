"""The exponential and its relatives, in primitives. Each is within 4 ulp; tests/test_activations.py measures them.

All start from x = n ln 2 + r with |r| <= ln(2) / 2. Those that divide anyway then use the identity
e^r = (c + r) / (c - r), where c = r coth(r / 2) is even in r and so needs half the terms of a polynomial for e^r.
Arguments are clamped to where the result has reached its limit, by instructions that keep a NaN.
"""

import math
from collections.abc import Callable

from dnnjit.expr.coefficients import COTH, EXP, EXPM1
from dnnjit.expr.logarithms import LN2, ln2_parts, log1p_of_fraction, log_in_two_words
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.precision import Precision, polynomial
from dnnjit.expr.primitives import at_least, at_most, bits, clamp, equal, fma, from_bits, not_equal, rint, select, sqrt


def _vanishing(p: Precision) -> float:
    """Below this, e^x rounds to 0 even when multiplied by 2^40."""
    return -(p.bias + p.mantissa + 42) * LN2


def _saturating(p: Precision) -> float:
    """Above this, 1 + e^-x rounds to 1."""
    return math.ceil((p.mantissa + 3) * LN2)


def _reduce(p: Precision, x: Expr, offset: int, low: Expr | None = None) -> tuple[Expr, Expr]:
    """rounder + offset + n and r, for x + low = n ln 2 + r."""
    rounded = fma(x, 1 / LN2, p.rounder + offset)
    n = rounded - (p.rounder + offset)
    head, rest = ln2_parts(p)
    r = fma(n, -head, x)  # exact
    return rounded, fma(n, -rest, r) if low is None else r + fma(n, -rest, low)


def _coth(p: Precision, r: Expr, unit: float = 1.0) -> Expr:
    """The c for which e^(unit r) = (c + r) / (c - r)."""
    return polynomial(r * r, [c * unit ** (2 * i - 1) for i, c in enumerate(COTH[p.width])])


def _expm1_reduced(p: Precision, r: Expr) -> Expr:
    return fma(r * r, polynomial(r, EXPM1[p.width]), r)


def _exp_factors(p: Precision, x: Expr, low: Expr | None = None, precise: bool = True) -> tuple[Expr, Expr]:
    """Two normal floats whose product is e^(x + low), for a clamped x. The second is a power of two.

    `precise` pays two more operations for 1 ulp in place of 2.5, where further roundings follow.
    """
    rounded, r = _reduce(p, x, 2 * p.bias, low)
    half = bits(rounded) >> 1
    first, second = (from_bits(n << p.mantissa) for n in (half, bits(rounded) - half))
    return (1 + _expm1_reduced(p, r) if precise else polynomial(r, EXP[p.width])) * first, second


def _clamp_exponent(p: Precision, x: Expr) -> Expr:
    return clamp(x, _vanishing(p), (p.bias + 1.25) * LN2)


def _exponent_product(p: Precision, a: Expr, b: Expr, b_low: Expr | None = None) -> tuple[Expr, Expr]:
    """a (b + b_low) in two words, since e^y magnifies y's rounding |y| times. The low word is always finite."""
    high, low = p.product(a, b)
    return high, select(abs(high) < -_vanishing(p), low if b_low is None else fma(a, b_low, low), 0.0)


def exp(p: Precision, x: Expr) -> Expr:
    value, scale = _exp_factors(p, _clamp_exponent(p, x), precise=False)
    return value * scale


def exp_nonpositive(p: Precision, x: Expr) -> Expr:
    """At the clamp, 2^n has an exponent field of 0, and is 0."""
    rounded, r = _reduce(p, at_least(x, (0.25 - p.bias) * LN2), p.bias)
    return polynomial(r, EXP[p.width]) * from_bits(p.exponent_field(rounded))


def expm1(p: Precision, x: Expr) -> Expr:
    """2 (h (e^r - 1) + h - 1/2) with h = 2^(n - 1), which is finite wherever the result is."""
    rounded, r = _reduce(p, clamp(x, -_saturating(p), (p.bias + 1.25) * LN2), p.bias - 1)
    h = from_bits(p.exponent_field(rounded))
    half = fma(h, _expm1_reduced(p, r), h - 0.5)
    return select(abs(x) < 2.0 ** -(p.mantissa + 2), x, half + half)


def tanh(p: Precision, x: Expr) -> Expr:
    """(m + r) / (m + c) with m = (2^n - 1) (c + r) / 2, for |x| = n ln(2) / 2 + r and c = r coth r.

    Near 0, m is 0 and nothing cancels. One word of ln 2 is enough, because tanh flattens faster than n grows.
    """
    a = at_most(abs(x), _saturating(p) / 2 + 1)
    rounder = p.rounder + p.bias - 1
    rounded = fma(a, 2 / LN2, rounder)
    r = fma(rounded - rounder, -LN2 / 2, a)
    c, k = _coth(p, r, 2), from_bits(p.exponent_field(rounded)) - 0.5
    return p.with_sign(fma(k, c + r, r) / fma(k, c + r, c), x)


def _lift(p: Precision) -> int:
    """2^this times e^x is a normal float from `_vanishing` to `_saturating`."""
    return p.mantissa + 45


def _logistic_fraction(p: Precision, rounded: Expr, r: Expr, unit: float = 1.0) -> tuple[Expr, Expr]:
    """2^n (c + r) and 2^n (c + r) + c - r, both times 2^lift, so that only their quotient can underflow."""
    c = _coth(p, r, unit)
    numerator = from_bits(bits(c + r) + p.exponent_field(rounded))  # may lose a NaN, which c - r keeps
    return numerator, fma(c - r, 2.0 ** _lift(p), numerator)


def logistic(p: Precision, x: Expr) -> Expr:
    numerator, denominator = _logistic_fraction(p, *_reduce(p, clamp(x, _vanishing(p), _saturating(p)), _lift(p)))
    return numerator / denominator


def silu(p: Precision, x: Expr) -> Expr:
    """x logistic(x), which above the clamp grows by as much as x does."""
    floored = at_least(x, _vanishing(p))
    clamped = at_most(floored, _saturating(p))
    numerator, denominator = _logistic_fraction(p, *_reduce(p, clamped, _lift(p)))
    return clamped * numerator / denominator - (clamped - floored)


def swish(p: Precision, x: Expr, alpha: Expr) -> Expr:
    """x logistic(alpha x). Far down the tail, the quotient stays lifted until x has multiplied it."""
    y, low = _exponent_product(p, alpha, x)
    numerator, denominator = _logistic_fraction(p, *_reduce(p, clamp(y, _vanishing(p), _saturating(p)), _lift(p), low))
    drop = select(y < -p.bias / 2, 2.0 ** -_lift(p), 1.0)
    return select(y < _vanishing(p), 0.0, x) * (numerator / (denominator * drop)) * drop


def gelu_tanh(p: Precision, x: Expr) -> Expr:
    """x logistic(x w ln 2) with w = 2 sqrt(2 / pi) (1 + 0.044715 x^2) / ln 2: reduced in base 2, r is x w - n."""
    lowest, highest = (-11.0, 5.5) if p.width == 32 else (-21.75, 7.5)  # inside `_vanishing`, past `_saturating`
    floored = at_least(x, lowest)
    clamped = at_most(floored, highest)
    slope = 2 * math.sqrt(2 / math.pi) / LN2
    w = fma(clamped * clamped, 0.044715 * slope, slope)
    rounded = fma(clamped, w, p.rounder + _lift(p))
    numerator, denominator = _logistic_fraction(p, rounded, fma(clamped, w, p.rounder + _lift(p) - rounded), LN2)
    return floored * (numerator / denominator)


def mish(p: Precision, x: Expr) -> Expr:
    """x tanh(log(1 + e)) = x n / (n + 2) with n = e (e + 2) and e = e^x."""
    clamped = clamp(x, _vanishing(p), _saturating(p))
    value, scale = _exp_factors(p, clamped)
    e = value * scale
    numerator = fma(value, e, value + value)
    return select(x > _saturating(p), x, clamped * (numerator / fma(numerator, scale, 2.0)) * scale)


def soft_relu(p: Precision, x: Expr, alpha: Expr) -> Expr:
    """(max(y, 0) + log1p(e^-|y|)) / alpha for y = alpha x. Where log1p(e) is e, it divides before it underflows."""
    if alpha is lift(1.0):
        value, scale = _exp_factors(p, at_least(-abs(x), _vanishing(p)))
        return at_least(x, 0.0) + log1p_of_fraction(p, value * scale)
    y, low = _exponent_product(p, alpha, x)
    value, scale = _exp_factors(p, at_least(-abs(y), _vanishing(p)), select(y > 0, -low, low))
    far = abs(y) > _saturating(p)
    tail = select(far, value, log1p_of_fraction(p, value * scale))
    return fma(tail / alpha, select(far, scale, 1.0), select(y > 0, x, 0.0))


def _root(x: Expr) -> Expr:
    """x^0.5, which differs from sqrt(x) at -0 and -inf."""
    return select(equal(x, -math.inf), math.inf, abs(sqrt(x)))


# The exponents that a few operations reach within 2.5 ulp.
SHORT_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: lift(1.0),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _root,
    1.5: lambda x: abs(x) * _root(x),
    -0.5: lambda x: 1 / _root(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
}


def power(p: Precision, x: Expr, y: Expr) -> Expr:
    """e^(y log |x|) with the exponent in two words, then the special cases of C's pow."""
    if y.op == "const" and y.payload in SHORT_POWERS:
        return SHORT_POWERS[y.payload](x)
    exponent, low = _exponent_product(p, y, *log_in_two_words(p, abs(x)))
    value, scale = _exp_factors(p, _clamp_exponent(p, exponent), low)
    magnitude = select(equal(abs(x), 1) | equal(y, 0), 1.0, value * scale)
    whole = equal(rint(y), y)
    signed = select(whole & not_equal(rint(y * 0.5), y * 0.5), p.with_sign(magnitude, x), magnitude)
    return select(~whole & (x < 0) & (x > -math.inf), math.nan, signed)
