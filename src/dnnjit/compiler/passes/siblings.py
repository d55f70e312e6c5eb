"""Products of one input with several constant weights become one product with the weights side by side."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from dnnjit.compiler.passes.flow import Flow, Step, has_epilogue
from dnnjit.compiler.passes.indexing import carried, is_anchor
from dnnjit.core.view import View
from dnnjit.ir.families import Contraction, Nest
from dnnjit.ir.indexed import Indexed


def _columns(form: Contraction) -> tuple[View, ...]:
    """The operands that have a part for each column of the result."""
    return form.b, *form.scales, *form.epilogue.inputs


def _family(flow: Flow, number: int) -> Hashable:
    """The same for products that can be joined, and None for one that cannot be."""
    form = flow[number].form
    if not isinstance(form, Contraction) or form.ends or len(form.epilogue.outputs) > 1 or not form.a.size:
        return None
    out, columns = form.epilogue.outputs[0], _columns(form)
    if out.buffer in flow.external or len(flow.writers(out.buffer)) > 1 or not is_anchor(out):
        return None
    if out.strides[-1] != out.dtype.size or not all(view.buffer.constant for view in columns):
        return None
    parts = tuple((view.dtype, view.distinct(view.rank - 1).shape[:-1]) for view in columns)
    rest = replace(form, b=form.a, scales=(), epilogue=replace(form.epilogue, views=()))
    return rest, repr(form.epilogue.numbers), out.dtype, parts, flow.producer(form.a.buffer, number)


def _side_by_side(views: Sequence[View]) -> tuple[View, list[View]]:
    """A fresh buffer with the columns of them all, and the part of it for each."""
    starts = list(accumulate((view.shape[-1] for view in views), initial=0))
    joined = View.dense((*views[0].shape[:-1], starts[-1]), views[0].dtype)
    return joined, [joined.slice(-1, start, view.shape[-1]) for start, view in zip(starts, views)]


def _readers_moved(flow: Flow, old: Sequence[View], new: Sequence[View]) -> dict[int, Step] | None:
    """The steps that read the old results, reading the new ones. None unless all of them can."""
    moves, lost = {anchor.buffer: (place, anchor) for anchor, place in zip(old, new)}, list[View]()

    def moved(view: View) -> View:
        if view.buffer not in moves:
            return view
        place, anchor = moves[view.buffer]
        found = carried(place, anchor, view) if view.dtype is anchor.dtype else None
        if found is None:
            lost.append(view)
        return found or view

    readers = {number: flow[number] for buffer in moves for number in flow.readers(buffer)}
    for form in (step.form for step in readers.values()):
        # An indexed view reaches further than its strides tell.
        if not (form.scatters if isinstance(form, Indexed) else has_epilogue(form)):
            return None
    readers = {number: step.changed(moved) for number, step in readers.items()}
    return None if lost else readers


def _join(flow: Flow, numbers: Sequence[int]) -> Iterator[Step]:
    """Puts the joint product in the place of the first, and gives the copies that make its constants."""
    forms, names = [flow[n].form for n in numbers], tuple(name for n in numbers for name in flow[n].names)
    old = [form.epilogue.outputs[0] for form in forms]
    out, parts = _side_by_side(old)
    if (readers := _readers_moved(flow, old, parts)) is None:
        return
    columns = []
    for views in zip(*map(_columns, forms)):
        sources = [view.distinct(view.rank - 1) for view in views]
        joined, places = _side_by_side(sources)
        yield from (Step.of(Nest.copy(*pair), names) for pair in zip(sources, places))
        columns.append(joined.broadcast((*views[0].shape[:-1], out.shape[-1])))
    (b, *rest), count = columns, len(forms[0].scales)
    form = replace(
        forms[0], b=b, scales=tuple(rest[:count]), epilogue=replace(forms[0].epilogue, views=(out, *rest[count:]))
    )
    for number, step in {**readers, **dict.fromkeys(numbers), numbers[0]: Step.of(form, names)}.items():
        flow.put(number, step)


def join_siblings(flow: Flow) -> list[Step]:
    """Gives steps that must come before all others. They read only constants."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    for number, _ in flow:
        families[_family(flow, number)].append(number)
    families.pop(None, None)
    return [step for numbers in families.values() if len(numbers) > 1 for step in _join(flow, numbers)]
