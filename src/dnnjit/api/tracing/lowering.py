"""From a recording to its program: guard against overlap, fuse, fold constants, schedule and link."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnnjit.api.arguments import as_tuple, check_output, copied_aside, physical, replace_views
from dnnjit.api.arrays import bounds as byte_bounds
from dnnjit.api.planning import Plan, allocator, is_pointwise, require_host, split_outputs, trace_call
from dnnjit.api.tracing.recording import Node, Recording, view_of_array
from dnnjit.compiler.constants import Use
from dnnjit.compiler.fusion import Folded, Step, optimized
from dnnjit.compiler.kernels import found_by_name
from dnnjit.compiler.program import Bound
from dnnjit.compiler.steps import bind_steps
from dnnjit.core import settings
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Buffer, View
from dnnjit.forms.families import Form, Nest


@dataclass(frozen=True)
class Overlaps:
    """Which of a call's arrays share memory with one that is written."""

    groups: tuple[tuple[int, ...], ...]  # of slots
    same_start: frozenset[tuple[int, int]]

    @staticmethod
    def of(arrays: Sequence[np.ndarray], written: Sequence[int]) -> "Overlaps":
        bounds = [byte_bounds(array) for array in arrays] if written else []
        groups: list[set[int]] = []
        same_start = set()
        for i in written:
            low, high = bounds[i]
            group = {j for j, (start, end) in enumerate(bounds) if low < end and start < high} | {i}
            same_start |= {(i, j) for j in group if bounds[j] == bounds[i] and arrays[j].strides == arrays[i].strides}
            joined = group.union(*(other for other in groups if other & group))
            groups = [*(other for other in groups if not other & group), joined]
        return Overlaps(tuple(tuple(sorted(group)) for group in groups if len(group) > 1), frozenset(same_start))


@dataclass(frozen=True)
class Lowered:
    overlaps: Overlaps
    steps: list[Step]
    spans: list[range]  # of each step's launches
    bound: Bound
    embedded: dict[Buffer, np.ndarray]


class Lowering:
    """The planner of a recording's `Operation`. It is called as `(written arrays, scratchpad), None, None, slots`."""

    def __init__(self, recording: Recording, folded: Folded, general: bool, fuse: bool) -> None:
        self.recording, self._folded, self._general, self._fuse = recording, folded, general, fuse
        self.latest: Lowered | None = None

    def lowered(self, arrays: Sequence[np.ndarray]) -> Lowered:
        """The caller holds `llvm.LOCK`."""
        overlaps = self.overlaps(arrays)
        if self.latest is None or self.latest.overlaps != overlaps:
            with found_by_name():
                self.latest = self._lower(overlaps)
        return self.latest

    def overlaps(self, arrays: Sequence[np.ndarray]) -> Overlaps:
        return Overlaps.of(arrays, self.recording.written)

    def fused(self, overlaps: Overlaps) -> tuple[list[Step], dict[Buffer, np.ndarray], list[Use], dict[Buffer, Buffer]]:
        """For any engine: the steps, their embedded arrays and constants, and which buffers are one memory."""
        recording, embedded = self.recording, dict(self.recording.embedded)
        buffers = [view.buffer for view in recording.slots]
        aliases = {buffers[number]: buffers[group[0]] for group in overlaps.groups for number in group}
        same_start = {(buffers[i], buffers[j]) for i, j in overlaps.same_start}
        steps = [
            Step.of(form, (node.operation.name,))
            for node in recording.nodes
            for form in _guarded(node, aliases, same_start, embedded)
        ]
        uses = list(recording.uses.values())
        if self._fuse:
            steps, made = optimized(steps, set(buffers), self.external, aliases, embedded, self._folded)
            uses += made
        return steps, embedded, uses, aliases

    def _lower(self, overlaps: Overlaps) -> Lowered:
        steps, embedded, uses, aliases = self.fused(overlaps)
        given = {view.buffer for view in self.recording.slots}
        bound, steps, spans = bind_steps(steps, self._general, aliases, given)
        used = bound.lifetimes
        for use in uses:
            use.restore_if(used)
            embedded |= {buffer: array for buffer, array in use.arrays() if buffer in used}
        return Lowered(overlaps, steps, spans, bound, embedded)

    @property
    def external(self) -> list[Buffer]:
        return [physical(view).buffer for view in (*self.recording.slots, *self.recording.fresh)]

    def checked(self, slots: Sequence[Any]) -> list[np.ndarray]:
        arrays = []
        for number, (recorded, given) in enumerate(zip(self.recording.slots, slots)):
            view, array = view_of_array(given)
            if replace(view, buffer=recorded.buffer) != recorded:
                raise InvalidArguments(
                    f"a captured array had shape {recorded.shape} in {recorded.dtype} when it was traced, and its "
                    "shape, strides or type have changed; pass it as an argument, or compile the function again"
                )
            if number in self.recording.written:
                check_output(view, array.flags.writeable)
            arrays.append(array)
        return arrays

    def __call__(self, outputs: Any, arguments: Sequence[Any]) -> Plan:
        recording, (_, _, slots), scratchpad = self.recording, arguments, split_outputs(outputs)[2]
        require_host(arrays := self.checked(slots))
        lowered = self.lowered(arrays)
        leading, pad = [arrays[number] for number in recording.written], None
        numbers: dict[Buffer, int] = {}
        if scratchpad is not None:
            pad, memory = _scratchpad(scratchpad, arrays)
            numbers[pad.buffer] = len(leading)
            leading.append(memory)
        numbers |= {buffer: number for number, buffer in enumerate(self.external, len(leading))}
        program = lowered.bound.link(numbers, lowered.embedded, settings.current().flush_subnormals, pad)
        allocators = [allocator(view, next(iter(slots), None)) for view in recording.fresh]
        return Plan(lowered.bound, program, [*leading, *arrays], allocators, len(allocators) != 1, [])


