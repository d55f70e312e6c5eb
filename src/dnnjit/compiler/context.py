"""The machine that a program is planned for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dnnjit.backends.cpu.planners import PLANNERS
from dnnjit.backends.cpu.schedule import Layout, Schedule
from dnnjit.compiler import kernels
from dnnjit.compiler.program import Bound
from dnnjit.core import settings
from dnnjit.core.view import Buffer, View
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Form
from dnnjit.machine import host
from dnnjit.machine.target import Target
from dnnjit.runtime import signals
from dnnjit.runtime.native import thread_count


@dataclass(frozen=True)
class Context:
    """This one loads kernels in this process, and `standalone.ExportContext` loads none. Use it under `llvm.LOCK`."""

    target: Target
    threads: int
    flush_subnormals: bool = False
    by_name: bool = False  # whether to look on the disk by a kernel's spec, before writing its IR; that pays for many
    kernels_used: dict[kernels.Loaded, None] | None = field(default=None, compare=False)  # where to note them

    @staticmethod
    def current() -> "Context":
        """This machine, as the settings have it."""
        now = settings.current()
        return Context(host.target(now.max_isa), thread_count(), now.flush_subnormals)

    def schedule(self, forms: Sequence[Form] = ()) -> Schedule:
        """An empty one, which knows how much of each buffer the forms will write."""
        planned = Schedule(self.target, self.threads, PLANNERS, self.lay_out, trusts=self.trusts)
        for out in (form.epilogue.outputs[0] for form in forms):
            planned.written[out.buffer] += out.size
        return planned

    def trusts(self, dot: Dot) -> bool:
        if not dot.untried:
            return True
        from dnnjit.backends.cpu.proving import is_proven  # few targets need it

        return is_proven(self.target, dot)

    def lay_out(self, source: View, layout: Layout) -> View:
        return source.buffer.constant.laid_out(source, layout, self)

    def bind(self, planned: Schedule) -> Bound:
        """Finds or compiles each launch's kernel."""
        find = partial(kernels.kernel_for, target=planned.target, by_name=self.by_name)
        is_long = [launch.task_cycles > signals.LONG_TASK_CYCLES for launch in planned.launches]
        calls = [find(x.spec, general=x.general, safepoints=polls) for x, polls in zip(planned.launches, is_long)]
        if self.kernels_used is not None:
            self.kernels_used.update(dict.fromkeys(kernel for kernel, _ in calls))
        return Bound(planned, calls)

    def run(self, forms: Sequence[Form], arrays: Mapping[Buffer, np.ndarray], flush: bool = False) -> None:
        """Plans forms and runs them once, now, to make constants."""
        (planned := self.schedule(forms)).add(*forms)
        replace(self.bind(planned), makes_constants=True).link(list(arrays), {}, flush).run(list(arrays.values()))
