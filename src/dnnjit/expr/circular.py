"""sin, cos and fmod in primitives: the functions that take whole multiples of something away from x.

With |x| = n pi / 2 + r and |r| about pi / 4 at most, sin and cos are +-sin r or +-cos r, by n's last two bits.
"""

import math
from fractions import Fraction
from functools import cache

from dnnjit.expr import primitives
from dnnjit.expr.node import Expr, X, lift
from dnnjit.expr.precision import Precision, polynomial
from dnnjit.expr.primitives import OPERANDS, as_f64, at_least, bits, equal, fma, from_bits, narrow, rarely, rint, select

_PI_BITS = 1300  # past the greatest f64's exponent, by more than its nearest approach to a multiple of pi / 2
_LIMB_BITS = 45  # 128 limbs of this many bits add up exactly in f64


@cache
def _half_pi() -> Fraction:
    """By Machin's formula."""

    def arccot(n: int) -> int:
        return sum((-1) ** i * ((1 << _PI_BITS) // (n ** (2 * i + 1) * (2 * i + 1))) for i in range(_PI_BITS // 4))

    return Fraction(8 * arccot(5) - 2 * arccot(239), 1 << _PI_BITS)


def _words(value: Fraction, widths: list[int]) -> list[Fraction]:
    """`value` as a sum of numbers with so many significant bits each."""
    words = []
    for width in widths:
        exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
        exponent += abs(value) >= Fraction(2) ** exponent
        step = Fraction(2) ** (exponent - width)
        words.append(round(value / step) * step)
        value -= words[-1]
    return words


def _near_bits(p: Precision) -> int:
    """`_reduce_near` serves arguments under 2^this."""
    return {(32, True): 17, (32, False): 8, (64, True): 30, (64, False): 20}[p.width, p.fused]


def _reduce_near(p: Precision, a: Expr) -> tuple[Expr, Expr]:
    """rounder + n and r, by Cody and Waite. Without a fused multiply-add, n times a word of pi / 2 must be exact."""
    whole = p.mantissa + 1
    rounded = fma(a, 2 / math.pi, p.rounder)
    for word in _words(_half_pi(), [whole] * 3 if p.fused else [whole - _near_bits(p)] * 3 + [whole]):
        a = fma(rounded - p.rounder, -float(word), a)
    return rounded, a


def _reduce_far(p: Precision, a: Expr) -> tuple[Expr, Expr]:
    """The same for any size, by Payne and Hanek: a times each word of 2 / pi, modulo 4, summed in fixed point."""
    wide, a, limbs = Precision(64, p.fused), as_f64(a), [lift(0.0)] * 3
    width = 53 if p.fused else 26  # so that each product is exactly two words
    for word in _words(1 / _half_pi(), [width] * math.ceil((p.bias + 2 * p.mantissa + 35) / width)):
        scale = 2**512 if abs(word) < 2.0**-512 else 1  # the last words are under the least f64
        factor = fma(a, 0.0, float(word * scale))  # a number alone would have the compute type
        for term in wide.product(a * (1 / scale), factor):
            term = term - 4 * rint(term * 0.25)
            for i in range(2):
                rounder = wide.rounder * 2.0 ** (-_LIMB_BITS * (i + 1))
                limb = term + rounder - rounder
                limbs[i], term = limbs[i] + limb, term - limb
            limbs[2] += term
    n = rint(limbs[0])
    high = limbs[0] - n + limbs[1]
    low = limbs[0] - n - high + limbs[1] + limbs[2]
    head, rest = map(float, _words(_half_pi(), [53, 53]))
    return narrow(n) + p.rounder, narrow(fma(high, head, fma(high, rest, low * head)))


def _from_quadrant(p: Precision, rounded: Expr, r: Expr, quarters: int) -> Expr:
    """sin((n + quarters) pi / 2 + r). On so short an interval, Taylor's series need no more terms than fitted ones."""
    z, terms, quadrant = r * r, range(1, 5 if p.width == 32 else 9), bits(rounded) + quarters
    sine = fma(r * z, polynomial(z, [(-1) ** i / math.factorial(2 * i + 1) for i in terms]), r)
    cosine = polynomial(z, [1, *((-1) ** i / math.factorial(2 * i) for i in terms)])
    return from_bits(bits(select(equal(quadrant & 1, 0), sine, cosine)) ^ (quadrant & 2) << p.width - 2)


def _shifted_sine(p: Precision, a: Expr, quarters: int) -> Expr:
    near, far = _from_quadrant(p, *_reduce_near(p, a), quarters), _from_quadrant(p, *_reduce_far(p, X), quarters)
    return rarely(a >= 2.0 ** _near_bits(p), far, near, a)


def sin(p: Precision, x: Expr) -> Expr:
    return from_bits(bits(_shifted_sine(p, abs(x), 0)) ^ bits(x) & 1 << p.width - 1)


def cos(p: Precision, x: Expr) -> Expr:
    return _shifted_sine(p, abs(x), 1)


def _less_multiples(p: Precision, x: Expr, y: Expr) -> Expr:
    """x - trunc(x / y) y. What a rounded quotient leaves is always a float of the format, so this is exact."""
    high, low = p.product(primitives.trunc(x / y), y)
    return x - high - low


def _shrunk(p: Precision, x: Expr, y: Expr) -> Expr:
    """A positive x less a multiple of y, so that its quotient is short. Each step takes y times a power of two."""
    normal = select(y < 1, y * 2.0**p.mantissa, y)
    significand, stride = normal / p.binade(normal), p.mantissa - 2
    x -= at_least(significand * p.binade(x), y)  # after this, no product overflows
    for _ in range((2 * p.bias + p.mantissa) // stride):
        x = _less_multiples(p, x, at_least(significand * p.binade(x) * 2.0**-stride, y))
    return x


def fmod(p: Precision, x: Expr, y: Expr) -> Expr:
    size, divisor = abs(x), abs(y)
    is_far = (size > divisor * 2.0**p.mantissa) | (size > 2.0**p.bias)
    rest = _less_multiples(p, rarely(is_far, _shrunk(p, *OPERANDS), size, size, divisor), divisor)
    return p.with_sign(select(size < divisor, size, select(rest < 0, rest + divisor, abs(rest))), x)
