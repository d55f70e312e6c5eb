"""Rewrites forms over logical views as forms over the blocked memory itself.

A nest is cut into boxes of digits. In a windowed form, a block of channels is a channels-last image, and the blocks
become one more batch axis. An input whose blocks do not line up with the result's is gathered through a table. Only
where none of that applies is a logical view materialized: it is copied in before the form, and copied out after.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from dnnjit.core.view import Buffer, View
from dnnjit.expr.node import substitute
from dnnjit.ir.adjoints import WindowGather
from dnnjit.ir.blocked import is_logical_view
from dnnjit.ir.digits import Constant, Placed, Split, is_exact_in_f32
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged
from dnnjit.ir.families import Form, Nest, inputs_of
from dnnjit.ir.indexed import Indexed
from dnnjit.ir.nibbles import without_nibbles
from dnnjit.ir.windows import ChannelSums, Convolution, Interpolation, Stencil

LONGEST_REACH = 16  # of a window across the channels, whose every tap is written out


@dataclass
class Rewritten:
    forms: list[Form] = field(default_factory=list)
    bare: set[Buffer] = field(default_factory=set)  # the outputs whose padding these forms leave as it was


def _after(split: Split, epilogue: Epilogue, forms: Sequence[Form]) -> Rewritten:
    """The forms, after those that they wait for."""
    return Rewritten([*split.preparations, *forms], split.bare(len(epilogue.values)))


def _placed(views: Sequence[View], direct: Collection[Buffer]) -> list[Placed]:
    return [place for view in views if view.buffer in direct and (place := Placed.of(view))]


def _joined(nest: Nest, direct: Collection[Buffer]) -> Nest:
    """With an axis whole again that an operation has split in two, as group norm does the channels."""
    for place in _placed(nest.epilogue.views, direct):
        for first, *others in place.across_blocks().values():
            is_alike = (first in nest.reduced) == (first + 1 in nest.reduced)
            if others == [first + 1] and is_alike and (views := merged(nest.epilogue.views, first, first + 2)):
                reduced = tuple(axis - (axis > first) for axis in nest.reduced if axis != first + 1)
                return Nest(replace(nest.epilogue, views=tuple(views)), nest.compute_type, reduced)
    return nest


def _at_block(nest: Nest, direct: Collection[Buffer]) -> list[Nest]:
    """Where the result starts inside a block: the rest of that block, and then what follows."""
    for place in () if nest.reduced else _placed(nest.epilogue.outputs, direct):
        for axis, (own, *others) in place.across_blocks().items():
            head, extent = -place.origin[axis] % place.blocked.units(axis)[0], nest.epilogue.shape[own]
            if 0 < head < extent and not others and place.moves[own][1] == 1:
                runs = (0, head), (head, extent - head)
                parts = [[view.slice(own, *run) for view in nest.epilogue.views] for run in runs]
                return [Nest(replace(nest.epilogue, views=tuple(views)), nest.compute_type) for views in parts]
    return [nest]


def _nest(nest: Nest, direct: Collection[Buffer], constant: Constant) -> Rewritten | None:
    epilogue = nest.epilogue
    if (split := Split.of(epilogue.views, direct)) is None:
        return None
    split = split.through_padding(epilogue, range(len(epilogue.shape)))
    if any(len(split.spans(axis)) != 1 for axis in nest.reduced):
        return None
    reduced, boxes = split.new_axes(nest.reduced), split.boxes(epilogue, constant, nest.reduced)
    return _after(split, epilogue, [Nest(box, nest.compute_type, reduced) for box, _ in boxes])


def _table(place: Placed, constant: Constant) -> tuple[View, View]:
    """A view that lacks the axes which leave a block, and how many elements further on they put each element."""
    view, blocked, crossed = place.view, place.blocked, place.across_blocks()
    grid, offsets = np.indices(view.shape, np.int64, sparse=True), np.zeros([1] * view.rank, np.int64)
    for axis, axes in crossed.items():
        index = place.origin[axis] + sum(grid[own] * place.moves[own][1] for own in axes)
        offsets = offsets + blocked.offset(axis, index)
    origin = tuple(0 if axis in crossed else index for axis, index in enumerate(place.origin))
    rest = Placed(view, origin, {own: move for own, move in place.moves.items() if move[0] not in crossed})
    source = rest.box([(0, (n,)) for n in view.shape], [(n,) for n in view.shape])
    return source, constant(offsets // view.dtype.size).broadcast(view.shape)


def _gather(nest: Nest, direct: Collection[Buffer], constant: Constant) -> Rewritten | None:
    """For one input that is shuffled, or shifted against the result's blocks."""
    astray = [place for place in _placed(nest.epilogue.inputs, direct) if not place.is_aligned]
    if nest.reduced or len(astray) != 1:
        return None
    view, physical = astray[0].view, astray[0].blocked.physical
    stores = [(out, substitute(value, load(view), RESULT)) for out, value in nest.epilogue.stores()]
    epilogue = Epilogue.of(view.shape, stores)
    if any(other.buffer is view.buffer for other in epilogue.views):
        return None
    with_table = replace(epilogue, views=(*epilogue.views, *_table(astray[0], constant)))
    *views, source, indices = _joined(Nest(with_table, nest.compute_type), direct).epilogue.views
    epilogue = replace(epilogue, views=tuple(views))
    if (split := Split.of([*views, source, indices], direct)) is None:
        return None
    split = split.through_padding(epilogue, range(len(epilogue.shape))) if is_exact_in_f32(view.dtype) else split
    extent = 1 + sum((n - 1) * stride for n, stride in zip(physical.shape, physical.strides)) // view.dtype.size
    forms: list[Form] = [
        Indexed(source, indices, (view.dtype.size, *[0] * len(box.views)), extent, box, nest.compute_type, False)
        for box, (source, indices) in split.boxes(epilogue, constant)
    ]
    return _after(split, epilogue, forms)


