"""Launches to a program: temporaries placed, and arguments written out."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.compiler import kernels
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import check_size
from dnnjit.core.placement import lifetimes_of, placed
from dnnjit.core.view import Buffer, View, round_up
from dnnjit.ir.epilogue import NOWHERE
from dnnjit.jit.specs import Argument
from dnnjit.machine.control import default_mode, flush_bits
from dnnjit.machine.model import LINE
from dnnjit.runtime import pool, signals
from dnnjit.runtime.execute import FIRST_SLOT, OWN_MODE, WORKSPACE_SLOT, ZERO_SLOT, Header, StepHeader
from dnnjit.runtime.native import runtime

LONG_CYCLES = 30_000  # a shorter call keeps the GIL: getting it back could take longer than the work
SCRATCH_GAP = 4096  # between threads' scratch: a prefetcher runs on past the end, and takes the neighbour's lines


@dataclass(frozen=True)
class Program:
    words: bytes
    kernels: tuple[kernels.Loaded, ...]
    embedded: tuple[np.ndarray, ...]  # arrays whose addresses are among the words
    message: str  # what is wrong where one of its checks refuses a call

    def runner(self, arrays: Sequence[np.ndarray]) -> Callable[[], None]:
        """The caller keeps the program and the arrays alive."""
        return partial(runtime().execute, self.words, [address_of(array) for array in arrays], self.message)

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        self.runner(arrays)()


def address_of(array: np.ndarray) -> int:
    return int(array.ctypes.data)


@dataclass(frozen=True)
class Bound:
    """A schedule with its kernels loaded."""

    schedule: Schedule
    calls: list[tuple[kernels.Loaded, list[Argument]]]
    # A constant outlives its call, so it is made in the default floating-point mode, whatever the caller has set.
    makes_constants: bool = field(default=False, kw_only=True)

    @property
    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and last launch to use each buffer."""
        used = ([argument.buffer for argument in arguments] for _, arguments in self.calls)
        return lifetimes_of([buffer for buffer in buffers if buffer not in (None, NOWHERE)] for buffers in used)

    def room(self, temporaries: Collection[Buffer]) -> tuple[dict[Buffer, int], int, int, int]:
        """Their offsets in the workspace, where scratch starts, each thread's share of it, and the whole size."""
        offsets, arena = placed({b: span for b, span in self.lifetimes.items() if b in temporaries}, 2 * LINE)
        launches = [launch for launch in self.schedule.launches if launch.scratch]
        stride = round_up(max((launch.scratch for launch in launches), default=0), 2 * LINE)
        stride += SCRATCH_GAP * any(launch.threads > 1 for launch in launches)
        return offsets, arena, stride, arena + stride * max((launch.threads for launch in launches), default=0)

    def workspace(self, external: Collection[Buffer]) -> int:
        """Bytes, where every other buffer is a temporary."""
        return self.room([b for b in self.lifetimes if b not in external and not b.constant])[-1]

    def link(
        self,
        passed: Sequence[Buffer],
        embedded: Mapping[Buffer, np.ndarray],
        flush: bool = False,
        scratchpad: View | None = None,
    ) -> Program:
        """A call gives the addresses of the `passed` buffers. Those that are not `embedded` either are temporaries."""
        places = {None: (ZERO_SLOT, 0), NOWHERE: (ZERO_SLOT, 0)}
        places |= {buffer: (FIRST_SLOT + number, 0) for number, buffer in enumerate(passed)}
        places |= {buffer: (ZERO_SLOT, address_of(array)) for buffer, array in embedded.items()}
        offsets, arena, stride, workspace = self.room([buffer for buffer in self.lifetimes if buffer not in places])
        check_size(workspace, "the workspace")
        home = WORKSPACE_SLOT
        if scratchpad is not None:
            if (size := scratchpad.size * scratchpad.dtype.size) < workspace:
                raise InvalidArguments(f"scratchpad has {size} bytes, but this call needs {workspace}")
            home, workspace = places[scratchpad.buffer][0], 0
        places |= {buffer: (home, offset) for buffer, offset in offsets.items()}

        launches, body = self.schedule.launches, list[int]()
        for launch, (kernel, arguments) in zip(launches, self.calls):
            if len(arguments) > pool.MAX_ARGUMENTS or launch.tasks > pool.MAX_TASKS:
                raise InvalidArguments("too many operands for one kernel; split the operation in two")
            cycles = int(min(launch.task_cycles, signals.LONG_TASK_CYCLES))  # which is more than any rule asks for
            body += StepHeader(
                kernel.library["kernel"], launch.tasks, launch.threads, cycles, launch.checks, len(arguments)
            )
            for argument in arguments:
                slot, offset = places[argument.buffer]
                body += slot, offset + argument.value
        is_long = sum(launch.cycles for launch in launches) >= LONG_CYCLES
        mode = flush_bits(self.schedule.target) if flush else 0
        mode |= OWN_MODE | default_mode(self.schedule.target) if self.makes_constants else 0
        words = [*Header(len(launches), workspace, home, arena, stride, mode, is_long), *body]
        loaded = tuple(kernel for kernel, _ in self.calls)
        return Program(struct.pack(f"{len(words)}q", *words), loaded, tuple(embedded.values()), self.schedule.message)
