"""An ATen graph as alternating stages: regions, each of which is one native call, and PyTorch's operators."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit.core import settings
from dnnjit.core.errors import Error
from dnnjit.frontends.pytorch import nodes as kinds
from dnnjit.frontends.pytorch.freezing import WeightSample
from dnnjit.frontends.pytorch.growth import Growth, Symbols, dependents
from dnnjit.frontends.pytorch.native import planned
from dnnjit.frontends.pytorch.nodes import example, is_free
from dnnjit.frontends.pytorch.on_device import place_of, planned_on_device
from dnnjit.frontends.pytorch.reports import Fallback, GraphReport
from dnnjit.frontends.pytorch.table import name_of
from dnnjit.frontends.pytorch.translation import Refused, Translation, weight_source
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Quantized
from dnnjit.storage.engine import current_device

MOST_PLANS = 128  # of one region; the oldest makes room
IMMEDIATE_PLANS = 8  # so many sets of sizes are planned when first met. Later ones wait for `patience` calls
MOST_MISSES = 4096  # sets of sizes without a plan whose calls are counted
_WEIGHTS = {"aten::mm.default": 1, "aten::addmm.default": 2}  # each product's argument that may be quantized

Runner = Callable[..., Sequence[object]]
Plan = tuple[Callable[..., bool], Runner, bool]  # a guard, a function, and whether that is one native call


@dataclass
class GraphState:
    """What the regions of one graph share."""

    report: GraphReport
    patience: int
    weights: str | None = None
    frozen: Collection[Node] = ()
    any_layout: Collection[Node] = ()  # saved for the backward pass, which takes them in any layout
    noted: set[Node] = field(default_factory=set)

    def note(self, node: Node, reason: str) -> None:
        if node not in self.noted and node.target is not operator.getitem:
            self.noted.add(node)
            is_floating = any(x.is_floating_point() or x.is_complex() for x in kinds.tensors_of(node))
            self.report.note(Fallback(name_of(node), reason, is_floating))


def _sources(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that produce these, looking through views and arithmetic on sizes."""
    found: dict[Node, None] = {}
    for node in nodes:
        found |= dict.fromkeys(_sources(node.all_input_nodes) if is_free(node) else [node])
    return list(found)


def _stages(nodes: Sequence[Node], refused: Collection[Node]) -> list[list[Node]]:
    """Each node as early as it can run: in an even stage if it is native, else in an odd one.

    A write waits for all that came before it, and PyTorch's random operators keep their order.
    """
    levels: dict[Node, int] = {}
    floor = top = impure = 0
    for node in nodes:
        level = max([floor, *(levels.get(source, 0) for source in _sources(node.all_input_nodes))])
        if node.target is operator.getitem and node.args[0] in levels:
            levels[node] = levels[node.args[0]]
            continue
        is_ordered = node in refused and (node.is_impure() or isinstance(node.target, torch._ops.HigherOrderOperator))
        level = top if kinds.mutates(node) else max(level, impure if is_ordered else 0)
        levels[node] = level = level + (level % 2 != (node in refused))
        top, impure = max(top, level), level if is_ordered else impure
        floor = level if kinds.mutates(node) else floor
    return [[node for node in nodes if levels[node] == level] for level in range(top + 1)]


