"""The graph of operations that every front end builds. An eager call is a graph of one node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnjit.compiler.constants import Use
from dnnjit.compiler.passes import Flow, Step, drop_dead
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Buffer, View
from dnnjit.ir.blocked import logical_view, physical
from dnnjit.ir.families import Form, Nest
from dnnjit.ir.unblocking import without_logical_views
from dnnjit.ops.arguments import WRAPPERS, as_tuple, leaves, rebuilt
from dnnjit.ops.base import Op, Results, written_arrays
from dnnjit.ops.operands import Array, Trace


class Overlaps(NamedTuple):
    """Which of a call's arrays share memory with one that is written."""

    groups: tuple[tuple[int, ...], ...] = ()  # of slots
    same_start: frozenset[tuple[int, int]] = frozenset()  # a written slot, and one with its bounds and strides


@dataclass(frozen=True)
class Node:
    """An operation on views, and the forms that compute it."""

    op: Op
    result: Results
    forms: list[Form]
    embedded: dict[Buffer, np.ndarray]  # the tables that the forms read

    @staticmethod
    def of(op: Op) -> "Node":
        t, output = Trace(), op.output
        result = output.finish(t, op.lower(t, output))
        forms = without_logical_views(t.forms, t.constant)
        if len(forms) > 1:  # some may serve only gradients that are not wanted
            kept = {view.buffer for view in memory_in([result, written_arrays(op.outputs)])}
            drop_dead(flow := Flow([Step.of(form, ()) for form in forms], kept, {}))
            forms = [step.form for _, step in flow]
        return Node(op, result, forms, t.embedded)

    @property
    def inputs(self) -> list[View]:
        return memory_in(self.op.arguments)

    @property
    def written(self) -> list[View]:
        """Memory that it was given to write."""
        return memory_in(written_arrays(self.op.outputs))

    @property
    def fresh(self) -> tuple[View, ...]:
        """The results that it was given no memory for."""
        return as_tuple(self.result)[self.op.out is not None :]


def memory_in(given: Array) -> list[View]:
    return [physical(leaf) for leaf in leaves(given) if isinstance(leaf, View)]


def check_output(view: View, is_writeable: bool = True) -> None:
    if not is_writeable:
        raise InvalidArguments("out is read-only; use a writeable array")
    if view.overlaps_itself:
        raise InvalidArguments("out's elements share memory, as a broadcast array's do; use a dense array")


class OpGraph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.slots: list[View] = []  # of the arrays that each call passes
        self.fresh: list[View] = []  # the results that each call allocates
        self.uses: dict[int, Use] = {}  # of packed constants

    @staticmethod
    def single(op: Op, slots: Sequence[View], uses: Sequence[Use]) -> "OpGraph":
        graph, node = OpGraph(), Node.of(op)
        graph.nodes, graph.slots, graph.fresh, graph.uses = [node], [*slots], [*node.fresh], dict(enumerate(uses))
        return graph

    @property
    def external(self) -> list[Buffer]:
        """The buffers that outlive a call."""
        return [physical(view).buffer for view in (*self.slots, *self.fresh)]

    def aliases(self, overlaps: Overlaps) -> dict[Buffer, Buffer]:
        """For each slot that may overlap others, the one buffer that stands for them all."""
        return {self.slots[number].buffer: self.slots[group[0]].buffer for group in overlaps.groups for number in group}

    def steps(self, overlaps: Overlaps) -> tuple[list[Step], dict[Buffer, np.ndarray]]:
        """Every form in order, and their tables. An input that an output would overwrite too early is copied first."""
        aliases, steps, embedded = self.aliases(overlaps), list[Step](), dict[Buffer, np.ndarray]()
        same_start = {(self.slots[i].buffer, self.slots[j].buffer) for i, j in overlaps.same_start}
        for node in self.nodes:
            pairs = [(source, out) for out in node.written for source in node.inputs]
            for source, out in pairs:
                out.buffer.is_in_place |= (out.buffer, source.buffer) in same_start
            at_risk = [source for source, out in pairs if _is_at_risk(node.forms, source, out, aliases, same_start)]
            node = _reading_copies(node, at_risk) if at_risk else node
            steps += [Step.of(form, (node.op.label,)) for form in node.forms]
            embedded |= node.embedded
        return steps, embedded


def _is_at_risk(
    forms: Sequence[Form],
    source: View,
    out: View,
    aliases: Mapping[Buffer, Buffer],
    same_start: set[tuple[Buffer, Buffer]],
) -> bool:
    if aliases.get(source.buffer, source.buffer) is not aliases.get(out.buffer, out.buffer):
        return False
    if source.buffer is not out.buffer and (out.buffer, source.buffer) not in same_start:
        return True
    (low, high), (start, end) = source.bounds, out.bounds
    if not (source.size and out.size and low < end and start < high):
        return False
    return source.dtype.size != out.dtype.size or not _is_pointwise(forms, source, out)


def _is_pointwise(forms: Sequence[Form], source: View, out: View) -> bool:
    """Whether `source` is done with before `out` is written, or each element is read only for its own result."""
    is_written = False
    for form in forms:
        place = [(view.offset, view.strides) for view in form.epilogue.outputs if view.buffer is out.buffer]
        reads = [[(view.offset, view.strides)] for view in form.epilogue.inputs if view.buffer is source.buffer]
        gathers = any(view.buffer is source.buffer for view in form.operands)
        if (reads or gathers) and (is_written or (place and (gathers or reads != [place] * len(reads)))):
            return False
        is_written = is_written or bool(place)
    return True


def _reading_copies(node: Node, sources: Sequence[View]) -> Node:
    """The same node, but that it first copies those inputs, and reads the copies."""
    rooms = {view: View.dense(view.distinct().shape, view.dtype, view.order) for view in sources}

    def copy_of(item: Array) -> Array:
        if not isinstance(item, View):
            return item
        if blocked := item.buffer.blocked:
            return logical_view(blocked.desc, copy_of(physical(item)))
        return rooms[item].broadcast(item.shape) if item in rooms else item

    inputs = node.op.bound(node.op.outputs, rebuilt(node.op.arguments, copy_of, WRAPPERS))
    new = Node.of(node.op.replace(**vars(inputs)))

    def forms() -> Iterator[Form]:
        yield from (Nest.copy(view.distinct(), room) for view, room in rooms.items())
        yield from new.forms
        yield from map(Nest.copy, new.fresh, node.fresh)  # to where later nodes look for them

    return Node(node.op, node.result, [*forms()], new.embedded)
