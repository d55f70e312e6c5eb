"""Cache tiling across steps: a chain of steps runs one tile at a time, so that what they share stays in the cache.

A chain is a run of steps of one family with the same outer axes: images for convolutions and stencils, and rows for
matrix products and maps. A buffer that only the chain uses shrinks to one tile, which also bounds the workspace. There
are two sweeps. The first joins the steps of one operation, through its temporaries. The second joins a network's
windowed layers, and maps that write interleaved parts of one result, as a concatenation does.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod

from dnnjit.compiler.passes.flow import Flow, Step, in_buffer
from dnnjit.core.view import Buffer, Shape, View, ceil_div
from dnnjit.ir.families import Contraction, Form, Nest, inputs_of
from dnnjit.ir.windows import Convolution, Stencil
from dnnjit.machine.model import MachineModel

MOST_CACHE = 32 << 20  # A larger L3 counts as this, so that the workspace has a bound on every machine.
# Shares of L3. A buffer above the first is tiled, and a tile has the second. Each tile of a matrix product reads all
# the weights again, so it is as large as the first allows.
LARGE_SHARE, TILE_SHARE = 1 / 2, 1 / 8
INTERLEAVED_SHARE = 1 / 4  # The share above which a result that maps write in interleaved parts is tiled.
SHORT_ROW = 1024  # Bytes. The parts of a longer row share too few cache lines to gain from tiling.
LEAST_PRODUCT_ROWS = 512  # Fewer rows in a tile would not repay reading the weights.
LEAST_IMAGE_ROWS = 8  # Neighbouring tiles of one image both compute the halo between them.
MOST_TILES, MOST_STEPS = 128, 2048  # Each step of each tile is planned by itself, so beyond these the tiles grow.
SMALL_WEIGHTS = 1 << 14  # Elements. Larger weights that are not packed would be packed again for every tile.

Span = tuple[int, int]  # The start and the count along one axis.
Digits = tuple[tuple[int, int], ...]  # The extent and the stride of each outer axis.


def _outer_axes(form: Form) -> Shape:
    """The axes of its result along which a form can be cut."""
    out = form.epilogue.outputs[0]
    if not out.size:
        return ()
    if isinstance(form, Convolution):
        return (1,)
    if isinstance(form, Stencil) and not form.has_blocks:
        return (0,)
    if isinstance(form, Contraction) and form.ends is None:
        return tuple(range(out.rank - 1))
    if isinstance(form, Nest) and not form.reduced:  # Those along which other maps fill the gaps in short rows.
        steps = {axis: out.strides[axis] for axis in range(out.rank) if out.shape[axis] > 1}
        axes = tuple(axis for axis, step in steps.items() if step > prod(out.shape[axis + 1 :]) * out.dtype.size)
        return axes if axes and steps[axes[-1]] <= SHORT_ROW else ()
    return ()


def _extents(form: Form) -> Shape:
    return tuple(form.epilogue.shape[axis] for axis in _outer_axes(form))


def _weights(form: Form) -> tuple[View, ...]:
    """The operands that every tile reads whole. The first operand is cut with the result."""
    return form.operands[1:]


def _digits(view: View, axes: Shape) -> Digits | None:
    """None unless the index along each axis is a digit of the address, into which no other axis carries.

    Where two views of a buffer have the same digits, a tile of one touches only the same tile of the other.
    """
    moving = [(axis, n, stride) for axis, (n, stride) in enumerate(zip(view.shape, view.strides)) if n > 1]
    for axis, n, stride in moving:
        if axis in axes:
            if stride <= 0:
                return None
            inner = [(m, step) for other, m, step in moving if other != axis and step % (n * stride)]
            within = replace(view, offset=view.offset % (n * stride))
            low, high = within.restride([m for m, _ in inner], [step for _, step in inner]).bounds
            if low < 0 or high > stride:
                return None
    return tuple((view.shape[axis], view.strides[axis] * (view.shape[axis] > 1)) for axis in axes)


def _shrunk(view: View, axes: Shape, spans: Sequence[Span]) -> View:
    """A view that has `_digits`, in a buffer that holds one tile. The tile lies as it did in the whole."""
    for axis, (_, count) in zip(axes, spans):
        if (n := view.shape[axis]) > 1:
            whole, part = n * view.strides[axis], max(count, 1) * view.strides[axis]
            strides = tuple(step if step % whole else step // whole * part for step in view.strides)
            view = replace(view, strides=strides, offset=view.offset // whole * part + view.offset % whole)
        view = view.slice(axis, 0, count)
    return view


def _tiles(extents: Shape, most: int) -> Iterator[list[Span]]:
    """Near-equal tiles of at most so many indices. Each has a span for as many of the first axes as it cuts."""
    if prod(extents) <= most:
        yield []
        return
    parts = ceil_div(extents[0], max(most // prod(extents[1:]), 1))
    for part in range(parts):
        start, stop = (extents[0] * n // parts for n in (part, part + 1))
        yield from ([(start, stop - start), *inner] for inner in _tiles(extents[1:], most))


class _Chain:
    """Steps that may run tile by tile. With `temporaries`, it is joined through those, and may copy its inputs."""

    def __init__(self, flow: Flow, cache: int, temporaries: Collection[Buffer]) -> None:
        self.flow, self.cache, self.temporaries = flow, cache, temporaries
        self.numbers: list[int] = []
        self.written: dict[Buffer, tuple[Buffer, Digits | None]] = {}  # By `Flow.memory`.
        self.inputs: set[Buffer] = set()  # The memory that it reads before it writes any.
        self.overwritten: set[Buffer] = set()  # That which a later step of the chain writes.
        self.largest = 0  # The bytes of the largest result.

    def add(self, number: int) -> None:
        form, memory = self.flow[number].form, self.flow.memory
        outputs = form.epilogue.outputs
        self.overwritten |= self.inputs & {memory(view.buffer) for view in outputs}
        self.inputs |= {memory(view.buffer) for view in inputs_of(form) if view not in outputs} - self.written.keys()
        for view in outputs:
            self.written[memory(view.buffer)] = view.buffer, _digits(view, _outer_axes(form))
        self.largest = max(self.largest, *(_bytes(form, view) for view in outputs))
        self.numbers.append(number)

    def takes(self, step: Step) -> bool:
        """Whether a step gains from joining, and each of its tiles depends only on the same tile of the others."""
        if not self.numbers or not (extents := _extents(step.form)):
            return False
        first, form, memory = self.flow[self.numbers[0]].form, step.form, self.flow.memory
        is_same_family = type(first) is type(form) or {type(first), type(form)} == {Convolution, Stencil}
        if not is_same_family or extents != _extents(first) or not self._gains(first, form):
            return False
        if any(memory(view.buffer) in self.written for view in _weights(form)):
            return False
        if not self.temporaries and any(memory(buffer) in self.inputs for buffer in step.writes):
            return False
        shared = [view for view in (*form.operands, *form.epilogue.views) if memory(view.buffer) in self.written]
        found = [(view.buffer, _digits(view, _outer_axes(form))) for view in shared]
        return all(digits and self.written[memory(buffer)] == (buffer, digits) for buffer, digits in found)

    def _gains(self, first: Form, form: Form) -> bool:
        if isinstance(form, Nest):
            out = form.epilogue.outputs[0]
            is_large = _bytes(form, out) > INTERLEAVED_SHARE * self.cache
            return is_large and not self.temporaries and self.flow.memory(out.buffer) in self.written
        links = {view.buffer for view in inputs_of(form) if self.flow.memory(view.buffer) in self.written}
        large = [buffer for buffer in links if buffer.nbytes > LARGE_SHARE * self.cache]
        if self.temporaries:
            return any(buffer in self.temporaries for buffer in large)
        are_cheap = all(w.buffer.constant or w.size <= SMALL_WEIGHTS for w in (*_weights(first), *_weights(form)))
        return bool(large) and are_cheap and not isinstance(form, Contraction)

    def lets_pass(self, number: int) -> bool:
        """Whether a step may go before the chain, which waits for a later one. So weights are converted only once."""
        own = [buffer for buffer in self.written if buffer in self.temporaries]
        large = [buffer for buffer in own if buffer.nbytes > LARGE_SHARE * self.cache]
        if not any(reader > number for buffer in large for reader in self.flow.readers(buffer)):
            return False
        reads, writes = ({*map(self.flow.memory, each)} for each in (self.flow[number].reads, self.flow[number].writes))
        return self.written.keys().isdisjoint(reads | writes) and self.inputs.isdisjoint(writes)

    def steps(self) -> Iterator[Step]:
        steps = [self.flow[number] for number in self.numbers]
        if len(steps) < 2:
            yield from steps
            return
        inner, last = self._inner(), steps[-1].form
        axes, extents, share, least = _outer_axes(last), _extents(last), TILE_SHARE, 1
        if isinstance(last, Contraction):
            share, least = LARGE_SHARE, LEAST_PRODUCT_ROWS
        elif self.temporaries and _has_halos([step.form for step in steps], inner):
            extents, least = (*extents, last.epilogue.shape[2]), min(LEAST_IMAGE_ROWS, last.epilogue.shape[2])
        fitting = int(prod(extents) * share * self.cache / self.largest)
        most = max(least, fitting, ceil_div(prod(extents), max(1, min(MOST_TILES, MOST_STEPS // len(steps)))))
        if most < prod(extents) and self.overwritten:
            copies, steps = self._reading_copies(steps)
            yield from copies
        for spans in _tiles(extents, most):
            yield from _tile(steps, spans, inner, len(spans) > len(axes)) if spans else steps

    def _inner(self) -> dict[Buffer, Digits]:
        """The buffers that no other step uses."""
        flow, numbers = self.flow, set(self.numbers)
        return {
            buffer: digits
            for buffer, digits in self.written.values()
            if digits and buffer not in flow.external and flow.readers(buffer) | flow.writers(buffer) <= numbers
            if buffer.nbytes and not any(buffer.nbytes % (n * stride) for n, stride in digits if stride)
            if flow.memory(buffer) not in self.inputs
        }

    def _reading_copies(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """One tile's result may overwrite what a later tile reads, as in an in-place call, so that is copied first."""
        copies, changed, at_risk = dict[View, View](), list[Step](), set(self.overwritten)

        def source(view: View) -> View:
            if self.flow.memory(view.buffer) not in at_risk:
                return view
            room = View.dense(view.distinct().shape, view.dtype, view.order)
            return copies.setdefault(view.distinct(), room).broadcast(view.shape)

        for step in steps:
            at_risk -= {*map(self.flow.memory, step.writes)}
            changed.append(step.changed(source))
        return [Step.of(Nest.copy(view, copy), steps[0].names) for view, copy in copies.items()], changed


