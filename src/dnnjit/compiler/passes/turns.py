"""Layers whose intermediates outgrow the cache take the batch a few images at a time.

A depthwise layer then finds its input where the pointwise one before it left it, and the reverse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dnnjit.compiler.passes.flow import Flow, Step, in_buffer
from dnnjit.compiler.passes.indexing import is_anchor
from dnnjit.core.view import Buffer, View, ceil_div
from dnnjit.ir.windows import Convolution, Stencil

LARGE_SHARE, TURN_SHARE = 1 / 2, 1 / 8  # of the last cache: an intermediate that is cut, and each piece of it
MOST_TURNS = 32
SMALL_WEIGHTS = 1 << 14  # elements: larger ones that are not packed would be laid out again in every turn

_BATCH_AXES = {Convolution: 1, Stencil: 0}


def _images(form: Any) -> int:
    return int(form.epilogue.shape[_BATCH_AXES[type(form)]])


def _takes_turns(flow: Flow, number: int) -> bool:
    form = flow[number].form
    if type(form) not in _BATCH_AXES or len(form.epilogue.outputs) > 1 or _images(form) < 2:
        return False
    if isinstance(form, Stencil) and form.has_blocks:
        return False
    if form.w is not None and not form.w.buffer.constant and form.w.size > SMALL_WEIGHTS:
        return False
    out = form.epilogue.outputs[0]
    is_fresh = flow.writers(out.buffer) == {number} and min(flow.readers(out.buffer), default=number + 1) > number
    return is_fresh and is_anchor(out) and _by_image(form, out) and out.buffer not in flow.aliased


def _by_image(form: Any, view: View) -> bool:
    """Whether image i of the form touches only part i of the buffer."""
    axis = _BATCH_AXES[type(form)]
    part, (low, high) = view.strides[axis], view.at(axis, 0).bounds
    return part * _images(form) == view.buffer.nbytes and low >= 0 and high <= part


def _continues(chain: dict[Buffer, Step], step: Step, large: float) -> bool:
    """`chain` has its steps by what they write."""
    form = step.form
    reads = [view for view in (form.x, *form.epilogue.inputs) if view.buffer in chain]
    if not any(view.buffer.nbytes > large for view in reads) or (form.w is not None and form.w.buffer in chain):
        return False
    return all(_images(chain[view.buffer].form) == _images(form) and _by_image(form, view) for view in reads)


def _in_turns(flow: Flow, numbers: Sequence[int], room: float) -> Iterator[Step]:
    steps = [flow[number] for number in numbers]
    if len(steps) < 2:
        yield from steps
        return
    written, images = {buffer for step in steps for buffer in step.writes}, _images(steps[0].form)
    inner = {buffer for buffer in written - flow.external if flow.readers(buffer) <= set(numbers)}
    turns = min(images, MOST_TURNS, ceil_div(max(buffer.nbytes for buffer in written), int(room)))
    for turn in range(turns):
        start, stop = (images * n // turns for n in (turn, turn + 1))
        pieces = {buffer: Buffer(buffer.nbytes // images * (stop - start)) for buffer in inner}
        yield from (_for_images(step, start, stop - start, pieces) for step in steps)


def _for_images(step: Step, start: int, count: int, pieces: dict[Buffer, Buffer]) -> Step:
    form, axis = step.form, _BATCH_AXES[type(step.form)]

    def cut(view: View) -> View:
        if view.buffer in pieces:
            return in_buffer(view.slice(axis, 0, count), pieces[view.buffer])
        return view.slice(axis, start, count)

    return Step.of(replace(form, x=cut(form.x), epilogue=form.epilogue.map(cut)), step.names)


def take_turns(flow: Flow, cache_bytes: int) -> Iterator[Step]:
    """All the steps, in their final order."""
    numbers, chain = list[int](), dict[Buffer, Step]()
    for number, step in flow:
        is_layer = _takes_turns(flow, number)
        if not (is_layer and _continues(chain, step, LARGE_SHARE * cache_bytes)):
            yield from _in_turns(flow, numbers, TURN_SHARE * cache_bytes)
            numbers, chain = [], {}
        numbers.append(number)
        chain |= dict.fromkeys(step.writes, step) if is_layer else {}
    yield from _in_turns(flow, numbers, TURN_SHARE * cache_bytes)
