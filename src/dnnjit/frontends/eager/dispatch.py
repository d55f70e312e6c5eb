"""Where a call goes: to its program in the memo, to planning, to a device, or to a function that is being traced.

Every public function is `router.call(callee, outputs, *arguments)`. Usually that is native code, which runs a program
that it knows at once and otherwise comes to `plan_and_run`.
"""

import struct
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np

from dnnjit.compiler import kernels
from dnnjit.compiler.constants import Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.program import Program
from dnnjit.core import settings, system
from dnnjit.core.errors import InvalidArguments, named_errors
from dnnjit.frontends.eager.invocation import (
    Callee,
    Plan,
    PlanReport,
    Recorded,
    allocator,
    finished,
    invocation,
    taken_out,
)
from dnnjit.ir.blocked import physical
from dnnjit.jit.llvm import LOCK
from dnnjit.ops.base import Op, Outputs, router, written_arrays
from dnnjit.ops.operands import Array
from dnnjit.runtime.entry import MemoEntry
from dnnjit.runtime.native import runtime, thread_count
from dnnjit.storage import arrays, engine
from dnnjit.storage.arguments import HANDLERS, Arguments

ENTRIES_PER_KERNEL = 8  # the memo holds this many signatures for each kernel of the cache's capacity


class Recorder(Protocol):
    def __call__(self, op: Op, /) -> Array:
        """Takes a call in place of running it."""

    def lift(self, given: Array) -> Array:
        """An array as a traced value."""


class Kept(NamedTuple):
    """What an entry of the memo keeps alive."""

    program: Program
    callee: Callee
    others: object


_memo: dict[int, MemoEntry] = {}
_settings_numbers: dict[tuple[object, ...], int] = {}
_native: tuple[Callable[..., Array], Callable[..., bytes]] | None = None  # the entry point's `call` and `signature`
_recorders: dict[int, Recorder] = {}  # by the thread whose function is being traced


def _first_call(callee: Callee, outputs: Array, *arguments: Array) -> Array:
    _start()
    return router.call(callee, outputs, *arguments)


def _start() -> None:
    global _native
    with LOCK:
        native = _native or runtime().builtins(_memo, HANDLERS, plan_and_run)
        _events(settings.current())  # a bad variable is reported before anything changes
        _native = native
        reroute()


def signature(operands: Sequence[Array]) -> bytes:
    """What a plan for these arrays could depend on. It is empty where the native walk cannot read them."""
    if _native is None:
        _start()
    assert _native is not None
    return _native[1](None, None, operands)[8:]


def recorder() -> Array:
    """The `Recorder` that takes this thread's calls, if a function is being traced."""
    return _recorders.get(threading.get_ident()) if _recorders else None


@contextmanager
def recorded_by(record: Recorder | None) -> Iterator[None]:
    """This thread's calls go to `record`, and run nothing."""
    outer = recorder()
    try:
        _set_recorder(record)
        yield
    finally:
        _set_recorder(outer)


def _set_recorder(record: Recorder | None) -> None:
    """The change comes before the wait for the lock, which Ctrl-C may end."""
    if record is None:
        _recorders.pop(threading.get_ident(), None)
    else:
        _recorders[threading.get_ident()] = record
    reroute()


def unrecorded() -> AbstractContextManager[None]:
    """Inside a traced function, calls run at once."""
    return recorded_by(None)


def _forget_other_threads() -> None:
    """In a forked child. A new thread may get the number of one that was lost, and must not get its scopes."""
    for scopes in (_recorders, engine.entered):
        for lost in scopes.keys() - {threading.get_ident()}:
            del scopes[lost]


def _events(now: settings.Settings) -> frozenset[str]:
    if now.verbose == "none":
        return frozenset()
    from dnnjit.frontends.eager.verbose import log

    return log.events(now.verbose)


def install(new: settings.Settings) -> None:
    _events(new)
    with LOCK:
        settings.install(new)
        reroute()


def reroute() -> None:
    """The settings have changed, or a thread has entered or left a stream or a recording."""
    with LOCK:
        if _native is not None:
            now = settings.current()
            key = (now.max_isa, thread_count(), now.flush_subnormals)
            runtime().mark_settings(_settings_numbers.setdefault(key, len(_settings_numbers)))
            is_plain = not (_events(now) or _recorders or any(map(any, list(engine.entered.values()))))
            router.call = _native[0] if is_plain else _call_in_scope
            _trim()


