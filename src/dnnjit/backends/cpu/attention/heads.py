"""What every attention kernel knows of its operands, and the steps of a softmax that is taken a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dnnjit.backends.cpu import formats
from dnnjit.backends.cpu.contraction.tile import lane_counts
from dnnjit.backends.cpu.epilogues import REDUCERS, BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import is_
from dnnjit.backends.cpu.spelling import evaluate
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.view import View
from dnnjit.expr import functions
from dnnjit.expr.coefficients import EXP
from dnnjit.expr.logarithms import LN2
from dnnjit.expr.node import Expr, X, walk
from dnnjit.expr.precision import Precision, polynomial
from dnnjit.expr.primitives import at_least, fma, from_bits
from dnnjit.ir.attention import Scores, changes
from dnnjit.ir.epilogue import RESULT, Epilogue
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Argument, Spec, runtime
from dnnjit.jit.values import I64, Int, Value

HIDDEN = float("-inf")  # the score of a key that a query does not see
ROW_UNROLL = 8  # vectors of a row that are moved in one step

greater = REDUCERS["max_skipping_nan"][1]  # a NaN reaches the result through its weight instead


@dataclass(frozen=True)
class InRuns(BoundEpilogue):
    """An epilogue in which some operands have one element for each run of columns, as grouped scales do."""

    runs: tuple[tuple[int, int, Int], ...] = ()  # the operand's number, the run's length and the bytes to the next

    def prepared(self, v: Vectors) -> BoundEpilogue:
        prepared = super().prepared(v)
        return replace(self, values=prepared.values, numbers=prepared.numbers)

    def moved(self, *index: Int) -> BoundEpilogue:
        """Moves the origin. Only one move in a sequence may leave column 0."""
        refs = list(super().moved(*index).refs)
        for number, length, step in self.runs:
            refs[number] = replace(refs[number], address=refs[number].address + index[-1] // length * step)
        return replace(self, refs=tuple(refs))


def bind_epilogue(epilogue: Epilogue, shaping: int = 1) -> BoundEpilogue:
    """Only a stride of 0 or of one element is compiled in: in the last `shaping` axes, or of a transposed operand."""

    def ref_of(view: View) -> Ref:
        ref = Ref.of(view, view.rank - (2 if Ref.exact(view).is_transposed else shaping))
        return replace(ref, strides=tuple(runtime(s.value) if isinstance(s, Argument) else s for s in ref.strides))

    width, views, runs = epilogue.shape[-1], list(epilogue.views), []
    for number, view in enumerate(epilogue.views):
        if view.shape[-1] != width:
            runs.append((number, width // view.shape[-1], runtime(view.strides[-1])))
            views[number] = view.slice(-1, 0, 1).broadcast(epilogue.shape)
    parts = tuple(map(ref_of, views)), epilogue.values, BoundEpilogue.of(epilogue).numbers
    return InRuns(*parts, tuple(runs)) if runs else BoundEpilogue(*parts)


def is_transposed(epilogue: BoundEpilogue) -> bool:
    return any(ref.is_transposed for ref in epilogue.refs)


@dataclass(frozen=True, kw_only=True)
class Heads(Spec):
    """`Scores`, bound to addresses inside a kernel."""

    q: BoundEpilogue
    k: BoundEpilogue
    v: BoundEpilogue
    modify: BoundEpilogue | None
    dropout: BoundEpilogue | None
    causal: str | None
    length: Ref | None
    outer: tuple[Int, ...]
    group: Int
    queries: Int
    keys: Int
    width: int
    value_width: int

    @staticmethod
    def of(scores: Scores, shaping: int) -> Heads:
        """`shaping` counts the last axes of the scores that a tile spans."""
        *outer, group, queries, keys = map(runtime, scores.modify.shape)
        modify, dropout = (bind_epilogue(b, shaping) if changes(b) else None for b in (scores.modify, scores.dropout))
        return Heads(
            q=bind_epilogue(scores.q),
            k=bind_epilogue(scores.k),
            v=bind_epilogue(scores.v),
            modify=modify,
            dropout=dropout,
            causal=scores.causal,
            length=Ref.of(scores.length, len(outer)) if scores.length else None,
            outer=tuple(outer),
            group=group,
            queries=queries,
            keys=keys,
            width=scores.k.shape[-1],
            value_width=scores.v.shape[-1],
        )

    def at(self, v: Vectors, index: Sequence[Int]) -> Heads:
        """One head of k and v with its group of query heads, prepared. Its `keys` are those before its length."""
        names = [name for name in ("q", "k", "v", "modify", "dropout") if getattr(self, name)]
        keys = self.length.at(*index).integer(v.k) if self.length else self.keys
        return replace(self, keys=keys, **{name: getattr(self, name).prepared(v).at(*index) for name in names})

    def reach(self, query: Int) -> Int:
        """The first key that a query does not see. It may be negative, or beyond the last key."""
        if self.causal is None:
            return self.keys
        return query + 1 + (self.keys - self.queries if self.causal == "bottom_right" else 0)

    def seen(self, k: Kernel, query: Int, first: Int, count: Int) -> Int:
        """How many of `count` keys from `first` a query sees."""
        return count if self.causal is None else k.clamp(self.reach(query) - first, 0, count)


def read(v: Vectors, row: BoundEpilogue, column: Int, count: int) -> Value:
    """An operand's vector at a column of its last axis. Lanes past `count` are 0."""
    return read_rows(v, row.moved(column).folded(v), 1, count)[0]


