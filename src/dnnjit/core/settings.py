"""Process-wide settings, from the environment and from `config`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from dnnjit.core.errors import InvalidArguments, one_of, shown

MAX_THREADS = 1024
RUNTIMES = ("pool", "openmp", "tbb", "sequential")
FPMATH_MODES = ("strict", "bf16", "f16", "tf32", "any")

# Each level that `max_isa` can name, and oneDNN's names for the caps under which it is the widest.
_LEVELS = {
    "sse41": (),
    "avx": (),
    "avx2": (),
    "avx2_vnni": (),
    "avx2_vnni_2": (),
    "avx512": ("avx512_core",),
    "avx512_vnni": ("avx512_core_vnni",),
    "avx512_bf16": ("avx512_core_bf16",),
    "avx512_fp16": ("avx512_core_fp16", "avx10_1_512"),
    "avx10_2": ("avx10_2_512",),
    "avx512_amx": ("avx512_core_amx", "avx10_1_512_amx"),
    "avx512_amx_fp16": ("avx512_core_amx_fp16", "avx10_1_512_amx_fp16"),
    "avx10_2_amx": ("avx10_2_amx_2", "avx10_2_512_amx_2"),
    "neon": (),
    "neon_dot": (),
    "neon_bf16": ("asimd", "advanced_simd"),
    **dict.fromkeys(("sve_128", "sve_256", "sve_512", "rvv_128", "rvv_256", "rvv_zvfh"), ()),
    **dict.fromkeys(("vsx", "mma", "vxe"), ()),
    "all": ("default",),
}
ISA_CAPS = {name: level for level, names in _LEVELS.items() for name in (level, *names)}


@dataclass(frozen=True)
class Settings:
    threads: int = 0  # 0: as many as the affinity mask and the cgroup quota allow
    max_isa: str = "all"
    runtime: Any = "pool"  # one of RUNTIMES, or the user's own pool
    fpmath: str = "strict"
    verbose: str = "none"
    cache_dir: Path | bool = True  # True: the user's cache folder; False: no disk cache
    cache_capacity: int = 1024
    flush_subnormals: bool = False
    jit_profile: int = 0
    jit_dump: bool = False
    isa_hints: str = "no_hints"
    log_file: Path | bool = False  # where verbose lines go, in place of standard output
    log_bytes: int = 50 << 20
    log_files: int = 10  # older ones that are kept
    log_to_console: bool = False


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= most:
        raise InvalidArguments(f"{name} is {shown(value)}; use a whole number from 0 to {most}")
    return int(value)


def _word(name: str, value: Any, choices: Any) -> str:
    return one_of(name, value.strip().lower() if isinstance(value, str) else value, choices)


def _text(name: str, value: Any) -> str:
    try:
        return str(value)
    except (ValueError, RecursionError):
        raise InvalidArguments(f"{name} is {shown(value)}; use a word or a small number") from None


def _switch(name: str, value: Any) -> bool:
    return _word(name, _text(name, value), ("0", "1", "false", "true")) in ("1", "true")


def _runtime(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _word(name, value, RUNTIMES)
    is_pool = any(callable(getattr(value, method, None)) for method in ("submit", "parallel_for"))
    has_processes = any(kind.__name__ == "ProcessPoolExecutor" for kind in type(value).__mro__)
    if not is_pool or has_processes or isinstance(value, type):
        choices = f"{', '.join(map(repr, RUNTIMES))}, or a pool of threads with submit(f) or parallel_for(n, f)"
        raise InvalidArguments(f"{name} is {shown(value)}; use {choices}")
    return value


def _folder(name: str, value: Any) -> Path | bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidArguments(f"{name} is {shown(value)}; use a folder's path, or False for no disk cache")
    return Path(os.path.expanduser(value)).absolute()


# Each setting's checker, and the variables that set it, the strongest first.
_FIELDS: dict[str, tuple[Callable[[str, Any], Any], tuple[str, ...]]] = {
    "threads": (
        lambda name, value: _count(name, value.split(",")[0] if isinstance(value, str) else value, MAX_THREADS),
        ("DNNJIT_NUM_THREADS", "ONEDNN_NUM_THREADS", "OMP_NUM_THREADS"),
    ),
    "max_isa": (
        lambda name, value: ISA_CAPS[_word(name, value, ISA_CAPS)],
        ("DNNJIT_MAX_CPU_ISA", "ONEDNN_MAX_CPU_ISA"),
    ),
    "runtime": (_runtime, ("DNNJIT_RUNTIME",)),
    "fpmath": (
        lambda name, value: _word(name, value, FPMATH_MODES),
        ("DNNJIT_DEFAULT_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE"),
    ),
    "verbose": (_text, ("DNNJIT_VERBOSE", "ONEDNN_VERBOSE")),
    "cache_dir": (_folder, ("DNNJIT_CACHE_DIR",)),
    "cache_capacity": (
        lambda name, value: _count(name, value, 2**31),
        ("DNNJIT_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"),
    ),
    "jit_profile": (lambda name, value: _count(name, value, 15), ("DNNJIT_JIT_PROFILE", "ONEDNN_JIT_PROFILE")),
    "flush_subnormals": (_switch, ("DNNJIT_FLUSH_SUBNORMALS",)),
}

_FIELDS |= {
    field: (check, (f"DNNJIT_{variable}", f"ONEDNN_{variable}"))
    for field, check, variable in (
        ("jit_dump", _switch, "JIT_DUMP"),
        ("isa_hints", lambda name, value: _word(name, value, ("no_hints", "prefer_ymm")), "CPU_ISA_HINTS"),
        ("log_file", _folder, "VERBOSE_LOGFILE"),
        ("log_bytes", lambda name, value: _count(name, value, 2**62) or Settings.log_bytes, "VERBOSE_LOGFILE_SIZE"),
        ("log_files", lambda name, value: _count(name, value, 1000) or Settings.log_files, "VERBOSE_NUM_LOGFILES"),
        ("log_to_console", _switch, "VERBOSE_LOG_WITH_CONSOLE"),
    )
}

_current: Settings | None = None


def current() -> Settings:
    """The settings in force. The environment is read on first need, so that a bad variable cannot break `import`."""
    global _current
    if _current is None:
        found = {}
        for field, (check, variables) in _FIELDS.items():
            if variable := next((v for v in variables if os.environ.get(v)), None):
                found[field] = check(variable, os.environ[variable])
        _current = Settings(**found)
    return _current


def changed(**values: Any) -> Settings:
    """The current settings with `values` checked and put in."""
    return replace(current(), **{name: _FIELDS[name][0](name, value) for name, value in values.items()})


def install(settings: Settings) -> None:
    global _current
    _current = settings
