"""The table from ATen operators to rules. A rule takes an `AtenCall` and the operator's arguments, traced."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map

from dnnjit.core.dtypes import DType
from dnnjit.frontends.common.types import Ints
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Quantized

Dims: TypeAlias = Ints | int | None
Rule = TypeVar("Rule", bound=Callable[..., object])

RULES: dict[str, Callable[..., object]] = {}
VIEWS: set[str] = set()  # they cost nothing, so each side of a region's border repeats those that it needs
DEFERRED: dict[str, tuple[int, ...]] = {}  # the arguments that a rule gets as nodes, to look at how they were made


class AtenCall(Protocol):
    """What a rule may ask about the node that it translates."""

    node: Node

    @property
    def dtype(self) -> DType:
        """The type of the first result. Whatever a rule gives is cast to the types that PyTorch expects."""

    def needs(self, *results: int) -> bool:
        """Whether anything reads one of these results."""

    def value(self, node: Node) -> Tracer: ...

    def weights(self, node: Node) -> Tracer | Quantized:
        """The second factor of a product: quantized, if it is frozen and that was asked for."""

    def writable(self, x: Tracer) -> Tracer:
        """The first argument, to be updated: the input itself if the result would be copied back to it, or a copy."""


def full_name(name: str) -> str:
    """From "add.Tensor", "relu" or "prims::iota"."""
    return ("" if "::" in name else "aten::") + name + ("" if "." in name else ".default")


def name_of(node: object) -> str:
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


def scalars_as_vectors(function: Callable[..., object]) -> Callable[..., Any]:
    """For a rule that names an axis. To PyTorch, a tensor with no dimensions has an axis 0."""

    def lifted(c: AtenCall, *arguments: object, **options: object) -> Any:
        found = function(c, *(x[None] if isinstance(x, Tracer) and not x.ndim else x for x in arguments), **options)
        return tree_map(lambda y, like: y if like.ndim else y.reshape(()), found, c.node.meta["val"])

    return lifted
