"""Instructions that update an MMLA tile of accumulators: Arm's 2 x 2 in one register, and Power's 4 x 4 (MMA).

Each gives the same bits as the vector instructions that it replaces, so the last steps of K may use those. The operands
keep their layouts, and the accumulators are rearranged only for the length of the loop.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.dots import multiply_add
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.ir.dots import Dot
from dnnjit.jit.kernel import Var
from dnnjit.jit.values import FLOAT, I1, I8, Type, Value

LEAST_ROWS, LEAST_K = 4, 16  # a smaller tile does not repay shuffling the operands and the accumulators
_HALVES, _ZIPS, _UNZIPS = ((0, 1, 4, 5), (2, 3, 6, 7)), ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 2, 4, 6), (1, 3, 5, 7))
_ACCUMULATOR, _BYTES = I1.times(512), I8.times(16)

Accumulators = Sequence[Sequence[Var]]
# For each iteration: where each row's VNNI groups start, and for each vector of columns its value at each step of K.
Steps = Iterable[tuple[Sequence[Value], Iterable[Sequence[Value]]]]


@dataclass(frozen=True)
class Mmla:
    """Arm's MMLA. Of two rows' vectors, the upper holds the left 2 x 2 tile and the lower holds the right one."""

    v: Vectors
    dot: Dot
    steps = 2

    def multiply(self, accumulators: Accumulators, loop: Steps) -> None:
        v, even, mma_tile = self.v, len(accumulators) // 2 * 2, replace(self.dot, intrinsic=self.dot.mmla)
        self._exchange(accumulators, _ZIPS if self.dot.swapped else _HALVES)  # swapped operands give transposed tiles
        for starts, columns in loop:
            groups = [v.k.load(FLOAT.times(2), start) for start in starts[:even]]
            pairs = [upper.shuffle(range(4), lower) for upper, lower in zip(groups[::2], groups[1::2])]
            odd_row = [v.broadcast(start + offset) for start in starts[even:] for offset in (0, 4)]
            for j, (first, second) in enumerate(columns):
                for side, lanes in enumerate(_ZIPS):
                    for pair, row in zip(pairs, accumulators[side::2]):
                        row[j].value = multiply_add(mma_tile, pair, first.shuffle(lanes, second), row[j].value)
                for group, column in zip(odd_row, (first, second)):
                    accumulators[-1][j].value = multiply_add(self.dot, group, column, accumulators[-1][j].value)
                v.settle([total for row in accumulators for total in row])
        self._exchange(accumulators, _UNZIPS if self.dot.swapped else _HALVES)

    @staticmethod
    def _exchange(accumulators: Accumulators, patterns: Sequence[Sequence[int]]) -> None:
        for upper, lower in zip(accumulators[::2], accumulators[1::2]):
            for first, second in zip(upper, lower):
                first.value, second.value = (first.value.shuffle(lanes, second.value) for lanes in patterns)


@dataclass(frozen=True)
class PowerMma:
    """Power's outer products of four rows and a vector of columns. Missing rows repeat the last, and are dropped."""

    v: Vectors
    intrinsic: str
    swapped: bool
    steps = 4

    def multiply(self, accumulators: Accumulators, loop: Steps) -> None:
        v, groups = self.v, [accumulators[i : i + 4] for i in range(0, len(accumulators), 4)]
        mma_tiles = [[v.k.var(self._joined([total.value for total in own])) for own in zip(*rows)] for rows in groups]
        for starts, columns in loop:
            by_step = [
                v.transpose([v.load(start) for start in starts[i : i + 4]]) for i in range(0, len(accumulators), 4)
            ]
            for p, vectors in enumerate(zip(*columns)):
                for lefts, own in zip(by_step, mma_tiles):
                    for column, mma_tile in zip(vectors, own):
                        operands = [lefts[p].bitcast(_BYTES), column.bitcast(_BYTES)][:: -1 if self.swapped else 1]
                        mma_tile.value = v.k.call(self.intrinsic, _ACCUMULATOR, mma_tile.value, *operands)
        for rows, own in zip(groups, mma_tiles):
            for totals, mma_tile in zip(zip(*rows), own):
                for total, value in zip(totals, self._parted(mma_tile.value)):
                    total.value = value

    def _joined(self, rows: Sequence[Value]) -> Value:
        """The hardware numbers an accumulator's rows as big-endian lanes, so they go in backwards."""
        rows = self.v.transpose(rows) if self.swapped else [*rows, *[rows[-1]] * (4 - len(rows))]
        return self.v.k.call("llvm.ppc.mma.assemble.acc", _ACCUMULATOR, *(row.bitcast(_BYTES) for row in rows[::-1]))

    def _parted(self, mma_tile: Value) -> list[Value]:
        k = self.v.k
        parts = k.call("llvm.ppc.mma.disassemble.acc", Type(f"{{{', '.join([str(_BYTES)] * 4)}}}"), mma_tile)
        rows = [k.emit(_BYTES, f"extractvalue {parts}, {i}").bitcast(self.v.type) for i in range(4)]
        return self.v.transpose(rows) if self.swapped else rows


def unit_for(v: Vectors, dot: Dot | None) -> Mmla | PowerMma | None:
    if dot is None:
        return PowerMma(v, v.target.outer, False) if v.target.outer and v.type.bits == 32 else None
    if dot.outer:
        return PowerMma(v, dot.outer, dot.swapped)
    return Mmla(v, dot) if dot.mmla else None
