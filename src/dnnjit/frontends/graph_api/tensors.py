"""Logical tensors: what a graph knows of its arrays before it has any."""

import builtins
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, one_of, shown
from dnnjit.core.pickles import ByState
from dnnjit.core.view import MAX_RANK

PROPERTIES = ("undef", "variable", "constant", "host_scalar")


def as_id(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < 2**64:
        raise InvalidArguments(f"{name} is {shown(given)}; use a whole number from 0 to 2**64 - 1")
    return int(given)


def _extents(name: str, given: Any) -> tuple[int | None, ...]:
    """With None for -1, which is oneDNN's older mark of an unknown size."""
    is_list = isinstance(given, list | tuple) and len(given) <= MAX_RANK
    if not is_list or not all(n is None or (isinstance(n, Integral) and -1 <= int(n) < 2**62) for n in given):
        raise InvalidArguments(f"{name} is {shown(given)}; use up to {MAX_RANK} sizes, with None for an unknown one")
    return tuple(None if n in (None, -1) else int(n) for n in given)


@dataclass(frozen=True)
class LogicalTensor(ByState):
    """An edge of a `Graph`, named by its `id`. The type, the shape or single dimensions may be None for unknown.

    `layout` is strides in elements, a plain tag such as "acdb", None for row-major, or "any" to let the partition
    choose for a result. `property` is "variable", "constant" (its values never change) or "host_scalar".

    >>> import dnnjit as dj
    >>> dj.LogicalTensor(0, "f32", (2, 3), "ba").desc.strides
    (1, 2)
    """

    id: int
    dtype: Any = None
    shape: Any = None
    layout: str | Sequence[int] | None = None
    property: str = "variable"

    def __post_init__(self) -> None:
        name, checked = f"tensor {as_id('a tensor id', self.id)}", dict[str, object]()
        one_of(f"{name}'s property", self.property, PROPERTIES)
        if self.dtype is not None:
            is_boolean = isinstance(self.dtype, str) and self.dtype == "boolean"
            checked["dtype"] = as_dtype("bool" if is_boolean else self.dtype, name).name
        if self.shape is not None or self.property == "host_scalar":
            checked["shape"] = _extents(f"{name}'s shape", () if self.shape is None else self.shape)
        if self.layout is not None and not isinstance(self.layout, str):
            strides = _extents(f"{name}'s strides", self.layout)
            checked["layout"] = None if None in strides else strides
        vars(self).update(checked, id=int(self.id))
        if self.property == "host_scalar" and self.shape not in ((), (1,)):
            raise InvalidArguments(f"{name} is a host scalar of shape {self.shape}; use ()")
        if self.shape is not None and Desc(self.shape, "f32", self.layout).is_blocked:
            raise InvalidArguments(f"{name}'s layout is {self.layout!r}, which is blocked; use strides or a plain tag")

    @builtins.property
    def desc(self) -> Desc:
        if not self.is_known:
            raise InvalidArguments(f"tensor {self.id} has type {self.dtype} and shape {self.shape}; give all of both")
        return Desc(self.shape, self.dtype, self.layout)

    @builtins.property
    def is_known(self) -> bool:
        """Whether it has a type and every dimension."""
        return self.dtype is not None and self.shape is not None and None not in self.shape

    def admits(self, shape: Sequence[int | None]) -> bool:
        own = shape if self.shape is None else self.shape
        return len(shape) == len(own) and all(None in (m, n) or m == n for m, n in zip(shape, own))

    def merged(self, other: "LogicalTensor") -> "LogicalTensor":
        """All that two mentions of one tensor say."""
        if len({self.dtype, other.dtype} - {None}) > 1 or (other.shape is not None and not self.admits(other.shape)):
            raise InvalidArguments(
                f"tensor {self.id} is {self.dtype} {self.shape} in one place and {other.dtype} {other.shape} in "
                "another; give one id one type and shape"
            )
        shapes = [shape for shape in (self.shape, other.shape) if shape is not None]
        shape = [sizes[-1] if sizes[0] is None else sizes[0] for sizes in zip(*shapes)] if shapes else None
        layout = other.layout if self.layout is None else self.layout
        role = other.property if self.property in ("undef", "variable") else self.property
        return replace(self, dtype=self.dtype or other.dtype, shape=shape, layout=layout, property=role)
