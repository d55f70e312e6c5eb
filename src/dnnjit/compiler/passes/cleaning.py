"""Passes that only rename buffers and drop steps."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from dnnjit.compiler.passes.flow import Flow, Step, has_epilogue, in_buffer, map_views
from dnnjit.compiler.passes.indexing import covers
from dnnjit.core.view import Buffer
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import Nest
from dnnjit.ir.indexed import Indexed


def split_versions(steps: Sequence[Step], given: Collection[Buffer]) -> list[Step]:
    """Where a step overwrites all of a buffer, what came before gets a buffer of its own, so that it can be fused."""
    writes_left = Counter(buffer for step in steps for buffer in step.writes)
    names: dict[Buffer, Buffer] = {}
    result = []
    for step in reversed(steps):
        outputs = step.form.epilogue.outputs
        writes_left.subtract(step.writes)
        overwritten = [
            view.buffer
            for view in outputs
            if writes_left[view.buffer] and view.buffer not in given and has_epilogue(step.form) and covers(view)
        ]
        if not overwritten:
            result.append(step.renamed(names))
            continue
        written = tuple(in_buffer(view, names.get(view.buffer, view.buffer)) for view in outputs)
        names |= {buffer: Buffer(buffer.nbytes) for buffer in overwritten}
        form = step.renamed(names).form
        epilogue = replace(form.epilogue, views=written + form.epilogue.inputs)
        result.append(Step.of(replace(form, epilogue=epilogue), step.names))
    return result[::-1]


def drop_dead(flow: Flow) -> None:
    """Steps, and a nest's stores, whose results no later step reads. A check stays."""
    for number, step in reversed(list(flow)):
        live = {
            buffer for buffer in step.writes if buffer in flow.external or max(flow.readers(buffer), default=0) > number
        }
        form = step.form
        if isinstance(form, Indexed) and form.message:
            continue
        if not live or not form.epilogue.outputs[0].size:
            flow.put(number, None)
        elif live != step.writes and isinstance(form, Nest):
            epilogue = Epilogue.of(
                form.epilogue.shape, [store for store in form.epilogue.stores() if store[0].buffer in live]
            )
            flow.put(number, Step.of(replace(form, epilogue=epilogue), step.names))


def share_common(flow: Flow) -> None:
    """A step that repeats an earlier one, on memory that has not changed since, gives way to it."""
    seen: dict[Hashable, list[Step]] = defaultdict(list)
    for number, step in flow:
        if step.reads & step.writes or any(len(flow.writers(buffer)) > 1 for buffer in step.writes):
            continue
        epilogue = step.form.epilogue
        if not has_epilogue(step.form) or not all(map(covers, epilogue.outputs)):
            continue
        versions = frozenset((buffer, flow.producer(buffer, number)) for buffer in step.reads)
        similar = seen[epilogue.values, repr(epilogue.numbers), epilogue.inputs, step.form.operands, versions]
        twin = next((other for other in similar if _anonymous(other) == _anonymous(step)), None)
        if twin is None or step.writes & flow.external:
            similar.append(step)
            continue
        names = {own.buffer: other.buffer for own, other in zip(epilogue.outputs, twin.form.epilogue.outputs)}
        flow.put(number, None)
        for reader in {reader for buffer in names for reader in flow.readers(buffer)}:
            flow.put(reader, flow[reader].renamed(names))


def _anonymous(step: Step) -> Hashable:
    form: Hashable = map_views(step.form, lambda view: in_buffer(view, None) if view.buffer in step.writes else view)
    return form
