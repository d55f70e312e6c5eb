"""The table from ONNX's operators onto the public operations.

A rule takes a `NodeInfo`, then the node's inputs by position and its attributes by keyword. So one parameter serves for
what was an attribute in an old opset and is an input in a new one, and the signature says what is supported.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy import typing as npt

import dnnjit as dj
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.frontends.common.types import Maybe
from dnnjit.frontends.onnx.model import Node
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import DTypeLike
from dnnjit.ops.options import as_axis

Factor: TypeAlias = Tracer | dj.Quantized  # an operand of a product
Static: TypeAlias = float | Sequence[float]  # a static input, which may come with or without a dimension
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class NodeInfo:
    """What a rule may ask about its node."""

    opset: int
    outputs: int  # how many are wanted
    dtypes: Sequence[np.dtype]  # of the static inputs
    _known: dict[Tracer, np.ndarray]
    _quantized: dict[Tracer, dj.Quantized]

    def at_opset(self, opset: int) -> "NodeInfo":
        return replace(self, opset=opset)

    def known(self, x: Maybe) -> np.ndarray | None:
        """The values of a small constant."""
        return None if x is None else self._known.get(x)

    def as_quantized(self, x: Tracer) -> Factor:
        """What `x` was dequantized from, or else itself."""
        return self._quantized.get(x, x)

    def dequantized(self, q: dj.Quantized, dtype: DTypeLike) -> Tracer:
        """The result is never computed if all its readers take it `as_quantized`."""
        x = dj.dequantize(q, out_dtype=dtype)
        self._quantized[x] = q
        return x


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]  # it gives one result or several
    signature: inspect.Signature
    static: frozenset[int]  # the inputs whose values are needed while tracing; the rule gets them as lists and numbers


RULES: dict[str, Rule] = {}
INTERNAL = "\0"  # starts the name of an operator that only rewriting makes


def rule(*operators: str, static: Sequence[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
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

    def __init__(self, *values: object) -> None:
        self.values = values

    def allows(self, given: object) -> bool:
        return any(type(given) is type(each) and given == each for each in self.values)

    def __str__(self) -> str:
        return f"use {' or '.join(map(repr, self.values))}"


def only(name: str, given: object, *supported: object) -> None:
    if not (choices := Only(*supported)).allows(given):
        raise Unimplemented(f"{name} is {shown(given)}; {choices}")


def constant(values: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Tracer:
    return dj.traced(dj.pack(np.asarray(values, dtype)))


def is_float(x: Tracer) -> bool:
    return as_dtype(x.dtype).is_float


def as_type(x: Tracer, dtype: DTypeLike) -> Tracer:
    return x if x.dtype == dtype else dj.cast(x, dtype)


def as_matrix(x: Tracer, axis: int) -> Tracer:
    """The axes before `axis` as rows, and the others as columns."""
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def scalar(given: Static) -> Any:
    """The one number of a static input."""
    (value,) = np.ravel(given).tolist()
    return value
