"""Chooses how a matrix product runs: which side fills the lanes, what is packed, the blocking and the tasks."""

from dataclasses import dataclass, replace
from math import prod

from dnnjit.core.view import View, ceil_div, pieces, round_up
from dnnjit.cpu.contraction.gemm import Gemm
from dnnjit.cpu.contraction.panels import Panels, panel_width
from dnnjit.cpu.formula import Formula, Ref, weight
from dnnjit.cpu.runs import RowTiles, Run
from dnnjit.cpu.schedule import Schedule
from dnnjit.expr.node import lift
from dnnjit.forms.body import RESULT, Body, load, merged, reduced, with_result
from dnnjit.forms.families import Contraction, Nest
from dnnjit.isa.target import LINE, Target
from dnnjit.jit.specs import fixed, given, loose

# Cycles for each element of B that is packed, by how it lies: along its rows, along its columns, or neither.
PACK_ROWS, PACK_COLUMNS, PACK_SCATTERED = 0.2, 0.5, 1.5
SPLIT_DEPTH = 4096  # K is cut into slices this long, by shape alone, where M and N leave threads nothing to share
SPLIT_OUTPUTS = 64 * 64
STREAMED_ROWS = 16  # rows of a plain B that are read side by side when each is used only once or twice


@dataclass(frozen=True)
class Method:
    name: str
    cycles: float
    form: Contraction
    dots: bool  # k in the lanes, not B's columns


def plan_contraction(schedule: Schedule, form: Contraction) -> None:
    form = _simplified(form)
    *batch, m, n = form.body.shape
    depth = form.a.shape[-1]
    if depth == 0:
        schedule.add(Nest(with_result(form.body, lift(0.0)), form.real))
    elif depth >= 2 * SPLIT_DEPTH and prod(batch) * m * n <= SPLIT_OUTPUTS:
        _plan_slices(schedule, form)
    else:
        methods = sorted(_methods(schedule, form), key=lambda method: method.cycles)
        for method in methods[1:]:
            schedule.refuse(method.name, f"estimated at {method.cycles / methods[0].cycles:.2f} times the cycles")
        _launch(schedule, methods[0])


def _methods(schedule: Schedule, form: Contraction) -> list[Method]:
    """Either side may fill the lanes: C transposed is B transposed times A transposed."""
    flipped = Contraction(form.b.mT, form.a.mT, form.body.map(lambda view: view.mT), form.real)
    sides = [(form, ""), (flipped, "_transposed")]
    if _is_packable(form.b) and (_runs_along_k(form.a) or form.a.shape[-2] < 2 * schedule.lanes(form.real)):
        sides.pop()  # one layout serves every number of rows
    elif schedule.steady and not _is_packable(form.a.mT) and form.b.shape[-1] > 1:
        sides.pop()  # rows in the lanes would need a kernel for each remainder
    methods = [Method(f"gemm{suffix}", _outer_cycles(schedule, f), f, False) for f, suffix in sides]
    for f, suffix in sides:
        if _runs_along_k(f.b.mT) and not _is_packable(f.b):
            methods.append(Method(f"gemm_dots{suffix}", _dot_cycles(schedule, f), f, True))
    return methods


def _simplified(form: Contraction) -> Contraction:
    """With as few batch axes as possible. One that B does not follow joins M."""
    axes = [axis for axis, n in enumerate(form.body.shape) if n != 1 or axis >= form.a.rank - 2]
    b, *views = (view.permute(axes) for view in (form.b, form.a, *form.body.views))
    for axis in reversed(range(b.rank - 2)):
        if axis < b.rank - 3:
            b, *views = merged([b, *views], axis, axis + 2) or [b, *views]
        elif b.strides[axis] == 0 and (fewer := merged(views, axis, axis + 2)):
            b, views = b.at(axis, 0), fewer
    return Contraction(views[0], b, replace(form.body, views=tuple(views[1:])), form.real)


def _plan_slices(schedule: Schedule, form: Contraction) -> None:
    parts = View.dense([ceil_div(form.a.shape[-1], SPLIT_DEPTH), *form.body.shape], form.real)
    for start, count, depth in pieces(form.a.shape[-1], SPLIT_DEPTH):
        a, b = (
            view.slice(-1, start * SPLIT_DEPTH, count * depth).split(-1, count, depth).move(-2, 0)
            for view in (form.a, form.b.mT)
        )
        out = parts.slice(0, start, count)
        schedule.add(Contraction(a, b.mT, Body((out,), (RESULT,)), form.real))
    total = View.dense(form.body.shape, form.real)
    schedule.add(Nest(Body.of(parts.shape, [(total, reduced("sum", load(parts)))]), form.real, (0,)))
    schedule.add(Nest(with_result(form.body, load(total)), form.real))


