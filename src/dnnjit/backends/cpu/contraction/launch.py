"""Launches `Gemm` by a chosen method: its tile, where B is read from, the blocking and the tasks."""

from dataclasses import replace
from importlib import import_module
from math import gcd, prod

from dnnjit.backends.cpu.contraction.blocking import (
    DECODED_TILES,
    SHARED_ROW_CYCLES,
    choose_blocking,
    choose_parts,
    rows_spread,
    tile_shape,
)
from dnnjit.backends.cpu.contraction.costs import PACK_ROWS, Method, is_packable, needs_copy, pack_cycles, runs_along_k
from dnnjit.backends.cpu.contraction.gemm import Gemm, Narrow
from dnnjit.backends.cpu.contraction.narrow import NIBBLES, quick_gain
from dnnjit.backends.cpu.contraction.panels import NibblePanels, Panels, panel_width
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import AnyRows, RowTiles, Run
from dnnjit.backends.cpu.schedule import Layout, Schedule
from dnnjit.core.dtypes import E4M3, F32, S16
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.core.vnni import VnniGroup, in_elements, in_vnni_groups, is_as, vnni_group
from dnnjit.ir.epilogue import RESULT, load
from dnnjit.ir.families import Contraction, Nest
from dnnjit.ir.integers import with_leaf
from dnnjit.jit.specs import constant, runtime, specialized
from dnnjit.machine.target import LINE, odd_lines

MANY_ROWS = 512
PACKING_TILES = 256
FEW_ROWS = 2  # for each group: then most have one row or none, and their tile is low and wide


def _is_worth_packing(schedule: Schedule, form: Contraction, tiles: int) -> bool:
    """Whether so many rows pass over one small plain B that it is better packed once than by each task."""
    b, caches = form.b, schedule.target.caches
    is_small = caches.l1 < b.size * form.compute_type.size <= caches.l2 // 2
    return b.rank == 2 and is_small and tiles >= PACKING_TILES and not schedule.steady


def _decoding(form: Contraction) -> int:
    """The spare registers that it takes to turn B's elements into reals."""
    dtype = form.b.dtype
    if form.scales or (dtype.element if isinstance(dtype, VnniGroup) else dtype).bits == 4:
        return 2
    return (
        0 if is_as(dtype, form.compute_type) else 1 if form.dot or (dtype.size == 2 and form.compute_type is F32) else 2
    )


