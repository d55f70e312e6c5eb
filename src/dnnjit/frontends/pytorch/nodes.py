"""What an ATen graph's nodes are: views, native work, or work for PyTorch, and the layouts expected of them."""

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from dnnjit.core.view import MAX_RANK
from dnnjit.frontends.pytorch import arithmetic, indexing, layers, losses, reductions, views  # noqa: F401 (they fill the table)
from dnnjit.frontends.pytorch.table import RULES, VIEWS, name_of

WRITE = "aten::copy_.default"  # how a functional graph ends where it changes an input
_TYPE_NAMES = ("float64", "float32", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool")
TYPES = {getattr(torch, name) for name in _TYPE_NAMES}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
address = torch.Tensor.data_ptr


def example(node: Node) -> Any:
    """The fake tensor, symbolic number or list of them that tracing gave the node."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The example tensors of the node's results and operands."""
    found = [example(each) for each in (node, *node.all_input_nodes)]
    return [x for each in found for x in (each if isinstance(each, list | tuple) else [each]) if torch.is_tensor(x)]


def obstacle(node: Node) -> str | None:
    """Why no region can hold the node's tensors, or None."""
    if len({x.device for x in tensors_of(node)}) > 1:
        return "its tensors are on several devices"
    for x in tensors_of(node):
        if x.device.type not in ("cpu", "cuda", "xpu") or x.layout != torch.strided or x.is_nested:
            return f"a tensor is {x.layout} on {x.device}"
        if x.dtype not in TYPES:
            return f"a tensor is {x.dtype}"
        if x.ndim > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} dimensions"
    return None


def is_view(node: Node) -> bool:
    """Whether it shares the memory of its first argument, whichever side runs it."""
    if (target := getattr(node, "target", None)) is operator.getitem:
        return is_view(node.args[0])
    is_declared = isinstance(target, torch._ops.OpOverload) and target.is_view
    return is_declared or name_of(node) == "aten::_unsafe_view.default"


def is_free(node: Node) -> bool:
    """Whether it is a view, a constant or arithmetic on sizes, which is repeated wherever it is needed."""
    if node.op != "call_function":
        return bool(node.op == "get_attr")
    if node.target is operator.getitem:
        return is_free(node.args[0])
    if name_of(node) in VIEWS:
        return obstacle(node) is None
    is_python = not isinstance(node.target, torch._ops.OperatorBase)
    return is_python and all(isinstance(example(each), _NUMBERS) for each in (node, *node.all_input_nodes))


def refusal(node: Node) -> str | None:
    """Why it must run in PyTorch, as far as can be told before its sizes are known."""
    name = name_of(node)
    if name == WRITE and (node.args[0].op != "placeholder" or node.users):
        return "it writes to a tensor that the graph reads afterwards"
    if name != WRITE and name not in RULES:
        return "dnnjit has no such operator"
    if any(isinstance(x, complex) for x in tree_leaves((node.args, node.kwargs))):
        return "a number is complex"
    return obstacle(node)


def mutates(node: Node) -> bool:
    return bool(isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable)


def _hint(size: int | torch.SymInt) -> int | None:
    """A symbolic size's value when it was traced. Unlike `int`, this adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def expected_order(x: torch.Tensor) -> tuple[int, ...]:
    """An example's axes, from the outermost in memory to the innermost."""
    strides, sizes = [_hint(stride) for stride in x.stride()], [_hint(size) for size in x.shape]
    if None in strides:
        return tuple(range(x.ndim))
    return tuple(sorted(range(x.ndim), key=lambda axis: (-(strides[axis] or 0), sizes[axis] == 1)))


def is_dense(x: torch.Tensor) -> bool:
    """Whether an example starts its storage and has no gaps."""
    step = 1
    for axis in reversed(expected_order(x)):
        size = _hint(x.shape[axis])
        if size is None or (size > 1 and _hint(x.stride(axis)) != step):
            return False
        step *= max(size, 1)
    return _hint(x.storage_offset()) == 0


def span(x: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return int((last + 1) * x.element_size()) if x.numel() else 0


def in_order(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, copied if its axes lie in memory in another order."""
    strides = [x.stride(axis) for axis in order if x.shape[axis] > 1 and x.stride(axis)]
    if strides == sorted(strides, reverse=True):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's native test of whether other tensors have these types, devices, sizes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def array_at(start: int, **layout: object) -> np.ndarray:
    """A read-only array over raw addresses. `layout` has the other keys of NumPy's array interface."""
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (start, True), "version": 3}))
