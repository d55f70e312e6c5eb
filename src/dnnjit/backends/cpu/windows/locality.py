"""Keeps Winograd's error local: finds the outputs that must be summed directly.

The transforms spread rounding noise over a whole tile, in proportion to the tile's largest input. An output may only
have LOCAL_ERROR of what its own window could give, which is the sum over its taps of the pixel's magnitude (its
largest channel) times the tap's weights' magnitudes. The weights' side of that comparison is prepared with their
layout, as a few *limits* for each panel. The inputs' side is a map of the pixels' magnitudes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod

from dnnjit.backends.cpu.contraction.tile import lane_counts, tiny
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import Source
from dnnjit.backends.cpu.windows.direct import unrolled_taps
from dnnjit.backends.cpu.windows.toom_cook import Transform
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.ir.windows import Window
from dnnjit.jit.specs import Spec, constant
from dnnjit.jit.values import I32, Int, Value
from dnnjit.machine.model import LINE

LOCAL_ERROR = 1e-4
# A panel's limits: the range of tile magnitudes that is safe from underflow and overflow, the sum of the taps' gains,
# and then each tap's gain.
LEAST, MOST, TOTAL, GAINS = range(4)


def greater(a: Value, b: Value) -> Value:
    """The maximum in one instruction, for values that are not NaN."""
    return a.k.select(a > b, a, b)


def lesser(a: Value, b: Value) -> Value:
    return a.k.select(a < b, a, b)


def larger_magnitude(a: Value, b: Value) -> Value:
    """The maximum of values without a sign. They are ordered as their bits are, with NaN above infinity."""
    return a.k.intrinsic("smax", a.bitcast(a.type.as_integer), b.bitcast(a.type.as_integer)).bitcast(a.type)


def map_room(packed: View) -> int:
    """The scratch for a packed input's map of magnitudes, which is written and read in whole vectors."""
    return int(round_up(prod(packed.shape[:-1]) * packed.dtype.size, LINE)) + 2 * LINE


