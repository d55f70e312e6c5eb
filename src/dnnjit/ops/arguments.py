"""Walks over nested arguments: lists, tuples, `Quantized`, `Dropout` and operations."""

from collections.abc import Callable, Iterator

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import check_list
from dnnjit.ops.base import Op, Outputs
from dnnjit.ops.operands import Array, Dropout, Quantized

MAX_NESTING = 16
WRAPPERS = (Quantized, Dropout)


def check_nesting(given: object, depth: int) -> None:
    check_list(given)
    if depth > MAX_NESTING:
        raise InvalidArguments(f"an argument is nested more than {MAX_NESTING} deep")


def leaves(given: Array, depth: int = 0) -> Iterator[Array]:
    """All that lists, tuples, wrappers and operations hold."""
    if isinstance(given, list | tuple | Quantized | Dropout | Op):
        check_nesting(given, depth)
        for item in given if isinstance(given, list | tuple) else vars(given).values():
            yield from leaves(item, depth + 1)
    else:
        yield given


def rebuilt(given: Array, change: Callable[[Array], Array], into: tuple[type, ...] = (), depth: int = 0) -> Array:
    """With `change` applied to whatever is not a list, a tuple, an operation, or a wrapper of the types `into`."""
    if type(given) in (list, tuple, Outputs):
        check_nesting(given, depth)
        return type(given)([rebuilt(item, change, into, depth + 1) for item in given])
    if isinstance(given, Op):
        return given.map(lambda field: rebuilt(field, change, into, depth))
    if isinstance(given, into):
        return type(given)(*rebuilt(tuple(vars(given).values()), change, into, depth))
    return change(given)


def as_tuple(result: Array) -> tuple[Array, ...]:
    """An operation's results, whether it gives one or several."""
    return result if isinstance(result, tuple) else (result,)