def read_rows(v: Vectors, epilogue: BoundEpilogue, rows: int, count: int) -> list[Value]:
    (tile,) = epilogue.evaluate(v, epilogue.values, rows, count)
    return [value if count == v.lanes else v.k.select(v.below(count), value, 0) for value in tile]


def columns(v: Vectors, width: int, unroll: int = ROW_UNROLL) -> Iterator[tuple[Int, int]]:
    """The first column and the lanes of each vector of a row."""
    whole = width // v.lanes * v.lanes
    for column in v.k.loop(0, whole, v.lanes, unroll=unroll):
        yield column, v.lanes
    for count in lane_counts(v, width - whole):
        yield whole, count


def _edge_tile(v: Vectors, ref: Ref, rows: int, valid: tuple[Int, Int]) -> list[Value]:
    """A tile of an operand that may end inside it, after `valid` rows and lanes. The rest is some finite number."""
    k = v.k
    needs = [n >= most for n, most, stride in zip(valid, (rows, v.lanes), ref.strides[-2:]) if not is_(stride, 0)]
    needs = [need for need in needs if need is not True]
    if not needs:
        return ref.read(v, rows, v.lanes)
    zero = k.constant(I64.times(v.lanes), 0) if v.whole else v.constant(0)
    inside, tile = needs[0] & needs[-1], [k.var(zero) for _ in range(rows)]
    with k.when(inside):
        for var, vector in zip(tile, ref.read(v, rows, v.lanes)):
            var.value = vector
    with k.when(~inside):
        element, size = formats.storage(ref.dtype), ref.dtype.size
        padded = Ref(k.local(rows * v.lanes * size), ref.dtype, (v.lanes * size, size))
        for i in range(rows):
            k.store(k.constant(element.times(v.lanes), 0), padded.at(i).address)
        for i, j in k.grid((k.min(valid[0], rows), k.min(valid[1], v.lanes))):
            k.store(k.load(element, ref.moved(i, j).address), padded.at(i, j).address)
        for var, vector in zip(tile, padded.read(v, rows, v.lanes)):
            var.value = vector
    return [var.value for var in tile]


def modified(v: Vectors, epilogue: BoundEpilogue, tile: Sequence[Value], valid: tuple[Int, Int]) -> list[Value]:
    """Applies an expression of RESULT to a tile of scores. Its operands are read only in the `valid` rows and lanes."""
    known = {
        node: _edge_tile(replace(v, whole=node.op == "load_integer"), epilogue.refs[node.payload], len(tile), valid)
        for node in walk(epilogue.values)
        if node.op in ("load", "load_integer")
    }
    return epilogue.evaluate(v, epilogue.values, len(tile), v.lanes, {RESULT: tile, **known})[0]


def lowest(v: Vectors) -> Value:
    """Where a running maximum starts. It is finite, so that hidden keys have a weight of 0 even if all are hidden."""
    return v.constant(float(np.finfo(v.compute_type.numpy).min))


@cache
def _weight(p: Precision) -> Expr:
    """e^X for X up to about 0, as 2^n 2^f. It is 1 at 0, and 0 from where 2^n has an exponent field of 0.

    log2(e) needs no second term: its error grows with |X|, but stays under that of rounding X itself.
    """
    x, rounder = at_least(X, (0.25 - p.bias) * LN2), p.rounder + p.bias
    rounded = fma(x, 1 / LN2, rounder)
    fraction = fma(x, 1 / LN2, rounder - rounded)
    power = polynomial(fraction, [c * LN2**i for i, c in enumerate(EXP[p.width])])
    return power * from_bits(p.exponent_field(rounded))


def weights(v: Vectors, differences: Sequence[Value]) -> list[Value]:
    """e to the power of each score less its maximum."""
    return evaluate(v, [_weight(Precision(v.compute_type.bits, v.target.fused))], {X: differences}, len(differences))[0]


@dataclass(frozen=True, kw_only=True)
class Results(Spec):
    """Where the normalised rows go. Both have the axes (*outer, group, queries, value width)."""

    epilogue: BoundEpilogue
    log_sum: Ref | None
    keeps_nan: bool
    has_voids: bool

    def at(self, *index: Int) -> Results:
        return replace(self, epilogue=self.epilogue.at(*index), log_sum=self.log_sum and self.log_sum.at(*index))

    def prepared(self, v: Vectors) -> Results:
        return replace(self, epilogue=self.epilogue.prepared(v))

    def store_row(self, v: Vectors, sums: Value, width: int, most: Value, total: Value) -> None:
        """`sums` points to a row's weighted values, and `total` is its sum of weights, relative to e^most."""
        factor, empty = (1 / total.lane(0)).splat(v.lanes), not self.keeps_nan and total.eq(0)
        if self.has_voids:  # a weight of 0 still passes on a NaN among the values
            factor, empty = v.k.select(empty | most.eq(v.compute_type.largest), 0, factor), False
        for column, count in columns(v, width):
            value = v.k.select(empty, 0, v.load(sums + column * v.itemsize) * factor)
            self.epilogue.moved(column).folded(v).tile(v, 1, count, [value])
        if self.log_sum:
            logarithm = functions.expand([functions.log(X)], v.compute_type.bits, v.target.fused)
            v.store(most + evaluate(v, logarithm, {X: [total]}, 1)[0][0], self.log_sum.address, self.log_sum.dtype, 1)
