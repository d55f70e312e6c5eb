"""A graph cut into what dnnjit runs and what the caller does, and such a part compiled for its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dnnjit.compiler.constants import Packed
from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors, one_of, shown
from dnnjit.core.memory import ALIGNMENT, allocate, check_addressable, check_size
from dnnjit.core.pickles import ByState
from dnnjit.core.view import View
from dnnjit.frontends.graph_api import constants
from dnnjit.frontends.graph_api.network import KINDS, Network, Op
from dnnjit.frontends.graph_api.tensors import LogicalTensor
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.compiled import Compiled
from dnnjit.frontends.tracing.recording import Recording, is_plain_array, traced
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import reorder
from dnnjit.ops.operands import Array
from dnnjit.storage import arrays
from dnnjit.storage.packing import pack

_STORED = ("_network", "inputs", "outputs", "_allocator")  # what a pickle keeps of a `CompiledPartition`


def split(network: Network, policy: str) -> list["Partition"]:
    """Under "fusion", the largest connected groups that no path leaves and enters again.

    A stage ends before and after each refused op. Neighbours of one stage share a partition.
    """
    fuses = one_of("policy", policy, ("fusion", "debug")) == "fusion"
    stages, leaders = dict[Op, int](), {op: op for op in network.ops}

    def leader(op: Op) -> Op:
        while leaders[op] is not op:
            leaders[op] = op = leaders[leaders[op]]
        return op

    for op in network.ops:
        sources = [network.producers[tensor.id] for tensor in op.inputs if tensor.id in network.producers]
        steps = (stages[source] + bool(not fuses or source.refusal or op.refusal) for source in sources)
        stages[op] = max(steps, default=0)
        for source in sources:
            if stages[source] == stages[op]:
                leaders[leader(source)] = leader(op)
    groups: dict[Op, list[Op]] = {}
    for op in sorted(network.ops, key=stages.__getitem__) if fuses else network.ops:
        groups.setdefault(leader(op), []).append(op)
    results = {tensor.id for tensor in network.outputs}
    partitions: list[Partition] = []
    for first, ops in groups.items():
        made = [tensor.id for op in ops for tensor in op.outputs]
        wanted = [id for id in made if id in results or any(leader(op) is not first for op in network.readers[id])]
        partitions.append(Partition(Network(ops, network.fpmath, network, wanted), len(partitions)))
    return partitions


def _view(tensor: LogicalTensor) -> View:
    """Row-major for "any"."""
    view = Desc(tensor.desc.shape, tensor.dtype, None if tensor.layout == "any" else tensor.layout).physical()
    check_size(view.buffer.nbytes, f"tensor {tensor.id}", is_local=False)
    check_addressable(view)
    return view


def laid_out(tensor: LogicalTensor, view: View) -> LogicalTensor:
    return replace(tensor, dtype=view.dtype, shape=view.shape, layout=view.element_strides)


def recorded(network: Network, inputs: Sequence[LogicalTensor], check: bool = False) -> tuple[Recording, list[View]]:
    """Also each result's layout, as the operations choose it. Nothing is compiled, and the proxies are never read."""
    views, found = [_view(tensor) for tensor in inputs], list[View]()
    proxies = [as_strided(np.zeros(1, f"V{v.dtype.size}"), v.shape, v.strides).view(v.dtype.numpy) for v in views]
    outline = trees.flatten((tuple(proxies), {}), is_plain_array, [])
    recording = Recording(lambda *values: found.extend(y.view for y in network.trace(values, check)), outline, proxies)
    return recording, [View.dense(view.shape, view.dtype, view.order) for view in found]


