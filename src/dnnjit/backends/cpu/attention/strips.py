"""Attention for many queries. A task takes some strips of them past every block of keys that they see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from dnnjit.backends.cpu.attention import blocks
from dnnjit.backends.cpu.attention.blocks import KEY_BLOCK, STRIP, Matrix, ScratchAllocator
from dnnjit.backends.cpu.attention.heads import HIDDEN, Heads, Results, greater, lowest, weights
from dnnjit.backends.cpu.runs import share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div, round_up
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value

EXP_ROWS = 2  # keys whose weights are computed in one step


class StripScratch(NamedTuple):
    keys: Matrix
    values: Matrix
    scores: Matrix
    factors: Matrix  # the online softmax's rescaling of each query's earlier sums
    queries: Matrix  # this field and those below it have a part for each strip
    sums: Matrix
    most: Matrix
    totals: Matrix

    @staticmethod
    def of(room: ScratchAllocator, lanes: int, strips: Int, width: int, value_width: int) -> "StripScratch":
        wide, width, value_width = STRIP * lanes, round_up(width, lanes), round_up(value_width, lanes)
        return StripScratch(
            room.matrix(KEY_BLOCK, width),
            room.matrix(KEY_BLOCK, value_width, spread=True),
            room.matrix(KEY_BLOCK, wide),
            room.matrix(1, wide),
            room.matrix(strips * width, wide),
            room.matrix(strips * wide, value_width),
            room.matrix(strips, wide),
            room.matrix(strips, wide),
        )


@dataclass(frozen=True, kw_only=True)
class AttendStrips(Spec):
    """Strip s of a head of k and v belongs to query head s % group. No bit depends on how tasks share the strips."""

    compute_type: DType
    heads: Heads
    results: Results
    parts: Int  # tasks for each head
    most_strips: Int  # of one task

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, wide = v.k, STRIP * v.lanes
        *index, part = k.digits(task, [*self.heads.outer, self.parts])
        head, results = self.heads.at(v, index), self.results.prepared(v).at(*index)
        allocator = ScratchAllocator(scratch, v.compute_type)
        room = StripScratch.of(allocator, v.lanes, self.most_strips, head.width, head.value_width)
        k_size = round_up(head.width, v.lanes)
        if head.causal:  # long tasks and short ones alternate, so that any range of tasks is a fair share
            part = k.select((part & 1).eq(0), self.parts - 1 - part // 2, part // 2)
        first, last = share(part, self.parts, ceil_div(head.queries, wide) * head.group)

        def strips() -> Iterator[tuple[Int, Int, Int, Int]]:
            """Each strip's number in the task, its query head, its first query and its number of queries."""
            for strip in k.loop(first, last):
                query = strip // head.group * wide
                yield strip - first, strip % head.group, query, k.min(head.queries - query, wide)

        for strip, member, query, queries in strips():
            blocks.copy_rows(v, head.q.at(member).moved(query, 0), room.keys, queries, wide, head.width)
            blocks.transpose_strip(v, room.keys, room.queries.moved(strip * k_size), head.width)
        blocks.fill(v, room.sums, 0, (last - first) * wide, head.value_width, v.constant(0))
        blocks.fill(v, room.most, 0, last - first, wide, lowest(v))
        blocks.fill(v, room.totals, 0, last - first, wide, v.constant(0))

        keys = head.seen(k, k.min(ceil_div(last, head.group) * wide, head.queries) - 1, 0, head.keys)
        for key in k.loop(0, keys, KEY_BLOCK):
            count = k.min(keys - key, KEY_BLOCK)
            padded = round_up(count, blocks.score_rows(v.target))
            blocks.copy_rows(v, head.k.moved(key, 0), room.keys, count, padded, head.width)
            blocks.copy_rows(v, head.v.moved(key, 0), room.values, count, count, head.value_width)
            for strip, member, query, queries in strips():
                seen = head.seen(k, query + queries - 1, key, count)
                with k.when(seen > 0):
                    _attend(v, head, room, strip, (member, query, key), (queries, seen))

        for strip, member, query, queries in strips():
            for row in k.loop(queries):
                most, total = (v.broadcast(matrix.at(strip, row)) for matrix in (room.most, room.totals))
                sums = room.sums.at(strip * wide + row)
                results.at(member, query + row).store_row(v, sums, head.value_width, most, total)


