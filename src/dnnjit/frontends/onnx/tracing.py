"""A model as a function of operations. What decides a shape is worked out here, and all else is left to the graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.onnx.model import Body, Model, Node, Port
from dnnjit.frontends.onnx.rules import RULES, NodeInfo, blamed_on, constant
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.options import as_axis

SMALL = 1 << 12  # elements: rules may look at a constant of up to so many
LARGEST_STATIC = 1 << 22  # elements of a value that decides a shape
MOST_UNROLLED = 1 << 13  # nodes of all the iterations of a model's loops
SHAPE_OPERATORS = ("Shape", "Size")  # they read no values

# NumPy evaluates these on short vectors of s64, where a kernel would cost more to compile than to run.
_ON_SHAPES: dict[str, Callable[..., np.ndarray]] = {
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
}
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Identity")  # their rules serve NumPy's arrays too


_static_in_bodies: WeakKeyDictionary[Body, set[str]] = WeakKeyDictionary()


def _static_in(node: Node, body: Body) -> set[str]:
    """A Loop's count and condition are needed while tracing, and so is whatever a needed input is carried from."""
    ports = [port.name for port in body.model.inputs]
    sources = {ports[i]: port.name for i, port in zip(body.carried, body.model.outputs)}
    wanted = set(ports[0 if node.inputs[0] else 1 : 2] if node.operator == "Loop" else ())
    while body not in _static_in_bodies:
        names = static_names(body.model, wanted)
        if (wanted := names | {sources[name] for name in names if name in sources}) == names:
            _static_in_bodies[body] = names
    return _static_in_bodies[body]


def static_names(model: Model, wanted: Iterable[str] = ()) -> set[str]:
    """The static values: those that decide a shape or a branch, and so are evaluated while tracing."""
    names = set(wanted)
    for node in reversed(model.nodes):
        is_static = node.operator not in SHAPE_OPERATORS and not names.isdisjoint(node.outputs)
        positions = RULES[node.operator].static
        if node.body:
            inner = _static_in(node, node.body)
            positions = frozenset(i for i, port in enumerate(node.body.model.inputs) if port.name in inner)
        names.update(name for i, name in enumerate(node.inputs) if name and (is_static or i in positions))
    return names


