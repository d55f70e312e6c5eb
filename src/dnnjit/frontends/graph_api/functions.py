"""A traced function as a partition. All of it can run, so it is never cut."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.frontends.graph_api.network import Network
from dnnjit.frontends.graph_api.partitions import CompiledPartition, Partition, laid_out, recorded
from dnnjit.frontends.graph_api.tensors import LogicalTensor
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.compiled import Compiled
from dnnjit.frontends.tracing.recording import is_slot, traced
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Array


class _Function(Network):
    """Its ops and outputs are known once its inputs are. The outputs' ids follow those of the inputs."""

    def __init__(self, function: Callable[..., object], inputs: Sequence[LogicalTensor]) -> None:
        super().__init__([], None)
        self.function, self.inputs = function, tuple(inputs)
        if all(tensor.is_known for tensor in inputs):
            recording, views = recorded(self, inputs)
            self.outputs = tuple(laid_out(LogicalTensor(id), view) for id, view in enumerate(views, len(inputs)))
            self.ops = [_op(id, node.op.label) for id, node in enumerate(recording.nodes)]

    def trace(self, inputs: Sequence[Array], check: bool = False) -> list[Tracer]:
        results: list[object] = []
        trees.flatten(self.function(*inputs), lambda given: isinstance(given, Tracer) or is_slot(given), results)
        return [traced(result) for result in results]


def _op(id: int, name: str) -> Any:
    return SimpleNamespace(id=id, kind=name, label=f"{name} {id}", refusal=None)


class _FunctionPartition(Partition):
    _network: _Function

    def _for(self, inputs: Sequence[LogicalTensor]) -> Partition:
        return Partition(_Function(self._network.function, self._sources(inputs)))

    def infer(self, inputs: Sequence[LogicalTensor] = ()) -> list[LogicalTensor]:
        return list(self._for(inputs).outputs)

    def compile(self, inputs: Sequence[LogicalTensor] = (), *arguments: Any, **options: Any) -> CompiledPartition:
        return self._for(inputs).compile(inputs, *arguments, **options)


def whole(graph: Compiled, policy: str) -> Partition:
    """With the shapes of the latest call, if it passed only arrays, and else with an open input for each parameter."""
    one_of("policy", policy, ("fusion", "debug"))
    if (views := graph._latest_arguments()) is not None:
        inputs = [LogicalTensor(id, view.dtype, view.shape) for id, view in enumerate(views)]
        return _FunctionPartition(_Function(graph.function, inputs))
    try:
        parameters = inspect.signature(graph.function).parameters.values()
    except (TypeError, ValueError):
        raise InvalidArguments(f"the parameters of {graph.name} are unknown; call the graph once first") from None
    needed = [each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    return _FunctionPartition(_Function(graph.function, [LogicalTensor(id) for id in range(len(needed))]))
