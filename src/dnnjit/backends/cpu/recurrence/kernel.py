"""The loop over time, around tiles that hold every gate of a block of hidden units.

Weights are panels of (gate, k, column), so a block is one run of *strips*: for each of its panels, each gate's columns
from top to bottom. Tiles multiply a few strips at a time, and the cell's epilogue takes their sums from the stack.
"""

from dataclasses import dataclass, replace

from dnnjit.backends.cpu.contraction.tile import Lines, Prefetch, Tile, prefetch_results
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.recurrence.team import Team
from dnnjit.backends.cpu.runs import RowTiles, is_, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div, pieces
from dnnjit.ir.recurrence import gate_result
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import I1, Int, Value
from dnnjit.machine.model import LINE

PANEL_PREFETCH = 2048  # the prefetch distance: twice the bytes that L3 delivers within its latency
STATE_LINES = 32  # a state of so few lines is fetched all at once from the cores that wrote it
FEW_ROWS = 3  # with fewer rows, the epilogue takes its independent chains from one row's vectors


Visit = tuple[Int, Int, Value] | None  # with several row tiles: which one, of how many, and whether the sweep runs back


@dataclass(frozen=True, kw_only=True)
class Factors(Spec):
    a: Ref  # (t, row, k)
    weights: Int  # the address of (panel, gate, k, column)
    dtype: DType
    k_size: int


