"""Settings and the caches' counters."""

import os
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

from dnnjit.compiler import kernels
from dnnjit.compiler.pipeline import Pipeline
from dnnjit.core import settings
from dnnjit.core.errors import named_errors
from dnnjit.core.settings import Settings
from dnnjit.frontends.eager import dispatch
from dnnjit.jit import disk
from dnnjit.jit.llvm import LOCK
from dnnjit.runtime.native import thread_count


@dataclass(eq=False)
class _Change:
    """The values of one call of `config`, or of one `with` block."""

    values: dict[str, Any]
    scope: "weakref.ref[Scope]"  # while that lives, the change may yet be undone
    thread: threading.Thread | None = None  # of a block
    within: "_Change | None" = None  # the caller's own block, whose end undoes a call
    is_undone: bool = False


class _History:
    """The settings in force are `start` with the changes applied in order, so blocks may end in any order."""

    def __init__(self) -> None:
        self.start, self.changes = Settings(), list[_Change]()

    def innermost_block(self) -> _Change | None:
        own = threading.current_thread()
        return next((each for each in reversed(self.changes) if each.thread is own and not each.is_undone), None)

    def update(self, *new: _Change) -> Settings:
        with LOCK:
            start = self.start if self.changes else settings.current()
            kept, hidden = list[_Change](), dict[_Change | None, set[str]]()
            for change in reversed([*self.changes, *new]):
                later = hidden.setdefault(change.within, set())
                if change.is_undone or (change.within and change.within.is_undone):
                    continue
                if change.thread or change.scope() is not None:
                    kept.append(change)
                elif not later.issuperset(change.values):  # else nothing can bring any of its values back
                    kept.append(change)
                    later.update(change.values)
            now = replace(start, **{name: value for each in reversed(kept) for name, value in each.values.items()})
            thread_count(now)  # a runtime that cannot be had is refused before anything changes
            dispatch.install(now)
            self.start, self.changes = start, kept[::-1]
        return now


_history = _History()


class Scope:
    """What `config` returns. The end of a `with` undoes its changes, and those that its thread made inside."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._call = _Change(values, weakref.ref(self), within=_history.innermost_block())
        self._blocks: list[_Change] = []
        _history.update(self._call)

    def __enter__(self) -> Settings:
        block = _Change(self._call.values, self._call.scope, threading.current_thread())
        self._call.is_undone = True
        now = _history.update(block)
        self._blocks.append(block)
        return now

    def __exit__(self, *_: object) -> None:
        blocks = self._blocks.copy()
        block = next((each for each in reversed(blocks) if each.thread is threading.current_thread()), blocks[-1])
        block.is_undone = True
        self._blocks.remove(block)
        _history.update()


def config(
    *,
    threads: int | None = None,
    max_isa: str | None = None,
    runtime: object = None,
    fpmath: str | None = None,
    verbose: object = None,
    cache_dir: str | os.PathLike[str] | bool | None = None,
    cache_capacity: int | None = None,
    flush_subnormals: bool | None = None,
) -> Scope:
    """Change settings for the whole process: for good, or until the end of a `with`.

    Where the blocks of several threads overlap, each setting has the latest value that has not been undone.

    >>> import dnnjit as dj
    >>> with dj.config(threads=1) as now:
    ...     now.threads
    1
    """
    asked = {name: value for name, value in locals().items() if value is not None}
    with named_errors("config"):
        return Scope(settings.checked(asked))


@dataclass(frozen=True)
class CacheInfo:
    compiles: int  # by this process
    disk_hits: int
    kernels: int  # loaded now
    capacity: int
    plans: int = 0  # programs that this process has planned


def cache_info() -> CacheInfo:
    """How the kernel caches have fared in this process.

    >>> import dnnjit as dj
    >>> dj.cache_info().kernels <= dj.cache_info().capacity
    True
    """
    return CacheInfo(disk.compiles, disk.hits, kernels.count(), settings.current().cache_capacity, Pipeline.plans)
