"""The one path from a call to a program.

Every public function is `dispatch.call(operation, outputs, *arguments)`. That is native code, which runs a program
that it knows at once and otherwise comes to `plan_and_run`.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dnnjit.api import arrays
from dnnjit.api.arguments import HANDLERS, Arguments, replace_views
from dnnjit.compiler import kernels
from dnnjit.compiler.constants import Packed
from dnnjit.compiler.program import Bound, Program, schedule, thread_count
from dnnjit.core import settings
from dnnjit.core.errors import Error, InvalidArguments
from dnnjit.core.memory import check_size
from dnnjit.core.view import Buffer, View
from dnnjit.forms.families import Form, Nest
from dnnjit.jit.llvm import LOCK
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Dropout, Quantized, Trace
from dnnjit.runtime.entry import Entry
from dnnjit.runtime.native import runtime

ENTRIES_PER_KERNEL = 8  # the memo holds this many signatures for each kernel of the cache's capacity


@dataclass(frozen=True, eq=False)
class Operation:
    """`describe(trace, output, *arguments)` checks a call, adds its forms, and gives the result's views."""

    name: str
    describe: Callable[..., Any]


_memo: dict[int, Entry] = {}
_settings_numbers: dict[tuple[Any, ...], int] = {}
_signature: Callable[..., bytes] | None = None


