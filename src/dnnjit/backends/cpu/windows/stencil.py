"""The stencil kernel: depthwise and narrow-group convolution, pooling, and the sums of LRN.

Channels lie in the lanes. A tile is a few neighbouring outputs of one row, and each input vector is loaded once for
all the outputs whose windows hold it. Taps in the padding are left out: along a row while generating, since the edge
tiles have code of their own, and along the other axes by the bounds of a loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.contraction.tile import finish, lane_counts
from dnnjit.backends.cpu.epilogues import REDUCERS, BoundEpilogue, Ref, tree
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, Source
from dnnjit.backends.cpu.windows.rows import LONGEST_UNROLLED, Segment, prefetch_tile, tiles_of, uses_of
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.jit.specs import Spec, constant
from dnnjit.jit.values import Int, Value


@dataclass(frozen=True, kw_only=True)
class StencilKernel(Spec):
    """A cache block's units are images, rows of the output, and tiles along a row. Its group is a block of channels."""

    compute_type: DType
    source: Source
    w: Ref | None  # (vector, taps..., input of the group, lane)
    epilogue: BoundEpilogue
    blocks: CacheBlocks
    kind: str
    group: tuple[int, int]  # inputs and outputs that share them
    tile: int
    segments: tuple[Segment, ...]
    row: Int  # outputs in a row
    channels: int  # channels of a block
    width: int  # channels of a tile
    prefetch: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, windows = v.k, self.epilogue.prepared(v), self.source.windows
        for block in self.blocks.each(k, task):
            first, last = block.starts[-1] * self.tile, k.min(block.stops[-1] * self.tile, self.row)
            starts, counts = [*block.starts[:-1], first], [*block.counts[:-1], last - first]
            x = self.source.fetch(v, block.group, starts, counts, scratch)
            w = self.w and replace(self.w, address=self.w.at(block.group * ceil_div(self.channels, v.lanes)).address)
            for image, *index in k.grid(block.counts[:-1]):
                position = [start + i for start, i in zip(block.starts[1:], index)]
                row = self.source.row(x.at(image), index)
                out = epilogue.at(block.group, block.starts[0] + image, *position)
                taps = self.source.valid_taps(k, position)
                for segment, pixel in tiles_of(k, self.segments, first, last):
                    inputs = row.moved((pixel - first) * windows[-1].stride, 0)
                    for j, columns in Run.of(self.channels, self.width, constant).each(k, self.width):
                        if self.prefetch:
                            prefetch_tile(k, windows, inputs, out.refs[0].moved(pixel, 0), self.tile, self.width, j)
                        vector = j * (self.width // v.lanes)
                        results = self._window(v, inputs, w, taps, segment, vector, columns)
                        if windows[-1].skips and self.source.padding is not None:
                            results = self._repaired(v, results, inputs, w, [*position, pixel], vector, columns)
                        finish(v, out.moved(pixel, j * self.width), results, columns)

    def _repaired(
        self,
        v: Vectors,
        results: list[list[Value]],
        x: Ref,
        w: Ref | None,
        position: Sequence[Int],
        first: Int,
        columns: int,
    ) -> list[list[Value]]:
        """Where padding zeros may have left a NaN, recomputes the tile without them, as `borders.py` does."""
        k, accumulators = v.k, [[v.k.var(value) for value in row] for row in results]
        total = tree(Value.__add__, [value for row in results for value in row])
        with k.when(v.any(total.ne(total)), rare=True):
            for o, row in enumerate(accumulators):
                taps = self.source.valid_taps(k, [*position[:-1], position[-1] + o])
                inputs = x.moved(o * self.source.windows[-1].stride, 0)
                (again,) = self._window(v, inputs, w, taps, Segment(0, 1, 1, 0, 1), first, columns)
                for each, value in zip(row, again):
                    each.value = value
        return [[each.value for each in row] for row in accumulators]

    def _window(
        self,
        v: Vectors,
        x: Ref,
        w: Ref | None,
        taps: Sequence[tuple[Int, Int]],
        segment: Segment,
        first: Int,
        columns: int,
    ) -> list[list[Value]]:
        """For each output of a tile, its vectors from number `first` on. `taps` may lack the last axis."""
        k, windows, (inputs, outputs), counts = v.k, self.source.windows, self.group, lane_counts(v, columns)
        accumulators = [[k.var(v.constant(identity(self.kind))) for _ in counts] for _ in range(segment.outputs)]
        looped = windows[-1].taps > LONGEST_UNROLLED or len(taps) == len(windows)
        ranges = [*taps, (0, windows[-1].taps if looped else 1)][: len(windows)]
        window = windows[-1]._replace(taps=1) if looped else windows[-1]
        for i in range(inputs):
            picks = [lane // outputs * inputs + i for lane in range(v.lanes)]
            for index in k.grid([stop - start for start, stop in ranges], hot=True):
                tap = [start + n for (start, _), n in zip(ranges, index)]
                for j, count in enumerate(counts):
                    offsets = [t * w.dilation for t, w in zip(tap, windows)]
                    line = x.moved(*offsets, (first + j) * (v.lanes // outputs * inputs))
                    weights = w and w.at(first + j).moved(*tap, i, 0)
                    factors = [v.load(weights.moved(t, 0, 0).address) for t in range(window.taps)] if weights else []
                    for pixel, uses in uses_of(window, segment):
                        address = line.moved(pixel, 0).address
                        value = v.load(address, x.dtype, ceil_div(count, outputs) * inputs, x.strides[-1])
                        for o, t in uses:
                            factor, total = factors[t] if factors else value, accumulators[o][j]
                            total.value = self._join(v, total.value, value.shuffle(picks), factor)
                        if not v.target.fused:  # without FMA, each product needs a register until it is added
                            v.settle([row[j] for row in accumulators])
                    if len(counts) > 1:
                        v.settle([row[j] for row in accumulators])
        return [[total.value for total in row] for row in accumulators]

    def _join(self, v: Vectors, total: Value, value: Value, factor: Value) -> Value:
        return REDUCERS[self.kind][1](total, value) if self.kind in REDUCERS else v.fma(value, factor, total)


def identity(kind: str) -> float:
    return REDUCERS.get(kind, REDUCERS["sum"])[0]
