"""The micro-kernels: an MR x NR tile of accumulators that stays in registers along K, and its epilogue."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import inf
from typing import Self

from dnnjit.backends.cpu import dots
from dnnjit.backends.cpu.contraction import mma
from dnnjit.backends.cpu.epilogues import BoundEpilogue, instruction_count, tree
from dnnjit.backends.cpu.runs import is_
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import F32, DType
from dnnjit.core.vnni import is_as
from dnnjit.ir.dots import Dot
from dnnjit.jit.kernel import Var
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

UNROLL = 4
INLINE_EPILOGUE = 6  # a longer epilogue is a loop over the tile's vectors, not a copy for each


@dataclass(frozen=True)
class Lines:
    """Rows of A, or vectors of B's columns: where each starts, and the bytes from one k to the next."""

    starts: Sequence[Value]
    step: Int
    dtype: DType
    counts: Sequence[int] = ()  # lanes of each vector that may be read; all of them by default

    def moved(self, offset: Int) -> Self:
        return replace(self, starts=[start + offset for start in self.starts])

    def vector(self, v: Vectors, address: Value, number: int, copy: int = 0) -> Value:
        """Loads vector `number` at step `copy` of a loop that is unrolled a multiple of `self.unroll` times."""
        return v.load(address, self.dtype, self.counts[number] if self.counts else 0)

    @property
    def unroll(self) -> int:
        return UNROLL


@dataclass(frozen=True)
class Prefetch:
    """Memory that a later tile will need. It is prefetched from `start`, `step` bytes for each k of this tile."""

    start: Value
    step: Int
    every: int = 2  # values of k from one prefetch to the next
    level: int = 2


def lane_counts(v: Vectors, columns: int) -> list[int]:
    return [min(v.lanes, columns - left) for left in range(0, columns, v.lanes)]


