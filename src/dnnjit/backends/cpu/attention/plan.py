"""Which attention kernel runs, and how its work is cut into tasks."""

from math import prod

from dnnjit.backends.cpu.attention.blocks import STRIP, ScratchAllocator
from dnnjit.backends.cpu.attention.decode import AttendPieces, DecodeScratch, JoinPieces, piece_width
from dnnjit.backends.cpu.attention.heads import Heads, Results, bind_epilogue
from dnnjit.backends.cpu.attention.strips import AttendStrips, StripScratch
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.indexed import check_range
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.view import View, ceil_div, even_length
from dnnjit.ir.attention import LOG_SUM, Attention, Scores
from dnnjit.ir.epilogue import Epilogue
from dnnjit.jit.specs import runtime

FEW_QUERIES = 4  # with this many queries or fewer, a strip would be mostly empty, so the decode kernel runs
DECODE_ROWS = 4  # the most rows in a tile of the decode kernel
DECODE_TASKS = 64  # the keys are cut into pieces until there are so many tasks, whatever the number of threads
PIECE_KEYS = 256  # the fewest keys in a piece
LONGEST_PIECE = 4096  # the most keys in a piece
STRIPS_IN_L2 = 0.4  # the share of L2 that a task's queries and accumulators may take
LEAST_STRIPS = 4  # the fewest strips in a task, unless threads would idle: each task packs k and v anew
SOFTMAX_CYCLES = 8  # for a vector of scores


def check_length(schedule: Schedule, scores: Scores) -> None:
    if scores.length:
        check_range(schedule, scores.length, *scores.allowed)


def _results(form: Attention) -> Results:
    epilogue, log_sum = form.epilogue, None
    if epilogue.values[-1] is LOG_SUM:
        *stores, (view, _) = epilogue.stores()
        epilogue, log_sum = Epilogue.of(epilogue.shape, stores), Ref.of(view, view.rank)
    bound = bind_epilogue(epilogue)
    return Results(epilogue=bound, log_sum=log_sum, keeps_nan=form.keeps_nan, has_voids=form.has_voids)


def plan_attention(schedule: Schedule, form: Attention) -> None:
    check_length(schedule, form.scores)
    (_plan_decode if form.epilogue.shape[-2] <= FEW_QUERIES else _plan_strips)(schedule, form)


def _plan_strips(schedule: Schedule, form: Attention) -> None:
    heads, lanes = Heads.of(form.scores, 2), schedule.lanes(form.compute_type)
    *outer, group, queries, keys = form.scores.modify.shape
    widths, strips = heads.width + heads.value_width, ceil_div(queries, STRIP * lanes) * group
    seen = max(keys - queries / 2, keys / 2) if heads.causal else keys
    cycles = prod(outer) * strips * STRIP * (seen + lanes) * (widths * schedule.model.fma_cycles + SOFTMAX_CYCLES)
    fitting = int(STRIPS_IN_L2 * schedule.model.l2.size / (STRIP * schedule.target.vector_bytes * (widths + 2)))
    wanted = min(ceil_div(schedule.tasks(cycles, strips * prod(outer)), prod(outer)), strips // LEAST_STRIPS)
    needed = ceil_div(schedule.team(cycles), prod(outer))
    wanted = wanted if prod(outer) % schedule.team(cycles) else 1
    parts = min(strips, max(wanted, needed, ceil_div(strips, fitting or 1)))
    room, most = ScratchAllocator(0, form.compute_type), ceil_div(strips, parts)
    StripScratch.of(room, lanes, most, heads.width, heads.value_width)
    spec = AttendStrips(
        compute_type=form.compute_type,
        heads=heads,
        results=_results(form),
        parts=runtime(parts),
        most_strips=runtime(most),
    )
    schedule.launch(spec, prod(outer) * parts, cycles, room.taken, "attention")


def _plan_decode(schedule: Schedule, form: Attention) -> None:
    heads, compute_type, lanes = Heads.of(form.scores, 1), form.compute_type, schedule.lanes(form.compute_type)
    *outer, group, queries, keys = form.scores.modify.shape
    rows, widths, count = group * queries, heads.width + heads.value_width, prod(outer)
    height = even_length(group, DECODE_ROWS) if queries == 1 or group > 2 else DECODE_ROWS
    pieces = max(min(ceil_div(DECODE_TASKS, count), keys // PIECE_KEYS), ceil_div(keys, LONGEST_PIECE), 1)
    partial = View.dense((*outer, pieces, group, queries, piece_width(heads.value_width, lanes)), compute_type)
    strides = partial.strides[-4], *partial.strides[-2:]
    by_task = partial.restride((count * pieces, rows, partial.shape[-1]), strides)
    # Every element of k and v takes two loads for each row: its own, and a query's or a weight's.
    elements = count * (keys + lanes) * widths
    loading = 2 * elements * rows / lanes / schedule.model.load_ports
    cycles = schedule.model.roofline(loading, elements * compute_type.size)
    room = ScratchAllocator(0, compute_type)
    DecodeScratch.of(room, lanes, height, rows, heads.width, heads.value_width)
    spec = AttendPieces(
        compute_type=compute_type, heads=heads, height=height, pieces=runtime(pieces), partial=Ref.of(by_task, 2)
    )
    schedule.launch(spec, count * pieces, cycles, room.taken, "attention_decode")

    cycles = partial.size / lanes * 2
    tasks, shape = schedule.tasks(cycles, count * rows), tuple(map(runtime, form.epilogue.shape[:-1]))
    by_row = Ref.of(partial.move(-4, -2), partial.rank - 1)
    join = JoinPieces(
        compute_type=compute_type,
        partial=by_row,
        results=_results(form),
        shape=shape,
        pieces=runtime(pieces),
        value_width=heads.value_width,
        rows=runtime(count * rows),
        tasks=runtime(tasks),
    )
    schedule.launch(join, tasks, cycles, partial.shape[-1] * compute_type.size, "attention_decode")
