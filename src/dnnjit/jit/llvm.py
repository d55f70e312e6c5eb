"""IR to object code, and object code to callable addresses."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from dnnjit.core import system

# Held while anything is planned or compiled, and across `fork`: a child must not inherit it, or llvmlite's own lock,
# from a thread that it does not have.
LOCK = threading.RLock()
for _lock in (llvm.ffi.lib._lock._lock, LOCK):  # the handlers before a fork run in reverse order
    system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

VERSION = llvm.llvm_version_info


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


def compile_object(ir: str, machine: Machine) -> bytes:
    with _parse(ir, machine) as module:
        return bytes(_target_machine(machine).emit_object(module))


def assembly(ir: str, machine: Machine) -> str:
    with _parse(ir, machine) as module:
        return str(_target_machine(machine).emit_assembly(module))


class Library:
    """Object code, loaded until this is collected. It has a JIT of its own, since a shared one never frees it all."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._jit = llvm.create_lljit_compiler()
        self._tracker = builder.link(self._jit, "dnnjit")
        self._tracker._jit = self._jit  # the JIT must outlive the tracker, whatever order they are collected in

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
