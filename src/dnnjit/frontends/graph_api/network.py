"""Operations, and a checked set of them in the order of their dependencies."""

import difflib
import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import Any

import numpy as np

from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors, shown
from dnnjit.core.pickles import ByState
from dnnjit.frontends.graph_api import gradients, layers, pointwise  # noqa: F401 (they register their kinds)
from dnnjit.frontends.graph_api.schema import REQUIRED, SCHEMAS, OpInfo, Schema
from dnnjit.frontends.graph_api.tensors import LogicalTensor, as_id
from dnnjit.frontends.tracing.recording import traced
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import reorder
from dnnjit.ops.operands import Array, Quantized
from dnnjit.ops.options import as_real

MOST_PORTS = 1024
# An End marks a tensor as a result. A Wildcard stands for anything that the caller computes.
_MARKERS = {
    "End": Schema(lambda *_: (), {}, outputs=(0,)),
    "Wildcard": Schema(lambda *_: (), {}, range(MOST_PORTS), range(MOST_PORTS)),
}
KINDS = SCHEMAS | _MARKERS
Ports = LogicalTensor | Sequence[LogicalTensor]


def _ports(name: str, given: object, counts: Collection[int]) -> tuple[LogicalTensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(tensor, LogicalTensor) for tensor in tensors):
        raise InvalidArguments(f"{name} is {shown(given)}; use a list of LogicalTensor")
    if len(tensors) not in counts:
        allowed = f"{min(counts)} to {max(counts)}" if len(counts) > 2 else " or ".join(map(str, counts))
        raise InvalidArguments(f"it has {len(tensors)} {name}; use {allowed}")
    return tensors


class Op(ByState):
    """One of oneDNN's Graph operations, with its attributes as keywords. `Op.KINDS` lists them.

    >>> import dnnjit as dj
    >>> a, b, c = (dj.LogicalTensor(i, "f32") for i in range(3))
    >>> dj.Op("MatMul", [a, b], [c], transpose_b=True)
    Op(MatMul, (0, 1) -> (2,))
    """

    KINDS = tuple(sorted(KINDS))

    def __init__(
        self,
        kind: str,
        inputs: Ports,
        outputs: Ports = (),
        /,
        *,
        id: int | None = None,
        name: str = "",
        **attributes: object,
    ) -> None:
        if not isinstance(kind, str) or kind not in KINDS:
            close = difflib.get_close_matches(kind[:64], KINDS, 1) if isinstance(kind, str) else []
            hint = f"did you mean {close[0]}?" if close else "use one of Op.KINDS, or Wildcard"
            raise InvalidArguments(f"an op's kind is {shown(kind)}; {hint}")
        self.kind, self.id, self.name = kind, None if id is None else as_id("an op's id", id), str(name)
        schema = KINDS[kind]
        with named_errors(self.label):
            self.inputs = _ports("inputs", inputs, schema.inputs)
            self.outputs = _ports("outputs", outputs, schema.outputs)
            if kind != "Wildcard" and (unknown := attributes.keys() - schema.attributes.keys()):
                known = ", ".join(schema.attributes) or "none"
                raise InvalidArguments(f"it has no attribute {shown(min(unknown))}; its attributes are {known}")
            self._attributes = {}
            for key, attribute in schema.attributes.items():
                if key in attributes:
                    self._attributes[key] = attribute.checked(key, attributes[key])
                elif attribute.default is REQUIRED:
                    raise InvalidArguments(f"the attribute {key} has no default; give it")

    @property
    def attributes(self) -> Mapping[str, object]:
        """Those that were given."""
        return MappingProxyType(self._attributes)

    @property
    def label(self) -> str:
        return self.kind if self.id is None else f"{self.kind} {self.id}"

    @property
    def refusal(self) -> str | None:
        """Why no partition can run it, where none can."""
        sizes_at = KINDS[self.kind].sizes_at
        if self.kind == "Wildcard":
            return "it stands for an operation that the caller runs"
        if sizes_at is not None and len(self.inputs) > sizes_at:
            return f"input {sizes_at} gives sizes only at run time; give them as an attribute"
        if self.attributes.get("coordinate_transformation_mode") == "align_corners":
            return "coordinate_transformation_mode is align_corners; use half_pixel"
        return None

    def __repr__(self) -> str:
        inputs, outputs = (tuple(tensor.id for tensor in ports) for ports in (self.inputs, self.outputs))
        return f"Op({self.label}, {inputs} -> {outputs})"


def _in_order(ops: Sequence[Op], producers: Mapping[int, Op]) -> list[Op]:
    """A topological order that otherwise keeps the given one."""
    numbers = {op: number for number, op in enumerate(ops)}
    sources = ([numbers[producers[tensor.id]] for tensor in op.inputs if tensor.id in producers] for op in ops)
    sorter, ready, ordered = TopologicalSorter(dict(enumerate(sources))), list[int](), []
    try:
        sorter.prepare()
    except CycleError as error:
        first = ops[min(error.args[1])]
        raise InvalidArguments(f"the graph has a cycle: {first.label} depends on its own result") from None
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        ordered.append(ops[number := heapq.heappop(ready)])
        sorter.done(number)
    return ordered


