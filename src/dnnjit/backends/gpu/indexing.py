"""Indices as expressions, so that a window, a gather or a run of scales is only another way to reach an element.

Indices are 64-bit integers. A `Size` is an argument of its kernel, so a new shape builds nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import quotient, select

Index = Sequence[Expr]

ZERO, ONE, ALWAYS = Expr("integer", (), 0), Expr("integer", (), 1), Expr("true")
SMALL_BITS = 31  # an index of so many bits is divided by a multiplication


@dataclass(frozen=True, eq=False)
class Size:
    """Each is an argument of its own, so that sizes which happen to be equal make no new kernel."""

    value: int


def variable(name: str) -> Expr:
    return Expr("index", (), name)


def argument(value: int) -> Expr:
    return Expr("size", (), Size(value))


def size(value: int) -> Expr:
    """0 and 1 shape the code."""
    return ZERO if value == 0 else ONE if value == 1 else argument(value)


def plus(*terms: Expr) -> Expr:
    return reduce(Expr.__add__, [term for term in terms if term is not ZERO] or [ZERO])


def times(index: Expr, factor: int) -> Expr:
    return ZERO if index is ZERO or not factor else index if factor == 1 else index * argument(factor)


def both(*conditions: Expr) -> Expr:
    return reduce(Expr.__and__, [condition for condition in conditions if condition is not ALWAYS] or [ALWAYS])


def where(condition: Expr, value: Expr, otherwise: Expr | float) -> Expr:
    return value if condition is ALWAYS else select(condition, value, otherwise)


def divided(index: Expr, divisor: int, bound: int) -> Expr:
    """index // divisor, for an index from 0 to `bound` (Granlund and Montgomery, 1994)."""
    if divisor <= 1 or index is ZERO:
        return index
    if max(bound, divisor) >= 1 << SMALL_BITS:
        return quotient(index, argument(divisor))
    shift = SMALL_BITS + (divisor - 1).bit_length()
    return index * argument(-(-(1 << shift) // divisor)) >> argument(shift)


def digits(index: Expr, shape: Sequence[int]) -> list[Expr]:
    """The place in `shape` of a row-major number."""
    found, total = [], prod(shape)
    for axis in reversed(range(len(shape))):
        if shape[axis] <= 1:
            found.append(ZERO)
        elif all(n <= 1 for n in shape[:axis]):
            found.append(index)
        else:
            above = divided(index, shape[axis], total)
            found.append(index - times(above, shape[axis]))
            index = above
    return found[::-1]


def numbered(index: Index, shape: Sequence[int]) -> Expr:
    """The inverse of `digits`."""
    return plus(*(times(i, prod(shape[axis + 1 :])) for axis, i in enumerate(index)))