class Tile:
    """`rows` by `vectors` accumulators. With a dot `instruction`, the operands are VNNI groups."""

    def __init__(self, v: Vectors, rows: int, vectors: int, instruction: Dot | None = None) -> None:
        self.v, self.rows, self.vectors, self.instruction = v, rows, vectors, instruction
        self._multiply_add = v.fma if instruction is None else partial(dots.multiply_add, instruction)
        self.accumulators: list[list[Var]] = [[v.k.var(v.constant(0)) for _ in range(vectors)] for _ in range(rows)]

    def multiply(
        self, a: Lines, b: Lines, k_size: Int, prefetches: Sequence[Prefetch] = (), unroll: int = UNROLL
    ) -> None:
        """accumulators[i][j] += a[i, k] * b[k, j], with B's columns in the lanes and k in order."""
        v = self.v
        if (unit := mma.unit_for(v, self.instruction)) and self._suits_mma(a, b, k_size):
            unit.multiply(self.accumulators, self._mma_steps(a, b, k_size // unit.steps, unit.steps, prefetches))
            done = k_size // unit.steps * unit.steps
            a, b, k_size, prefetches, unroll = a.moved(done * a.step), b.moved(done * b.step), k_size - done, (), 1
        if self.instruction and 0 < self.instruction.lanes < v.lanes and type(b) is Lines:
            self._in_halves(a, b, k_size, prefetches, unroll)
            return
        # The tile's shorter side is held in registers, while the other side passes through one register.
        hold_columns = self.rows * self.vectors + self.vectors < v.target.registers and self.vectors <= self.rows
        pairs = [(i, j) for i in range(self.rows) for j in range(self.vectors)]
        # Each stream has a pointer of its own: from one counter, LLVM would multiply in the loop.
        along_a, along_b = v.k.var(0), v.k.var(b.starts[0])
        early = [v.k.var(stream.start) for stream in prefetches]
        gaps = [start.distance(b.starts[0]) for start in b.starts]
        for copy, _ in enumerate(v.k.loop(k_size, unroll=unroll, hot=True)):
            for stream, pointer in zip(prefetches, early) if copy < unroll else ():
                if copy % stream.every == 0:
                    v.k.prefetch(pointer.value, stream.level)
                    pointer.value += stream.every * stream.step
            rows: dict[int, Value] = {}
            columns: dict[int, Value] = {}
            for i, j in pairs if hold_columns else sorted(pairs, key=lambda pair: pair[1]):
                if j not in columns:
                    columns[j] = b.vector(v, along_b.value + gaps[j], j, copy)
                if i not in rows:
                    rows[i] = v.broadcast(a.starts[i] + along_a.value, a.dtype)
                if not (hold_columns and self.instruction and self.instruction.style == "pairs"):
                    total = self.accumulators[i][j]
                    total.value = self._multiply_add(rows[i], columns[j], total.value)
                elif j == self.vectors - 1:
                    self._add_pairs(self.accumulators[i], rows[i], columns.values())
                if self.vectors == 1 and i == self.rows // 2 and 2 * self.rows >= v.target.registers:
                    v.settle(self.each)  # LLVM would load every row first, and spill an accumulator
            v.settle(self.each)
            along_a.value += a.step
            along_b.value += b.step

    def _in_halves(self, a: Lines, b: Lines, k_size: Int, prefetches: Sequence[Prefetch], unroll: int) -> None:
        """For a dot instruction of half the vector width: takes each vector of columns as a tile of half vectors."""
        v = self.v
        narrow = replace(v, target=replace(v.target, vector_bytes=v.target.vector_bytes // 2))
        for j, start in enumerate(b.starts):
            with v.k.scope():
                counts = lane_counts(narrow, b.counts[j] if b.counts else v.lanes)
                starts = [start + half * narrow.lanes * b.dtype.size for half in range(len(counts))]
                part = Tile(narrow, self.rows, len(counts), self.instruction)
                part.multiply(a, Lines(starts, b.step, b.dtype, counts), k_size, () if j else prefetches, unroll)
                for accumulators, halves in zip(self.accumulators, part.values()):
                    whole = halves[0].shuffle(range(v.lanes), halves[-1])
                    accumulators[j].value = dots.add_accumulators(self.instruction, accumulators[j].value, whole)

    def _suits_mma(self, a: Lines, b: Lines, k_size: Int) -> bool:
        is_short = self.rows < mma.LEAST_ROWS or (isinstance(k_size, int) and k_size < mma.LEAST_K)
        return not is_short and is_(a.step, F32.size) and is_as(a.dtype, F32) and is_as(b.dtype, F32)

    def _mma_steps(self, a: Lines, b: Lines, count: Int, steps: int, prefetches: Sequence[Prefetch]) -> mma.Steps:
        """The loop over K for an MMLA tile, `steps` at a time.

        Each vector of columns is loaded when it is asked for.
        """
        v, gaps = self.v, [start.distance(b.starts[0]) for start in b.starts]
        along_a, along_b, early = v.k.var(0), v.k.var(b.starts[0]), [v.k.var(stream.start) for stream in prefetches]
        for _ in v.k.loop(count, hot=True):
            for stream, pointer in zip(prefetches, early):
                for p in range(0, steps, stream.every):
                    v.k.prefetch(pointer.value + p * stream.step, stream.level)
                pointer.value += steps * stream.step
            places = [[along_b.value + gap + p * b.step for p in range(steps)] for gap in gaps]
            columns = ([b.vector(v, place, j) for place in own] for j, own in enumerate(places))
            yield [start + along_a.value for start in a.starts], columns
            along_a.value += steps * a.step
            along_b.value += steps * b.step

    def _add_pairs(self, accumulators: Sequence[Var], row: Value, columns: Iterable[Value]) -> None:
        """Does all of a row's multiplies before its adds.

        Interleaved, the adds take the multipliers' ports more often.
        """
        v = self.v
        with v.k.scope():
            products = [v.k.var(self._multiply_add(row, column, v.constant(0))) for column in columns]
            v.settle(products)
            for total, own in zip(accumulators, products):
                total.value = dots.add_accumulators(self.instruction, total.value, own.value)
            v.settle(accumulators)

    def dot(self, a: Lines, b: Lines, vectors: Int, rest: int, distance: Int = 0) -> list[list[Value]]:
        """Dot products with k in the lanes: each of `b.starts` is one column. Gives one vector for each row."""
        v = self.v

        def step(p: Int, count: int) -> None:
            rows = [v.load(start + p * v.lanes * a.step, a.dtype, count) for start in a.starts]
            for j, start in enumerate(b.starts):
                column = v.load(start + p * v.lanes * b.step, b.dtype, count)
                for row, accumulators in zip(rows, self.accumulators):
                    accumulators[j].value = self._multiply_add(row, column, accumulators[j].value)

        for copy, p in enumerate(v.k.loop(vectors, unroll=2, hot=True)):
            if copy == 0 and not is_(distance, 0):
                for start in b.starts:
                    v.k.prefetch(start + p * v.lanes * b.step + distance, 2)
            step(p, v.lanes)
        if rest:
            step(vectors, rest)  # the other lanes are zero on both sides
        return [[v.each_across(partial(dots.add_accumulators, self.instruction), row)] for row in self.values()]

    @property
    def each(self) -> list[Var]:
        return [total for row in self.accumulators for total in row]

    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self.accumulators]

    def save(self, address: Value, down: Int = None) -> None:
        for total, place in self.places(address, down):
            self.v.store(total.value, place)

    def restore(self, address: Value, down: Int = None) -> None:
        for total, place in self.places(address, down):
            total.value = self.v.load(place)

    def places(self, address: Value, down: Int = None) -> list[tuple[Var, Value]]:
        size = self.v.target.vector_bytes
        down = self.vectors * size if down is None else down
        return [
            (t, address + i * down + j * size) for i, row in enumerate(self.accumulators) for j, t in enumerate(row)
        ]


def finish(v: Vectors, epilogue: BoundEpilogue, results: Sequence[Sequence[Value]], columns: int) -> None:
    """Applies the epilogue, whose origin is the tile's, and stores the results."""
    rows, counts, size = len(results), lane_counts(v, columns), v.target.vector_bytes
    is_long = instruction_count(epilogue.values) > INLINE_EPILOGUE or any(ref.is_transposed for ref in epilogue.refs)
    looped = 0 if not is_long or columns < 2 * v.lanes else columns // v.lanes
    if looped:
        spill = v.k.local(rows * looped * size)
        for i, row in enumerate(results):
            for j in range(looped):
                v.store(row[j], spill + (j * rows + i) * size)
    for j in range(looped, len(counts)):
        epilogue.moved(j * v.lanes).tile(v, rows, counts[j], [row[j] for row in results])
    for j in v.k.loop(looped):
        epilogue.moved(j * v.lanes).tile(v, rows, v.lanes, [v.load(spill + (j * rows + i) * size) for i in range(rows)])


def tiny(v: Vectors) -> float:
    """Below this, a sum may have had subnormal terms that matter."""
    return 2.0 ** (-80 if v.compute_type is F32 else -900)


def is_suspect(v: Vectors, size: Value) -> Value:
    """Whether any magnitude is not finite, or all are so small that subnormals may have gone into them."""
    return v.any(~(size < inf)) | (~v.any(size >= tiny(v)) & v.any(size > 0))


@contextmanager
def when_suspect(v: Vectors, values: Sequence[Value]) -> Iterator[None]:
    """A branch that runs where the results' sum `is_suspect`. A cheaper test comes first."""
    size = abs(tree(Value.__add__, values))
    with v.k.when(v.any(~(size < inf) | (size < tiny(v))), rare=True):
        with v.k.when(is_suspect(v, size)):
            yield


def prefetch_results(v: Vectors, epilogue: BoundEpilogue, rows: int, columns: int) -> None:
    """Prefetches what the epilogue will write or read, so that it arrives while the tile is multiplied."""
    for ref in epilogue.refs:
        (down, along), size = ref.strides[-2:], ref.dtype.size
        if is_(along, size) and not is_(down, 0):
            for i, offset in product(range(rows), range(0, columns * size, LINE)):
                v.k.prefetch(ref.address + i * down + offset)
        elif ref.is_transposed:
            for j in range(columns):
                v.k.prefetch(ref.moved(rows - 1, j).address)
