"""A weight gradient summed directly: for each tap a product with the pixels as K, and no im2col.

The pixels are cut into slices by shape alone, and each slice has sums of its own. So channels can be shared out among
any number of threads without changing a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from dnnjit.backends.cpu.contraction.tile import Lines, Tile
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.runs import RowTiles, Run, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlock, CacheBlocks, Source
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

PIXEL_UNROLL = 2  # a row of a cache block is short, so a longer step would leave much of it to the remainder


@dataclass(frozen=True)
class Part:
    """What one task sums: some cache blocks, for one block of x's channels and a range of dy's panels."""

    slice: Int
    group: Int
    channel_block: Int
    source: Source
    sums: Ref  # (taps..., input, output)
    panels: tuple[Int, Int]


@dataclass(frozen=True, kw_only=True)
class Operands(Spec):
    """Both operands of a weight gradient, its partial sums, and how they are divided among tasks."""

    source: Source  # x, from its first block of channels
    dy: Source  # dy, from its first panel
    sums: Ref  # (slice, group, taps..., input, output), with room for whole vectors
    blocks: CacheBlocks  # its tasks are the slices of the pixels
    groups: Int
    channel_blocks: Int
    shares: Int
    width: int
    panels: Run
    panel_at: Int  # the offset in scratch of the packed panel of dy
    panel_bytes: Int

    def part(self, k: Kernel, task: Value) -> Part:
        extents = [self.blocks.tasks, self.groups, self.channel_blocks, self.shares]
        number, group, channel_block, part = k.digits(task, extents)
        first = channel_block * self.source.channels
        source = replace(self.source, x=self.source.x.moved(first))
        sums = self.sums.at(number, group).moved(first, 0)
        return Part(number, group, channel_block, source, sums, share(part, self.shares, self.panels.total))

    def block_range(self, part: Part) -> tuple[Int, Int]:
        return share(part.slice, self.blocks.tasks, self.blocks.count)

    def fetch_panel(
        self, v: Vectors, part: Part, panel: Int, columns: int, block: Sequence[Sequence[Int]], scratch: Value
    ) -> Ref:
        """Packs a panel of dy, for a cache block's starts and counts. Lanes past its end are zeros."""
        if columns % v.lanes:
            clear(v, scratch + self.panel_at, self.panel_bytes)
        source = replace(self.dy, x=self.dy.x.moved(panel * self.width), channels=columns)
        return source.fetch(v, part.group, block[0], block[1], scratch + self.panel_at)


def clear(v: Vectors, address: Value, nbytes: Int) -> None:
    for offset in v.k.loop(0, nbytes, v.target.vector_bytes):
        v.store(v.constant(0), address + offset)


def prefetch_sums(tile: Tile, address: Value, down: Int) -> None:
    for row in range(tile.rows):
        for offset in range(0, tile.vectors * tile.v.target.vector_bytes, LINE):
            tile.v.k.prefetch(address + row * down + offset)


def accumulate(tile: Tile, address: Value, down: Int, is_later: Value) -> None:
    """Adds a tile to the partial sums in memory.

    Each cache block starts from zero, which keeps rounding chains short.
    """
    v = tile.v
    with v.k.when(is_later):
        for i, row in enumerate(tile.accumulators):
            for j, total in enumerate(row):
                total.value += v.load(address + i * down + j * v.target.vector_bytes)
    tile.save(address, down)


@dataclass(frozen=True, kw_only=True)
class DirectWeights(Spec):
    """A cache block's units are images and outputs. A panel of dy stays in L1 while x's channels pass over it."""

    compute_type: DType
    operands: Operands
    taps: tuple[int, ...]  # the last is 1 where a row's taps and their channels are one run
    rows: RowTiles  # tiles along that run of taps and channels
    tap_shares: Int  # how many tasks divide the taps of each `Part`
    # (group, panel). With them it is Winograd's fallback, and recomputes only the panels whose verdict is not 0.
    verdicts: Ref | None

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, operands = v.k, self.operands
        part = operands.part(k, task // self.tap_shares)
        if self.verdicts:
            wanted = k.var(0)
            for panel in k.loop(*part.panels):
                wanted.value += self.verdicts.at(part.group, panel).integer(k)
            with k.when(wanted.value.eq(0)):
                k.ret()
        taps = share(task % self.tap_shares, self.tap_shares, prod(self.taps))
        first, last = operands.block_range(part)
        for number in k.loop(first, last):
            block = operands.blocks.block(k, number)
            x = part.source.fetch(v, part.group, block.starts, block.counts, scratch)
            for panel, columns in operands.panels.each(k, operands.width, *part.panels):
                with k.when(self.verdicts is None or self.verdicts.at(part.group, panel).integer(k).ne(0)):
                    dy = operands.fetch_panel(v, part, panel, columns, (block.starts, block.counts), scratch)
                    for _, row, height in self.rows.each(k, 0, self.rows.count):
                        for tap in (k.digits(place, self.taps) for place in k.loop(*taps)):
                            tile = Tile(v, height, ceil_div(columns, v.lanes))
                            sums = part.sums.moved(*tap, row, panel * operands.width)
                            prefetch_sums(tile, sums.address, sums.strides[-2])
                            offsets = (t * w.dilation for t, w in zip(tap, part.source.windows))
                            self._multiply(tile, x.moved(*offsets, row), dy, self._valid_outputs(k, block, tap))
                            accumulate(tile, sums.address, sums.strides[-2], k.index(number) > first)

    def _valid_outputs(self, k: Kernel, block: CacheBlock, tap: Sequence[Int]) -> list[tuple[Int, Int]]:
        """Along each axis of a cache block, the range of the outputs for which a tap lies in the image, and not in
        padding.
        """
        source, ranges = self.operands.source, [(0, count) for count in block.counts]
        for axis, (window, start) in enumerate(zip(source.windows, source.origin(block.starts[1:]))):
            if self.taps[axis] > 1:
                first, count = start + tap[axis] * window.dilation, block.counts[1 + axis]
                low, high = (ceil_div(k.max(edge - first, 0), window.stride) for edge in (0, source.extents[axis]))
                ranges[1 + axis] = k.min(low, count), k.min(high, count)
        return ranges

    def _multiply(self, tile: Tile, x: Ref, dy: Ref, ranges: Sequence[tuple[Int, Int]]) -> None:
        v, steps = tile.v, [1, *(w.stride for w in self.operands.source.windows)]
        starts, counts = [low for low, _ in ranges], [high - low for low, high in ranges]
        x, dy = x.moved(*(i * step for i, step in zip(starts, steps)), 0), dy.moved(*starts, 0)
        for index in v.k.grid(counts[:-1], hot=True):
            a, b = x.at(*(i * step for i, step in zip(index, steps))), dy.at(*index)
            rows = Lines([a.moved(i).address for i in range(tile.rows)], steps[-1] * a.strides[0], v.compute_type)
            columns = Lines([b.moved(j * v.lanes).address for j in range(tile.vectors)], b.strides[0], v.compute_type)
            tile.multiply(rows, columns, counts[-1], unroll=PIXEL_UNROLL)