def _nests(nest: Nest, direct: Collection[Buffer], constant: Constant) -> Rewritten | None:
    result = Rewritten()
    for part in _at_block(_joined(nest, direct), direct):
        if (rewritten := _nest(part, direct, constant) or _gather(part, direct, constant)) is None:
            return None
        result.forms += rewritten.forms
        result.bare |= rewritten.bare
    return result


def _depthwise(form: Convolution) -> Stencil | None:
    """One filter for each channel, on floats."""
    if form.w.shape[-2:] != (1, 1) or not form.w.size or not (form.x.dtype.is_float and form.w.dtype.is_float):
        return None

    def channels_last(view: View) -> View:
        return view.at(-1, 0).move(0, -1)

    x, w, epilogue = channels_last(form.x), channels_last(form.w), form.epilogue.map(channels_last)
    return Stencil(x, form.windows, epilogue, form.compute_type, "weighted", w) if x.shape[-1] > 1 else None


def _in_batch(views: Sequence[View], is_uniform: bool) -> list[View]:
    """With the blocks as more images where all are treated alike and the strides allow, or else as a first axis."""
    as_images = merged([view.move(-2, 1) for view in views], 0, 2) if is_uniform else None
    return as_images or [view.move(-2, 0) for view in views]


def _windowed(
    form: Stencil | Interpolation | WindowGather, direct: Collection[Buffer], constant: Constant
) -> Rewritten | None:
    epilogue, channels, w = form.epilogue, form.x.rank - 1, form.w if isinstance(form, Stencil) else None
    names = ["x", "routes"] if isinstance(form, WindowGather) and form.routes else ["x"]
    split = Split.of([*epilogue.views, *(getattr(form, name) for name in names)], direct)
    if split is None or len(split.new_axes(range(channels))) > channels or len(split.units[channels]) > 2:
        return None
    if w and w.buffer in direct:
        return None
    split = split if w else split.through_padding(epilogue, [channels])

    forms: list[Form] = []
    for (start, counts), (box, operands) in zip(split.spans(channels), split.boxes(epilogue, constant)):
        views = [*operands, *box.views]
        weights = w and w.slice(-1, start, prod(counts))
        if len(counts) > 1:
            views = _in_batch(views, is_uniform=not w or counts[0] == 1)
            weights = weights.split(-1, *counts).move(-2, 0) if weights and counts[0] > 1 else weights
        changes: dict[str, Any] = dict(zip(names, views)) | ({"w": weights} if weights else {})
        forms.append(replace(form, epilogue=replace(box, views=tuple(views[len(names) :])), **changes))
    return _after(split, epilogue, forms)


