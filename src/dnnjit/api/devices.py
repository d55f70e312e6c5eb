"""The path from a call to a device's program. The operands' location picks the device, unless a stream has."""

import inspect
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from dnnjit.api import arrays, dispatch
from dnnjit.api.arguments import Arguments, as_tuple, physical
from dnnjit.api.engine import current_device
from dnnjit.api.memory import Memory
from dnnjit.api.planning import Operation, Outputs, allocator, first_array, guarded_trace, split_outputs, written_arrays
from dnnjit.api.sparse import Sparse
from dnnjit.compiler.constants import Packed, Use
from dnnjit.core import settings
from dnnjit.core.dtypes import U8
from dnnjit.core.errors import Error, InvalidArguments
from dnnjit.core.view import Buffer, View
from dnnjit.forms.families import Form
from dnnjit.gpu.device import Device, DeviceArray
from dnnjit.gpu.program import Program, uploaded
from dnnjit.jit import disk
from dnnjit.jit.llvm import LOCK

_memo: dict[Hashable, "_Plan"] = {}
_graphs: weakref.WeakKeyDictionary[Operation, dict[Hashable, "_Plan"]] = weakref.WeakKeyDictionary()
_resident: dict[int, dict[Hashable, DeviceArray]] = {}  # by a constant's id, its copy in each context


@dataclass(frozen=True)
class _Plan:
    program: Program
    fresh: Sequence[View]
    several: bool
    keep: Any = None  # what the signature names by its id


class _Walk(Arguments):
    """Also writes down all that a plan could depend on."""

    def __init__(self) -> None:
        super().__init__()
        self.signature: list[Any] = []
        self.constants: set[int] = set()  # the ids of arrays that never change

    def convert(self, given: Any, depth: int = 0) -> Any:
        first, converted = len(self.sources), super().convert(given, depth)
        mark: Hashable = None
        if isinstance(given, Memory):
            mark = given._leaves[0]
        elif isinstance(given, Sparse):
            self.constants.update(id(source[1]) for source in self.sources[first:] if not isinstance(source, Use))
        elif isinstance(converted, View):
            mark = converted.dtype, converted.shape, converted.strides
        elif isinstance(converted, list | tuple):
            mark = len(converted)
        elif isinstance(converted, float):
            mark = converted.hex()
        elif converted is given or isinstance(given, np.generic):
            mark = converted if isinstance(converted, Hashable) else object()
        self.signature.append((type(converted), mark))
        return converted


def _constant(device: Device, owner: Any, values: Callable[[], np.ndarray]) -> DeviceArray:
    """Uploaded once, and freed with its owner."""
    with LOCK:
        if id(owner) not in _resident:
            weakref.finalize(owner, _resident.pop, id(owner), None).atexit = False
        copies = _resident.setdefault(id(owner), {})
        if device.context not in copies:
            (copies[device.context],) = uploaded(device, [values()])
        return copies[device.context]


def _packed(device: Device, packed: Packed) -> DeviceArray:
    """In its plain layout, but with 4-bit values two to a byte."""

    def values() -> np.ndarray:
        plain = packed._unpacked()
        if packed._plain.dtype.bits != 4:
            return plain
        codes = np.append(plain.ravel("K").view(np.uint8), np.zeros(plain.size % 2, np.uint8))
        return codes[0::2] & 15 | codes[1::2] << 4

    return _constant(device, packed, values)


def _chosen(memory: Sequence[Any], takes_host: bool) -> Device:
    """`memory` is that of the operands which are not constants."""
    devices = [array.device for array in memory if isinstance(array, DeviceArray)]
    device: Device = current_device() or devices[0]
    for other in devices:
        if other.context != device.context:
            raise InvalidArguments(
                f"an operand is on {other}, but the call runs in another context, on {device}; use one for all of them"
            )
    if not (takes_host or current_device()) and any(isinstance(array, np.ndarray) and array.ndim for array in memory):
        raise InvalidArguments(
            f"some operands are on {device} and others in the host's memory; move them with reorder, pack those that "
            "are constant, or call inside `with stream:`, which copies them"
        )
    return device


def _staged(device: Device, memory: Sequence[Any]) -> list[DeviceArray]:
    copies = iter(uploaded(device, [array for array in memory if isinstance(array, np.ndarray)]))
    return [next(copies) if isinstance(array, np.ndarray) else array for array in memory]


