"""The one path from a graph to a program: guard overlaps, fold constants, fuse, tile, schedule, bind and link."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from dnnjit.compiler.constants import Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.graph import OpGraph, Overlaps, memory_in
from dnnjit.compiler.passes import Flow, Folded, Step, fused, tiled
from dnnjit.compiler.program import Bound, Program
from dnnjit.compiler.steps import schedule_steps
from dnnjit.core.view import Buffer, View


class Optimized(NamedTuple):
    """A graph after the passes, for any back end."""

    steps: list[Step]
    embedded: dict[Buffer, np.ndarray]
    folded: list[Use]  # the constants that the passes made


@dataclass(frozen=True)
class Lowered:
    """A graph's kernels for a CPU."""

    overlaps: Overlaps
    context: Context
    steps: list[Step]
    spans: list[range]  # of each step's launches
    bound: Bound
    constants: dict[Buffer, np.ndarray]  # its tables and laid-out weights
    folded: list[Use]

    def link(
        self, passed: Sequence[Buffer], scratchpad: View | None = None, resident: Mapping[Buffer, np.ndarray] = {}
    ) -> Program:
        """A call gives the addresses of the `passed` buffers. The program holds its constants and `resident`."""
        given = set(passed)
        held = {buffer: array for buffer, array in self.constants.items() if buffer not in given}
        return self.bound.link(passed, {**held, **resident}, self.context.flush_subnormals, scratchpad)

    def workspace(self, graph: OpGraph) -> int:
        return self.bound.workspace({*graph.external, *self.constants})


@dataclass(eq=False)
class Pipeline:
    """A graph, and how to compile it. The caller of each method holds `llvm.LOCK`."""

    plans: ClassVar[int] = 0  # how many programs this process has planned, for any back end

    graph: OpGraph
    folded: Folded | None  # keeps the results of the steps that read only constants; without it, they run each time
    fuse: bool = False  # across its operations, which needs `folded`
    general: bool = False  # whether its sizes have been seen to vary, so that kernels should serve any
    steady: bool = False  # whether it has a run-time dimension
    preferred: str = ""  # an implementation to take wherever it can serve
    latest: Lowered | None = field(default=None, init=False)

    def optimized(self, overlaps: Overlaps, context: Context) -> Optimized:
        Pipeline.plans += 1
        graph, (steps, embedded) = self.graph, self.graph.steps(overlaps)
        given, aliases, made = {view.buffer for view in graph.slots}, graph.aliases(overlaps), list[Use]()
        written = {buffer for step in steps for buffer in step.writes}
        if self.folded and self.fuse:
            steps, made = fused(steps, given, graph.external, aliases, embedded, self.folded, context)
        elif self.folded and graph.uses and len(steps) > 1:
            made = self.folded.fold(flow := Flow(steps, set(graph.external), aliases), embedded, context)
            steps = [step for _, step in flow]
        if len(steps) > 1:
            temporaries = written - {view.buffer for view in memory_in([node.result for node in graph.nodes])}
            steps = tiled(steps, graph.external, aliases, temporaries, context.target.model)
        return Optimized(steps, embedded, made)

    def lowered(self, overlaps: Overlaps, context: Context) -> Lowered:
        graph, context = self.graph, replace(context, by_name=len(self.graph.nodes) > 1)
        if self.latest is None or (self.latest.overlaps, self.latest.context) != (overlaps, context):
            steps, constants, made = self.optimized(overlaps, context)
            planned = context.schedule([step.form for step in steps])
            planned.general, planned.steady, planned.preferred = self.general, self.steady, self.preferred
            steps, spans = schedule_steps(planned, steps, graph.aliases(overlaps), {x.buffer for x in graph.slots})
            used = (bound := context.bind(planned)).lifetimes
            for use in (*graph.uses.values(), *made):
                use.restore_if(used, context)
                constants |= {buffer: array for buffer, array in use.arrays() if buffer in used}
            self.latest = Lowered(overlaps, context, steps, spans, bound, constants, made)
        return self.latest
