"""Where a functional graph alone would lose eager's view of memory: written inputs, their views, and gaps.

AOTAutograd's graph computes each written input's new value in fresh memory, and takes the inputs to be disjoint. Dynamo
guards neither their storage offsets nor their overlap.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain, repeat
from operator import itemgetter
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput, PlainAOTOutput
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dnnjit.frontends.pytorch import nodes as kinds
from dnnjit.frontends.pytorch.nodes import example
from dnnjit.frontends.pytorch.table import name_of

MOST_PLACEMENTS = 64  # sets of addresses whose overlap is remembered
MOST_OVERLAP_WORK: Any = 10_000  # candidates that NumPy's exact test tries, before two tensors count as overlapping
_STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_KEEP_STRIDES = {f"aten::{name}.default" for name in ("copy", "slice_scatter", "select_scatter", "new_empty_strided")}


def _described_outputs(graph: torch.fx.Graph) -> Iterator[tuple[Node, Any]]:
    """Each output with AOTAutograd's account of it, which a tensor that is only saved may lack."""
    output = graph.output_node()
    return zip(output.args[0], chain(output.meta.get("desc", ()), repeat(None)))


def new_values(graph: torch.fx.Graph) -> dict[Node, Node]:
    """Each written input, by the node of its last value. The graph copies that back, or else returns it."""
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    returned = ((node, role) for node, role in _described_outputs(graph) if isinstance(role, InputMutationAOTOutput))
    found = {node: inputs[role.mutated_input] for node, role in returned if role.mutated_input in inputs}
    writes = (node for node in graph.nodes if name_of(node) == kinds.WRITE and node.args[0].op == "placeholder")
    return found | {node.args[1]: node.args[0] for node in writes}


def written_arguments(graph: torch.fx.Graph) -> set[int]:
    """Their positions among the arguments of Dynamo's graph."""
    roles = (node.meta.get("desc") for node in new_values(graph).values())
    return {role.idx for role in roles if isinstance(role, PlainAOTInput)}


def return_views_of_inputs(graph: torch.fx.Graph) -> None:
    """Makes each result that is a view of an input's new value the same view of the input.

    AOTAutograd reads only such a result's strides and offset, and applies them to the input's storage.
    """
    inputs, output = new_values(graph), graph.output_node()

    @cache
    def moved(node: Node) -> Node:
        if node in inputs or not kinds.is_view(node):
            return inputs.get(node, node)
        if (base := moved(node.args[0])) is node.args[0]:
            return node
        return graph.node_copy(node, lambda each: base if each is node.args[0] else each)

    with graph.inserting_before(output):
        results = [moved(x) if isinstance(role, PlainAOTOutput) else x for x, role in _described_outputs(graph)]
    output.args = (tuple(results),)
    for node in reversed(graph.nodes):
        if kinds.is_view(node) and not node.users:
            graph.erase_node(node)


def with_visible_gaps(graph: torch.fx.Graph) -> list[Node]:
    """The nodes whose results are not dense, as a region's would be, where the caller or `as_strided` could tell."""
    returned = [node for node, role in _described_outputs(graph) if isinstance(role, PlainAOTOutput)]

    @cache
    def is_visible(node: Node) -> bool:
        consumers = [user for user in node.users if user.args and user.args[0] is node]
        return node in returned or any(
            _calls(user, _STRIDED) or ((kinds.is_view(user) or name_of(user) in _KEEP_STRIDES) and is_visible(user))
            for user in consumers
        )

    candidates = [node for node in reversed(graph.nodes) if name_of(node) in _KEEP_STRIDES]
    return [node for node in candidates if is_visible(node) and not kinds.is_dense(example(node))]


def _calls(node: Node, names: Collection[str]) -> bool:
    target = getattr(node.target, "overloadpacket", node.target)
    return node.op.startswith("call") and getattr(target, "__name__", target) in names


def _value(node: object) -> Any:
    """The example of a node in Dynamo's graph."""
    return getattr(node, "meta", {}).get("example_value")


