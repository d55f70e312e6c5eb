"""Attention for a few queries (flash decoding). It is bound by reading k and v, which are used in place.

The rows are every query of every head in a group. A task takes them past one piece of the keys, and leaves each row's
sums, maximum and total for `JoinPieces`. Memory is never idle: a block's values are prefetched while its keys are
multiplied, and the next block's keys while its values are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnjit.backends.cpu.attention import blocks
from dnnjit.backends.cpu.attention.blocks import Matrix, ScratchAllocator
from dnnjit.backends.cpu.attention.heads import (
    HIDDEN,
    Heads,
    Results,
    columns,
    greater,
    is_transposed,
    lowest,
    modified,
    read,
    weights,
)
from dnnjit.backends.cpu.contraction.tile import Tile, lane_counts
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div, round_up
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value

KEY_BLOCK = 16  # a multiple of every vector's lanes; also how far ahead memory is prefetched
KEYS_TOGETHER = 4  # the most keys in a tile. Each has its own accumulators, and they share a query's loads
PREFETCH_LEVEL = 1
STATISTICS = 2  # vectors after a row's sums: its maximum and its total, in every lane


class DecodeScratch(NamedTuple):
    keys: Matrix  # a block of k, if it lies transposed
    values: Matrix
    products: Matrix  # a vector for each row and key, whose lanes add up to the score
    scores: Matrix
    factors: Matrix
    queries: Matrix
    sums: Matrix

    @staticmethod
    def of(room: ScratchAllocator, lanes: int, height: int, rows: Int, width: int, value_width: int) -> "DecodeScratch":
        rows = round_up(rows, height)
        return DecodeScratch(
            room.matrix(KEY_BLOCK, round_up(width, lanes)),
            room.matrix(KEY_BLOCK, round_up(value_width, lanes)),
            room.matrix(height * KEY_BLOCK, lanes),
            room.matrix(height, KEY_BLOCK),
            room.matrix(height, lanes),
            room.matrix(rows, round_up(width, lanes)),
            room.matrix(rows, piece_width(value_width, lanes)),
        )


def piece_width(value_width: int, lanes: int) -> int:
    return int(round_up(value_width, lanes)) + STATISTICS * lanes


@dataclass(frozen=True, kw_only=True)
class AttendPieces(Spec):
    compute_type: DType
    heads: Heads
    height: int  # rows of a tile
    pieces: Int  # how many pieces one head's keys are split into
    partial: Ref  # (tasks, rows, piece width)

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k = v.k
        *index, piece = k.digits(task, [*self.heads.outer, self.pieces])
        head = self.heads.at(v, index)
        rows, wide = head.group * head.queries, piece_width(head.value_width, v.lanes)
        allocator = ScratchAllocator(scratch, v.compute_type)
        room = DecodeScratch.of(allocator, v.lanes, self.height, rows, head.width, head.value_width)
        padded = round_up(rows, self.height)
        for member in k.loop(head.group):
            queries = room.queries.moved(member * head.queries)
            blocks.copy_rows(v, head.q.at(member), queries, head.queries, head.queries, head.width)
        blocks.fill(v, room.queries, rows, padded, head.width, v.constant(0))
        blocks.fill(v, room.sums, 0, padded, wide, v.constant(0))
        blocks.fill(v, room.sums.moved(0, wide - STATISTICS * v.lanes), 0, padded, v.lanes, lowest(v))
        blocks.fill(v, room.products, 0, self.height * KEY_BLOCK, v.lanes, v.constant(0))
        blocks.fill(v, room.scores, 0, self.height, KEY_BLOCK, v.constant(0))
        blocks.fill(v, room.factors, 0, self.height, v.lanes, v.constant(0))

        keys = head.seen(k, head.queries - 1, 0, head.keys)
        for block in k.loop(*share(piece, self.pieces, ceil_div(keys, KEY_BLOCK))):
            key = block * KEY_BLOCK
            count = k.min(keys - key, KEY_BLOCK)
            key_rows = _in_rows(v, head.k.moved(key, 0), room.keys, count, head.width)
            here = replace(head, k=key_rows, v=_in_rows(v, head.v.moved(key, 0), room.values, count, head.value_width))
            for top in k.loop(0, rows, self.height):
                self._multiply_keys(v, here, room, top, count)
                for i in k.loop(k.min(rows - top, self.height)):
                    _weigh(v, head, room, top, i, key, count)
                self._add_values(v, here, room, top, shared := head.seen(k, 0, key, count))
                # A weight of 0 would not hide a NaN, so each row adds for itself the keys that only some see.
                for i in k.loop(k.min(rows - top, self.height)) if head.causal else ():
                    for j in k.loop(shared, head.seen(k, (top + i) % head.queries, key, count)):
                        weight = v.broadcast(room.scores.at(i, j))
                        blocks.add_row(v, weight, here.v.at(j), room.sums.moved(top + i), head.value_width)

        for row in k.loop(rows):
            for column, _ in columns(v, wide):
                v.store(v.load(room.sums.at(row, column)), self.partial.at(task, row, column).address)

    def _multiply_keys(self, v: Vectors, head: Heads, room: DecodeScratch, top: Int, count: Int) -> None:
        k = v.k
        together = min(KEYS_TOGETHER, 1 << (v.target.registers // 2 // self.height).bit_length() - 1)
        for first in k.loop(0, count, together, hot=True):
            places = [k.min(first + j, count - 1) for j in range(together)]  # the last key is repeated to fill the tile
            for place in places:
                blocks.prefetch_row(v, head.v.at(place), head.value_width, PREFETCH_LEVEL)
            tile = Tile(v, self.height, together)
            for column, lanes in columns(v, head.width):
                keys = [read(v, head.k.at(place), column, lanes) for place in places]
                for i, sums in enumerate(tile.accumulators):
                    query = v.load(room.queries.at(top + i, column))
                    for total, vector in zip(sums, keys):
                        total.value = v.fma(query, vector, total.value)
                v.settle([total for sums in tile.accumulators for total in sums])
            tile.save(room.products.at(first), KEY_BLOCK * room.products.pitch)

    def _add_values(self, v: Vectors, head: Heads, room: DecodeScratch, top: Int, count: Int) -> None:
        k, span = v.k, v.target.registers // 2 // self.height * v.lanes
        passes = Run.of(head.value_width, span, int)
        for number, width in passes.each(k, span):
            counts = lane_counts(v, width)
            lefts = [number * span + j * v.lanes for j in range(len(counts))]
            tile = Tile(v, self.height, len(counts))
            for j in k.loop(count, hot=True):
                later, part = k.digits(number * count + j, [None, passes.total])  # in the order of memory
                blocks.prefetch_row(v, head.k.at(KEY_BLOCK + later), head.width, PREFETCH_LEVEL, part, passes.total)
                shares = [v.broadcast(room.scores.at(i, j)) for i in range(self.height)]
                for left, lanes, sums in zip(lefts, counts, zip(*tile.accumulators)):
                    value = read(v, head.v.at(j), left, lanes)
                    for total, weight in zip(sums, shares):
                        total.value = v.fma(weight, value, total.value)
                v.settle([total for sums in tile.accumulators for total in sums])
            for i, row in enumerate(tile.values()):
                factor = v.load(room.factors.at(i))
                for left, value in zip(lefts, row):
                    v.store(v.fma(v.load(room.sums.at(top + i, left)), factor, value), room.sums.at(top + i, left))


def _in_rows(v: Vectors, block: BoundEpilogue, matrix: Matrix, count: Int, width: int) -> BoundEpilogue:
    if not is_transposed(block):
        return block
    blocks.copy_rows(v, block, matrix, count, count, width)
    return matrix.as_epilogue(v.compute_type)


def _statistics(v: Vectors, row: Value, value_width: int) -> Sequence[Value]:
    """The addresses of a row's maximum and total."""
    return [row + (round_up(value_width, v.lanes) + i * v.lanes) * v.itemsize for i in range(STATISTICS)]


