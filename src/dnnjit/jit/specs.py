"""Kernel descriptions: the request, the cache key and the source of the code, in one object.

A planner fills a `Spec`'s fields with plain values, which are compiled in, and with markers, which stand for
arguments. While the kernel is traced, the same fields hold ints and `Value`s, so one source serves both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from dnnjit.core.view import Buffer
from dnnjit.jit.values import Int

T = TypeVar("T")


class Spec:
    """Base of frozen dataclasses whose fields may hold markers, alone or in tuples and other specs."""


@dataclass(frozen=True, slots=True)
class Argument:
    """A 64-bit integer that is passed when the kernel runs: `value`, plus the buffer's address where there is one."""

    value: int
    buffer: Buffer | None = None
    is_specialized: bool = False  # compiled in until it is seen to vary


def constant(value: int) -> Int:
    """A model extent: always compiled in."""
    return value


def runtime(value: int) -> Int:
    """A data extent: always an argument."""
    return Argument(value)


def specialized(value: int) -> Int:
    """A size that is worth compiling in, unless that would mean a compilation for each of many values."""
    return Argument(value, is_specialized=True)


def outline(spec: object, arguments: list[Argument]) -> object:
    """A hashable key for `spec` without its arguments' values. Those are appended to `arguments`."""
    if isinstance(spec, Argument):
        arguments.append(spec)
        return Argument if spec.buffer is None else Buffer
    if type(spec) is tuple:
        return tuple([item if type(item) is int else outline(item, arguments) for item in spec])
    if isinstance(spec, Spec):
        return type(spec), outline(tuple(vars(spec).values()), arguments)
    return spec


def fill(spec: T, value_of: Callable[[Argument], Int]) -> T:
    """`spec` with each argument replaced, in the order of `outline`."""
    if isinstance(spec, Argument):
        return value_of(spec)
    if type(spec) is tuple:
        return cast(T, tuple(fill(item, value_of) for item in cast(tuple[object, ...], spec)))
    if isinstance(spec, Spec):
        return cast(T, type(spec)(**{name: fill(item, value_of) for name, item in vars(spec).items()}))
    return spec