@dataclass(frozen=True, kw_only=True)
class Product(Spec):
    """One stage of a cell: the products for its gates, and its epilogue."""

    terms: tuple[Factors, ...]
    epilogue: BoundEpilogue  # (t, row, unit)
    gates: int
    units: int
    panel: int  # columns
    span: int  # panels of a block
    strips: int  # the most in one tile
    streams: bool  # whether a thread's weights outgrow L2
    starts_idle: bool
    is_busy: Value | bool = True  # whether this time step has a product; a first state of zeros has none

    @property
    def blocks(self) -> int:
        return int(ceil_div(self.units, self.span * self.panel))

    def at(self, t: Int) -> "Product":
        terms = tuple(replace(term, a=term.a.at(t)) for term in self.terms)
        return replace(self, terms=terms, epilogue=self.epilogue.at(t), is_busy=not self.starts_idle or t > 0)

    def sweep(self, v: Vectors, rows: RowTiles, tiles: tuple[Int, Int], blocks: tuple[Int, Int], back: Value) -> None:
        """Computes a range of blocks of hidden units, forwards or backwards, for a range of row tiles."""
        k, width = v.k, self.span * self.panel
        sums = k.local(self.span * self.gates * rows.height * self.panel * v.itemsize)
        for turn in k.loop(*blocks):
            block = k.select(back, blocks[0] + blocks[1] - 1 - turn, turn)
            for first, count, columns in pieces(self.units, width):
                with k.when(count == self.blocks or (block >= first if first else block < count)):
                    for number, row, height in rows.each(k, *tiles):
                        epilogue = self.epilogue.moved(row, block * width)
                        prefetch_results(v, epilogue, height, columns)
                        visit = None if rows.tall is None else (number - tiles[0], tiles[1] - tiles[0], back)
                        self._multiply(v, row, block, height, columns, sums, visit)
                        self._finish(v, epilogue, height, columns, sums)

    def _multiply(self, v: Vectors, row: Int, block: Int, height: int, columns: int, sums: Value, visit: Visit) -> None:
        """Leaves `sums` as (strip, row, column). The last panel's padding is multiplied too."""
        k, row_bytes, offsets = v.k, self.panel * v.itemsize, range(0, self.panel, v.lanes)
        for first, count, taken in pieces(ceil_div(columns, self.panel) * self.gates, self.strips):
            for turn in k.loop(first, first + count):
                strip, tile = turn * self.strips, Tile(v, height, taken * len(offsets))
                with k.when(self.is_busy):
                    for term in self.terms:
                        self._accumulate(tile, term, row, block, strip, taken, visit)
                for i, totals in enumerate(tile.values()):
                    for j, total in enumerate(totals):
                        place = ((strip + j // len(offsets)) * height + i) * row_bytes
                        v.store(total, sums + place + j % len(offsets) * v.target.vector_bytes)

    def _accumulate(
        self, tile: Tile, term: Factors, row: Int, block: Int, strip: Int, taken: int, visit: Visit
    ) -> None:
        v, size, block_strips = tile.v, term.dtype.size, self.span * self.gates
        step, prefetches = self.panel * size, []
        strip_bytes = term.k_size * step
        origin = term.weights + block * (block_strips * strip_bytes)
        starts = [origin + (strip + i) * strip_bytes for i in range(taken)]
        if self.streams and visit:  # each tile fetches its share of the block that comes next
            number, visits, back = visit
            pace = v.k.min(ceil_div(step * taken, visits), LINE // 2)
            following = origin + v.k.select(back, -1, 1) * (block_strips * strip_bytes)
            prefetches = [Prefetch(following + (number * block_strips + strip) // taken * term.k_size * pace, pace)]
        elif self.streams and taken <= 2:  # more would crowd the loads, and the hardware follows them
            prefetches = [Prefetch(start + PANEL_PREFETCH, step, max(1, LINE // step), 1) for start in starts]
        rows = Lines([term.a.moved(row + i, 0).address for i in range(tile.rows)], term.a.strides[1], term.a.dtype)
        vectors = [start + j * size for start in starts for j in range(0, self.panel, v.lanes)]
        tile.multiply(rows, Lines(vectors, step, term.dtype), term.k_size, prefetches)

    def _finish(self, v: Vectors, epilogue: BoundEpilogue, height: int, columns: int, sums: Value) -> None:
        k, (whole, rest) = v.k, divmod(columns, v.lanes)

        def cell(here: BoundEpilogue, places: list[tuple[Int, Int]], count: int) -> None:
            """`places` gives the row and the vector that each row of `here` stands for."""
            results = {}
            for gate in range(self.gates):
                addresses = []
                for row, vector in places:
                    panel, column = vector * v.lanes // self.panel, vector * v.lanes % self.panel
                    addresses.append(sums + (((panel * self.gates + gate) * height + row) * self.panel + column) * size)
                results[gate_result(gate)] = [v.load(address) for address in addresses]
            here.store(v, len(places), count, results)

        size = v.itemsize
        if height < FEW_ROWS and whole > 1:
            for i in k.loop(height):
                cell(epilogue.moved(i, 0).folded(v), [(i, j) for j in range(whole)], v.lanes)
        else:
            for j in k.loop(whole):
                cell(epilogue.moved(j * v.lanes), [(i, j) for i in range(height)], v.lanes)
        if rest:
            cell(epilogue.moved(whole * v.lanes), [(i, whole) for i in range(height)], rest)

    def fetch_state(self, v: Vectors, rows: RowTiles) -> None:
        state, offsets = self.terms[-1].a, range(0, self.terms[-1].k_size * v.itemsize, LINE)
        if rows.tall is None and rows.height * len(offsets) <= STATE_LINES:
            for i in range(rows.height):
                for offset in offsets:
                    v.k.prefetch(state.moved(i, 0).address + offset)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Spec):
    """Each group of rows goes through the whole sequence without the others: as one task, or as a team of tasks."""

    compute_type: DType
    stages: tuple[Product, ...]
    steps: Int
    rows: RowTiles
    groups: Int
    team: Team | None

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, team = v.k, self.team
        stages = [replace(stage, epilogue=stage.epilogue.prepared(v)) for stage in self.stages]
        group, me = k.digits(task, (self.groups, team.members)) if team else (task, 0)
        tiles = (0, 1) if is_(self.rows.count, 1) else share(group, self.groups, self.rows.count)
        alone = k.var(k.constant(I1, 0))
        for t in k.loop(self.steps):
            for number, stage in enumerate(stages):
                # Turning round at each step, a sweep starts with the weights that the cache still holds.
                now, back = stage.at(t), (t & int(stage.streams)).ne(0)
                if team is None:
                    now.sweep(v, self.rows, tiles, (0, stage.blocks), back)
                    continue
                now.fetch_state(v, self.rows)
                for piece in team.step(v, group, me, t * len(stages) + number, back, alone):
                    now.sweep(v, self.rows, tiles, share(piece, team.pieces, stage.blocks), back)