def _is_packable(b: View) -> bool:
    return b.buffer.constant is not None and b.shape[-1] >= 4  # padding a thinner one would outweigh it


def _runs_along_k(a: View) -> bool:
    return a.strides[-1] == a.dtype.size


def _finish_cycles(form: Contraction) -> float:
    """For each vector of results."""
    crossed = sum(view.strides[-1] not in (0, view.dtype.size) for view in form.body.views if view.shape[-1] > 1)
    return 1 + weight(form.body.values) / 2.5 + 5 * crossed


def _pack_cycles(b: View) -> float:
    if b.strides[-1] == b.dtype.size or b.shape[-1] == 1:
        return PACK_ROWS
    return PACK_COLUMNS if _runs_along_k(b.mT) else PACK_SCATTERED


def _outer_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), depth = form.body.shape, form.a.shape[-1]
    vectors = ceil_div(n, schedule.lanes(form.real))
    multiply = depth * max(m * vectors / 2 * (1.3 if vectors == 1 else 1), 4)
    pack = 0 if _is_packable(form.b) else depth * n * _pack_cycles(form.b)
    rearrange = m * depth * PACK_COLUMNS * _needs_copy(schedule.target, form)
    rearrange *= 1 if m * depth * form.real.size < schedule.target.caches.l3 // 4 else 20  # fresh pages, in memory
    return float(prod(batch) * (multiply + pack + rearrange + m * vectors * _finish_cycles(form)))


def _dot_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), depth, lanes = form.body.shape, form.a.shape[-1], schedule.lanes(form.real)
    multiply = ceil_div(depth, lanes) * max(m * n * 0.58, ceil_div(m, 3) * 4)
    rearrange = 0 if _runs_along_k(form.a) else m * depth * PACK_COLUMNS + 200
    return float(prod(batch) * (multiply + rearrange + m * (2 * n + ceil_div(n, 4) * _finish_cycles(form))))


def _needs_copy(target: Target, form: Contraction) -> bool:
    """Whether A is better rewritten first: broadcasts convert slowly, and a stride along k wastes the cache."""
    a = form.a
    scattered = not _runs_along_k(a) and abs(a.strides[-1]) * a.shape[-1] > target.caches.l1
    return a.dtype is not form.real or (scattered and a.shape[-2] > 1)


def padded_rows(shape: tuple[int, ...], form: Contraction) -> View:
    """A fresh matrix whose rows are an odd number of cache lines apart, so that they fall in different sets."""
    lines = ceil_div(shape[-1] * form.real.size, LINE) | 1
    row = lines * LINE // form.real.size if lines > 8 else shape[-1]
    return View.dense([*shape[:-1], row], form.real).slice(-1, 0, shape[-1])


