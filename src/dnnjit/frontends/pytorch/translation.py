"""One run of a region's nodes on traced values."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit.core.dtypes import DType, as_dtype
from dnnjit.core.errors import Error
from dnnjit.core.view import Buffer, View
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.pytorch.conversions import typed
from dnnjit.frontends.pytorch.freezing import WeightSample
from dnnjit.frontends.pytorch.nodes import WRITE, example, expected_order
from dnnjit.frontends.pytorch.table import DEFERRED, RULES, name_of
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import reorder
from dnnjit.ops.operands import Quantized


class Refused(Exception):
    """A node that has no rule for these arguments."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


def weight_source(node: Node) -> tuple[Node, bool]:
    """The tensor that a product's second factor is, but for casts, and whether it is transposed."""
    is_transposed = False
    while (name := name_of(node)) in ("aten::t.default", "aten::_to_copy.default"):
        if not example(node.args[0]).is_floating_point():
            break
        node, is_transposed = node.args[0], is_transposed ^ (name == "aten::t.default")
    return node, is_transposed


class Translation:
    """The `AtenCall` that every rule gets."""

    def __init__(
        self, values: dict[Node, Any], frozen: Mapping[Node, torch.Tensor],
        quantized: Mapping[Node, Quantized], snapshot: WeightSample
    ) -> None:  # fmt: skip
        self.node: Node = None
        self._values, self._frozen, self._quantized, self._snapshot = values, frozen, quantized, snapshot
        self._recording = dispatch.recorder()
        self._writes: list[Node] = []

    @property
    def dtype(self) -> DType:
        result = example(self.node)
        return as_dtype((result if torch.is_tensor(result) else result[0]).dtype)

    def needs(self, *results: int) -> bool:
        return any(user.args[1] in results and user.users for user in self.node.users)

    def weights(self, node: Node) -> Tracer | Quantized:
        return self._quantized[node] if node in self._quantized else self.value(node)

    def writable(self, x: Tracer) -> Tracer:
        others = [user for user in self.node.args[0].users if user is not self.node]
        if len(others) == 1 and others[0] in self._writes and others[0].args[:2] == (self.node.args[0], self.node):
            return x
        return self._recording.copied(x, x.view.order)

    def value(self, node: Node) -> Any:
        """Views and weights are made on first need, so that weights which are only read quantized are never packed."""
        if node not in self._values:
            outer, self.node = self.node, node
            self._values[node] = self._computed(node)
            self.node = outer
        return self._values[node]

    def _computed(self, node: Node) -> Any:
        if node in self._frozen:
            return self._recording.lift(self._snapshot.plain(self._frozen[node]))
        if node.op == "get_attr":
            return self._recording.lift(self._snapshot.plain(node.meta["constant"]))
        name = name_of(node)
        deferred = DEFERRED.get(name, ())
        arguments = [arg if i in deferred else map_arg(arg, self.value) for i, arg in enumerate(node.args)]
        options = map_arg(node.kwargs, self.value)
        try:
            found = RULES[name](self, *arguments, **options) if name in RULES else node.target(*arguments, **options)
            return typed(found, example(node).dtype) if isinstance(found, Tracer) else found
        except Error as error:
            raise Refused(node.args[0] if node.target is operator.getitem else node, str(error)) from error

    def run(self, nodes: Sequence[Node], exports: Sequence[Node], any_layout: Collection[Node]) -> list[Tracer]:
        """The exports, each in memory of its own. Inputs are written last, when nothing else reads their old values."""
        self._writes = [node for node in nodes if name_of(node) == WRITE]
        for node in nodes:
            if name_of(node) != WRITE:
                self.value(node)
        inputs = {view.buffer for view in self._recording.slots}
        taken, results = set(inputs), []
        for node in exports:
            x = self.value(node)
            order = x.view.order if node in any_layout else expected_order(example(node))
            results.append(x := self._owned(x, order, taken))
            taken.add(x.view.buffer)
        pairs = [(self.value(node.args[0]), self.value(node.args[1])) for node in self._writes]
        pairs = [(to, x.copy() if x.view.buffer in inputs else x) for to, x in pairs if to.view != x.view]
        for to, x in pairs:
            reorder(typed(x, to.dtype).broadcast_to(to.shape), out=to)
        self._recording.channels_last.clear()  # the layouts are settled
        return results

    def _owned(self, x: Tracer, order: Sequence[int], taken: Collection[Buffer]) -> Tracer:
        view, dense = x.view, View.dense(x.shape, x.view.dtype, order)
        is_whole = not view.offset and view.buffer.nbytes == dense.buffer.nbytes and not view.buffer.constant
        if not view.lies_in_order(order) or not is_whole or view.buffer in taken:
            view = self._recording.copied(x, order).view
        return Tracer(self._recording, view.restride(x.shape, dense.strides))
