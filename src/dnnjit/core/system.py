"""All that differs between Linux, macOS and Windows."""

import ctypes
import math
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

NAME = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# Threads and memory, for generated code


# A C function's name, then its arguments: each a number, or the name of a value that the caller supplies.
CCall = tuple[str | int, ...]


@dataclass(frozen=True)
class Calls:
    """The C functions that generated code calls."""

    make_lock: CCall = ("pthread_mutex_init", "lock", 0)
    make_condition: CCall = ("pthread_cond_init", "condition", 0)
    lock: CCall = ("pthread_mutex_lock", "lock")
    unlock: CCall = ("pthread_mutex_unlock", "lock")
    sleep: CCall = ("pthread_cond_wait", "condition", "lock")
    wake: CCall = ("pthread_cond_signal", "condition")
    start: CCall = ("pthread_create", "handle", 0, "function", "data")
    give_way: CCall = ("sched_yield",)
    clock: CCall = ("clock_gettime", getattr(time, "CLOCK_MONOTONIC", 0), "place")
    allocate: CCall = ("aligned_alloc", "alignment", "size")
    free: CCall = ("free", "block")
    advise: CCall = ()  # asks for huge pages
    set_affinity: CCall = ()  # of the calling thread
    long_bits: int = 64  # of C's long


CALLS = {
    "linux": Calls(
        advise=("madvise", "block", "size", getattr(mmap, "MADV_HUGEPAGE", 0)),
        set_affinity=("sched_setaffinity", 0, "size", "cpus"),
    ),
    "macos": Calls(),
    "windows": Calls(
        make_lock=("InitializeSRWLock", "lock"),
        make_condition=("InitializeConditionVariable", "condition"),
        lock=("AcquireSRWLockExclusive", "lock"),
        unlock=("ReleaseSRWLockExclusive", "lock"),
        sleep=("SleepConditionVariableSRW", "condition", "lock", 0xFFFFFFFF, 0),
        wake=("WakeConditionVariable", "condition"),
        start=("CreateThread", 0, 0, "function", "data", 0, 0),
        give_way=("SwitchToThread",),
        clock=("_timespec64_get", "place", 1),
        allocate=("_aligned_malloc", "size", "alignment"),
        free=("_aligned_free", "block"),
        long_bits=32,
    ),
}

# Memory and files


def physical_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def private_pages(nbytes: int) -> mmap.mmap:
    """Zeros that a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def ask_for_huge_pages(pages: mmap.mmap, start: int, nbytes: int) -> None:
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write a file. Windows says so in its folder's access list, which is not read."""
    return NAME == "windows" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


# Processes

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a task
_first_process = os.getpid()


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def is_forked() -> bool:
    """Whether this process is a copy of another, and so may hold thread pools that have lost their threads."""
    with suppress(OSError, IndexError, ValueError):
        if int(Path("/proc/self/stat").read_text().rsplit(")")[-1].split()[6]) & _FORKED_WITHOUT_EXEC:
            return True
    return os.getpid() != _first_process


LIBRARIES = {
    "openmp": {
        "linux": ("libgomp.so.1", "libiomp5.so", "libomp.so.5", "libomp.so"),
        "macos": ("libomp.dylib", "libiomp5.dylib", "libgomp.1.dylib"),
        "windows": ("libgomp-1.dll",),
    },
    "tbb": {"linux": ("libtbb.so.12",), "macos": ("libtbb.12.dylib",), "windows": ()},
}


def load_library(names: tuple[str, ...]) -> ctypes.CDLL | None:
    """The first that the loader finds, or that pip or conda put beside Python."""
    for place in (*names, *(str(Path(sys.prefix, "lib", name)) for name in names)):
        with suppress(OSError):
            return ctypes.CDLL(place)
    return None


# The CPU

