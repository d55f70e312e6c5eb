"""oneDNN's verbose mode: which events a setting asks for, and the line that each one prints."""

import logging
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING

from dnnjit.core import notices, settings
from dnnjit.core.errors import Error, InvalidArguments, named_errors
from dnnjit.core.version import __version__
from dnnjit.frontends.eager.invocation import Callee, Plan, Recorded, finished
from dnnjit.frontends.eager.verbose import fields
from dnnjit.jit import disk
from dnnjit.machine import host
from dnnjit.ops.base import Op
from dnnjit.ops.operands import Array
from dnnjit.ops.ukernel import BatchReduceGemm, PackPanels
from dnnjit.runtime.native import thread_count

if TYPE_CHECKING:
    from dnnjit.backends.gpu.device import Device

PREFIX = "onednn_verbose,v1"
TEMPLATE = "operation,engine,primitive,implementation,prop_kind,memory_descriptors,attributes,auxiliary,problem_desc"
GPU_PACKAGES = {"cuda": "triton", "opencl": "pyopencl", "sycl": "dpctl"}
SILENT = ("none", "0", "false")
WORDS = {
    **dict.fromkeys(("1", "true"), ("error", "exec")),
    "2": ("error", "create", "exec"),
    **dict.fromkeys(("all", "-1"), ("error", "warn", "dispatch", "create", "exec")),
    **dict.fromkeys(("error", "check"), ("error",)),
    "dispatch": ("dispatch",),
    "profile_create": ("create",),
    "profile_exec": ("exec",),
    "profile": ("create", "exec"),
    "warn": ("warn",),
    **dict.fromkeys(("profile_externals", ""), ()),  # the library calls no other
}
NOTICES = {"warn", "debuginfo"}  # these belong to no call


@lru_cache(maxsize=64, typed=True)
def _parse(setting: str) -> tuple[frozenset[str], re.Pattern[str]]:
    """In one of its own variables, oneDNN skips an unknown word and a filter that does not parse."""
    found: set[str] = set()
    pattern, is_strict = re.compile(""), not isinstance(setting, settings.Tolerated)
    for word in map(str.strip, setting.split(",")):
        name, equals, value = word.partition("=")
        if word.lower() in SILENT:
            found.clear()
        elif word.lower() in WORDS:
            found.update(WORDS[word.lower()])
        elif equals and name.lower() == "filter":
            try:
                pattern = re.compile(value, re.IGNORECASE)
            except (re.error, OverflowError, RecursionError) as error:
                if is_strict:
                    raise InvalidArguments(f"verbose's filter {value!r} is not a regular expression: {error}") from None
        elif name.lower() == "debuginfo" and (value.isdecimal() or not is_strict):
            found.update(["debuginfo"] if settings.leading_integer(value) else [])
        elif is_strict:
            known = "none, 0, 1, 2, error, warn, check, dispatch, profile_create, profile_exec, profile, all"
            raise InvalidArguments(f"verbose has the word {word!r}; use any of {known} and filter=REGEX, with commas")
    return frozenset(found), pattern


def events(setting: str) -> frozenset[str]:
    """Those of "create", "exec", "dispatch" and "error" that a value of ONEDNN_VERBOSE asks for."""
    if (now := settings.current()).log_file:  # a bad path is refused before any call runs
        _log(now.log_file, now.log_bytes, now.log_files)
    return _parse(setting)[0] - NOTICES


def _write(*lines: str) -> None:
    """In one piece, so that the lines of two threads do not mix."""
    now, text = settings.current(), "".join(f"{PREFIX},{line}\n" for line in lines)
    log = _log(now.log_file, now.log_bytes, now.log_files) if now.log_file else None
    if log:
        log.handle(logging.makeLogRecord({"msg": text}))
    if sys.stdout is not None and (now.log_to_console or not log):
        sys.stdout.write(text)
        sys.stdout.flush()