class Partition(ByState):
    """Ops that run as one native call, or one op that the caller must run. `Partition(op)` makes one of a single op."""

    def __init__(self, op: Op | Network, id: int = 0) -> None:
        if not isinstance(op, Op | Network) or (isinstance(op, Op) and op.kind == "End"):
            raise InvalidArguments(f"Partition: op is {shown(op)}; use an Op that computes something")
        self._network = op if isinstance(op, Network) else Network([op], None)
        self.id, self.ops = id, tuple(self._network.ops)
        self.inputs, self.outputs = self._network.inputs, self._network.outputs

    @property
    def is_supported(self) -> bool:
        return not any(op.refusal for op in self.ops)

    def __repr__(self) -> str:
        return f"Partition({', '.join(op.label for op in self.ops)})"

    def _sources(self, inputs: Sequence[LogicalTensor]) -> list[LogicalTensor]:
        given = _by_id("inputs", inputs, self.inputs)
        return [laid_out(each, _view(each)) for each in (given.get(tensor.id, tensor) for tensor in self.inputs)]

    def infer(self, inputs: Sequence[LogicalTensor] = ()) -> list[LogicalTensor]:
        """The outputs, with nothing compiled. With no `inputs`, every shape that the ops declare is checked too."""
        _, views = recorded(self._network, self._sources(inputs), check=not inputs)
        return [_result(tensor, None, view) for tensor, view in zip(self.outputs, views)]

    def compile(
        self, inputs: Sequence[LogicalTensor] = (), outputs: Sequence[LogicalTensor] = (),
        *, allocator: Callable[[int, int], object] | None = None,
    ) -> "CompiledPartition":  # fmt: skip
        """For the given tensors, and the declared ones where none is given. The results' shapes are inferred.

        `allocator(nbytes, alignment)` gives a writeable buffer for the temporaries of a call that has no `scratchpad=`.
        """
        with named_errors("compile"):
            if refused := next((op for op in self.ops if op.refusal), None):
                raise Unimplemented(f"{refused.label}: {refused.refusal}")
            if allocator is not None and not callable(allocator):
                raise InvalidArguments(f"allocator is {shown(allocator)}; use a function of a size and an alignment")
            sources, asked = self._sources(inputs), _by_id("outputs", outputs, self.outputs)
            _, views = recorded(self._network, sources)
            results = [_result(tensor, asked.get(tensor.id), view) for tensor, view in zip(self.outputs, views)]
            return CompiledPartition(self._network, sources, results, allocator)


def _by_id(name: str, given: Sequence[LogicalTensor], ports: Sequence[LogicalTensor]) -> dict[int, LogicalTensor]:
    declared = {tensor.id: tensor for tensor in ports}
    if not isinstance(given, list | tuple) or not all(isinstance(tensor, LogicalTensor) for tensor in given):
        raise InvalidArguments(f"{name} is {shown(given)}; use a list of LogicalTensor")
    if unknown := next((tensor for tensor in given if tensor.id not in declared), None):
        raise InvalidArguments(f"{name} has tensor {unknown.id}, but the partition's are {list(declared)}")
    return {tensor.id: tensor.merged(replace(declared[tensor.id], shape=None, layout=None)) for tensor in given}


def _in_declared_order(tensor: LogicalTensor, view: View) -> View:
    """A fresh result in the tensor's layout. Of strides that were meant for other sizes, only the order counts."""
    if tensor.layout == "any":
        return view
    if isinstance(tensor.layout, tuple) and tensor.shape != view.shape:
        strides = tensor.layout if len(tensor.layout) == view.rank else [0] * view.rank
        return View.dense(view.shape, view.dtype, sorted(range(view.rank), key=lambda axis: -strides[axis]))
    return _view(replace(tensor, dtype=view.dtype, shape=view.shape))


def _result(declared: LogicalTensor, asked: LogicalTensor | None, view: View) -> LogicalTensor:
    if asked is not None and not asked.admits(view.shape):
        raise InvalidArguments(f"output {asked.id} has shape {asked.shape}, but the inputs make it {view.shape}")
    tensor = declared if asked is None else replace(asked, shape=view.shape)
    view = _in_declared_order(tensor, replace(view, dtype=as_dtype(tensor.dtype or view.dtype)))
    if view.overlaps_itself:
        raise InvalidArguments(f"output {tensor.id} has the strides {tensor.layout}, so its elements share memory")
    return laid_out(tensor, view)


def run_whole(network: Network, *inputs: Tracer) -> Tracer | tuple[Tracer, ...]:
    """The traced function of a graph that is called as it is."""
    results = network.trace(network.bound(inputs))
    for i, (tensor, value) in enumerate(zip(network.outputs, results)):
        if tensor.layout != "any":
            order = _in_declared_order(tensor, value.view).order
            if not value.view.is_dense or value.view.order != order:
                results[i] = value.recording.copied(value, order)
    return results[0] if len(results) == 1 else tuple(results)


def _run(
    network: Network, ports: Sequence[LogicalTensor], packed: Mapping[int, Packed], inputs: Sequence[Tracer],
    out: Sequence[Tracer | int],
) -> None:  # fmt: skip
    """The traced function. Its checks run once for each signature, and so cost a call nothing."""
    given, places = iter(inputs), [inputs[place] if isinstance(place, int) else place for place in out]
    values = [traced(packed[i] if i in packed else next(given)) for i in range(len(network.inputs))]
    for value, tensor in zip([*values, *map(traced, places)], ports):
        if (value.shape, as_dtype(value.dtype).name) != (tensor.shape, tensor.dtype):
            raise InvalidArguments(
                f"tensor {tensor.id} is {as_dtype(value.dtype)} {value.shape}, but the partition was compiled for "
                f"{tensor.dtype} {tensor.shape}"
            )
    results = network.trace(values)
    if len(results) > 1:  # a view of an input must be read before another result is written over that
        shared = {value.view.buffer for value in values}
        results = [result.copy() if result.view.buffer in shared else result for result in results]
    for result, place in zip(results, places):
        reorder(result, out=place)


