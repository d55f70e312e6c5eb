"""The machine that this process runs on."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from dnnjit.core import affinity, settings, system
from dnnjit.core.errors import Unimplemented
from dnnjit.core.settings import MAX_THREADS
from dnnjit.jit.llvm import Library, compile_object
from dnnjit.jit.shield import shielded
from dnnjit.machine.model import MachineModel
from dnnjit.machine.target import LEVELS, RVV_128, Target, architecture_of, in_ymm, on_apple, on_intel

_VSCALE = "define i64 @vscale() {\n%scale = call i64 @llvm.vscale.i64()\nret i64 %scale\n}"


@cache
@shielded
def levels() -> tuple[Target, ...]:
    """Every target that this CPU runs, the best last."""
    triple = llvm.get_process_triple()
    architecture = architecture_of(triple)
    present, vector_bytes = _features(architecture)
    known = [tuned(level, present, cpu_name()) for level in supported(architecture, present, vector_bytes)]
    if not known:
        needs = "x86-64 with SSE4.1, 64-bit Arm, RISC-V with V, POWER9 or IBM z14"
        raise Unimplemented(f"this CPU ({triple}) has no target; dnnjit needs {needs}")
    return tuple(level.on(triple, model()) for level in known)


def _features(architecture: str) -> tuple[set[str], int]:
    """The CPU's features by LLVM's names, and the bytes of a vector where the CPU chooses that."""
    if architecture == "x86_64":
        present = {name for name, on in llvm.get_host_cpu_features().items() if on}
        return present if "amx-tile" in present and system.permit_amx() else present - {"amx-tile"}, 0
    present = system.capabilities(architecture)
    if architecture == "riscv64" and "v" in present:
        library = Library(compile_object(_VSCALE, RVV_128.machine), ["vscale"])
        return present | system.riscv_extensions(), 8 * ctypes.CFUNCTYPE(ctypes.c_int64)(library["vscale"])()
    return present, system.sve_bytes() if "sve" in present else 0


def supported(architecture: str, present: set[str], vector_bytes: int = 0) -> list[Target]:
    """The targets that a CPU runs. Code for SVE needs vectors of exactly its length, and RISC-V's at least its own."""
    present = present | {f"zvl{8 * size}b" for size in (16, 32) if size <= vector_bytes}
    known = [level for level in LEVELS.get(architecture, ()) if level.features <= present]
    return [level for level in known if "sve" not in level.features or level.vector_bytes == vector_bytes]


def tuned(level: Target, present: set[str], name: str) -> Target:
    """The target without the instructions that gain nothing on this vendor's cores. Intel's lack AMD's SSE4a."""
    if level.is_x86 and "sse4a" not in present:
        return on_intel(level)
    return on_apple(level) if name.startswith("apple") else level


def target(max_isa: str) -> Target:
    level = capped(levels(), max_isa)
    return in_ymm(level) if settings.current().isa_hints == "prefer_ymm" else level


def capped(known: Sequence[Target], max_isa: str) -> Target:
    """The best target up to the cap. A cap that names another architecture's level does not limit this one."""
    if known[-1].name == max_isa or max_isa == "all":
        return known[-1]
    names = [level.name for level in LEVELS[known[0].architecture]]
    beyond = names[names.index(max_isa) + 1 :] if max_isa in names else []
    return next((level for level in reversed(known) if level.name not in beyond), known[0])


def simulated(other: Target) -> Target:
    """Another CPU's vectors, tiles and arithmetic, in instructions that this one has.

    LLVM splits the vectors that are too wide and spills the registers that are too many. Special instructions give way
    to their definitions. The level underneath is the least that fuses multiply-adds, the same on nearly every host.
    """
    own = next((level for level in levels() if level.fused), levels()[0])
    dots, matrices = (
        tuple(replace(dot, intrinsic="", mmla="") for dot in rows) for rows in (other.dots, other.matrices)
    )
    plain = replace(other, machine=own.machine, register="", converts_f16=own.converts_f16, has_libc=True)
    return replace(plain, name=f"{other.name}_simulated", dots=dots, matrices=matrices, outer="", lookup="")


@shielded
def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def model() -> MachineModel:
    return MachineModel().with_cache_sizes(**system.cache_sizes())


@cache
def usable_cpus() -> int:
    return max(1, int(min(len(affinity.allowed_cpus()), system.cpu_quota(), MAX_THREADS)))


system.at_fork(after_in_child=usable_cpus.cache_clear)  # a worker process often pins itself