def allocates_gaps(module: GraphModule) -> bool:
    """Whether Dynamo's graph makes a tensor with gaps. A functional graph would close them at the first write."""
    made = [_value(node) for node in module.graph.nodes if _calls(node, ("empty_strided", "new_empty_strided"))]
    return any(torch.is_tensor(x) and not kinds.is_dense(x) for x in made)


def restrides_written_memory(module: GraphModule) -> bool:
    """Whether Dynamo's graph has `as_strided` on memory that it writes, and that no fresh dense tensor stands for."""
    bases = [_value(node.args[0]) for node in module.graph.nodes if node.args and _calls(node, _STRIDED)]
    inputs = [x for x in map(_value, module.graph.find_nodes(op="placeholder")) if torch.is_tensor(x)]
    return any(
        any(torch._C._is_alias_of(x, each) for each in inputs) or x._base is not None or not kinds.is_dense(x)
        for x in bases
        if torch.is_tensor(x) and (x.is_inference() or x._version)
    )


def inputs_kept_apart() -> AbstractContextManager[object]:
    """While AOTAutograd traces. It would merge the examples that overlap, and build their offsets into the graph."""
    return mock.patch.object(runtime_wrappers, "compute_overlapping_inputs", lambda *_: set())


def _memory(x: torch.Tensor) -> np.ndarray:
    """An array with a tensor's addresses, on any device. It is never read."""
    size = x.element_size()
    strides = tuple(stride * size for stride in x.stride())
    return kinds.array_at(x.data_ptr(), shape=tuple(x.shape), strides=strides, typestr=f"|V{size}")


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return a.device == b.device and np.shares_memory(_memory(a), _memory(b), max_work=MOST_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


class OverlapGuard:
    """Tells whether a call's written arguments share an element with any other. Neighbours and interleavings do not."""

    def __init__(self, module: GraphModule, examples: Sequence[object], written: Collection[int]) -> None:
        places = [i for i, x in enumerate(examples) if _has_address(x)]
        traced = list(map(_value, module.graph.find_nodes(op="placeholder")))
        self.is_needed = len(places) > 1 and any(i in written for i in places)
        self._tensors: Callable[..., Sequence[torch.Tensor]] = itemgetter(*places) if self.is_needed else tuple
        self._written = [i in written for i in places]
        self._dynamic = [n for n, i in enumerate(places) if traced[i] is None or has_free_symbols(traced[i])]
        self._spans: list[int] = []  # those of the tensors that are not dynamic never change
        self._known: dict[tuple[object, ...], bool] = {}

    def __call__(self, arguments: Sequence[object]) -> bool:
        tensors = self._tensors(arguments)
        starts = list(map(kinds.address, tensors))
        key = (*starts, *[(tensors[i].shape, tensors[i].stride()) for i in self._dynamic])
        if (found := self._known.get(key)) is None:
            if len(self._known) >= MOST_PLACEMENTS:
                self._known.clear()
            found = self._known[key] = self._sweep(tensors, starts)
        return found

    def _sweep(self, tensors: Sequence[torch.Tensor], starts: Sequence[int]) -> bool:
        """In order of address, each tensor meets those before it whose bytes have not ended yet."""
        self._spans = self._spans or list(map(kinds.span, tensors))
        spans, written = self._spans.copy(), self._written
        for i in self._dynamic:
            spans[i] = kinds.span(tensors[i])
        active, end = list[int](), 0
        for i in sorted(range(len(starts)), key=starts.__getitem__):
            if starts[i] >= end:
                active, end = [i], starts[i] + spans[i]
            elif spans[i]:
                active = [j for j in active if starts[i] < starts[j] + spans[j]]
                if any((written[i] or written[j]) and _share_elements(tensors[i], tensors[j]) for j in active):
                    return True
                active, end = [*active, i], max(end, starts[i] + spans[i])
        return False


def _has_address(x: torch.Tensor) -> bool:
    return torch.is_tensor(x) and x.layout == torch.strided and not (x.is_nested or is_traceable_wrapper_subclass(x))
