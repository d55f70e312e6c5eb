"""Weights on their way to a transformed layout."""

from dataclasses import dataclass
from fractions import Fraction

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.forms.body import Body


@dataclass(frozen=True)
class FilterTransform:
    """w[g, t..., i, c] is copied to `plain`[g, panel, t..., i, column], whose spare columns become zeros.

    The body's one output is `plain` with a matrix applied along each axis of taps.
    """

    w: View
    plain: View
    matrices: tuple[tuple[tuple[Fraction, ...], ...], ...]
    body: Body
    real: DType
    is_integer: bool = False  # whether w is words of two 16-bit integers

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.w,)
