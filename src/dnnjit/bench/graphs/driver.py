"""A graph case as a call: its partitions compiled and run, and their outputs compared with the oracle's."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import dnnjit
from dnnjit.bench.call import Call, CaseArray, Contender, true_bytes
from dnnjit.bench.graphs import filling
from dnnjit.bench.graphs.rewriting import Record, rewrite, tensors
from dnnjit.bench.oracles import graphs as oracle
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.graphs import CASE
from dnnjit.core.memory import allocate
from dnnjit.frontends.graph_api.partitions import Partition
from dnnjit.frontends.graph_api.tensors import LogicalTensor


@dataclass(frozen=True, kw_only=True)
class GraphCall(Call):
    graph: Record
    partitions: list[Partition]
    inputs: dict[int, np.ndarray]
    outputs: dict[int, np.ndarray]
    expected_partitions: int

    def traffic(self) -> tuple[int, int]:
        return sum(map(true_bytes, self.inputs.values())), sum(map(true_bytes, self.outputs.values()))

    def problem(self) -> str:
        """What is wrong with the outputs as they are now. Empty where all is well."""
        if self.expected_partitions not in (0, len(self.partitions)):
            return f"there are {len(self.partitions)} partitions, expected {self.expected_partitions}"
        return oracle.check(self.graph, self.inputs, self.outputs)


def _array(tensor: LogicalTensor) -> np.ndarray:
    """Full of bits that no right result has."""
    layout = None if tensor.layout == "any" else tensor.layout
    array = allocate(dnnjit.Desc(tensor.desc.shape, tensor.dtype, layout).physical())
    array.view(f"u{array.itemsize}")[...] = 2 ** (8 * array.itemsize) - 1
    return array


def _flops(graph: Record, shapes: Mapping[int, Any]) -> float:
    """Of the forward products."""
    total = 0
    for op in graph["graph"]:
        if op["kind"] in ("MatMul", "Convolution"):
            x, w, y = (shapes[tensor["id"]] for tensor in (*op["inputs"][:2], op["outputs"][0]))
            given = oracle.attributes(op)
            if op["kind"] == "MatMul":
                total += math.prod(y) * x[-2 if given.get("transpose_a") and len(x) > 1 else -1]
            else:
                total += math.prod(y) * math.prod(w) // max(1, w[0 if given.get("weights_format") == "OIX" else -1])
    return 2.0 * total


def graph(case: Case) -> GraphCall:
    record = json.loads(dnnjit.Graph.from_json(case.problem.text.removeprefix(CASE)).to_json())
    rewrite(record, case)
    built = dnnjit.Graph.from_json(record)
    inputs = {tensor.id: _array(tensor) for tensor in built.inputs}
    mentions = {tensor["id"]: tensor for tensor in tensors(record)}
    for id, array in inputs.items():
        filling.fill(record, mentions[id], array)
    known = {tensor.id: tensor for tensor in built.inputs}
    for single in built.partitions("debug"):
        known |= {tensor.id: tensor for tensor in single.infer([known[each.id] for each in single.inputs])}
    partitions = built.partitions()
    outputs = {tensor.id: _array(tensor) for partition in partitions for tensor in partition.infer()}
    if not outputs:
        raise dnnjit.InvalidArguments("the graph has no ops")
    flops = _flops(record, {id: tensor.shape for id, tensor in known.items()})
    return GraphCall(
        "graph",
        (),
        CaseArray(next(iter(outputs.values()))),
        flops=flops,
        graph=record,
        partitions=partitions,
        inputs=inputs,
        outputs=outputs,
        expected_partitions=case["expected-n-partitions"],
    )


def prepare(call: GraphCall) -> list[Contender]:
    """Without Wildcards, no partition reads another's output."""
    steps = []
    for partition in call.partitions:
        arrays = [call.inputs[tensor.id] for tensor in partition.inputs]
        inputs = [x.item() if t.property == "host_scalar" else x for t, x in zip(partition.inputs, arrays)]
        steps.append((partition.compile(), inputs, [call.outputs[tensor.id] for tensor in partition.outputs]))

    def run() -> None:
        for compiled, inputs, outputs in steps:
            compiled(*inputs, out=outputs)

    return [Contender.of("dnnjit", run, lambda _: {"dst": call.dst.values})]