@cache
def _log(path: Path, most_bytes: int, older_files: int) -> logging.Handler | None:
    """None where a variable of oneDNN's names a file that cannot be written. The lines then go to standard output."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(path, maxBytes=most_bytes, backupCount=older_files, encoding="utf-8")
    except OSError as error:
        if isinstance(settings.variable("VERBOSE_LOGFILE"), settings.Tolerated):
            return None
        raise InvalidArguments(f"the verbose log file cannot be written: {error}") from None
    handler.terminator = ""
    return handler


def _gpu_runtimes() -> str:
    """The engines whose packages are installed. None of them is loaded."""
    found = [kind for kind, name in GPU_PACKAGES.items() if sys.modules.get(name) or find_spec(name)]
    return "+".join(found) or "none"


@cache
def _introduce(kind: str, index: int, name: str) -> None:
    """Once for each device, before its first line."""
    _write(f"info,gpu,engine,{index},backend:{kind},name:{_one_line(name)}")


@cache
def _write_header() -> None:
    now = settings.current()
    _write(
        f"info,dnnjit v{__version__}",
        f"info,cpu,runtime:{now.runtime if isinstance(now.runtime, str) else 'threadpool'},nthr:{thread_count()}",
        f"info,cpu,isa:{host.target(now.max_isa).name}",
        f"info,gpu,runtime:{_gpu_runtimes()}",
        f"primitive,info,template:{'timestamp,' * now.timestamps}{TEMPLATE},exec_time",
    )


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _stamp() -> str:
    return f"{time.time() * 1e3:.6f}," if settings.current().timestamps else ""


def _notice(kind: str, text: str) -> None:
    if kind in _parse(settings.current().verbose)[0]:
        _write_header()
        _write(f"{_stamp()}common,{kind},{_one_line(text)}")


notices.listeners.append(_notice)


def _print(name: str, op: type[Op] | None, lines: Callable[[str], list[str]], device: "Device | None" = None) -> None:
    """The lines for a kind of primitive, unless the filter leaves that out."""
    kind, pattern = fields.kind(name, op), _parse(settings.current().verbose)[1]
    component = "ukernel" if op in (BatchReduceGemm, PackPanels) else "primitive"
    if pattern.search(kind) or (component == "ukernel" and pattern.search(component)):
        _write_header()
        if device:
            _introduce(device.kind, device.index, device.name)
        _write(*(f"{_stamp()}{component},{line}" for line in lines(kind)))


def logged(
    events: frozenset[str],
    callee: Callee,
    outputs: Array,
    arguments: Sequence[Array],
    planner: Callable[[Callee, Array, Sequence[Array]], Plan],
) -> Array:
    """Plans a call afresh, to know what to say of it, and runs it. A device is waited for before and after the run."""
    compiles, start, op = disk.compiles, time.perf_counter(), None
    try:
        with named_errors(callee.name):
            op = None if isinstance(callee, Recorded) else callee.bound(outputs, arguments)
            plan = planner(callee, outputs, arguments)
            (impl, is_new, refused, device), planning = plan.report, time.perf_counter() - start
            wait = device.wait if device and "exec" in events else lambda: None
            wait()
            start, fresh, _ = time.perf_counter(), plan.run(), wait()
            running, result = time.perf_counter() - start, finished(outputs, fresh, plan.several)
    except Error as error:
        if "error" in events:
            message = _one_line(str(error))
            _print(callee.name, type(op) if op else None, lambda kind: [f"error,{kind},{message}"])
        raise

    def lines(kind: str) -> list[str]:
        said, engine = fields.describe(op, result, impl), f"gpu:{device.index}" if device else "cpu"
        creation = "create:cache_miss" if disk.compiles > compiles else "create:cache_hit"
        losers = refused if is_new and "dispatch" in events else ()
        stages = [(creation, planning)] * (is_new and "create" in events) + [("exec", running)] * ("exec" in events)
        return [
            *(f"create:dispatch,{kind},cpu,{kind},{loser},{said},{reason}" for loser, reason in losers),
            *(f"{stage},{engine},{kind},{impl},{said},{1e3 * seconds:g}" for stage, seconds in stages),
        ]

    if "exec" in events or (is_new and events & {"dispatch", "create"}):
        _print(op.label if op else callee.name, type(op) if op else None, lines, device)
    return result
