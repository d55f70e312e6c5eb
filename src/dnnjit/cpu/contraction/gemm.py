"""The matrix product's loops around its tiles.

A task owns a block of row tiles by column groups. It takes the groups a chunk at a time and K a block of KC at a
time, and passes all its rows over that piece of B.
"""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.cpu.contraction.panels import panel_lines
from dnnjit.cpu.contraction.tile import UNROLL, Ahead, Lines, Tile, finish, lane_counts, prefetch_results
from dnnjit.cpu.formula import Formula, Ref
from dnnjit.cpu.runs import RowTiles, Run, share
from dnnjit.cpu.vectors import Vectors
from dnnjit.isa.target import LINE
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value

PACK_AHEAD = 8  # rows: the hardware's prefetcher does not follow a stride across pages


@dataclass(frozen=True)
class Gemm(Spec):
    real: DType
    a: Ref  # (batch..., m, k)
    b: Ref  # (batch..., k, n), or (batch..., panel, k, column)
    formula: Formula  # (batch..., m, n)
    batch: tuple[Int, ...]
    batches: Int
    rows: RowTiles
    width: int  # columns of a group
    groups: Run
    depth: Int
    depth_rest: int | None  # set where k is in the lanes: `depth` then counts vectors, and these elements follow
    block_depth: Int  # KC; None where K is one block
    chunk: Int
    panel: int  # columns of B's panels; 0 where B is plain
    stage: bool  # whether each piece of B is first packed into scratch
    partials_at: Int  # where in scratch the sums wait between blocks of K
    ahead: frozenset[str]  # what is prefetched
    parts: tuple[Int, Int, Int]  # tasks along the batch, N and M

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula = v.k, self.formula.prepared(v)
        totals = (self.batches, self.groups.total, self.rows.count)
        batches, (left, right), tiles = map(share, k.digits(task, self.parts), self.parts, totals)
        for number in k.loop(*batches) if self.batch else [0]:
            index = k.digits(number, self.batch)
            a, b, out = self.a.at(*index), self.b.at(*index), formula.at(*index)
            for first in k.loop(left, right, self.chunk):
                groups = first, k.min(first + self.chunk, right)
                if self.block_depth is None:
                    self._block(v, a, b, out, tiles, groups, 0, self.depth, scratch)
                    continue
                for top in k.loop(0, self.depth, self.block_depth):
                    depth = k.min(self.block_depth, self.depth - top)
                    self._block(v, a.moved(top), b.moved(top, 0), out, tiles, groups, top, depth, scratch)

    def _columns(self, v: Vectors, b: Ref, group: Int, columns: int) -> Lines:
        """A group's vectors, where they lie in B."""
        if self.panel:
            return panel_lines(v, b, self.panel, self.width, group, columns)
        starts = [b.moved(group * self.width + j).address for j in range(0, columns, v.lanes)]
        return Lines(starts, b.strides[-2], b.dtype, lane_counts(v, columns))

    def _staged(self, v: Vectors, scratch: Value, slot: Int, depth: Int, columns: int) -> Lines:
        step = self.width * v.real.size
        starts = [scratch + slot * depth * step + j * v.real.size for j in range(0, columns, v.lanes)]
        return Lines(starts, step, v.real)

    def _pack(self, v: Vectors, b: Ref, groups: tuple[Int, Int], depth: Int, scratch: Value) -> None:
        """Copy a piece of B into panels in scratch, reading it in memory order."""
        k, along = v.k, 0 if self.panel else b.strides[-1]

        def copy(group: Int, columns: int, p: Int, rows: int) -> None:
            source = self._columns(v, b, group, columns)
            packed = self._staged(v, scratch, group - groups[0], depth, columns)
            for start, to, count in zip(source.starts, packed.starts, lane_counts(v, columns)):
                ref = Ref(start, b.dtype, (source.step, b.dtype.size if self.panel else along))
                for i, vector in enumerate(ref.moved(p, 0).read(v, rows, count)):
                    v.store(vector, to + (p + i) * packed.step)

        if self.panel or b.is_transposed:
            rows = 1 if self.panel else v.lanes
            for group, columns in self.groups.each(k, self.width, *groups):
                for p in k.loop(depth // rows):
                    copy(group, columns, p * rows, rows)
                for p in k.loop(depth // rows * rows, depth) if rows > 1 else ():
                    copy(group, columns, p, 1)
        else:
            for p in k.loop(depth):
                for group, columns in self.groups.each(k, self.width, *groups):
                    if isinstance(along, int):
                        k.prefetch(b.moved(p + PACK_AHEAD, group * self.width).address)
                    copy(group, columns, p, 1)

    def _block(
        self,
        v: Vectors,
        a: Ref,
        b: Ref,
        out: Formula,
        tiles: tuple[Int, Int],
        groups: tuple[Int, Int],
        top: Int,
        depth: Int,
        scratch: Value,
    ) -> None:
        k, size = v.k, v.real.size
        if self.stage:
            self._pack(v, b, groups, depth, scratch)
        for number, row, height in self.rows.each(k, *tiles):
            rows = Lines([a.moved(row + i, 0).address for i in range(height)], a.strides[1], a.dtype)
            for group, columns in self.groups.each(k, self.width, *groups):
                slot, here = group - groups[0], out.moved(row, group * self.width)
                if self.depth_rest is not None:
                    starts = [b.moved(group * self.width + j).address for j in range(columns)]
                    lines, ahead = Lines(starts, b.strides[0], b.dtype), self.width * b.strides[1] if self.ahead else 0
                    finish(v, here, Tile(v, height, columns).dot(rows, lines, depth, self.depth_rest, ahead), columns)
                    continue
                lines = (
                    self._staged(v, scratch, slot, depth, columns)
                    if self.stage
                    else self._columns(v, b, group, columns)
                )
                tile = Tile(v, height, len(lines.starts))
                ahead = self._ahead(
                    v,
                    a.moved(row + height, 0),
                    lines,
                    number - tiles[0],
                    slot,
                    tiles[1] - tiles[0],
                    groups[1] - groups[0],
                    depth,
                    b,
                    groups[0],
                )
                if "results" in self.ahead:
                    prefetch_results(v, here, height, columns)
                if self.block_depth is None:
                    tile.multiply(rows, lines, depth, ahead)
                    finish(v, here, tile.values(), columns)
                    continue
                place = ((number - tiles[0]) * self.chunk + slot) * (self.rows.height * self.width * size)
                with k.when(top > 0):
                    tile.restore(scratch + self.partials_at + place)
                tile.multiply(rows, lines, depth, ahead)
                with k.when(top + depth < self.depth):
                    tile.save(scratch + self.partials_at + place)
                with k.when(top + depth >= self.depth):
                    finish(v, here, tile.values(), columns)

    def _ahead(
        self,
        v: Vectors,
        next_rows: Ref,
        lines: Lines,
        number: Int,
        slot: Int,
        tiles: Int,
        groups: Int,
        depth: Int,
        b: Ref,
        first: Int,
    ) -> list[Ahead]:
        """Each tile that shares a piece of an operand fetches its share of the next piece."""
        k, streams = v.k, []
        if "b" in self.ahead:  # the next panel follows this one in memory
            step = k.min(ceil_div(lines.step, tiles), LINE // 2)
            streams.append(Ahead(lines.starts[0] + (lines.step + number * step) * depth, step))
        if "b_rows" in self.ahead:  # a plain B's next chunk: a line from each row, a quarter of them for each tile
            later = b.moved(number % UNROLL * ceil_div(depth, UNROLL), (first + slot + groups) * self.width)
            streams.append(Ahead(later.address, b.strides[0] // UNROLL, UNROLL))
        if "next_b" in self.ahead:  # the next batch's B, which is dense
            step = k.min(ceil_div(self.width * v.real.size, tiles), LINE // 4)
            streams.append(
                Ahead(b.address + self.b.strides[-3] + (number * groups + slot) * step * depth, step, UNROLL)
            )
        if "a_rows" in self.ahead:  # rows of A: one for each group
            streams.append(Ahead(next_rows.moved(slot, 0).address, next_rows.strides[1], UNROLL))
        if "a_run" in self.ahead:  # rows of A that are one run
            step = k.min(ceil_div(self.rows.height * v.real.size, groups), LINE // 2)
            streams.append(Ahead(next_rows.address + slot * step * depth, step))
        return streams
