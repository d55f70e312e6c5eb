"""How a windowed kernel's output is split into cache blocks, and how a block's input is packed into scratch.

A cache block spans the batch and the spatial axes. Its size is set by the cache, so scratch does not grow with the
image.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import Run, is_, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.ir.windows import Window
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, constant, runtime, specialized
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

MOST_IMBALANCE = 1.08  # the slowest thread's work over the mean
ROW_PREFERENCE = 4  # a cache block is kept this many times longer along the last axis, where memory is contiguous


@dataclass(frozen=True)
class CacheBlock:
    number: Int
    share: Int  # which share of the output channels
    group: Int
    starts: Sequence[Int]
    stops: Sequence[Int]

    @property
    def counts(self) -> list[Int]:
        return [stop - start for start, stop in zip(self.starts, self.stops)]


@dataclass(frozen=True, kw_only=True)
class CacheBlocks(Spec):
    """Each axis's `units` are split into near-equal `parts`. The kernel decides what a unit is: a pixel, or a tile."""

    units: tuple[Int, ...]
    parts: tuple[Int, ...]
    groups: Int
    shares: Int
    count: Int
    tasks: Int

    def each(self, k: Kernel, task: Value) -> Iterator[CacheBlock]:
        for number in k.loop(*share(task, self.tasks, self.count)):
            yield self.block(k, number)

    def block(self, k: Kernel, number: Int) -> CacheBlock:
        part, *index, group = k.digits(number, [self.shares, *self.parts, self.groups])
        starts, stops = zip(*map(share, index, self.parts, self.units))
        return CacheBlock(number, 0 if is_(self.shares, 1) else part, group, starts, stops)