class Network(ByState):
    """`inputs` are in the order of their first use, and `outputs` in that of their producers."""

    def __init__(
        self, ops: Sequence[Op], fpmath: str | None, whole: "Network | None" = None, wanted: Iterable[int] = ()
    ) -> None:
        """A part of a `whole` takes its tensors from there. The `wanted` ones are results even if it reads them."""
        self.fpmath, self.tensors, self.producers = fpmath, dict[int, LogicalTensor](), dict[int, Op]()
        self.readers: dict[int, list[Op]] = {}
        for op in ops:
            for tensor in (*op.inputs, *op.outputs):
                earlier = whole.tensors[tensor.id] if whole else self.tensors.get(tensor.id, tensor)
                self.tensors[tensor.id] = earlier if whole or earlier is tensor else earlier.merged(tensor)
            for tensor in op.inputs:
                self.readers.setdefault(tensor.id, []).append(op)
            for tensor in op.outputs:
                if other := self.producers.get(tensor.id):
                    raise InvalidArguments(f"tensor {tensor.id} is a result of both {other.label} and {op.label}")
                self.producers[tensor.id] = op
        self.ops = [op for op in _in_order(ops, self.producers) if op.kind != "End"]
        marked = {*wanted, *(op.inputs[0].id for op in ops if op.kind == "End")}
        read, made = ([tensor.id for op in self.ops for tensor in getattr(op, side)] for side in ("inputs", "outputs"))
        self.inputs = tuple(self.tensors[id] for id in dict.fromkeys(read) if id not in self.producers)
        self.outputs = tuple(self.tensors[id] for id in made if id in marked or id not in self.readers)

    def bound(self, arguments: Sequence[Array]) -> list[Array]:
        """A call's arrays in the order of `inputs`. It gives them so, or as one dict by id."""
        ids = [tensor.id for tensor in self.inputs]
        if len(arguments) == 1 and isinstance(by_id := arguments[0], dict):
            if by_id.keys() != set(ids):
                raise InvalidArguments(f"the inputs have the ids {shown(list(by_id))}; use {ids}")
            arguments = [by_id[id] for id in ids]
        if len(arguments) != len(ids):
            raise InvalidArguments(f"there are {len(arguments)} inputs; give the {len(ids)} tensors {ids}")
        return [_as_array(given, tensor) for given, tensor in zip(arguments, self.inputs)]

    def trace(self, inputs: Sequence[Array], check: bool = False) -> list[Tracer]:
        """The results, inside a traced function. With `check`, every tensor must have the shape that it declares."""
        values = {tensor.id: traced(given) for tensor, given in zip(self.inputs, inputs)}
        for tensor in self.inputs:
            if tensor.dtype not in (None, found := as_dtype(values[tensor.id].dtype).name):
                raise InvalidArguments(f"input {tensor.id} has type {found}, but the graph has {tensor.dtype}")
        for op in self.ops:
            with named_errors(op.label):
                for tensor, value in zip(op.outputs, self._results(op, values)):
                    declared = self.tensors[tensor.id]
                    if check and not declared.admits(value.shape):
                        raise InvalidArguments(f"tensor {tensor.id} is declared {declared.shape}, but is {value.shape}")
                    values[tensor.id] = value if isinstance(value, Quantized) else _typed(value, declared)
        return [_typed(values[tensor.id], tensor) for tensor in self.outputs]

    def _results(self, op: Op, values: Mapping[int, Tracer | Quantized]) -> tuple[Any, ...]:
        if op.refusal:
            raise Unimplemented(op.refusal)
        schema, inputs = KINDS[op.kind], [values[tensor.id] for tensor in op.inputs]
        if not schema.takes_quantized:
            inputs = [_typed(value, self.tensors[tensor.id]) for value, tensor in zip(inputs, op.inputs)]
        defaults = {name: attribute.default for name, attribute in schema.attributes.items()}
        dtype = self.tensors[op.outputs[0].id].dtype
        results = schema.lower(OpInfo(defaults | dict(op.attributes), dtype, len(op.outputs), self.fpmath), *inputs)
        return results if isinstance(results, tuple) else (results,)


def _typed(value: Tracer | Quantized, tensor: LogicalTensor) -> Tracer:
    """In memory, and of the tensor's type."""
    if isinstance(value, Quantized) or tensor.dtype not in (None, as_dtype(value.dtype).name):
        return reorder(value, out_dtype=tensor.dtype)
    return value


def _as_array(given: Array, tensor: LogicalTensor) -> Array:
    """A number becomes an array, so that another value needs no other program."""
    if not isinstance(given, int | float | np.generic):
        return given
    dtype, name = as_dtype(tensor.dtype or "f32"), f"input {tensor.id}"
    value: Any = given.item() if isinstance(given, np.generic) else given
    number = as_real(name, value)
    if not dtype.is_float and not (number.is_integer() and dtype.limits[0] <= value <= dtype.limits[1]):
        raise InvalidArguments(f"{name} is {shown(given)}, which {dtype} cannot hold")
    with np.errstate(over="ignore"):
        return np.full([1] * len(tensor.shape or ()), number if dtype.is_float else int(value), dtype.numpy)
