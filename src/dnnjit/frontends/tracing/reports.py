"""A graph's steps as text, as a drawing, and with their times."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from statistics import median
from typing import NamedTuple

import numpy as np

from dnnjit.compiler.pipeline import Lowered
from dnnjit.core.memory import aligned_bytes
from dnnjit.core.view import Buffer
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.ir.epilogue import NOWHERE
from dnnjit.ir.families import inputs_of


class StepReport(NamedTuple):
    operations: tuple[str, ...]  # those that were fused into it
    kernel: str  # the one that does most of its work
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    result: str  # the type and extents of its first output
    milliseconds: float | None = None


def step_reports(recording: Recording, lowered: Lowered) -> list[StepReport]:
    counts = Counter[str]()
    arguments = len(recording.slots) - len(recording.captured)
    kinds = ["arg"] * arguments + ["captured"] * len(recording.captured) + ["result"] * len(recording.fresh)
    names: dict[Buffer, str] = {}

    def name(buffer: Buffer, kind: str = "t") -> str:
        if buffer not in names:
            kind = "const" if buffer.constant or buffer in lowered.constants else kind
            names[buffer] = f"{kind}{counts[kind]}"
            counts[kind] += 1
        return names[buffer]

    for buffer, kind in zip(recording.external, kinds):
        name(buffer, kind)
    reports, launches = [], lowered.bound.schedule.launches
    for step, span in zip(lowered.steps, lowered.spans):
        form, out = step.form, step.form.epilogue.outputs[0]
        read = [view.buffer for view in inputs_of(form) if view.buffer is not NOWHERE]
        inputs = tuple(dict.fromkeys(map(name, read)))
        outputs = tuple(dict.fromkeys(name(view.buffer) for view in form.epilogue.outputs))
        kernel = replace(lowered.bound.schedule, launches=[launches[i] for i in span]).impl
        reports.append(StepReport(step.names, kernel, inputs, outputs, f"{out.dtype}{list(out.distinct().shape)}"))
    return reports


def _operations(report: StepReport) -> str:
    return " + ".join(name if n == 1 else f"{n} {name}" for name, n in Counter(report.operations).items())


def as_text(title: str, reports: Sequence[StepReport]) -> str:
    rows = [
        (
            str(number),
            *([] if report.milliseconds is None else [f"{report.milliseconds:.4f} ms"]),
            report.kernel,
            _operations(report),
            report.result,
            f"{', '.join(report.outputs)} <- {', '.join(report.inputs)}",
        )
        for number, report in enumerate(reports)
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join([title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def as_dot(reports: Sequence[StepReport]) -> str:
    """Graphviz's language: a box for each step, and an edge from the last step to write each of its inputs."""
    lines, writers = ["digraph {", "  node [shape=box];"], dict[str, str]()
    for number, report in enumerate(reports):
        step = f"step{number}"
        lines.append(f'  {step} [label="{_operations(report)}\\n{report.kernel}\\n{report.result}"];')
        for name in report.inputs:
            if name not in writers:
                writers[name] = name
                lines.append(f"  {name} [shape=plaintext];")
            lines.append(f"  {writers[name]} -> {step};")
        writers |= dict.fromkeys(report.outputs, step)
    for name, writer in writers.items():
        if writer != name and not name.startswith("t"):
            lines += [f'  final_{name} [shape=ellipse, label="{name}"];', f"  {writer} -> final_{name};"]
    return "\n".join([*lines, "}"])


def step_times(recording: Recording, lowered: Lowered, slots: Sequence[np.ndarray], repeats: int) -> list[float]:
    """Each step's median, in milliseconds. The steps take turns, so each finds the caches as a whole run leaves them.

    The caller holds `llvm.LOCK`.
    """
    bound, flush = lowered.bound, lowered.context.flush_subnormals
    memory = dict(lowered.constants) | dict(zip(recording.external, slots))
    memory |= {buffer: aligned_bytes(buffer.nbytes) for buffer in recording.external[len(slots) :]}
    offsets, arena, *_ = bound.room({buffer for buffer in bound.lifetimes if buffer not in memory})
    workspace = aligned_bytes(arena)
    memory |= {buffer: workspace[offset:] for buffer, offset in offsets.items()}
    programs = []
    edges = [0, *(edge for span in lowered.spans for edge in (span.start, span.stop))]
    for span in starmap(range, pairwise(edges)):  # before each step's launches, the checks that were moved ahead
        launches = [bound.schedule.launches[i] for i in span]
        part = replace(bound, schedule=replace(bound.schedule, launches=launches), calls=[bound.calls[i] for i in span])
        programs.append(part.link([], {buffer: memory[buffer] for buffer in part.lifetimes if buffer in memory}, flush))
    runs = [program.runner([]) for program in programs]
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, samples in zip(runs, times):
            start = time.perf_counter()
            run()
            samples.append(1e3 * (time.perf_counter() - start))
    return [median(samples) for samples in times[1::2]]
