"""Keeps the error of Winograd's weight gradient local: finds the panels that must be summed again directly.

The promise is that of `windows/locality.py`, with dy in the place of the weights: a result may have LOCAL_ERROR of the
sum, over the positions, of the magnitude of x's pixel times that of dy. Rounding noise grows with the square root of
the positions, and that sum grows with their number. So the first row or two of ordinary data settle the matter.
"""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.cpu.adjoints.direct import Operands, Part
from dnnjit.cpu.contraction.tile import Lines, Tile, is_suspect
from dnnjit.cpu.formula import REDUCERS, Ref
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows.locality import greater, magnitude_map, map_magnitudes
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value

TRUSTED, UNDECIDED, SUSPECT = 0, 1, 2  # a panel's verdict. One that ends undecided is summed again, too


@dataclass(frozen=True)
class Review(Spec):
    """A box is part of a row. The operands' sums hold what each tap's sum still lacks, for each column."""

    real: DType
    operands: Operands
    noise: Ref  # (slice, group, block, column), from Winograd's kernel
    slices: Int
    blocks: Int
    scale: float  # from that noise to the sum that would allow it
    verdicts: Ref  # (group, panel)
    sizes_at: Int  # the offset in scratch of the map of x's magnitudes

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, operands = v.k, self.operands
        part, number = operands.part(k, task), k.var(0)
        for panel, columns in operands.panels.each(k, operands.width, *part.panels):
            self._start(v, part, panel, ceil_div(columns, v.lanes))
        with k.forever() as leave:
            box, is_mapped, is_open = operands.boxes.box(k, number.value), k.var(0), k.var(0)
            for panel, columns in operands.panels.each(k, operands.width, *part.panels):
                verdict = self.verdicts.at(part.group, panel)
                with k.when(verdict.integer(k).eq(UNDECIDED)):
                    dy = operands.fetch_panel(v, part, panel, columns, (box.starts, box.counts), scratch)
                    vectors = ceil_div(columns, v.lanes)
                    with k.when(self._to_magnitudes(v, dy, box.counts[-1], vectors)):
                        with k.when(is_mapped.value.eq(0)):
                            x = part.source.fetch(v, part.group, box.starts, box.counts, scratch)
                            map_magnitudes(v, part.source, x, box.counts, scratch + self.sizes_at)
                            is_mapped.value = 1
                        lacks = self._subtract(v, part, panel, vectors, dy, box.counts[-1], scratch)
                        k.store(k.select(lacks, UNDECIDED, TRUSTED), verdict.address)
                    is_open.value += verdict.integer(k)
            number.value += 1
            leave(is_open.value.eq(0) | (number.value >= operands.boxes.count))

    def _start(self, v: Vectors, part: Part, panel: Int, vectors: int) -> None:
        """Blocks of channels follow the threads, so only their largest noise counts. The slices' noise adds up."""
        k, larger, largest = v.k, REDUCERS["max"][1], v.k.var(v.constant(0))
        for j in k.loop(vectors):
            column, total = panel * self.operands.width + j * v.lanes, k.var(v.constant(0))
            for number in k.loop(self.slices):
                noise = k.var(v.constant(0))
                for block in k.loop(self.blocks):
                    noise.value = larger(noise.value, v.load(self.noise.at(number, part.group, block, column).address))
                total.value += noise.value
            for tap in k.grid([w.taps for w in part.source.windows]):
                v.store(total.value * self.scale, part.sums.moved(*tap, 0, column).address)
            largest.value = larger(largest.value, total.value)
        verdict = k.select(
            is_suspect(v, largest.value), SUSPECT, k.select(v.any(largest.value > 0), UNDECIDED, TRUSTED)
        )
        k.store(verdict, self.verdicts.at(part.group, panel).address)

    def _to_magnitudes(self, v: Vectors, dy: Ref, pixels: Int, vectors: int) -> Value:
        """In place. False where all are zero."""
        largest = v.k.var(v.constant(0))
        for pixel in v.k.loop(pixels):
            for place in (dy.moved(pixel, j * v.lanes).address for j in range(vectors)):
                v.store(size := abs(v.load(place)), place)
                largest.value = greater(largest.value, size)
        return v.any(largest.value > 0)

    def _subtract(
        self, v: Vectors, part: Part, panel: Int, vectors: int, dy: Ref, pixels: Int, scratch: Value
    ) -> Value:
        """Takes a box's terms from what each tap lacks. True where some still lacks any."""
        k, (*above, last), most = v.k, part.source.windows, v.k.var(v.constant(0))
        sizes = magnitude_map(v, part.source, scratch + self.sizes_at)
        columns = Lines([dy.moved(j * v.lanes).address for j in range(vectors)], dy.strides[-2], v.real)
        for tap in k.grid([w.taps for w in above]):
            tile, starts = Tile(v, last.taps, vectors), [sizes.moved(*tap, t).address for t in range(last.taps)]
            tile.multiply(Lines(starts, last.stride * v.real.size, v.real), columns, pixels, unroll=1)
            lacking = part.sums.moved(*tap, 0, 0, panel * self.operands.width)
            for total, place in tile.places(lacking.address, lacking.strides[-3]):
                v.store(rest := v.load(place) - total.value, place)
                most.value = greater(most.value, rest)
        return v.any(most.value > 0)
