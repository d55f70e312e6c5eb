"""Vectors of the compute type: loads and stores of any type, stride and length, and moves between lanes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.cpu import formats, scalable
from dnnjit.core.dtypes import BF16, S8, U8, DType
from dnnjit.core.vnni import VnniGroup
from dnnjit.jit.kernel import Kernel, Var
from dnnjit.jit.values import I1, I64, VOID, Int, Type, Value
from dnnjit.machine.target import Target

NON_TEMPORAL_ALIGNMENT = 16  # the alignment that malloc guarantees


@dataclass(frozen=True)
class Vectors:
    k: Kernel
    target: Target
    compute_type: DType  # what all arithmetic is done in: f32, f64, or s16 where that is exact
    raw: bool = False  # for a plain copy: lanes hold the elements' bits, not their values
    whole: bool = False  # loads give integers, exactly, in 64-bit lanes
    non_temporal: bool = False  # whole vectors are written with non-temporal stores

    def holds(self, dtype: DType) -> bool:
        return dtype.size <= self.compute_type.size and len(_gaps(dtype)) == 1

    def _decode(self, raw: Value, dtype: DType, compute_type: Type) -> Value:
        if self.whole:
            return formats.decode_integer(raw, dtype, I64)
        if not (self.raw or compute_type.is_float):
            return formats.decode_integer(raw, dtype, compute_type)
        if not self.raw:
            return formats.decode(self.target, raw, dtype, compute_type)
        return raw.bitcast(raw.type.as_integer).resize(compute_type.as_integer).bitcast(raw.type.of(compute_type))

    def _encode(self, value: Value, dtype: DType) -> Value:
        if not (self.raw or self.compute_type.is_float):
            value = self.k.intrinsic("smin", self.k.intrinsic("smax", value, dtype.limits[0]), dtype.limits[1])
        if not self.raw:
            return formats.encode(self.target, value, dtype)
        stored = value.type.of(formats.storage(dtype))
        return value.bitcast(value.type.as_integer).resize(stored.as_integer).bitcast(stored)

    @property
    def itemsize(self) -> int:
        return self.compute_type.size

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.itemsize

    @property
    def type(self) -> Type:
        return formats.storage(self.compute_type).times(self.lanes)

    def constant(self, value: float) -> Value:
        if not self.compute_type.is_float:  # the least value stands for minus infinity
            value = max(value, self.compute_type.limits[0])
        return self.k.constant(self.type, value)

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        if not a.type.is_float:
            return a * b + c
        if self.target.is_scalable and "sve" in self.target.features and a.type == self.type:
            return scalable.fma(a, a.like(b), a.like(c))
        # On a CPU without the instruction, llvm.fma would be a library call.
        return self.k.intrinsic("fma", a, b, c) if self.target.fused else a * b + c

    def below(self, count: int) -> Value:
        """True in the first `count` lanes."""
        return self.k.constant(I1.times(self.lanes), [lane < count for lane in range(self.lanes)])

    def settle(self, sums: Sequence[Var]) -> None:
        """Pins the accumulators to registers after a step of an unrolled loop.

        Otherwise LLVM hoists all loads, and spills.
        """
        if self.target.is_scalable:
            scalable.pin(self.k, sums, self.target.register)
        elif self.target.register:
            self.k.pin(sums, self.target.register)

    def any(self, condition: Value) -> Value:
        return condition.bitcast(Type(f"i{self.lanes}")).ne(0)

    def broadcast(self, address: Value, dtype: DType | None = None) -> Value:
        dtype = dtype or self.compute_type
        raw = _joined([self.k.load(formats.storage(dtype), address + gap) for gap in _gaps(dtype)])
        return self._decode(raw, dtype, self.type.times(1)).splat(self.lanes)

    def load(self, address: Value, dtype: DType | None = None, count: int = 0, stride: Int = None) -> Value:
        """`count` elements (0: a whole vector), `stride` bytes apart. No other byte is read; other lanes are finite."""
        dtype, count = dtype or self.compute_type, count or self.lanes
        if isinstance(stride, int) and stride == 0:
            return self.broadcast(address, dtype)
        raw = _joined([self._load_bits(address + gap, dtype, count, stride) for gap in _gaps(dtype)])
        return self._decode(raw, dtype, self.type)

    def gather(self, addresses: Sequence[Value], dtype: DType) -> Value:
        """An element from each address, for the first lanes."""
        raw = self.k.vector([self.k.load(formats.storage(dtype), address) for address in addresses])
        return self._decode(raw.padded(self.lanes), dtype, self.type)

    def _is_masked(self, count: int) -> bool:
        """Whether a tail of so many elements moves under a mask.

        One element never does. LLVM 22 turns a one-lane masked store into a scalar store, and forgets a truncation
        that it had folded into it, so the store would be as wide as the value before narrowing.
        """
        return self.target.masks and 1 < count < self.lanes

    def _load_bits(self, address: Value, dtype: DType, count: int, stride: Int) -> Value:
        k, element = self.k, formats.storage(dtype)
        if not _adjacent(stride, dtype):
            raw = k.vector([k.load(element, address + lane * stride) for lane in range(count)]).padded(self.lanes)
        elif self._is_masked(count):
            whole = element.times(self.lanes)
            raw = k.call(f"llvm.masked.load.{whole.suffix}.p0", whole, address, self.below(count), k.constant(whole, 0))
        elif (half := _overlapping_half(count, dtype)) is not None:
            head, tail = (k.load(element.times(half), address + first * dtype.size) for first in (0, count - half))
            raw = head.shuffle([*range(half), *range(3 * half - count, 2 * half)], tail).padded(self.lanes)
        else:
            raw = k.load(element.times(count), address).padded(self.lanes)
        return raw

    def store(
        self, value: Value, address: Value, dtype: DType | None = None, count: int = 0, stride: Int = None
    ) -> None:
        """The first `count` lanes (0: all), each rounded once. No other byte is written."""
        dtype, count = dtype or self.compute_type, count or self.lanes
        for gap, raw in zip(gaps := _gaps(dtype), _parted(self._encode(value, dtype), len(gaps))):
            self._store_bits(raw, address + gap, dtype, count, stride)

    def packs(self, dtype: DType, vectors: int) -> bool:
        """Whether so many vectors are better narrowed to `dtype` together."""
        return dtype in (S8, U8, BF16) and vectors > 1 and dtype.size < self.itemsize and not self.raw

    def store_packed(self, values: Sequence[Value], addresses: Sequence[Value], dtype: DType) -> None:
        """Stores whole vectors. As many as fill a register are narrowed together, since a pack takes two sources."""
        while values:
            count = 1 << min(self.itemsize // dtype.size, len(values)).bit_length() - 1
            own = addresses[:count]
            if dtype.size == 1 and values[0].type == formats.AVX2_FLOATS and "avx2" in self.target.features:
                raw = formats.packed_bytes(values[:count], dtype)
            else:
                raw = self._encode(_concatenated(values[:count]), dtype)
            gaps = [address.known_distance(own[0]) for address in own]
            pieces = 1 if gaps == [i * self.lanes * dtype.size for i in range(count)] else count
            length = count * self.lanes // pieces
            for i in range(pieces):
                self._store_whole(raw.shuffle(range(i * length, (i + 1) * length)), own[i])
            values, addresses = values[count:], addresses[count:]

    def _store_whole(self, raw: Value, address: Value) -> None:
        if self.non_temporal:
            self.k.emit(VOID, f"store {raw}, {address}, align {NON_TEMPORAL_ALIGNMENT}, !nontemporal !{{i32 1}}")
        else:
            self.k.store(raw, address)

    def _store_bits(self, raw: Value, address: Value, dtype: DType, count: int, stride: Int) -> None:
        k = self.k
        if not _adjacent(stride, dtype):
            for lane in range(count):
                k.store(raw.lane(lane), address + lane * stride)
        elif self.non_temporal and count < self.lanes and not count % (piece := NON_TEMPORAL_ALIGNMENT // dtype.size):
            for first in range(0, count, piece):
                self._store_whole(raw.shuffle(range(first, first + piece)), address + first * dtype.size)
        elif self._is_masked(count):
            k.call(f"llvm.masked.store.{raw.type.suffix}.p0", VOID, raw, address, self.below(count))
        elif count == self.lanes:
            self._store_whole(raw, address)
        elif (half := _overlapping_half(count, dtype)) is not None:
            for first in (0, count - half):
                k.store(raw.shuffle(range(first, first + half)), address + first * dtype.size)
        else:
            k.store(raw.first(count), address)

    def non_temporal_if(self, wanted: bool, address: Value) -> Iterator["Vectors"]:
        """A block of code, with non-temporal stores where they are `wanted` and `address` is aligned for them."""
        if not wanted:
            yield self
            return
        aligned = (address.cast("ptrtoint", I64) % NON_TEMPORAL_ALIGNMENT).eq(0)
        for writer, condition in ((replace(self, non_temporal=True), aligned), (self, ~aligned)):
            with self.k.when(condition):
                yield writer

    def fence(self, wanted: bool) -> None:
        """On x86, non-temporal stores are not otherwise ordered before the end of the task."""
        if wanted and self.target.is_x86:
            self.k.call("llvm.x86.sse.sfence", VOID)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of up to `lanes` rows, in log2(lanes) rounds. Lanes of missing rows repeat a row."""
        n, block = self.lanes, 16 // self.itemsize
        vectors = [*rows, *[rows[-1]] * (n - len(rows))]
        # Zips inside each 128-bit block, then exchanges of whole blocks: single instructions on every target.
        zipped = [(lane // block * block + lane % block // 2) + n * (lane % 2) for lane in range(n)]
        for _ in range(block.bit_length() - 1):
            vectors = [
                vectors[base + i].shuffle([p + half for p in zipped], vectors[base + i + block // 2])
                for base in range(0, n, block)
                for i in range(block // 2)
                for half in (0, block // 2)
            ]
        width = block
        while width < n:
            low = [lane if not lane & width else n + lane - width for lane in range(n)]
            vectors = [
                vectors[i & ~width].shuffle([p + (i & width) for p in low], vectors[i | width]) for i in range(n)
            ]
            width *= 2
        return vectors

    def interleave(self, rows: Sequence[Value]) -> list[Value]:
        """As many vectors, which hold the first lane of every row, then the second, and so on."""
        n, whole = len(rows), _concatenated([*rows, *[rows[-1]] * ((1 << (len(rows) - 1).bit_length()) - len(rows))])
        picks = [place % n * self.lanes + place // n for place in range(n * self.lanes)]
        return [whole.shuffle(picks[start : start + self.lanes]) for start in range(0, len(picks), self.lanes)]

    def across(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """The reduction of a vector's lanes, in every lane."""
        width = self.lanes // 2
        while width:
            vector = combine(vector, vector.shuffle([lane ^ width for lane in range(self.lanes)]))
            width //= 2
        return vector

    def each_across(self, combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
        """Lane i is the reduction of the lanes of `vectors[i]`. Each round halves the number of vectors."""
        n, level, width = self.lanes, list(vectors), 1
        while width < n:
            level += level[-1:] * (len(level) % 2)
            own = [lane + n * bool(lane & width) for lane in range(n)]
            other = [(lane ^ width) + n * bool(lane & width) for lane in range(n)]
            level = [combine(a.shuffle(own, b), a.shuffle(other, b)) for a, b in zip(level[::2], level[1::2])]
            width *= 2
        return level[0]


def _gaps(dtype: DType) -> list[int]:
    """Where the parts of an element lie."""
    return [i * dtype.gap for i in range(dtype.parts)] if isinstance(dtype, VnniGroup) else [0]


def _joined(parts: Sequence[Value]) -> Value:
    """Each lane's parts side by side, in the order of memory."""
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    lanes, bits = first.type.lanes, first.type.bits
    zipped = first.shuffle([lane + side * lanes for lane in range(lanes) for side in (0, 1)], second)
    return zipped.bitcast(Type(f"i{2 * bits}", lanes))


def _concatenated(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = _concatenated(parts[: len(parts) // 2]), _concatenated(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)


def _parted(raw: Value, count: int) -> list[Value]:
    if count == 1:
        return [raw]
    parts = raw.bitcast(Type(f"i{raw.type.bits // count}", raw.type.lanes * count))
    return [parts.shuffle(range(part, parts.type.lanes, count)) for part in range(count)]


def _overlapping_half(count: int, dtype: DType) -> int | None:
    """The length of two moves that cover so many elements, where LLVM would take more, or take bytes one by one."""
    is_awkward = count.bit_count() > 2 or (count.bit_count() == 2 and count > 4 and dtype.size < 4)
    return 1 << count.bit_length() - 1 if is_awkward else None


def _adjacent(stride: Int, dtype: DType) -> bool:
    return stride is None or (isinstance(stride, int) and stride == dtype.size)