def _bytes(form: Form, out: View) -> int:
    """Of a result, with the gaps that a map leaves for the other parts."""
    axes = _outer_axes(form) if isinstance(form, Nest) else ()
    return prod(_extents(form)) * abs(out.strides[axes[-1]]) if axes else out.size * out.dtype.size


def _has_halos(forms: Sequence[Form], inner: Collection[Buffer]) -> bool:
    """Whether they are convolutions that each feed only the next one's windows, so that an image can be cut in rows."""
    for writer, reader in pairwise(forms):
        if not (isinstance(writer, Convolution) and isinstance(reader, Convolution)):
            return False
        middle, *others = writer.epilogue.outputs
        is_private = middle.buffer in inner and not any(view.buffer in inner for view in reader.epilogue.inputs)
        if others or not is_private or reader.x.buffer is not middle.buffer:
            return False
        if not (digits := _digits(middle, (1, 2))) or digits != _digits(reader.x, (1, 2)):
            return False
    return not any(view.buffer in inner for view in forms[-1].epilogue.outputs)


def _tile(steps: Sequence[Step], spans: Sequence[Span], inner: Collection[Buffer], halos: bool) -> list[Step]:
    """Every step, for one tile. With `halos`, the last span is rows, and a step computes those that the next reads."""
    pieces: dict[Buffer, Buffer] = {}

    def cut(view: View, axes: Shape, spans: Sequence[Span]) -> View:
        if view.buffer in inner:
            whole = prod(view.shape[axis] for axis, _ in zip(axes, spans))
            piece = Buffer(view.buffer.nbytes * prod(count for _, count in spans) // whole)
            return in_buffer(_shrunk(view, axes, spans), pieces.setdefault(view.buffer, piece))
        for axis, span in zip(axes, spans):
            view = view.slice(axis, *span)
        return view

    tiled = []
    for step in reversed(steps):
        form, axes = step.form, (1, 2) if halos else _outer_axes(step.form)
        form = replace(form, epilogue=form.epilogue.map(partial(cut, axes=axes, spans=spans)))
        if isinstance(form, Contraction):
            b, *scales = (cut(view, axes[:-1], spans) for view in _weights(form))
            form = replace(form, a=cut(form.a, axes, spans), b=b, scales=tuple(scales))
        elif isinstance(form, Convolution) and halos:
            (images, (row, rows)), (window, *others), height = spans, form.windows, form.x.shape[2]
            top = row * window.stride - window.before
            low, high = (min(max(edge, 0), height) for edge in (top, top + window.span(rows)))
            low, high = (low, high) if form.x.buffer in inner else (0, height)
            spans = [images, (low, high - low)]
            form = replace(form, x=cut(form.x, axes, spans), windows=(window._replace(before=low - top), *others))
        elif isinstance(form, Convolution | Stencil):
            form = replace(form, x=cut(form.x, axes, spans))
        tiled.append(Step.of(form, step.names))
    return tiled[::-1]


def _sweep(flow: Flow, cache: int, temporaries: Collection[Buffer]) -> Iterator[Step]:
    chain = _Chain(flow, cache, temporaries)
    for number, step in flow:
        if not chain.takes(step):
            if chain.lets_pass(number):
                yield step
                continue
            yield from chain.steps()
            chain = _Chain(flow, cache, temporaries)
        chain.add(number)
    yield from chain.steps()


def tiled(
    steps: list[Step],
    external: Collection[Buffer],
    aliases: Mapping[Buffer, Buffer],
    temporaries: Collection[Buffer],
    model: MachineModel,
) -> list[Step]:
    """The steps in their final order. The `temporaries` are the buffers that lie inside one operation."""
    cache = min(model.l3.size, MOST_CACHE)
    results = (_bytes(step.form, view) for step in steps for view in step.form.epilogue.outputs)
    if len(steps) < 2 or max(results) <= min(LARGE_SHARE, INTERLEAVED_SHARE) * cache:
        return steps
    for links in (temporaries, ()) if temporaries else [()]:
        steps = list(_sweep(Flow(steps, set(external), aliases), cache, links))
    return steps