def _narrow(schedule: Schedule, form: Contraction, run: int) -> Narrow | None:
    """For B in panels."""
    if _decoding(form) < 2:
        return None
    dtype = form.b.dtype.compact if isinstance(form.b.dtype, VnniGroup) else form.b.dtype
    element, count = (dtype.element, dtype.count) if isinstance(dtype, VnniGroup) else (dtype, 1)
    whole_groups = gcd(run, form.a.shape[-1]) * count % NIBBLES == 0 and count in (
        (1,) if form.dot is None else (NIBBLES // 2,)
    )
    nibbles = element.bits == 4 and whole_groups and form.compute_type is F32 and is_packable(form.b)
    gain = quick_gain(schedule.target, form.compute_type, dtype, nibbles) if is_packable(form.b) else 1.0
    return Narrow(dtype, nibbles, gain)


def _as_packed(form: Contraction, panel: int) -> tuple[View, Contraction]:
    """The view of B that `pack` lays out, and the form with the type in which its panels are then read."""
    b, dtype = form.b, form.b.dtype
    if not (form.dot and isinstance(dtype, VnniGroup) and is_packable(b)):
        return b, form
    dtype = dtype.compact
    if form.dot.in_pairs and (elements := in_elements(b).mT.merge(b.rank - 2, b.rank)):
        b, dtype = (
            in_vnni_groups(elements, -2, S16),
            vnni_group(dtype.element, dtype.operand, gap=2 * panel, together=2),
        )
    return b, replace(form, b=replace(form.b, dtype=dtype))


def _padded_rows(shape: tuple[int, ...], form: Contraction) -> View:
    """A fresh matrix whose rows are an odd number of cache lines apart, so that they fall in different sets."""
    stride = odd_lines(shape[-1] * form.compute_type.size)
    row = stride // form.compute_type.size if stride > 8 * LINE else shape[-1]
    return View.dense([*shape[:-1], row], form.compute_type).slice(-1, 0, shape[-1])


def _copy_rows(schedule: Schedule, a: View, copy: View) -> None:
    """Each remainder of a transposition is a kernel. Where the rows vary, a last whole tile overlaps the others."""
    rows, tile = a.shape[-2], LINE // copy.dtype.size
    spans = [(0, rows)]
    if schedule.steady and not runs_along_k(a) and rows > tile and rows % tile:
        spans = [(0, rows - rows % tile), (rows - tile, tile)]
    schedule.add(*(Nest.copy(a.slice(-2, *span), copy.slice(-2, *span)) for span in spans))


def _tile(schedule: Schedule, form: Contraction, dots: bool) -> tuple[int, int, bool]:
    """Its most rows, its columns, and whether the kernel has a last tile of every height."""
    (*batch, m, n), target, lanes = form.epilogue.shape, schedule.target, schedule.lanes(form.compute_type)
    if dots:
        most = 3 if target.registers < 32 else 4
        height = even_length(m, most)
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


def launch_gemm(schedule: Schedule, method: Method) -> None:
    form, target, lanes = method.form, schedule.target, schedule.lanes(method.form.compute_type)
    (*batch, m, n), k_size, compute_type = form.epilogue.shape, form.a.shape[-1], form.compute_type
    if not runs_along_k(form.a) if method.dots else needs_copy(target, form):
        original = form.a.distinct(len(batch))
        _copy_rows(schedule, original, copy := _padded_rows(original.shape, form))
        form = replace(form, a=copy.broadcast(form.a.shape))

    b, form = _as_packed(form, panel_width(target, lanes, n))
    most, width, any_rows = _tile(schedule, form, method.dots)
    # Groups' sizes are not known yet. Their blocking is that of the mean.
    tiles, groups = ceil_div(m, most * (batch[0] if form.ends else 1)), ceil_div(n, width)
    run = form.run or (k_size // form.scales[0].shape[-2] if form.scales else k_size)

    # A plain B serves as it is where the caches hold it well, or it is used too little to repay a copy.
    panel, size = 0, specialized
    if method.dots:
        source = "dots"
    elif is_packable(b) or form.scales or _is_worth_packing(schedule, form, tiles):
        panel, size = panel_width(target, lanes, n), constant if is_packable(b) or form.scales else specialized
        source = "packed" if _decoding(form) and tiles > (DECODED_TILES if _decoding(form) > 1 else 2) else "panels"
    else:
        in_place = pack_cycles(b) == PACK_ROWS and (is_as(b.dtype, compute_type) or tiles <= 2)
        source = "plain" if in_place and (tiles <= 2 or rows_spread(target, b)) else "packed"

    narrow, epilogue = _narrow(schedule, form, run) if panel else None, form.epilogue
    if narrow and narrow.dtype is E4M3 and narrow.gain != 1 and source == "panels":
        words = import_module("dnnjit.backends.cpu.contraction.vnni")  # other products of floats have no use for it
        sums = words.summed(schedule, b, range(b.rank - 2, b.rank - 1))  # NaN for each column that holds one
        epilogue = with_leaf(epilogue, RESULT, RESULT + load(sums) * 0)

    blocking = choose_blocking(target, form, most, width, source, run if run < k_size else NIBBLES)
    if form.ends:  # no scratch can be set aside for an unknown number of rows' sums
        blocking = replace(
            blocking, kc=k_size, tiles=tiles, chunk=max(1, blocking.chunk * blocking.kc // max(k_size, 1))
        )
    cycles = max(method.cycles, prod(batch) * k_size * n * b.dtype.size / 24)
    costs = (
        k_size * width * ((0.4 + pack_cycles(form.b)) if source == "packed" else 0.1),
        most * (k_size * 0.1 + SHARED_ROW_CYCLES),
    )
    if source == "plain" and blocking.kc < k_size and tiles <= 2:  # each task starts every stream of B anew
        costs = costs[0], costs[1] + k_size * 40
    parts = choose_parts(schedule, cycles, (prod(batch), groups, tiles), ceil_div(tiles, blocking.tiles), *costs)
    if form.ends:  # one group may have all the work, so every thread gets a share of each
        parts = parts[0], max(parts[1], min(groups, schedule.team(cycles))), parts[2]
    stage = round_up(blocking.chunk * blocking.kc * width * compute_type.size, LINE) * (source == "packed")
    partial = ceil_div(tiles, parts[2]) * blocking.chunk * most * width * compute_type.size * (blocking.kc < k_size)

    def in_panels(view: View, layout: Layout) -> Ref:
        laid = schedule.lay_out(view.distinct(len(batch)), layout)
        ref = Ref.of(laid.broadcast([*batch, *laid.shape[-3:]]), len(batch))
        step = panel * laid.dtype.size * laid.shape[-2] // max(view.shape[-2], 1)
        return replace(ref, strides=(*ref.strides[: len(batch)], laid.strides[-3], step, laid.dtype.size))

    weights = in_panels(b, NibblePanels(panel) if narrow and narrow.nibbles else Panels(panel)) if panel else None
    if (
        weights and isinstance(form.b.dtype, VnniGroup) and form.b.dtype.gap and is_packable(b)
    ):  # two rows of pairs each
        weights = Ref(weights.address, form.b.dtype, (*weights.strides[:-2], 4 * panel, 2))

    spec = Gemm(
        compute_type,
        Ref.of(form.a, len(batch)),
        weights or Ref.of(b, len(batch)),
        BoundEpilogue.of(epilogue, len(batch)),
        tuple(map(runtime, batch)),
        runtime(prod(batch)),
        AnyRows(most, runtime(m)) if any_rows else RowTiles.of(m, most),
        width,
        Run.of(n, width, size),
        size(k_size // lanes if method.dots else k_size),
        k_size % lanes if method.dots else None,
        size(blocking.kc) if partial else None,
        runtime(blocking.chunk),
        panel,
        source == "packed",
        runtime(stage) if stage and partial else 0,
        blocking.prefetches,
        (runtime(parts[0]) if batch else 1, runtime(parts[1]), runtime(parts[2]) if tiles > 1 or any_rows else 1),
        form.dot,
        narrow,
        tuple(in_panels(view, Panels(panel)) for view in form.scales),
        run if form.scales else 0,
        Ref.of(form.ends) if form.ends else None,
    )
    schedule.launch(spec, prod(parts), cycles, stage + partial, method.name)
