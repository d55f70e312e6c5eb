"""A graph's steps to launches with their kernels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from dnnjit.compiler.fusion import Step
from dnnjit.compiler.program import Bound, schedule
from dnnjit.core.view import Buffer
from dnnjit.cpu.schedule import Launch
from dnnjit.jit.specs import Argument, outline


def bind_steps(steps: Sequence[Step], general: bool, aliases: Mapping[Buffer, Buffer]) -> tuple[Bound, list[range]]:
    """Also gives each step's launches. The caller holds `llvm.LOCK`.

    A check of memory that no step writes is made once, ahead of them all, so that a refusal leaves all as it was.
    """
    planned, written = schedule([]), {aliases.get(buffer, buffer) for step in steps for buffer in step.writes}
    planned.general = general
    early: dict[Hashable, Launch] = {}
    launches: list[Launch] = []
    spans, complaints = list[range](), dict[str, None]()
    for step in steps:
        planned.launches, start = [], len(launches)
        planned.add(step.form)
        complaints[planned.complaint] = None
        for launch in planned.launches:
            arguments: list[Argument] = []
            key = outline(launch.spec, arguments) if launch.checks and len(launches) == start else None
            if key and not any(aliases.get(each.buffer, each.buffer) in written for each in arguments if each.buffer):
                early[key, tuple(arguments)] = launch
            else:
                launches.append(replace(launch, general=True) if general else launch)
        spans.append(range(start, len(launches)))
    planned.launches, planned.complaint = [*early.values(), *launches], "; or ".join(filter(None, complaints))
    return Bound.of(planned), [range(span.start + len(early), span.stop + len(early)) for span in spans]