@dataclass(frozen=True)
class ImageCut:
    """`CacheBlocks` while a planner chooses them, in plain integers."""

    units: tuple[int, ...]
    parts: tuple[int, ...]

    @property
    def sizes(self) -> list[int]:
        """The units of the largest cache block, along each axis."""
        return [ceil_div(n, parts) for n, parts in zip(self.units, self.parts)]

    @property
    def count(self) -> int:
        return prod(self.parts)

    def divided(self, axis: int, parts: int) -> "ImageCut":
        changed = list(self.parts)
        changed[axis] = min(parts, self.units[axis])
        return ImageCut(self.units, tuple(changed))

    def finer(self, lengths: Sequence[float]) -> "ImageCut | None":
        """The next finer partition: fewer images first, then a shorter longest side.

        A unit is `lengths` pixels long.
        """
        sizes, last = self.sizes, len(self.units) - 1
        axes = [axis for axis, size in enumerate(sizes) if size > 1]
        if not axes:
            return None
        axis = axes[0] and max(axes, key=lambda a: sizes[a] * lengths[a] / (ROW_PREFERENCE if a == last else 1))
        return self.divided(axis, ceil_div(self.units[axis], max(1, min(sizes[axis] - 1, sizes[axis] * 7 // 8))))

    def until(self, lengths: Sequence[float], done: Callable[["ImageCut"], bool]) -> "ImageCut":
        cut = self
        while not done(cut) and (finer := cut.finer(lengths)):
            cut = finer
        return cut

    def imbalance(self, team: int, repeats: int = 1) -> float:
        """The slowest thread's work over the mean, where each cache block comes `repeats` times."""
        count = self.count * repeats
        largest = prod(self.sizes) * self.count / prod(self.units)
        return float(team * (ceil_div(count, team) - 1 + largest) / count)

    def shared(self, schedule: Schedule, lengths: Sequence[float], cycles: float, repeats: int = 1) -> "ImageCut":
        """A partition that is fine enough to keep the team evenly busy."""
        team, wanted = schedule.team(cycles), schedule.tasks(cycles, prod(self.units) * repeats)
        return self.until(
            lengths,
            lambda c: team == 1 or (2 * c.count * repeats >= wanted and c.imbalance(team, repeats) < MOST_IMBALANCE),
        )

    def blocks(self, schedule: Schedule, cycles: float, groups: int = 1, shares: int = 1) -> tuple[CacheBlocks, int]:
        """The spec for a kernel, and its number of tasks."""
        count = self.count * groups * shares
        tasks = 1 if schedule.team(cycles) == 1 else count if count < 64 * schedule.threads else 32 * schedule.threads
        spec = CacheBlocks(
            units=tuple(map(runtime, self.units)),
            parts=tuple(map(runtime, self.parts)),
            groups=runtime(groups) if groups > 1 else 1,
            shares=runtime(shares),
            count=runtime(count),
            tasks=runtime(tasks),
        )
        return spec, tasks


def whole(units: Sequence[int]) -> ImageCut:
    return ImageCut(tuple(units), (1,) * len(units))


def packed_input(sizes: Sequence[int], windows: Sequence[Window], channels: int, compute_type: DType) -> View:
    """The dense input of a cache block, whose `sizes` count images and outputs."""
    return View.dense([sizes[0], *(w.span(n) for w, n in zip(windows, sizes[1:])), channels], compute_type)


def packed_size(packed: View | None) -> int:
    """The scratch that a packed input takes: whole lines, and one more for the padding that runs past its end."""
    return int(round_up(packed.buffer.nbytes, LINE)) + LINE if packed else 0


def is_inside(places: Iterable[Int], extents: Sequence[Int]) -> Value | bool:
    """Whether an input position lies in the image, and not in its padding."""
    inside: Value | bool = True
    for place, extent in zip(places, extents):
        inside = (place >= 0) & (place < extent) & inside
    return inside


@dataclass(frozen=True, kw_only=True)
class Source(Spec):
    """A windowed kernel's input, with axes (group, image, spatial..., channel), and how it is packed."""

    x: Ref
    extents: tuple[Int, ...]
    windows: tuple[Window, ...]  # with `before` taken out
    before: tuple[Int, ...]
    channels: int
    packed: tuple[Int, ...] | None  # the strides of the packed input in scratch; None where x is read in place
    padding: float | None  # the padding's value; None where the kernel never reads it

    @staticmethod
    def of(x: View, windows: Sequence[Window], packed: View | None, padding: float | None = 0) -> "Source":
        x = x.restride(x.shape, (*x.strides[:-1], x.dtype.size)) if x.shape[-1] == 1 else x
        ref = Ref.of(x, 2)
        # The stride between dense pixels depends only on the channels, so it is a constant.
        if x.strides[-1] == x.dtype.size:
            dense = x.strides[-2] == x.shape[-1] * x.dtype.size
            pixel = (constant if dense else specialized)(x.strides[-2])
            ref = Ref(ref.address, ref.dtype, (*ref.strides[:-2], pixel, x.dtype.size))
        return Source(
            x=ref,
            extents=tuple(map(runtime, x.shape[2:-1])),
            windows=tuple(w._replace(before=0) for w in windows),
            before=tuple(runtime(w.before) for w in windows),
            channels=x.shape[-1],
            packed=None
            if packed is None
            else (runtime(packed.strides[0]), *map(specialized, packed.strides[1:-2]), *packed.strides[-2:]),
            padding=padding,
        )

    @property
    def skips(self) -> bool:
        return any(w.skips for w in self.windows)

    def origin(self, starts: Sequence[Int]) -> list[Int]:
        """The input position of the first tap of an output position."""
        return [start * w.stride - before for start, w, before in zip(starts, self.windows, self.before)]

    def row(self, x: Ref, index: Sequence[Int]) -> Ref:
        """One image of `fetch`'s result, from the first tap of the row of outputs at `index`."""
        return x.moved(*(i * w.stride for i, w in zip(index, self.windows)), 0, 0)

    def valid_taps(self, k: Kernel, position: Sequence[Int]) -> list[tuple[Int, Int]]:
        """For each axis that an output's `position` has, the range of the taps that are not padding."""
        return [
            (ceil_div(k.max(0 - start, 0), w.dilation), k.min(ceil_div(k.max(extent - start, 0), w.dilation), w.taps))
            for start, extent, w in zip(self.origin(position), self.extents, self.windows)
        ]

    def fetch(self, v: Vectors, group: Int, starts: Sequence[Int], counts: Sequence[Int], scratch: Value) -> Ref:
        """Packs the input of `counts` images and outputs from `starts` on, if need be.

        The origin is their first tap.
        """
        k, origin = v.k, self.origin(starts[1:])
        x = self.x.at(group).moved(starts[0], *origin, 0)
        if self.packed is None:
            return x
        packed, spans = Ref(scratch, v.compute_type, self.packed), [w.span(n) for w, n in zip(self.windows, counts[1:])]
        left = k.clamp(0 - origin[-1], 0, spans[-1])
        right = k.clamp(self.extents[-1] - origin[-1], left, spans[-1])
        pixel, size = packed.strides[-2], v.itemsize
        flat = pixel == self.channels * size and is_(x.strides[-2], self.channels * x.dtype.size)
        flat = flat and is_(x.strides[-1], x.dtype.size)

        def rows() -> Iterator[tuple[Ref, Ref, Value | bool]]:
            for index in k.grid([counts[0], *spans[:-1]]):
                inside = is_inside((i + start for i, start in zip(index[1:], origin)), self.extents)
                yield x.at(*index), packed.at(*index), inside

        def pad(row: Ref, start: Int, stop: Int) -> None:
            """Writes padding. It may overrun into what is written later, or into the slack after the packed input."""
            for offset in () if self.padding is None else k.loop(start * pixel, stop * pixel, v.target.vector_bytes):
                v.store(v.constant(self.padding or 0), row.address + offset)

        transposed = x.is_transposed and not flat
        for source, row, inside in rows():
            pad(row, 0, k.select(inside, left, spans[-1]))
            with k.when(not transposed and inside):
                self._copy(v, BoundEpilogue.copy(source, row).moved(left, 0), right - left, flat)
            pad(row, k.select(inside, right, spans[-1]), spans[-1])
        if transposed:  # a few channels at a time, each of which is a stream of its own
            for vector, count in Run.of(self.channels, v.lanes, constant).each(k, v.lanes):
                for source, row, inside in rows():
                    with k.when(inside):
                        copy = BoundEpilogue.copy(source, row).moved(left, vector * v.lanes)
                        for first, height in overlapped(k, right - left, v.lanes):
                            copy.moved(first, 0).tile(v, height, count)
        return packed

    def _copy(self, v: Vectors, copy: BoundEpilogue, pixels: Int, flat: bool) -> None:
        k = v.k
        if flat and self.channels % v.lanes:
            line = copy.map(lambda ref: Ref(ref.address, ref.dtype, (0, ref.dtype.size)))
            length, step = pixels * self.channels, 4 * v.lanes
            for first in k.loop(0, length - step - v.lanes, step):
                line.moved(first).folded(v).tile(v, 4, v.lanes)
            done = round_up(k.max(length - step - v.lanes, 0), step)
            for first, count in overlapped(k, length - done, v.lanes):
                line.moved(done + first).tile(v, 1, count)
            return
        for pixel in k.loop(pixels):
            for j in k.loop(self.channels // v.lanes, unroll=4):
                copy.moved(pixel, j * v.lanes).tile(v, 1, v.lanes)
            if rest := self.channels % v.lanes:
                copy.moved(pixel, self.channels - rest).tile(v, 1, rest)


class RowPrefetcher:
    """Prefetches rows of memory a few lines at a time, so that they arrive during other work."""

    def __init__(self, k: Kernel, start: Value, down: Int, rows: Int, length: Int, steps: Int) -> None:
        self.k, self.down, self.length = k, down, length
        self.row, self.offset, self.left = k.var(start), k.var(0), k.var(rows)
        self.each = ceil_div(length, LINE * k.max(steps // rows, 1)) * LINE

    def step(self) -> None:
        k, offset = self.k, self.offset.value
        for line in k.loop(offset, k.select(self.left.value > 0, k.min(offset + self.each, self.length), 0), LINE):
            k.prefetch(self.row.value + line, 2)
        ended = offset + self.each >= self.length
        self.offset.value = k.select(ended, 0, offset + self.each)
        self.row.value += k.select(ended, self.down, k.index(0))
        self.left.value -= k.select(ended, k.index(1), 0)


def overlapped(k: Kernel, length: Int, step: int) -> Iterator[tuple[Int, int]]:
    """Pieces of `step` that cover a run, the last pulled back to its end. A shorter run goes one at a time."""
    for first in k.loop(0, k.select(length >= step, length, 0), step):
        yield k.min(first, length - step), step
    for first in k.loop(k.select(length >= step, 0, length)) if step > 1 else ():
        yield first, 1