_HWCAP, _HWCAP2 = 16, 26  # keys of Linux's auxiliary vector
# For each architecture, LLVM's features as bits there. They count only what the kernel supports too.
_CAPABILITIES = {
    "aarch64": {
        "fullfp16": (_HWCAP, 10),
        "dotprod": (_HWCAP, 20),
        "sve": (_HWCAP, 22),
        "i8mm": (_HWCAP2, 13),
        "bf16": (_HWCAP2, 14),
    },
    "riscv64": {letter: (_HWCAP, ord(letter) - ord("a")) for letter in "mafdcv"},
    "powerpc64le": {"vsx": (_HWCAP, 7), "power9-vector": (_HWCAP2, 23), "mma": (_HWCAP2, 17)},
    "s390x": {"vector": (_HWCAP, 11), "vector-enhancements-1": (_HWCAP, 13)},
}
_APPLE_FEATURES = {"fullfp16": "FP16", "dotprod": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}
_WINDOWS_FEATURES = {"dotprod": 43, "i8mm": 66, "fullfp16": 67, "bf16": 68}
_SVE_GET_LENGTH = 51
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _auxiliary(key: int) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(key))


def capabilities(architecture: str, read: Callable[[int], int] = _auxiliary) -> set[str]:
    """The features, by LLVM's names, of a CPU that has no CPUID instruction."""
    always = {"neon"} if architecture == "aarch64" else set()
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return always | {name for name, number in _WINDOWS_FEATURES.items() if present(number)}
    if NAME == "macos":
        return always | {name for name, key in _APPLE_FEATURES.items() if _sysctl(f"hw.optional.arm.FEAT_{key}")}
    return always | {name for name, (key, bit) in _CAPABILITIES.get(architecture, {}).items() if read(key) >> bit & 1}


def riscv_extensions(path: Path = Path("/proc/cpuinfo")) -> set[str]:
    """Those with long names, which the auxiliary vector lacks."""
    with suppress(OSError):
        lines = [line for line in path.read_text().splitlines() if line.startswith("isa")]
        return set(lines[0].split("_")[1:]) if lines else set()
    return set()


def sve_bytes() -> int:
    """The length of an SVE vector in this process."""
    return max(int(ctypes.CDLL(None).prctl(_SVE_GET_LENGTH, 0, 0, 0, 0)), 0) & 0xFFFF


def permit_amx() -> bool:
    """Linux ends a process that uses the tile registers without having asked for them."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    return NAME != "linux" or ctypes.CDLL(None).syscall(*words) == 0


def cache_sizes(root: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[str, int]:
    """Bytes of data cache, as `l1` to `l3`, for the levels that the system tells of."""
    if NAME == "macos":
        sharing = _sysctl("hw.perflevel0.cpusperl2") or 1
        l1 = _sysctl("hw.perflevel0.l1dcachesize") or _sysctl("hw.l1dcachesize")
        l2 = _sysctl("hw.perflevel0.l2cachesize") or _sysctl("hw.l2cachesize")
        found = {"l1": l1, "l2": l2 // sharing, "l3": _sysctl("hw.l3cachesize") or l2}
        return {level: size for level, size in found.items() if size}
    sizes = {}
    for index in root.glob("index*"):
        with suppress(OSError, ValueError, KeyError, IndexError):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and int(size[:-1]):
                sizes[f"l{level}"] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    return sizes


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each cgroup above this process, and whether it is of version 1."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from ((root / controllers / folder, bool(controllers)) for folder in (own, *own.parents))


def cpu_quota(root: Path = CGROUPS, membership: Path = OWN_CGROUPS) -> float:
    """CPUs' worth of time that the tightest cgroup above this process allows."""
    quota = math.inf
    for folder, is_old in _cgroups("cpu", root, membership):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)
        with suppress(OSError, ValueError):  # "max" is no limit
            allowed, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if allowed > 0:
                quota = min(quota, allowed / period)
    return quota


@cache
def memory_quota(root: Path = CGROUPS, membership: Path = OWN_CGROUPS) -> float:
    """The bytes that the tightest cgroup above this process allows. Past them no call fails: the process ends."""
    quota = math.inf
    for folder, is_old in _cgroups("memory", root, membership):
        with suppress(OSError, ValueError):
            quota = min(quota, int((folder / ("memory.limit_in_bytes" if is_old else "memory.max")).read_text()))
    return quota


def address_space() -> float:
    """The bytes that `ulimit -v` allows."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit
