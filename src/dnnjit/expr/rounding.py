"""Rounding to the values of a narrower type, while staying in the compute type."""

from collections.abc import Callable

from dnnjit.core.dtypes import DType
from dnnjit.expr.functions import binade
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import at_least, clamp, floor, rint, select

INFINITY = float("inf")


def saturated(x: Expr, dtype: DType) -> Expr:
    """A finite float brought within a float type's range. NaN and infinity stay."""
    return select(abs(x) < INFINITY, clamp(x, -dtype.largest, dtype.largest), x)


def _on_grid(x: Expr, dtype: DType, whole: Callable[[Expr], Expr]) -> Expr:
    """`whole` applied to x counted in the type's last place. The scalings are exact, and meet no subnormal."""
    if not dtype.is_float:
        return whole(x)
    base = at_least(binade(x), dtype.least_normal)
    rounded = whole(x / base * 2.0**dtype.mantissa) * 2.0**-dtype.mantissa * base
    return select(abs(x) < INFINITY, rounded, x)


def nearest(x: Expr, dtype: DType) -> Expr:
    """What storing x would leave, for an x within the type's range."""
    return _on_grid(x, dtype, rint)


def stochastic(x: Expr, dtype: DType, uniform: Expr) -> Expr:
    """One of the type's two values around x, so that its mean over `uniform`, from 0 to 1, is x."""

    def whole(units: Expr) -> Expr:
        below = floor(units)
        return select(uniform < units - below, below + 1, below)

    return _on_grid(saturated(x, dtype) if dtype.is_float else x, dtype, whole)