def assembled(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: object, refused: Mapping[Node, str], context: GraphState
) -> tuple[Runner, int]:
    """A function from a `WeightSample` and the inputs to the outputs, and its number of regions. No node is free."""
    graph, root, regions = torch.fx.Graph(), torch.nn.Module(), 0
    snapshot = graph.placeholder("snapshot")
    given = {node: graph.placeholder(node.name) for node in inputs}
    read: dict[Node, Node] = {}

    def for_torch(node: Node) -> Node:
        if node in read:
            return read[node]
        if node.op == "get_attr":
            setattr(root, node.name, node.meta["constant"])
            return read.setdefault(node, graph.get_attr(node.name))
        if node not in given:
            return read.setdefault(node, graph.node_copy(node, for_torch))
        if node in context.any_layout:
            order = kinds.expected_order(example(node))
            return read.setdefault(node, graph.call_function(kinds.in_order, (given[node], order)))
        return given[node]

    stages, returned = _stages(nodes, refused), list[Node]()
    map_arg(outputs, returned.append)
    needs = [_sources(each for node in stage for each in node.all_input_nodes) for stage in stages]
    for level, stage in enumerate(stages):
        if level % 2:
            for node in stage:
                context.note(node, refused.get(node, ""))
                given[node] = graph.node_copy(node, for_torch)
        elif stage:
            later, own = set(_sources(returned)).union(*needs[level + 1 :]), set(stage)
            taken = [node for node in needs[level] if node not in own]
            region = Region(stage, taken, [node for node in stage if node in later], context)
            call = graph.call_function(_as_function(region), (snapshot, *(given[node] for node in region.inputs)))
            given |= {node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(region.exports)}
            regions += 1
    made = set(nodes)  # a result in `any_layout` is returned without a copy
    graph.output(map_arg(outputs, lambda node: given[node] if node in made else for_torch(node)))
    return torch.fx.GraphModule(root, graph).forward, regions


def _as_function(region: "Region") -> Callable[..., object]:
    """FX names what it calls by module and function."""

    def native_region(snapshot: WeightSample, *arguments: object) -> Sequence[object]:
        return region.call(snapshot, arguments)

    return native_region


def _signature(node: Node) -> Hashable:
    """When one node is refused, so are all that have its signature."""

    def kind(each: Node) -> object:
        return getattr(example(each), "dtype", None), str(getattr(example(each), "shape", ""))

    return node.target, repr(map_arg((node.args, node.kwargs), kind))


