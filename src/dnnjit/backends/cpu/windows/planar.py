"""Direct convolution with a row's pixels in the lanes: for channels-first images.

The weights are the side that is broadcast, so nothing is transposed on the way in or out.
"""

from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.contraction.panels import Panels
from dnnjit.backends.cpu.contraction.tile import Lines, Tile, finish, prefetch_results
from dnnjit.backends.cpu.formula import Formula, Ref, formula_cycles
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.borders import convolve_planes_inside, when_undefined
from dnnjit.backends.cpu.windows.boxes import Boxes, Cut, Source, patch_room, patch_view, whole
from dnnjit.backends.cpu.windows.direct import COPY_CYCLES, SHORT_RUN, flat_panels, unrolled_taps
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.windows import Convolution, Window
from dnnjit.jit.specs import Spec, fixed
from dnnjit.jit.values import Value
from dnnjit.machine.target import LINE, odd_lines


@dataclass(frozen=True)
class Planar(Spec):
    """A box's units are images, one for all channels, rows of the output, and tiles along a row."""

    compute_type: DType
    source: Source  # with the channels as its first window's taps
    w: Ref
    formula: Formula  # (group, image, rows..., channel, pixel)
    boxes: Boxes
    filters: Run
    width: int
    pixels: Run
    prefetch_results: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula, (channel, *windows) = v.k, self.formula.prepared(v), self.source.windows
        height = v.target.tile[0]
        for box in self.boxes.each(k, task):
            starts, counts = ([*units[:-1], units[-1] * self.width] for units in (box.starts, box.counts))
            patch = self.source.fetch(v, box.group, starts, counts, scratch)
            for image, _, *index in k.grid(counts[:-1]):
                out = formula.at(box.group, starts[0] + image, *(s + i for s, i in zip(starts[2:], index)))
                row = patch.at(image).moved(*(i * w.stride for i, w in zip(index, windows)), 0, 0)
                for block, filters in self.filters.each(k, height):
                    w = self.w.at(box.group, block)
                    weights = Lines([w.moved(i).address for i in range(filters)], w.strides[0], w.dtype)
                    for number, pixels in self.pixels.each(k, self.width, box.starts[-1], box.stops[-1]):
                        x = row.moved((number - box.starts[-1]) * self.width, 0)
                        tile = Tile(v, filters, ceil_div(pixels, v.lanes))
                        here = out.moved(block * height, number * self.width)
                        if self.prefetch_results:
                            prefetch_results(v, here.moved(4 * self.width), filters, pixels)
                        self._convolve(tile, weights, x, channel.taps, windows)
                        if self.source.skips:
                            with when_undefined(tile):
                                position = [*(s + i for s, i in zip(starts[2:], index)), number * self.width]
                                convolve_planes_inside(tile, self.source, x, weights, position)
                        finish(v, here, tile.values(), pixels)

    def _convolve(self, tile: Tile, weights: Lines, x: Ref, depth: int, windows: list[Window]) -> None:
        v = tile.v
        starts = [x.moved(j * v.lanes, 0).address for j in range(tile.vectors)]
        pixels = Lines(starts, x.strides[0], v.compute_type)
        for number, index in unrolled_taps(v.k, [w.taps for w in windows], depth):
            offset = sum(i * w.dilation * step for i, w, step in zip(index, windows, x.strides[1:]))
            unroll = depth if depth <= SHORT_RUN else 4
            tile.multiply(weights.moved(number * depth * weights.step), pixels.moved(offset), depth, unroll=unroll)


def planar_cycles(schedule: Schedule, form: Convolution) -> float | str:
    """Or the reason why it does not apply."""
    (*rows, pixels, channels), x, out = form.epilogue.shape, form.x, form.epilogue.outputs[0]
    if form.windows[-1].stride > 1 or x.strides[-2] != x.dtype.size:
        return "it needs channels-first input, and no stride along a row"
    depth, crossed = prod(form.w.shape[1:-1]), out.strides[-2] != out.dtype.size
    each = depth * (0.55 if channels > 3 else 0.9)
    each += 2 + formula_cycles(form.epilogue) + 8 * crossed
    return float(
        prod(rows) * ceil_div(pixels, schedule.lanes(form.compute_type)) * channels * each + x.size * COPY_CYCLES
    )


def plan_planar(schedule: Schedule, form: Convolution, cycles: float) -> None:
    target, compute_type, (groups, images, *outputs, channels) = schedule.target, form.compute_type, form.epilogue.shape
    lanes = schedule.lanes(compute_type)
    vectors = min(ceil_div(outputs[-1], lanes), target.tile[1] * (1 if channels > 3 else 2))
    width, windows = vectors * lanes, (Window(form.x.shape[-1]), *form.windows)

    def patch(cut: Cut) -> View:
        sizes = [*cut.sizes[:-1], cut.sizes[-1] * width]
        *shape, row, _ = patch_view(sizes, windows, 1, compute_type).shape
        plane = odd_lines(prod(shape[2:]) * row * compute_type.size)
        dense = View.dense([*shape[:2], plane // compute_type.size], compute_type)
        return dense.split(2, *shape[2:], row, 1)

    lengths = [1, 1, *(w.stride for w in form.windows[:-1]), width / 4]
    cut = whole([images, 1, *outputs[:-1], ceil_div(outputs[-1], width)])
    cut = cut.until(lengths, lambda c: patch(c).buffer.nbytes <= target.caches.l2 // 4).shared(
        schedule, lengths, cycles, groups
    )
    boxes, tasks = cut.boxes(schedule, cycles, groups)
    spec = Planar(
        compute_type,
        Source.of(form.x.move(-1, 2).insert(-1), windows, patch(cut)),
        flat_panels(schedule.lay_out(form.w, Panels(target.tile[0], len(windows), compute_type)), len(windows)),
        Formula.of(form.epilogue.map(lambda view: view.mT), len(outputs) + 1),
        boxes,
        Run.of(channels, target.tile[0], fixed),
        width,
        Run.of(outputs[-1], width),
        form.epilogue.outputs[0].size * compute_type.size > target.caches.l3 // 8,
    )
    scratch = patch_room(patch(cut)) + LINE
    schedule.launch(spec, tasks, cycles, scratch)