def _across_channels(form: Stencil, direct: Collection[Buffer], constant: Constant) -> Rewritten | None:
    """LRN's window, which has the axes (image, channel, pixel)."""
    shape, (window, *others), reach = next(iter(direct)).blocked.desc.shape, form.windows, form.windows[0].before
    is_centred = window.is_centred and reach <= LONGEST_REACH
    if others or not is_centred or form.kind not in ("sum", "squares") or len(shape) < 3:
        return None
    if not form.x.shape == form.epilogue.shape == (*shape[:2], prod(shape[2:])):
        return None
    epilogue = form.epilogue.map(lambda view: view.split(2, *shape[2:]))
    split = Split.of([*epilogue.views, form.x.split(2, *shape[2:])], direct)
    if split is None or any(len(units) > 1 + (axis == 1) for axis, units in enumerate(split.units)):
        return None
    split, block = split.through_padding(epilogue, [1]), split.units[1][0]
    if len(split.spans(1)) > 1 or block.bit_count() > 1 or 1 < block < reach:
        return None
    ((box, (x,)),) = split.boxes(epilogue, constant)
    views = [(view if block > 1 else view.insert(1)).move(2, -1) for view in (x, *box.views)]
    if any(view.shape[-1] > 1 and view.strides[-1] not in (0, view.dtype.size) for view in views):
        return None
    x, *views = [view.move(1, -3) for view in merged(views, 2, len(shape)) or views]
    sums = ChannelSums(x, shape[1], reach, form.kind == "squares", replace(box, views=tuple(views)), form.compute_type)
    return _after(split, epilogue, [sums])


def _rewritten(form: Form, direct: Collection[Buffer], constant: Constant) -> Rewritten | None:
    """The form on the memory of the `direct` logical views, if it can be."""
    form = _depthwise(form) or form if isinstance(form, Convolution) else form
    if isinstance(form, Nest):
        return _nests(form, direct, constant)
    if isinstance(form, Stencil) and (across := _across_channels(form, direct, constant)):
        return across
    return _windowed(form, direct, constant) if isinstance(form, Stencil | Interpolation | WindowGather) else None


def _logical_buffers(views: Sequence[View]) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in views if is_logical_view(view)))


def _most_direct(form: Form, copied: Collection[Buffer], constant: Constant) -> tuple[Rewritten, list[Buffer]]:
    """The form on as much blocked memory as it can use directly, and the logical views that it still needs."""
    used = _logical_buffers([*form.epilogue.views, *form.operands])
    direct: list[Buffer] = [buffer for buffer in used if buffer not in copied]
    if direct and (best := _rewritten(form, direct, constant)):
        return best, [buffer for buffer in used if buffer in copied]
    best, chosen = Rewritten([form]), list[Buffer]()
    for buffer in direct:
        if rewritten := _rewritten(form, [*chosen, buffer], constant):
            best, chosen = rewritten, [*chosen, buffer]
    return best, [buffer for buffer in used if buffer not in chosen]


def _exchange(buffer: Buffer, inward: bool, constant: Constant) -> list[Form]:
    """Copies between a materialized logical view and its blocked memory."""
    blocked = buffer.blocked.logical_view()
    pair = blocked, replace(blocked, buffer=buffer)
    copy = _nest(Nest.copy(*(pair if inward else pair[::-1])), [blocked.buffer], constant)
    return copy.forms if copy else []  # an empty tensor has none


def _on_blocked_memory(forms: Sequence[Form], constant: Constant) -> Iterator[Form]:
    forms = [form for form in forms if form.epilogue.outputs[0].size]
    written = _logical_buffers([view for form in forms for view in form.epilogue.outputs])
    copied: set[Buffer] = set()  # a logical view that is written is materialized for all of the forms, or for none
    while True:
        plans = [_most_direct(form, copied, constant) for form in forms]
        if not (more := {buffer for _, used in plans for buffer in used if buffer in written} - copied):
            break
        copied |= more
    current: set[Buffer] = set()
    for form, (rewritten, used) in zip(forms, plans):
        for buffer in _logical_buffers(inputs_of(form)):
            if buffer in used and buffer not in current:
                yield from _exchange(buffer, True, constant)
        current.update(used)
        yield from rewritten.forms
    bare = copied.union(*(rewritten.bare for rewritten, _ in plans))
    for buffer in written:
        yield from _exchange(buffer, False, constant) if buffer in copied else ()
        yield from buffer.blocked.zero_padding() if buffer in bare else ()


def without_logical_views(forms: Sequence[Form], constant: Constant) -> list[Form]:
    """The forms on physical memory. `constant` gives the view of a table that the program carries."""
    if any(is_logical_view(view) for form in forms for view in (*form.operands, *form.epilogue.views)):
        forms = list(_on_blocked_memory(forms, constant))
    return without_nibbles(forms)
