"""The table from ONNX's operators onto the public operations.

A rule takes a `Call`, then the node's inputs by position and its attributes by keyword. So one parameter serves for
what was an attribute in an old opset and is an input in a new one, and the signature says what is supported.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.frontends.common.indexing import on_axis
from dnnjit.frontends.onnx.model import Node
from dnnjit.ops.options import as_axis

Value: TypeAlias = Any  # a traced value, or None for an input that is left out
Ints: TypeAlias = Any  # a list of whole numbers, or None


@dataclass(frozen=True)
class Call:
    """What a rule may ask about its node."""

    opset: int
    outputs: int  # how many are wanted
    dtypes: Sequence[np.dtype]  # of the static inputs
    _known: dict[Value, np.ndarray]
    _quantized: dict[Value, dj.Quantized]

    def at_opset(self, opset: int) -> "Call":
        return replace(self, opset=opset)

    def known(self, x: Value) -> np.ndarray | None:
        """The values of a small constant."""
        return self._known.get(x)

    def narrow(self, x: Value) -> Any:
        """What `x` was dequantized from, or else itself."""
        return self._quantized.get(x, x)

    def dequantized(self, q: dj.Quantized, dtype: Any) -> Value:
        """If all its readers take it `narrow`, this is never computed."""
        x = dj.dequantize(q, out_dtype=dtype)
        self._quantized[x] = q
        return x


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: inspect.Signature
    static: frozenset[int]  # the inputs whose values are needed while tracing; the rule gets them as lists and numbers


RULES: dict[str, Rule] = {}
INTERNAL = "\0"  # starts the name of an operator that only rewriting makes


def rule(*operators: str, static: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        defaults = inspect.unwrap(function).__kwdefaults__ or {}  # ONNX's float attributes are f32, and so are these
        defaults.update({name: float(np.float32(n)) for name, n in defaults.items() if isinstance(n, float)})
        signature = inspect.signature(function)
        positions = frozenset(list(signature.parameters).index(name) - 1 for name in static)
        RULES.update(dict.fromkeys(operators, Rule(function, signature, positions)))
        return function

    return register


@contextmanager
def blamed_on(node: Node) -> Iterator[None]:
    """Names the node in an error. An attribute or operand of the wrong kind fails wherever its rule first uses it."""
    try:
        yield
    except (InvalidArguments, Unimplemented) as error:
        raise type(error)(f"{node}: {error}") from None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError) as error:
        raise InvalidArguments(f"{node}: its inputs and attributes do not fit together ({error!r})") from error


class Only:
    """Annotates an attribute with the values that its rule supports. Loading refuses any other."""

    def __init__(self, *values: Any) -> None:
        self.values = values

    def allows(self, given: Any) -> bool:
        return any(type(given) is type(each) and given == each for each in self.values)

    def __str__(self) -> str:
        return f"use {' or '.join(map(repr, self.values))}"


def only(name: str, given: Any, *supported: Any) -> None:
    if not (choices := Only(*supported)).allows(given):
        raise Unimplemented(f"{name} is {shown(given)}; {choices}")


def constant(values: Any, dtype: Any = None) -> Value:
    return dj.traced(dj.pack(np.asarray(values, dtype)))


def is_real(x: Value) -> bool:
    return as_dtype(x.dtype).is_float


def as_type(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else dj.cast(x, dtype)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, laid along one axis of so many."""
    return x.reshape([x.size if a == as_axis(axis, rank) else 1 for a in range(rank)])


def as_matrix(x: Value, axis: int) -> Value:
    """The axes before `axis` as rows, and the others as columns."""
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def sliced(x: Value, axis: int, part: slice) -> Value:
    return x[on_axis(axis, x.ndim, part)]


def scalar(given: Any) -> Any:
    """A static input that files give with or without a dimension."""
    (value,) = np.ravel(given).tolist()
    return value