def tile_shape(target: Target, rows: int, vectors: int) -> tuple[int, int]:
    """The most rows, and the vectors, of a tile for a product of so many rows and vectors."""
    most, wide = target.tile
    if vectors < wide:
        return 8, vectors
    if rows <= 2 * most:  # few rows: widen the tile until its sums hide the multiplier's latency
        height = ceil_div(rows, ceil_div(rows, most))
        wide = max(wide, min(8, most * wide // height, (target.registers - 1 - height) // height))
        wide -= wide % target.tile[1] if wide > 4 else 0
    return most, min(wide, vectors)


def _launch(schedule: Schedule, method: Method) -> None:
    form, target, lanes = method.form, schedule.target, schedule.lanes(method.form.real)
    a, b, real, l2 = form.a, form.b, form.real, target.caches.l2
    (*batch, m, n), depth = form.body.shape, a.shape[-1]
    if not _runs_along_k(a) if method.dots else _needs_copy(target, form):
        source = a.distinct(len(batch))
        copy = padded_rows(source.shape, form)
        schedule.add(Nest.copy(source, copy))
        a = copy.broadcast(a.shape)

    if method.dots:
        most = 3 if target.registers < 32 else 4
        height = ceil_div(m, ceil_div(m, most))
        width = min(lanes, 8, n, (target.registers - 1 - height) // height // 2 * 2)
    else:
        most, vectors = tile_shape(target, m, ceil_div(n, lanes))
        width = vectors * lanes
    tiles, groups = ceil_div(m, most), ceil_div(n, width)

    panel, size = 0, loose
    if not method.dots and _is_packable(b):
        panel, size = panel_width(target, lanes, n), fixed
        laid = schedule.lay_out(b.distinct(len(batch)), Panels(panel))
        b = laid.broadcast([*batch, *laid.shape[-3:]])
        stage = b.dtype is not real and tiles > 2
    elif method.dots:
        stage = False
    else:
        # A plain B serves as it is while it fits the first cache level, or is used too little to repay a copy.
        in_place = _pack_cycles(b) == PACK_ROWS and (b.dtype is real or tiles <= 2)
        stage = not in_place or (tiles > 2 and abs(b.strides[-2]) * depth > target.caches.l1)
    streamed = not (panel or stage or method.dots) and abs(b.strides[-2]) * depth > l2 and groups > 1

    # KC keeps a tile of A and a group of B within the first level's reach. A chunk of B fills half of the second,
    # unless all of A fits there: then B passes through one group at a time.
    longest = target.caches.l1 // (2 * real.size * target.tile[0]) // lanes * lanes
    whole_depth = method.dots or (panel and not stage and tiles == 1) or depth <= longest * 3 // 2
    block_depth = depth if whole_depth else round_up(ceil_div(depth, ceil_div(depth, longest)), lanes)
    resident = m * depth * real.size <= l2 // 2 and not (stage and not panel and _pack_cycles(b) == PACK_ROWS)
    chunk = max(1, l2 // 2 // (block_depth * width * real.size))
    if streamed:
        block_depth, chunk = min(depth, STREAMED_ROWS), max(1, target.caches.l1 // (2 * m * width * real.size))
    elif resident and depth * n * real.size > target.caches.l1:
        chunk = 1
    chunk = min(chunk, groups)
    blocked = block_depth < depth

    tile_bytes = most * width * real.size
    least_row_parts = ceil_div(tiles, max(1, 2 * l2 // (chunk * tile_bytes))) if blocked else 1
    cycles = max(method.cycles, prod(batch) * depth * n * b.dtype.size / 24)
    b_cycles = depth * width * (_pack_cycles(form.b) if stage else 0.1)
    parts = _parts(schedule, cycles, (prod(batch), groups, tiles), least_row_parts, b_cycles, depth * most * 0.1)
    stage_bytes = l2 if stage else 0
    if stage:
        stage_bytes = max(l2 // 2, longest * 2 * width * real.size)
    scratch = stage_bytes + blocked * ceil_div(tiles, parts[2]) * chunk * tile_bytes

    large = depth * n * b.dtype.size > l2 // 2
    if method.dots:
        ahead = "b" if large else ""
    elif panel and not stage and chunk == 1 and large and width == panel:
        ahead = "b"
    else:
        ahead = "a" if m * depth * real.size > l2 // 2 else ""
    spec = Gemm(
        real,
        Ref.of(a, len(batch)),
        _packed_ref(b, len(batch)) if panel else Ref.of(b, len(batch)),
        Formula.of(form.body, len(batch)),
        tuple(map(given, batch)),
        given(prod(batch)),
        RowTiles.of(m, most),
        width,
        Run.of(n, width, size),
        size(depth // lanes if method.dots else depth),
        depth % lanes if method.dots else None,
        size(block_depth) if blocked else None,
        given(chunk),
        panel,
        stage_bytes,
        ahead,
        (given(parts[0]) if batch else 1, given(parts[1]), given(parts[2]) if tiles > 1 else 1),
    )
    schedule.launch(spec, prod(parts), cycles, scratch, method.name)


def _packed_ref(b: View, outer: int) -> Ref:
    ref = Ref.of(b, outer)
    return replace(ref, strides=ref.strides[:outer] + b.strides[outer:])


def _parts(
    schedule: Schedule, cycles: float, extents: tuple[int, int, int], least_rows: int, b_cycles: float, a_cycles: float
) -> tuple[int, int, int]:
    """Tasks along the batch, the groups and the tiles: the cut whose slowest thread finishes first.

    Every task fetches its own groups of B, at `b_cycles` each, and its own tiles of A, at `a_cycles` each.
    """
    (batches, groups, tiles), team = extents, schedule.team(cycles)
    wanted = schedule.tasks(cycles, prod(extents))
    if team == 1 or batches >= 4 * wanted or batches % wanted == 0:
        return min(batches, wanted), 1, least_rows
    unit = cycles / prod(extents)

    def finish_time(cut: tuple[int, int]) -> float:
        wide, tall = ceil_div(groups, cut[0]), ceil_div(tiles, cut[1])
        longest = wide * tall * unit + wide * b_cycles + tall * a_cycles + 150
        tasks, mean = batches * cut[0] * cut[1], longest * groups / cut[0] / wide * tiles / cut[1] / tall
        # Threads never run at quite the same speed, so the last task leaves the others idle for part of its length.
        return float((ceil_div(tasks, team) - 1) * mean + 1.15 * longest)

    counts = sorted({1, 2, 3, 4, 8, 16, *(team * f for f in (1, 2, 4, 8))})
    cuts = {(min(g, groups), max(least_rows, min(t, tiles))) for g in counts for t in counts if g * t <= 4 * wanted}
    return batches, *min(sorted(cuts), key=finish_time)
