"""GEMM's loops around the micro-kernel.

A task owns a block of row tiles (MR rows each) by column groups (NR columns each). It takes the groups a chunk (NC) at
a time and K in blocks of KC, and passes all its rows over that piece of B.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from dnnjit.backends.cpu.contraction.narrow import NarrowLines, multiply_narrow
from dnnjit.backends.cpu.contraction.panels import panel_lines
from dnnjit.backends.cpu.contraction.tile import UNROLL, Lines, Prefetch, Tile, finish, lane_counts, prefetch_results
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import AnyRows, RowTiles, Run, is_, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import ends_message
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

# Prefetch distances in bytes: in a panel that is read once, and in its scales.
PANEL_PREFETCH, SCALES_PREFETCH = 512, 128
PACK_PREFETCH = 8  # the prefetch distance in rows while packing: the hardware does not follow a stride across pages


@dataclass(frozen=True)
class Narrow(Spec):
    """How B's panels are decoded, where they have scales or fewer than 16 bits."""

    dtype: DType
    nibbles: bool
    gain: float


@dataclass(frozen=True)
class Block:
    """What one pass of tiles covers. The operands have their origins at its first k."""

    a: Ref
    b: Ref
    scales: tuple[Ref, ...]
    out: BoundEpilogue
    rows: RowTiles | AnyRows
    tiles: tuple[Int, Int]
    groups: tuple[Int, Int]
    top: Int
    k_size: Int