def _call_in_scope(callee: Callee, outputs: Array, *arguments: Array) -> Array:
    """While some thread traces a function or uses a device's stream, or while calls are logged."""
    if (record := recorder()) is not None and not isinstance(callee, Recorded):
        with named_errors(callee.name):
            op = callee.bound(outputs, arguments)
        return record(op)
    assert _native is not None
    needs_python = engine.current_device() or _events(settings.current())
    return (plan_and_run if needs_python else _native[0])(callee, outputs, *arguments)


def plan_and_run(callee: Callee, outputs: Array, *arguments: Array) -> Array:
    if not (events := _events(settings.current())):
        with named_errors(callee.name):
            plan = _plan(callee, outputs, arguments)
            return finished(outputs, plan.run(), plan.several)
    from dnnjit.frontends.eager.verbose import log

    return log.logged(events, callee, outputs, arguments, _plan)


@dataclass(frozen=True)
class _HostPlan:
    program: Program
    inputs: list[np.ndarray]  # the arrays that the program takes before the fresh results
    allocators: list[Callable[[], Array]]
    several: bool
    report: PlanReport

    def run(self) -> list[Array]:
        (walk := Arguments()).convert(fresh := [allocate() for allocate in self.allocators])
        self.program.run([*self.inputs, *walk.memory])
        return fresh


def _plan(callee: Callee, outputs: Array, arguments: Sequence[Array]) -> Plan:
    """The operands' location picks the device, unless a stream has."""
    call = invocation(callee, outputs, arguments, walk := Arguments())
    if engine.current_device() or not all(isinstance(array, np.ndarray) for array in call.memory):
        from dnnjit.frontends.eager import devices

        return devices.plan(callee, call, walk)
    assert _native is not None
    with LOCK:
        lowered, fresh = call.pipeline.lowered(call.overlaps, Context.current()), call.pipeline.graph.fresh
        sources = [*call.leading, *call.sources]
        passed = [
            x for each in sources for x in (each.arrays() if isinstance(each, Use) else [(each[0].buffer, each[1])])
        ]
        buffers = [*(buffer for buffer, _ in passed), *(physical(view).buffer for view in fresh)]
        program, as_tensor = lowered.link(buffers, call.scratchpad), call.gives_tensors(fresh)
        allocators = [allocator(view, as_tensor) for view in fresh]

        words = _native[1](callee, outputs, *arguments)  # only now, since planning may have laid weights out
        key, refuse = struct.unpack_from("q", words)[0], partial(_refuse, f"{callee.name}: {program.message}")
        # The program holds what was folded from these weights, so it ends with them.
        weights = [each.packed for each in sources if isinstance(each, Use) and lowered.folded]
        watchers = [weakref.ref(each, lambda _: _forget(key)) for each in weights]
        kept = Kept(program, callee, (walk.by_identity, lowered.folded if weights else (), watchers))
        is_new, taker = key not in _memo, _taker_of(outputs)
        if key:
            _remember(key, MemoEntry(words[8:], program.words, (*allocators,), call.several, taker, kept, refuse))
        _trim()
    report = PlanReport(lowered.bound.schedule.impl, is_new, lowered.bound.schedule.refused)
    return _HostPlan(program, [array for _, array in passed], allocators, call.several, report)


def _taker_of(outputs: Array) -> Callable[[Array], Array] | None:
    """The least that gives `out` and marks the written tensors, for every call with the signature of this one."""
    if arrays.is_tensor(outputs):
        return arrays.mark_written
    if any(map(arrays.is_tensor, written_arrays(outputs))):
        return taken_out
    return itemgetter(0) if isinstance(outputs, Outputs) else None


def _refuse(message: str) -> None:
    raise InvalidArguments(message)


def _remember(key: int, entry: MemoEntry) -> None:
    _forget(key)
    for kernel in entry.keep.program.kernels:
        kernel.on_eviction[key] = partial(_forget, key)
    _memo[key] = entry


def _forget(key: int) -> None:
    if entry := _memo.pop(key, None):
        for kernel in entry.keep.program.kernels:
            kernel.on_eviction.pop(key, None)


def forget(callees: Collection[Callee]) -> None:
    """Drop their programs, and with those the constants that they hold."""
    for key, entry in _memo.copy().items():
        if entry.keep.callee in callees:
            _forget(key)


def _trim() -> None:
    kernels.trim()
    while len(_memo) > ENTRIES_PER_KERNEL * settings.current().cache_capacity:
        with suppress(RuntimeError, StopIteration):  # a finalizer may call `forget` on any thread, without the lock
            _forget(next(iter(_memo)))


router.call = _first_call
engine.on_change.append(reroute)
system.at_fork(after_in_child=_forget_other_threads)
