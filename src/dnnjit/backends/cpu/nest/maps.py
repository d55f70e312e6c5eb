"""Element-wise kernels. They also serve reductions that are short enough to hold in registers."""

from dataclasses import dataclass, replace

from dnnjit.backends.cpu.epilogues import BoundEpilogue
from dnnjit.backends.cpu.nest.traffic import PREFETCH_BYTES
from dnnjit.backends.cpu.runs import Run, is_, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import I64, Int, Value
from dnnjit.machine.model import LINE


@dataclass(frozen=True, kw_only=True)
class Map(Spec):
    """Evaluates an epilogue over outer axes, an axis of rows and an axis of lanes.

    The plane of the last two is cut into blocks, and a task takes a share of all planes' blocks.
    """

    compute_type: DType
    epilogue: BoundEpilogue
    outer: tuple[Int, ...]
    height: int  # rows of a tile: 1, or more where an operand is transposed or the rows are reduced
    rows: Run  # in tiles
    columns: Run  # in vectors
    block: tuple[Int, Int]  # tiles by vectors
    unroll: int
    non_temporal: bool  # whether rows are written with non-temporal stores
    far: frozenset[int]  # the operands that are prefetched
    blocks: Int
    tasks: Int
    ragged: Int  # the length of non-temporal rows that may start or end unaligned; else None
    singles: Int = None  # if set, the length of a row's remainder, which is then taken an element at a time

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        grid = [ceil_div(run.total, size) for run, size in zip((self.rows, self.columns), self.block)]
        for block in k.loop(*share(task, self.tasks, self.blocks)):
            *index, down, along = k.digits(block, [*self.outer, *grid])
            plane, top, left = epilogue.at(*index), down * self.block[0], along * self.block[1]
            for tile, height in self.rows.each(k, self.height, top, top + self.block[0]):
                row = plane.moved(tile * self.height, 0)
                if self.ragged is None:
                    for writer in v.non_temporal_if(self.non_temporal, row.refs[0].address):
                        self._sweep(writer, row, height, left)
                else:
                    with k.when(~self._non_temporal_lines(v, row, left)):
                        self._sweep(v, row, height, left)
        v.fence(self.non_temporal)

    def _non_temporal_lines(self, v: Vectors, row: BoundEpilogue, left: Int) -> Value:
        """Writes a row's whole cache lines with non-temporal stores, and its ends with ordinary ones.

        No line gets both kinds of store, which would cost a trip to memory. Returns whether the alignment allowed it.
        """
        k, size, step = v.k, row.refs[0].dtype.size, self.unroll * v.lanes
        first, last = left * v.lanes, k.min((left + self.block[1]) * v.lanes, self.ragged)
        gap = (0 - row.refs[0].moved(first).address.cast("ptrtoint", I64)) % LINE
        start, unit = first + gap // size, max(step, LINE // size)
        with k.when(can := k.index(gap % size).eq(0) & (start <= last)):
            stop = start + (last - start) // unit * unit
            for low, high in ((first, start), (stop, last)):  # no element twice, since the call may be in place
                whole = low + (high - low) // v.lanes * v.lanes
                for begin, end, count in ((low, whole, v.lanes), (whole, high, 1)):
                    for j in k.loop(begin, end, count):
                        row.moved(j).tile(v, 1, count)
            for j in k.loop(start, stop, step):
                self._prefetch(v, row.moved(j))
                row.moved(j).folded(v).tile(replace(v, non_temporal=True), self.unroll, v.lanes)
        return can

    def _prefetch(self, v: Vectors, here: BoundEpilogue) -> None:
        """With a long expression, out-of-order execution does not reach the next loads, so they are prefetched."""
        for ref in (here.refs[i] for i in sorted(self.far)):
            for offset in range(0, self.unroll * v.lanes * ref.dtype.size * is_(ref.strides[-1], ref.dtype.size), LINE):
                v.k.prefetch(ref.address + PREFETCH_BYTES + offset)

    def _sweep(self, v: Vectors, row: BoundEpilogue, height: int, left: Int) -> None:
        k, (steps, rest), right = v.k, (self.columns.steps, self.columns.rest), left + self.block[1]
        start = row.moved(left * v.lanes)
        count = k.min(right, steps) - left if not is_(steps, 0) else 0
        grouped = count // self.unroll * self.unroll if self.unroll > 1 else 0
        for j in k.loop(0, grouped, self.unroll):
            if height == 1:
                self._prefetch(v, start.moved(j * v.lanes))
                start.moved(j * v.lanes).folded(v).tile(v, self.unroll, v.lanes)
            else:
                start.moved(j * v.lanes).wide_tile(v, height, self.unroll)
        for j in k.loop(grouped, count):
            start.moved(j * v.lanes).tile(v, height, v.lanes)
        if rest:
            with k.when(right > steps):
                for j in [0] if self.singles is None else k.loop(self.singles):
                    row.moved(steps * v.lanes + j).tile(v, height, rest)
