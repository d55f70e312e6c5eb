"""Direct convolution with a row's pixels in the lanes: for channels-first images.

The weights are the side that is broadcast, so nothing is transposed on the way in or out.
"""

from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.contraction.panels import Panels
from dnnjit.backends.cpu.contraction.tile import Lines, Tile, finish, prefetch_results
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.borders import convolve_planes_inside, when_undefined
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, ImageCut, Source, packed_input, packed_size, whole
from dnnjit.backends.cpu.windows.direct import COPY_CYCLES, SHORT_RUN, STORE_CYCLES, flat_panels, unrolled_taps
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.windows import Convolution, Window
from dnnjit.jit.specs import Spec, constant
from dnnjit.jit.values import Value
from dnnjit.machine.model import LINE, odd_lines

FMA_SLOWDOWN, FEW_FILTERS_SLOWDOWN = 1.1, 1.8  # Against peak FMA throughput: of a tile, and of one of 3 rows or fewer.
TRANSPOSE_CYCLES = 8  # For each vector of results that is stored across the pixels.


@dataclass(frozen=True, kw_only=True)
class Planar(Spec):
    """A cache block's units are images, one for all channels, rows of the output, and tiles along a row."""

    compute_type: DType
    source: Source  # with the channels as its first window's taps
    w: Ref
    epilogue: BoundEpilogue  # (group, image, rows..., channel, pixel)
    blocks: CacheBlocks
    filters: Run
    width: int
    pixels: Run
    prefetch_results: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, (channel, *windows) = v.k, self.epilogue.prepared(v), self.source.windows
        height = v.target.tile[0]
        for block in self.blocks.each(k, task):
            starts, counts = ([*units[:-1], units[-1] * self.width] for units in (block.starts, block.counts))
            packed = self.source.fetch(v, block.group, starts, counts, scratch)
            for image, _, *index in k.grid(counts[:-1]):
                out = epilogue.at(block.group, starts[0] + image, *(s + i for s, i in zip(starts[2:], index)))
                row = packed.at(image).moved(*(i * w.stride for i, w in zip(index, windows)), 0, 0)
                for panel, filters in self.filters.each(k, height):
                    w = self.w.at(block.group, panel)
                    weights = Lines([w.moved(i).address for i in range(filters)], w.strides[0], w.dtype)
                    for number, pixels in self.pixels.each(k, self.width, block.starts[-1], block.stops[-1]):
                        x = row.moved((number - block.starts[-1]) * self.width, 0)
                        tile = Tile(v, filters, ceil_div(pixels, v.lanes))
                        here = out.moved(panel * height, number * self.width)
                        if self.prefetch_results:
                            prefetch_results(v, here.moved(4 * self.width), filters, pixels)
                        self._convolve(tile, weights, x, channel.taps, windows)
                        if self.source.skips:
                            with when_undefined(tile):
                                position = [*(s + i for s, i in zip(starts[2:], index)), number * self.width]
                                convolve_planes_inside(tile, self.source, x, weights, position)
                        finish(v, here, tile.values(), pixels)

    def _convolve(self, tile: Tile, weights: Lines, x: Ref, k_size: int, windows: list[Window]) -> None:
        v = tile.v
        starts = [x.moved(j * v.lanes, 0).address for j in range(tile.vectors)]
        pixels = Lines(starts, x.strides[0], v.compute_type)
        for number, index in unrolled_taps(v.k, [w.taps for w in windows], k_size):
            offset = sum(i * w.dilation * step for i, w, step in zip(index, windows, x.strides[1:]))
            unroll = k_size if k_size <= SHORT_RUN else 4
            tile.multiply(weights.moved(number * k_size * weights.step), pixels.moved(offset), k_size, unroll=unroll)


def planar_cycles(schedule: Schedule, form: Convolution) -> float | str:
    """The kernel's cycles, or the reason why it does not apply."""
    (*rows, pixels, channels), x, out = form.epilogue.shape, form.x, form.epilogue.outputs[0]
    if form.windows[-1].stride > 1 or x.strides[-2] != x.dtype.size:
        return "it needs channels-first input, and no stride along a row"
    k_size, crossed = prod(form.w.shape[1:-1]), out.strides[-2] != out.dtype.size
    each = k_size * (schedule.model.fma_cycles * (FMA_SLOWDOWN if channels > 3 else FEW_FILTERS_SLOWDOWN))
    each += STORE_CYCLES + epilogue_cycles(schedule.model, form.epilogue) + TRANSPOSE_CYCLES * crossed
    compute = prod(rows) * ceil_div(pixels, schedule.lanes(form.compute_type)) * channels * each + x.size * COPY_CYCLES
    return schedule.model.roofline(compute, form.w.size * form.compute_type.size)


def plan_planar(schedule: Schedule, form: Convolution, cycles: float) -> None:
    target, compute_type, (groups, images, *outputs, channels) = schedule.target, form.compute_type, form.epilogue.shape
    lanes = schedule.lanes(compute_type)
    vectors = min(ceil_div(outputs[-1], lanes), target.tile[1] * (1 if channels > 3 else 2))
    width, windows = vectors * lanes, (Window(form.x.shape[-1]), *form.windows)

    def packed(cut: ImageCut) -> View:
        sizes = [*cut.sizes[:-1], cut.sizes[-1] * width]
        *shape, row, _ = packed_input(sizes, windows, 1, compute_type).shape
        plane = odd_lines(prod(shape[2:]) * row * compute_type.size)
        dense = View.dense([*shape[:2], plane // compute_type.size], compute_type)
        return dense.split(2, *shape[2:], row, 1)

    lengths = [1, 1, *(w.stride for w in form.windows[:-1]), width / 4]
    cut = whole([images, 1, *outputs[:-1], ceil_div(outputs[-1], width)])
    cut = cut.until(lengths, lambda c: packed(c).buffer.nbytes <= target.model.l2.size // 4)
    cut = cut.shared(schedule, lengths, cycles, groups)
    blocks, tasks = cut.blocks(schedule, cycles, groups)
    spec = Planar(
        compute_type=compute_type,
        source=Source.of(form.x.move(-1, 2).insert(-1), windows, packed(cut)),
        w=flat_panels(schedule.lay_out(form.w, Panels(target.tile[0], len(windows), compute_type)), len(windows)),
        epilogue=BoundEpilogue.of(form.epilogue.map(lambda view: view.mT), len(outputs) + 1),
        blocks=blocks,
        filters=Run.of(channels, target.tile[0], constant),
        width=width,
        pixels=Run.of(outputs[-1], width),
        prefetch_results=form.epilogue.outputs[0].size * compute_type.size > target.model.l3.per_core,
    )
    scratch = packed_size(packed(cut)) + LINE
    schedule.launch(spec, tasks, cycles, scratch)
