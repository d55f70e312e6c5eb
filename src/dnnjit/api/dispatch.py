"""The one path from a call to a program.

Every public function is `dispatch.call(operation, outputs, *arguments)`. That is native code, which runs a program
that it knows at once and otherwise comes to `plan_and_run`.
"""

import struct
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from dnnjit.api import engine
from dnnjit.api.arguments import HANDLERS
from dnnjit.api.planning import OnDevice, Operation, Outputs, Plan, plan_call, split_outputs, taker_of
from dnnjit.compiler import kernels
from dnnjit.compiler.program import thread_count
from dnnjit.core import settings, system
from dnnjit.core.errors import Error, InvalidArguments, OutOfMemory
from dnnjit.core.memory import out_of_memory
from dnnjit.jit import disk
from dnnjit.jit.llvm import LOCK
from dnnjit.runtime.entry import Entry
from dnnjit.runtime.native import runtime

__all__ = ["Operation", "Outputs", "call"]

ENTRIES_PER_KERNEL = 8  # the memo holds this many signatures for each kernel of the cache's capacity


class Capture:
    """As `out=`, makes a public function return its operation and arguments and do nothing."""


def _is_captured(outputs: Any) -> bool:
    return isinstance(split_outputs(outputs)[0], Capture)


@dataclass
class Record:
    """What `verbose` is told of a call."""

    name: str
    outputs: Any
    arguments: Sequence[Any]
    result: Any = None
    impl: str = ""
    refused: list[tuple[str, str]] = field(default_factory=list)
    compiled: bool = False
    milliseconds: float = 0
    message: str = ""
    device: Any = None  # None is the CPU


_memo: dict[int, Entry] = {}
_settings_numbers: dict[tuple[Any, ...], int] = {}
_native: tuple[Callable[..., Any], Callable[..., bytes]] | None = None
_recorders: dict[int, Callable[..., Any]] = {}  # by the thread whose function is being traced