class Region:
    """Nodes that run as one native call. Its inputs are the tensors that it reads live, frozen ones, and numbers."""

    def __init__(self, nodes: list[Node], inputs: list[Node], exports: list[Node], context: GraphState) -> None:
        self.nodes, self.exports, self.context = nodes, exports, context
        tensors = [node for node in inputs if torch.is_tensor(example(node))]
        live = [node for node in tensors if node not in context.frozen]
        frozen = [node for node in tensors if node in context.frozen]
        self.inputs = [*live, *frozen, *(node for node in inputs if not torch.is_tensor(example(node)))]
        self._live, self._tensors = len(live), len(tensors)
        self._plans: WeakKeyDictionary[WeightSample, dict[Hashable, list[Plan]]] = WeakKeyDictionary()
        self._misses: Counter[Hashable] = Counter()
        self._planned = 0
        self._growth = Growth(self.inputs, context.frozen)
        self._cuts: dict[Symbols, Runner | None] = {}

    def call(self, snapshot: WeightSample, arguments: tuple[object, ...]) -> Sequence[object]:
        """A program has its frozen weights built in, so it ends with their snapshot."""
        live, now = arguments[: self._live], settings.current()
        machine = torch.get_num_threads(), now.max_isa, now.flush_subnormals, current_device()
        key, plans = (arguments[self._tensors :], machine), self._plans.setdefault(snapshot, {})
        for fits, run, is_native in plans.get(key, ()):
            if fits(*live):
                return run(live) if is_native else run(snapshot, *arguments)
        if cut := self._around_growth(arguments):
            return cut(snapshot, *arguments)
        if self._must_wait(key, live):
            return self._in_torch(snapshot, *arguments)
        fits = kinds.guard(live)
        start = time.perf_counter()
        with torch.no_grad():
            run, is_native = self._plan(snapshot, arguments, general=bool(plans))
        self.context.report.seconds += time.perf_counter() - start
        if sum(map(len, list(plans.values()))) >= MOST_PLANS:
            plans.pop(next(iter(plans)), None)
        plans[key] = [(fits, run, is_native), *plans.get(key, ())]
        self._planned += 1
        return run(live) if is_native else run(snapshot, *arguments)

    def _around_growth(self, arguments: Sequence[Any]) -> Runner | None:
        """While some sizes keep changing, a function that leaves to PyTorch only the nodes that depend on them."""
        growth = self._growth
        growth.note(arguments)
        if not growth.changed or growth.repeats > self.context.patience:
            return None
        if growth.changed not in self._cuts:
            self._cuts[growth.changed] = self._cut(dependents(self.nodes, growth.changed))
        return self._cuts[growth.changed]

    def _cut(self, changing: Sequence[Node]) -> Runner | None:
        """None unless all the linear layers stay native, and so do all readers of a snapshot, which PyTorch lacks."""
        read = _sources(each for node in changing for each in node.all_input_nodes)
        layers = {node for node in self.nodes if name_of(node) in _WEIGHTS}
        if not changing or not layers or layers.intersection(changing) or set(read).intersection(self.context.frozen):
            return None
        run, regions = self._without(dict.fromkeys(changing, "its sizes change with every call"))
        self.context.report.regions += 0 if any(self._cuts.values()) else regions - 1
        return run

    def _must_wait(self, key: Hashable, tensors: Sequence[torch.Tensor]) -> bool:
        """Planning costs as much as many calls, which is lost on sizes that never return."""
        if self._planned < IMMEDIATE_PLANS or self._live < self._tensors:
            return False
        if len(self._misses) > MOST_MISSES:
            self._misses.clear()
        key = key, *(x.shape for x in tensors)
        self._misses[key] += 1
        return self._misses[key] <= self.context.patience

    @cached_property
    def _in_torch(self) -> Runner:
        reason = f"its sizes keep changing, so new ones are planned only after {self.context.patience} calls"
        self.context.report.note(Fallback("a whole region", reason, True))
        self.context.noted.update(self.nodes)
        return self._without(dict.fromkeys(self.nodes, reason))[0]

    def _without(self, refused: Mapping[Node, str]) -> tuple[Runner, int]:
        return assembled(self.nodes, self.inputs, self.exports, refused, self.context)

    def _quantized(self, snapshot: WeightSample, frozen: Mapping[Node, torch.Tensor]) -> dict[Node, Quantized]:
        found, scheme = {}, self.context.weights
        for factor in [node.args[_WEIGHTS[name_of(node)]] for node in self.nodes if name_of(node) in _WEIGHTS]:
            source, is_transposed = weight_source(factor)
            if scheme and source in frozen and frozen[source].is_floating_point():
                found[factor] = snapshot.quantized(frozen[source], is_transposed, scheme)
        return found

    def _plan(self, snapshot: WeightSample, arguments: Sequence[object], general: bool) -> tuple[Runner, bool]:
        """The function for arguments like these, and whether it is one native call."""
        context, values = self.context, dict(zip(self.inputs, arguments))
        frozen = {node: values.pop(node) for node in self.inputs[self._live : self._tensors]}
        places = {x.device for node in self.nodes for x in kinds.tensors_of(node)}

        def traced(*slots: Tracer) -> list[Tracer]:
            translation = Translation(values | dict(zip(self.inputs, slots)), frozen, quantized, snapshot)
            return translation.run(self.nodes, self.exports, context.any_layout)

        try:
            place = place_of(live := arguments[: self._live], places)
            quantized = self._quantized(snapshot, frozen)
            recording = Recording(traced, trees.flatten((tuple(live), {}), torch.is_tensor, []), live)
            native: Runner
            if place.type != "cpu" or (live and current_device()):
                native = planned_on_device(recording, live, snapshot.folded, place)
            else:
                native = planned(recording, live, snapshot.folded, general)
        except Refused as error:
            alike = [node for node in self.nodes if node.target is error.node.target]
            alike = [node for node in alike if _signature(node) == _signature(error.node)]
            refused = dict.fromkeys(alike or self.nodes, error.reason)
        except Error as error:
            refused = dict.fromkeys(self.nodes, str(error))
        else:
            context.report.plans += 1
            return native, True
        run, regions = self._without(refused)
        context.report.regions += regions - 1 if not self._planned else 0
        return run, False
