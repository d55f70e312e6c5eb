"""IR to object code, and object code to callable addresses."""

import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

import llvmlite.binding as llvm

from dnnjit.core import system
from dnnjit.jit.shield import shielded

# Held while anything is planned or compiled, and across `fork`: a child must not inherit it, or llvmlite's own lock,
# from a thread that it does not have.
LOCK = threading.RLock()
for _lock in (llvm.ffi.lib._lock._lock, LOCK):  # the handlers before a fork run in reverse order
    system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

VERSION = llvm.llvm_version_info


def imported(name: str) -> ModuleType:
    """For a module that comes on first use. A child that was forked in the middle of it would wait for it for ever."""
    if (module := sys.modules.get(name)) and not getattr(module.__spec__, "_initializing", False):
        return module
    with LOCK:
        return import_module(name)


@dataclass(frozen=True)
class Machine:
    """What LLVM needs to know of a CPU."""

    triple: str
    cpu: str
    features: str


@cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small")


def _parse(ir: str, machine: Machine) -> llvm.ModuleRef:
    # A context keeps every constant that it has seen, so each module gets its own.
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(_target_machine(machine).target_data)
    module.verify()
    return module


@shielded
def compile_object(ir: str, machine: Machine) -> bytes:
    with _parse(ir, machine) as module:
        return bytes(_target_machine(machine).emit_object(module))


@shielded
def assembly(ir: str, machine: Machine) -> str:
    with _parse(ir, machine) as module:
        return str(_target_machine(machine).emit_assembly(module))


_trackers: dict[weakref.ref["Library"], llvm.ResourceTracker] = {}
_unused: list[weakref.ref["Library"]] = []


class Library:
    """Object code, loaded until the first `free_unused` after this is collected.

    It has a JIT of its own, since a shared one never frees it all. It has no finalizer, which Ctrl-C could cut short.
    """

    @shielded
    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        jit = llvm.create_lljit_compiler()
        tracker = builder.link(jit, "dnnjit")
        tracker._jit = jit  # the JIT must outlive the tracker
        _trackers[weakref.ref(self, _unused.append)] = tracker
        self._addresses = {name: int(tracker[name]) for name in exports}

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


def free_unused() -> None:
    """The caller holds LOCK."""
    if _unused:
        _free()


@shielded
def _free() -> None:
    with suppress(IndexError):
        while True:
            _trackers.pop(_unused.pop()).close()
