"""The two rules of element-wise fusion.

*Inlining* computes a map's formula inside the step that reads it. *Merging* computes a nest at the indices of the
step that wrote its input, as a longer epilogue or as further passes of a reduction. Either rounds the value as its
store would have, so no reader can tell that it never reached memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from dnnjit.compiler.passes.flow import Flow, Step, has_epilogue, with_epilogue
from dnnjit.compiler.passes.indexing import all_carried, covers, is_anchor, refined, repeats
from dnnjit.compiler.passes.roundings import read_back
from dnnjit.core.dtypes import DType
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.expr.functions import FUNCTIONS
from dnnjit.expr.node import Expr, walk
from dnnjit.ir.epilogue import LEAVES, Epilogue, Store, kept, rewrite_stores
from dnnjit.ir.families import Contraction, Form, Nest

# Beyond these an epilogue has more streams than the prefetchers follow, or is slow to compile. They also bound the work
# of each fusion, and so keep the passes linear.
MOST_VIEWS, MOST_OUTPUTS, MOST_NODES, MOST_FUNCTIONS = 12, 4, 96, 4


@lru_cache(maxsize=4096)
def _operators(values: tuple[Expr, ...]) -> tuple[str, ...]:
    """Only for an epilogue's own values. Those of its `stores` name views, whose constants this would keep alive."""
    return tuple(node.op for node in walk(values) if node.op != "rounded")  # so that the types do not limit fusion


def reduced_axes(form: Form) -> Shape | None:
    """None where the form has no reduction in its epilogue."""
    return form.reduced if isinstance(form, Nest) and "reduce" in _operators(form.epilogue.values) else None


def is_map(form: Form) -> bool:
    return isinstance(form, Nest) and reduced_axes(form) is None


def _is_costly(value: Expr) -> bool:
    return any(node.op in FUNCTIONS for node in walk([value]))


def substituted(
    stores: Sequence[Store], buffers: frozenset[Buffer], values: Mapping[View, Expr | None]
) -> list[Store] | None:
    """With `values` in place of the loads from `buffers`. None if one of those has none."""
    missing = []

    def rule(node: Expr) -> Expr | None:
        if node.op not in LEAVES or node.payload.buffer not in buffers:
            return None
        if node.op != "load" or values.get(node.payload) is None:
            missing.append(node)
        return values.get(node.payload)

    rewritten = rewrite_stores(stores, rule)
    return None if missing else rewritten


def value_at(epilogue: Epilogue, place: View) -> Expr | None:
    """The value that an epilogue of one output has stored where `place` views that output, at `place`'s indices."""
    if (inputs := all_carried(epilogue.inputs, epilogue.outputs[0], place)) is None:
        return None
    ((_, value),) = replace(epilogue, views=(place, *inputs)).stores()
    return value


def _is_allowed(flow: Flow, form: Form) -> bool:
    """Whether it is small enough, and reads what it writes only element by element."""
    epilogue, operators = form.epilogue, _operators(form.epilogue.values)
    most_outputs = MOST_OUTPUTS if isinstance(form, Nest | Contraction) else 1
    if len(epilogue.views) > MOST_VIEWS or len(epilogue.outputs) > most_outputs or len(operators) > MOST_NODES:
        return False
    if sum(op in FUNCTIONS for op in operators) > MOST_FUNCTIONS:
        return False
    written = {flow.memory(view.buffer): view for view in epilogue.outputs}
    if len(written) < len(epilogue.outputs) or any(flow.memory(view.buffer) in written for view in form.operands):
        return False
    met = [(view, written[memory]) for view in epilogue.inputs if (memory := flow.memory(view.buffer)) in written]
    return all(view == out and not repeats(out) for view, out in met)


def _passed_on(flow: Flow, value: Expr, place: View, compute_type: DType, consumer: Form) -> Expr | None:
    """What the consumer would have read. A costly value that several of its passes need is kept between them."""
    found = read_back(value, place.dtype, compute_type, place.buffer in flow.converted)
    has_passes = reduced_axes(consumer) and not all(map(repeats, consumer.epilogue.outputs))
    return kept(found) if found is not None and has_passes and not repeats(place) and _is_costly(value) else found


def _inlined(flow: Flow, producer: Nest, consumer: Form) -> Any:
    """The consumer, computing the producer's one result wherever it read it. None if it cannot, or should not."""
    (anchor,), inputs = producer.epilogue.outputs, producer.epilogue.inputs
    places = [view for view in consumer.epilogue.inputs if view.buffer is anchor.buffer]
    if not is_anchor(anchor) or any(view.buffer is anchor.buffer for view in consumer.operands):
        return None
    is_free = not producer.epilogue.values[0].args  # a copy, or a constant
    most_uses = 1 if _is_costly(producer.epilogue.values[0]) else 2
    if not is_free and sum(place.size for place in places) > most_uses * anchor.size:
        return None
    if isinstance(consumer, Nest) and any(all_carried(inputs, anchor, place) is None for place in places):
        consumer = refined(consumer, anchor, inputs)
        consumer = replace(consumer, epilogue=consumer.epilogue.map(lambda view: view.broadcast(view.shape)))
    values: dict[View, Expr | None] = {}
    for place in (view for view in consumer.epilogue.inputs if view.buffer is anchor.buffer):
        if place.dtype is not anchor.dtype or (value := value_at(producer.epilogue, place)) is None:
            return None
        values[place] = _passed_on(flow, value, place, producer.compute_type, consumer)
    stores = substituted(consumer.epilogue.stores(), frozenset([anchor.buffer]), values)
    return stores and with_epilogue(consumer, Epilogue.of(consumer.epilogue.shape, stores))