def _misaligned(memory: Sequence[DeviceArray]) -> tuple[int, ...]:
    return tuple(number for number, array in enumerate(memory) if array.address % array.dtype.itemsize)


def _program(
    device: Device,
    forms: Sequence[Form],
    external: Sequence[Buffer],
    memory: Sequence[DeviceArray],
    embedded: dict[Buffer, np.ndarray],
    uses: Sequence[Use] = (),
    aliases: dict[Buffer, Buffer] | None = None,
    calls: Sequence[tuple[Operation, Sequence[Any]]] = (),
) -> Program:
    used = {view.buffer for form in forms for view in (*form.operands, *form.body.views)}
    constants = {buffer: uploaded(device, [array])[0] for buffer, array in embedded.items()}
    constants |= {use.view.buffer: _packed(device, use.packed) for use in uses if use.view.buffer in used}
    misaligned = {external[number] for number in _misaligned(memory)}
    return Program(device, forms, external, constants, misaligned, aliases, _is_relaxed(calls))


def _is_relaxed(calls: Sequence[tuple[Operation, Sequence[Any]]]) -> bool:
    """Whether `fpmath` allows less precision in every call that has that option, or else by the settings."""
    default, modes = settings.current().fpmath, []
    for operation, arguments in calls:
        describe = getattr(operation.describe, "describe", operation.describe)  # a `Primitive` wraps its function
        named = dict(zip(inspect.signature(describe).parameters, operation.spelled_out(arguments)))
        modes += [named["fpmath"] or default] if "fpmath" in named else []
    return "strict" not in (modes or [default])


@dataclass(frozen=True)
class _Call:
    """A call that is ready to be queued."""

    plan: _Plan
    is_new: bool
    given: Sequence[Any]  # the operands' memory, where it lies
    memory: Sequence[DeviceArray]  # and on the device
    written: Sequence[int]

    def run(self, first: Any) -> list[Any]:
        """Gives the fresh results. They stay on the device if any operand is there."""
        device, fresh = self.plan.program.device, self.plan.fresh
        stays = any(isinstance(array, DeviceArray) and array.owner is not None for array in self.given)
        made = [device.empty(physical(view)) for view in fresh]
        results = [_on_device(view, array) if stays else allocator(view, first)() for view, array in zip(fresh, made)]
        with device.lock:
            device.before(self.memory)
            self.plan.program.run([*self.memory, *made])
            owned = [replace(array, owner=result) for array, result in zip(made, results) if stays]
            device.after([*(self.memory[number] for number in self.written), *owned])
        pairs = [(self.given[number], self.memory[number]) for number in self.written]
        pairs += [] if stays else [(_host_memory(result), array) for result, array in zip(results, made)]
        for host, array in pairs:
            if isinstance(host, np.ndarray):
                host[...] = np.asarray(array)
        return results


def _on_device(view: View, array: DeviceArray) -> Any:
    if not (blocked := view.buffer.blocked):
        return array.device.wrap(array)
    return Memory(blocked.desc, array.device.wrap(array.viewed(U8.numpy, (blocked.desc.nbytes,), (1,))))


def _host_memory(result: Any) -> np.ndarray:
    return result._leaves[1] if isinstance(result, Memory) else arrays.as_numpy(result)


def _remembered(memo: dict[Hashable, _Plan], key: Hashable, make: Callable[[], _Plan]) -> tuple[_Plan, bool]:
    if found := memo.get(key):
        return found, False
    with LOCK:
        memo[key] = found = make()
        while len(memo) > dispatch.ENTRIES_PER_KERNEL * settings.current().cache_capacity:
            del memo[next(iter(memo))]
    return found, True


