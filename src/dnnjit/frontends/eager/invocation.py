"""A call, as the pipeline for its graph and the arrays for that graph's slots. Every back end starts from one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from dnnjit.compiler.constants import Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.graph import OpGraph, Overlaps, check_output, memory_in
from dnnjit.compiler.passes import Folded
from dnnjit.compiler.pipeline import Lowered, Pipeline
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import aligned_bytes
from dnnjit.core.view import View
from dnnjit.ir.blocked import physical
from dnnjit.ops.base import Op, split_outputs, written_arrays
from dnnjit.ops.operands import Array, Quantized
from dnnjit.storage import arrays
from dnnjit.storage.arguments import Arguments, Source, memory_of, view_of_array
from dnnjit.storage.memory import Memory

if TYPE_CHECKING:
    from dnnjit.backends.gpu.device import Device

_folded = Folded(widens=False)  # for all single operations


class PlanReport(NamedTuple):
    """What the verbose log says of a plan."""

    impl: str
    is_new: bool
    refused: Sequence[tuple[str, str]] = ()  # each implementation that lost, and why
    device: "Device | None" = None


class Binder(Protocol):
    """Makes an operation of a call's arguments, as an operation's class does."""

    @property
    def name(self) -> str: ...

    def bound(self, outputs: Array, arguments: Sequence[Array]) -> Op: ...


@dataclass(eq=False)
class Recorded:
    """A graph that exists before its calls. Each passes `Outputs((None, written arrays, scratchpad))` and its slots."""

    name: str
    pipeline: Pipeline
    written: Sequence[int]  # the numbers of the slots that it writes

    def checked(self, slots: Sequence[Array]) -> list[np.ndarray]:
        """Each slot's memory."""
        found = []
        for number, (recorded, given) in enumerate(zip(self.pipeline.graph.slots, slots)):
            view, array = view_of_array(given)
            if replace(view, buffer=recorded.buffer) != recorded:
                raise InvalidArguments(
                    f"a captured array had shape {recorded.shape} in {recorded.dtype} when it was traced, and its "
                    "shape, strides or type have changed; pass it as an argument, or compile the function again"
                )
            if number in self.written:
                check_output(view, array.flags.writeable)
            found.append(array)
        return found

    def lowered(self, slots: Sequence[Array], context: Context) -> Lowered:
        return self.pipeline.lowered(overlaps_of(self.checked(slots), self.written), context)


Callee: TypeAlias = Binder | Recorded


def overlaps_of(memory: Sequence[np.ndarray], written: Sequence[int]) -> Overlaps:
    bounds = [arrays.bounds(array) if array.size else (0, 0) for array in memory] if written else []
    groups, same_start = list[set[int]](), set[tuple[int, int]]()
    for i in written:
        low, high = bounds[i]
        group = {j for j, (start, end) in enumerate(bounds) if low < end and start < high and j != i}
        same_start |= {(i, j) for j in group if bounds[j] == bounds[i] and memory[j].strides == memory[i].strides}
        joined = group.union({i}, *(other for other in groups if other & {i, *group}))
        groups = [*(other for other in groups if not other & joined), joined]
    return Overlaps(tuple(tuple(sorted(group)) for group in groups if len(group) > 1), frozenset(same_start))


def allocator(view: View, as_tensor: bool) -> Callable[[], Array]:
    if blocked := view.buffer.blocked:
        return Memory(blocked.desc, aligned_bytes(blocked.desc.nbytes))._maker()
    return arrays.allocator(view, as_tensor)


def _first_array(given: Array) -> Array:
    if isinstance(given, list | tuple):
        return next((found for item in given if (found := _first_array(item)) is not None), None)
    if isinstance(given, Quantized):
        return _first_array(given.values)
    return None if isinstance(given, int | float | str | np.generic) else given


@dataclass
class Invocation(ABC):
    sources: list[Source]  # each slot with its memory, and among them each `Packed` whose arrays the call passes
    written: Sequence[int]  # the numbers of the slots that it may write
    scratchpad: View | None = None
    leading: list[tuple[View, np.ndarray]] = field(default_factory=list)  # what the entry point meets before `sources`

    @property
    def memory(self) -> list[np.ndarray]:
        return memory_of(self.sources)

    @cached_property
    def overlaps(self) -> Overlaps:
        return overlaps_of(self.memory, self.written)

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    @property
    @abstractmethod
    def several(self) -> bool:
        """Whether the result is a tuple."""

    @abstractmethod
    def gives_tensors(self, fresh: Sequence[View]) -> bool: ...

    def _take_scratchpad(self, view: View, array: np.ndarray, others: Sequence[np.ndarray]) -> None:
        if not view.is_dense or not array.flags.writeable:
            raise InvalidArguments("scratchpad must be a contiguous, writeable array")
        if overlaps_of([array, *others], [0]).groups:
            raise InvalidArguments("scratchpad overlaps an operand; give it memory of its own")
        self.scratchpad = view


