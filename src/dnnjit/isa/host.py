"""The machine that this process runs on."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from dnnjit.core.errors import Unimplemented
from dnnjit.core.settings import MAX_THREADS
from dnnjit.isa.target import LEVELS, Caches, Target


@cache
def levels() -> tuple[Target, ...]:
    """Every target that this CPU runs, the widest last."""
    triple = llvm.get_process_triple()
    known = LEVELS.get(triple.split("-")[0], ())
    if known and known[0].is_x86:  # NEON is part of every 64-bit Arm
        present = {name for name, on in llvm.get_host_cpu_features().items() if on}
        known = tuple(level for level in known if level.features <= present)
    if not known:
        raise Unimplemented(f"this CPU ({triple}) has no target; dnnjit needs x86-64 with SSE4.1, or 64-bit Arm")
    return tuple(level.on(triple, caches()) for level in known)


def target(max_isa: str) -> Target:
    """The widest target up to the cap. A cap that names another architecture's level does not limit this one."""
    return next((level for level in levels() if level.name == max_isa), levels()[-1])


def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def caches(root: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> Caches:
    sizes = {}
    for index in root.glob("index*"):
        with suppress(OSError, ValueError, KeyError, IndexError):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and int(size[:-1]):
                sizes[f"l{level}"] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    return Caches(**sizes)


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """CPUs' worth of time that the tightest cgroup above this process allows, in version 1 or 2."""
    quota = math.inf
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # "max" is no limit
                    text = " ".join((root / controllers / folder / name).read_text() for name in files)
                    allowed, period = map(int, text.split())
                    if allowed > 0:
                        quota = min(quota, allowed / period)
    return quota


@cache
def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cpus, cpu_quota(), MAX_THREADS)))


os.register_at_fork(after_in_child=usable_cpus.cache_clear)  # a worker process often pins itself
