"""Settings and the caches' counters."""

import os
from dataclasses import dataclass
from typing import Any

from dnnjit.api import dispatch
from dnnjit.compiler import kernels
from dnnjit.core import settings
from dnnjit.core.settings import Settings
from dnnjit.jit import disk
from dnnjit.runtime.native import thread_count


@dataclass(frozen=True)
class Scope:
    """What `config` returns. As a context manager, it puts the earlier settings back at the end."""

    earlier: Settings
    settings: Settings

    def __enter__(self) -> Settings:
        dispatch.install(self.settings)
        return self.settings

    def __exit__(self, *_: object) -> None:
        dispatch.install(self.earlier)


def config(
    *,
    threads: int | None = None,
    max_isa: str | None = None,
    runtime: Any = None,
    fpmath: str | None = None,
    verbose: Any = None,
    cache_dir: str | os.PathLike[str] | bool | None = None,
    cache_capacity: int | None = None,
    flush_subnormals: bool | None = None,
) -> Scope:
    """Change settings for the whole process: for good, or until the end of a `with`.

    >>> import dnnjit as dj
    >>> with dj.config(threads=1) as now:
    ...     now.threads
    1
    """
    asked = {name: value for name, value in locals().items() if value is not None}
    with dispatch.named_errors("config"):
        scope = Scope(settings.current(), settings.changed(**asked))
        thread_count(scope.settings)  # a runtime that cannot be had is refused before anything changes
        dispatch.install(scope.settings)
    return scope


@dataclass(frozen=True)
class CacheInfo:
    compiles: int  # by this process
    disk_hits: int
    kernels: int  # loaded now
    capacity: int


def cache_info() -> CacheInfo:
    """How the kernel caches have fared in this process.

    >>> import dnnjit as dj
    >>> dj.cache_info().kernels <= dj.cache_info().capacity
    True
    """
    return CacheInfo(disk.compiles, disk.hits, kernels.count(), settings.current().cache_capacity)
