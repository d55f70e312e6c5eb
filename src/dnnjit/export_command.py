"""`dnnjit export`."""

import argparse
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import dnnjit
from dnnjit.bench.errors import UsageError
from dnnjit.bench.reports.records import printable
from dnnjit.isa.target import SYSTEMS, TARGETS


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="FILE.py:NAME", help="a Primitive, Graph or function that the file defines; the file is run")
    add("operands", nargs="*", metavar="SHAPE[:TYPE[:LAYOUT]]", help="one for each, such as 1x3x224x224:f32:nhwc")
    add("--name", help="of the C function and its files (default: NAME)")
    add("--target", help=f"{', '.join(TARGETS)}, or one of oneDNN's names (default: this CPU)")
    add("--system", choices=list(SYSTEMS), help="default: this one, or linux with --target")
    add("--threads", type=int, default=1, help="how many to cut the work for (default: 1)")
    add("--output", "-o", default=".", metavar="FOLDER")


def _model(given: str) -> tuple[str, Any]:
    path, _, name = given.rpartition(":")
    if not path.endswith(".py") or not Path(path).is_file():
        raise UsageError(f"'{given}' names no Python file; use FILE.py:NAME")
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


def run(options: argparse.Namespace) -> None:
    operands = [_operand(given) for given in options.operands]
    name, model = _model(options.model)
    choices = {key: getattr(options, key) for key in ("target", "system", "threads")}
    for path in dnnjit.export(model, *operands, name=options.name or name, **choices).save(options.output):
        print(printable(str(path)))
