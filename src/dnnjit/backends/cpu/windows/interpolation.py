"""Resampling, one output row at a time: blend the input rows into a line in scratch, then blend along that line."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.narrowing import picking_type
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, overlapped, whole
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div, round_up
from dnnjit.ir.windows import Interpolation
from dnnjit.jit.specs import Spec, constant, runtime
from dnnjit.jit.values import I64, Int, Value

BLEND_CYCLES, TRANSPOSE_CYCLES = 4, 3  # for each vector of results
Tap = tuple[Int, Value | None]  # an input position and its weight


def _blend(v: Vectors, terms: list[tuple[Value, Value | None]]) -> Value:
    (total, factor), *rest = terms
    total = total if factor is None else total * factor
    for value, factor in rest:
        total = total + value if factor is None else v.fma(value, factor, total)
    return total


def _blend_along(v: Vectors, line: Ref, taps: list[Tap], first: Int, vector: Int, count: int) -> Value:
    """One vector of an output pixel, from a line of inputs that starts at position `first`."""
    terms = [(line.moved(i - first, vector * v.lanes).read(v, 1, count)[0], factor) for i, factor in taps]
    return _blend(v, terms)


@dataclass(frozen=True, kw_only=True)
class Interpolate(Spec):
    """A cache block's units are images, rows of the output, and tiles along a row."""

    compute_type: DType
    x: Ref
    tables: tuple[tuple[Ref, Ref | None], ...]
    epilogue: BoundEpilogue
    blocks: CacheBlocks
    tile: int
    tiles: Run
    channels: int

    def _taps(self, v: Vectors, axis: int, output: Int) -> Iterator[Tap]:
        indices, weights = self.tables[axis]
        for tap in range(2 if weights else 1):
            index = v.k.load(I64, indices.moved(output, tap).address)
            yield index, v.broadcast(weights.moved(output, tap).address, weights.dtype) if weights else None

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, vectors = v.k, self.epilogue.prepared(v), Run.of(self.channels, v.lanes, constant)
        line = Ref(scratch, v.compute_type, (round_up(self.channels, v.lanes) * v.itemsize, v.itemsize))
        for block in self.blocks.each(k, task):
            end = k.min(block.stops[-1] * self.tile, self.tiles.steps * self.tile + self.tiles.rest)
            (low, _), *_ = self._taps(v, -1, block.starts[-1] * self.tile)
            *_, (high, _) = self._taps(v, -1, end - 1)
            for index in k.grid(block.counts[:-1]):
                place = [start + i for start, i in zip(block.starts, index)]
                batch = len(place) + 1 - len(self.tables)
                image, position = place[:batch], place[batch:]
                rows = []
                for above in product(*(list(self._taps(v, axis, o)) for axis, o in enumerate(position))):
                    factors = [factor for _, factor in above if factor is not None]
                    row = self.x.at(*image, *(i for i, _ in above)).moved(low, 0)
                    rows.append((row, prod(factors[1:], start=factors[0]) if factors else None))
                in_place = len(rows) == 1 and not self.x.is_transposed  # nothing to blend
                source, step = rows[0][0] if in_place else line, v.lanes if self.x.is_transposed else 1
                for pixel, height in () if in_place else overlapped(k, high + 1 - low, step):
                    for j, count in vectors.each(k, v.lanes):
                        tiles = [row.moved(pixel, j * v.lanes).read(v, height, count) for row, _ in rows]
                        blended = [_blend(v, [(t, f) for t, (_, f) in zip(terms, rows)]) for terms in zip(*tiles)]
                        line.moved(pixel, j * v.lanes).write(v, blended, v.lanes)
                for tile, height in self.tiles.each(k, self.tile, block.starts[-1], block.stops[-1]):
                    pixels = [list(self._taps(v, -1, tile * self.tile + i)) for i in range(height)]
                    out = epilogue.at(*place).moved(tile * self.tile, 0)
                    for j, count in vectors.each(k, v.lanes):
                        lanes = count if in_place else v.lanes
                        results = [_blend_along(v, source, taps, low, j, lanes) for taps in pixels]
                        out.moved(j * v.lanes).tile(v, height, count, results)


def plan_interpolation(schedule: Schedule, form: Interpolation) -> None:
    if not any(taps.weights for taps in form.taps):
        form = replace(form, compute_type=picking_type(schedule, form.x, form.epilogue, form.compute_type))
    (*outputs, channels), lanes, x = form.epilogue.shape, schedule.lanes(form.compute_type), form.x
    transposed = any(view.strides[-2] == view.dtype.size != view.strides[-1] for view in form.epilogue.views)
    tile = lanes if transposed else 4 if channels <= lanes or form.epilogue.outputs[0].dtype.size == 1 else 2
    pixel_bytes = round_up(channels, lanes) * form.compute_type.size

    def line_bytes(tiles: int) -> int:
        return int(ceil_div(tiles * tile * x.shape[-2], outputs[-1]) + 3) * pixel_bytes

    units = [*outputs[:-1], ceil_div(outputs[-1], tile)]
    each = BLEND_CYCLES + TRANSPOSE_CYCLES * transposed + epilogue_cycles(schedule.model, form.epilogue)
    cycles = prod(outputs) * ceil_div(channels, lanes) * each
    cut = whole(units).divided(-1, ceil_div(line_bytes(units[-1]), schedule.model.l2.size // 4))
    cut = cut.shared(schedule, [1] * len(units[1:]) + [0], cycles)
    blocks, tasks = cut.blocks(schedule, cycles)
    spec = Interpolate(
        compute_type=form.compute_type,
        x=Ref.of(x, len(outputs) - 1),
        tables=tuple(
            (Ref.exact(taps.indices), Ref.exact(taps.weights) if taps.weights else None) for taps in form.taps
        ),
        epilogue=BoundEpilogue.of(form.epilogue, len(outputs) - 1),
        blocks=blocks,
        tile=tile,
        tiles=Run.of(outputs[-1], tile, runtime),
        channels=channels,
    )
    schedule.launch(spec, tasks, cycles, line_bytes(cut.sizes[-1]))
