"""The errors that dnnjit raises."""

from collections.abc import Collection
from typing import Any


class Error(Exception):
    """Base of every error that dnnjit raises. Nothing has been written when one is raised."""


class InvalidArguments(Error, ValueError):
    """The arguments do not describe a valid operation."""


class Unimplemented(Error, NotImplementedError):
    """The operation is valid, but dnnjit cannot run it."""


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which must be one of the named choices."""
    if not isinstance(value, str) or value not in choices:
        raise InvalidArguments(f"{name} is {value!r}; use one of {', '.join(choices)}")
    return value
