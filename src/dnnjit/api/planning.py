"""From a call's arguments to its program: trace, guard against overlap, schedule, link."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from dnnjit.api import arrays
from dnnjit.api.arguments import HANDLERS, Arguments, as_tuple, copied_aside, physical, replace_views
from dnnjit.api.memory import Memory
from dnnjit.compiler.constants import Use
from dnnjit.compiler.program import Bound, Program, schedule
from dnnjit.core import settings
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import aligned_bytes
from dnnjit.core.view import Buffer, View
from dnnjit.forms.blocked import without_stand_ins
from dnnjit.forms.families import Form, inputs_of
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Dropout, Quantized, Trace


@dataclass(frozen=True, eq=False)
class Operation:
    """`describe(trace, output, *arguments)` checks a call, adds its forms, and gives the result's views."""

    name: str
    describe: Callable[..., Any]
    steady: bool = False  # whether to prefer kernels that serve many sizes
    plans_itself: bool = False  # as a graph does: then `describe(outputs, arguments)` gives the whole `Plan`
    assemble: Callable[[Sequence[Any], Any], Any] | None = None  # the public result, from the arguments and the arrays
    impl: str = ""  # the implementation that planners are to prefer

    def spelled_out(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """A `Primitive` passes only its operands. These are the arguments that its function would have passed."""
        filled = getattr(self.describe, "filled", None)
        return arguments if filled is None else filled(*arguments[2:])


class Outputs(tuple[Any, ...]):
    """`out`, `dropout` and perhaps a scratchpad: each may hold an array that is written."""


HANDLERS[Outputs] = tuple


def split_outputs(outputs: Any) -> tuple[Any, Any, Any]:
    if not isinstance(outputs, Outputs):
        return outputs, None, None
    return outputs[0], outputs[1], outputs[2] if len(outputs) > 2 else None


def written_arrays(outputs: Any) -> list[Any]:
    out, dropout, scratchpad = split_outputs(outputs)
    return [
        out.values if isinstance(out, Quantized) else out,
        *((out.scale, out.zero_point) if isinstance(out, Quantized) and out.dynamic else ()),
        isinstance(dropout, Dropout) and dropout.mask,
        scratchpad,
    ]


@dataclass(frozen=True)
class Plan:
    bound: Bound
    program: Program
    inputs: list[np.ndarray]  # the arrays that the program takes before the result's
    allocators: list[Callable[[], Any]]
    several: bool
    keep: list[Any]

    def prepare(self, outputs: Any) -> tuple[Any, Callable[[], None]]:
        """The result, and the function that computes it."""
        out, fresh, walked = _take_out(outputs), [allocate() for allocate in self.allocators], Arguments()
        results = fresh if out is None else [out, *fresh]
        result = tuple(results) if self.several else results[0]
        walked.convert(fresh)
        return result, self.program.runner([*self.inputs, *walked.memory])

    def run(self, outputs: Any) -> Any:
        result, compute = self.prepare(outputs)
        compute()
        return result


def _take_out(outputs: Any) -> Any:
    for array in written_arrays(outputs):
        arrays.mark_written(array)
    return split_outputs(outputs)[0]


def taker_of(outputs: Any) -> Callable[[Any], Any] | None:
    """The least that gives `out` and marks the written tensors, for every call with the signature of this one."""
    if arrays.is_tensor(outputs):
        return arrays.mark_written
    if any(map(arrays.is_tensor, written_arrays(outputs))):
        return _take_out
    return itemgetter(0) if isinstance(outputs, Outputs) else None


def trace_call(
    operation: Operation, outputs: Any, arguments: Sequence[Any], copied: Sequence[View] = ()
) -> tuple[Trace, Any]:
    """The forms and the result, for converted arguments. The `copied` inputs are read from copies made first."""
    trace, copies = Trace(), {}
    for view in copied:
        copy, copies[view] = copied_aside(view)
        trace.add(copy)
    if copies:
        outputs, arguments = replace_views((outputs, arguments), lambda view: copies.get(view, view))
    out, dropout, _ = split_outputs(outputs)
    output = Output(out, arguments[0], arguments[1], dropout)
    result = output.finish(trace, operation.describe(trace, output, *arguments[2:]))
    results = [*as_tuple(result), *written_arrays(outputs)]
    needed = _needed(trace.forms, {view.buffer for view in results if isinstance(view, View)})
    trace.forms = without_stand_ins(needed, trace.constant)
    return trace, result


def _needed(forms: Sequence[Form], live: set[Buffer]) -> list[Form]:
    """Without the forms whose results nothing uses."""
    kept = []
    for form in reversed(forms):
        if any(view.buffer in live for view in form.body.outputs):
            kept.append(form)
            views = inputs_of(form)
            live |= {view.buffer for view in views} | {physical(view).buffer for view in views}
    return kept[::-1]


def is_pointwise(forms: Sequence[Form], source: View, out: View) -> bool:
    """Whether `source` is done with before `out` is written, or each element is read only for its own result."""
    is_written = False
    for form in forms:
        place = [(view.offset, view.strides) for view in form.body.outputs if view.buffer is out.buffer]
        reads = [[(view.offset, view.strides)] for view in form.body.inputs if view.buffer is source.buffer]
        gathers = any(view.buffer is source.buffer for view in form.operands)
        if (reads or gathers) and (is_written or (place and (gathers or reads != [place] * len(reads)))):
            return False
        is_written = is_written or bool(place)
    return True


def allocator(view: View, first: Any) -> Callable[[], Any]:
    if blocked := view.buffer.blocked:
        return Memory(blocked.desc, aligned_bytes(blocked.desc.nbytes))._maker()
    return arrays.allocator(view, arrays.is_tensor(first))


def first_array(arguments: Any) -> Any:
    if isinstance(arguments, list | tuple):
        return next((found for item in arguments if (found := first_array(item)) is not None), None)
    if isinstance(arguments, Quantized):
        return first_array(arguments.values)
    return None if isinstance(arguments, int | float | str | np.generic) else arguments


class OnDevice(Exception):
    """Ends the planning of a call for the CPU, since an operand is in a device's memory."""


def require_host(memory: Sequence[Any]) -> None:
    if not all(isinstance(array, np.ndarray) for array in memory):
        raise OnDevice


def guarded_trace(
    operation: Operation, outputs: Any, arguments: Sequence[Any], overlaps: dict[View, View | None]
) -> tuple[Trace, Any]:
    """An input that an output would overwrite too early is copied first."""
    for out in filter(None, overlaps.values()):
        out.buffer.is_in_place = True
    trace, result = trace_call(operation, outputs, arguments)
    if copied := [view for view, same in overlaps.items() if same is None or not is_pointwise(trace.forms, view, same)]:
        return trace_call(operation, outputs, arguments, copied)
    return trace, result


def plan_call(operation: Operation, outputs: Any, arguments: Sequence[Any]) -> Plan:
    """The caller holds `llvm.LOCK`."""
    walked = Arguments()
    traced = Outputs(map(walked.convert, split_outputs(outputs)))
    traced_arguments = [walked.convert(argument) for argument in arguments]
    require_host(walked.memory)
    overlaps = walked.overlaps([physical(view) for view in written_arrays(traced) if isinstance(view, View)])
    trace, result = guarded_trace(operation, traced, traced_arguments, overlaps)
    out = split_outputs(outputs)[0]
    fresh = as_tuple(result)[out is not None :]
    allocators = [allocator(view, first_array(operation.spelled_out(arguments)[2:])) for view in fresh]

    bound = Bound.of(schedule(trace.forms, operation.steady, operation.impl))
    used = bound.lifetimes
    for source in walked.sources:
        if isinstance(source, Use):
            source.restore_if(used)
    slots = [slot for s in walked.sources for slot in (s.arrays() if isinstance(s, Use) else [(s[0].buffer, s[1])])]
    buffers = [*(buffer for buffer, _ in slots), *(physical(view).buffer for view in fresh)]
    numbers = {buffer: number for number, buffer in enumerate(buffers)}
    scratchpad = traced[2]
    if scratchpad is not None and not (isinstance(scratchpad, View) and scratchpad.is_dense):
        raise InvalidArguments("scratchpad must be a contiguous, writeable array")
    program = bound.link(numbers, trace.embedded, settings.current().flush_subnormals, scratchpad)
    return Plan(
        bound, program, [array for _, array in slots], allocators, isinstance(result, tuple), walked.by_identity
    )
