"""Chooses how a matrix product runs: which side fills the lanes, what is packed, the blocking and the tasks."""

from dataclasses import dataclass, replace
from math import gcd, prod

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
PAGE, PAGES_AT_HAND = 4096, 512  # well within the second-level TLB
LEAST_TILES = 12  # of a block of A: fewer would not repay streaming all of B
SHARED_ROW_CYCLES = 50  # for each row of results that two threads write: their prefetchers take each other's lines
STREAMED_ROWS = 8  # rows of a plain B that are read side by side when each is used only once or twice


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


def _rows_spread(target: Target, b: View) -> bool:
    """Whether a plain B's rows fall in enough sets of the caches, and on few enough pages, to be read as a panel."""
    depth, stride = b.shape[-2], abs(b.strides[-2])
    sets = min(PAGE // LINE, PAGE // gcd(stride, PAGE))
    return stride * depth <= target.caches.l1 or depth <= min(32 * sets, PAGES_AT_HAND * PAGE // min(stride, PAGE))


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


@dataclass(frozen=True)
class Blocking:
    depth: int  # KC
    chunk: int  # groups
    tiles: int  # the most in one task
    ahead: frozenset[str]


def _blocking(target: Target, form: Contraction, height: int, width: int, source: str) -> Blocking:
    """`source` says how B is read: from "panels", "staged" into them, "plain", or as "dots"."""
    (*batch, m, n), depth, size, caches = form.body.shape, form.a.shape[-1], form.real.size, target.caches
    half, lanes, b_bytes = caches.l2 // 2, target.vector_bytes // size, depth * n * form.b.dtype.size
    tiles, groups, a_bytes = ceil_div(m, height), ceil_div(n, width), m * depth * size

    def even(longest: int) -> int:
        return int(min(depth, round_up(ceil_div(depth, ceil_div(depth, max(longest, lanes))), lanes)))

    ahead = {"results"} if prod(batch) * m * n * size > caches.l3 // 8 else set()
    if source == "dots":
        return Blocking(
            depth,
            1 if a_bytes <= half else max(1, half // (depth * width * size)),
            tiles,
            frozenset(["b"] * (b_bytes > half)),
        )
    if source == "panels" and b_bytes > half:
        # A block of A stays in the second level, and B passes over it a group at a time, as one prefetched stream.
        block = depth if tiles == 1 else even(half // 2 // (width * size))
        return Blocking(
            block,
            1,
            max(LEAST_TILES, half // (height * depth * size)),
            frozenset(ahead | {"b"} if width == target.tile[1] * lanes else ahead),
        )
    if source == "plain" and tiles > 2 and abs(form.b.strides[-2]) * depth > caches.l1:
        ahead |= {"b_rows"} if b_bytes > half else set()
        return Blocking(depth, 1, max(LEAST_TILES, half // (height * depth * size)), frozenset(ahead))
    if source == "plain" and abs(form.b.strides[-2]) * depth > caches.l2 and groups > 1:
        block, chunk = min(depth, STREAMED_ROWS), caches.l1 // (2 * m * width * size)
    else:
        # A chunk of B stays in the second level, and A passes over it a tile at a time.
        block = even(caches.l1 // (height * size) // (2 if source == "staged" and tiles > 64 else 1))
        chunk = half // (block * width * size)
        if a_bytes <= half and source == "staged":  # then a chunk need only be wide enough to be read well
            chunk = min(chunk, 4 if form.b.strides[-1] == form.b.dtype.size else 1)
    if prod(batch) * a_bytes > half and tiles > 1:
        ahead.add("a_run" if form.a.strides[-2] == block * size else "a_rows")
    if batch and form.b.strides[-3] and form.b.at(-3, 0).distinct().merge(form.b.rank - 3, form.b.rank - 1):
        ahead |= (
            {"next_b"} if source != "panels" and b_bytes <= half and prod(batch) * b_bytes > caches.l3 // 8 else set()
        )
    chunk = max(1, min(chunk, groups))
    most = tiles if block == depth else max(1, 2 * caches.l2 // (chunk * height * width * size))
    return Blocking(block, chunk, most, frozenset(ahead))


def _launch(schedule: Schedule, method: Method) -> None:
    form, target, lanes = method.form, schedule.target, schedule.lanes(method.form.real)
    (*batch, m, n), depth, real = form.body.shape, form.a.shape[-1], form.real
    if not _runs_along_k(form.a) if method.dots else _needs_copy(target, form):
        original = form.a.distinct(len(batch))
        schedule.add(Nest.copy(original, copy := padded_rows(original.shape, form)))
        form = replace(form, a=copy.broadcast(form.a.shape))

    if method.dots:
        most = 3 if target.registers < 32 else 4
        height = ceil_div(m, ceil_div(m, most))
        width = min(lanes, 8, n, (target.registers - 1 - height) // height // 2 * 2)
    else:
        most, vectors = tile_shape(target, m, ceil_div(n, lanes))
        width = vectors * lanes
    tiles, groups, b = ceil_div(m, most), ceil_div(n, width), form.b

    # A plain B serves as it is where the caches hold it well, or it is used too little to repay a copy.
    panel, size = 0, loose
    if method.dots:
        source = "dots"
    elif _is_packable(b):
        panel, size = panel_width(target, lanes, n), fixed
        laid = schedule.lay_out(b.distinct(len(batch)), Panels(panel))
        b = laid.broadcast([*batch, *laid.shape[-3:]])
        source = "staged" if b.dtype is not real and tiles > 2 else "panels"
    else:
        in_place = _pack_cycles(b) == PACK_ROWS and (b.dtype is real or tiles <= 2)
        source = "plain" if in_place and (tiles <= 2 or _rows_spread(target, b)) else "staged"

    blocking = _blocking(target, form, most, width, source)
    cycles = max(method.cycles, prod(batch) * depth * n * b.dtype.size / 24)
    costs = (
        depth * width * ((0.4 + _pack_cycles(form.b)) if source == "staged" else 0.1),
        most * (depth * 0.1 + SHARED_ROW_CYCLES),
    )
    if source == "plain" and blocking.depth < depth and tiles <= 2:  # each task starts every stream of B anew
        costs = costs[0], costs[1] + depth * 40
    parts = _parts(schedule, cycles, (prod(batch), groups, tiles), ceil_div(tiles, blocking.tiles), *costs)
    stage = round_up(blocking.chunk * blocking.depth * width * real.size, LINE) * (source == "staged")
    partial = ceil_div(tiles, parts[2]) * blocking.chunk * most * width * real.size * (blocking.depth < depth)
    spec = Gemm(
        real,
        Ref.of(form.a, len(batch)),
        _packed_ref(b, len(batch)) if panel else Ref.of(b, len(batch)),
        Formula.of(form.body, len(batch)),
        tuple(map(given, batch)),
        given(prod(batch)),
        RowTiles.of(m, most),
        width,
        Run.of(n, width, size),
        size(depth // lanes if method.dots else depth),
        depth % lanes if method.dots else None,
        size(blocking.depth) if partial else None,
        given(blocking.chunk),
        panel,
        source == "staged",
        given(stage) if stage and partial else 0,
        blocking.ahead,
        (given(parts[0]) if batch else 1, given(parts[1]), given(parts[2]) if tiles > 1 else 1),
    )
    schedule.launch(spec, prod(parts), cycles, stage + partial, method.name)


def _packed_ref(b: View, outer: int) -> Ref:
    ref = Ref.of(b, outer)
    return replace(ref, strides=(*ref.strides[:outer], b.strides[-3], b.shape[-1] * b.dtype.size, b.dtype.size))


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
    cuts = {
        (min(g, groups), min(tiles, t if t >= least_rows else round_up(least_rows, t)))
        for g in counts
        for t in counts
        if g * t <= 4 * wanted
    }
    return batches, *min(sorted(cuts), key=finish_time)
