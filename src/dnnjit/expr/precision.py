"""A format of floats, and arithmetic in it that is exact: powers of two, and sums and products in two words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import bits, fma, from_bits


@dataclass(frozen=True)
class Precision:
    width: int  # 32 or 64
    fused: bool  # fma rounds once

    @property
    def mantissa(self) -> int:
        """Stored bits of the significand."""
        return 23 if self.width == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.width == 32 else 1023

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to a whole number, and leaves that number in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa

    def split(self, high: float, low: float = 0.0, spare: int = 0) -> tuple[float, float]:
        """The constant high + low as a float of this format whose last `spare` bits are 0, and the remainder."""
        step = 2.0 ** (math.frexp(high)[1] - 1 - self.mantissa + spare)
        head = round(high / step) * step
        return head, high - head + low

    def exponent_field(self, rounded: Expr) -> Expr:
        """n in the place of a float's exponent, for rounded = rounder + n."""
        return bits(rounded) << self.mantissa

    def binade(self, x: Expr) -> Expr:
        return from_bits(bits(x) & 2 * self.bias + 1 << self.mantissa)

    def product(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """a b rounded, and what the rounding lost."""
        high = a * b
        if self.fused:
            return high, fma(a, b, -high)
        # Dekker's product, of halves that are cut by a mask and so cannot overflow.
        (a1, a2), (b1, b2) = self._halves(a), self._halves(b)
        low = a1 * b1 - high + a1 * b2 + a2 * b1
        # Of an odd number of digits the lower halves have the more, and their product would be one digit too long.
        for part in (a2,) if self.mantissa % 2 else self._halves(a2):
            low += part * b2
        return high, low

    def _halves(self, x: Expr) -> tuple[Expr, Expr]:
        upper = from_bits(bits(x) & -(1 << self.mantissa // 2 + 1))
        return upper, x - upper

    def with_sign(self, magnitude: Expr, x: Expr) -> Expr:
        return from_bits(bits(magnitude) | bits(x) & 1 << self.width - 1)


def ordered_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """large + small rounded, and what the rounding lost. `large` is 0 or has the greater exponent."""
    high = large + small
    return high, large - high + small


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """c[0] + c[1] x + c[2] x^2 + ... by Horner's rule."""
    total = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x + coefficient if total is lift(1.0) else fma(total, x, coefficient)
    return total
