"""Winograd convolution: transform a box of input tiles, take one matrix product for each point, transform back.

A transform spreads a NaN or an infinity over its whole tile, and loses the last bits of subnormal values. A row of
results that shows either is computed again directly, so those cases have the plain formula's answer.

Integers take the tiles that only add and subtract, in 16 bits before the products and in 32 after them. That is exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.cpu.contraction.panels import Panels, panel_lines
from dnnjit.cpu.contraction.tile import Ahead, Lines, Tile, when_suspect
from dnnjit.cpu.formula import Formula, Ref
from dnnjit.cpu.runs import RowTiles, Run, is_, share
from dnnjit.cpu.vectors import Vectors
from dnnjit.cpu.windows import toom_cook
from dnnjit.cpu.windows.borders import convolve_inside
from dnnjit.cpu.windows.boxes import Box, Boxes, Source, Trickle
from dnnjit.cpu.windows.direct import convolve_row
from dnnjit.cpu.windows.toom_cook import Matrix, Transform
from dnnjit.forms.body import RESULT, Body
from dnnjit.forms.dots import Dot
from dnnjit.forms.families import Nest
from dnnjit.forms.filters import FilterTransform
from dnnjit.isa.target import LINE
from dnnjit.jit.specs import Spec, fixed
from dnnjit.jit.values import I16, I32, Int, Type, Value

UNROLLED_LINES = 9  # a transform of up to so many lines is written out, and one of more is a loop


@dataclass(frozen=True)
class Transformed:
    """Weights in panels twice over, in one buffer: as they are, for rows that are computed again, and transformed."""

    panels: Panels
    transforms: tuple[Transform, ...]
    is_integer: bool
    fused: bool  # whether the target has a fused multiply-add, which changes the transform's roundings

    def allocate(self, source: View) -> View:
        plain = self.panels.allocate(source)
        groups, panels, *taps, channels, width = plain.shape
        depth = prod(taps) + prod(t.products for t in self.transforms)
        return View.dense([groups * panels * depth * channels * width], plain.dtype)

    def parts(self, source: View, laid: View) -> tuple[View, View]:
        plain = self.panels.allocate(source)
        shape = (*plain.shape[:2], *(t.products for t in self.transforms), *plain.shape[-2:])
        first, second = laid.slice(0, 0, plain.size), laid.slice(0, plain.size, prod(shape))
        return first.split(0, *plain.shape), second.split(0, *shape)

    def fill(self, source: View, laid: View) -> list[FilterTransform]:
        plain, transformed = self.parts(source, laid)
        matrices = tuple(t.whole_filters if self.is_integer else t.filters for t in self.transforms)
        return [FilterTransform(source, plain, matrices, Body((transformed,), (RESULT,)), laid.dtype, self.is_integer)]

    def restore(self, laid: View, source: View) -> list[Nest]:
        return self.panels.restore(self.parts(source, laid)[0], source)


def _along(
    v: Vectors, matrix: Matrix, axis: int, shape: Sequence[Int], source: Ref, result: Ref, integer: Type | None
) -> None:
    """One transform over every line of `axis`. The refs have `shape`'s axes, and a vector at each index."""
    others = [1 if a == axis else n for a, n in enumerate(shape)]
    is_few = isinstance(others[-1], int) and prod(others) <= UNROLLED_LINES
    for index in product(*map(range, others)) if is_few else v.k.grid(others):
        start, to = source.moved(*index).address, result.moved(*index).address
        values = [v.load(start + i * source.strides[axis]) for i in range(shape[axis])]
        for i, value in enumerate(toom_cook.apply(v, matrix, values, integer)):
            v.store(value, to + i * result.strides[axis])


def dense_ref(v: Vectors, address: Value, shape: Sequence[int], step: Int) -> Ref:
    return Ref(address, v.real, tuple(step * prod(shape[axis + 1 :]) for axis in range(len(shape))))


def transform_axes(
    v: Vectors,
    matrices: Sequence[Matrix],
    shape: Sequence[int],
    source: Ref,
    result: Ref | None,
    used: Int = None,
    integer: Type | None = None,
) -> Ref:
    """Apply a matrix to each of the first axes, through the stack. Of a further axis, only so much may be `used`."""
    size, shape = v.target.vector_bytes, list(shape)
    for axis, matrix in enumerate(matrices):
        after = [len(matrix) if a == axis else n for a, n in enumerate(shape)]
        last = result if axis == len(matrices) - 1 else None
        to = last or dense_ref(v, v.k.local(prod(after) * size), after, size)
        _along(v, matrix, axis, shape if used is None else [*shape[:-1], used], source, to, integer)
        source, shape = to, after
    return source


