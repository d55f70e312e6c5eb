"""Instructions that add to a square of sums: Arm's 2 x 2 in one register, and Power's 4 x 4 in an accumulator.

Each gives the bits of the vector instructions that it replaces, so the last steps of k may use those. The operands keep
their layouts, and the sums are rearranged only for the length of the loop.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.dots import multiply_add
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.ir.dots import Dot
from dnnjit.jit.kernel import Var
from dnnjit.jit.values import FLOAT, I1, I8, Type, Value

LEAST_ROWS, LEAST_DEPTH = 4, 16  # fewer do not repay the shuffles of the operands, and of the sums
_HALVES, _ZIPS, _UNZIPS = ((0, 1, 4, 5), (2, 3, 6, 7)), ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 2, 4, 6), (1, 3, 5, 7))
_ACCUMULATOR, _BYTES = I1.times(512), I8.times(16)

Sums = Sequence[Sequence[Var]]
# For each turn of the loop: where each row's words start, and for each vector of columns its value at each step.
Turns = Iterable[tuple[Sequence[Value], Iterable[Sequence[Value]]]]


@dataclass(frozen=True)
class TwoByTwo:
    """Of each two rows' vectors, the upper holds the left square and the lower the right."""

    v: Vectors
    dot: Dot
    steps = 2

    def multiply(self, sums: Sums, turns: Turns) -> None:
        v, even, square = self.v, len(sums) // 2 * 2, replace(self.dot, intrinsic=self.dot.square)
        self._exchange(sums, _ZIPS if self.dot.swapped else _HALVES)  # swapped operands give transposed squares
        for starts, columns in turns:
            words = [v.k.load(FLOAT.times(2), start) for start in starts[:even]]
            pairs = [upper.shuffle(range(4), lower) for upper, lower in zip(words[::2], words[1::2])]
            odd_row = [v.broadcast(start + offset) for start in starts[even:] for offset in (0, 4)]
            for j, (first, second) in enumerate(columns):
                for side, lanes in enumerate(_ZIPS):
                    for pair, row in zip(pairs, sums[side::2]):
                        row[j].value = multiply_add(square, pair, first.shuffle(lanes, second), row[j].value)
                for word, column in zip(odd_row, (first, second)):
                    sums[-1][j].value = multiply_add(self.dot, word, column, sums[-1][j].value)
                v.settle([total for row in sums for total in row])
        self._exchange(sums, _UNZIPS if self.dot.swapped else _HALVES)

    @staticmethod
    def _exchange(sums: Sums, patterns: Sequence[Sequence[int]]) -> None:
        for upper, lower in zip(sums[::2], sums[1::2]):
            for first, second in zip(upper, lower):
                first.value, second.value = (first.value.shuffle(lanes, second.value) for lanes in patterns)


@dataclass(frozen=True)
class FourByFour:
    """Outer products of four rows' words and a vector of columns. Missing rows repeat the last, and are dropped."""

    v: Vectors
    intrinsic: str
    swapped: bool
    steps = 4

    def multiply(self, sums: Sums, turns: Turns) -> None:
        v, groups = self.v, [sums[i : i + 4] for i in range(0, len(sums), 4)]
        squares = [[v.k.var(self._joined([total.value for total in own])) for own in zip(*rows)] for rows in groups]
        for starts, columns in turns:
            by_step = [v.transpose([v.load(start) for start in starts[i : i + 4]]) for i in range(0, len(sums), 4)]
            for p, vectors in enumerate(zip(*columns)):
                for words, own in zip(by_step, squares):
                    for column, square in zip(vectors, own):
                        operands = [words[p].bitcast(_BYTES), column.bitcast(_BYTES)][:: -1 if self.swapped else 1]
                        square.value = v.k.call(self.intrinsic, _ACCUMULATOR, square.value, *operands)
        for rows, own in zip(groups, squares):
            for totals, square in zip(zip(*rows), own):
                for total, value in zip(totals, self._parted(square.value)):
                    total.value = value

    def _joined(self, rows: Sequence[Value]) -> Value:
        """The hardware numbers an accumulator's rows as big-endian lanes, so they go in backwards."""
        rows = self.v.transpose(rows) if self.swapped else [*rows, *[rows[-1]] * (4 - len(rows))]
        return self.v.k.call("llvm.ppc.mma.assemble.acc", _ACCUMULATOR, *(row.bitcast(_BYTES) for row in rows[::-1]))

    def _parted(self, square: Value) -> list[Value]:
        k = self.v.k
        parts = k.call("llvm.ppc.mma.disassemble.acc", Type(f"{{{', '.join([str(_BYTES)] * 4)}}}"), square)
        rows = [k.emit(_BYTES, f"extractvalue {parts}, {i}").bitcast(self.v.type) for i in range(4)]
        return self.v.transpose(rows) if self.swapped else rows


def unit_for(v: Vectors, dot: Dot | None) -> TwoByTwo | FourByFour | None:
    if dot is None:
        return FourByFour(v, v.target.outer, False) if v.target.outer and v.type.bits == 32 else None
    if dot.outer:
        return FourByFour(v, dot.outer, dot.swapped)
    return TwoByTwo(v, dot) if dot.square else None