class CompiledPartition(ByState):
    """Call it with the arrays of `inputs`, in order or as a dict by id. Many threads may do so at once."""

    def __init__(
        self,
        network: Network,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        allocator: Callable[[int, int], object] | None,
    ) -> None:
        self._network, self._allocator = network, allocator
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._views = [_view(tensor) for tensor in outputs]
        self._constant = [i for i, tensor in enumerate(inputs) if tensor.property == "constant"]
        self._live = self._program([], [])
        if not self._constant or not constants.capacity():  # else the kernels depend on the first call's constants
            self._live.scratchpad_size(*self._examples())

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _STORED}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle of version 0 also holds what is derived from these, which is made afresh."""
        CompiledPartition.__init__(self, *(state[name] for name in _STORED))

    def _program(self, positions: Sequence[int], packed: Sequence[Packed]) -> Compiled:
        program = Compiled(partial(_run, self._network, self.inputs + self.outputs, dict(zip(positions, packed))))
        program.name = "partition"
        return program

    def _examples(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Arrays whose pages are never touched."""
        return [allocate(_view(tensor)) for tensor in self.inputs], [allocate(view) for view in self._views]

    def query(self, id: int) -> LogicalTensor:
        """An input or output, with its inferred shape and chosen strides."""
        for tensor in (*self.outputs, *self.inputs):
            if isinstance(id, Integral) and tensor.id == id:
                return tensor
        raise InvalidArguments(f"query: id is {shown(id)}; use one of {[t.id for t in self.inputs + self.outputs]}")

    @property
    def inplace_ports(self) -> list[tuple[int, int]]:
        """The ids of each input and output that can be one array at no cost. Any other overlap is right, but copies."""
        network, pairs = self._network, dict[int, int]()
        for result in self.outputs:
            chain, waiting = set[Op](), [result.id]
            while waiting:
                op = network.producers.get(waiting.pop())
                if op is not None and op not in chain and KINDS[op.kind].in_place:
                    chain.add(op)
                    waiting += [tensor.id for tensor in op.inputs]
            for source in self.inputs:
                is_alike = replace(source, id=result.id, property=result.property) == result
                is_free = source.property in ("undef", "variable") and source.id not in pairs
                if is_alike and is_free and chain and chain.issuperset(network.readers[source.id]):
                    pairs[source.id] = result.id
                    break
        return list(pairs.items())

    @property
    def scratchpad_size(self) -> int:
        """The bytes that `scratchpad=` needs, at the compiled layouts and the present threads, cached or not."""
        inputs, outputs = self._examples()
        size = self._live.scratchpad_size(inputs, outputs)
        if self._constant and constants.capacity():
            program = self._program(self._constant, [pack(np.zeros_like(inputs[i])) for i in self._constant])
            live = [x for i, x in enumerate(inputs) if i not in self._constant]
            size = max(size, program.scratchpad_size(live, outputs))
        return size

    def __call__(self, *arguments: Array, out: Array = None, scratchpad: Array = None) -> Array:
        """Gives the output, or a tuple of several. `out` is arrays for them: one, a list, or a dict by id."""
        inputs, program = self._network.bound(arguments), self._live
        results = self._results(out, inputs)
        if positions := [i for i in self._constant if is_plain_array(inputs[i])]:
            found = constants.cached(self, [inputs[i] for i in positions], partial(self._program, positions))
            if found is not None:
                inputs, program = [given for i, given in enumerate(inputs) if i not in positions], found
        # An output that is an input goes by that one's position, so that fusion sees a single array.
        numbers = {} if out is None else {id(given): i for i, given in enumerate(inputs)}
        places = [numbers.get(id(result), result) for result in results]
        if scratchpad is None and self._allocator is not None:
            scratchpad = self._allocator(program.scratchpad_size(inputs, places), ALIGNMENT)
        program(inputs, places, scratchpad=scratchpad)
        return results[0] if len(results) == 1 else tuple(results)

    def _results(self, out: Array, inputs: Sequence[Array]) -> list[Array]:
        ids = [tensor.id for tensor in self.outputs]
        if isinstance(out, dict) and out.keys() <= set(ids):
            out = [out.get(id) for id in ids]
        places = [None] * len(ids) if out is None else out if isinstance(out, list | tuple) else [out]
        if len(places) != len(ids) or not all(place is None or is_plain_array(place) for place in places):
            raise InvalidArguments(f"out must hold an array for each of the tensors {ids}")
        is_torch = bool(inputs) and arrays.is_tensor(inputs[0])
        return [arrays.allocator(view, is_torch)() if x is None else x for x, view in zip(places, self._views)]

    def __repr__(self) -> str:
        return f"CompiledPartition({', '.join(op.label for op in self._network.ops)})"
