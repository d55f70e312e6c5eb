"""Runs every program as an exported function of another CPU: under qemu-user, or in Bochs for x86.

`emulate(name)` turns that on for the process. Planning and code are then those of the real machine. Only the
laying out of packed weights still runs on this one, as it does for `dnnjit export`.
"""

import atexit
import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

import dnnjit as dj
from dnnjit.compiler import standalone
from dnnjit.compiler.context import Context
from dnnjit.core import settings
from dnnjit.frontends.eager import dispatch
from dnnjit.jit import disk, llvm
from dnnjit.jit.values import I32, I64, PTR, VOID, Value
from dnnjit.machine import host
from dnnjit.machine.target import AMX_LEVELS, TARGETS
from dnnjit.runtime.native import thread_count
from support import bochs
from support.arrays import POISON

TESTS = Path(__file__).parents[1]
TOOLS = TESTS.parent / ".cross"  # where `scripts/cross.py` unpacks what the system lacks
HANG_SECONDS = 300
MARGIN = 128  # marked bytes around each array


@dataclass(frozen=True)
class Qemu:
    program: str
    system_call: str  # the machine code of `call(a, b, c, number)`
    numbers: tuple[int, int, int]  # of read, write and exit
    linker: str = "ld.lld"


QEMU = {
    "aarch64": Qemu("qemu-aarch64", "e80303aa010000d4c0035fd6", (63, 64, 93)),
    "riscv64": Qemu("qemu-riscv64", "938806007300000067800000", (63, 64, 93)),
    "powerpc64le": Qemu("qemu-ppc64le", "7833c07c020000442000804e", (3, 4, 1)),
    "s390x": Qemu("qemu-s390x", "b90400150a0007fe", (3, 4, 1), "s390x-linux-gnu-ld.bfd"),
    "x86_64": Qemu("qemu-x86_64", "4889c80f05c3", (0, 1, 60)),
}
# For each level, the least CPU that has it: the name of qemu's, or the number of Bochs's.
CPUS = {
    "sse41": "Penryn",
    "avx": "SandyBridge",
    "avx2": "Haswell",
    "avx2_vnni": bochs.ARROW_LAKE,
    "avx2_vnni_2": bochs.ARROW_LAKE,
    **dict.fromkeys(("avx512", "avx512_vnni", "avx512_bf16", "avx512_fp16", "avx10_2"), bochs.SAPPHIRE_RAPIDS),
    **{level.name: bochs.SAPPHIRE_RAPIDS for level in AMX_LEVELS},
    "neon": "cortex-a53",
    "neon_dot": "neoverse-n1",
    "neon_bf16": "max,sve=off",
    **{f"sve_{bits}": f"max,sve-default-vector-length={bits // 8}" for bits in (128, 256, 512)},
    **{f"rvv_{bits}": f"rv64,v=true,vlen={bits},vext_spec=v1.0" for bits in (128, 256)},
    "rvv_zvfh": "rv64,v=true,vlen=256,vext_spec=v1.0,zfh=true,zvfh=true",
    "vsx": "power9",
    "mma": "power10",
    "vxe": "max",
}


def tool(name):
    folders = [str(TOOLS / "usr/bin"), *map(str, TOOLS.glob("usr/lib/llvm-*/bin")), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders))


def run_tool(name, *arguments, **options):
    libraries = os.pathsep.join(map(str, TOOLS.glob("usr/lib/*-linux-gnu")))
    environment = os.environ | ({"LD_LIBRARY_PATH": libraries} if libraries else {})
    command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=HANG_SECONDS, **options)
    assert done.returncode == 0, f"{name} ended with {done.returncode}: {done.stderr.decode()[-2000:]}"
    return done.stdout


def missing(name):
    """What this machine lacks to emulate a level; empty if nothing."""
    if isinstance(CPUS[name], int):
        return bochs.missing() or ("" if tool("ld.lld") else "ld.lld")
    qemu = QEMU[TARGETS[name].architecture]
    lacking = " and ".join(program for program in (qemu.program, qemu.linker) if not tool(program))
    if not lacking and name.startswith("rvv") and b"version 7." in run_tool(qemu.program, "--version"):
        return "qemu 8 or later"  # 7.2 fails an assertion of its own on a conversion from floats to integers
    return lacking


def runnable(name):
    """The level, with its definition in the place of each instruction that no emulator has."""
    target = TARGETS[name]
    if not any(dot.untried for dot in (*target.dots, *target.matrices)):
        return target
    dots = tuple(replace(dot, intrinsic="") if dot.untried else dot for dot in target.dots)
    matrices = tuple(replace(dot, intrinsic="") for dot in target.matrices)
    return replace(target, machine=TARGETS["avx512_fp16"].machine, dots=dots, matrices=matrices)


@cache
def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="dnnjit-cross-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _with_caller(linked):
    """The exported function, and `enter(words)`, which takes its arguments from there and leaves its status first."""
    module = linked.source("entry", dict.fromkeys(range(linked.passed), False), {})
    k = module.function("enter", VOID, PTR)
    (words,) = k.parameters
    pointers = [k.load(PTR, words + 8 * (1 + i)) for i in range(linked.passed + 1)]
    nothing = k.constant(PTR, 0)
    k.store(k.call("entry", I32, *pointers, linked.scratchpad_size, nothing, nothing).resize(I64), words)
    return module


