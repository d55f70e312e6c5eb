"""Keeps the error of Winograd's weight gradient local: finds the panels that must be summed again directly.

The promise is that of `windows/locality.py`, with dy in the place of the weights: a result may have LOCAL_ERROR of the
sum, over the positions, of the magnitude of x's pixel times that of dy. Rounding noise grows with the square root of
the positions, and that sum grows with their number. So the first row or two of ordinary data settle the matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from dnnjit.backends.cpu.backward.direct import Operands, Part
from dnnjit.backends.cpu.contraction.tile import Lines, Tile, is_suspect, tiny
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.locality import greater, larger_magnitude, lesser, magnitude_map, map_magnitudes
from dnnjit.core.dtypes import DType
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value

TRUSTED, UNDECIDED, SUSPECT = 0, 1, 2  # a panel's verdict


@dataclass(frozen=True, kw_only=True)
class Review(Spec):
    """Checks Winograd's noise against the allowed error, part of a row at a time.

    The operands' `sums` hold each tap's sum of magnitudes so far, for each column.
    """

    compute_type: DType
    operands: Operands
    results: Ref  # (slice, group, taps..., input, column), from Winograd's kernel
    noise: Ref  # (slice, group, block, column), likewise
    slices: Int
    channel_blocks: Int
    scale: float  # converts that noise to the sum of magnitudes that would allow it
    needed: Ref  # (group, column): that sum, until every tap has it, and then 0
    verdicts: Ref  # (group, panel)
    sizes_at: Int  # the offset in scratch of the map of x's magnitudes

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, operands = v.k, self.operands
        part, number = operands.part(k, task), k.var(0)
        for panel, columns in operands.panels.each(k, operands.width, *part.panels):
            self._start(v, part, panel, columns)
        with k.forever() as leave:
            block, is_mapped, still_open = operands.blocks.block(k, number.value), k.var(0), k.var(0)
            for panel, columns, verdict in self._undecided(v, part):
                dy = operands.fetch_panel(v, part, panel, columns, (block.starts, block.counts), scratch)
                with k.when(self._to_magnitudes(v, part, panel, columns, dy, block.counts[-1])):
                    with k.when(is_mapped.value.eq(0)):
                        x = part.source.fetch(v, part.group, block.starts, block.counts, scratch)
                        map_magnitudes(v, part.source, x, block.counts, scratch + self.sizes_at)
                        is_mapped.value = 1
                    self._add(v, part, panel, columns, dy, block.counts[-1], scratch)
                    k.store(k.select(self._settle(v, part, panel, columns), UNDECIDED, TRUSTED), verdict.address)
                still_open.value += verdict.integer(k)
            number.value += 1
            leave(still_open.value.eq(0) | (number.value >= operands.blocks.count))
        for panel, columns, verdict in self._undecided(v, part):
            k.store(k.select(self._finish(v, part, panel, columns), SUSPECT, TRUSTED), verdict.address)

    def _undecided(self, v: Vectors, part: Part) -> Iterator[tuple[Int, int, Ref]]:
        for panel, columns in self.operands.panels.each(v.k, self.operands.width, *part.panels):
            with v.k.when((verdict := self.verdicts.at(part.group, panel)).integer(v.k).eq(UNDECIDED)):
                yield panel, columns, verdict

    def _vectors(self, v: Vectors, part: Part, panel: Int, columns: int) -> Iterator[tuple[Int, Value]]:
        """For each vector of a panel: its first column, and the address of the sums that it needs."""
        for column in (panel * self.operands.width + j for j in range(0, columns, v.lanes)):
            yield column, self.needed.at(part.group, column).address

    def _taps(self, v: Vectors, part: Part, column: Int) -> Iterator[tuple[Sequence[Int], Value]]:
        """Each tap, and the address of its sums."""
        for tap in v.k.grid([w.taps for w in part.source.windows]):
            yield tap, part.sums.moved(*tap, 0, column).address

    def _start(self, v: Vectors, part: Part, panel: Int, columns: int) -> None:
        """Gives a panel its first verdict.

        Channel blocks depend on the threads, so only their largest noise counts, while the slices' noise adds up.
        """
        k, largest = v.k, v.k.var(v.constant(0))
        for column, needed in self._vectors(v, part, panel, columns):
            total = k.var(v.constant(0))
            for number in k.loop(self.slices):
                noise, own = k.var(v.constant(0)), self.noise.at(number, part.group)
                for channel_block in k.loop(self.channel_blocks):
                    noise.value = larger_magnitude(noise.value, v.load(own.at(channel_block, column).address))
                total.value += noise.value
            v.store(total.value * self.scale, needed)
            for _, sums in self._taps(v, part, column):
                v.store(v.constant(0), sums)
            largest.value = larger_magnitude(largest.value, abs(total.value))
        is_extreme = is_suspect(v, largest.value) | v.any(largest.value > 1 / tiny(v))
        verdict = k.select(is_extreme, SUSPECT, k.select(v.any(largest.value > 0), UNDECIDED, TRUSTED))
        k.store(verdict, self.verdicts.at(part.group, panel).address)

    def _to_magnitudes(self, v: Vectors, part: Part, panel: Int, columns: int, dy: Ref, pixels: Int) -> Value:
        """Replaces dy by its magnitudes, with zeros in the settled columns. Returns False where all are zero."""
        largest = v.k.var(v.constant(0))
        are_open = [v.load(needed) > 0 for _, needed in self._vectors(v, part, panel, columns)]
        for pixel in v.k.loop(pixels):
            for j, is_open in enumerate(are_open):
                place = dy.moved(pixel, j * v.lanes).address
                v.store(size := v.k.select(is_open, abs(v.load(place)), 0), place)
                largest.value = greater(largest.value, size)
        return v.any(largest.value > 0)

    def _add(self, v: Vectors, part: Part, panel: Int, columns: int, dy: Ref, pixels: Int, scratch: Value) -> None:
        (*above, last), sizes = part.source.windows, magnitude_map(v, part.source, scratch + self.sizes_at)
        lines = Lines([dy.moved(j).address for j in range(0, columns, v.lanes)], dy.strides[-2], v.compute_type)
        for tap in v.k.grid([w.taps for w in above]):
            tile, sums = Tile(v, last.taps, len(lines.starts)), part.sums.moved(*tap, 0, 0, panel * self.operands.width)
            starts = [sizes.moved(*tap, t).address for t in range(last.taps)]
            tile.restore(sums.address, sums.strides[-3])
            tile.multiply(Lines(starts, last.stride * v.itemsize, v.compute_type), lines, pixels, unroll=1)
            tile.save(sums.address, sums.strides[-3])

    def _settle(self, v: Vectors, part: Part, panel: Int, columns: int) -> Value:
        """Closes the columns whose taps all have what they need. True where some column stays open."""
        largest = v.k.var(v.constant(0))
        for column, needed in self._vectors(v, part, panel, columns):
            least = v.k.var(v.constant(inf))
            for _, sums in self._taps(v, part, column):
                least.value = lesser(least.value, v.load(sums))
            v.store(rest := v.k.select(least.value < (wanted := v.load(needed)), wanted, 0), needed)
            largest.value = greater(largest.value, rest)
        return v.any(largest.value > 0)

    def _finish(self, v: Vectors, part: Part, panel: Int, columns: int) -> Value:
        """A tap whose terms were all zero gets exactly zero. True where some other tap lacks what it needs."""
        k, fails = v.k, v.k.var(v.k.index(0).ne(0))
        for column, needed in self._vectors(v, part, panel, columns):
            for tap, sums in self._taps(v, part, column):
                lacks, is_zero = v.load(sums) < v.load(needed), v.load(sums).eq(0)
                fails.value |= v.any(lacks & ~is_zero)
                with k.when(v.any(lacks & is_zero)):
                    for number, channel in k.grid([self.slices, part.source.channels]):
                        place = self.results.at(number, part.group, *tap, channel, column).address
                        v.store(k.select(~(lacks & is_zero), v.load(place), 0), place)
        return fails.value
