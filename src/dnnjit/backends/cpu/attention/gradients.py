"""Attention's gradients. The weights are computed again, a block at a time, from each query's log-sum-exp.

A task owns some blocks of one head's keys, and so their rows of dk and dv. It adds to a dq of its own. The blocks are
dealt out by shape alone, so the order of every sum is fixed.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from dnnjit.backends.cpu.attention import blocks
from dnnjit.backends.cpu.attention.blocks import KEY_BLOCK, STRIP, Matrix, ScratchAllocator
from dnnjit.backends.cpu.attention.heads import Heads, bind_epilogue, columns, greater, lowest, weights
from dnnjit.backends.cpu.attention.plan import SOFTMAX_CYCLES, check_length
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.expr.node import lift
from dnnjit.ir.attention import AttentionGradients
from dnnjit.ir.families import Nest
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import Int, Value

QUERY_BLOCK = 64  # K of the products for dk and dv, and a multiple of every strip's width
GRADIENT_TASKS = 8  # the keys are cut into pieces until there are so many tasks, whatever the number of threads
PIECES_BYTES = 64 << 20  # the most bytes that the pieces' copies of dq may take


class GradientScratch(NamedTuple):
    keys: Matrix
    values: Matrix
    dk: Matrix
    dv: Matrix
    queries: Matrix
    dy: Matrix
    strip: Matrix  # a strip of `queries` or of `dy`, transposed
    weights: Matrix
    ds: Matrix
    slopes: Matrix  # this field and those below it hold one strip
    kept: Matrix  # dropout's factors
    statistics: Matrix

    @staticmethod
    def of(room: ScratchAllocator, lanes: int, width: int, value_width: int) -> "GradientScratch":
        widths, wide = (round_up(width, lanes), round_up(value_width, lanes)), STRIP * lanes
        shapes = [
            *((KEY_BLOCK, n) for n in widths * 2),
            *((QUERY_BLOCK, n) for n in widths),
            (max(widths), wide),
            *[(KEY_BLOCK, QUERY_BLOCK)] * 2,
            *[(KEY_BLOCK, wide)] * 2,
            (2, wide),
        ]
        return GradientScratch(*(room.matrix(*shape, spread=True) for shape in shapes))


@dataclass(frozen=True, kw_only=True)
class AttendBackward(Spec):
    compute_type: DType
    heads: Heads
    slope: BoundEpilogue | None
    dy: BoundEpilogue
    statistics: tuple[Ref, Ref]  # log_sum and offset
    dv: Ref
    dk: Ref
    dq: Ref  # (*outer, pieces, group, queries, width), padded to whole strips and vectors
    ds: Ref | None  # (*outer, group, keys, queries), padded likewise
    pieces: Int

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k = v.k
        *index, piece = k.digits(task, [*self.heads.outer, self.pieces])
        own, head = self._at(v, index, piece), self.heads.at(v, index)
        room = GradientScratch.of(ScratchAllocator(scratch, v.compute_type), v.lanes, head.width, head.value_width)
        results = ((own.dk, room.dk, head.width), (own.dv, room.dv, head.value_width))
        for member in k.loop(head.group):
            rows = round_up(head.queries, STRIP * v.lanes)
            blocks.fill(v, own._dq(v, member), 0, rows, head.width, v.constant(0))
        for key in k.loop(piece * KEY_BLOCK, self.heads.keys, self.pieces * KEY_BLOCK):
            rows, count = k.min(self.heads.keys - key, KEY_BLOCK), k.clamp(head.keys - key, 0, KEY_BLOCK)
            padded = round_up(rows, blocks.score_rows(v.target))
            blocks.copy_rows(v, head.k.moved(key, 0), room.keys, count, padded, head.width)
            blocks.copy_rows(v, head.v.moved(key, 0), room.values, count, padded, head.value_width)
            for _, sums, width in results:
                blocks.fill(v, sums, 0, padded, width, v.constant(0))
            for member in k.loop(head.group):
                for query in k.loop(0, head.queries, QUERY_BLOCK):
                    queries = k.min(head.queries - query, QUERY_BLOCK)
                    seen = head.seen(k, query + queries - 1, key, count)
                    with k.when(seen > 0):
                        own._block(v, head, room, (member, query, key), queries, seen)
            for ref, sums, width in results:
                for row in k.loop(rows):
                    for column, lanes in columns(v, width):
                        v.store(v.load(sums.at(row, column)), ref.moved(key + row, column).address, count=lanes)

    def _at(self, v: Vectors, index: list[Int], piece: Int) -> "AttendBackward":
        return replace(
            self,
            slope=self.slope.prepared(v).at(*index) if self.slope else None,
            dy=self.dy.prepared(v).at(*index),
            statistics=(self.statistics[0].at(*index), self.statistics[1].at(*index)),
            dv=self.dv.at(*index),
            dk=self.dk.at(*index),
            dq=self.dq.at(*index, piece),
            ds=self.ds.at(*index) if self.ds else None,
        )

    def _dq(self, v: Vectors, member: Int) -> Matrix:
        return Matrix(self.dq.at(member).address, round_up(self.heads.width, v.lanes) * v.itemsize, v.itemsize)

    def _block(
        self, v: Vectors, head: Heads, room: GradientScratch, origin: tuple[Int, Int, Int], queries: Int, keys: Int
    ) -> None:
        """`origin` is the query head, the first query and the first key."""
        k, (member, query, key), wide = v.k, origin, STRIP * v.lanes
        padded = round_up(queries, wide)
        blocks.copy_rows(v, head.q.at(member).moved(query, 0), room.queries, queries, padded, head.width)
        blocks.copy_rows(v, self.dy.at(member).moved(query, 0), room.dy, queries, padded, head.value_width)
        for left in k.loop(0, queries, wide):
            for by_key, by_query, width, scores in (
                (room.keys, room.queries, head.width, room.weights),
                (room.values, room.dy, head.value_width, room.ds),
            ):
                blocks.transpose_strip(v, by_query.moved(left), room.strip, width)
                for _ in blocks.multiply_scores(v, by_key, keys, room.strip, width, scores.moved(0, left)):
                    pass
            strip = room._replace(weights=room.weights.moved(0, left), ds=room.ds.moved(0, left))
            self._differentiate(v, head, strip, (member, query + left, key), k.min(queries - left, wide), keys)
            dq = self._dq(v, member).moved(query + left)
            blocks.accumulate(v, strip.ds, room.keys, dq, (wide, keys, head.width), True)
        for scores, by_query, sums, width in (
            (room.weights, room.dy, room.dv, head.value_width),
            (room.ds, room.queries, room.dk, head.width),
        ):
            blocks.fill(v, scores, keys, round_up(keys, v.target.tile[0]), QUERY_BLOCK, v.constant(0))
            blocks.accumulate(v, scores, by_query, sums, (keys, queries, width), False)

    def _differentiate(
        self, v: Vectors, head: Heads, room: GradientScratch, origin: tuple[Int, Int, Int], queries: Int, keys: Int
    ) -> None:
        """A strip of q @ k.T becomes the weights after dropout, and one of dy @ v.T the gradient of q @ k.T."""
        k, (member, query, key), wide = v.k, origin, STRIP * v.lanes
        if head.dropout:
            blocks.fill(v, room.kept, 0, keys, wide, v.constant(1))
        for epilogue, source, result in (
            (self.slope, room.weights, room.slopes),
            (head.modify, room.weights, room.weights),
            (head.dropout, room.kept, room.kept),
        ):
            if epilogue:
                blocks.modify_strip(v, epilogue.at(member).moved(query, key), source, result, keys, queries)
        for lane in k.loop(wide):
            for row, ref in enumerate(self.statistics):
                value = v.broadcast(ref.at(member, query + k.min(lane, queries - 1)).address, ref.dtype)
                k.store(value.lane(0), room.statistics.at(row, lane))

        lefts = range(0, wide, v.lanes)
        log_sums = [greater(v.load(room.statistics.at(0, left)), lowest(v)) for left in lefts]
        for row in k.loop(keys, hot=True):
            scores = [v.load(room.weights.at(row, left)) - log_sum for left, log_sum in zip(lefts, log_sums)]
            for left, weight in zip(lefts, weights(v, scores)):
                if head.causal:
                    weight = k.select(blocks.first_lanes(v, key + row + 1 - head.reach(query + left)), 0, weight)
                dp, kept = v.load(room.ds.at(row, left)), weight
                if head.dropout:
                    dp, kept = (value * v.load(room.kept.at(row, left)) for value in (dp, weight))
                ds = weight * (dp - v.load(room.statistics.at(1, left)))
                if self.ds:
                    v.store(ds, self.ds.at(member, key + row, query + left).address)
                v.store(ds * v.load(room.slopes.at(row, left)) if self.slope else ds, room.ds.at(row, left))
                v.store(kept, room.weights.at(row, left))


def plan_attention_gradients(schedule: Schedule, form: AttentionGradients) -> None:
    check_length(schedule, form.scores)
    heads, compute_type, lanes = Heads.of(form.scores, 2), form.compute_type, schedule.lanes(form.compute_type)
    (*outer, group, queries, keys), (dv, dk, dq, *ds) = form.scores.modify.shape, form.gradients
    rows, affordable = round_up(queries, STRIP * lanes), PIECES_BYTES // max(dq.size * compute_type.size, 1)
    pieces = max(1, min(ceil_div(GRADIENT_TASKS, prod(outer)), ceil_div(keys, KEY_BLOCK), affordable))
    parts = View.dense((*outer, pieces, group, rows, round_up(heads.width, lanes)), compute_type)
    transposed = View.dense((*outer, group, keys, rows), compute_type)
    if ds:  # the kernel skips blocks of hidden keys
        schedule.add(Nest.fill(transposed, 0.0, compute_type))

    def ref(view: View) -> Ref:
        return Ref.of(view, view.rank)

    spec = AttendBackward(
        compute_type=compute_type,
        heads=heads,
        slope=None if form.slope.values == (lift(1.0),) else bind_epilogue(form.slope, 2),
        dy=bind_epilogue(form.dy),
        statistics=(ref(form.log_sum), ref(form.offset)),
        dv=ref(dv),
        dk=ref(dk),
        dq=ref(parts),
        ds=ref(transposed) if ds else None,
        pieces=runtime(pieces),
    )
    each = (3 * heads.width + 2 * heads.value_width) * schedule.model.fma_cycles + SOFTMAX_CYCLES
    cycles = prod(outer) * group * rows / lanes * keys * each / (2 if heads.causal else 1)
    room = ScratchAllocator(0, compute_type)
    GradientScratch.of(room, lanes, heads.width, heads.value_width)
    schedule.launch(spec, prod(outer) * pieces, cycles, room.taken, "attention_backward")

    parts = parts.slice(-2, 0, queries).slice(-1, 0, heads.width).move(-4, 0)
    summed = Nest.reduce("sum", parts, dq, compute_type)
    schedule.add(summed if pieces > 1 else Nest.copy(parts.at(0, 0), dq))
    if ds:
        schedule.add(Nest.copy(transposed.slice(-1, 0, queries).mT, ds[0]))