def _attend(
    v: Vectors, head: Heads, room: StripScratch, strip: Int, origin: tuple[Int, Int, Int], shape: tuple[Int, Int]
) -> None:
    """One strip against one block of keys. `origin` is the query head, the first query and the first key."""
    k, (member, query, key), (queries, keys) = v.k, origin, shape
    lefts, scores, height = range(0, STRIP * v.lanes, v.lanes), room.scores, blocks.score_rows(v.target)
    most = [k.var(v.load(room.most.at(strip, left))) for left in lefts]

    # The first `plain` rows of the product are final scores. The others join the maximum once they are.
    plain = 0 if head.modify else head.seen(k, query, key, keys) // height * height
    transposed = room.queries.moved(strip * round_up(head.width, v.lanes))
    for top, tile in blocks.multiply_scores(v, room.keys, keys, transposed, head.width, scores):
        with k.when(not head.modify and top < plain):
            for var, column in zip(most, zip(*tile.values())):
                var.value = reduce(greater, column, var.value)
    if head.modify:
        blocks.modify_strip(v, head.modify.at(member).moved(query, key), scores, scores, keys, queries)
    for row in k.loop(plain, keys):
        for left, var in zip(lefts, most):
            score = v.load(scores.at(row, left))
            if head.causal:
                score = k.select(blocks.first_lanes(v, key + row + 1 - head.reach(query + left)), HIDDEN, score)
                v.store(score, scores.at(row, left))
            var.value = greater(var.value, score)

    blocks.fill(v, scores, keys, round_up(keys, EXP_ROWS), STRIP * v.lanes, v.constant(HIDDEN))
    totals = [k.var(v.constant(0)) for _ in lefts]
    for top in k.loop(0, keys, EXP_ROWS, hot=True):
        places = [(j, scores.at(top + i, left)) for i in range(EXP_ROWS) for j, left in enumerate(lefts)]
        for (j, place), weight in zip(places, weights(v, [v.load(place) - most[j].value for j, place in places])):
            v.store(weight, place)
            totals[j].value += weight
    factors = weights(v, [v.load(room.most.at(strip, left)) - var.value for left, var in zip(lefts, most)])
    for left, var, total, factor in zip(lefts, most, totals, factors):
        v.store(var.value, room.most.at(strip, left))
        v.store(factor, room.factors.at(0, left))
        v.store(v.fma(v.load(room.totals.at(strip, left)), factor, total.value), room.totals.at(strip, left))

    if head.dropout:
        blocks.modify_strip(v, head.dropout.at(member).moved(query, key), scores, scores, keys, queries)
    _add_values(v, head, room, room.sums.moved(strip * STRIP * v.lanes), origin, shape)


def _add_values(
    v: Vectors, head: Heads, room: StripScratch, sums: Matrix, origin: tuple[Int, Int, Int], shape: tuple[Int, Int]
) -> None:
    """Adds weights @ v. A weight of 0 does not hide a NaN, so if a partly masked key has one, each query adds alone."""
    k, (_, query, key), (queries, keys), width = v.k, origin, shape, head.value_width
    shared = head.seen(k, query, key, keys)
    if head.causal:
        shared = k.select(blocks.all_finite(v, room.values, shared, keys, width), keys, shared)
    extents = STRIP * v.lanes, shared, width
    blocks.accumulate(v, room.scores, room.values, sums, extents, True, lambda i: v.broadcast(room.factors.at(0, i)))
    with k.when(bool(head.causal) and shared < keys, rare=True):
        for i in k.loop(queries):
            for j in k.loop(shared, head.seen(k, query + i, key, keys)):
                weight = v.broadcast(room.scores.at(j, i))
                blocks.add_row(v, weight, room.values.as_epilogue(v.compute_type).at(j), sums.moved(i), width)
