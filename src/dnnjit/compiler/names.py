"""Names for kernels that hold from one process to the next.

Object code is cached by its IR, and writing that is most of a warm start. A name finds the code without it. It is a
digest of the kernel's description and of the state of the source files that turn descriptions into IR.
"""

import hashlib
import sys
from dataclasses import fields, is_dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path

from dnnjit.expr.node import Expr, walk
from dnnjit.jit import llvm

_PACKAGE = Path(__file__).parent.parent


class _Nameless(Exception):
    """Something has no spelling that is sure to mean the same in another process."""


@cache
def _sources(loaded: float) -> str | None:
    """None if a file has changed since the package was `loaded`, so that it may not be what is running."""
    try:
        states = [(str(path), path.stat()) for path in sorted(_PACKAGE.rglob("*.py"))]
    except OSError:
        return None
    if not states or any(state.st_ctime >= loaded for _, state in states):
        return None
    listed = [(path, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for path, state in states]
    return hashlib.sha256(repr((sys.version, llvm.VERSION, listed)).encode()).hexdigest()


def _spelled(item: object) -> str:
    if item is None or type(item) in (bool, int, float, str, range, Fraction):
        return repr(item)
    if isinstance(item, tuple):
        return f"({','.join(map(_spelled, item))})"
    if isinstance(item, frozenset):
        return f"{{{','.join(sorted(map(_spelled, item)))}}}"
    if isinstance(item, Expr):
        numbers = {node: number for number, node in enumerate(walk([item]))}
        return "Expr" + _spelled(tuple((node.op, node.payload, *map(numbers.get, node.args)) for node in numbers))
    if isinstance(item, type) and item.__module__.startswith("dnnjit."):
        return f"{item.__module__}.{item.__qualname__}"
    if is_dataclass(item) and not isinstance(item, type):
        return _spelled((type(item), *(getattr(item, field.name) for field in fields(item))))
    raise _Nameless


def name_of(description: object, loaded: float) -> bytes | None:
    if (sources := _sources(loaded)) is None:
        return None
    try:
        return hashlib.sha256(f"{sources} {_spelled(description)}".encode()).digest()
    except _Nameless:
        return None
