"""Chooses a nest's axis order, kernel and blocking."""

from dataclasses import replace
from math import prod

from dnnjit.backends.cpu.epilogues import BoundEpilogue, epilogue_cycles, instruction_count
from dnnjit.backends.cpu.narrowing import fills_s16_lanes, is_exact_in_s16
from dnnjit.backends.cpu.nest.maps import Map
from dnnjit.backends.cpu.nest.passes import ride_along
from dnnjit.backends.cpu.nest.reductions import CHAIN_VECTORS, AcrossLanes, AlongLanes, held_bytes, keep_count
from dnnjit.backends.cpu.nest.rewrites import (
    in_pieces,
    in_slabs,
    interleaved,
    invariants_first,
    map_rows_together,
    rows_together,
)
from dnnjit.backends.cpu.nest.strips import has_short_rows, launch_short_rows
from dnnjit.backends.cpu.nest.traffic import PREFETCH_BYTES, far_inputs, is_far, is_ragged, prefers_non_temporal
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import F32, F64, S16, DType
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.expr.functions import FUNCTIONS
from dnnjit.expr.node import rewrite, walk
from dnnjit.ir.epilogue import Epilogue, merged
from dnnjit.ir.families import Nest
from dnnjit.jit.specs import constant, runtime, specialized
from dnnjit.machine.model import LINE, PAGE

SHORT_REDUCTION = 16  # a reduction of up to this many terms stays in registers, one row of a tile for each
# A longer reduction is split into pieces, by its shape alone: threads can share it, and no chain of additions gets
# long.
LONGEST_ALONG, PIECE_ALONG = 1 << 16, 1 << 13
LONGEST_ACROSS, PIECE_ACROSS = 1 << 11, 1 << 8
MOST_LINES = 1 << 11  # rows along the lanes, however short, that one reduction takes whole
# The sides of a transposition's blocks: memory wants longer runs than L3 does.
CACHE_BLOCK, MEMORY_BLOCK = (256, 32), (4096, 16)
STRIP_BYTES = 8192  # the most bytes of partial results across the lanes, so that they stay in L1
BAND_BYTES, MOST_BAND_ROWS = 4096, 16  # a band is the rows that take their passes together: its most bytes and rows
SLABS_IN_CACHE = 4
NARROW_VECTORS = 2  # a row of this few vectors keeps its accumulators in registers, when reduced across the lanes
LONG_ROW, FEW_ROWS = 32, 64  # with more vectors in a row, or fewer rows, a remainder may go an element at a time
ROW_CYCLES = 30  # The latency of finishing one row's reduction.
UNROLLED_INSTRUCTIONS = 128  # a loop's body is unrolled up to about this size


