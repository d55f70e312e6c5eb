"""An epilogue inside a kernel: its operands as addresses, and its expressions evaluated a small tile at a time."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from dnnjit.backends.cpu import formats
from dnnjit.backends.cpu.runs import is_
from dnnjit.backends.cpu.spelling import evaluate
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr import functions
from dnnjit.expr.node import Expr, walk
from dnnjit.ir.epilogue import INTEGER_REDUCTIONS, LEAVES, REDUCTIONS, RESULT, Epilogue
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Argument, Spec, runtime, specialized
from dnnjit.jit.values import DOUBLE, I64, Int, Value
from dnnjit.machine.model import MachineModel

Combine = Callable[[Value, Value], Value]


def _greater(a: Value, b: Value) -> Value:
    return a.k.select(a < b, b, a)


def _or_nan(b: Value, value: Value) -> Value:
    """A NaN where `b` is one. Setting every bit is one quick instruction, and a blend may be three."""
    if not b.type.is_float:
        return value
    return (value.bitcast(b.type.as_integer) | b.ne(b).cast("sext", b.type.as_integer)).bitcast(b.type)


_JOINS: dict[str, Combine] = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "max": lambda a, b: _or_nan(b, _greater(a, b)),
    "min": lambda a, b: _or_nan(b, a.k.select(b < a, b, a)),
    "max_skipping_nan": _greater,
}
# Each reduction's identity, and how it joins two partial results.
REDUCERS = {kind: (identity, _JOINS[INTEGER_REDUCTIONS.get(kind, kind)]) for kind, identity in REDUCTIONS.items()}


def tree(combine: Combine, values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


@dataclass(frozen=True)
class Ref(Spec):
    """A view inside a kernel: an address and strides, without a shape."""

    address: Int
    dtype: DType
    strides: tuple[Int, ...]

    @staticmethod
    def of(view: View, outer: int = 0) -> Ref:
        """Compiles in a stride of 0 or of one element, and specializes the others, but for the first `outer` axes."""
        strides = [
            runtime(stride) if axis < outer else stride if stride in (0, view.dtype.size) else specialized(stride)
            for axis, stride in enumerate(view.strides)
        ]
        return Ref(Argument(view.offset, view.buffer), view.dtype, tuple(strides))

    @staticmethod
    def exact(view: View) -> Ref:
        """For weights: every stride is compiled in."""
        return Ref(Argument(view.offset, view.buffer), view.dtype, view.strides)

    def moved(self, *index: Int) -> Ref:
        """With its origin at `index` of the last axes."""
        strides = self.strides[len(self.strides) - len(index) :]
        return replace(self, address=self.address + sum(i * stride for i, stride in zip(index, strides)))

    def at(self, *index: Int) -> Ref:
        """Indexes the first axes, and drops them."""
        offset = sum(i * stride for i, stride in zip(index, self.strides))
        return Ref(self.address + offset, self.dtype, self.strides[len(index) :])

    @property
    def is_transposed(self) -> bool:
        """Whether a tile's rows lie side by side in memory, and its lanes do not."""
        rows, lanes = self.strides[-2:]
        return is_(rows, self.dtype.size) and not is_(lanes, 0) and not is_(lanes, self.dtype.size)

    def integer(self, k: Kernel) -> Value:
        """The s32 or s64 at its origin: an index, a length or an offset."""
        return k.load(formats.storage(self.dtype), self.address).resize(I64, signed=True)

    def read(self, v: Vectors, rows: int, count: int) -> list[Value]:
        """A tile of the last two axes: a vector of `count` lanes for each row."""
        down, along = self.strides[-2:]
        if is_(down, 0):
            return [v.load(self.address, self.dtype, count, along)] * rows
        if not self.is_transposed or rows == 1:
            return [v.load(self.address + i * down, self.dtype, count, along) for i in range(rows)]
        widths = {top: self._widths(v, rows, count, top) for top in range(0, rows, v.lanes)}
        columns = [
            {top: v.load(self.moved(top, j).address, self.dtype, widths[top][j]) for top in widths}
            for j in range(count)
        ]
        return [row for top in widths for row in v.transpose([column[top] for column in columns])][:rows]

    def write(self, v: Vectors, vectors: Sequence[Value], count: int) -> None:
        (down, along), rows = self.strides[-2:], len(vectors)
        if count == v.lanes and is_(along, self.dtype.size) and not is_(down, 0) and v.packs(self.dtype, rows):
            v.store_packed(vectors, [self.address + i * down for i in range(rows)], self.dtype)
            return
        if not self.is_transposed or rows == 1:
            for i, vector in enumerate(vectors[: 1 if is_(down, 0) else rows]):
                v.store(vector, self.address + i * down, self.dtype, count, along)
            return
        if rows <= v.lanes // 2 and count == v.lanes and is_(along, rows * self.dtype.size):
            for i, vector in enumerate(v.interleave(vectors)):
                v.store(vector, self.address + i * v.lanes * self.dtype.size, self.dtype)
            return
        # The last rows go first: what their wide stores spill into the next column is then written over.
        for top in reversed(range(0, rows, v.lanes)):
            widths = self._widths(v, rows, count, top)
            for j, column in enumerate(v.transpose(vectors[top : top + v.lanes])[:count]):
                v.store(column, self.moved(top, j).address, self.dtype, widths[j])

    def _widths(self, v: Vectors, rows: int, count: int, top: int) -> list[int]:
        """How many lanes to move for each column. In a gapless tile, a whole vector that stays inside it will do."""
        gapless = is_(self.strides[-1], rows * self.dtype.size)
        whole = [gapless and j * rows + top + v.lanes <= rows * count for j in range(count)]
        return [v.lanes if fits else min(v.lanes, rows - top) for fits in whole]


