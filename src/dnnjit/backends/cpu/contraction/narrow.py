"""Weights of 8 and 4 bits, decoded in the registers of the tile that multiplies them.

A few rows cannot hide much decoding, so the quick path spends one instruction a vector beside the conversion. It leaves
every value multiplied by a power of two, the `gain`, and applies a scale once to the accumulators of its run of K.
Where that may have overflowed, or met an infinity, the tile is computed again with exact decoding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.cpu import formats
from dnnjit.backends.cpu.contraction.tile import UNROLL, Lines, Prefetch, Tile, when_suspect
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import E2M1, E4M3, E5M2, F32, S4, U4, DType
from dnnjit.core.vnni import VnniGroup
from dnnjit.jit.values import FLOAT, HALF, I8, I16, I32, VOID, Int, Value
from dnnjit.machine.target import Target

NIBBLES = 8  # values of k in a column's four bytes: byte j has k = j in its low half, and k = 4 + j in its high half
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def quick_gain(target: Target, compute_type: DType, dtype: DType, nibbles: bool) -> float:
    """The factor that the quick path leaves on each value. It reads e4m3's NaN as a number, which the planner mends."""
    if nibbles:
        return {S4: 2.0**28, E2M1: 2.0**25 if target.lookup else 1.0}.get(dtype, 1.0)
    return 2.0**-8 if dtype is E4M3 and compute_type is F32 and target.converts_f16 else 1.0


