"""A recording as a program that is called with tensors' addresses, on PyTorch's threads."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch

from dnnjit.compiler.context import Context
from dnnjit.compiler.passes import Folded
from dnnjit.compiler.program import Program
from dnnjit.core import settings
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.eager.config import config
from dnnjit.frontends.pytorch.nodes import address
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.jit.llvm import LOCK
from dnnjit.runtime.native import runtime
from dnnjit.storage.arrays import allocator


@cache
def _torch_threads(threads: int) -> int:
    """The runtime's state for PyTorch's OpenMP, or 0 for the runtime of the settings where PyTorch has none."""
    with suppress(Unimplemented):
        if torch.backends.openmp.is_available():
            return runtime().openmp_state(threads)
    return 0


@dataclass(frozen=True)
class Native:
    program: Program
    allocators: list[Callable[[], torch.Tensor]]
    state: int

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = [allocate() for allocate in self.allocators]
        addresses = [*map(address, tensors), *map(address, results)]
        runtime().execute(self.program.words, addresses, self.program.message, self.state)
        return results


def planned(recording: Recording, tensors: Sequence[torch.Tensor], folded: Folded, general: bool) -> Native:
    """`tensors` are the recording's arguments. Its results must all be fresh. What it captured is built in."""
    assert len(recording.fresh) == len(recording.results)
    threads = min(torch.get_num_threads(), settings.MAX_THREADS)
    is_default = settings.current().runtime == "pool" and not os.environ.get("DNNJIT_RUNTIME")
    with LOCK, config(threads=threads):
        callee, slots = recording.callee("torch", folded, general=general), [*tensors, *recording.captured]
        captured = dict(list(zip(recording.external, callee.checked(slots)))[len(tensors) :])
        passed = [buffer for buffer in recording.external if buffer not in captured]
        program = callee.lowered(slots, Context.current()).link(passed, resident=captured)
        state = _torch_threads(threads) if is_default or settings.current().runtime == "openmp" else 0
    return Native(program, [allocator(view, as_tensor=True) for view in recording.fresh], state)
