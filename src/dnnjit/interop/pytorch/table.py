"""The table from ATen operators to rules. A rule takes a `Call` and the operator's own arguments, as traced values."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from dnnjit.api.tensors import cast
from dnnjit.api.tracing.values import Tracer
from dnnjit.core.dtypes import DType, as_dtype

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
VIEWS: set[str] = set()  # they cost nothing, so each side of a region's border repeats those that it needs
RANDOM: set[str] = set()
DEFERRED: dict[str, tuple[int, ...]] = {}  # the arguments that a rule gets as nodes, to look at how they were made


class Call(Protocol):
    """What a rule may ask about the node that it translates."""

    node: Any

    @property
    def dtype(self) -> DType:
        """The type of the first result. Whatever a rule gives is cast to the types that PyTorch expects."""

    def needs(self, *results: int) -> bool:
        """Whether anything reads one of these results."""

    def value(self, node: Any) -> Any: ...

    def weights(self, node: Any) -> Any:
        """The second factor of a product: quantized, if it is frozen and that was asked for."""

    def writable(self, x: Any) -> Any:
        """The first argument, to be updated: the input itself if the result would be copied back to it, or a copy."""

    def seed(self) -> Any: ...


def full_name(name: str) -> str:
    """From "add.Tensor", "relu" or "prims::iota"."""
    return ("" if "::" in name else "aten::") + name + ("" if "." in name else ".default")


def name_of(node: Any) -> str:
    target = getattr(node, "target", None)
    if isinstance(target, torch._ops.OpOverload):
        return f"{target.namespace}::{target.__name__}"
    return str(getattr(target, "__name__", target))


def rule(names: str, group: set[str] | None = None, deferred: tuple[int, ...] = ()) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in map(full_name, names.split()):
            RULES[name], DEFERRED[name] = function, deferred
            if group is not None:
                group.add(name)
        return function

    return register


def typed(x: Any, dtype: Any) -> Any:
    """A traced value in a type. A number is left as it is."""
    return cast(x, dtype) if isinstance(x, Tracer) and x.view.dtype is not as_dtype(dtype) else x
