"""`dnnjit export`."""

import argparse
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import dnnjit
from dnnjit.bench.errors import UsageError
from dnnjit.bench.reports.records import printable
from dnnjit.cli.run import add_model_options, session_and_feed
from dnnjit.machine.target import SYSTEMS, TARGETS

if TYPE_CHECKING:
    from dnnjit.frontends.export.objects import Exported


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="FILE.onnx, or FILE.py:NAME for a Primitive, Graph or function; the file is run")
    add("operands", nargs="*", metavar="SHAPE[:TYPE[:LAYOUT]]", help="one for each, such as 1x3x224x224:f32:nhwc")
    add("--name", help="of the C function and its files (default: NAME)")
    add("--target", help=f"{', '.join(TARGETS)}, or one of oneDNN's names (default: this CPU)")
    add("--system", choices=list(SYSTEMS), help="default: this one, or linux with --target")
    add("--threads", type=int, default=1, help="how many to cut the work for (default: 1)")
    add("--output", "-o", default=".", metavar="FOLDER")
    add_model_options(parser)


def _model(given: str) -> tuple[str, Callable[..., object]]:
    path, _, name = given.rpartition(":")
    if not path.endswith(".py") or not Path(path).is_file():
        raise UsageError(f"'{given}' names no Python file; use FILE.py:NAME or FILE.onnx")
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        defined = runpy.run_path(path)
    except Exception as error:
        raise UsageError(f"{path} raised {type(error).__name__}: {error}") from error
    if name not in defined:
        raise UsageError(f"{path} does not define '{name}'")
    return name, defined[name]


def _operand(given: str) -> dnnjit.Desc:
    found = re.fullmatch(r"(\d{1,18}(?:x\d{1,18})*)?(?::(\w+)(?::(\w+))?)?", given, re.ASCII)
    if not found:
        raise UsageError(f"'{given}' is no operand; use SHAPE[:TYPE[:LAYOUT]], such as 8x64:f32")
    return dnnjit.Desc([int(n) for n in found[1].split("x")] if found[1] else [], found[2] or "f32", found[3])


def _exported(options: argparse.Namespace) -> "Exported":
    choices = {key: getattr(options, key) for key in ("target", "system", "threads")}
    if options.model.lower().endswith(".onnx"):
        if options.operands:
            raise UsageError("an ONNX model has its own inputs; give their sizes with --dim or --input")
        session, feed = session_and_feed(options)
        return session.export(feed, name=options.name or "model", **choices)
    if options.input or options.dim or options.weights:
        raise UsageError("--input, --dim and --weights are for ONNX models")
    operands = [_operand(given) for given in options.operands]
    name, model = _model(options.model)
    return dnnjit.export(model, *operands, name=options.name or name, **choices)


def run(options: argparse.Namespace) -> None:
    for path in _exported(options).save(options.output):
        print(printable(str(path)))
