"""A graph's steps to launches, with its checks of values as early as they can be."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from dnnjit.backends.cpu.schedule import Launch, Schedule
from dnnjit.compiler.passes import Step
from dnnjit.compiler.passes.flow import Flow
from dnnjit.core.view import Buffer
from dnnjit.jit.specs import Argument, outline


def _makers(flow: Flow, buffers: Collection[Buffer], reader: int, given: Collection[Buffer]) -> set[int] | None:
    """The steps that compute what `reader` finds in the buffers. None unless they can run before all the others."""
    found, waiting = set[int](), [(buffer, reader) for buffer in buffers]
    while waiting:
        buffer, reader = waiting.pop()
        for number in {number for number in flow.writers(buffer) if number < reader} - found:
            writes = flow[number].writes
            if any(
                each in given or min(flow.readers(each), default=reader) < max(flow.writers(each)) for each in writes
            ):
                return None
            found.add(number)
            waiting += [(each, number) for each in flow[number].reads | writes]
    return found


def schedule_steps(
    planned: Schedule, steps: Sequence[Step], aliases: Mapping[Buffer, Buffer], given: Collection[Buffer]
) -> tuple[list[Step], list[range]]:
    """Fills an empty schedule. Gives the steps in their final order, and each one's launches.

    A check of values that depend on no write to the `given` arrays is made once, and before any such write, so that
    a refusal leaves all as it was. The steps that compute those values go ahead with it.
    """
    flow, general = Flow(steps, set(given), aliases), planned.general
    first_write = min((number for buffer in given for number in flow.writers(buffer)), default=len(steps))
    early: dict[Hashable, tuple[Launch, int]] = {}  # each with the last step that it waits for
    ahead, own, messages = set[int](), list[list[Launch]](), dict[str, None]()
    for number, step in flow:
        planned.launches = []
        planned.add(step.form)
        messages[planned.message] = None
        own.append([replace(launch, general=True) if general else launch for launch in planned.launches])
        for launch in takewhile(lambda launch: launch.checks, planned.launches):
            arguments: list[Argument] = []
            key = outline(launch.spec, arguments)
            makers = _makers(flow, [each.buffer for each in arguments if each.buffer], number, given)
            if makers is None or (makers and number <= first_write):
                break
            ahead |= makers
            early[key, tuple(arguments)] = launch, max(makers, default=-1)
            del own[number][0]

    launches, spans = list[Launch](), list[range]()
    order = sorted(range(len(steps)), key=lambda number: number not in ahead)
    for number in order:
        # A step that goes ahead may itself take an index, so each check comes as soon as its values exist.
        pending = number if number in ahead else len(steps)
        launches += [early.pop(key)[0] for key, (_, last_maker) in list(early.items()) if last_maker < pending]
        spans.append(range(len(launches), len(launches) + len(own[number])))
        launches += own[number]
    planned.launches, planned.message = launches, "; or ".join(filter(None, messages))
    return [steps[number] for number in order], spans
