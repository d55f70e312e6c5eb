"""Lets threadpoolctl, and so scikit-learn and joblib, see and limit the library's threads."""

from typing import Any

import threadpoolctl

from dnnjit.core import settings
from dnnjit.core.errors import Error
from dnnjit.core.version import __version__
from dnnjit.frontends.eager.config import config
from dnnjit.runtime.native import thread_count


class Controller(threadpoolctl.LibController):
    """threadpoolctl finds pools by their shared libraries. Ours is generated, so the compiler's stands in for it."""

    user_api = internal_api = "dnnjit"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int | None:
        try:
            return thread_count()
        except Error:  # a bad variable of ours must not break another library's call
            return None

    def set_num_threads(self, num_threads: int | None) -> None:
        if num_threads is not None and self.get_num_threads() not in (None, num_threads):
            config(threads=min(max(num_threads, 1), settings.MAX_THREADS))

    def get_version(self) -> Any:
        return __version__


threadpoolctl.register(Controller)