def magnitude_map(v: Vectors, source: Source, place: Value) -> Ref:
    """The map has the packed input's axes, but for the channels."""
    assert source.packed is not None
    *steps, pixel, _ = source.packed
    return Ref(place, v.compute_type, (*(step // (pixel // v.itemsize) for step in steps), v.itemsize))


def map_magnitudes(v: Vectors, source: Source, packed: Ref, counts: Sequence[Int], place: Value) -> None:
    """Maps each pixel of a packed input to its largest magnitude, with infinity for NaN.

    It takes one pixel for each lane at a time, so scratch must extend that many pixels past the packed input.
    """
    k, (*steps, pixel, _) = v.k, packed.strides
    shape = [counts[0], *(w.span(n) for w, n in zip(source.windows, counts[1:]))]
    last = sum((n - 1) * step for n, step in zip(shape, steps)) // pixel + shape[-1]
    for first in k.loop(0, last, v.lanes):
        sizes = [k.var(v.constant(0)) for _ in range(v.lanes)]
        for j, count in Run.of(source.channels, v.lanes, constant).each(k, v.lanes):
            for i, size in enumerate(sizes):
                value = v.load(packed.moved(first, j * v.lanes).address + i * pixel, count=count)
                value = value if count == v.lanes else k.select(v.below(count), value, 0)
                size.value = larger_magnitude(size.value, abs(value))
        each = v.each_across(larger_magnitude, [size.value for size in sizes])
        v.store(lesser(each, v.constant(inf)), place + first * v.itemsize)


@dataclass(frozen=True, kw_only=True)
class FilterLimits(Spec):
    """A tap's gain is the least, among a panel's filters, of its weights' magnitudes over the filter's noise.

    A panel is never transformed where a filter is not finite, or has a tap of zeros that nothing may pass through.
    """

    compute_type: DType
    plain: Ref  # (group, panel, tap, channel, column)
    limits: Ref  # (group, panel, limit)
    taps: int
    width: int
    k_size: Int
    panels: Int
    units: Int
    tasks: Int
    error: float  # the relative error that is expected of the transforms

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k = v.k
        for unit in k.loop(*share(task, self.tasks, self.units)):
            index = k.digits(unit, [0, self.panels])
            limits, largest, is_unfit = self.limits.at(*index), k.var(v.constant(0)), k.var(k.index(0).ne(0))
            for tap in k.loop(self.taps):
                v.store(v.constant(1 / tiny(v)), limits.moved(GAINS + tap).address, count=1)
            for j in k.loop(self.width // v.lanes):
                sizes = Ref(k.local(self.taps * v.target.vector_bytes), v.compute_type, (v.target.vector_bytes,))
                total, noise = self._measure(v, self.plain.at(*index).moved(j * v.lanes), sizes)
                largest.value, is_used = greater(largest.value, total), total.ne(0)
                is_unfit.value |= v.any(~(total < 1 / tiny(v)))
                for tap in k.loop(self.taps):
                    size, place = v.load(sizes.at(tap).address), limits.moved(GAINS + tap).address
                    is_unfit.value |= v.any(is_used & size.eq(0))
                    gain = lesser(v.broadcast(place), k.select(is_used, size / noise, inf))
                    v.store(v.across(lesser, gain), place, count=1)
            gains = k.var(v.constant(0))
            for tap in k.loop(self.taps):
                gains.value += v.broadcast(limits.moved(GAINS + tap).address)
            v.store(gains.value, limits.moved(TOTAL).address, count=1)
            scale, one = v.across(greater, largest.value), v.constant(1)
            most = k.select(is_unfit.value, v.constant(-1), one / tiny(v) / greater(scale, one))
            v.store(one * tiny(v) / lesser(scale, one), limits.moved(LEAST).address, count=1)
            v.store(most, limits.moved(MOST).address, count=1)

    def _measure(self, v: Vectors, w: Ref, sizes: Ref) -> tuple[Value, Value]:
        """For a vector of filters: the sum of magnitudes, and the sum that allows the noise of a tile of magnitude 1.

        Each tap's own sum of magnitudes goes to `sizes`.

        The factors are the worst that were measured. Products of random signs leave noise by the weights' 2-norm, which
        is at most sqrt(total * peak). Products of one sign leave it by their sum. Equal products round the same way
        again and again, so repeated weights leave up to sqrt(K) times more.
        """
        k = v.k
        total, peak, net, repeated = (k.var(v.constant(0)) for _ in range(4))
        for tap in k.loop(self.taps):
            size, signed, previous = (k.var(v.constant(0)) for _ in range(3))
            for channel in k.loop(self.k_size, hot=True):
                weight = v.load(w.at(tap, channel).address)
                size.value, signed.value = size.value + abs(weight), signed.value + weight
                repeated.value += k.select(weight.eq(previous.value), abs(weight), 0)
                peak.value, previous.value = greater(peak.value, abs(weight)), weight
            v.store(size.value, sizes.at(tap).address)
            total.value, net.value = total.value + size.value, net.value + abs(signed.value)
        root, k_size = partial(k.intrinsic, "sqrt"), k.index(self.k_size).cast("sitofp", v.type.times(1)).splat(v.lanes)
        random = root(total.value) * root(peak.value) * 5
        coherent = net.value * (repeated.value / total.value * root(k_size) * 0.5 + 0.5)
        return total.value, (random + coherent) * (self.error / LOCAL_ERROR) + k_size * v.compute_type.least_normal


def is_transformed(v: Vectors, limits: Ref) -> Value:
    """Whether any tile may take this panel through the transforms."""
    return v.any(v.broadcast(limits.moved(MOST).address) > 0)


class TileGuard:
    """Tells, for one tile and one panel, which rows of outputs the transforms cannot be trusted with."""

    def __init__(
        self, v: Vectors, sizes: Ref, limits: Ref, transforms: Sequence[Transform], windows: Sequence[Window]
    ) -> None:
        """`sizes` is the map of magnitudes, from the tile's first input on."""
        self.v, self.sizes, self.limits, self.windows, self.length = v, sizes, limits, windows, transforms[-1].size
        k, largest, smallest = v.k, v.k.var(v.constant(0)), v.k.var(v.constant(inf))
        for _, index in unrolled_taps(k, [t.span for t in transforms[:-1]], 2):
            for j, count in enumerate(lane_counts(v, transforms[-1].span)):
                row = v.load(sizes.moved(*index, j * v.lanes).address)
                largest.value = greater(largest.value, k.select(v.below(count), row, 0))
                smallest.value = lesser(smallest.value, k.select(v.below(count), row, inf))
        size = v.across(greater, largest.value)
        least, most, total = (v.broadcast(limits.moved(limit).address) for limit in (LEAST, MOST, TOTAL))
        # Every comparison with NaN is false, so a tile that is out of range fails in every row.
        self.needed = k.select((size <= most) & ((size >= least) | size.eq(0)), size, float("nan"))
        self.is_doubtful = v.any(~(smallest.value * total >= self.needed))  # if not, no row needs checking

    def fails(self, index: Sequence[Int], outputs: Int) -> Value:
        """Whether the row at `index` must be summed directly.

        Its first `outputs` windows exist, and lie in the lanes.
        """
        v, k, (*above, last) = self.v, self.v.k, self.windows
        vectors = ceil_div((self.length - 1) * last.stride + 1, v.lanes)
        sums, taps = [k.var(v.constant(0)) for _ in range(vectors)], [w.taps for w in self.windows]
        start = self.sizes.moved(*(i * w.stride for i, w in zip(index, above)), 0)
        for number, tap in unrolled_taps(k, taps, vectors):
            gain = self.limits.moved(GAINS + number)
            for j, total in enumerate(sums):
                pixels = v.load(start.moved(*tap).moved(j * v.lanes).address)
                total.value = v.fma(v.broadcast(gain.address), pixels, total.value)
        failed = k.constant(v.below(0).type, 0)
        for j, total in enumerate(sums):
            places = [divmod(j * v.lanes + lane, last.stride) for lane in range(v.lanes)]
            numbers = k.constant(I32.times(v.lanes), [self.length if between else n for n, between in places])
            failed |= ~(total.value >= self.needed) & (numbers < k.index(outputs).resize(I32))
        return v.any(failed)
