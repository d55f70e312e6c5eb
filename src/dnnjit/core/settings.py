"""Process-wide settings, from the environment and from `config`."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from dnnjit.core.errors import InvalidArguments, one_of, shown

MAX_THREADS, MAX_CAPACITY = 1024, 2**31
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
    runtime: object = "pool"  # one of RUNTIMES, or the user's own pool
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
    timestamps: bool = False


class Tolerated(str):
    """The text of one of oneDNN's variables, in which what is not understood is no error."""


def _count(name: str, value: object, most: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= most:
        raise InvalidArguments(f"{name} is {shown(value)}; use a whole number from 0 to {most}")
    return int(value)


def _word(name: str, value: object, choices: Collection[str]) -> str:
    return one_of(name, value.strip().lower() if isinstance(value, str) else value, choices)


def _text(name: str, value: object) -> str:
    try:
        return str(value)
    except (ValueError, RecursionError):
        raise InvalidArguments(f"{name} is {shown(value)}; use a word or a small number") from None


def _switch(name: str, value: object) -> bool:
    return _word(name, _text(name, value), ("0", "1", "false", "true")) in ("1", "true")


def _runtime(name: str, value: object) -> object:
    if isinstance(value, str):
        return _word(name, value, RUNTIMES)
    is_pool = any(callable(getattr(value, method, None)) for method in ("submit", "parallel_for"))
    has_processes = any(kind.__name__ == "ProcessPoolExecutor" for kind in type(value).__mro__)
    if not is_pool or has_processes or isinstance(value, type):
        choices = f"{', '.join(map(repr, RUNTIMES))}, or a pool of threads with submit(f) or parallel_for(n, f)"
        raise InvalidArguments(f"{name} is {shown(value)}; use {choices}")
    return value


def _folder(name: str, value: object) -> Path | bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidArguments(f"{name} is {shown(value)}; use a folder's path, or False for no disk cache")
    return Path(os.path.expanduser(value)).absolute()


def leading_integer(text: str) -> int:
    """As C's `atoi`, with which oneDNN reads its numbers: 0 where the text starts with none."""
    return int(found[0]) if (found := re.match(r"\s*[+-]?[0-9]{1,18}", text)) else 0


def _team_size(text: str) -> int | None:
    """OpenMP takes a positive number for each level of nesting, and ignores any other text."""
    is_valid = all(re.fullmatch(r"\s*\+?0*[1-9][0-9]{0,17}\s*", level) for level in text.split(","))
    return min(leading_integer(text), MAX_THREADS) if is_valid else None


class _Field(NamedTuple):
    check: Callable[[str, object], object]
    variable: str  # without its prefix
    tolerate: Callable[[str], object] | None = None  # parses oneDNN's variable, and gives None for the default


def _choice(variable: str, meanings: dict[str, str]) -> _Field:
    return _Field(
        lambda name, value: meanings[_word(name, value, meanings)],
        variable,
        lambda text: meanings.get(text.strip().lower()),
    )


def _flag(variable: str) -> _Field:
    return _Field(_switch, variable, lambda text: leading_integer(text) != 0)


def _log_limit(variable: str, most: int, default: int) -> _Field:
    return _Field(
        lambda name, value: _count(name, value, most) or default,
        variable,
        lambda text: min(max(leading_integer(text), 0), most) or default,
    )


_FIELDS = {
    "threads": _Field(
        lambda name, value: _count(name, value.split(",")[0] if isinstance(value, str) else value, MAX_THREADS),
        "NUM_THREADS",
        _team_size,
    ),
    "max_isa": _choice("MAX_CPU_ISA", ISA_CAPS),
    "runtime": _Field(_runtime, "RUNTIME"),
    "fpmath": _choice("DEFAULT_FPMATH_MODE", {mode: mode for mode in FPMATH_MODES}),
    "verbose": _Field(_text, "VERBOSE", Tolerated),
    "cache_dir": _Field(_folder, "CACHE_DIR"),
    "cache_capacity": _Field(
        lambda name, value: _count(name, value, MAX_CAPACITY),
        "CACHE_CAPACITY",
        lambda text: count if 0 <= (count := leading_integer(text)) <= MAX_CAPACITY else MAX_CAPACITY,
    ),
    "flush_subnormals": _Field(_switch, "FLUSH_SUBNORMALS"),
    "jit_profile": _Field(
        lambda name, value: _count(name, value, 15), "JIT_PROFILE", lambda text: leading_integer(text) & 15
    ),
    "jit_dump": _flag("JIT_DUMP"),
    "isa_hints": _choice("CPU_ISA_HINTS", {hint: hint for hint in ("no_hints", "prefer_ymm")}),
    "log_file": _Field(_folder, "VERBOSE_LOGFILE", lambda text: _folder("", text)),
    "log_bytes": _log_limit("VERBOSE_LOGFILE_SIZE", 2**62, Settings.log_bytes),
    "log_files": _log_limit("VERBOSE_NUM_LOGFILES", 1000, Settings.log_files),
    "log_to_console": _flag("VERBOSE_LOG_WITH_CONSOLE"),
    "timestamps": _flag("VERBOSE_TIMESTAMP"),
}
_current: Settings | None = None


def variable(name: str) -> str | None:
    """The text of `DNNJIT_` and this name, or else as `Tolerated` that of oneDNN's or OpenMP's equivalent."""
    twin = "PRIMITIVE_CACHE_CAPACITY" if name == "CACHE_CAPACITY" else name
    twins = f"ONEDNN_{twin}", f"DNNL_{twin}", *(["OMP_NUM_THREADS"] if name == "NUM_THREADS" else [])
    theirs = (Tolerated(text) for text in map(os.environ.get, twins) if text)
    return os.environ.get(f"DNNJIT_{name}") or next(theirs, None)


def _read(field: _Field) -> Any:
    if isinstance(text := variable(field.variable), Tolerated):
        return field.tolerate and field.tolerate(text)
    return text and field.check(f"DNNJIT_{field.variable}", text)


def current() -> Settings:
    """The settings in force. The environment is read on first need, so that a bad variable cannot break `import`."""
    global _current
    if _current is None:
        _current = Settings(**{name: value for name, field in _FIELDS.items() if (value := _read(field)) is not None})
    return _current


def checked(values: Mapping[str, object]) -> dict[str, Any]:
    """The keywords of `config`, as values of `Settings`."""
    return {name: _FIELDS[name].check(name, value) for name, value in values.items()}


def changed(**values: object) -> Settings:
    """The current settings with `values` checked and put in."""
    return replace(current(), **checked(values))


def install(settings: Settings) -> None:
    global _current
    _current = settings
