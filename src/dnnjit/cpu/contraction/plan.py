"""Chooses how a matrix product runs: which side fills the lanes, and what is packed."""

from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

from dnnjit.core.dtypes import E4M3, F32, F64
from dnnjit.core.view import View, ceil_div, pieces, round_up
from dnnjit.core.words import Word, is_as
from dnnjit.cpu.contraction.blocking import (
    DECODED_TILES,
    SHARED_ROW_CYCLES,
    choose_blocking,
    choose_parts,
    rows_spread,
    tile_shape,
)
from dnnjit.cpu.contraction.gemm import CheckEnds, Gemm, Narrow
from dnnjit.cpu.contraction.matrices import matrix_dot, plan_matrices
from dnnjit.cpu.contraction.narrow import NIBBLES, quick_gain
from dnnjit.cpu.contraction.panels import NibblePanels, Panels, panel_width
from dnnjit.cpu.contraction.words import as_words, choose_dot, is_raw, offset_body, summed, with_integer_sums, with_sums
from dnnjit.cpu.formula import Formula, Ref, weight
from dnnjit.cpu.runs import AnyRows, RowTiles, Run
from dnnjit.cpu.schedule import Layout, Schedule
from dnnjit.expr.node import lift
from dnnjit.forms.body import RESULT, Body, load, merged, reduced, with_result
from dnnjit.forms.dots import Dot
from dnnjit.forms.families import Contraction, Nest
from dnnjit.forms.integers import SUM_OF_A, SUM_OF_B, is_byte, with_leaf
from dnnjit.isa.target import LINE, Target, odd_lines
from dnnjit.jit.specs import fixed, given, loose

# Cycles for each element of B that is packed, by how it lies: along its rows, along its columns, or neither.
PACK_ROWS, PACK_COLUMNS, PACK_SCATTERED = 0.2, 0.5, 1.5
SPLIT_DEPTH = 4096  # K is cut into slices this long, by shape alone, where M and N leave threads nothing to share
SPLIT_OUTPUTS = 64 * 64
MANY_ROWS = 512
PACKING_TILES = 256
FEW_ROWS = 2  # for each group: then most have one row or none, and their tile is low and wide


@dataclass(frozen=True)
class Method:
    name: str
    cycles: float
    form: Contraction
    dots: bool  # k in the lanes, not B's columns


def plan_contraction(schedule: Schedule, form: Contraction) -> None:
    if form.dot is None and not form.scales and is_byte(form.a.dtype) and is_byte(form.b.dtype):
        _plan_bytes(schedule, form)
    else:
        _plan(schedule, form)


def _plan_bytes(schedule: Schedule, form: Contraction) -> None:
    depth, rank = form.a.shape[-1], form.a.rank
    dot = choose_dot(schedule, form.a, form.b, depth) if depth else None
    dot = dot and (matrix_dot(schedule, form) or dot)
    if form.ends and form.real is F64 and not is_raw(offset_body(form.body, form.a.dtype, dot)):
        dot = None  # groups' rows are known only to the kernel, so their epilogue cannot be a pass of its own
    body = offset_body(form.body, form.a.dtype, dot)
    for leaf, view, axis in ((SUM_OF_A, form.a, rank - 1), (SUM_OF_B, form.b, rank - 2)):
        body = with_sums(body, leaf, partial(summed, schedule, view, range(axis, axis + 1)))
    if dot is None:  # f64 holds every sum exactly
        _plan(schedule, replace(form, body=body, real=F64))
    else:
        with_integer_sums(schedule, body, form.real, lambda own: _plan_words(schedule, replace(form, body=own), dot))


def _plan_words(schedule: Schedule, form: Contraction, dot: Dot) -> None:
    a, b = as_words(schedule, form.a, -1, dot.a, True), as_words(schedule, form.b, -2, dot.b, False)
    _plan(schedule, replace(form, a=a, b=b, real=F32, dot=dot))


def _plan(schedule: Schedule, form: Contraction) -> None:
    if form.ends:
        complaint = f"offsets must hold each group's end row: they never fall, and the last is {form.a.shape[-2]}"
        schedule.check(CheckEnds(form.real, Ref.of(form.ends), *map(given, form.a.shape[:2])), complaint)
    else:
        form = _simplified(form)
    *batch, m, n = form.body.shape
    depth = form.a.shape[-1]
    if form.ends or form.scales:
        cycles = _outer_cycles(schedule, form) / (batch[0] if form.ends else 1)
        _launch(schedule, Method("gemm_grouped" if form.ends else "gemm_scaled", cycles, form, False))
    elif form.dot and form.dot.style == "matrix":
        plan_matrices(schedule, form)
    elif depth == 0:
        schedule.add(Nest(with_result(form.body, lift(0.0)), form.real))
    elif depth >= 2 * SPLIT_DEPTH and prod(batch) * m * n <= SPLIT_OUTPUTS and form.dot is None:
        _plan_slices(schedule, form)
    elif form.real is F32 and form.a.dtype.is_float and (dot := _float_dot(schedule, form)):
        _plan_words(schedule, form, dot)
    else:
        methods = sorted(_methods(schedule, form), key=lambda method: method.cycles)
        for method in methods[1:]:
            schedule.refuse(method.name, f"estimated at {method.cycles / methods[0].cycles:.2f} times the cycles")
        _launch(schedule, methods[0])