@lru_cache(maxsize=1024)
def instruction_count(values: tuple[Expr, ...]) -> int:
    """About how many instructions the expressions take for a vector."""
    return sum(bool(node.args) for node in walk(functions.expand(values, 32, True)))


def epilogue_cycles(model: MachineModel, epilogue: Epilogue) -> float:
    """About how long its expressions take for a vector."""
    return instruction_count(epilogue.values) / model.vector_ops


@dataclass(frozen=True)
class BoundEpilogue(Spec):
    """An `Epilogue` whose views are `Ref`s: `values[i]` is stored to `refs[i]`."""

    refs: tuple[Ref, ...]
    values: tuple[Expr, ...]
    numbers: tuple[Int, ...] = ()  # the bits of f64s

    @staticmethod
    def of(epilogue: Epilogue, outer: int = 0) -> BoundEpilogue:
        numbers = tuple(runtime(struct.unpack("q", struct.pack("d", number))[0]) for number in epilogue.numbers)
        return BoundEpilogue(tuple(Ref.of(view, outer) for view in epilogue.views), epilogue.values, numbers)

    @staticmethod
    def copy(source: Ref, destination: Ref) -> BoundEpilogue:
        return BoundEpilogue((destination, source), (Expr("load", (), 1),))

    def prepared(self, v: Vectors) -> BoundEpilogue:
        """Expands the expressions to primitives, and broadcasts the numbers. Call it once, outside every loop."""
        conversion = "fptrunc" if v.compute_type.is_float else "fptosi"
        numbers = tuple(bits.bitcast(DOUBLE).cast(conversion, v.type).splat(v.lanes) for bits in self.numbers)
        return BoundEpilogue(self.refs, functions.expand(self.values, v.compute_type.bits, v.target.fused), numbers)

    def map(self, change: Callable[[Ref], Ref]) -> BoundEpilogue:
        return replace(self, refs=tuple(map(change, self.refs)))

    def moved(self, *index: Int) -> BoundEpilogue:
        return self.map(lambda ref: ref.moved(*index))

    def at(self, *index: Int) -> BoundEpilogue:
        return self.map(lambda ref: ref.at(*index))

    def folded(self, v: Vectors) -> BoundEpilogue:
        """The last axis as a tile whose rows are its successive vectors."""
        return self.map(lambda ref: replace(ref, strides=(ref.strides[-1] * v.lanes, ref.strides[-1])))

    def leaf(self, v: Vectors, node: Expr, rows: int, count: int) -> list[Value]:
        """A leaf's vector for each row of a tile."""
        if node.op == "number":
            return [self.numbers[node.payload]] * rows
        k, ref = v.k, self.refs[node.payload]
        if node.op != "position":
            return ref.read(replace(v, whole=node.op == "load_integer"), rows, count)
        steps = k.constant(I64.times(v.lanes), range(v.lanes)) * ref.strides[-1]
        return [steps + ref.moved(i, 0).address.cast("ptrtoint", I64) for i in range(rows)]

    def evaluate(
        self,
        v: Vectors,
        roots: Sequence[Expr],
        rows: int,
        count: int,
        known: Mapping[Expr, Sequence[Value]] | None = None,
    ) -> list[list[Value]]:
        """For each root, its vector in each row of the tile at the origin. A `reduce` node runs over those rows."""
        found = dict(known or {})
        for node in walk(roots, found.__contains__):
            if node in found:
                continue
            if node.op in LEAVES or node.op == "number":
                found[node] = self.leaf(v, node, rows, count)
            elif node.op in ("keep", "reduce"):
                (column,) = self.evaluate(v, node.args, rows, count, found)
                found[node] = column if node.op == "keep" else [tree(REDUCERS[node.payload][1], column)] * rows
        return evaluate(v, roots, found, rows)

    def tile(self, v: Vectors, rows: int, count: int, results: Sequence[Value] = ()) -> None:
        """Computes and stores `rows` by `count` elements at the origin. Every load comes before any store."""
        self.store(self._mover(v), rows, count, {RESULT: results} if results else {})

    def store(self, v: Vectors, rows: int, count: int, known: Mapping[Expr, Sequence[Value]]) -> None:
        """As `tile`, for a kernel that supplies leaves other than RESULT."""
        for ref, vectors in zip(self.refs, self.evaluate(v, self.values, rows, count, known)):
            ref.write(v, vectors, count)

    def wide_tile(self, v: Vectors, rows: int, vectors: int) -> None:
        """As `tile`, for several whole vectors. Each row's stores come together, so that they fill a cache line."""
        v, parts = self._mover(v), [self.moved(j * v.lanes) for j in range(vectors)]
        values = [part.evaluate(v, self.values, rows, v.lanes) for part in parts]
        for output, row, j in product(range(len(self.values)), range(rows), range(vectors)):
            parts[j].refs[output].moved(row, 0).write(v, [values[j][output][row]], v.lanes)

    def _mover(self, v: Vectors) -> Vectors:
        """A plain copy within one type moves bits, and converts nothing."""
        is_copy = self.values == (Expr("load", (), 1),) and self.refs[0].dtype is self.refs[1].dtype
        return replace(v, raw=True) if is_copy and v.holds(self.refs[0].dtype) else v
