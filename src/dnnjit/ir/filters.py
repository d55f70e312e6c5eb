"""Weights on their way to a transformed layout."""

from dataclasses import dataclass
from fractions import Fraction

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.epilogue import Epilogue


@dataclass(frozen=True)
class FilterTransform:
    """w[g, t..., i, c] is copied to `plain`[g, panel, t..., i, column], whose spare columns become zeros.

    The epilogue's one output is `plain` with a matrix applied along each axis of taps. `limits`[g, panel, :] tell
    which inputs those transforms suit, where their expected `error` is not 0. It is 0 for pairs of 16-bit integers.
    """

    w: View
    plain: View
    limits: View
    matrices: tuple[tuple[tuple[Fraction, ...], ...], ...]
    epilogue: Epilogue
    compute_type: DType
    error: float

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.w,)
