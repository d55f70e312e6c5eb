"""Launches `Gemm` by a chosen method: its tile, where B is read from, the blocking and the tasks."""

from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from dnnjit.backends.cpu.contraction.blocking import (
    DECODED_TILES,
    REFETCH_CYCLES,
    Blocking,
    choose_blocking,
    choose_parts,
    rows_spread,
    tile_shape,
)
from dnnjit.backends.cpu.contraction.costs import PACK_ROWS, Method, is_packable, needs_copy, pack_cycles, runs_along_k
from dnnjit.backends.cpu.contraction.gemm import Gemm, Narrow
from dnnjit.backends.cpu.contraction.narrow import NIBBLES, quick_gain
from dnnjit.backends.cpu.contraction.panels import NibblePanels, Panels, in_panels, panel_width
from dnnjit.backends.cpu.contraction.vnni import summed
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import AnyRows, RowTiles, Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import E4M3, F32, S16
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.core.vnni import VnniGroup, in_elements, in_vnni_groups, is_as, vnni_group
from dnnjit.ir.epilogue import RESULT, Epilogue, load, with_result
from dnnjit.ir.families import Contraction, Nest
from dnnjit.jit.specs import constant, runtime, specialized
from dnnjit.machine.model import LINE, odd_lines

MANY_ROWS = 512
PACKING_TILES = 256
REPACK_CYCLES = 0.4  # For each element of B that one more task packs, beside the copy itself.
RESTART_CYCLES = 40  # For each row of a plain B, whose hardware prefetch every task starts anew.
FEW_ROWS = 2  # with at most this many rows for each group, most have one row or none, so the tile is low and wide


def _is_worth_packing(schedule: Schedule, form: Contraction, tiles: int) -> bool:
    """Whether so many rows pass over one small plain B that it is better packed once than by each task."""
    b, model = form.b, schedule.model
    is_small = model.l1.size < b.size * form.compute_type.size <= model.l2.size // 2
    return b.rank == 2 and is_small and tiles >= PACKING_TILES and not schedule.steady


def _decoding(form: Contraction) -> int:
    """The spare registers that it takes to convert B's elements to the compute type."""
    dtype = form.b.dtype
    if form.scales or (dtype.element if isinstance(dtype, VnniGroup) else dtype).bits == 4:
        return 2
    if is_as(dtype, form.compute_type):
        return 0
    return 1 if form.dot or (dtype.size == 2 and form.compute_type is F32) else 2