@dataclass(frozen=True)
class NarrowLines(Lines):
    nibbles: bool = False  # `step` is then an eighth of the bytes from one 32-bit group to the next
    gain: float = 1.0
    quick: bool = False
    scales: Sequence[Ref] = ()  # one for each vector
    zero_points: Sequence[Value] = ()
    spare: Int = None  # for the quick path: half a vector of stack for each vector

    @property
    def unroll(self) -> int:
        return NIBBLES if self.nibbles and not isinstance(self.dtype, VnniGroup) else UNROLL

    def vector(self, v: Vectors, address: Value, number: int, copy: int = 0) -> Value:
        if self.nibbles:
            value = self._nibble(v, address, copy)
            value = value if self.quick or self.gain == 1 else value * (1 / self.gain)
        elif self.dtype in (E4M3, E5M2) and self.quick and (self.gain != 1 or self.dtype is E5M2):
            value = self._through_f16(v, address, number)
        else:
            value = super().vector(v, address, number)
        if self.zero_points:
            value -= self.zero_points[number]
        if self.scales and not self.quick:
            value *= v.load(self.scales[number].address, self.scales[number].dtype)
        return value

    def _nibble(self, v: Vectors, address: Value, copy: int) -> Value:
        k, lane_type = v.k, I32.times(v.lanes)
        if isinstance(self.dtype, VnniGroup):  # the low nibbles are one VNNI group, and the high ones the next
            bits = k.load(lane_type, address - copy % 2 * self.step)
            return formats.decode(v.target, bits >> 4 if copy % 2 else bits, self.dtype, v.type)
        # A load from a few bytes aside does the shift that puts a byte at either end of its lane.
        is_high, byte = divmod(copy % NIBBLES, NIBBLES // 2)
        place = address - copy % NIBBLES * self.step + byte
        at_top = is_high or (self.dtype is E2M1 and self.gain != 1)
        bits = k.load(lane_type, place - 3 * (at_top != v.target.big_endian))
        if self.dtype is S4:
            return (bits & 0xF0000000 if is_high else bits << 28).cast("sitofp", FLOAT)
        if self.dtype is U4:
            return (bits.shift_down(28) if is_high else bits & 15).cast("sitofp", FLOAT)
        if self.gain == 1:
            return formats.decode(v.target, bits.shift_down(28) if is_high else bits, E2M1, v.type)
        octets = I8.times(4 * v.lanes)
        index = ((bits >> 4 if is_high else bits) & 0x0F000000).bitcast(octets)
        table = k.constant(octets, DOUBLED_E2M1 * (v.lanes // 4))
        return k.call(v.target.lookup, octets, table, index).bitcast(lane_type).cast("sitofp", FLOAT)

    def _through_f16(self, v: Vectors, address: Value, number: int) -> Value:
        """Two vectors that are neighbours in memory share the integer instructions."""
        first, pair = number - number % 2, self.starts[number - number % 2 :][:2]
        gap = pair[-1].distance(pair[0])
        if v.compute_type is not F32 or not v.target.converts_f16:
            return super().vector(v, address, number)
        if not (isinstance(gap, int) and gap == v.lanes):
            first, pair = number, [address]
        octets = I8.times(len(pair) * v.lanes)
        codes = v.k.pure(octets, f"load {octets}, {address - (number - first) * v.lanes}, align 1").resize(I16, True)
        halves = codes << 8 if self.dtype is E5M2 else codes << 7 & 0xBF80
        own = halves.shuffle(range((number - first) * v.lanes, (number - first + 1) * v.lanes))
        # A lane extraction would compete with the conversion for its port, and a store and a load do not.
        if number > first and v.target.is_x86:
            v.k.emit(VOID, f"store volatile {halves}, {self.spare + first * v.target.vector_bytes // 2}")
            own = v.k.emit(own.type, f"load volatile {own.type}, {self.spare + number * v.target.vector_bytes // 2}")
        return own.bitcast(own.type.of(HALF)).resize(FLOAT)

    def in_run(self, v: Vectors, parameters: Sequence[Sequence[Ref]]) -> "NarrowLines":
        """The same lines for one run of K, with each vector's scale and perhaps its zero point."""
        zero_points = [v.load(ref.address, ref.dtype) for _, *rest in parameters for ref in rest]
        if self.quick and self.gain != 1:
            zero_points = [zero_point * self.gain for zero_point in zero_points]
        return replace(self, scales=[scale for scale, *_ in parameters], zero_points=zero_points)


Runs = Callable[[NarrowLines], Iterator[tuple[Int, Int, NarrowLines]]]


def multiply_narrow(
    tile: Tile,
    a: Lines,
    b: NarrowLines,
    runs: Runs | None,
    k_size: Int,
    prefetches: Callable[[Lines], Sequence[Prefetch]],
) -> None:
    """Adds a block of K to the tile. `runs` splits it into the runs that share their scales, if there are any."""
    v, quick = tile.v, replace(b, quick=True, spare=tile.v.k.local(tile.vectors * tile.v.target.vector_bytes // 2))
    if runs is None and b.gain == 1:
        tile.multiply(a, quick, k_size, prefetches(b), b.unroll)
        return

    block = Tile(v, tile.rows, tile.vectors)
    if runs is None:
        block.multiply(a, quick, k_size, prefetches(b), b.unroll)
    else:
        # The registers hold only one run's accumulators.
        totals = v.k.local(tile.rows * tile.vectors * v.target.vector_bytes)
        block.save(totals)
        for first, length, lines in runs(quick):
            run = Tile(v, tile.rows, tile.vectors)
            run.multiply(a.moved(first * a.step), lines, length, prefetches(lines), b.unroll)
            for number, (total, place) in enumerate(run.places(totals)):
                scale = lines.scales[number % tile.vectors]
                v.store(v.fma(total.value, v.load(scale.address, scale.dtype), v.load(place)), place)
        block.restore(totals)

    with when_suspect(v, [total.value for total in block.each]):
        for total in block.each:
            total.value = 0
        for first, length, lines in [(0, k_size, b)] if runs is None else runs(b):
            block.multiply(a.moved(first * a.step), lines, length, (), NIBBLES if b.nibbles else 1)
        for total, own in zip(tile.each, block.each):
            total.value += own.value
            own.value = 0
    for total, own in zip(tile.each, block.each):
        total.value = v.fma(own.value, 1 / b.gain, total.value)
