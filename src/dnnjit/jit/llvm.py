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

# Ends the IR of all that is loaded. The loader makes a table of the C functions that an object calls, but does not
# count it when it reserves the object's memory. This byte makes it reserve a writable page, where the table then fits.
WRITABLE_BYTE = "@writable = internal global i8 0"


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


_engines: dict[weakref.ref["Library"], llvm.ExecutionEngine] = {}
_unused: list[weakref.ref["Library"]] = []


class Library:
    """Object code, loaded until the first `free_unused` after this is collected.

    Code reaches its constants by 32-bit offsets, and LLVM aborts where one does not fit. LLVM's own memory manager maps
    each section wherever there is room. llvmlite's maps one block for the whole object, on every system, and only
    MCJIT can use it.

    Each library has an engine of its own, since a shared one never frees code. It has no finalizer, which Ctrl-C could
    cut short.
    """

    @shielded
    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name, address in (imports or {}).items():
            llvm.add_symbol(name, address)
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        with llvm.parse_assembly("") as empty:  # an engine must start with a module, and would compile it
            engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
            engine.remove_module(empty)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines[weakref.ref(self, _unused.append)] = engine
        self._addresses = {name: int(engine.get_function_address(name)) for name in exports}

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
            _engines.pop(_unused.pop()).close()