class OpInvocation(Invocation):
    """Its graph of one node is made on first need, since a device may have the program already."""

    def __init__(self, callee: Binder, outputs: Array, arguments: Sequence[Array], walk: Arguments) -> None:
        converted = walk.convert(split_outputs(outputs))
        self.given, self.op = callee.bound(outputs, arguments), callee.bound(converted, walk.convert(arguments))
        slots = dict(source for source in walk.sources if not isinstance(source, Use))
        for view in (written := memory_in(written_arrays(converted))):
            check_output(view, view in slots and slots[view].flags.writeable)
        super().__init__(walk.sources, [number for number, view in enumerate(slots) if view in written])
        if converted[2] is not None:
            if not isinstance(pad := converted[2], View) or pad not in slots:
                raise InvalidArguments("scratchpad must be a contiguous, writeable array")
            self._take_scratchpad(pad, slots[pad], [array for view, array in slots.items() if view is not pad])
        if len(written) > 1 and overlaps_of([slots[view] for view in written], range(len(written))).groups:
            raise InvalidArguments("two outputs overlap; give each its own memory")

    @cached_property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.op, self.sources)

    @property
    def several(self) -> bool:
        return isinstance(self.pipeline.graph.nodes[0].result, tuple)

    def gives_tensors(self, fresh: Sequence[View]) -> bool:
        if self.op.prefers_numpy_nibbles and any(view.dtype.bits == 4 for view in fresh):
            return False
        return arrays.is_tensor(_first_array([*map(self.given.get, self.op.annotations)]))


def pipeline_of(op: Op, sources: Sequence[Source], others: Sequence[View] = ()) -> Pipeline:
    """For one operation on views: those of the sources, and `others` that have no memory yet."""
    slots = [*(source[0] for source in sources if not isinstance(source, Use)), *map(physical, others)]
    graph = OpGraph.single(op, slots, [source for source in sources if isinstance(source, Use)])
    return Pipeline(graph, _folded, steady=bool(op.get("_steady")), preferred=op.get("_preferred") or "")


class GraphInvocation(Invocation):
    def __init__(self, callee: Recorded, outputs: Array, slots: Sequence[Array]) -> None:
        self.callee, self.slots, memory = callee, slots, callee.checked(slots)
        super().__init__([*zip(callee.pipeline.graph.slots, memory)], callee.written)
        self.leading = [(View.of(memory[number]), memory[number]) for number in callee.written]
        if (scratchpad := split_outputs(outputs)[2]) is not None:
            self.leading.append(view_of_array(scratchpad))
            self._take_scratchpad(*self.leading[-1], memory)

    @property
    def pipeline(self) -> Pipeline:
        return self.callee.pipeline

    @property
    def several(self) -> bool:
        return len(self.pipeline.graph.fresh) != 1

    def gives_tensors(self, fresh: Sequence[View]) -> bool:
        return arrays.is_tensor(next(iter(self.slots), None))


def invocation(callee: Callee, outputs: Array, arguments: Sequence[Array], walk: Arguments) -> Invocation:
    if isinstance(callee, Recorded):
        return GraphInvocation(callee, outputs, arguments[0])
    return OpInvocation(callee, outputs, arguments, walk)


class Plan(Protocol):
    """A call that is ready to run, on the CPU or on a device."""

    @property
    def several(self) -> bool: ...

    @property
    def report(self) -> PlanReport: ...

    def run(self) -> list[Array]:
        """Gives the fresh results."""


def finished(outputs: Array, fresh: Sequence[Array], several: bool) -> Array:
    """A call's result, of `out` and the fresh arrays."""
    results = fresh if (out := taken_out(outputs)) is None else [out, *fresh]
    return tuple(results) if several else results[0]


def taken_out(outputs: Array) -> Array:
    """`out`. Each written tensor is marked as changed."""
    for array in written_arrays(outputs):
        arrays.mark_written(array)
    return split_outputs(outputs)[0]