def _float_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    return matrix_dot(schedule, form) or choose_dot(schedule, form.a, form.b, form.a.shape[-1])


def _methods(schedule: Schedule, form: Contraction) -> list[Method]:
    """Either side may fill the lanes: C transposed is B transposed times A transposed."""
    body, dot = form.body.map(lambda view: view.mT), form.dot and form.dot.transposed
    flipped = replace(form, a=form.b.mT, b=form.a.mT, body=body, dot=dot)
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
    rights = [view.permute(axes) for view in (form.b, *form.scales)]
    views, count = [view.permute(axes) for view in (form.a, *form.body.views)], len(rights)
    for axis in reversed(range(len(axes) - 2)):
        if axis < views[0].rank - 3:
            joined = merged([*rights, *views], axis, axis + 2) or [*rights, *views]
            rights, views = joined[:count], joined[count:]
        elif not any(view.strides[axis] for view in rights) and (fewer := merged(views, axis, axis + 2)):
            rights, views = [view.at(axis, 0) for view in rights], fewer
    body = replace(form.body, views=tuple(views[1:]))
    return replace(form, a=views[0], b=rights[0], body=body, scales=tuple(rights[1:]))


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


def _is_worth_packing(schedule: Schedule, form: Contraction, tiles: int) -> bool:
    """Whether so many rows pass over one small plain B that it is better packed once than by each task."""
    b, caches = form.b, schedule.target.caches
    is_small = caches.l1 < b.size * form.real.size <= caches.l2 // 2
    return b.rank == 2 and is_small and tiles >= PACKING_TILES and not schedule.steady


def _decoding(form: Contraction) -> int:
    """The spare registers that it takes to turn B's elements into reals."""
    dtype = form.b.dtype
    if form.scales or (dtype.element if isinstance(dtype, Word) else dtype).bits == 4:
        return 2
    return 0 if is_as(dtype, form.real) else 1 if form.dot or (dtype.size == 2 and form.real is F32) else 2


