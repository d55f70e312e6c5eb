"""A model as a function of operations. What decides a shape is worked out here, and all else is left to the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit.api import dispatch
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.interop.onnx.model import Model, Node
from dnnjit.interop.onnx.rules import RULES, Call, Value, blamed_on, constant

SMALL = 1 << 12  # elements: rules may look at a constant of up to so many
LARGEST_PLANNED = 1 << 22  # elements of a value that decides a shape
MEASURES = ("Shape", "Size")  # they read no values

# Short cuts for planning with short lists of s64, where a kernel would cost more to find than to run.
_ON_SHAPES: dict[str, Callable[..., Any]] = {
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
}
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Identity")  # their rules serve NumPy's arrays too


def planned_names(model: Model) -> set[str]:
    """The values that are needed while tracing."""
    names: set[str] = set()
    for node in reversed(model.nodes):
        is_planned = node.operator not in MEASURES and not names.isdisjoint(node.outputs)
        static = RULES[node.operator].static
        names.update(name for i, name in enumerate(node.inputs) if name and (is_planned or i in static))
    return names


@dataclass(frozen=True)
class Fixed:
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
    traced: dict[str, Value] = field(default_factory=dict)
    known: dict[Value, np.ndarray] = field(default_factory=dict)
    quantized: dict[Value, dj.Quantized] = field(default_factory=dict)

    def call(self, outputs: int, dtypes: Sequence[np.dtype] = ()) -> Call:
        return Call(self.model.opset, outputs, dtypes, self.known, self.quantized)

    def array(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            self.arrays[name] = np.asarray(self.model.constants[name])
        return self.arrays[name]

    def holds(self, condition: str) -> bool:
        return bool(self.array(condition).item())

    def value(self, name: str) -> Value:
        if name not in self.traced:
            given = self.model.constants.get(name)
            if isinstance(given, dj.Quantized):
                self.traced[name] = self.call(1).dequantized(given, "f32")
                return self.traced[name]
            self.traced[name] = x = constant(self.arrays[name]) if given is None else dj.traced(given)
            if x.size <= SMALL:
                self.known[x] = self.array(name)
        return self.traced[name]

    def applied(self, node: Node, operand: Callable[[str], Any]) -> Sequence[Any]:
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

    def planned(self, node: Node) -> Sequence[np.ndarray]:
        if node.operator in _VIEWS:
            return self.applied(node, self.array)
        if node.operator in _ON_SHAPES:
            arrays = [self.array(name) for name in node.inputs]
            if all(array.dtype == np.int64 and array.ndim < 2 for array in arrays):
                return [np.asarray(_ON_SHAPES[node.operator](*arrays, **node.attributes))]

        def alone() -> Sequence[Value]:
            inner = _Scope(self.model, self.arrays)
            results = inner.applied(node, inner.value)
            if any(y is not None and y.size > LARGEST_PLANNED for y in results):
                raise InvalidArguments(f"its result decides a shape, but has over {LARGEST_PLANNED} elements")
            return results

        with dispatch.unrecorded():
            results: Sequence[np.ndarray] = dj.compile(alone)()
        return results


def traced_model(model: Model, planned: set[str], outputs: Sequence[str], inputs: Sequence[Any]) -> list[Value]:
    """`inputs` are in the model's order, each a traced value or `Fixed`."""
    named = {port.name: given for port, given in zip(model.inputs, inputs)}
    arrays = {name: given.array() for name, given in named.items() if isinstance(given, Fixed)}
    scope = _Scope(model, arrays, {name: given for name, given in named.items() if name not in arrays})
    for node in model.nodes:
        with blamed_on(node):
            if not all(scope.holds(condition) == branch for condition, branch in node.guards):
                continue
            if node.operator == "If":
                chosen = node.inputs[1 if scope.holds(node.inputs[0]) else 1 + len(node.outputs) :]
                if planned.isdisjoint(node.outputs):
                    scope.traced.update(zip(node.outputs, map(scope.value, chosen)))
                else:
                    arrays.update(zip(node.outputs, map(scope.array, chosen)))
            elif node.operator in MEASURES:
                arrays.update(zip(node.outputs, scope.applied(node, scope.value)))
            elif not planned.isdisjoint(node.outputs):
                arrays.update(zip(node.outputs, scope.planned(node)))
            else:
                scope.traced.update(zip(node.outputs, scope.applied(node, scope.value)))
    taken = {given.view for given in named.values() if not isinstance(given, Fixed)}
    results = []
    for y in map(scope.value, outputs):
        results.append(y if _is_row_major(y) and y.view not in taken else y.copy())
        taken.add(y.view)
    return results


def _is_row_major(x: Value) -> bool:
    steps = [prod(x.shape[axis + 1 :]) * x.dtype.itemsize for axis in range(x.ndim)]
    return all(n == 1 or stride == step for n, stride, step in zip(x.shape, x.strides, steps))
