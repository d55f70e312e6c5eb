"""What each kind of operation takes, and the registry of kinds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from dnnjit.core.errors import InvalidArguments, one_of, shown
from dnnjit.core.memory import check_size
from dnnjit.core.view import channels_last_order
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Quantized
from dnnjit.ops.options import as_axis, as_flag, as_real

REQUIRED = object()
LISTED_BYTES = 48  # of a Python number and its places in a list and a tuple
Lower = TypeVar("Lower", bound=Callable[..., object])
Factor = TypeVar("Factor", Tracer, Quantized)  # an operand of a product


@dataclass(frozen=True)
class Attribute:
    type: str  # as the JSON form names it
    default: object = REQUIRED
    choices: Collection[str] = ()

    def checked(self, name: str, given: object) -> object:
        if self.type.endswith("[]"):
            check_size(LISTED_BYTES * given.size if isinstance(given, np.ndarray) else 0, name)
            is_flat = getattr(given, "ndim", 1) == 1
            items = given.tolist() if hasattr(given, "tolist") and is_flat else given
            if not isinstance(items, list | tuple):
                raise InvalidArguments(f"{name} is {shown(given)}; use a list of numbers")
            return tuple(Attribute(self.type[:-2]).checked(f"an entry of {name}", item) for item in items)
        if self.type == "string":
            spellings = {choice.lower(): choice for choice in self.choices}
            return one_of(name, spellings.get(given.lower(), given) if isinstance(given, str) else given, self.choices)
        if self.type == "s64":
            if not isinstance(given, Integral) or not -(2**63) <= int(given) < 2**63:
                raise InvalidArguments(f"{name} is {shown(given)}; use a whole number")
            return int(given)
        if not isinstance(given, Real):
            raise InvalidArguments(f"{name} is {shown(given)}; use {'a number' if self.type == 'f32' else 'a bool'}")
        return as_real(name, given) if self.type == "f32" else as_flag(name, given)


def choice(*choices: str) -> Attribute:
    """The first is the default."""
    return Attribute("string", choices[0], choices)


FLOAT, INTEGER, FLAG, INTEGERS = (Attribute(name) for name in ("f32", "s64", "bool", "s64[]"))
SOME_INTEGERS, ON, OFF = Attribute("s64[]", ()), Attribute("bool", True), Attribute("bool", False)
DATA_FORMAT = {"data_format": choice("NXC", "NCX")}


@dataclass(frozen=True)
class Schema:
    """`lower(context, *inputs)` calls dnnjit's operations on traced values, and gives the result or a tuple."""

    lower: Callable[..., object]
    attributes: Mapping[str, Attribute]
    inputs: Collection[int] = (1,)  # how many there may be
    outputs: Collection[int] = (1,)
    sizes_at: int | None = None  # an optional input that would give sizes only at run time
    takes_quantized: bool = False  # whether a dequantized input may arrive as a `Quantized`
    in_place: bool = False  # whether each result depends only on its own place, or row, of the inputs


SCHEMAS: dict[str, Schema] = {}


def kind(name: str, attributes: Mapping[str, Attribute] | None = None, **traits: Any) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        SCHEMAS[name] = Schema(lower, attributes or {}, **traits)
        return lower

    return register


@dataclass(frozen=True)
class OpInfo:
    """One operation as its lowering sees it. Indexing gives an attribute, or its default."""

    attributes: Mapping[str, Any]
    dtype: str | None  # of the first result; None where the graph leaves it open
    results: int
    fpmath: str | None

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def channels_first(self, x: Factor) -> Factor:
        """An image in its `data_format`, as (N, C, *spatial)."""
        rank: int = len(x.shape)
        return permuted(x, (0, rank - 1, *range(1, rank - 1))) if self["data_format"] == "NXC" and rank > 2 else x

    def in_data_format(self, y: Tracer) -> Tracer:
        return permuted(y, channels_last_order(y.ndim)) if self["data_format"] == "NXC" and y.ndim > 2 else y

    def channel_axis(self, rank: int) -> int:
        return as_axis(1 if self["data_format"] == "NCX" else -1, rank)


def permuted(x: Factor, axes: tuple[int, ...]) -> Factor:
    """A traced value, or a `Quantized` of them, with its axes in another order."""
    if not isinstance(x, Quantized):
        return x.transpose(axes) if getattr(x, "ndim", 0) else x
    return replace(x, **{part: permuted(getattr(x, part), axes) for part in ("values", "scale", "zero_point")})