def plan_nest(schedule: Schedule, nest: Nest) -> None:
    epilogue, is_reduced = _simplified(nest)
    lanes, shape = schedule.lanes(nest.compute_type), epilogue.shape
    inner = [axis for axis, flag in enumerate(is_reduced) if flag]
    outer = [axis for axis, flag in enumerate(is_reduced) if not flag]
    if not inner:
        once = rewrite(epilogue.values, lambda node: node.args[0] if node.op == "reduce" else None)
        _plan_map(schedule, replace(epilogue, values=once), nest.compute_type)
    elif len(inner) == 1 and outer and shape[inner[0]] <= SHORT_REDUCTION and shape[outer[-1]] >= lanes // 2:
        _launch_map(schedule, _ordered(epilogue, [*outer[:-1], *inner, outer[-1]]), nest.compute_type, shape[inner[0]])
    else:
        along = is_reduced[-1]
        epilogue = _ordered(epilogue, outer + inner if along else outer[:-1] + inner + outer[-1:])
        axes = range(len(outer) - (not along), len(shape) - (not along))
        count = rows_together(epilogue, lanes) if not along and all(view.strides[-2] for view in epilogue.inputs) else 1
        if count > 1 and not (shape[-1] % lanes == 0 and shape[-1] <= NARROW_VECTORS * lanes):
            for slab in in_slabs(epilogue, axes, schedule.model.l3.size // SLABS_IN_CACHE):
                schedule.add(*interleaved(slab, nest.compute_type, axes, count))
        elif piece := _piece(epilogue, axes, along):
            for slab in in_slabs(epilogue, axes, schedule.model.l3.size // SLABS_IN_CACHE):
                schedule.add(*in_pieces(slab, nest.compute_type, axes, piece))
        else:
            (_launch_along if along else _launch_across)(schedule, epilogue, nest.compute_type, axes)


def _piece(epilogue: Epilogue, axes: range, along: bool) -> int:
    """How many terms each piece of a long reduction has. 0 for one that is taken whole."""
    terms = prod(epilogue.shape[axis] for axis in axes)
    if along:
        most = MOST_LINES * epilogue.shape[-1]
        return min(PIECE_ALONG, most // 2) if terms > min(LONGEST_ALONG, most) else 0
    # A pass that also stores may take its rows one by one, which makes its chains as long as the axis.
    return PIECE_ACROSS if terms > (2 * PIECE_ACROSS if _stores_as_it_sums(epilogue, axes) else LONGEST_ACROSS) else 0


def _ordered(epilogue: Epilogue, axes: list[int]) -> Epilogue:
    return epilogue.map(lambda view: view.permute(axes))


def _simplified(nest: Nest) -> tuple[Epilogue, list[bool]]:
    """The axes in the memory order of the main operand, as few as all operands allow, and whether each is reduced."""
    epilogue = nest.epilogue
    reduces = any(node.op == "reduce" for node in walk(epilogue.values))
    main = max(epilogue.views, key=lambda view: prod(n for n, stride in zip(view.shape, view.strides) if stride))
    axes = [axis for axis in main.order if epilogue.shape[axis] != 1]
    views, flags = [view.permute(axes) for view in epilogue.views], [reduces and axis in nest.reduced for axis in axes]
    for axis in reversed(range(len(axes) - 1)):
        if flags[axis] == flags[axis + 1] and (fewer := merged(views, axis, axis + 2)):
            views = fewer
            del flags[axis]
    return replace(epilogue, views=tuple(views)), flags


def _cycles(schedule: Schedule, epilogue: Epilogue, lanes: int) -> float:
    """The estimate sizes the team, which must pay even when each thread finds its share in its own L2."""
    model, traffic = schedule.model, sum(view.dtype.size for view in epilogue.views if any(view.strides))
    return prod(epilogue.shape) * model.roofline(epilogue_cycles(model, epilogue) / lanes, traffic, model.l2.size)


def _unroll(epilogue: Epilogue, most: int) -> int:
    size = instruction_count(epilogue.values) + len(epilogue.views)
    return next((n for n in (8, 4, 2) if n <= most and n * size <= UNROLLED_INSTRUCTIONS), 1)


def _suits_short_rows(schedule: Schedule, epilogue: Epilogue, lanes: int, together: int) -> bool:
    """Whether to use `ShortRows`. Rows that would leave lanes idle do better taken `together`, where they can be."""
    out = epilogue.outputs[0]
    if schedule.general or not has_short_rows(epilogue):
        return False
    if together > 1:
        return not out.shape[-1] % lanes
    has_gaps = out.strides[-2] != out.shape[-1] * out.dtype.size
    return out.shape[-1] > lanes // 2 or (has_gaps and not instruction_count(epilogue.values))


def _plan_map(schedule: Schedule, epilogue: Epilogue, compute_type: DType) -> None:
    while len(epilogue.shape) < 2:
        epilogue = epilogue.map(lambda view: view.insert(0))
    lanes, shape, (*above, last) = schedule.lanes(compute_type), epilogue.shape, range(len(epilogue.shape))
    if not (schedule.general or schedule.steady) and (nests := invariants_first(epilogue, compute_type)):
        schedule.add(*nests)
        return
    if compute_type is F64 and epilogue.is_copy and epilogue.outputs[0].dtype.size < F64.size:  # it only moves bits
        compute_type, lanes = F32, schedule.lanes(F32)
    count = 1 if compute_type is S16 else rows_together(epilogue, lanes)
    if _suits_short_rows(schedule, epilogue, lanes, count):
        cycles = _cycles(schedule, epilogue, min(lanes, shape[last]))
        launch_short_rows(schedule, epilogue, compute_type, _unroll(epilogue, 4), cycles)
        return
    if count > 1:
        schedule.add(*map_rows_together(epilogue, compute_type, count))
        return
    if compute_type is not S16 and fills_s16_lanes(schedule, epilogue.views) and is_exact_in_s16(epilogue):
        _plan_map(schedule, epilogue, S16)
        return
    strided = [view for view in epilogue.inputs if view.strides[last] not in (0, view.dtype.size)]
    crossing = [axis for view in strided for axis in above if view.strides[axis] == view.dtype.size]
    second = crossing[0] if crossing else above[-1]
    above.remove(second)
    if shape[last] <= lanes // 2 + bool(crossing) * lanes and shape[second] >= lanes:  # too short to fill the lanes
        _launch_map(schedule, _ordered(epilogue, [*above, last, second]), compute_type, shape[last])
    else:
        # A transposed tile is a cache line each way if it only copies, since half a line may be evicted unused.
        out = epilogue.outputs[0]
        whole_lines = crossing and not instruction_count(epilogue.values) and out.strides[last] == out.dtype.size
        side = max(lanes, LINE // compute_type.size) if whole_lines else lanes
        height = 1 if not crossing else shape[second] if shape[second] < side + lanes else side
        _launch_map(schedule, _ordered(epilogue, [*above, second, last]), compute_type, height, side // lanes)


def _launch_map(schedule: Schedule, epilogue: Epilogue, compute_type: DType, height: int, wide_tile: int = 1) -> None:
    (*outer, rows, columns), lanes = epilogue.shape, schedule.lanes(compute_type)
    cycles, planes = _cycles(schedule, epilogue, lanes), prod(outer)
    tiles, vectors = ceil_div(rows, height), ceil_div(columns, lanes)
    tasks = schedule.tasks(cycles, planes * tiles * vectors)
    # Cut rows first, then columns, until the blocks share out evenly. Transposed blocks must also fit in the cache.
    wanted = 1 if planes >= 4 * tasks or planes % tasks == 0 else tasks
    tall, wide = ceil_div(tiles, wanted), vectors
    if tiles < 4 * wanted and tiles % wanted and vectors >= 4 * wanted:
        tall, wide = tiles, ceil_div(vectors, 2 * wanted) * 2
    if rows > height > 1:
        sides = MEMORY_BLOCK if prod(epilogue.shape) * compute_type.size > schedule.model.l3.size // 2 else CACHE_BLOCK
        if rows <= sides[0] // 32:  # so few that the whole input of a long block stays in L2
            sides = rows, schedule.model.l2.size // 4 // (rows * compute_type.size)
        tall, wide = min(tall, ceil_div(sides[0], height)), min(wide, ceil_div(sides[1], lanes * wide_tile) * wide_tile)
    blocks = planes * ceil_div(tiles, tall) * ceil_div(vectors, wide)
    tasks = min(tasks, blocks)
    bound = BoundEpilogue.of(epilogue, len(outer))
    # The stride of a contiguous tile is compiled in, so that the kernel can see that it has no gaps.
    if rows == height > 1:
        refs = [
            replace(ref, strides=(*ref.strides[:-1], step))
            if (step := view.strides[-1]) == rows * view.dtype.size
            else ref
            for ref, view in zip(bound.refs, epilogue.views)
        ]
        bound = replace(bound, refs=tuple(refs))
    # One kernel serves every remainder, where that costs little beside the rest of the row or the call.
    any_rest = schedule.general and columns % lanes and (vectors > LONG_ROW or planes * rows <= FEW_ROWS)
    non_temporal = height == 1 and prefers_non_temporal(
        schedule, epilogue, compute_type, epilogue.outputs, by_lines=True
    )
    spec = Map(
        compute_type=compute_type,
        epilogue=bound,
        outer=tuple(map(runtime, outer)),
        height=height,
        rows=Run.of(rows, height),
        columns=Run(runtime(columns // lanes), 1) if any_rest else Run.of(columns, lanes),
        block=(runtime(tall), runtime(wide)),
        unroll=_unroll(epilogue, 4) if height == 1 else wide_tile,
        non_temporal=non_temporal,
        far=far_inputs(schedule, epilogue) if height == 1 else frozenset(),
        blocks=runtime(blocks),
        tasks=runtime(tasks),
        ragged=runtime(columns) if non_temporal and (any_rest or is_ragged(epilogue.outputs[0])) else None,
        singles=runtime(columns % lanes) if any_rest else None,
    )
    schedule.launch(spec, tasks, cycles)


def _full_outputs(epilogue: Epilogue, axes: range) -> list[View]:
    """The outputs that have an element for each index of the reduced `axes`."""
    return [view for view in epilogue.outputs if any(view.strides[axis] for axis in axes)]


def _stores_as_it_sums(epilogue: Epilogue, axes: range) -> bool:
    written = _full_outputs(epilogue, axes)
    stored = [value for view, value in zip(epilogue.outputs, epilogue.values) if view in written]
    return ride_along(stored, epilogue.values)


def _launch_along(schedule: Schedule, epilogue: Epilogue, compute_type: DType, axes: range) -> None:
    if not axes.start:
        epilogue, axes = epilogue.map(lambda view: view.insert(0)), range(1, axes.stop + 1)
    lanes = schedule.lanes(compute_type)
    outer, (*inner, columns) = epilogue.shape[: axes.start], epilogue.shape[axes.start :]
    cycles, size = _cycles(schedule, epilogue, lanes) + ROW_CYCLES * prod(outer), schedule.target.vector_bytes
    tasks, row_bytes = schedule.tasks(cycles, prod(outer)), prod(inner) * ceil_div(columns, lanes) * size
    band = max(1, min(MOST_BAND_ROWS, BAND_BYTES // row_bytes))
    held = held_bytes(epilogue, compute_type, schedule.target, axes)
    scratch = band * (held + keep_count(epilogue.values) * row_bytes)
    spec = AlongLanes(
        compute_type=compute_type,
        epilogue=BoundEpilogue.of(epilogue, len(outer)),
        outer=tuple(map(runtime, outer)),
        inner=tuple(map(runtime, inner)),
        columns=Run.of(columns, lanes, specialized),
        unroll=2 if any(node.op in FUNCTIONS for node in walk(epilogue.values)) else 4,
        units=runtime(prod(outer)),
        tasks=runtime(tasks),
        is_long=columns > CHAIN_VECTORS * lanes,
        by_row=frozenset(i for i, view in enumerate(epilogue.views) if view.strides[len(outer) - 1]),
        band=runtime(band),
        non_temporal=prefers_non_temporal(schedule, epilogue, compute_type, _full_outputs(epilogue, axes)),
    )
    schedule.launch(spec, tasks, cycles, scratch)


def _launch_across(schedule: Schedule, epilogue: Epilogue, compute_type: DType, axes: range) -> None:
    lanes, size, model = schedule.lanes(compute_type), schedule.target.vector_bytes, schedule.model
    outer, inner, columns = epilogue.shape[: axes.start], epilogue.shape[axes.start : -1], epilogue.shape[-1]
    cycles, vectors, keeps = _cycles(schedule, epilogue, lanes), ceil_div(columns, lanes), keep_count(epilogue.values)
    # A strip is as wide as leaves work for every thread, and, if it is read more than once, as fits L2.
    widest = min(STRIP_BYTES // size, ceil_div(vectors, ceil_div(schedule.team(cycles), prod(outer))))
    written, line = _full_outputs(epilogue, axes), max(1, LINE // size)
    is_single_pass = _stores_as_it_sums(epilogue, axes)
    if written and not is_single_pass:
        widest = min(widest, model.l2.size // 2 // (prod(inner) * size * max(keeps, 1)))
    width = min(vectors, round_up(even_length(vectors, max(widest, line)), line))
    units = prod(outer) * ceil_div(vectors, width)
    tasks = schedule.tasks(cycles, units)
    crowded = any(view.strides[-2] and view.strides[-2] % PAGE == 0 for view in epilogue.inputs)
    # From memory, rows that are read and written side by side are more than the hardware's prefetcher follows.
    is_strided = is_far(schedule, epilogue) and vectors > line
    in_order = is_strided and is_single_pass
    # Rows that far apart fall in a few cache sets.
    collides = is_single_pass and not written[0].strides[-2] % (PAGE // 4)
    unroll = 1 if in_order else max(2, _unroll(epilogue, 2 if collides else 4 if crowded else 8))
    mark = constant if width == vectors <= NARROW_VECTORS else runtime
    spec = AcrossLanes(
        compute_type=compute_type,
        epilogue=BoundEpilogue.of(epilogue, len(outer)),
        outer=tuple(map(runtime, outer)),
        inner=tuple(map(runtime, inner)),
        columns=Run.of(columns, lanes, mark),
        unroll=unroll,
        units=runtime(units),
        tasks=runtime(tasks),
        width=mark(width),
        prefetch_distance=runtime(max(unroll, PREFETCH_BYTES // (width * size)))
        if is_strided and not in_order
        else None,
        is_gapless=width == vectors
        and all(view.strides[-2] in (0, columns * view.strides[-1]) for view in epilogue.inputs if view.strides[-1]),
        far=far_inputs(schedule, epilogue) if outer and vectors <= line else frozenset(),
        non_temporal=prefers_non_temporal(schedule, epilogue, compute_type, written, min(columns, width * lanes)),
    )
    held = held_bytes(epilogue, compute_type, schedule.target, axes)
    schedule.launch(spec, tasks, cycles, (held + keeps * prod(inner) * size) * width)
