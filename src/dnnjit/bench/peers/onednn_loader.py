"""Finds and loads oneDNN's shared library."""

import ctypes
import ctypes.util
import os
from functools import cache
from pathlib import Path

from dnnjit.bench.errors import UsageError

INSTALL = "install it with `micromamba create -p DIR -c conda-forge 'onednn=3.13.*=omp*'` and set ONEDNN_PREFIX=DIR"
FILE_NAMES = ("lib/libdnnl.so.3", "lib64/libdnnl.so.3", "lib/libdnnl.3.dylib")


class RuntimeTooOld(UsageError):
    """NumPy has already loaded a C++ runtime older than `runtime`, the one that came with oneDNN."""

    def __init__(self, runtime: Path) -> None:
        super().__init__(f"oneDNN needs a newer C++ runtime than this process has; set LD_PRELOAD={runtime}")
        self.runtime = runtime


def _find() -> str:
    chosen = os.environ.get("ONEDNN_PREFIX")
    if prefix := chosen or os.environ.get("CONDA_PREFIX"):
        for name in FILE_NAMES:
            if Path(prefix, name).exists():
                return str(Path(prefix, name).absolute())
    if not chosen and (found := ctypes.util.find_library("dnnl")):
        return found
    where = f"under ONEDNN_PREFIX={chosen}" if chosen else "in the conda environment or on the library path"
    raise UsageError(f"oneDNN 3 is not {where}; {INSTALL}")


@cache
def load() -> ctypes.CDLL:
    path = _find()
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        runtime = Path(path).with_name("libstdc++.so.6")
        if runtime.name in str(error) and runtime.exists() and str(runtime) not in os.environ.get("LD_PRELOAD", ""):
            raise RuntimeTooOld(runtime) from None
        raise UsageError(f"cannot load oneDNN ({error}); {INSTALL}") from None
