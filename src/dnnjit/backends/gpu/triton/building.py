"""From a launch to its choices of source, and from a source to a kernel. None of this needs a device."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import lru_cache

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from dnnjit.backends.gpu.kernels import GemmKernel, Launch, MapKernel
from dnnjit.backends.gpu.triton.attention import Flash, flash_choices
from dnnjit.backends.gpu.triton.maps import map_choices
from dnnjit.backends.gpu.triton.products import product_choices
from dnnjit.backends.gpu.triton.source import TileConfig, TritonSource, TritonTarget
from dnnjit.jit import disk

ALIGNMENT = 16  # a kernel is told which of its addresses and sizes are multiples of this
MOST_KERNELS = 1024
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}

_GENERATORS: dict[type, Callable[[Launch, TritonTarget], list[list[TritonSource]]]] = {
    MapKernel: map_choices,
    GemmKernel: product_choices,
    Flash: flash_choices,
}


def choices(launch: Launch, target: TritonTarget) -> list[list[TritonSource]]:
    """Ways to run a launch, each as sources to run in turn. The first is the default."""
    return _GENERATORS[type(launch.kernel)](launch, target)


@lru_cache(maxsize=MOST_KERNELS)
def function(text: str) -> triton.JITFunction:
    """Triton reads a function back from its file. That is kept for profilers, but what is read is the text itself."""
    digest = hashlib.sha256(text.encode()).hexdigest()
    path = str(disk.kept(f"{digest}.py", text.encode()) or f"<dnnjit {digest}>")
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    namespace: dict[str, object] = {"__name__": f"dnnjit_{digest}"}
    exec(compile(text, path, "exec"), namespace)
    return namespace["kernel"]


class Compiler:
    """One for each GPU, since a kernel is loaded on the first that runs it. Triton keeps binaries in its own cache."""

    def __init__(self, gpu: GPUTarget) -> None:
        self.gpu, self._cached = gpu, lru_cache(maxsize=MOST_KERNELS)(self._compile)

    def __call__(self, source: TritonSource, addresses: Sequence[int], sizes: Sequence[int]) -> CompiledKernel:
        """For arguments that are aligned as these are."""
        aligned = tuple(not number % ALIGNMENT for number in (*addresses, *sizes))
        return self._cached(source.text, source.tile, len(addresses), aligned)

    def _compile(self, text: str, tile: TileConfig, pointers: int, aligned: tuple[bool, ...]) -> CompiledKernel:
        kernel = function(text)
        kinds = ["*u8" if i < pointers else "i64" if i < len(aligned) else "i32" for i in range(len(kernel.arg_names))]
        hints = {(i,): [["tt.divisibility", ALIGNMENT]] for i, is_aligned in enumerate(aligned) if is_aligned}
        options = {**OPTIONS, "num_warps": tile.warps, "num_stages": tile.stages}
        disk.compiles += 1
        return triton.compile(ASTSource(kernel, dict(zip(kernel.arg_names, kinds)), {}, hints), self.gpu, options)