def call(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    """`outputs` is `out`, or `(out, dropout)`. `arguments` start with `out_dtype` and `post_ops`.

    This definition serves only the first call, and then gives way to the native one.
    """
    global _signature
    with LOCK:
        if _signature is None:
            settings.current()
            native, _signature = runtime().builtins(_memo, HANDLERS, plan_and_run)
            settings_changed()
            globals()["call"] = native
    return call(operation, outputs, *arguments)


def settings_changed() -> None:
    """The caller holds LOCK."""
    if _signature is not None:
        now = settings.current()
        key = (now.max_isa, thread_count(), now.flush_subnormals)
        runtime().mark_settings(_settings_numbers.setdefault(key, len(_settings_numbers)))
        _trim()


def plan_and_run(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    try:
        with LOCK:
            program, inputs, make = _plan(operation, outputs, arguments)
        result = make(outputs)
        program.run([*inputs, *_result_arrays(result)])
    except MemoryError as error:
        raise InvalidArguments(f"{operation.name}: there is not enough memory; use smaller operands") from error
    except Error as error:
        raise type(error)(f"{operation.name}: {error}") from None
    return result


def _result_arrays(result: Any) -> list[np.ndarray]:
    walked = Arguments()
    walked.convert(result)
    return [source[1] for source in walked.sources if not isinstance(source, Packed)]


def _trace(operation: Operation, outputs: Any, arguments: Sequence[Any], copied: Sequence[View]) -> tuple[Trace, Any]:
    """The call's forms and its result. The `copied` inputs are read from copies that are made first."""
    trace, copies = Trace(), {}
    for view in copied:
        distinct = view.restride(
            [n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides)], view.strides
        )
        copy = View.dense(distinct.shape, view.dtype, view.order)
        trace.add(Nest.copy(distinct, copy))
        copies[view] = copy.broadcast(view.shape)
    if copies:
        outputs, arguments = replace_views((outputs, arguments), lambda view: copies.get(view, view))
    out, dropout = outputs if isinstance(outputs, Outputs) else (outputs, None)
    return trace, operation.describe(trace, Output(out, arguments[0], arguments[1], dropout), *arguments[2:])


def _is_pointwise(forms: Sequence[Form], source: View, out: View) -> bool:
    """Whether each element of `source` is read only to compute the same element of `out`."""
    for form in forms:
        written = [view for view in form.body.outputs if view.buffer is out.buffer]
        place = [(view.offset, view.strides) for view in written]
        reads = [view for view in form.body.inputs if view.buffer is source.buffer]
        if any(view.buffer is source.buffer for view in form.operands) or (written and form is not forms[-1]):
            return False
        if written and any([(view.offset, view.strides)] != place for view in reads):
            return False
    return True


def _plan(
    operation: Operation, outputs: Any, arguments: Sequence[Any]
) -> tuple[Program, list[np.ndarray], Callable[[Any], Any]]:
    """The program, the arrays that it takes before the result's, and the function that makes the result."""
    walked = Arguments()
    out, dropout = outputs if isinstance(outputs, Outputs) else (outputs, None)
    traced_out = walked.convert(out)
    traced = traced_out if dropout is None else Outputs((traced_out, walked.convert(dropout)))
    written = [traced_out.values if isinstance(traced_out, Quantized) else traced_out]
    written += [traced[1].mask] if dropout is not None and isinstance(traced[1], Dropout) else []
    traced_arguments = [walked.convert(argument) for argument in arguments]

    overlaps = walked.overlaps([view for view in written if isinstance(view, View)])
    trace, result = _trace(operation, traced, traced_arguments, [])
    if copied := [
        view for view, same in overlaps.items() if same is None or not _is_pointwise(trace.forms, view, same)
    ]:
        trace, result = _trace(operation, traced, traced_arguments, copied)
    views = result if isinstance(result, tuple) else (result,)
    fresh = views[out is not None :]
    first = next(
        (a.values if isinstance(a, Quantized) else a for a in arguments[2:] if not isinstance(a, int | float)), None
    )
    while isinstance(first, list | tuple) and first:
        first = first[0]
    makers = [arrays.allocator(view, arrays.is_tensor(first)) for view in fresh]

    bound = Bound.of(schedule(trace.forms))
    used = bound.lifetimes
    for buffer in used:
        check_size(buffer.nbytes)
    slots: list[tuple[list[Buffer], np.ndarray]] = []
    for source in walked.sources:
        if isinstance(source, Packed):
            slots += source.buffers([buffer for buffer in used if buffer.constant is source])
        else:
            slots.append(([source[0].buffer], source[1]))
    numbers = {buffer: number for number, (buffers, _) in enumerate(slots) for buffer in buffers}
    first_fresh = len(slots) + len(_result_arrays(out))  # the result is walked whole, `out` included
    numbers |= {view.buffer: first_fresh + i for i, view in enumerate(fresh)}
    program = bound.link(numbers, trace.embedded, settings.current().flush_subnormals)

    make = partial(_make_result, makers, isinstance(result, tuple))
    if outputs is None and not isinstance(result, tuple):
        native_make, takes_outputs = makers[0], False
    elif type(outputs) is np.ndarray and not makers:
        native_make, takes_outputs = None, False
    else:
        native_make, takes_outputs = make, True
    assert _signature is not None
    signature = _signature(operation, outputs, *arguments)
    if key := struct.unpack_from("q", signature)[0]:
        _remember(key, Entry(signature[8:], program.words, native_make, takes_outputs, (program, walked.by_identity)))
    _trim()
    return program, [array for _, array in slots], make


class Outputs(tuple[Any, Any]):
    """`out` and `dropout`: both may hold arrays that are written."""


HANDLERS[Outputs] = tuple


def _make_result(makers: Sequence[Callable[[], Any]], several: bool, outputs: Any) -> Any:
    out, dropout = outputs if isinstance(outputs, Outputs) else (outputs, None)
    arrays.mark_written(out.values if isinstance(out, Quantized) else out)
    if dropout is not None:
        arrays.mark_written(dropout.mask)
    results = [make() for make in makers]
    if out is not None:
        results.insert(0, out)
    return tuple(results) if several else results[0]


def _remember(key: int, entry: Entry) -> None:
    _forget(key)
    _memo[key] = entry
    for kernel in entry.keep[0].kernels:
        kernel.on_eviction[key] = partial(_forget, key)


def _forget(key: int) -> None:
    if entry := _memo.pop(key, None):
        for kernel in entry.keep[0].kernels:
            kernel.on_eviction.pop(key, None)


def _trim() -> None:
    kernels.trim()
    while len(_memo) > ENTRIES_PER_KERNEL * settings.current().cache_capacity:
        _forget(next(iter(_memo)))