def _weigh(v: Vectors, head: Heads, room: DecodeScratch, top: Int, i: Int, key: Int, count: Int) -> None:
    """Row `i` of a tile: its products become weights, with the keys in the lanes."""
    k, (member, query) = v.k, v.k.digits(top + i, [head.group, head.queries])
    most_at, total_at = _statistics(v, room.sums.at(top + i), head.value_width)
    old, seen = v.load(most_at), k.index(head.seen(k, query, key, count))
    most, total = k.var(old), k.var(v.constant(0))
    for left in k.loop(0, count, v.lanes):
        products = [v.load(room.products.at(i * KEY_BLOCK + left + j)) for j in range(v.lanes)]
        score = v.each_across(Value.__add__, products)
        if head.modify:
            (score,) = modified(v, head.modify.at(member).moved(query, key + left), [score], (1, count - left))
        score = k.select(blocks.first_lanes(v, seen - left), score, HIDDEN)
        v.store(score, room.scores.at(i, left))
        most.value = greater(most.value, score)
    new = v.across(greater, most.value)
    for left in k.loop(0, count, v.lanes):
        (weight,) = weights(v, [v.load(room.scores.at(i, left)) - new])
        total.value += weight
        if head.dropout:
            (weight,) = modified(v, head.dropout.at(member).moved(query, key + left), [weight], (1, count - left))
        v.store(weight, room.scores.at(i, left))
    (factor,) = weights(v, [old - new])
    v.store(factor, room.factors.at(i))
    v.store(new, most_at)
    v.store(v.fma(v.load(total_at), factor, v.across(Value.__add__, total.value)), total_at)


@dataclass(frozen=True, kw_only=True)
class JoinPieces(Spec):
    """Each row's pieces, added in order relative to their common maximum."""

    compute_type: DType
    partial: Ref  # (*outer, group, queries, pieces, piece width)
    results: Results
    shape: tuple[Int, ...]  # the axes before the pieces
    pieces: Int
    value_width: int
    rows: Int
    tasks: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, results, width = v.k, self.results.prepared(v), self.value_width
        sums = ScratchAllocator(scratch, v.compute_type).matrix(1, round_up(width, v.lanes))
        for row in k.loop(*share(task, self.tasks, self.rows)):
            index = k.digits(row, self.shape)
            most, total, pieces = k.var(lowest(v)), k.var(v.constant(0)), self.partial.at(*index)
            for piece in k.loop(self.pieces):
                most.value = greater(most.value, v.load(_statistics(v, pieces.at(piece).address, width)[0]))
            blocks.fill(v, sums, 0, 1, width, v.constant(0))
            for piece in k.loop(self.pieces):
                own_most, own_total = map(v.load, _statistics(v, pieces.at(piece).address, width))
                (factor,) = weights(v, [own_most - most.value])
                total.value = v.fma(own_total, factor, total.value)
                for column, _ in columns(v, width):
                    own = v.load(pieces.at(piece, column).address)
                    v.store(v.fma(own, factor, v.load(sums.at(0, column))), sums.at(0, column))
            results.at(*index).store_row(v, sums.address, width, most.value, total.value)
