"""The stencil kernel: depthwise and narrow-group convolution, pooling, and the sums of LRN.

Channels lie in the lanes. A tile is a few neighbouring outputs of one row, and each input vector is loaded once for
all the outputs whose windows hold it. Taps in the padding are left out: along a row while generating, since the edge
tiles have code of their own, and along the other axes by the bounds of a loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.cpu.contraction.panels import Panels
from dnnjit.cpu.formula import REDUCERS, Formula, Ref, weight
from dnnjit.cpu.runs import Run
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows.boxes import Box, Boxes, Cut, Source, patch_view, whole
from dnnjit.forms.windows import Stencil, Window
from dnnjit.isa.target import LINE
from dnnjit.jit.kernel import Var
from dnnjit.jit.specs import Spec, fixed, given
from dnnjit.jit.values import Int, Value

LONGEST_UNROLLED = 15  # taps along a row; more are a loop
MOST_EDGE_TILES = 2  # at each end of a row; with more, the padding is written out in a patch
BYTES_PER_CYCLE = 16


@dataclass(frozen=True)
class Segment(Spec):
    """Tiles `start` to `stop` of a row. Each has so many outputs, and inputs from `low` to `high` that are real."""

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
                for segment, pixel in self._tiles(v, box):
                    inputs = row.moved((pixel - first) * windows[-1].stride, 0)
                    for j, count in self.vectors.each(k, v.lanes):
                        results = self._window(v, inputs, taps, segment, j, count)
                        out.moved(pixel, j * v.lanes).tile(v, segment.outputs, count, results)

    def _tiles(self, v: Vectors, box: Box) -> Iterator[tuple[Segment, Int]]:
        for segment in self.segments:
            for tile in v.k.loop(v.k.max(segment.start, box.starts[-1]), v.k.min(segment.stop, box.stops[-1])):
                yield segment, tile * self.tile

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
        for index in k.grid([stop - start for start, stop in ranges]):
            tap = [start + i for (start, _), i in zip(ranges, index)]
            line = x.moved(*(t * w.dilation for t, w in zip(tap, windows)), 0)
            weights = self.w and self.w.at(j).moved(*tap, 0, 0)
            self._line(v, sums, line, weights, last._replace(taps=1) if looped else last, segment, count)
        return [total.value for total in sums]

    def _line(
        self, v: Vectors, sums: list[Var], x: Ref, w: Ref | None, window: Window, segment: Segment, count: int
    ) -> None:
        (inputs, outputs), uses = self.group, dict[int, list[tuple[Var, int]]]()
        for o, total in enumerate(sums):
            for tap in range(window.taps):
                if segment.low <= (pixel := o * window.stride + tap * window.dilation) < segment.high:
                    uses.setdefault(pixel, []).append((total, tap))
        for i in range(inputs):
            factors = [v.load(w.moved(tap, i, 0).address) for tap in range(window.taps)] if w else []
            for pixel in sorted(uses):
                value = v.load(x.moved(pixel, 0).address, x.dtype, ceil_div(count, outputs) * inputs, x.strides[-1])
                value = value.shuffle([lane // outputs * inputs + i for lane in range(v.lanes)])
                for total, tap in uses[pixel]:
                    if self.kind in REDUCERS:
                        total.value = REDUCERS[self.kind][1](total.value, value)
                    else:
                        total.value = v.fma(value, factors[tap] if w else value, total.value)


def _segments(window: Window, inputs: int, outputs: int, tile: int, padded: bool) -> list[Segment] | None:
    """A row's tiles, with equal neighbours as one segment. None where too many meet the padding."""
    count = ceil_div(outputs, tile)

    def pattern(number: int) -> tuple[int, int, int]:
        size, start = min(tile, outputs - number * tile), number * tile * window.stride - window.before
        span = window.span(size)
        return (size, min(span, max(0, -start)), max(0, min(span, inputs - start))) if padded else (size, 0, span)

    first = min(MOST_EDGE_TILES, count)
    inner = range(first, max(first, count - MOST_EDGE_TILES))
    if inner and {pattern(inner[0]), pattern(inner[-1])} != {(tile, 0, window.span(tile))}:
        return None
    runs = [(n, n + 1) for n in range(inner.start)] + [(inner.start, inner.stop)] * bool(inner)
    runs += [(n, n + 1) for n in range(inner.stop, count)]
    groups = [(key, list(members)) for key, members in groupby(runs, lambda run: pattern(run[0]))]
    return [Segment(given(members[0][0]), given(members[-1][1]), *key) for key, members in groups]


def plan_stencil(schedule: Schedule, form: Stencil) -> None:
    target, real, x, windows = schedule.target, form.real, form.x, form.windows
    (*outputs, channels), lanes, last = form.body.shape, schedule.lanes(real), windows[-1]
    inputs = form.w.shape[-2] if form.w else 1
    spare = last.taps if form.w and last.taps <= LONGEST_UNROLLED else 2
    most = max(4, min(8, target.registers - 1 - spare - (form.group > 1)))
    if any(view.strides[-2] == view.dtype.size != view.strides[-1] for view in form.body.outputs):
        most = max(most, min(lanes, 8))  # a transposed store is a whole square
    tile = ceil_div(outputs[-1], ceil_div(outputs[-1], most)) if outputs[-1] < 4 * most else most

    in_place = x.strides[-1] == x.dtype.size or x.shape[-1] == 1
    in_place = in_place and (last.taps <= LONGEST_UNROLLED or not last.is_padded(x.shape[-2], outputs[-1]))
    segments = _segments(last, x.shape[-2], outputs[-1], tile, True) if in_place else None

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
    segments = segments or _segments(last, x.shape[-2], outputs[-1], tile, False)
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
    schedule.launch(spec, tasks, cycles, 0 if copy is None else round_up(copy.buffer.nbytes, LINE) + LINE, "stencil")
