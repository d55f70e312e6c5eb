"""Checks of the arguments that are not arrays. Each gives the plain value, or raises with the option's name."""

from numbers import Integral, Real

from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.view import Shape, View
from dnnjit.ir.families import SparseViews


def describe(given: object) -> str:
    if isinstance(given, SparseViews):
        return "a Sparse, which only matmul takes"
    if isinstance(given, View):
        return f"an array of shape {given.shape}"
    return shown(given) if given is None or isinstance(given, str | Real) else f"a {type(given).__name__}"


def as_real(name: str, given: object) -> float:
    if not isinstance(given, Real):
        raise InvalidArguments(f"{name} is {describe(given)}; use a number")
    try:
        return float(given)
    except OverflowError:
        raise InvalidArguments(f"{name} is {describe(given)}; use a number that f64 can hold") from None


def as_integer(name: str, given: object, least: int | None = None) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise InvalidArguments(f"{name} is {describe(given)}; use a whole number")
    if abs(int(given)) >= 2**40:
        raise InvalidArguments(f"{name} is too large; use a number under 2**40")
    if least is not None and int(given) < least:
        raise InvalidArguments(f"{name} is {given}; use {least} or more")
    return int(given)


def as_flag(name: str, given: object) -> bool:
    if not isinstance(given, Integral) or given not in (0, 1):
        raise InvalidArguments(f"{name} is {describe(given)}; use True or False")
    return bool(given)


def as_axis(given: object, rank: int) -> int:
    axis = as_integer("axis", given)
    if not -rank <= axis < rank:
        allowed = f"use {-rank} to {rank - 1}" if rank else "give it one or more"
        raise InvalidArguments(f"axis is {axis}, but x has {rank} dimensions; {allowed}")
    return axis % rank


def as_axes(axis: object, rank: int) -> Shape:
    """One axis, a list of them, or all for None, in rising order."""
    listed = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = tuple(sorted(as_axis(each, rank) for each in listed))
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis is {axis}; name each axis once")
    return axes


def as_group(name: str, given: object, rank: int) -> Shape | None:
    """A group's length along each axis."""
    if given is None:
        return None
    lengths = given if isinstance(given, list | tuple) else [given] * rank
    if len(lengths) != rank:
        raise InvalidArguments(f"{name} has {len(lengths)} lengths; use one number, or one for each of {rank} axes")
    return tuple(as_integer(name, length, 1) for length in lengths)


def axis_set(given: object, rank: int) -> set[int]:
    return {as_axis(axis, rank) for axis in (given if isinstance(given, list | tuple) else [given])}
