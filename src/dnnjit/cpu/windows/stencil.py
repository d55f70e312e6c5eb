"""The stencil kernel: depthwise and narrow-group convolution, pooling, and the sums of LRN.

Channels lie in the lanes. A tile is a few neighbouring outputs of one row, and each input vector is loaded once for
all the outputs whose windows hold it. Taps in the padding are left out: along a row while generating, since the edge
tiles have code of their own, and along the other axes by the bounds of a loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.cpu.contraction.panels import Panels
from dnnjit.cpu.formula import REDUCERS, Formula, Ref, weight
from dnnjit.cpu.runs import Run
from dnnjit.cpu.schedule import Schedule, varies
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows.boxes import Boxes, Cut, Source, patch_view, whole
from dnnjit.forms.windows import Stencil, Window
from dnnjit.isa.target import LINE
from dnnjit.jit.specs import Spec, fixed, given
from dnnjit.jit.values import Int, Value

LONGEST_UNROLLED = 15  # taps along a row; more are a loop
MOST_EDGE_TILES = 2  # at each end of a row; with more, the padding is written out in a patch
BYTES_PER_CYCLE = 16


@dataclass(frozen=True)
class Segment(Spec):
    """A row's outputs `start` to `stop`, in tiles of so many. A tile's inputs from `low` to `high` are real."""

    start: Int
    stop: Int
    outputs: int
    low: int
    high: int


@dataclass(frozen=True)
class StencilKernel(Spec):
    """A box's units are images, rows of the output, and tiles along a row."""

    real: DType
    source: Source
    w: Ref | None  # (vector, taps..., input of the group, lane)
    formula: Formula
    boxes: Boxes
    kind: str
    group: tuple[int, int]  # inputs and outputs
    tile: int
    segments: tuple[Segment, ...]
    row: Int  # outputs
    vectors: Run
    prefetch: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula, windows = v.k, self.formula.prepared(v), self.source.windows
        for box in self.boxes.each(k, task):
            first, last = box.starts[-1] * self.tile, k.min(box.stops[-1] * self.tile, self.row)
            x = self.source.fetch(v, 0, [*box.starts[:-1], first], [*box.counts[:-1], last - first], scratch)
            for image, *index in k.grid(box.counts[:-1]):
                position = [start + i for start, i in zip(box.starts[1:], index)]
                row = x.at(image).moved(*(i * w.stride for i, w in zip(index, windows)), 0, 0)
                out, taps = formula.at(box.starts[0] + image, *position), self._real_taps(v, position)
                for segment, pixel in self._tiles(v, first, last):
                    inputs = row.moved((pixel - first) * windows[-1].stride, 0)
                    for j, count in self.vectors.each(k, v.lanes):
                        results = self._window(v, inputs, taps, segment, j, count)
                        out.moved(pixel, j * v.lanes).tile(v, segment.outputs, count, results)

    def _tiles(self, v: Vectors, first: Int, last: Int) -> Iterator[tuple[Segment, Int]]:
        for segment in self.segments:
            for pixel in v.k.loop(v.k.max(segment.start, first), v.k.min(segment.stop, last), segment.outputs):
                yield segment, pixel

    def _real_taps(self, v: Vectors, position: Sequence[Int]) -> list[tuple[Int, Int]]:
        """For each axis but the last, the range of the taps that are not padding."""
        k, source = v.k, self.source
        if source.patch is not None:
            return [(0, w.taps) for w in source.windows[:-1]]
        return [
            (ceil_div(k.max(0 - start, 0), w.dilation), k.min(ceil_div(k.max(extent - start, 0), w.dilation), w.taps))
            for start, extent, w in zip(source.origin(position), source.extents, source.windows)
        ]

    def _window(
        self, v: Vectors, x: Ref, taps: Sequence[tuple[Int, Int]], segment: Segment, j: Int, count: int
    ) -> list[Value]:
        k, windows, (inputs, outputs) = v.k, self.source.windows, self.group
        sums = [k.var(v.constant(REDUCERS.get(self.kind, (0,))[0])) for _ in range(segment.outputs)]
        x, last = x.moved(j * (v.lanes // outputs * inputs)), windows[-1]
        if self.prefetch:  # a line for each of the newest row's pixels, in memory order, a tile ahead
            newest = x.moved(*((w.taps - 1) * w.dilation for w in windows[:-1]), last.span(self.tile), 0).address
            step = self.tile * last.stride * v.target.vector_bytes
            for offset in range(0, step, LINE):
                for row in range(windows[-2].stride if len(windows) > 1 else 1):
                    back = row * x.strides[-3] if row else 0
                    k.prefetch(newest + j * (step - v.target.vector_bytes) + offset - back)
        looped = last.taps > LONGEST_UNROLLED
        ranges = [*taps, (0, last.taps if looped else 1)]
        window = last._replace(taps=1) if looped else last
        for i in range(inputs):
            picks = [lane // outputs * inputs + i for lane in range(v.lanes)]
            for index in k.grid([stop - start for start, stop in ranges]):
                tap = [start + n for (start, _), n in zip(ranges, index)]
                line = x.moved(*(t * w.dilation for t, w in zip(tap, windows)), 0)
                factors = (
                    [v.load(self.w.at(j).moved(*tap, i, 0).moved(t, 0, 0).address) for t in range(window.taps)]
                    if self.w
                    else []
                )
                for pixel, uses in _uses(window, segment):
                    value = v.load(
                        line.moved(pixel, 0).address, x.dtype, ceil_div(count, outputs) * inputs, x.strides[-1]
                    )
                    for o, t in uses:
                        sums[o].value = self._join(
                            v, sums[o].value, value.shuffle(picks), factors[t] if factors else value
                        )
        return [total.value for total in sums]

    def _join(self, v: Vectors, total: Value, value: Value, factor: Value) -> Value:
        return REDUCERS[self.kind][1](total, value) if self.kind in REDUCERS else v.fma(value, factor, total)


def _uses(window: Window, segment: Segment) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each real input of a tile's row, with the outputs and taps that take it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for output, tap in product(range(segment.outputs), range(window.taps)):
        if segment.low <= (pixel := output * window.stride + tap * window.dilation) < segment.high:
            uses.setdefault(pixel, []).append((output, tap))
    return sorted(uses.items())


def _segments(
    window: Window, inputs: int, outputs: int, tile: int, padded: bool, general: bool
) -> list[Segment] | None:
    """A row's tiles, with equal neighbours as one segment. None where too many meet the padding.

    The `general` form ends in single outputs, so that its code does not depend on the row's length.
    """

    def pattern(first: int, size: int) -> tuple[int, int, int]:
        start, span = first * window.stride - window.before, window.span(size)
        return (size, min(span, max(0, -start)), max(0, min(span, inputs - start))) if padded else (size, 0, span)

    # The outputs from `left` to `right` read no padding.
    left = min(outputs, ceil_div(max(0, window.before), window.stride)) if padded else 0
    right = (
        max(left, min(outputs, (inputs + window.before - window.span()) // window.stride + 1)) if padded else outputs
    )
    if max(left, outputs - right) > MOST_EDGE_TILES * tile:
        return None
    start = min(round_up(left, tile), outputs)
    stop = max(start, right // tile * tile)
    edge = [(first, min(first + tile, outputs)) for first in (*range(0, start, tile), *range(stop, outputs, tile))]
    runs = [(first, last, pattern(first, last - first)) for first, last in edge]
    if general and start <= right and outputs - right <= MOST_EDGE_TILES:
        runs = [run for run in runs if run[0] < start] + [(o, o + 1, pattern(o, 1)) for o in range(right, outputs)]
        runs.append((stop, right, (1, 0, window.span())))
    elif start == stop:
        return [Segment(given(first), given(last), *key) for first, last, key in runs]
    runs.append((start, stop, (tile, 0, window.span(tile))))
    return [
        Segment(given(first), given(last), *key)
        for first, last, key in sorted(runs, key=lambda run: (run[0], -run[2][0]))
    ]


def plan_stencil(schedule: Schedule, form: Stencil) -> None:
    target, real, x, windows = schedule.target, form.real, form.x, form.windows
    (*outputs, channels), lanes, last = form.body.shape, schedule.lanes(real), windows[-1]
    inputs = form.w.shape[-2] if form.w else 1
    spare = last.taps if form.w and last.taps <= LONGEST_UNROLLED else 2
    most = max(4, min(8, target.registers - 1 - spare - (form.group > 1)))
    if any(view.strides[-2] == view.dtype.size != view.strides[-1] for view in form.body.outputs):
        most = max(most, min(lanes, 8))  # a transposed store is a whole square
    general = varies(form.layer, tuple(outputs[1:]))
    tile = most if general or outputs[-1] >= 4 * most else ceil_div(outputs[-1], ceil_div(outputs[-1], most))

    in_place = x.strides[-1] == x.dtype.size or x.shape[-1] == 1
    in_place = in_place and (last.taps <= LONGEST_UNROLLED or not last.is_padded(x.shape[-2], outputs[-1]))
    segments = _segments(last, x.shape[-2], outputs[-1], tile, True, general) if in_place else None

    def patch(cut: Cut) -> View:
        return patch_view([*cut.sizes[:-1], cut.sizes[-1] * tile], windows, x.shape[-1], real)

    terms = prod(w.taps for w in windows) * inputs
    cycles = prod(outputs) * ceil_div(channels, lanes) * (terms / 2 + 1 + weight(form.body.values) / 2.5)
    cycles = max(cycles, (x.size + prod(form.body.shape)) * real.size / BYTES_PER_CYCLE)
    cut, team = whole([*outputs[:-1], ceil_div(outputs[-1], tile)]), schedule.team(cycles)
    lengths = [1, *(w.stride for w in windows[:-1]), tile * last.stride * (1 if segments is None else 1e-3)]
    if segments is None:
        least = 4 * patch(Cut(cut.units, cut.units)).buffer.nbytes
        cut = cut.until(lengths, lambda c: patch(c).buffer.nbytes <= max(target.caches.l2 // 2, least))
    wanted = schedule.tasks(cycles, prod(cut.units))
    cut = cut.until(lengths, lambda c: team == 1 or (2 * c.count >= wanted and c.imbalance(team) < 1.08))
    boxes, tasks = cut.boxes(schedule, cycles)
    copy = patch(cut) if segments is None else None
    segments = segments or _segments(last, x.shape[-2], outputs[-1], tile, False, general)
    assert segments is not None
    source = Source.of(x.insert(0), windows, copy, REDUCERS.get(form.kind, (0,))[0])
    spec = StencilKernel(
        real,
        source,
        Ref.exact(schedule.lay_out(form.w, Panels(lanes, len(windows) + 1, real))) if form.w else None,
        Formula.of(form.body, len(outputs) - 1),
        boxes,
        form.kind,
        (inputs, form.group),
        tile,
        tuple(segments),
        given(outputs[-1]),
        Run.of(channels, lanes, fixed),
        copy is None
        and x.size * x.dtype.size > target.caches.l2
        and x.strides[-2] == channels * real.size
        and last.stride <= 2,
    )
    schedule.launch(
        spec, tasks, cycles, 0 if copy is None else round_up(copy.buffer.nbytes, LINE) + LINE, "stencil", general
    )
