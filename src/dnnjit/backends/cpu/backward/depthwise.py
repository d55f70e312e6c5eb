"""The weight gradient of depthwise and narrow-group convolution.

Channels lie in the lanes, and are the innermost loop, so that memory is read in order. A tile holds dy for a few
neighbouring outputs. For each row of taps it loads every input once, and adds its products to the slice's sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.cpu.backward.direct import clear
from dnnjit.backends.cpu.contraction.tile import lane_counts
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, Source
from dnnjit.backends.cpu.windows.rows import LONGEST_UNROLLED, Segment, prefetch_tile, tiles_of, uses_of
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.ir.windows import Window
from dnnjit.jit.specs import Spec, constant
from dnnjit.jit.values import Int, Value

Gradients = Sequence[tuple[int, Sequence[Value]]]  # for each vector of a tile: its length, and dy at each output


@dataclass(frozen=True, kw_only=True)
class DepthwiseWeights(Spec):
    """A cache block's units are images, rows of the output, and tiles along a row. Its group is a block of channels."""

    compute_type: DType
    source: Source
    dy: Source
    sums: Ref  # (slice, block, taps..., input of the group, output)
    blocks: CacheBlocks  # its tasks are the slices of the pixels
    channel_blocks: Int
    group: tuple[int, int]  # inputs, and the outputs that share them
    tile: int
    segments: tuple[Segment, ...]
    row: Int  # outputs in a row
    width: int  # channels of a tile
    held: int  # taps of a row whose accumulators are in registers together
    dy_at: Int
    # The offset in scratch of the task's partial sums, where no other thread's prefetcher takes their lines.
    own_at: Int
    own: tuple[int, ...]  # the strides of those partial sums
    prefetch: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, windows, (inputs, outputs) = v.k, self.source.windows, self.group
        number, channel_block = k.digits(task, [self.blocks.tasks, self.channel_blocks])
        sums, every_tap = Ref(scratch + self.own_at, v.compute_type, self.own), [*(w.taps for w in windows), inputs]
        for tap in k.grid(every_tap):
            clear(v, sums.at(*tap).address, self.dy.channels * v.itemsize)
        for block in self.blocks.each(k, number):
            first, last = block.starts[-1] * self.tile, k.min(block.stops[-1] * self.tile, self.row)
            starts, counts = [*block.starts[:-1], first], [*block.counts[:-1], last - first]
            x = self.source.fetch(v, channel_block, starts, counts, scratch)
            dy = self.dy.fetch(v, channel_block, starts, counts, scratch + self.dy_at)
            for image, *index in k.grid(counts[:-1]):
                taps = self.source.valid_taps(k, [start + i for start, i in zip(starts[1:], index)])
                row = self.source.row(x.at(image), index)
                for segment, pixel in tiles_of(k, self.segments, first, last):
                    own, flowing = row.moved((pixel - first) * windows[-1].stride, 0), dy.at(image, *index)
                    for j, columns in Run.of(self.dy.channels, self.width, constant).each(k, self.width):
                        here = flowing.moved(pixel - first, j * self.width)
                        if self.prefetch:
                            prefetch_tile(k, windows, own, flowing.moved(pixel - first, 0), self.tile, self.width, j)
                        gradients = [
                            (count, here.moved(n * v.lanes).read(v, segment.outputs, count))
                            for n, count in enumerate(lane_counts(v, columns))
                        ]
                        inside = own.moved(j * (self.width // outputs * inputs))
                        self._window(v, inside, gradients, sums.moved(j * self.width), taps, segment)
        for *place, j in k.grid([*every_tap, ceil_div(self.dy.channels, v.lanes)]):
            vector = (*place, j * v.lanes)
            v.store(v.load(sums.at(*vector).address), self.sums.at(number, channel_block, *vector).address)

    def _window(
        self, v: Vectors, x: Ref, dy: Gradients, sums: Ref, taps: Sequence[tuple[Int, Int]], segment: Segment
    ) -> None:
        """Adds every tap of one tile. `taps` are the ranges that avoid the padding, along each axis but the last."""
        k, (*above, along) = v.k, self.source.windows
        for steps in k.grid([stop - start for start, stop in taps], hot=True):
            tap = [start + step for (start, _), step in zip(taps, steps)]
            line = x.moved(*(t * w.dilation for t, w in zip(tap, above)), 0, 0)
            if along.taps > LONGEST_UNROLLED:  # then no input is padding
                runs = (
                    (n * self.held, count) for n, count in Run.of(along.taps, self.held, constant).each(k, self.held)
                )
            else:
                runs = ((left, min(self.held, along.taps - left)) for left in range(0, along.taps, self.held))
            for left, count in runs:
                shift = left * along.dilation
                known = shift if isinstance(shift, int) else 0
                part = Segment(0, 0, segment.outputs, segment.low - known, segment.high - known)
                for i in range(self.group[0]):
                    places = sums.moved(*tap, left, i, 0)
                    self._add(v, line.moved(shift, 0), dy, places, along._replace(taps=count), part, i)

    def _add(self, v: Vectors, x: Ref, dy: Gradients, sums: Ref, window: Window, segment: Segment, member: int) -> None:
        """Some taps of a row, for one input of each group."""
        (inputs, outputs), totals = self.group, dict[tuple[int, int], Value]()
        picks = [lane // outputs * inputs + member for lane in range(v.lanes)]
        for pixel, uses in uses_of(window, segment):
            for n, (count, factors) in enumerate(dy):
                address = x.moved(pixel, n * (v.lanes // outputs * inputs)).address
                value = v.load(address, x.dtype, ceil_div(count, outputs) * inputs).shuffle(picks)
                for o, t in uses:
                    totals[t, n] = v.fma(value, factors[o], totals[t, n]) if (t, n) in totals else value * factors[o]
        for (t, n), total in totals.items():
            address = sums.moved(t, 0, n * v.lanes).address
            v.store(v.load(address) + total, address)
