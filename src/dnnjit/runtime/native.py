"""Compiles and loads the runtime, once for a process."""

import ctypes
import mmap
import struct
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from dnnjit.core import affinity, settings, system
from dnnjit.core.errors import Error, InvalidArguments, out_of_memory
from dnnjit.jit import disk, llvm
from dnnjit.jit.kernel import Module
from dnnjit.machine import host
from dnnjit.machine.target import Target
from dnnjit.runtime import entry, execute, external, pool, results

_METH_FASTCALL = 0x80
_EXPORTS = ("execute", "call", "signature", "empty")


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def source(target: Target) -> Module:
    module = Module()
    execute.define(module, target)
    entry.define(module)
    results.define(module)
    return module


class Runtime:
    def __init__(self) -> None:
        target = host.levels()[0]
        module = source(target)
        python = results.numpy_functions()
        for name in module.declarations:
            if name.startswith("Py") and name not in python:
                python[name] = _address(getattr(ctypes.pythonapi, name))
        self.compiled = disk.object_code(str(module), target.machine)
        self._library = llvm.Library(self.compiled.code, (*_EXPORTS, *external.EXPORTS), python)
        self._states: dict[str, mmap.mmap] = {}  # the pool's, and one for each external pool
        self._main_thread = threading.main_thread().ident or 0
        self._cpus = affinity.workers_mask()
        self._state_address = self._state("pool")
        self._launcher: external.PythonLauncher | None = None
        self._inherited: list[object] = []  # the user's pools that a fork left without threads
        self._execute = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(self._library["execute"])
        self._environment = bytearray(8 * (len(entry.ENVIRONMENT) + len(entry.KNOWN)))
        self._keep: list[object] = []
        self.empty = self._builtin("empty")
        # Workers outlive the interpreter's shutdown, so their code and state must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        system.at_fork(after_in_child=self._forget_threads)

    def _state(self, name: str) -> int:
        if name not in self._states:
            self._states.setdefault(name, self._initialized(system.private_pages(pool.STATE_BYTES)))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._states[name]))

    def _initialized(self, state: mmap.mmap) -> mmap.mmap:
        cpus, size = self._cpus.buffer_info()
        for offset, word in ((pool.MAIN_THREAD, self._main_thread), (pool.CPUS, cpus), (pool.CPUS_BYTES, 8 * size)):
            struct.pack_into("Q", state, offset, word)
        return state

    def _forget_threads(self) -> None:
        self._main_thread, self._cpus = threading.get_ident(), affinity.workers_mask()
        for name, state in self._states.items():
            ctypes.memset(self._state(name), 0, pool.STATE_BYTES)
            self._initialized(state)
        if self._launcher:
            self._inherited.append(self._launcher.pool)
        self._state_address = self._state("pool")
        struct.pack_into("Q", self._environment, 8, self._state_address)

    def _state_for(self, chosen: object) -> int:
        """External threads do not survive a fork, and libgomp would wait for them for ever: a child uses our pool."""
        functions: list[object]
        if isinstance(chosen, str):
            if chosen not in external.FUNCTIONS or system.is_forked():
                return self._state("pool")
            name, functions = chosen, [external.library(chosen)[f] for f in external.FUNCTIONS[chosen].values()]
        elif any(chosen is dead for dead in self._inherited):
            return self._state("pool")
        else:
            if self._launcher is None:
                join = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(self._library["join"])
                self._launcher = external.PythonLauncher(partial(join, self._state("python")))
            self._launcher.use(chosen)
            name, functions = "python", [self._launcher.callback]
        return self._with_launcher(self._state(name), name, functions, thread_count())

    def _with_launcher(self, state: int, name: str, functions: Sequence[object], threads: int) -> int:
        words = {external.ADDRESSES + 8 * i: _address(function) for i, function in enumerate(functions)}
        words |= {external.THREADS: threads, pool.LAUNCHER: self._library[f"launch_{name}"]}
        for offset, word in words.items():
            ctypes.c_uint64.from_address(state + offset).value = word
        return state

    def openmp_state(self, threads: int) -> int:
        """For `execute` on a team of OpenMP's, whatever the settings. A fork zeroes it, which makes it a pool."""
        state = self._state(f"openmp of {threads}")
        if system.is_forked():
            return state
        functions = [external.library("openmp")[name] for name in external.FUNCTIONS["openmp"].values()]
        return self._with_launcher(state, "openmp", functions, threads)

    def execute(self, program: bytes, addresses: Sequence[int], message: str, state: int = 0) -> None:
        """Run a program on the arrays at these addresses. `message` explains a refusal."""
        slots = array("Q", [*[0] * execute.FIRST_SLOT, *addresses])
        if status := self._execute(state or self._state_address, program, slots.buffer_info()[0]):
            raise InvalidArguments(message) if status == execute.REFUSED else out_of_memory()

    def builtins(
        self, memo: dict[int, entry.MemoEntry], handlers: Mapping[type, object], miss: Callable[..., object]
    ) -> tuple[Callable[..., Any], Callable[..., bytes]]:
        """`call` and `signature`."""
        objects = (memo, handlers, miss, Error, *entry.KNOWN.values())
        struct.pack_into(f"{1 + len(objects)}Q", self._environment, 8, self._state_address, *map(id, objects))
        self._keep.append(objects)
        return self._builtin("call"), self._builtin("signature")

    def _builtin(self, name: str) -> Callable[..., Any]:
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        self._keep.append(method := _MethodDef(name.encode(), self._library[name], _METH_FASTCALL, None))
        return new(ctypes.addressof(method), self._environment, None)

    def mark_settings(self, number: int) -> None:
        """Every later signature starts with `number`, and every later program runs on the settings' runtime."""
        self._state_address = self._state_for(settings.current().runtime)
        struct.pack_into("2Q", self._environment, 0, number, self._state_address)


def thread_count(now: settings.Settings | None = None) -> int:
    """The setting, or else what the runtime itself would use."""
    now = now or settings.current()
    if not isinstance(now.runtime, str):
        return now.threads or external.size_of(now.runtime) or host.usable_cpus()
    if now.runtime in external.FUNCTIONS:
        library = external.library(now.runtime)
        if now.runtime == "openmp" and not now.threads:
            return max(1, min(int(library.omp_get_max_threads()), host.usable_cpus()))
    return 1 if now.runtime == "sequential" else now.threads or host.usable_cpus()


@cache
def runtime() -> Runtime:
    """Call it first under `llvm.LOCK`."""
    return Runtime()