def _scratchpad(given: Any, others: Sequence[np.ndarray]) -> tuple[View, np.ndarray]:
    view, array = view_of_array(given)
    if not view.is_dense or not array.flags.writeable:
        raise InvalidArguments("scratchpad must be a contiguous, writeable array")
    if Overlaps.of([array, *others], [0]).groups:
        raise InvalidArguments("scratchpad overlaps an operand; give it memory of its own")
    return view, array


def _guarded(
    node: Node,
    aliases: dict[Buffer, Buffer],
    same_start: set[tuple[Buffer, Buffer]],
    embedded: dict[Buffer, np.ndarray],
) -> Iterator[Form]:
    """The node's forms. An input that its `out` would overwrite too early is copied first."""

    def is_at_risk(source: View, out: View) -> bool:
        if aliases.get(source.buffer, source.buffer) is not aliases.get(out.buffer, out.buffer):
            return False
        is_comparable = source.buffer is out.buffer or (out.buffer, source.buffer) in same_start
        if is_comparable and not _ranges_meet(source, out):
            return False
        is_same = is_comparable and source.dtype.size == out.dtype.size
        return not (is_same and is_pointwise(node.forms, source, out))

    inputs = map(physical, node.inputs if node.written else ())
    copies = {view: view for view in inputs if any(is_at_risk(view, out) for out in node.written)}
    if not copies:
        yield from node.forms
        return
    for view in copies:
        copy, copies[view] = copied_aside(view)
        yield copy
    arguments = replace_views(node.arguments, lambda view: copies.get(view, view))
    trace, result = trace_call(node.operation, node.outputs, arguments)
    embedded |= trace.embedded
    yield from trace.forms
    for new, old in zip(as_tuple(result), node.results):
        if new.buffer is not old.buffer:  # further results, which later nodes look for where they were traced
            yield Nest.copy(new, old)


def _ranges_meet(a: View, b: View) -> bool:

    (low, high), (start, end) = a.bounds, b.bounds
    return bool(a.size and b.size and low < end and start < high)