def _inline_into(flow: Flow, number: int) -> bool:
    step = flow[number]
    for buffer in dict.fromkeys(view.buffer for view in step.form.epilogue.inputs):
        earlier = flow.producer(buffer, number)
        if earlier is None or not flow.is_private(buffer, earlier, number):
            continue
        first = flow[earlier]
        if (
            not is_map(first.form)
            or len(first.form.epilogue.values) > 1
            or first.form.compute_type is not step.form.compute_type
        ):
            continue
        form = _inlined(flow, first.form, step.form) if flow.can_cross(first, earlier, number) else None
        if form and _is_allowed(flow, form):
            flow.put(earlier, None)
            flow.put(number, Step.of(form, first.names + step.names))
            return True
    return False


def inline_maps(flow: Flow) -> None:
    """Each tree of maps becomes one map."""
    for number, step in flow:
        while is_map(step.form) and _inline_into(flow, number):
            pass


def _aligned(producer: Form, consumer: Nest) -> Epilogue | None:
    """The consumer's epilogue at the producer's indices."""
    epilogue, outputs = consumer.epilogue, {view.buffer: view for view in producer.epilogue.outputs}
    reads = [(view, outputs[view.buffer]) for view in epilogue.inputs if view.buffer in outputs]
    axes = reduced_axes(consumer)
    if axes is not None and not (isinstance(producer, Nest) and reduced_axes(producer) in (None, axes)):
        return None
    if reads and all(view == place for view, place in reads):
        return epilogue
    for view, place in reads if axes is None else ():
        if view.dtype is place.dtype and is_anchor(view) and covers(place):
            views = all_carried(epilogue.views, view, place)
            return views and replace(epilogue, views=tuple(views))  # type: ignore[return-value]
    return None


def _feeds_a_reduction(flow: Flow, number: int) -> bool:
    (buffer, *others), form = flow[number].writes, flow[number].form
    reader = next(iter(flow.readers(buffer)), None)
    if others or reader is None or not is_map(form) or not flow.is_private(buffer, number, reader):
        return False
    return reduced_axes(flow[reader].form) is not None


def _merged(flow: Flow, earlier: int, later: int) -> Any:
    first, second = flow[earlier], flow[later]
    producer, consumer = first.form, second.form
    if not has_epilogue(producer) or producer.compute_type is not consumer.compute_type:
        return None
    # Memory that the two name through different buffers cannot be matched up.
    written = set(map(flow.memory, first.writes))
    if any(flow.memory(buffer) in written for buffer in second.reads - first.writes):
        return None
    producer = replace(producer, epilogue=producer.epilogue.map(lambda view: view.broadcast(view.shape)))
    if (epilogue := _aligned(producer, consumer)) is None:
        return None
    passed = {
        view: _passed_on(flow, value, view, producer.compute_type, consumer)
        for view, value in producer.epilogue.stores()
    }
    own = [
        (view, found if (found := passed[view]) is not None and found.op == "keep" else value)
        for view, value in producer.epilogue.stores()
    ]
    stores = substituted(epilogue.stores(), first.writes, passed)
    if stores is None:
        return None
    still_wanted = [store for store in own if not flow.is_private(store[0].buffer, earlier, later)]
    if still_wanted and reduced_axes(producer) is None and _feeds_a_reduction(flow, later):
        return None  # inlined there, it takes no store at all
    stores += still_wanted
    form = with_epilogue(producer, Epilogue.of(epilogue.shape, stores))
    if reduced_axes(consumer) is not None:
        form = replace(form, reduced=consumer.reduced)
    return form if _is_allowed(flow, form) else None


def _merge_up(flow: Flow, number: int) -> int | None:
    """Joins a nest with the latest of its producers that will have it, and gives the joint step's number."""
    step = flow[number]
    producers = {earlier for buffer in step.reads if (earlier := flow.producer(buffer, number)) is not None}
    for earlier in sorted(producers, reverse=True):
        first = flow[earlier]
        place = number if flow.can_cross(first, earlier, number) else earlier
        if (place == number or flow.can_cross(step, earlier, number)) and (form := _merged(flow, earlier, number)):
            flow.put(earlier + number - place, None)
            flow.put(place, Step.of(form, first.names + step.names))
            return place
    return None


def merge_steps(flow: Flow) -> None:
    for start, _ in flow:
        number: int | None = start
        while number is not None and has_epilogue(flow[number].form):
            while _inline_into(flow, number):
                pass
            number = _merge_up(flow, number) if isinstance(flow[number].form, Nest) else None