def _narrow(schedule: Schedule, form: Contraction, run: int) -> Narrow | None:
    """For B in panels."""
    if _decoding(form) < 2:
        return None
    dtype = form.b.dtype.compact if isinstance(form.b.dtype, Word) else form.b.dtype
    element, count = (dtype.element, dtype.count) if isinstance(dtype, Word) else (dtype, 1)
    whole_words = gcd(run, form.a.shape[-1]) * count % NIBBLES == 0 and count in (
        (1,) if form.dot is None else (NIBBLES // 2,)
    )
    nibbles = element.bits == 4 and whole_words and form.real is F32 and _is_packable(form.b)
    gain = quick_gain(schedule.target, form.real, dtype, nibbles) if _is_packable(form.b) else 1.0
    return Narrow(dtype, nibbles, gain)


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
    return not is_as(a.dtype, form.real) or (scattered and a.shape[-2] > 1)


def padded_rows(shape: tuple[int, ...], form: Contraction) -> View:
    """A fresh matrix whose rows are an odd number of cache lines apart, so that they fall in different sets."""
    stride = odd_lines(shape[-1] * form.real.size)
    row = stride // form.real.size if stride > 8 * LINE else shape[-1]
    return View.dense([*shape[:-1], row], form.real).slice(-1, 0, shape[-1])


def _tile(schedule: Schedule, form: Contraction, dots: bool) -> tuple[int, int, bool]:
    """Its most rows, its columns, and whether the kernel has a last tile of every height."""
    (*batch, m, n), target, lanes = form.body.shape, schedule.target, schedule.lanes(form.real)
    if dots:
        most = 3 if target.registers < 32 else 4
        height = ceil_div(m, ceil_div(m, most))
        return most, min(lanes, 8, n, (target.registers - 1 - height) // height // 2 * 2), False
    # Where the rows vary, one kernel serves them all. Many rows always make tiles of the same two heights.
    # A few rows keep their own tile for narrow weights, whose sums depend on the blocking.
    fewest = 2 * target.tile[0] if _decoding(form) > 1 else 1
    any_rows = schedule.general and fewest < m <= MANY_ROWS
    rows = max(m, 2 * target.tile[0] + 1) if any_rows else m
    if form.ends:
        rows = FEW_ROWS if m <= FEW_ROWS * batch[0] else 1 << 30
    most, vectors = tile_shape(target, rows, ceil_div(n, lanes), _decoding(form), form.dot)
    return min(most, rows) if form.ends else most, vectors * lanes, any_rows or form.ends is not None


def _launch(schedule: Schedule, method: Method) -> None:
    form, target, lanes = method.form, schedule.target, schedule.lanes(method.form.real)
    (*batch, m, n), depth, real = form.body.shape, form.a.shape[-1], form.real
    if not _runs_along_k(form.a) if method.dots else _needs_copy(target, form):
        original = form.a.distinct(len(batch))
        schedule.add(Nest.copy(original, copy := padded_rows(original.shape, form)))
        form = replace(form, a=copy.broadcast(form.a.shape))

    most, width, any_rows = _tile(schedule, form, method.dots)
    # Groups' sizes are not known yet. Their blocking is that of the mean.
    tiles, groups, b = ceil_div(m, most * (batch[0] if form.ends else 1)), ceil_div(n, width), form.b
    run = form.run or (depth // form.scales[0].shape[-2] if form.scales else depth)

    # A plain B serves as it is where the caches hold it well, or it is used too little to repay a copy.
    panel, size = 0, loose
    if method.dots:
        source = "dots"
    elif _is_packable(b) or form.scales or _is_worth_packing(schedule, form, tiles):
        panel, size = panel_width(target, lanes, n), fixed if _is_packable(b) or form.scales else loose
        source = "staged" if _decoding(form) and tiles > (DECODED_TILES if _decoding(form) > 1 else 2) else "panels"
    else:
        in_place = _pack_cycles(b) == PACK_ROWS and (is_as(b.dtype, real) or tiles <= 2)
        source = "plain" if in_place and (tiles <= 2 or rows_spread(target, b)) else "staged"

    narrow, body = _narrow(schedule, form, run) if panel else None, form.body
    if narrow and narrow.dtype is E4M3 and narrow.gain != 1 and source == "panels":
        sums = summed(schedule, b, range(b.rank - 2, b.rank - 1))  # NaN for each column that holds one
        body = with_leaf(body, RESULT, RESULT + load(sums) * 0)

    blocking = choose_blocking(target, form, most, width, source, run if run < depth else NIBBLES)
    if form.ends:  # no scratch can be set aside for an unknown number of rows' sums
        blocking = replace(
            blocking, depth=depth, tiles=tiles, chunk=max(1, blocking.chunk * blocking.depth // max(depth, 1))
        )
    cycles = max(method.cycles, prod(batch) * depth * n * b.dtype.size / 24)
    costs = (
        depth * width * ((0.4 + _pack_cycles(form.b)) if source == "staged" else 0.1),
        most * (depth * 0.1 + SHARED_ROW_CYCLES),
    )
    if source == "plain" and blocking.depth < depth and tiles <= 2:  # each task starts every stream of B anew
        costs = costs[0], costs[1] + depth * 40
    parts = choose_parts(schedule, cycles, (prod(batch), groups, tiles), ceil_div(tiles, blocking.tiles), *costs)
    if form.ends:  # one group may have all the work, so every thread gets a share of each
        parts = parts[0], max(parts[1], min(groups, schedule.team(cycles))), parts[2]
    stage = round_up(blocking.chunk * blocking.depth * width * real.size, LINE) * (source == "staged")
    partial = ceil_div(tiles, parts[2]) * blocking.chunk * most * width * real.size * (blocking.depth < depth)

    def in_panels(view: View, layout: Layout) -> Ref:
        laid = schedule.lay_out(view.distinct(len(batch)), layout)
        ref = Ref.of(laid.broadcast([*batch, *laid.shape[-3:]]), len(batch))
        step = panel * laid.dtype.size * laid.shape[-2] // max(view.shape[-2], 1)
        return replace(ref, strides=(*ref.strides[: len(batch)], laid.strides[-3], step, laid.dtype.size))

    spec = Gemm(
        real,
        Ref.of(form.a, len(batch)),
        in_panels(b, NibblePanels(panel) if narrow and narrow.nibbles else Panels(panel))
        if panel
        else Ref.of(b, len(batch)),
        Formula.of(body, len(batch)),
        tuple(map(given, batch)),
        given(prod(batch)),
        AnyRows(most, given(m)) if any_rows else RowTiles.of(m, most),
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
        (given(parts[0]) if batch else 1, given(parts[1]), given(parts[2]) if tiles > 1 or any_rows else 1),
        form.dot,
        narrow,
        tuple(in_panels(view, Panels(panel)) for view in form.scales),
        run if form.scales else 0,
        Ref.of(form.ends) if form.ends else None,
    )
    schedule.launch(spec, prod(parts), cycles, stage + partial, method.name)
