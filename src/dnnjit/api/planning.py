"""From a call's arguments to its program: trace, guard against overlap, schedule, link."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dnnjit.api import arrays
from dnnjit.api.arguments import HANDLERS, Arguments, physical, replace_views
from dnnjit.api.memory import Memory
from dnnjit.compiler.constants import Packed
from dnnjit.compiler.program import Bound, Program, schedule
from dnnjit.core import settings
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import aligned_bytes, check_size
from dnnjit.core.view import Buffer, View
from dnnjit.forms.blocked import without_stand_ins
from dnnjit.forms.families import Form, Nest
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Dropout, Quantized, Trace


@dataclass(frozen=True, eq=False)
class Operation:
    """`describe(trace, output, *arguments)` checks a call, adds its forms, and gives the result's views."""

    name: str
    describe: Callable[..., Any]
    steady: bool = False  # whether to prefer kernels that serve many sizes


class Outputs(tuple[Any, ...]):
    """`out`, `dropout` and perhaps a scratchpad: each may hold an array that is written."""


HANDLERS[Outputs] = tuple


def split_outputs(outputs: Any) -> tuple[Any, Any, Any]:
    if not isinstance(outputs, Outputs):
        return outputs, None, None
    return outputs[0], outputs[1], outputs[2] if len(outputs) > 2 else None


def _written(outputs: Any) -> list[Any]:
    out, dropout, scratchpad = split_outputs(outputs)
    return [
        out.values if isinstance(out, Quantized) else out,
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

    @property
    def make(self) -> Callable[[Any], Any]:
        """Gives the result for a call's `outputs`. It holds no operand."""
        return partial(_make_result, self.allocators, self.several)

    def runner(self, result: Any) -> Callable[[], None]:
        return self.program.runner([*self.inputs, *_arrays_in(result)])

    def run(self, outputs: Any) -> Any:
        result = self.make(outputs)
        self.runner(result)()
        return result


def _make_result(allocators: Sequence[Callable[[], Any]], several: bool, outputs: Any) -> Any:
    for array in _written(outputs):
        arrays.mark_written(array)
    out, results = split_outputs(outputs)[0], [allocate() for allocate in allocators]
    if out is not None:
        results.insert(0, out)
    return tuple(results) if several else results[0]


def _arrays_in(result: Any) -> list[np.ndarray]:
    walked = Arguments()
    walked.convert(result)
    return [source[1] for source in walked.sources if not isinstance(source, Packed)]


def trace_call(
    operation: Operation, outputs: Any, arguments: Sequence[Any], copied: Sequence[View] = ()
) -> tuple[Trace, Any]:
    """The forms and the result, for converted arguments. The `copied` inputs are read from copies made first."""
    trace, copies = Trace(), {}
    for view in copied:
        distinct = view.distinct()
        copy = View.dense(distinct.shape, view.dtype, view.order)
        trace.add(Nest.copy(distinct, copy))
        copies[view] = copy.broadcast(view.shape)
    if copies:
        outputs, arguments = replace_views((outputs, arguments), lambda view: copies.get(view, view))
    out, dropout, _ = split_outputs(outputs)
    result = operation.describe(trace, Output(out, arguments[0], arguments[1], dropout), *arguments[2:])
    trace.forms = without_stand_ins(trace.forms)
    return trace, result


def _is_pointwise(forms: Sequence[Form], source: View, out: View | None) -> bool:
    """Whether `source` is done with before `out` is written, or each element is read only for its own result."""
    is_written = False
    for form in forms:
        place = [(view.offset, view.strides) for view in form.body.outputs if out and view.buffer is out.buffer]
        reads = [[(view.offset, view.strides)] for view in form.body.inputs if view.buffer is source.buffer]
        gathers = any(view.buffer is source.buffer for view in form.operands)
        if (reads or gathers) and (out is None or is_written or (place and (gathers or reads != [place] * len(reads)))):
            return False
        is_written = is_written or bool(place)
    return True


def _allocator(view: View, first: Any) -> Callable[[], Any]:
    if blocked := view.buffer.blocked:
        size = blocked.desc.nbytes
        return lambda: Memory(blocked.desc, aligned_bytes(size))
    return arrays.allocator(view, arrays.is_tensor(first))


def _first_array(arguments: Any) -> Any:
    if isinstance(arguments, list | tuple):
        return next((found for item in arguments if (found := _first_array(item)) is not None), None)
    if isinstance(arguments, Quantized):
        return _first_array(arguments.values)
    return None if isinstance(arguments, int | float | str | np.generic) else arguments


def plan_call(operation: Operation, outputs: Any, arguments: Sequence[Any]) -> Plan:
    """The caller holds `llvm.LOCK`."""
    walked = Arguments()
    traced = Outputs(map(walked.convert, split_outputs(outputs)))
    traced_arguments = [walked.convert(argument) for argument in arguments]
    overlaps = walked.overlaps([physical(view) for view in _written(traced) if isinstance(view, View)])
    trace, result = trace_call(operation, traced, traced_arguments)
    if copied := [view for view, same in overlaps.items() if not _is_pointwise(trace.forms, view, same)]:
        trace, result = trace_call(operation, traced, traced_arguments, copied)
    out = split_outputs(outputs)[0]
    fresh = (result if isinstance(result, tuple) else (result,))[out is not None :]
    allocators = [_allocator(view, _first_array(arguments[2:])) for view in fresh]

    bound = Bound.of(schedule(trace.forms, operation.steady))
    used, slots = bound.lifetimes, list[tuple[list[Buffer], np.ndarray]]()
    for buffer in used:
        check_size(buffer.nbytes)
    for source in walked.sources:
        if isinstance(source, Packed):
            slots += source.buffers([buffer for buffer in used if buffer.constant is source])
        else:
            slots.append(([source[0].buffer], source[1]))
    numbers = {buffer: number for number, (buffers, _) in enumerate(slots) for buffer in buffers}
    first_fresh = len(slots) + len(_arrays_in(out))  # the result is walked whole, `out` included
    numbers |= {physical(view).buffer: first_fresh + i for i, view in enumerate(fresh)}
    scratchpad = traced[2]
    if scratchpad is not None and not (isinstance(scratchpad, View) and scratchpad.is_dense):
        raise InvalidArguments("scratchpad must be a contiguous, writeable array")
    program = bound.link(numbers, trace.embedded, settings.current().flush_subnormals, scratchpad)
    return Plan(
        bound, program, [array for _, array in slots], allocators, isinstance(result, tuple), walked.by_identity
    )