@dataclass(frozen=True, kw_only=True)
class Gemm(Spec):
    """C = epilogue(A @ B), for each index of a batch."""

    compute_type: DType
    a: Ref  # (batch..., m, k)
    b: Ref  # (batch..., k, n), or (batch..., panel, k, column)
    epilogue: BoundEpilogue  # (batch..., m, n)
    batch: tuple[Int, ...]
    batches: Int
    rows: RowTiles | AnyRows
    width: int  # NR, the columns of a group
    groups: Run
    k_size: Int
    k_rest: int | None  # set where k is in the lanes: `k_size` then counts vectors, and these elements follow
    kc: Int  # None where K is one block
    chunk: Int
    panel: int  # columns of B's panels; 0 where B is plain
    packs_b: bool  # whether each piece of B is first packed into scratch
    partials_at: Int  # the offset in scratch of the partial sums between blocks of K
    prefetches: frozenset[str]  # the names of the streams in `_prefetches`, and "results"
    parts: tuple[Int, Int, Int]  # tasks along the batch, N and M
    instruction: Dot | None = None
    narrow: Narrow | None = None
    scales: tuple[Ref, ...] = ()  # in panels, with a row for each `run` of k
    run: int = 0
    ends: Ref | None = None  # for a grouped product: the row at which each batch ends

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, (across, along, down) = v.k, self.epilogue.prepared(v), v.k.digits(task, self.parts)
        left, right = share(along, self.parts[1], self.groups.total)
        for number in k.loop(*share(across, self.parts[0], self.batches)) if self.batch else [0]:
            index, rows = k.digits(number, self.batch), self.rows
            a, b, out = self.a.at(*index), self.b.at(*index), epilogue.at(*index)
            if self.ends and isinstance(rows, AnyRows):  # clamped, since another thread may write them after the check
                start = k.clamp(k.select(number > 0, self.ends.moved(k.max(number - 1, 0)).integer(k), 0), 0, rows.rows)
                rows = replace(rows, rows=k.clamp(self.ends.moved(number).integer(k), start, rows.rows) - start)
                a, out = a.moved(start, 0), out.moved(start, 0)
            tiles, scales = share(down, self.parts[2], rows.count), tuple(ref.at(*index) for ref in self.scales)
            for first in k.loop(left, k.select(tiles[0] < tiles[1], right, left), self.chunk):
                groups = first, k.min(first + self.chunk, right)
                for top in [0] if self.kc is None else k.loop(0, self.k_size, self.kc):
                    k_size = self.k_size if self.kc is None else k.min(self.kc, self.k_size - top)
                    block = Block(a.moved(top), b.moved(top, 0), scales, out, rows, tiles, groups, top, k_size)
                    self._pass(v, block, scratch)

    def _columns(self, v: Vectors, block: Block, group: Int, columns: int) -> Lines:
        """A group's vectors, where they lie in B."""
        b = block.b
        if self.panel:
            lines = panel_lines(v, b, self.panel, self.width, group, columns)
            if (narrow := self.narrow) is None:
                return lines
            return NarrowLines(lines.starts, lines.step, narrow.dtype, (), narrow.nibbles, narrow.gain)
        starts = [b.moved(group * self.width + j).address for j in range(0, columns, v.lanes)]
        return Lines(starts, b.strides[-2], b.dtype, lane_counts(v, columns))

    def _runs(
        self, v: Vectors, block: Block, group: Int, columns: int, lines: NarrowLines
    ) -> Iterator[tuple[Int, Int, NarrowLines]]:
        """The block's k in runs that share their scales: each one's start, its length, and its `NarrowLines`."""
        whole = is_(self.k_size, self.run)
        for start in [0] if whole else v.k.loop(0, block.k_size, self.run):
            rows = [ref.moved(0 if whole else (block.top + start) // self.run, 0) for ref in block.scales]
            places = [panel_lines(v, ref, self.panel, self.width, group, columns).starts for ref in rows]
            for ref, addresses in zip(rows, places) if "streams" in self.prefetches and not whole else ():
                for address in addresses[:: max(1, LINE // (v.lanes * ref.dtype.size))]:
                    v.k.prefetch(address + SCALES_PREFETCH)
            parameters = [[replace(ref, address=address) for ref, address in zip(rows, own)] for own in zip(*places)]
            is_even = isinstance(self.k_size, int) and self.k_size % self.run == 0
            length = self.run if is_even else v.k.min(self.run, block.k_size - start)
            yield start, block.k_size if whole else length, lines.moved(start * lines.step).in_run(v, parameters)

    def _packed_lines(self, v: Vectors, block: Block, scratch: Value, group: Int, columns: int) -> Lines:
        step = self.width * v.itemsize
        start = scratch + (group - block.groups[0]) * block.k_size * step
        return Lines([start + j * v.itemsize for j in range(0, columns, v.lanes)], step, v.compute_type)

    def _widen(self, v: Vectors, block: Block, scratch: Value) -> None:
        """Decodes a piece of B's panels into scratch."""
        for group, columns in self.groups.each(v.k, self.width, *block.groups):
            packed = self._packed_lines(v, block, scratch, group, columns)
            whole = self._columns(v, block, group, columns)
            runs: Iterable[tuple[Int, Int, Lines]] = [(0, block.k_size, whole)]
            if self.scales and isinstance(whole, NarrowLines):
                runs = self._runs(v, block, group, columns, whole)
            for first, k_size, lines in runs:
                for copy, p in enumerate(v.k.loop(k_size, unroll=lines.unroll)):
                    for j, (start, to) in enumerate(zip(lines.starts, packed.starts)):
                        v.store(lines.vector(v, start + p * lines.step, j, copy), to + (first + p) * packed.step)

    def _pack(self, v: Vectors, block: Block, scratch: Value) -> None:
        """Packs a piece of a plain B into panels in scratch, reading it in memory order."""
        k, b, k_size = v.k, block.b, block.k_size

        def copy(group: Int, columns: int, p: Int, rows: int) -> None:
            packed = self._packed_lines(v, block, scratch, group, columns)
            for j, (to, count) in enumerate(zip(packed.starts, lane_counts(v, columns))):
                for i, vector in enumerate(b.moved(p, group * self.width + j * v.lanes).read(v, rows, count)):
                    v.store(vector, to + (p + i) * packed.step)

        if b.is_transposed:
            for group, columns in self.groups.each(k, self.width, *block.groups):
                for p in k.loop(k_size // v.lanes):
                    copy(group, columns, p * v.lanes, v.lanes)
                for p in k.loop(k_size // v.lanes * v.lanes, k_size):
                    copy(group, columns, p, 1)
        else:
            for p in k.loop(k_size):
                for group, columns in self.groups.each(k, self.width, *block.groups):
                    k.prefetch(b.moved(p + PACK_PREFETCH, group * self.width).address)
                    copy(group, columns, p, 1)

    def _pass(self, v: Vectors, block: Block, scratch: Value) -> None:
        k, a, b = v.k, block.a, block.b
        if self.packs_b:
            (self._widen if self.panel else self._pack)(v, block, scratch)
        for number, row, height in block.rows.each(k, *block.tiles):
            rows = Lines([a.moved(row + i, 0).address for i in range(height)], a.strides[1], a.dtype)
            for group, columns in self.groups.each(k, self.width, *block.groups):
                here = block.out.moved(row, group * self.width)
                if self.k_rest is not None:
                    starts = [b.moved(group * self.width + j).address for j in range(columns)]
                    lines, tile = Lines(starts, b.strides[0], b.dtype), Tile(v, height, columns, self.instruction)
                    distance = self.width * b.strides[1] if self.prefetches else 0
                    finish(v, here, tile.dot(rows, lines, block.k_size, self.k_rest, distance), columns)
                    continue
                if "results" in self.prefetches:
                    prefetch_results(v, here, height, columns)
                tile, visit = Tile(v, height, ceil_div(columns, v.lanes), self.instruction), number - block.tiles[0]
                tile_bytes = self.rows.height * self.width * v.itemsize
                slot = (visit * self.chunk + group - block.groups[0]) * tile_bytes
                is_last = self.kc is None or block.top + block.k_size >= self.k_size
                with k.when(block.top > 0):
                    tile.restore(scratch + self.partials_at + slot)
                streams = partial(self._prefetches, v, block, a.moved(row + height, 0), visit, group)
                if self.packs_b:
                    lines = self._packed_lines(v, block, scratch, group, columns)
                else:
                    lines = self._columns(v, block, group, columns)
                if "streams" in self.prefetches:
                    self._prefetch_heads(v, block, group)
                if isinstance(lines, NarrowLines):
                    runs = partial(self._runs, v, block, group, columns) if self.scales else None
                    multiply_narrow(tile, rows, lines, runs, block.k_size, streams)
                else:
                    tile.multiply(rows, lines, block.k_size, streams(lines))
                with k.when(is_last ^ True):
                    tile.save(scratch + self.partials_at + slot)
                with k.when(is_last):
                    finish(v, here, tile.values(), columns)

    def _prefetch_heads(self, v: Vectors, block: Block, group: Int) -> None:
        """Prefetches the first lines of the next group's panels, which the prefetches inside the loop never reach."""
        for ref, length in ((block.b, PANEL_PREFETCH), *((ref, SCALES_PREFETCH) for ref in block.scales)):
            starts = panel_lines(v, ref, self.panel, self.width, group + 1, self.width).starts
            for offset in v.k.loop(0, length, LINE):
                for start in starts[:: self.panel // v.lanes]:
                    v.k.prefetch(start + offset, 2)

    def _prefetches(
        self, v: Vectors, block: Block, next_rows: Ref, visit: Int, group: Int, lines: Lines
    ) -> list[Prefetch]:
        """A tile's prefetch streams.

        The tiles that share a piece of an operand each fetch a share of the next piece.
        """
        k, b, k_size, slot, streams = v.k, block.b, block.k_size, group - block.groups[0], []
        tiles, groups = (stop - start for start, stop in (block.tiles, block.groups))
        if "b" in self.prefetches:  # the next panel follows this one in memory
            step = k.min(ceil_div(lines.step, tiles), LINE // 2)
            streams.append(Prefetch(lines.starts[0] + (lines.step + visit * step) * k_size, step))
        if "streams" in self.prefetches:  # each panel is read once, from L3 or memory
            for start, offset in product(lines.starts[:: self.panel // v.lanes], range(0, lines.step, LINE)):
                every = min(lines.unroll, ceil_div(LINE, lines.step))
                streams.append(Prefetch(start + offset + PANEL_PREFETCH, lines.step, every, 1))
        if "next_packed" in self.prefetches:  # the panels that will be decoded next
            source = self._columns(v, block, group + groups, self.width)
            step = k.min(ceil_div(source.step, tiles), LINE // UNROLL)
            streams.append(Prefetch(source.starts[0] + visit * step * k_size, step, UNROLL))
        if "b_rows" in self.prefetches:  # a plain B's next chunk: a line from each row, a quarter of them for each tile
            later = b.moved(visit % UNROLL * ceil_div(k_size, UNROLL), (group + groups) * self.width)
            streams.append(Prefetch(later.address, b.strides[0] // UNROLL, UNROLL))
        if "next_b" in self.prefetches:  # the next batch's B, which is dense
            step = k.min(ceil_div(self.width * v.itemsize, tiles), LINE // 4)
            streams.append(
                Prefetch(b.address + self.b.strides[-3] + (visit * groups + slot) * step * k_size, step, UNROLL)
            )
        if "a_rows" in self.prefetches:  # rows of A: one for each group
            streams.append(Prefetch(next_rows.moved(slot, 0).address, next_rows.strides[1], UNROLL))
        if "a_run" in self.prefetches:  # rows of A that are contiguous with each other
            step = k.min(ceil_div(self.rows.height * v.itemsize, groups), LINE // 2)
            streams.append(Prefetch(next_rows.address + slot * step * k_size, step))
        return streams


@dataclass(frozen=True, kw_only=True)
class CheckEnds(Spec):
    """Refuses groups' ends that fall, or do not finish at `rows`."""

    compute_type: DType
    ends: Ref
    groups: Int
    rows: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, last = v.k, v.k.var(0)
        for group in k.loop(self.groups):
            with k.when((end := self.ends.moved(group).integer(k)) < last.value):
                k.store(1, scratch)
            last.value = end
        with k.when(last.value.ne(self.rows)):
            k.store(1, scratch)


def check_ends(schedule: Schedule, ends: View, groups: int, rows: int, compute_type: DType) -> None:
    spec = CheckEnds(compute_type=compute_type, ends=Ref.of(ends), groups=runtime(groups), rows=runtime(rows))
    schedule.check(spec, ends_message(rows))
