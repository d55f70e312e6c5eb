"""The weight gradient of depthwise and narrow-group convolution.

Channels lie in the lanes, and the sums of a few rows of taps stay in registers along a whole row of outputs. Each
input vector is loaded once for all the taps that meet it. Taps in the padding are left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.cpu.adjoints.direct import clear
from dnnjit.cpu.formula import Ref
from dnnjit.cpu.runs import Run
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows.boxes import Boxes, Source, is_inside
from dnnjit.jit.kernel import Var
from dnnjit.jit.specs import Spec, fixed
from dnnjit.jit.values import Int, Value


@dataclass(frozen=True)
class _Row:
    """One vector of channels along a row of a box."""

    x: Ref  # (spatial..., channel), at the first output's first tap
    dy: Ref  # (spatial..., channel)
    origin: Sequence[Int]  # of that tap, in the image
    outputs: Int
    lanes: int


@dataclass(frozen=True)
class DepthwiseWeights(Spec):
    """A box's units are images and outputs, and its group is a block of channels. There are two windows or more."""

    real: DType
    source: Source
    dy: Source
    sums: Ref  # (slice, block, taps..., input of the group, output)
    boxes: Boxes  # whose tasks are the slices
    blocks: Int
    group: tuple[int, int]  # inputs, and the outputs that share them
    held: tuple[int, int]  # rows and columns of taps
    tile: int  # outputs of a step
    dy_at: Int
    prefetch: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, windows, (inputs, outputs) = v.k, self.source.windows, self.group
        number, block = k.digits(task, [self.boxes.tasks, self.blocks])
        sums = self.sums.at(number, block)
        for tap in k.grid([*(w.taps for w in windows), inputs]):
            clear(v, sums.at(*tap).address, self.dy.channels * v.real.size)
        for box in self.boxes.each(k, number):
            x = self.source.fetch(v, block, box.starts, box.counts, scratch)
            dy = self.dy.fetch(v, block, box.starts, box.counts, scratch + self.dy_at)
            for image, *index in k.grid(box.counts[:-1]):
                origin = self.source.origin([start + i for start, i in zip(box.starts[1:], [*index, 0])])
                for j, lanes in Run.of(self.dy.channels, v.lanes, fixed).each(k, v.lanes):
                    steps = (i * w.stride for i, w in zip(index, windows))
                    row = _Row(
                        x.at(image).moved(*steps, 0, j * (v.lanes // outputs * inputs)),
                        dy.at(image).moved(*index, 0, j * v.lanes),
                        origin,
                        box.counts[-1],
                        lanes,
                    )
                    self._taps(v, row, sums.moved(j * v.lanes))

    def _taps(self, v: Vectors, row: _Row, sums: Ref) -> None:
        k, (*above, down, along), (tall, wide) = v.k, self.source.windows, self.held
        for outer in k.grid([w.taps for w in above]):
            for top, rows in Run.of(down.taps, tall, fixed).each(k, tall):
                taps = [(*outer, top * tall + r) for r in range(rows)]
                inside = [self._is_inside(row, tap) for tap in taps]
                lines = [row.x.moved(*(t * w.dilation for t, w in zip(tap, (*above, down))), 0, 0) for tap in taps]
                # A row in the padding reads a real one instead, and its sums are dropped.
                real = lines[0].address
                for line, flag in zip(lines[1:], inside[1:]):
                    real = k.select(flag, line.address, real)
                lines = [replace(line, address=k.select(flag, line.address, real)) for line, flag in zip(lines, inside)]
                with k.when(reduce(or_, inside)):
                    for left, columns in Run.of(along.taps, wide, fixed).each(k, wide):
                        for i in range(self.group[0]):
                            totals = self._sweep(v, row, lines, left * wide * along.dilation, columns, i)
                            for tap, flag, found in zip(taps, inside, totals):
                                with k.when(flag):
                                    for t, total in enumerate(found):
                                        address = sums.at(*tap, left * wide + t, i).address
                                        v.store(v.load(address) + total.value, address)

    def _is_inside(self, row: _Row, tap: Sequence[Int]) -> Value | bool:
        places = [start + t * w.dilation for start, t, w in zip(row.origin, tap, self.source.windows)]
        return is_inside(places, self.source.extents)

    def _sweep(
        self, v: Vectors, row: _Row, lines: Sequence[Ref], shift: Int, columns: int, member: int
    ) -> list[list[Var]]:
        """The sums along a row, for so many taps from `shift` inputs on, and for one input of each group."""
        k, window, (inputs, outputs) = v.k, self.source.windows[-1]._replace(taps=columns), self.group
        totals = [[k.var(v.constant(0)) for _ in range(columns)] for _ in lines]
        picks = [lane // outputs * inputs + member for lane in range(v.lanes)]
        start, extent = row.origin[-1] + shift, self.source.extents[-1]

        def gradient(output: Int) -> Value:
            return v.load(row.dy.moved(output, 0).address, row.dy.dtype, row.lanes)

        def add(output: Int, offset: int, uses: Sequence[tuple[int, Value]], line: Ref, sums: Sequence[Var]) -> None:
            address = line.moved(output * window.stride + shift + offset, 0).address
            value = v.load(address, line.dtype, ceil_div(row.lanes, outputs) * inputs).shuffle(picks)
            for t, factor in uses:
                sums[t].value = v.fma(value, factor, sums[t].value)

        def inner(first: Int, last: Int, size: int) -> None:
            for output in k.loop(first, last, size, hot=size == self.tile):
                uses: dict[int, list[tuple[int, Value]]] = {}
                for o in range(size):
                    factor = gradient(output + o)
                    for t in range(columns):
                        uses.setdefault(o * window.stride + t * window.dilation, []).append((t, factor))
                    if self.prefetch:
                        self._prefetch(v, row, lines[-1], output + o)
                for offset in sorted(uses):
                    for line, sums in zip(lines, totals):
                        add(output, offset, uses[offset], line, sums)
                    v.settle([total for sums in totals for total in sums])

        def edge(first: Int, last: Int) -> None:
            for output in k.loop(first, last):
                factor = gradient(output)
                for t in range(columns):
                    place = start + output * window.stride + t * window.dilation
                    with k.when((place >= 0) & (place < extent)):
                        for line, sums in zip(lines, totals):
                            add(output, t * window.dilation, [(t, factor)], line, sums)

        # The outputs from `low` to `high` read no padding.
        low = k.min(ceil_div(k.max(0 - start, 0), window.stride), row.outputs)
        high = k.clamp(ceil_div(k.max(extent - start - window.span() + 1, 0), window.stride), low, row.outputs)
        whole = low + (high - low) // self.tile * self.tile
        edge(0, low)
        inner(low, whole, self.tile)
        inner(whole, high, 1)
        edge(high, row.outputs)
        return totals

    def _prefetch(self, v: Vectors, row: _Row, line: Ref, output: Int) -> None:
        """What the next row of outputs is the first to read."""
        down, along = self.source.windows[-2:]
        v.k.prefetch(row.dy.moved(1, output, 0).address, 2)
        v.k.prefetch(line.moved(down.stride, output * along.stride, 0).address, 2)
