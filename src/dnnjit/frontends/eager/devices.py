"""A call's program on a device, and the copies to and from it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dnnjit.backends.gpu.device import Device, DeviceArray
from dnnjit.backends.gpu.program import DeviceProgram, uploaded
from dnnjit.compiler.constants import Packed, Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.graph import OpGraph, Overlaps
from dnnjit.compiler.pipeline import Pipeline
from dnnjit.core import settings
from dnnjit.core.dtypes import U8
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Buffer, View
from dnnjit.frontends.eager.invocation import Callee, Invocation, OpInvocation, Plan, PlanReport, allocator
from dnnjit.ir.blocked import physical
from dnnjit.jit.llvm import LOCK
from dnnjit.ops.operands import Array
from dnnjit.storage import arrays
from dnnjit.storage.arguments import Arguments
from dnnjit.storage.engine import current_device
from dnnjit.storage.memory import Memory

_plans: weakref.WeakKeyDictionary[Callee, dict[Hashable, "_Compiled"]] = weakref.WeakKeyDictionary()
_resident: dict[int, dict[Hashable, DeviceArray]] = {}  # by a constant's id, its copy in each context


@dataclass(frozen=True)
class _Compiled:
    program: DeviceProgram
    fresh: Sequence[View]
    several: bool
    keep: object  # what the signature names by its id


def _constant(device: Device, owner: object, values: Callable[[], np.ndarray]) -> DeviceArray:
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


def _chosen(memory: Sequence[object], takes_host: bool) -> Device:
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


def _is_relaxed(graph: OpGraph) -> bool:
    """Whether `fpmath` allows less precision in every operation that has that option, or else by the settings."""
    default = settings.current().fpmath
    modes = [node.op.get("fpmath") or default for node in graph.nodes if "fpmath" in node.op.annotations]
    return "strict" not in (modes or [default])


@dataclass(frozen=True)
class _DevicePlan:
    plan: _Compiled
    report: PlanReport
    as_tensor: bool
    given: Sequence[Array]  # the operands' memory, where it lies
    memory: Sequence[DeviceArray]  # and on the device
    written: Sequence[int]

    @property
    def several(self) -> bool:
        return self.plan.several

    def run(self) -> list[Array]:
        """The fresh results stay on the device if any operand is there."""
        device, fresh = self.plan.program.device, self.plan.fresh
        stays = any(isinstance(array, DeviceArray) and array.owner is not None for array in self.given)
        made = [device.empty(physical(view)) for view in fresh]
        results = [
            _on_device(view, array) if stays else allocator(view, self.as_tensor)() for view, array in zip(fresh, made)
        ]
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


def _host_memory(result: object) -> np.ndarray:
    return result._leaves[1] if isinstance(result, Memory) else arrays.as_numpy(result)


def program_for(
    device: Device, pipeline: Pipeline, overlaps: Overlaps, passed: Sequence[Buffer], misaligned: Collection[int] = ()
) -> DeviceProgram:
    """A call gives the `passed` buffers, and then the fresh results. The other constants stay on the device."""
    graph, (steps, embedded, folded) = pipeline.graph, pipeline.optimized(overlaps, Context.current())
    used = {buffer for step in steps for buffer in step.reads} - set(passed)
    constants = {buffer: uploaded(device, [array])[0] for buffer, array in embedded.items()}
    uses = [use for use in (*graph.uses.values(), *folded) if use.view.buffer in used]
    constants |= {use.view.buffer: _packed(device, use.packed) for use in uses}
    external, unaligned = [*passed, *graph.external[len(graph.slots) :]], {passed[number] for number in misaligned}
    forms = [step.form for step in steps]
    return DeviceProgram(device, forms, external, constants, unaligned, graph.aliases(overlaps), _is_relaxed(graph))


def plan(callee: Callee, call: Invocation, walk: Arguments) -> Plan:
    moves = isinstance(call, OpInvocation) and call.op.moves_memory
    device = _chosen([array for array in call.memory if id(array) not in walk.immutable], moves)
    views, given = list[View](), list[Array]()
    for source in call.sources:
        view, array = (source.view, _packed(device, source.packed)) if isinstance(source, Use) else source
        views.append(view)
        given.append(_constant(device, array, partial(np.asarray, array)) if id(array) in walk.immutable else array)
    memory = _staged(device, given)
    key = device, tuple(walk.signature), call.overlaps, _misaligned(memory), settings.current().fpmath
    if is_new := (found := _plans.get(callee, {}).get(key)) is None:
        with LOCK:
            pipeline, plans = call.pipeline, _plans.setdefault(callee, {})
            if any(isinstance(source, Use) for source in call.sources):  # the next call may pass other weights
                pipeline = replace(pipeline, folded=None)
            program = program_for(device, pipeline, call.overlaps, [view.buffer for view in views], key[3])
            plans[key] = found = _Compiled(program, pipeline.graph.fresh, call.several, walk.by_identity)
            while len(plans) > settings.current().cache_capacity:
                del plans[next(iter(plans))]
    assert found is not None
    slots = [number for number, source in enumerate(call.sources) if not isinstance(source, Use)]
    report, written = PlanReport(found.program.impl, is_new, (), device), [slots[number] for number in call.written]
    return _DevicePlan(found, report, call.gives_tensors(found.fresh), given, memory, written)


def device_of(memory: Sequence[Array]) -> Device | None:
    """That on which a call with these operands would run."""
    return current_device() or next((array.device for array in memory if isinstance(array, DeviceArray)), None)
