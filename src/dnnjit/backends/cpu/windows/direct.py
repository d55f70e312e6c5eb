"""Direct convolution: a batch-reduce product with one offset into the input for each tap, and no im2col."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.backends.cpu.contraction.blocking import tile_shape
from dnnjit.backends.cpu.contraction.panels import Panels, panel_lines, panel_width
from dnnjit.backends.cpu.contraction.tile import UNROLL, Lines, Prefetch, Tile, finish, prefetch_results
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.runs import RowTiles, Run, is_, share
from dnnjit.backends.cpu.schedule import Schedule, varies
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.borders import convolve_inside, when_undefined
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, ImageCut, Source, packed_input, packed_size, whole
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.core.vnni import VnniGroup, is_as
from dnnjit.ir.dots import Dot
from dnnjit.ir.windows import Convolution
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, constant, runtime
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE

COPY_CYCLES = 0.25  # for each element of a packed input
TRANSPOSED_COPY_SLOWDOWN = 2.5  # The factor on that, where the channels are not contiguous.
FMA_SLOWDOWN, ONE_VECTOR_SLOWDOWN = 1.06, 1.24  # Against peak FMA throughput: of a tile, and of one a vector wide.
STORE_CYCLES = 2  # For each vector of results.
BLOCK_CYCLES = 200  # Setting up one cache block.
REFETCH_CYCLES = 0.01  # For each byte of weights that a cache block reads again, beyond what prefetching hides.
STRAGGLER = 0.06  # The share of the last task that leaves the other threads idle.
TRANSPOSE_CYCLES = 6  # for each vector of results that is stored across the channels
# The input's prefetch distance in tiles, and the most input channels for each column group at which it pays.
PREFETCH_TILES, PREFETCH_CHANNELS = 3, 32
SHORT_RUN = 32  # a loop over K of up to this many steps is fully unrolled

Ranges = Sequence[tuple[Int, Int]]


def unrolled_taps(
    k: Kernel, taps: Sequence[int], k_size: int, needed: Ranges = ()
) -> Iterator[tuple[Int, Sequence[Int]]]:
    """Each tap's number and index. The last axes are unrolled while their products, `k_size` a tap, are few.

    Along the first axes, taps outside the `needed` ranges may be left out.
    """
    looped = next((axis for axis in range(len(taps)) if k_size * prod(taps[axis:]) <= SHORT_RUN), len(taps))
    ranges = [*needed, *((0, n) for n in taps[len(needed) :])][:looped]
    for steps in k.grid([stop - start for start, stop in ranges], hot=True):
        outer = [start + step for (start, _), step in zip(ranges, steps)]
        for inner in product(*map(range, taps[looped:])):
            yield sum(i * prod(taps[axis + 1 :]) for axis, i in enumerate((*outer, *inner))), (*outer, *inner)


def convolve_row(
    tile: Tile,
    source: Source,
    x: Ref,
    weights: Lines,
    prefetches: Sequence[Prefetch] = (),
    unroll: int = UNROLL,
    needed: Ranges = (),
) -> None:
    """Adds every tap to a tile of neighbouring outputs. `x` has the spatial axes and the channel."""
    k, windows, (*steps, channel) = tile.v.k, source.windows, x.strides
    taps, k_size = [w.taps for w in windows], source.channels
    rows = Lines([x.address + i * windows[-1].stride * steps[-1] for i in range(tile.rows)], channel, x.dtype)
    if isinstance(channel, int) and is_(steps[-1] * windows[-1].dilation, k_size * channel):
        k_size *= taps.pop()  # a row's taps and their channels are one run
    for number, index in unrolled_taps(k, taps, k_size if unroll > 1 else SHORT_RUN + 1, needed):
        offset = sum(i * w.dilation * step for i, w, step in zip(index, windows, steps))
        later = [Prefetch(stream.start + number * k_size * stream.step, stream.step) for stream in prefetches]
        copies = k_size if unroll > 1 and k_size <= SHORT_RUN else unroll
        tile.multiply(rows.moved(offset), weights.moved(number * k_size * weights.step), k_size, later, copies)


def flat_panels(laid: View, k_axes: int) -> Ref:
    """Packed weights with the axes (group, panel, k, column)."""
    flat = laid.merge(2, 2 + k_axes)
    assert flat is not None
    return Ref.exact(flat.restride(flat.shape, (*flat.strides[:2], flat.shape[-1] * flat.dtype.size, flat.dtype.size)))


@dataclass(frozen=True, kw_only=True)
class Direct(Spec):
    """A cache block's units are images, rows of the output, and tiles along a row."""

    compute_type: DType
    source: Source
    w: Ref
    epilogue: BoundEpilogue
    blocks: CacheBlocks
    tiles: RowTiles
    panel: int
    width: int
    groups: Run  # column groups of `width` output channels
    chunk: Int  # groups that are taken over the whole cache block together
    prefetch: bool  # whether to prefetch the next panel of weights
    prefetch_results: bool
    prefetch_inputs: bool
    instruction: Dot | None
    skips_rows: bool  # whether to skip rows of padding: only where zero times a weight need not give a NaN

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, windows = v.k, self.epilogue.prepared(v), self.source.windows
        k_size = self.source.channels * prod(w.taps for w in windows)
        for block in self.blocks.each(k, task):
            first, last = (self.tiles.first_row(k, tile) for tile in (block.starts[-1], block.stops[-1]))
            starts, counts = [*block.starts[:-1], first], [*block.counts[:-1], last - first]
            x = self.source.fetch(v, block.group, starts, counts, scratch)
            w, out = self.w.at(block.group), epilogue.at(block.group).moved(*starts[:-1], 0, 0)
            left, right = share(block.share, self.blocks.shares, self.groups.total)
            step = k.min(ceil_div(self.panel * v.itemsize, prod(block.counts)), LINE // 2) if self.prefetch else 0
            for start in k.loop(left, right, self.chunk):
                visits = k.var(0)
                for image, *index in k.grid(counts[:-1]):
                    row, line = x.at(image), out.at(image, *index)
                    row = self.source.row(row, index)
                    # A packed input's rows are fetched a cache block ahead. Rows that are read in place, a few tiles
                    # ahead.
                    below = [
                        s + i + (0 if self.source.packed is None else n)
                        for s, i, n in zip(starts[1:], index, counts[1:])
                    ]
                    later = self.source.x.at(block.group, starts[0] + image).moved(*self.source.origin([*below, 0]), 0)
                    above = [s + i for s, i in zip(starts[1:], index)]
                    needed = self.source.valid_taps(k, above) if self.skips_rows else ()
                    for _, pixel, height in self.tiles.each(k, block.starts[-1], block.stops[-1]):
                        inputs = row.moved((pixel - first) * windows[-1].stride, 0)
                        for group, columns in self.groups.each(k, self.width, start, k.min(start + self.chunk, right)):
                            lines = panel_lines(v, w, self.panel, self.width, group, columns)
                            tile = Tile(v, height, len(lines.starts), self.instruction)
                            if self.prefetch_inputs:
                                self._prefetch_inputs(v, later.moved(pixel * windows[-1].stride, 0), group, height)
                            if self.prefetch_results:
                                prefetch_results(v, line.moved(pixel, group * self.width), height, columns)
                            prefetch = Prefetch(lines.starts[0] + (lines.step + visits.value * step) * k_size, step)
                            convolve_row(tile, self.source, inputs, lines, [prefetch] * self.prefetch, needed=needed)
                            if self.source.skips:
                                with when_undefined(tile):
                                    convolve_inside(tile, self.source, inputs, lines, [*above, pixel])
                            finish(v, line.moved(pixel, group * self.width), tile.values(), columns)
                        visits.value += 1

    def _prefetch_inputs(self, v: Vectors, x: Ref, group: Int, height: int) -> None:
        """Prefetches this column group's share of the input rows that are new to a later tile."""
        *above, last = self.source.windows
        length = height * last.stride * self.source.channels * x.dtype.size
        each = round_up(ceil_div(length, self.groups.total), LINE)
        newest = x.moved(*(w.span() - 1 for w in above), 0, 0).address
        newest = newest + PREFETCH_TILES * length * (self.source.packed is None) + group * each
        for row, offset in product(range(min(above[-1].stride, above[-1].taps) if above else 1), range(0, each, LINE)):
            v.k.prefetch(newest + (offset - row * x.strides[-3] if row else offset), 2)


def packing_cycles(form: Convolution) -> float:
    return form.x.size * COPY_CYCLES * (1 if form.x.strides[-1] in (0, form.x.dtype.size) else TRANSPOSED_COPY_SLOWDOWN)


def direct_cycles(schedule: Schedule, form: Convolution) -> float:
    *outputs, channels = form.epilogue.shape
    vectors, k_size = ceil_div(channels, schedule.lanes(form.compute_type)), prod(form.w.shape[1:-1])
    fma = schedule.model.fma_cycles * (FMA_SLOWDOWN if vectors > 1 else ONE_VECTOR_SLOWDOWN)
    each = k_size * fma + STORE_CYCLES + epilogue_cycles(schedule.model, form.epilogue)
    each += TRANSPOSE_CYCLES * (form.epilogue.outputs[0].strides[-1] != form.epilogue.outputs[0].dtype.size)
    compute = prod(outputs) * vectors * each + packing_cycles(form)
    return schedule.model.roofline(compute, form.w.size * form.compute_type.size)


def is_padded(form: Convolution) -> bool:
    return any(w.is_padded(n, m) for w, n, m in zip(form.windows, form.x.shape[2:], form.epilogue.shape[2:]))


def reads_in_place(form: Convolution) -> bool:
    is_contiguous = form.x.strides[-1] == form.x.dtype.size or form.x.shape[-1] == 1
    return is_contiguous and is_as(form.x.dtype, form.compute_type) and not is_padded(form)


def balanced(
    schedule: Schedule,
    cut: ImageCut,
    lengths: Sequence[int],
    cycles: float,
    groups: int,
    columns: int,
    costs: Sequence[float],
) -> tuple[ImageCut, int]:
    """A partition no coarser than `cut`, and the shares of the output channels, with which the team finishes first.

    `costs` are the extra cycles of one more cache block, which reads all weights again, and of one more share, which
    packs all input again.
    """
    team, best = schedule.team(cycles), list[tuple[float, int, ImageCut, int]]()
    if team == 1:
        return cut, 1
    finer: ImageCut | None = cut
    while finer and (not best or finer.count * groups <= 8 * team):
        for shares in {1, *(min(columns, n) for n in (2, 4, team, 2 * team, 4 * team))}:
            total = cycles + finer.count * costs[0] + shares * costs[1]
            tasks = finer.count * groups * shares
            uneven = 1 + (ceil_div(columns, shares) * shares / columns - 1) / ceil_div(tasks, team)
            slowest = finer.imbalance(team, groups * shares) * uneven + STRAGGLER * team / tasks
            best.append((total * slowest, len(best), finer, shares))
        finer = finer.finer(lengths)
    return min(best)[2:]


def plan_direct(schedule: Schedule, form: Convolution) -> None:
    target, compute_type, windows = schedule.target, form.compute_type, form.windows
    lanes, l2, (groups, *outputs, channels) = schedule.lanes(compute_type), target.model.l2.size, form.epilogue.shape
    most, vectors = tile_shape(target, outputs[-1], ceil_div(channels, lanes), dot=form.dot)
    width, panel, k_size = vectors * lanes, panel_width(target, lanes, channels), prod(form.w.shape[1:-1])
    laid = schedule.lay_out(form.w, Panels(panel, len(windows) + 1, compute_type))
    tiles, columns = ceil_div(outputs[-1], most), ceil_div(channels, width)
    height, group_bytes = ceil_div(outputs[-1], tiles), k_size * width * compute_type.size

    def packed(cut: ImageCut) -> View:
        *sizes, across = cut.sizes
        return packed_input([*sizes, across * height], windows, form.x.shape[-1], compute_type)

    # Weights that fit L2 stay there for a whole cache block, beside a small packed input. Larger ones pass through a
    # group at a time, and then a large cache block repays each group's fetch.
    resident = columns * group_bytes <= l2 // 2
    room, lengths = l2 // (8 if resident else 2), [1, *(w.stride for w in windows[:-1]), height * windows[-1].stride]
    if columns * group_bytes <= target.model.l1.size // 4:  # both fit L1, and a cache block is a few whole rows
        room, lengths[-1] = target.model.l1.size // 2, 1
    least = 1 if resident else 16
    if resident and reads_in_place(form):  # nothing is packed, so whole rows make the longest streams
        least = prod(outputs)
    cut = whole([*outputs[:-1], tiles])
    cut = cut.until(lengths, lambda c: packed(c).buffer.nbytes <= room or prod(c.sizes) <= least)
    cycles = direct_cycles(schedule, form)
    per_block = groups * (BLOCK_CYCLES + (0 if resident else columns * group_bytes * REFETCH_CYCLES))
    per_share = packing_cycles(form) + prod(outputs) * schedule.model.false_sharing_latency
    cut, shares = balanced(schedule, cut, lengths, cycles, groups, columns, (per_block, per_share))
    blocks, tasks = cut.blocks(schedule, cycles, groups, shares)
    copy = None if reads_in_place(form) else packed(cut)
    zero = form.x.dtype.zero if isinstance(form.x.dtype, VnniGroup) else 0
    spec = Direct(
        compute_type=compute_type,
        source=Source.of(form.x, windows, copy, zero),
        w=flat_panels(laid, len(windows) + 1),
        epilogue=BoundEpilogue.of(form.epilogue, len(outputs)),
        blocks=blocks,
        tiles=RowTiles.of(outputs[-1], most),
        panel=panel,
        width=width,
        groups=Run.of(channels, width, constant),
        chunk=runtime(columns if resident else 1),
        prefetch=not resident and width == panel,
        prefetch_results=form.epilogue.outputs[0].size * compute_type.size > 2 * l2,
        prefetch_inputs=resident
        and groups == 1
        and form.x.strides[-2:] == (form.x.shape[-1] * compute_type.size, compute_type.size)
        and form.x.size * compute_type.size > (target.model.l3.size // 4 if copy is None else l2)
        and form.x.shape[-1] <= PREFETCH_CHANNELS * columns,
        instruction=form.dot,
        skips_rows=copy is not None
        and (any(w.skips for w in windows) or bool(form.dot and not form.dot.a.is_float and not zero)),
    )
    schedule.launch(spec, tasks, cycles, packed_size(copy), general=varies(form.layer, tuple(outputs[1:])))