def _in_bochs(linked, arrays):
    target, scratchpad = linked.context.target, np.full(linked.scratchpad_size + 1, 0xFF, np.uint8)
    code = disk.object_code(str(_with_caller(linked)), target.machine).code
    words = np.array([0, *(array.ctypes.data for array in (*arrays, scratchpad))], np.uint64)
    bochs.machine(CPUS[target.name], _link_library).call(_loaded(code)["enter"], words.ctypes.data)
    return int(words[0])


@cache  # for good: Bochs would remember the instructions of freed code at an address that is used again
def _loaded(code):
    return llvm.Library(code, ["enter"])


def _link_library(code):
    path = scratch_folder() / "library.o"
    path.write_bytes(code)
    run_tool("ld.lld", "-shared", path, "-o", path.with_suffix(".so"))
    return ctypes.CDLL(str(path.with_suffix(".so")), ctypes.RTLD_GLOBAL)


def _executable(linked, size):
    """Reads the words and the arrays, `size` bytes, calls the function, and writes them all back."""
    target, module = linked.context.target, _with_caller(linked)
    qemu, memory = QEMU[target.architecture], size + linked.scratchpad_size
    code = "".join(f"\\{byte:02X}" for byte in bytes.fromhex(qemu.system_call))
    stub = f'[{len(qemu.system_call) // 2} x i8] c"{code}", section ".text", align 16'
    module.declarations["system"] = f"@system = internal constant {stub}"
    module.declarations["memory"] = f"@memory = internal global [{memory} x i8] zeroinitializer, align 4096"
    k = module.function("start", VOID)
    system, memory = Value(k, PTR, "@system"), Value(k, PTR, "@memory")

    def transfer(file):
        done = k.var(0)
        with k.forever() as leave:
            count = k.call(system, I64, file, memory + done.value, size - done.value, qemu.numbers[file])
            done.value += count
            leave((count <= 0) | done.value.eq(size))

    transfer(0)
    for i in k.loop(1, linked.passed + 2):
        k.store(memory + k.load(I64, memory + 8 * i), memory + 8 * i)
    k.call("enter", VOID, memory)
    transfer(1)
    k.call(system, I64, 0, 0, 0, qemu.numbers[2])
    source = str(module).replace("@start() nounwind", '@start() nounwind "stackrealign"')
    path = scratch_folder() / hashlib.sha256(f"{target.name}{source}".encode()).hexdigest()
    if not path.exists():
        path.with_suffix(".o").write_bytes(disk.object_code(source, target.machine).code)
        run_tool(qemu.linker, "-static", "-e", "start", path.with_suffix(".o"), "-o", path)
    return path


def _places(arrays, size):
    """Each array's offset in one block, after `size` bytes, overlapping as here or with margins; and the size."""
    places, shift, end = [size] * len(arrays), 0, 0
    for low, high, number in sorted((*byte_bounds(a), i) for i, a in enumerate(arrays) if a.size):
        if low >= end:
            shift = -size // 64 * -64 + MARGIN + low % 16 - low
        end, places[number] = max(end, high), arrays[number].ctypes.data + shift
        size = end + shift
    return places, size + MARGIN


def _in_qemu(linked, arrays):
    target, pairs = linked.context.target, []
    places, size = _places(arrays, 8 * (len(arrays) + 2))
    memory, order = np.full(size, POISON, np.uint8), ">" if target.big_endian else "<"
    words = np.ndarray(len(arrays) + 2, f"{order}u8", memory)
    words[1:] = [*places, size]
    for number, (array, place) in enumerate(zip(arrays, places)):
        if array.size:
            here = linked.context.numbers(linked.buffers.get(number), array)
            there = np.ndarray(here.shape, f"{order}u{here.itemsize}", memory, place, here.strides)
            there[...] = here
            pairs.append((here, there, there.copy()))
    command = QEMU[target.architecture].program, "-cpu", CPUS[target.name], _executable(linked, size)
    memory[:] = np.frombuffer(run_tool(*command, input=memory.tobytes()), np.uint8)
    for here, there, before in pairs:
        if here.flags.writeable and (there != before).any():
            here[...] = there
    for _, there, _ in pairs:
        there[...] = np.iinfo(there.dtype).max
    assert (memory[words.nbytes :] == POISON).all(), "memory outside the arrays was written"
    return int(words[0])


def _run(linked, arrays):
    with llvm.LOCK:
        emulator = _in_bochs if isinstance(CPUS[linked.context.target.name], int) else _in_qemu
        status = emulator(linked, arrays[: linked.passed])
    assert status != standalone.INVALID_ARGUMENTS
    if status:
        raise dj.InvalidArguments(linked.message)


def _context(own):
    chosen = host.target(settings.current().max_isa)  # a test may have put in this level with other caches
    target = replace(own.target, model=chosen.model) if chosen.name == own.target.name else own.target
    return replace(own, target=target, threads=thread_count(), flush_subnormals=settings.current().flush_subnormals)


def emulate(name):
    """Until what it gives is closed."""
    stack = ExitStack()
    dispatch.signature([])  # loads the native entry point, whose memo is then passed by
    stack.callback(dj.config)
    stack.enter_context(mock.patch.object(dispatch, "_native", (dispatch.plan_and_run, dispatch._native[1])))
    stack.enter_context(mock.patch.object(dispatch, "_remember", lambda key, entry: None))
    stack.enter_context(mock.patch.object(standalone.Standalone, "runner", lambda *given: partial(_run, *given)))
    stack.enter_context(
        mock.patch.object(Context, "current", partial(_context, standalone.ExportContext(runnable(name), 1)))
    )
    dj.config()
    return stack
