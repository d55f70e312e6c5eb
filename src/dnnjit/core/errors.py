"""The errors that dnnjit raises."""

import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of every error that dnnjit raises. Nothing has been written when one is raised."""


class InvalidArguments(Error, ValueError):
    """The arguments do not describe a valid operation."""


class OutOfMemory(InvalidArguments, MemoryError):
    """A result, a temporary or a table is too large to be allocated."""


class Unimplemented(Error, NotImplementedError):
    """The operation is valid, but dnnjit cannot run it."""


def shown(value: object) -> str:
    """A user's value for a message: short, and safe where Python refuses to print an integer."""
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a huge number"


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """`value`, which must be one of the named choices."""
    if not isinstance(value, str) or value not in choices:
        raise InvalidArguments(f"{name} is {shown(value)}; use one of {', '.join(choices)}")
    return value


def out_of_memory() -> OutOfMemory:
    return OutOfMemory("there is not enough memory; use smaller operands")


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    """Puts a function's name before the message of each error."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{name}: {error}") from error.__cause__
    except MemoryError as error:
        raise OutOfMemory(f"{name}: {out_of_memory()}") from error