@dataclass(frozen=True)
class StaticInput:
    """An input that decides shapes, and so is part of the signature."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass
class _Scope:
    """The values of one trace, by name."""

    model: Model
    arrays: dict[str, np.ndarray]
    traced: dict[str, Tracer] = field(default_factory=dict)
    known: dict[Tracer, np.ndarray] = field(default_factory=dict)
    quantized: dict[Tracer, dj.Quantized] = field(default_factory=dict)
    unrolled_nodes: list[int] = field(default_factory=lambda: [0])  # one count, which the scopes of bodies share

    def call(self, outputs: int, dtypes: Sequence[np.dtype] = ()) -> NodeInfo:
        return NodeInfo(self.model.opset, outputs, dtypes, self.known, self.quantized)

    def array(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            self.arrays[name] = np.asarray(self.model.constants[name])
        return self.arrays[name]

    def holds(self, condition: str) -> bool:
        return bool(self.array(condition).item())

    def value(self, name: str) -> Tracer:
        if name not in self.traced:
            given = self.model.constants.get(name)
            if isinstance(given, dj.Quantized):
                self.traced[name] = self.call(1).dequantized(given, "f32")
                return self.traced[name]
            self.traced[name] = x = constant(self.arrays[name]) if given is None else dj.traced(given)
            if x.size <= SMALL:
                self.known[x] = self.array(name)
        return self.traced[name]

    def applied(self, node: Node, operand: Callable[[str], Tracer | np.ndarray]) -> Sequence[Any]:
        if node.body:
            return self.unrolled(node, node.body)
        rule = RULES[node.operator]
        inputs = [
            None if not name else self.array(name).tolist() if i in rule.static else operand(name)
            for i, name in enumerate(node.inputs)
        ]
        dtypes = [self.array(name).dtype for i, name in enumerate(node.inputs) if name and i in rule.static]
        found = rule.function(self.call(len(node.outputs), dtypes), *inputs, **node.attributes)
        results = list(found if isinstance(found, tuple | list) else [found])[: len(node.outputs)]
        if len(results) < len(node.outputs) or any(name and y is None for name, y in zip(node.outputs, results)):
            raise Unimplemented(f"not all of its {len(node.outputs)} outputs are supported")
        return results

    def evaluated(self, node: Node) -> Sequence[np.ndarray]:
        if node.operator in _VIEWS:
            return self.applied(node, self.array)
        if node.operator in _ON_SHAPES:
            arrays = [self.array(name) for name in node.inputs]
            if all(array.dtype == np.int64 and array.ndim < 2 for array in arrays):
                return [np.asarray(_ON_SHAPES[node.operator](*arrays, **node.attributes))]

        def alone() -> Sequence[Tracer]:
            inner = _Scope(self.model, self.arrays, unrolled_nodes=self.unrolled_nodes)
            results = inner.applied(node, inner.value)
            if any(y is not None and y.size > LARGEST_STATIC for y in results):
                raise InvalidArguments(f"its result decides a shape, but has over {LARGEST_STATIC} elements")
            return results

        with dispatch.unrecorded():
            return dj.compile(alone)()

    def run(self, static: set[str]) -> None:
        for node in self.model.nodes:
            with blamed_on(node):
                if not all(self.holds(condition) == branch for condition, branch in node.guards):
                    continue
                if node.operator == "If":
                    chosen = node.inputs[1 if self.holds(node.inputs[0]) else 1 + len(node.outputs) :]
                    if static.isdisjoint(node.outputs):
                        self.traced.update(zip(node.outputs, map(self.value, chosen)))
                    else:
                        self.arrays.update(zip(node.outputs, map(self.array, chosen)))
                elif node.operator in SHAPE_OPERATORS:
                    self.arrays.update(zip(node.outputs, self.applied(node, self.value)))
                elif not static.isdisjoint(node.outputs):
                    self.arrays.update(zip(node.outputs, self.evaluated(node)))
                else:
                    self.traced.update(zip(node.outputs, self.applied(node, self.value)))

    def unrolled(self, node: Node, body: Body) -> list[Tracer]:
        """A Loop's or Scan's results. Its body is traced once for each iteration."""
        static, ports = _static_in(node, body), [port.name for port in body.model.inputs]
        is_loop, outputs, count = node.operator == "Loop", body.model.outputs, len(body.carried)
        unset = np.array(True)  # a Loop may omit its condition, and the iteration number replaces its first input
        inputs: list[Any] = [
            unset if not name else self.array(name) if port in static else self.value(name)
            for name, port in zip(node.inputs, ports)
        ]
        scanned = _oriented(node, "input", [inputs[i] for i in body.scanned])
        if len(lengths := {len(x) for x in scanned}) > 1:
            raise InvalidArguments(f"its scanned inputs have the lengths {sorted(lengths)}; use one length")
        most = max(lengths) if scanned else self.array(node.inputs[0]).item() if node.inputs[0] else inf
        iteration, stacks = 0, [list[Tracer]() for _ in outputs[count:]]
        while iteration < most and (not is_loop or inputs[1].item()):
            self.unrolled_nodes[0] += len(body.model.nodes) + len(outputs)
            if self.unrolled_nodes[0] > MOST_UNROLLED:
                raise Unimplemented(f"loops are unrolled, to at most {MOST_UNROLLED} nodes; take fewer turns in a run")
            given = dict(zip(ports, inputs)) | {ports[i]: x[iteration, ...] for i, x in zip(body.scanned, scanned)}
            given |= {ports[0]: np.array(iteration, np.int64)} if is_loop else {}
            arrays = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
            traced = {name: x for name, x in given.items() if name not in arrays}
            (inner := replace(self, model=body.model, arrays=arrays, traced=traced)).run(static)
            for i, port in zip(body.carried, outputs):
                inputs[i] = inner.array(port.name) if ports[i] in static else inner.value(port.name)
            for stack, port in zip(stacks, outputs[count:]):
                stack.append(inner.value(port.name)[None])
            iteration += 1
        last = [constant(x) if isinstance(x, np.ndarray) else x for x in inputs[2 * is_loop : body.carried.stop]]
        stacked = [dj.concat(stack) if stack else _empty_stack(port) for stack, port in zip(stacks, outputs[count:])]
        return [*last, *_oriented(node, "output", stacked)]


def _empty_stack(port: Port) -> Tracer:
    return constant(np.empty([0, *(n if isinstance(n, int) else 0 for n in port.shape or ())], port.dtype))


def _oriented(node: Node, side: str, values: Sequence[Tracer]) -> list[Tracer]:
    """A Scan's inputs with their iterations along the first axis, or its outputs from that order."""
    axes, directions = (node.attributes.get(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions"))
    results = []
    for x, axis, is_reversed in zip(values, axes, directions, strict=True):
        first, step = as_axis(axis, x.ndim), -1 if is_reversed else 1
        order = [first, *(other for other in range(x.ndim) if other != first)]
        inverse = np.argsort(order).tolist()
        results.append(x.transpose(order)[::step] if side == "input" else x[::step].transpose(inverse))
    return results


def traced_model(
    model: Model, static: set[str], outputs: Sequence[str], inputs: Sequence[Tracer | StaticInput]
) -> list[Tracer]:
    """`inputs` are in the model's order, each a traced value or `StaticInput`."""
    named = {port.name: given for port, given in zip(model.inputs, inputs)}
    arrays = {name: given.array() for name, given in named.items() if isinstance(given, StaticInput)}
    traced = {name: given for name, given in named.items() if not isinstance(given, StaticInput)}
    scope = _Scope(model, arrays, traced.copy())
    scope.run(static)
    taken, results = {given.view for given in traced.values()}, []
    for y in map(scope.value, outputs):
        results.append(y if y.view.lies_in_order() and y.view not in taken else y.copy())
        taken.add(y.view)
    return results