def call(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    """`outputs` is `out` or an `Outputs`. `arguments` start with `out_dtype` and `post_ops`.

    This definition serves only the first call, and then gives way to the native one.
    """
    _start()
    return call(operation, outputs, *arguments)


def _start() -> None:
    global _native
    with LOCK:
        native = _native or runtime().builtins(_memo, HANDLERS, plan_and_run)
        events_of(settings.current())  # a bad variable is reported before anything changes
        _native = native
        settings_changed()


def signature(arrays: Sequence[Any]) -> bytes:
    """What a plan for these arrays could depend on. It is empty where the native walk cannot read them."""
    if _native is None:
        _start()
    assert _native is not None
    return _native[1](None, None, arrays)[8:]


def recorder() -> Any:
    """What takes this thread's calls, if a function is being traced."""
    return _recorders.get(threading.get_ident()) if _recorders else None


@contextmanager
def recorded_by(record: Callable[..., Any] | None) -> Iterator[None]:
    """This thread's calls go to `record`, and run nothing."""
    outer = recorder()
    try:
        _set_recorder(record)
        yield
    finally:
        _set_recorder(outer)


def _set_recorder(record: Callable[..., Any] | None) -> None:
    """The change comes before the wait for the lock, which Ctrl-C may end."""
    if record is None:
        _recorders.pop(threading.get_ident(), None)
    else:
        _recorders[threading.get_ident()] = record
    reroute()


def unrecorded() -> AbstractContextManager[None]:
    """Inside a traced function, calls run at once."""
    return recorded_by(None)


def _record_or(run: Callable[..., Any], operation: Operation, outputs: Any, *arguments: Any) -> Any:
    record = None if _is_captured(outputs) else recorder()
    return (record or run)(operation, outputs, *arguments)


def _on_device(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    return import_module("dnnjit.api.devices").call(operation, outputs, *arguments)


def _on_stream_or(run: Callable[..., Any], operation: Operation, outputs: Any, *arguments: Any) -> Any:
    is_elsewhere = engine.current_device() and not _is_captured(outputs)
    return (_on_device if is_elsewhere else run)(operation, outputs, *arguments)


def reroute() -> None:
    """A thread has entered or left a stream or a recording."""
    with LOCK:
        settings_changed()


def _forget_other_threads() -> None:
    """In a forked child. A new thread may get the number of one that was lost, and must not get its scopes."""
    for scopes in (_recorders, engine.entered):
        for lost in scopes.keys() - {threading.get_ident()}:
            del scopes[lost]


system.at_fork(after_in_child=_forget_other_threads)


def events_of(now: settings.Settings) -> frozenset[str]:
    return frozenset() if now.verbose == "none" else import_module("dnnjit.api.verbose").events(now.verbose)


def install(new: settings.Settings) -> None:
    events_of(new)
    with LOCK:
        settings.install(new)
        settings_changed()


def settings_changed() -> None:
    """The caller holds LOCK."""
    if _native is not None:
        now = settings.current()
        key = (now.max_isa, thread_count(), now.flush_subnormals)
        runtime().mark_settings(_settings_numbers.setdefault(key, len(_settings_numbers)))
        events = events_of(now)
        run = partial(_call_verbosely, events) if events else _native[0]
        on_devices = any(any(devices) for devices in list(engine.entered.values()))
        run = partial(_on_stream_or, run) if on_devices else run
        globals()["call"] = partial(_record_or, run) if _recorders else run
        _trim()


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{name}: {error}") from error.__cause__
    except MemoryError as error:
        raise OutOfMemory(f"{name}: {out_of_memory()}") from error


def plan_and_run(operation: Operation, outputs: Any, *arguments: Any) -> Any:
    if _is_captured(outputs):
        return operation, outputs, arguments
    with suppress(OnDevice), named_errors(operation.name):
        return _planned(operation, outputs, arguments)[0].run(outputs)
    return _on_device(operation, outputs, *arguments)


def _planned(operation: Operation, outputs: Any, arguments: Sequence[Any]) -> tuple[Plan, bool]:
    """The call's plan, now in the memo, and whether it is new there."""
    assert _native is not None
    with LOCK:
        plan = (
            operation.describe(outputs, arguments)
            if operation.plans_itself
            else plan_call(operation, outputs, arguments)
        )
        signature = _native[1](operation, outputs, *arguments)
        key, keep = struct.unpack_from("q", signature)[0], (plan.program, plan.keep, operation)
        entry = Entry(signature[8:], plan.program.words, (*plan.allocators,), plan.several, taker_of(outputs), keep)
        if operation.plans_itself:
            entry = entry._replace(refuse=partial(_refuse, f"{operation.name}: {plan.program.complaint}"))
        is_new = key not in _memo
        if key:
            _remember(key, entry)
        _trim()
    return plan, is_new


def _call_verbosely(events: frozenset[str], operation: Operation, outputs: Any, *arguments: Any) -> Any:
    """Plans every call afresh, to know what to say of it, and times the planning and the run apart."""
    if _is_captured(outputs):
        return operation, outputs, arguments
    record, compiles, start = Record(operation.name, outputs, arguments), disk.compiles, time.perf_counter()
    try:
        with named_errors(operation.name):
            plan, is_new = _planned(operation, outputs, arguments)
            planned = time.perf_counter()
            record.result, run = plan.prepare(outputs)
            started = time.perf_counter()
            run()
            ended = time.perf_counter()
    except OnDevice:
        return _on_device(operation, outputs, *arguments)
    except Error as error:
        record.message = str(error)
        if "error" in events:
            import_module("dnnjit.api.verbose").report("error", record)
        raise
    record.impl, record.refused = plan.bound.schedule.impl, plan.bound.schedule.refused
    record.arguments = operation.spelled_out(arguments)
    record.compiled = disk.compiles > compiles
    report(events, record, is_new, planned - start, ended - started)
    return record.result


def report(events: frozenset[str], record: Record, is_new: bool, planning: float, running: float) -> None:
    for event, seconds in (("dispatch", 0.0), ("create", planning), ("exec", running)):
        if event in events and (is_new or event == "exec"):
            record.milliseconds = 1e3 * seconds
            import_module("dnnjit.api.verbose").report(event, record)


def _refuse(complaint: str) -> None:
    raise InvalidArguments(complaint)


def _remember(key: int, entry: Entry) -> None:
    _forget(key)
    for kernel in entry.keep[0].kernels:
        kernel.on_eviction[key] = partial(_forget, key)
    _memo[key] = entry


def _forget(key: int) -> None:
    if entry := _memo.pop(key, None):
        for kernel in entry.keep[0].kernels:
            kernel.on_eviction.pop(key, None)


def forget(operations: Collection[Operation]) -> None:
    """Drop their programs, and with those the constants that they hold."""
    for key, entry in _memo.copy().items():
        if entry.keep[2] in operations:
            _forget(key)


def _trim() -> None:
    kernels.trim()
    while len(_memo) > ENTRIES_PER_KERNEL * settings.current().cache_capacity:
        with suppress(RuntimeError, StopIteration):  # a finalizer may call `forget` on any thread, without the lock
            _forget(next(iter(_memo)))
