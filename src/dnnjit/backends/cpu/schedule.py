"""The list of kernel launches that planners append to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from dnnjit.core.dtypes import DType
from dnnjit.core.memory import check_size
from dnnjit.core.view import Buffer, View
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Form
from dnnjit.jit.values import Value
from dnnjit.machine.model import MachineModel
from dnnjit.machine.target import Target

if TYPE_CHECKING:
    from dnnjit.backends.cpu.vectors import Vectors

HANDOVERS_PER_THREAD = 2  # A thread joins only for work of so many times the hand-over latency.
CLAIMS_PER_TASK = 100  # A task lasts at least so many times as long as claiming it.
TASKS_PER_THREAD = 8  # so that the others can take over from a thread that is slowed down
EXACT_VARIANTS = 4  # after so many kernels that differ only in their sizes, one that serves all sizes is made
_REMEMBERED_LAYERS = 4096

_sizes_seen: dict[Hashable, set[Hashable]] = {}


def varies(layer: Hashable, sizes: Hashable) -> bool:
    """Whether a layer has met so many sizes that its kernel should serve any. That must not change its arithmetic."""
    if len(_sizes_seen) > _REMEMBERED_LAYERS:
        _sizes_seen.clear()
    seen = _sizes_seen.setdefault(layer, set())
    if len(seen) < EXACT_VARIANTS:
        seen.add(sizes)
    return sizes not in seen


class KernelSpec(Protocol):
    @property
    def compute_type(self) -> DType: ...

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        """Trace one task. `scratch` is the running thread's own."""


class Layout(Protocol):
    """A way to lay out weights. It is hashable, since `pack` keeps one copy for each."""

    def __hash__(self) -> int: ...

    def allocate(self, source: View) -> View: ...

    def fill(self, source: View, laid: View) -> Sequence[Form]: ...

    def restore(self, laid: View, source: View) -> Sequence[Form]:
        """The inverse of `fill`, bit for bit."""


@dataclass(frozen=True)
class Launch:
    spec: KernelSpec
    tasks: int
    threads: int
    scratch: int  # bytes for each thread
    cycles: float  # estimated, on one thread
    name: str
    general: bool  # whether even its specialized sizes are runtime arguments
    checks: bool = False

    @property
    def task_cycles(self) -> float:
        return self.cycles / max(self.tasks, 1)


@dataclass
class Schedule:
    target: Target
    threads: int
    planners: Mapping[type, Callable[[Schedule, Form], None]]
    fold: Callable[[View, Layout], View]  # lays out a constant now, once
    steady: bool = False  # whether to prefer kernels that serve many sizes
    trusts: Callable[[Dot], bool] = lambda dot: True  # asked of an instruction before it is chosen
    launches: list[Launch] = field(default_factory=list)
    refused: list[tuple[str, str]] = field(default_factory=list)  # each implementation that lost, and why

    # How many elements of each buffer the program's forms write.
    written: Counter[Buffer] = field(default_factory=Counter)
    message: str = ""
    preferred: str = ""  # an implementation to take wherever it can serve
    general: bool = False  # whether sizes have been seen to vary. That may choose kernels, but never their arithmetic

    def check(self, spec: KernelSpec, message: str) -> None:
        """One task that may end the program, by writing 1 to its scratch. It comes before any output is written."""
        self.launches.append(Launch(spec, 1, 1, 0, 0, "check", False, checks=True))
        self.message = message

    @property
    def impl(self) -> str:
        heaviest = max(self.launches, key=lambda launch: launch.cycles, default=None)
        return f"{heaviest.name if heaviest else 'empty'}:{self.target.name}"

    def refuse(self, name: str, reason: str) -> None:
        self.refused.append((f"{name}:{self.target.name}", reason))

    def choose(self, estimates: Mapping[str, float | str]) -> str:
        """Names the preferred or else the quickest candidate, and records why the others lost.

        An estimate is cycles, or the reason why that candidate cannot serve.
        """
        cycles = {name: estimate for name, estimate in estimates.items() if not isinstance(estimate, str)}
        ranked = sorted(cycles, key=lambda name: (name != self.preferred, cycles[name]))
        for name in ranked[1:]:
            self.refuse(name, f"estimated at {cycles[name] / cycles[ranked[0]]:.2f} times the cycles")
        for name, reason in estimates.items():
            if isinstance(reason, str):
                self.refuse(name, reason)
        return ranked[0]

    def add(self, *forms: Form) -> None:
        for form in forms:
            if form.epilogue.outputs[0].size:
                for view in form.epilogue.outputs:  # checked before a planner spends time in proportion to the size
                    check_size(view.buffer.nbytes, "a result or a temporary", is_local=False)
                self.planners[type(form)](self, form)

    def lay_out(self, source: View, layout: Layout) -> View:
        if source.buffer.constant is not None:
            return self.fold(source, layout)
        laid = layout.allocate(source)
        self.add(*layout.fill(source, laid))
        return laid

    @property
    def model(self) -> MachineModel:
        return self.target.model

    def lanes(self, compute_type: DType) -> int:
        return self.target.vector_bytes // compute_type.size

    def team(self, cycles: float) -> int:
        """How many threads so much work repays. cycles / n + n * slot_latency is least at the square root."""
        repaid = cycles / (HANDOVERS_PER_THREAD * self.model.handover_latency)
        return max(1, int(min(self.threads, repaid, (cycles / self.model.slot_latency) ** 0.5)))

    def tasks_each(self, cycles: float) -> int:
        """How many tasks to cut one thread's work into."""
        return max(1, min(TASKS_PER_THREAD, int(cycles / (CLAIMS_PER_TASK * self.model.claim_latency))))

    def tasks(self, cycles: float, most: int) -> int:
        """How many tasks to cut so much work into."""
        team = self.team(cycles)
        return min(most, team * self.tasks_each(cycles / team)) if team > 1 else 1

    def launch(
        self, spec: KernelSpec, tasks: int, cycles: float, scratch: int = 0, name: str = "", general: bool = False
    ) -> None:
        check_size(scratch, "a thread's scratch")
        name = name or re.sub(r"(?<=.)([A-Z])", r"_\1", type(spec).__name__).lower()
        self.launches.append(Launch(spec, tasks, min(tasks, self.team(cycles)), scratch, cycles, name, general))