def _narrow(schedule: Schedule, form: Contraction, run: int) -> Narrow | None:
    """How the tiles decode a packed B, if that takes more than a plain conversion."""
    if _decoding(form) < 2:
        return None
    dtype = form.b.dtype.compact if isinstance(form.b.dtype, VnniGroup) else form.b.dtype
    element, count = (dtype.element, dtype.count) if isinstance(dtype, VnniGroup) else (dtype, 1)
    whole_groups = gcd(run, form.a.shape[-1]) * count % NIBBLES == 0 and count == (NIBBLES // 2 if form.dot else 1)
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
        b = in_vnni_groups(elements, -2, S16)
        dtype = vnni_group(dtype.element, dtype.operand, gap=2 * panel, together=2)
    return b, replace(form, b=replace(form.b, dtype=dtype))


def _with_copy_of_a(schedule: Schedule, form: Contraction) -> Contraction:
    """A in the compute type, with long rows an odd number of cache lines apart, so that they fall in different sets."""
    a, size = form.a.distinct(form.a.rank - 2), form.compute_type.size
    (*batch, rows, k_size), tile = a.shape, LINE // size
    pitch = odd_lines(k_size * size) // size if odd_lines(k_size * size) > 8 * LINE else k_size
    copy, spans = View.dense([*batch, rows, pitch], form.compute_type).slice(-1, 0, k_size), [(0, rows)]
    # Each remainder of a transposition is a kernel. Where the rows vary, a last whole tile overlaps the others instead.
    if schedule.steady and not runs_along_k(a) and rows > tile and rows % tile:
        spans = [(0, rows - rows % tile), (rows - tile, tile)]
    schedule.add(*(Nest.copy(a.slice(-2, *span), copy.slice(-2, *span)) for span in spans))
    return replace(form, a=copy.broadcast(form.a.shape))


class _Tiling(NamedTuple):
    """The result as tiles of at most MR x NR."""

    mr: int
    nr: int
    tiles: int  # Along M. For a grouped product it is the mean, since the groups' sizes are not known yet.
    groups: int  # Along N.
    any_rows: bool  # Whether the kernel has code for a last tile of every height.

    @staticmethod
    def of(schedule: Schedule, form: Contraction, dots: bool) -> "_Tiling":
        (*batch, m, n), (mr, nr, any_rows) = form.epilogue.shape, _tile(schedule, form, dots)
        return _Tiling(mr, nr, ceil_div(m, mr * (batch[0] if form.ends else 1)), ceil_div(n, nr), any_rows)


def _tile(schedule: Schedule, form: Contraction, dots: bool) -> tuple[int, int, bool]:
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


def _source_of_b(schedule: Schedule, form: Contraction, b: View, tiles: int) -> tuple[str, int]:
    """Where tiles read B, as `choose_blocking` names it, and the width of its panels, or 0 if it has none.

    A plain B serves as it is where the caches hold it well, or where it is used too little to repay a copy.
    """
    if is_packable(b) or form.scales or _is_worth_packing(schedule, form, tiles):
        is_decoded_once = _decoding(form) and tiles > (DECODED_TILES if _decoding(form) > 1 else 2)
        panel = panel_width(schedule.target, schedule.lanes(form.compute_type), form.epilogue.shape[-1])
        return "packed" if is_decoded_once else "panels", panel
    is_ready = is_as(b.dtype, form.compute_type) and rows_spread(schedule.target, b)
    return "plain" if pack_cycles(b) == PACK_ROWS and (tiles <= 2 or is_ready) else "packed", 0


def _keeping_nans(schedule: Schedule, epilogue: Epilogue, b: View) -> Epilogue:
    """The quick decoding of e4m3 reads NaN as a number. Zero times each column's sum puts it back."""
    return with_result(epilogue, RESULT + load(summed(schedule, b, range(b.rank - 2, b.rank - 1))) * 0)


def _blocking(schedule: Schedule, form: Contraction, tiling: _Tiling, source: str, run: int) -> Blocking:
    k_size = form.a.shape[-1]
    blocking = choose_blocking(schedule.target, form, tiling.mr, tiling.nr, source, run if run < k_size else NIBBLES)
    if not form.ends:
        return blocking
    # No scratch can be set aside for the partial sums of an unknown number of rows, so K is one block.
    chunk = max(1, blocking.chunk * blocking.kc // max(k_size, 1))
    return replace(blocking, kc=k_size, tiles=tiling.tiles, chunk=chunk)


def _task_grid(
    schedule: Schedule, form: Contraction, tiling: _Tiling, source: str, blocking: Blocking, cycles: float
) -> tuple[int, int, int]:
    """How many tasks share the batch, N and M."""
    k_size, extents = form.a.shape[-1], (prod(form.epilogue.shape[:-2]), tiling.groups, tiling.tiles)
    b_cycles = k_size * tiling.nr * (REPACK_CYCLES + pack_cycles(form.b) if source == "packed" else REFETCH_CYCLES)
    a_cycles = tiling.mr * (k_size * REFETCH_CYCLES + schedule.model.false_sharing_latency)
    if source == "plain" and blocking.kc < k_size and tiling.tiles <= 2:
        a_cycles += k_size * RESTART_CYCLES
    least = ceil_div(tiling.tiles, blocking.tiles)
    batches, columns, rows = choose_parts(schedule, cycles, extents, least, b_cycles, a_cycles)
    if form.ends:  # One group may have all the work, so every thread gets a share of each.
        columns = max(columns, min(tiling.groups, schedule.team(cycles)))
    return batches, columns, rows


def _packed_b(schedule: Schedule, form: Contraction, b: View, panel: int, narrow: Narrow | None) -> Ref:
    ref = in_panels(schedule, b, NibblePanels(panel) if narrow and narrow.nibbles else Panels(panel))
    # A VNNI group is then two rows of pairs.
    if isinstance(form.b.dtype, VnniGroup) and form.b.dtype.gap and is_packable(b):
        return Ref(ref.address, form.b.dtype, (*ref.strides[:-2], 4 * panel, 2))
    return ref


def launch_gemm(schedule: Schedule, method: Method) -> None:
    form, model, lanes = method.form, schedule.model, schedule.lanes(method.form.compute_type)
    (*batch, m, n), k_size, size = form.epilogue.shape, form.a.shape[-1], form.compute_type.size
    if not runs_along_k(form.a) if method.dots else needs_copy(schedule.target, form):
        form = _with_copy_of_a(schedule, form)
    b, form = _as_packed(form, panel_width(schedule.target, lanes, n))
    most, width, tiles, _, any_rows = tiling = _Tiling.of(schedule, form, method.dots)
    source, panel = ("dots", 0) if method.dots else _source_of_b(schedule, form, b, tiles)

    run = form.run or (k_size // form.scales[0].shape[-2] if form.scales else k_size)
    narrow, epilogue = _narrow(schedule, form, run) if panel else None, form.epilogue
    if narrow and narrow.dtype is E4M3 and narrow.gain != 1 and source == "panels":
        epilogue = _keeping_nans(schedule, epilogue, b)

    blocking = _blocking(schedule, form, tiling, source, run)
    # The estimate sizes the team, which must pay even when each thread finds its share of B in its own L2.
    cycles = model.roofline(method.cycles, prod(batch) * k_size * n * b.dtype.size, working_set=model.l2.size)
    parts = _task_grid(schedule, form, tiling, source, blocking, cycles)
    packed = round_up(blocking.chunk * blocking.kc * width * size, LINE) * (source == "packed")
    partial = ceil_div(tiles, parts[2]) * blocking.chunk * most * width * size * (blocking.kc < k_size)
    mark = constant if panel and (is_packable(b) or form.scales) else specialized
    spec = Gemm(
        compute_type=form.compute_type,
        a=Ref.of(form.a, len(batch)),
        b=_packed_b(schedule, form, b, panel, narrow) if panel else Ref.of(b, len(batch)),
        epilogue=BoundEpilogue.of(epilogue, len(batch)),
        batch=tuple(map(runtime, batch)),
        batches=runtime(prod(batch)),
        rows=AnyRows(most, runtime(m)) if any_rows else RowTiles.of(m, most),
        width=width,
        groups=Run.of(n, width, mark),
        k_size=mark(k_size // lanes if method.dots else k_size),
        k_rest=k_size % lanes if method.dots else None,
        kc=mark(blocking.kc) if partial else None,
        chunk=runtime(blocking.chunk),
        panel=panel,
        packs_b=source == "packed",
        partials_at=runtime(packed) if packed and partial else 0,
        prefetches=blocking.prefetches,
        parts=(runtime(parts[0]) if batch else 1, runtime(parts[1]), runtime(parts[2]) if tiles > 1 or any_rows else 1),
        instruction=form.dot,
        narrow=narrow,
        scales=tuple(in_panels(schedule, view, Panels(panel)) for view in form.scales),
        run=run if form.scales else 0,
        ends=Ref.of(form.ends) if form.ends else None,
    )
    schedule.launch(spec, prod(parts), cycles, packed + partial, method.name)
