"""Files that show loaded kernels to other tools: their objects, perf's map, and perf's jitdump."""

import ctypes
import mmap
import os
import struct
import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from typing import BinaryIO

import llvmlite.binding as llvm

from dnnjit.core import notices, settings

PERF_MAP, JITDUMP = 2, 4  # bits of oneDNN's JIT_PROFILE

# The records of Linux's tools/perf/Documentation/jitdump-specification.txt.
_HEADER = struct.Struct("=6I2Q")  # magic, version, size, ELF machine, padding, process, time, flags
_CODE_LOAD = struct.Struct("=2IQ2I4Q")  # 0, size, time, process, thread, address twice, code size, a unique number
_MAGIC = 0x4A695444


def publish(name: str, address: int, code: bytes) -> None:
    """`code` is the object file whose first function was loaded at `address`."""
    now = settings.current()
    size = next(s.size() for s in llvm.ObjectFileRef.from_data(code).sections() if s.is_text() and s.size())
    try:
        if now.jit_dump:
            Path(f"dnnjit_dump_{name.replace(':', '_')}.o").write_bytes(code)
        if now.jit_profile & PERF_MAP and os.name == "posix":
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
                print(f"{address:x} {size:x} dnnjit:{name}", file=file)
        if now.jit_profile & JITDUMP and code.startswith(b"\x7fELF"):
            dump, _ = _jitdump(os.getpid(), struct.unpack_from("=H", code, 18)[0])
            rest = f"dnnjit:{name}\0".encode() + ctypes.string_at(address, size)
            who, where = (os.getpid(), threading.get_native_id()), (address, address, size, dump.tell())
            dump.write(_CODE_LOAD.pack(0, _CODE_LOAD.size + len(rest), time.monotonic_ns(), *who, *where) + rest)
    except OSError as error:
        notices.tell("warn", f"{name} is not dumped: {error}")


@cache
def _jitdump(process: int, machine: int) -> tuple[BinaryIO, mmap.mmap]:
    """The file, and the executable mapping of it through which `perf record` learns its name."""
    folder = Path(os.environ.get("JITDUMPDIR") or ".", ".debug", "jit")
    folder.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="dnnjit.", dir=folder), f"jit-{process}.dump")
    file = path.open("w+b", buffering=0)
    file.write(_HEADER.pack(_MAGIC, 1, _HEADER.size, machine, 0, process, time.monotonic_ns(), 0))
    return file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
