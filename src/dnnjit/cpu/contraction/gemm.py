"""The matrix product's loops around its tiles.

A task owns a block of row tiles by column groups. It takes the groups a chunk at a time and K a block of KC at a
time, so that this piece of B stays in the second cache level while the rows of A pass over it.
"""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.cpu.contraction.panels import panel_lines
from dnnjit.cpu.contraction.tile import Ahead, Lines, Tile, finish, lane_counts
from dnnjit.cpu.formula import Formula, Ref
from dnnjit.cpu.runs import RowTiles, Run, share
from dnnjit.cpu.vectors import Vectors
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
    stage: int  # bytes of scratch into which each piece of B is first packed; 0 where it is read in place
    ahead: str  # whose next piece is prefetched: "a", "b" or ""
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
                ahead = self._ahead(v, a.moved(row + height, 0), lines, number - tiles[0], slot, tiles, depth)
                if self.block_depth is None:
                    tile.multiply(rows, lines, depth, ahead)
                    finish(v, here, tile.values(), columns)
                    continue
                place = ((number - tiles[0]) * self.chunk + slot) * (self.rows.height * self.width * size)
                with k.when(top > 0):
                    tile.restore(scratch + self.stage + place)
                tile.multiply(rows, lines, depth, ahead)
                with k.when(top + depth < self.depth):
                    tile.save(scratch + self.stage + place)
                with k.when(top + depth >= self.depth):
                    finish(v, here, tile.values(), columns)

    def _ahead(
        self, v: Vectors, next_rows: Ref, lines: Lines, number: Int, slot: Int, tiles: tuple[Int, Int], depth: Int
    ) -> Ahead | None:
        if self.ahead == "b":  # the next piece follows this one in memory; each tile fetches its share
            step = v.k.min(ceil_div(lines.step, tiles[1] - tiles[0]), 32)
            return Ahead(lines.starts[0] + (lines.step + number * step) * depth, step)
        if self.ahead == "a":  # each group fetches one of the next tile's rows
            return Ahead(next_rows.moved(slot, 0).address, next_rows.strides[1])
        return None
