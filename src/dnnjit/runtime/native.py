"""Compiles and loads the runtime, once for a process."""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dnnjit.core.errors import Error, InvalidArguments
from dnnjit.isa import host
from dnnjit.isa.target import Target
from dnnjit.jit import disk, llvm
from dnnjit.jit.kernel import Module
from dnnjit.runtime import entry, execute, pool

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def source(target: Target) -> Module:
    module = Module()
    execute.define(module, target)
    entry.define(module)
    return module


class Runtime:
    def __init__(self) -> None:
        target = host.levels()[0]
        module = source(target)
        python = {
            name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
            for name in module.declarations
            if name.startswith("Py")
        }
        self.compiled = disk.object_code(str(module), target.machine)
        self._library = llvm.Library(self.compiled.code, ("execute", "call", "signature"), python)
        self._state = mmap.mmap(-1, pool.STATE_BYTES, mmap.MAP_PRIVATE)
        self._state_address = ctypes.addressof(ctypes.c_char.from_buffer(self._state))
        self._execute = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(self._library["execute"])
        self._context = bytearray(8 * len(entry.Context._fields))
        self._keep: list[Any] = []
        # Workers outlive the interpreter's shutdown, so their code and state must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        os.register_at_fork(after_in_child=lambda: ctypes.memset(self._state_address, 0, pool.STATE_BYTES))

    def execute(self, program: bytes, addresses: Sequence[int], complaint: str) -> None:
        """Run a program, without the GIL, on the arrays at these addresses. `complaint` explains a refusal."""
        slots = (ctypes.c_uint64 * (execute.FIRST_SLOT + len(addresses)))(*[0] * execute.FIRST_SLOT, *addresses)
        if status := self._execute(self._state_address, program, slots):
            raise InvalidArguments(complaint) if status == execute.REFUSED else MemoryError

    def builtins(
        self, memo: dict[int, entry.Entry], handlers: dict[type, Any], miss: Callable[..., Any]
    ) -> tuple[Callable[..., Any], Callable[..., bytes]]:
        """`call` and `signature`."""
        objects = (memo, handlers, miss, Error, np.ndarray, int, float, str, list, tuple, bool, None)
        struct.pack_into(f"{1 + len(objects)}Q", self._context, 8, self._state_address, *map(id, objects))
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        methods = [
            _MethodDef(name.encode(), self._library[name], _METH_FASTCALL, None) for name in ("call", "signature")
        ]
        self._keep += [objects, methods]
        call, signature = (new(ctypes.addressof(method), self._context, None) for method in methods)
        return call, signature

    def mark_settings(self, number: int) -> None:
        """Every later signature starts with `number`."""
        struct.pack_into("Q", self._context, 0, number)


@cache
def runtime() -> Runtime:
    """Call it first under `llvm.LOCK`."""
    return Runtime()
