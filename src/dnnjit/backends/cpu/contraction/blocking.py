"""GEMM's register tile (MR x NR), its cache blocking, and its division into tasks."""

from dataclasses import dataclass
from math import gcd, prod

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Contraction
from dnnjit.machine.model import LINE, PAGE
from dnnjit.machine.target import Target

LEAST_TILES = 12  # the fewest row tiles in a block of A: fewer would not repay streaming all of B
REFETCH_CYCLES = 0.1  # For each element of an operand that one more task reads.
TASK_CYCLES = 150  # Claiming a task and setting up its loops.
STRAGGLER = 1.15  # Threads never run at quite the same speed, so the last task leaves the others idle for a while.
DECODED_TILES = 6  # up to this many row tiles each decode narrow weights themselves; more share a decoded copy
WAITING = {"pairs": 3, "halves": 4}  # registers for intermediate products, by the style of a `Dot`
SHORT_K = 64
STREAMED_ROWS = 8  # rows of a plain B that are read side by side when each is used only once or twice


def most_rows(target: Target, dot: Dot | None) -> int:
    """MR. A dot instruction whose products need a separate add takes registers for them."""
    if dot is None or dot.style not in WAITING:
        return target.tile[0]
    rows, vectors = target.tile
    waiting = WAITING[dot.style] * vectors // 2 + 2 * target.is_legacy
    return min(rows, (target.registers - vectors - 1 - waiting) // vectors)


def tile_shape(target: Target, rows: int, vectors: int, spare: int = 0, dot: Dot | None = None) -> tuple[int, int]:
    """MR, and NR in vectors, for a result of `rows` by `vectors`. Decoding B takes `spare` registers."""
    most, wide = most_rows(target, dot), target.tile[1]
    if spare > 1 and most < rows <= DECODED_TILES * (most - 1) and not dot:
        most -= 1  # B is decoded in the tile, which needs registers.
    if vectors < wide:
        return 8, vectors
    # A last tile of one vector would have too few accumulators.
    if (vectors, wide) == (3, 2) and target.fused and not (dot or spare):
        most, wide = 3, 3  # four rows would leave no register free
    if target.is_legacy and not (dot or spare) and rows > 2 * most and vectors >= 2 * wide:  # each row costs a shuffle
        return most // 2, 2 * wide
    if rows <= 2 * most:  # with few rows, widen the tile until its accumulators hide the FMA's latency
        height = even_length(rows, most)
        wide = max(wide, min(8, most * wide // height, (target.registers - max(1, spare) - height) // height))
        wide = min(wide, 4) if spare > 1 and height == 2 and target.registers < 32 else wide  # six would spill
        wide -= wide % target.tile[1] if wide > 4 else 0
    return most, min(wide, vectors)


def rows_spread(target: Target, b: View) -> bool:
    """Whether a plain B's rows fall in enough sets of the caches, and on few enough pages, to be read as a panel."""
    k_size, stride = b.shape[-2], abs(b.strides[-2])
    sets = min(PAGE // LINE, PAGE // gcd(stride, PAGE))
    if stride % target.vector_bytes and 2 * LINE * k_size > target.model.l1.size:  # each step would read two lines
        return stride * k_size <= target.model.l1.size
    pages = target.model.tlb_pages * PAGE // min(stride, PAGE) if stride else k_size
    return stride * k_size <= target.model.l1.size or k_size <= min(32 * sets, pages)


@dataclass(frozen=True)
class Blocking:
    kc: int
    chunk: int  # column groups that are taken together: NC / NR
    tiles: int  # the most row tiles in one task: MC / MR
    prefetches: frozenset[str]


def choose_blocking(target: Target, form: Contraction, height: int, width: int, source: str, unit: int) -> Blocking:
    """KC, NC, MC and the prefetches. KC is a multiple of `unit`.

    B's `source` is "panels" where it is packed beforehand, "packed" where each task packs or decodes it into scratch,
    "plain" where it is read in place, and "dots" where it is read in place with K in the lanes.
    """
    (*batch, m, n), k_size = form.epilogue.shape, max(1, form.a.shape[-1])
    size, model = form.compute_type.size, target.model
    half, lanes, b_bytes = model.l2.size // 2, target.vector_bytes // size, k_size * n * form.b.dtype.size
    tiles, groups, a_bytes = ceil_div(m, height), ceil_div(n, width), m * k_size * size

    def even(longest: int) -> int:
        return int(min(k_size, round_up(even_length(k_size, max(longest, 1)), unit)))

    prefetches = {"results"} if prod(batch) * m * n * size > model.l3.per_core else set()
    if source == "dots":
        chunk = 1 if a_bytes <= half else max(1, half // (k_size * width * size))
        return Blocking(k_size, chunk, tiles, frozenset(["b"] * (b_bytes > half)))
    # Where K is short the results are most of the traffic, so a tile of rows goes along several groups.
    along = max(1, min(groups, model.l1.size // 2 // (k_size * width * size))) if k_size < SHORT_K and tiles > 1 else 1
    if source == "panels" and b_bytes > half:
        # A block of A stays in L2, and B passes over it a group at a time, as one prefetched stream.
        block = k_size if tiles == 1 else even(half // 2 // (width * size))
        if form.b.dtype.size < size or form.scales:
            prefetches.add("streams")
        elif width == target.tile[1] * lanes or target.is_legacy:
            prefetches.add("b")
        return Blocking(block, along, max(LEAST_TILES, half // (height * k_size * size)), frozenset(prefetches))
    if source == "plain" and tiles > 2 and abs(form.b.strides[-2]) * k_size > model.l1.size:
        prefetches |= {"b_rows"} if b_bytes > half else set()
        return Blocking(k_size, along, max(LEAST_TILES, half // (height * k_size * size)), frozenset(prefetches))
    if source == "plain" and abs(form.b.strides[-2]) * k_size > model.l2.size // 2 and groups > 1:
        block, chunk = min(k_size, STREAMED_ROWS), model.l1.size // (2 * m * width * size)
    else:
        # A chunk of B stays in L2, and A passes over it a tile at a time.
        block = even(model.l1.size // (height * size) // (2 if source == "packed" and tiles > 64 else 1))
        chunk = half // (block * width * size)
        if a_bytes <= half and source == "packed":  # then a chunk need only be wide enough to be read well
            chunk = min(chunk, 4 if form.b.strides[-1] == form.b.dtype.size else 1)
    if source == "packed" and form.b.buffer.constant and form.b.dtype.size > 1 and b_bytes > half and n >= 4:
        prefetches.add("next_packed")
    if prod(batch) * a_bytes > half and tiles > 1:
        prefetches.add("a_run" if form.a.strides[-2] == block * size else "a_rows")
    rank = form.b.rank
    has_dense_next = batch and form.b.strides[-3] and form.b.at(-3, 0).distinct().merge(rank - 3, rank - 1)
    if has_dense_next and source != "panels" and b_bytes <= half and prod(batch) * b_bytes > model.l3.per_core:
        prefetches.add("next_b")
    chunk = max(1, min(chunk, groups))
    most = tiles if block == k_size else max(1, 2 * model.l2.size // (chunk * height * width * size))
    return Blocking(block, chunk, most, frozenset(prefetches))


def choose_parts(
    schedule: Schedule, cycles: float, extents: tuple[int, int, int], least_rows: int, b_cycles: float, a_cycles: float
) -> tuple[int, int, int]:
    """Tasks along the batch, the groups and the tiles: the grid whose slowest thread finishes first.

    Every task fetches its own groups of B, at `b_cycles` each, and its own tiles of A, at `a_cycles` each.
    """
    (batches, groups, tiles), team = extents, schedule.team(cycles)
    wanted = schedule.tasks(cycles, prod(extents))
    if team == 1 or batches >= 4 * wanted or batches % wanted == 0:
        return min(batches, wanted), 1, least_rows
    unit = cycles / prod(extents)

    def finish_time(cut: tuple[int, int]) -> float:
        wide, tall = ceil_div(groups, cut[0]), ceil_div(tiles, cut[1])
        longest = wide * tall * unit + wide * b_cycles + tall * a_cycles + TASK_CYCLES
        tasks, mean = batches * cut[0] * cut[1], longest * groups / cut[0] / wide * tiles / cut[1] / tall
        return float((ceil_div(tasks, team) - 1) * mean + STRAGGLER * longest)

    counts = sorted({1, 2, 3, 4, 8, 16, *(team * f for f in (1, 2, 4, 8))})
    cuts = {
        (min(g, groups), min(tiles, t if t >= least_rows else round_up(least_rows, t)))
        for g in counts
        for t in counts
        if g * t <= 4 * wanted
    }
    return batches, *min(sorted(cuts), key=finish_time)
