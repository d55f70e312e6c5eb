"""oneDNN's verbose mode: which events a setting asks for, and the line that each one prints."""

import logging
import re
import sys
import time
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from logging.handlers import RotatingFileHandler
from typing import Any

from dnnjit.api import verbose_fields
from dnnjit.compiler.program import thread_count
from dnnjit.core import notices, settings
from dnnjit.core.errors import InvalidArguments
from dnnjit.isa import host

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
def _log(path: Any, most_bytes: int, older_files: int) -> logging.Handler | None:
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
        f"info,dnnjit v{import_module('dnnjit').__version__}",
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


def report(event: str, record: Any) -> None:
    """Prints the event of a call: one line, or for "dispatch" one for each implementation that was refused."""
    kind = verbose_fields.kind(record.name)
    component = "ukernel" if kind in ("brgemm", "transform") else "primitive"
    pattern = _parse(settings.current().verbose)[1]
    if not (pattern.search(kind) or (component == "ukernel" and pattern.search(component))):
        return
    if event == "error":
        lines = [f"error,{kind},{_one_line(record.message)}"]
    elif event == "dispatch":
        fields = verbose_fields.fields(record)
        lines = [f"create:dispatch,{kind},cpu,{kind},{impl},{fields},{reason}" for impl, reason in record.refused]
    else:
        stage = "exec" if event == "exec" else "create:cache_miss" if record.compiled else "create:cache_hit"
        engine = f"gpu:{record.device.index}" if record.device else "cpu"
        lines = [f"{stage},{engine},{kind},{record.impl},{verbose_fields.fields(record)},{record.milliseconds:g}"]
    _write_header()
    if record.device:
        _introduce(record.device.kind, record.device.index, record.device.name)
    _write(*(f"{_stamp()}{component},{line}" for line in lines))