@dataclass(frozen=True)
class Winograd(Spec):
    """A box's units are images and tiles. Scratch holds the patch, the transformed tiles, and one group's products."""

    real: DType
    source: Source
    plain: Ref  # (group, panel, k, column)
    transformed: Ref
    formula: Formula
    boxes: Boxes
    transforms: tuple[Transform, ...]
    outputs: tuple[Int, ...]
    rest: Int  # outputs of a row's last tile, where it is not whole
    height: int
    width: int  # output channels of a group, which is one panel
    groups: Run
    channels: int
    tiles_at: Int  # offsets in scratch
    products_at: Int
    tile_step: int  # bytes from one transformed tile to the next, and from one point to the next
    point_step: int
    product_step: int
    prefetch: bool  # whether the image and the result are channels-last, and too large for the caches
    instruction: Dot | None  # for pairs of 16-bit integers

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula, sizes = v.k, self.formula.prepared(v), [1, *(t.size for t in self.transforms)]
        tiles, products = scratch + self.tiles_at, scratch + self.products_at
        for box in self.boxes.each(k, task):
            starts, counts = ([n * size for n, size in zip(units, sizes)] for units in (box.starts, box.counts))
            patch = self.source.fetch(v, box.group, starts, counts, scratch)
            for number, x, _ in self._tiles(v, box, patch):
                self._transform_input(v, x, tiles + number * self.tile_step)
            left, right = share(box.share, self.boxes.shares, self.groups.total)
            steps = (right - left) * prod(t.products for t in self.transforms) * ceil_div(prod(box.counts), self.height)
            trickles = self._trickles(v, box, starts, counts, steps) if self.prefetch else []
            for group in k.loop(left, right):
                self._multiply(v, tiles, self.transformed.at(box.group), group, prod(box.counts), products, trickles)
                first = group * self.width // v.lanes
                for number, x, position in self._tiles(v, box, patch):
                    for j, count in Run.of(self.channels, v.lanes, fixed).each(
                        k, v.lanes, first, first + self.width // v.lanes
                    ):
                        sums = products + number * self.width * v.real.size + (j - first) * v.target.vector_bytes
                        out = formula.at(box.group).moved(*position, j * v.lanes)
                        weights = panel_lines(v, self.plain.at(box.group), self.width, v.lanes, j, v.lanes)
                        self._transform_output(v, sums, out.at(0), position[1:], count, x, weights)

    def _trickles(self, v: Vectors, box: Box, starts: list[Int], counts: list[Int], steps: Int) -> list[Trickle]:
        """The first plane of this box's result, and of the next box's input."""
        later, windows = self.boxes.box(v.k, box.number + 1), self.source.windows
        origin = self.source.origin([n * t.size for n, t in zip(later.starts[1:], self.transforms)])
        spans = [counts[0], *(w.span(n) for w, n in zip(windows, counts[1:]))]
        places = (
            (self.source.x.at(later.group).moved(later.starts[0], *origin, 0), spans),
            (self.formula.refs[0].at(box.group).moved(*starts, 0), counts),
        )
        return [Trickle(v.k, r.address, r.strides[-3], n[-2], n[-1] * r.strides[-2], steps) for r, n in places]

    def _tiles(self, v: Vectors, box: Box, patch: Ref) -> Iterator[tuple[Int, Ref, list[Int]]]:
        """Each tile of a box: its number, its input, and its first output's position."""
        number = v.k.var(0)
        for image, *index in v.k.grid(box.counts):
            steps = [i * t.size * w.stride for i, t, w in zip(index, self.transforms, self.source.windows)]
            position = [(start + i) * t.size for start, i, t in zip(box.starts[1:], index, self.transforms)]
            yield number.value, patch.at(image).moved(*steps, 0), [box.starts[0] + image, *position]
            number.value += 1

    def _transform_input(self, v: Vectors, x: Ref, tile: Value) -> None:
        matrices, size = [t.inputs for t in self.transforms], v.target.vector_bytes
        for j in v.k.loop(ceil_div(self.source.channels, v.lanes)):  # the patch has room for whole vectors
            points = dense_ref(v, tile + j * size, [len(m) for m in matrices], self.point_step)
            transform_axes(
                v,
                matrices,
                [t.span for t in self.transforms],
                Ref(x.address + j * size, v.real, x.strides[:-1]),
                points,
                integer=I16 if self.instruction else None,
            )

    def _multiply(
        self, v: Vectors, tiles: Value, weights: Ref, group: Int, count: Int, products: Value, trickles: list[Trickle]
    ) -> None:
        """One group's products, at every point. The last tile of rows may run past `count`, into spare room."""
        k, depth, row_bytes = v.k, self.source.channels, self.width * v.real.size
        lines = panel_lines(v, weights, self.width, self.width, group, self.width)
        row_tiles = ceil_div(count, self.height)
        tall = k.max(count - row_tiles * (self.height - 1), 0)
        step = k.min(ceil_div(lines.step, row_tiles), LINE // 2)
        for point in k.loop(prod(t.products for t in self.transforms)):
            b = lines.moved(point * depth * lines.step)
            rows = RowTiles(self.height, row_tiles, tall)
            for number, row, height in rows.each(k, 0, row_tiles):
                start = tiles + point * self.point_step + row * self.tile_step
                for trickle in trickles:
                    trickle.step()
                tile = Tile(v, height, len(b.starts), self.instruction)
                ahead = Ahead(b.starts[0] + max(depth, 64) * b.step + number * step * depth, step)
                tile.multiply(
                    Lines([start + i * self.tile_step for i in range(height)], v.real.size, v.real), b, depth, [ahead]
                )
                tile.save(products + point * self.product_step + row * row_bytes, row_bytes)

    def _transform_output(
        self, v: Vectors, sums: Value, out: Formula, position: Sequence[Int], count: int, x: Ref, weights: Lines
    ) -> None:
        k, (*above, last), shape = v.k, self.transforms, [t.products for t in self.transforms]
        points, integer = dense_ref(v, sums, shape, self.product_step), I32 if self.instruction else None
        lines = transform_axes(v, [t.outputs for t in above], shape, points, None, integer=integer)
        for index in k.grid([k.min(t.size, n - first) for t, n, first in zip(above, self.outputs, position)]):
            line = lines.at(*index)
            values = [v.load(line.moved(i).address) for i in range(last.products)]
            results, row = toom_cook.apply(v, last.outputs, values, integer), out.at(*index)
            if integer:  # each axis's filters were doubled
                results = [(value.bitcast(v.type.of(integer)) >> len(shape)).bitcast(v.type) for value in results]
            else:
                inputs = x.moved(*(i * w.stride for i, w in zip(index, self.source.windows)), 0, 0)
                first = [*(start + i for start, i in zip(position, index)), position[-1]]
                results = self._checked(v, results, inputs, weights, first)
            is_whole = is_(self.rest, 0) or position[-1] + last.size <= self.outputs[-1]
            with k.when(is_whole):
                row.tile(v, last.size, count, results)
            if is_whole is not True:
                with k.when(~is_whole):
                    self._store_rest(v, row, results, count)

    def _checked(
        self, v: Vectors, values: Sequence[Value], x: Ref, weights: Lines, position: Sequence[Int]
    ) -> list[Value]:
        tile = Tile(v, len(values), 1)
        for total, value in zip(tile.each, values):
            total.value = value
        with when_suspect(v, values):
            if self.source.skips:
                convolve_inside(tile, self.source, x, weights, position)
            else:
                for total in tile.each:
                    total.value = 0
                convolve_row(tile, self.source, x, weights, unroll=1)
        return [total.value for total in tile.each]

    def _store_rest(self, v: Vectors, row: Formula, results: Sequence[Value], count: int) -> None:
        if isinstance(self.rest, int):
            row.tile(v, self.rest, count, results[: self.rest])
            return
        size = v.target.vector_bytes
        spill = v.k.local(len(results) * size)
        for i, result in enumerate(results):
            v.store(result, spill + i * size)
        for i in v.k.loop(self.rest):
            row.moved(i, 0).tile(v, 1, count, [v.load(spill + i * size)])