def _operation_call(operation: Operation, outputs: Any, arguments: Sequence[Any]) -> _Call:
    walked = _Walk()
    traced = Outputs(map(walked.convert, split_outputs(outputs)))
    converted = [walked.convert(argument) for argument in arguments]
    outs = [physical(view) for view in written_arrays(traced) if isinstance(view, View)]
    plain = walked.memory
    device = _chosen([array for array in plain if id(array) not in walked.constants], operation.name == "reorder")
    views, given = [], list[Any]()
    for source in walked.sources:
        view, array = (source.view, _packed(device, source.packed)) if isinstance(source, Use) else source
        views.append(view)
        given.append(_constant(device, array, partial(np.asarray, array)) if id(array) in walked.constants else array)
    overlaps = walked.overlaps(outs)
    memory, numbers = _staged(device, given), {view.buffer: number for number, view in enumerate(views)}

    def make() -> _Plan:
        trace, result = guarded_trace(operation, traced, converted, overlaps)
        fresh = as_tuple(result)[traced[0] is not None :]
        external = [*numbers, *(physical(view).buffer for view in fresh)]
        program = _program(device, trace.forms, external, memory, trace.embedded, calls=[(operation, converted)])
        return _Plan(program, fresh, isinstance(result, tuple), walked.by_identity)

    shared = tuple((numbers[view.buffer], out and numbers[out.buffer]) for view, out in overlaps.items())
    key = operation, device, tuple(walked.signature), shared, _misaligned(memory), settings.current().fpmath
    return _Call(*_remembered(_memo, key, make), given, memory, [numbers[view.buffer] for view in outs])


def _graph_call(operation: Operation, slots: Sequence[Any]) -> _Call:
    lowering: Any = operation.describe
    recording, given = lowering.recording, lowering.checked(slots)
    device, overlaps = _chosen(given, False), lowering.overlaps(given)
    memory = _staged(device, given)

    def make() -> _Plan:
        steps, embedded, uses, aliases = lowering.fused(overlaps)
        forms, calls = [step.form for step in steps], [(node.operation, node.arguments) for node in recording.nodes]
        program = _program(device, forms, lowering.external, memory, embedded, uses, aliases, calls)
        return _Plan(program, recording.fresh, len(recording.fresh) != 1)

    key = device, overlaps, _misaligned(memory), settings.current().fpmath
    return _Call(*_remembered(_graphs.setdefault(operation, {}), key, make), given, memory, recording.written)


def call(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    """In place of `dispatch.call`. With `verbose`, it waits for the device before and after, to time it."""
    events, compiles = dispatch.events_of(settings.current()), disk.compiles
    record, start = dispatch.Record(operation.name, outputs, arguments), time.perf_counter()
    try:
        with dispatch.named_errors(operation.name):
            is_graph = operation.plans_itself
            ready = _graph_call(operation, arguments[2]) if is_graph else _operation_call(operation, outputs, arguments)
            record.arguments, program = operation.spelled_out(arguments), ready.plan.program
            planned, started = time.perf_counter(), _clock(program.device, events)
            fresh = ready.run(first_array(record.arguments[2:]))
            ended = _clock(program.device, events)
    except Error as error:
        record.message = str(error)
        if "error" in events:
            import_module("dnnjit.api.verbose").report("error", record)
        raise
    for array in written_arrays(outputs):
        arrays.mark_written(array)
    out = split_outputs(outputs)[0]
    results = fresh if out is None else [out, *fresh]
    record.result = tuple(results) if ready.plan.several else results[0]
    if events:
        record.device, record.impl, record.compiled = program.device, program.impl, disk.compiles > compiles
        dispatch.report(events, record, ready.is_new, planned - start, ended - started)
    return record.result


def _clock(device: Device, events: frozenset[str]) -> float:
    if "exec" in events:
        device.wait()
    return time.perf_counter()


def planned(forms: Sequence[Form], external: Collection[Buffer], operands: Arguments) -> Program | None:
    """For `plan`: the forms' kernels, built for the device that the call would run on, if there is one."""
    memory: list[Any] = operands.memory
    device = current_device() or next((array.device for array in memory if isinstance(array, DeviceArray)), None)
    constants = [source.view.buffer for source in operands.sources if isinstance(source, Use)]
    return Program(device, forms, [*external, *constants], {}) if device else None


def run_now(forms: Sequence[Form], buffer: Buffer, array: Any) -> None:
    """Plan forms that work on one array, and run them once."""
    device = _chosen([array], False)
    memory = _staged(device, [array])
    with LOCK:
        plan = _Plan(_program(device, forms, [buffer], memory, {}), (), True)
    _Call(plan, True, [array], memory, [0]).run(None)
