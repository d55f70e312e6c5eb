"""Transcendental functions. Each is one node until `expand` writes it in primitives for a precision."""

from collections.abc import Iterable

from dnnjit.expr.node import Expr, apply


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def exp_nonpositive(x: Expr) -> Expr:
    return apply("exp_nonpositive", x)


def expand(roots: Iterable[Expr], bits: int, fused: bool) -> tuple[Expr, ...]:
    """`roots` in primitives alone, for reals of `bits` bits on a target with or without a fused multiply-add."""
    raise NotImplementedError
