"""Winograd convolution: transform a cache block of input tiles, take one GEMM for each point, transform back.

A transform spreads rounding noise, a NaN or an infinity over its whole tile, and loses the last bits of subnormal
values. A row of results that could suffer from that (`locality.py`) is summed directly instead.

Integers take the tiles that only add and subtract, in 16 bits before the products and in 32 after them. That is exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod

from dnnjit.backends.cpu.contraction.panels import Panels, panel_lines
from dnnjit.backends.cpu.contraction.tile import Lines, Prefetch, Tile
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import RowTiles, Run, is_, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows import toom_cook
from dnnjit.backends.cpu.windows.borders import convolve_inside, when_undefined
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlock, CacheBlocks, RowPrefetcher, Source
from dnnjit.backends.cpu.windows.direct import convolve_row
from dnnjit.backends.cpu.windows.locality import GAINS, TileGuard, is_transformed, magnitude_map, map_magnitudes
from dnnjit.backends.cpu.windows.toom_cook import ERROR_BOUND, Matrix, Transform, chain_of
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View, ceil_div
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import RESULT, Epilogue
from dnnjit.ir.families import Nest
from dnnjit.ir.filters import FilterTransform
from dnnjit.jit.specs import Spec, constant
from dnnjit.jit.values import I16, I32, I64, Int, Type, Value
from dnnjit.machine.model import LINE

UNROLLED_LINES = 9  # a transform of up to this many lines is unrolled


@dataclass(frozen=True)
class Transformed:
    """Weights in panels, in one buffer: plain, for the rows that are summed directly; transformed; and limits."""

    panels: Panels
    transforms: tuple[Transform, ...]
    is_integer: bool
    fused: bool  # whether the target has a fused multiply-add, which changes the transform's roundings

    def _shapes(self, source: View) -> list[tuple[int, ...]]:
        groups, panels, *taps, channels, width = plain = self.panels.allocate(source).shape
        transformed = (groups, panels, *(t.products for t in self.transforms), channels, width)
        return [plain, transformed, (groups, panels, 0 if self.is_integer else GAINS + prod(taps))]

    def allocate(self, source: View) -> View:
        return View.dense([sum(map(prod, self._shapes(source)))], self.panels.allocate(source).dtype)

    def parts(self, source: View, laid: View) -> list[View]:
        shapes = self._shapes(source)
        starts = accumulate(map(prod, shapes), initial=0)
        return [laid.slice(0, start, prod(shape)).split(0, *shape) for start, shape in zip(starts, shapes)]

    def fill(self, source: View, laid: View) -> list[FilterTransform]:
        """f64 is held to the same multiple of its epsilon as f32."""
        plain, transformed, limits = self.parts(source, laid)
        matrices = tuple(t.whole_filters if self.is_integer else t.filters for t in self.transforms)
        error = 0 if self.is_integer else min(chain_of(self.transforms, plain.shape[-2])[1], ERROR_BOUND)
        epilogue = Epilogue((transformed,), (RESULT,))
        return [FilterTransform(source, plain, limits, matrices, epilogue, laid.dtype, error)]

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
    return Ref(address, v.compute_type, tuple(step * prod(shape[axis + 1 :]) for axis in range(len(shape))))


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
class DirectRows:
    """On the stack: for each row of a tile, whether it was summed directly, and then its sums for a whole panel."""

    has_flags: Value  # if false, no row was summed directly
    flags: Ref
    sums: Ref

    def replacing(self, v: Vectors, values: Sequence[Value], index: Sequence[Int], offset: Int) -> list[Value]:
        results = [v.k.var(value) for value in values]
        with v.k.when(self.has_flags), v.k.when(v.k.load(I64, self.flags.at(*index).address).ne(0), rare=True):
            for i, result in enumerate(results):
                result.value = v.load(self.sums.at(*index, i).address + offset)
        return [result.value for result in results]


@dataclass(frozen=True, kw_only=True)
class Winograd(Spec):
    """A cache block's units are images and tiles.

    Scratch holds a packed input, its magnitudes and tiles, and a panel's products.
    """

    compute_type: DType
    source: Source
    plain: Ref  # (group, panel, k, column)
    transformed: Ref
    limits: Ref | None  # (group, panel, limit); integers need none
    epilogue: BoundEpilogue
    blocks: CacheBlocks
    transforms: tuple[Transform, ...]
    outputs: tuple[Int, ...]
    rest: Int  # outputs of a row's last tile, where it is not whole
    height: int
    width: int  # output channels of a group, which is one panel
    groups: Run
    channels: int
    chain: int  # so many input channels are summed in registers, before they join the total
    sizes_at: Int  # offsets in scratch
    tiles_at: Int
    products_at: Int
    tile_step: int  # bytes from one transformed tile to the next, and from one point to the next
    point_step: int
    product_step: int
    prefetch: bool  # whether the image and the result are channels-last, and too large for the caches
    instruction: Dot | None  # for pairs of 16-bit integers

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, sizes = v.k, self.epilogue.prepared(v), [1, *(t.size for t in self.transforms)]
        tiles, products = scratch + self.tiles_at, scratch + self.products_at
        for block in self.blocks.each(k, task):
            starts, counts = ([n * size for n, size in zip(units, sizes)] for units in (block.starts, block.counts))
            packed = self.source.fetch(v, block.group, starts, counts, scratch)
            if self.limits:
                map_magnitudes(v, self.source, packed, counts, scratch + self.sizes_at)
            for number, corner, _ in self._tiles(v, block):
                self._transform_input(v, packed.at(corner[0]).moved(*corner[1:], 0), tiles + number * self.tile_step)
            left, right = share(block.share, self.blocks.shares, self.groups.total)
            steps = (
                (right - left) * prod(t.products for t in self.transforms) * ceil_div(prod(block.counts), self.height)
            )
            prefetchers = self._prefetchers(v, block, starts, counts, steps) if self.prefetch else []
            for group in k.loop(left, right):
                limits = self.limits and self.limits.at(block.group, group)
                with k.when(limits is None or is_transformed(v, limits)):
                    weights = self.transformed.at(block.group)
                    self._multiply(v, tiles, weights, group, prod(block.counts), products, prefetchers)
                first, vectors = group * self.width // v.lanes, self.width // v.lanes
                for number, corner, (image, *position) in self._tiles(v, block):
                    direct = None
                    if limits:
                        magnitudes = magnitude_map(v, self.source, scratch + self.sizes_at).moved(*corner)
                        guard = TileGuard(v, magnitudes, limits, self.transforms, self.source.windows)
                        plain = panel_lines(v, self.plain.at(block.group), self.width, self.width, group, self.width)
                        x = packed.at(corner[0]).moved(*corner[1:], 0)
                        direct = self._direct_rows(v, guard, x, plain, position)
                    for j, count in Run.of(self.channels, v.lanes, constant).each(k, v.lanes, first, first + vectors):
                        offset = (j - first) * v.target.vector_bytes
                        sums = products + number * self.width * v.itemsize + offset
                        out = epilogue.at(block.group).moved(image, *position, j * v.lanes).at(0)
                        self._transform_output(v, sums, out, position, count, direct, offset)

    def _prefetchers(
        self, v: Vectors, block: CacheBlock, starts: list[Int], counts: list[Int], steps: Int
    ) -> list[RowPrefetcher]:
        """Prefetchers for the first plane of this cache block's result, and of the next one's input."""
        later, windows = self.blocks.block(v.k, block.number + 1), self.source.windows
        origin = self.source.origin([n * t.size for n, t in zip(later.starts[1:], self.transforms)])
        spans = [counts[0], *(w.span(n) for w, n in zip(windows, counts[1:]))]
        places = (
            (self.source.x.at(later.group).moved(later.starts[0], *origin, 0), spans),
            (self.epilogue.refs[0].at(block.group).moved(*starts, 0), counts),
        )
        return [RowPrefetcher(v.k, r.address, r.strides[-3], n[-2], n[-1] * r.strides[-2], steps) for r, n in places]

    def _tiles(self, v: Vectors, block: CacheBlock) -> Iterator[tuple[Int, list[Int], list[Int]]]:
        """Each tile's number in its cache block, its place in the packed input, and its first output's position."""
        number = v.k.var(0)
        for image, *index in v.k.grid(block.counts):
            steps = [i * t.size * w.stride for i, t, w in zip(index, self.transforms, self.source.windows)]
            position = [(start + i) * t.size for start, i, t in zip(block.starts[1:], index, self.transforms)]
            yield number.value, [image, *steps], [block.starts[0] + image, *position]
            number.value += 1

    def _rows(self, v: Vectors, position: Sequence[Int]) -> Iterator[tuple[Int, ...]]:
        """The index of each row of a tile that lies inside the output."""
        return v.k.grid([v.k.min(t.size, n - i) for t, n, i in zip(self.transforms[:-1], self.outputs, position)])

    def _transform_input(self, v: Vectors, x: Ref, tile: Value) -> None:
        matrices, size = [t.inputs for t in self.transforms], v.target.vector_bytes
        for j in v.k.loop(ceil_div(self.source.channels, v.lanes)):  # the packed input has room for whole vectors
            points = dense_ref(v, tile + j * size, [len(m) for m in matrices], self.point_step)
            source = Ref(x.address + j * size, v.compute_type, x.strides[:-1])
            spans, integer = [t.span for t in self.transforms], I16 if self.instruction else None
            transform_axes(v, matrices, spans, source, points, integer=integer)

    def _multiply(
        self,
        v: Vectors,
        tiles: Value,
        weights: Ref,
        group: Int,
        count: Int,
        products: Value,
        prefetchers: list[RowPrefetcher],
    ) -> None:
        """One group's products, at every point. The last tile of rows may run past `count`, into spare room."""
        k, k_size, row_bytes = v.k, self.source.channels, self.width * v.itemsize
        lines = panel_lines(v, weights, self.width, self.width, group, self.width)
        row_tiles, chain = ceil_div(count, self.height), self.chain
        tall = k.max(count - row_tiles * (self.height - 1), 0)
        step = k.min(ceil_div(lines.step, row_tiles), LINE // 2)
        for point in k.loop(prod(t.products for t in self.transforms)):
            b = lines.moved(point * k_size * lines.step)
            rows = RowTiles(self.height, row_tiles, tall)
            for number, row, height in rows.each(k, 0, row_tiles):
                start = tiles + point * self.point_step + row * self.tile_step
                for prefetcher in prefetchers:
                    prefetcher.step()
                later = b.starts[0] + max(k_size, 64) * b.step + number * step * k_size
                a = Lines([start + i * self.tile_step for i in range(height)], v.itemsize, v.compute_type)
                place = products + point * self.product_step + row * row_bytes
                for top in k.loop(0, k_size, chain) if chain < k_size else [0]:
                    tile = Tile(v, height, len(b.starts), self.instruction)
                    length = k.min(chain, k_size - top) if k_size % chain else chain
                    prefetch = Prefetch(later + top * step, step)
                    tile.multiply(a.moved(top * a.step), b.moved(top * b.step), length, [prefetch])
                    with k.when(top > 0):
                        for total, address in tile.places(place, row_bytes):
                            total.value += v.load(address)
                    tile.save(place, row_bytes)

    def _direct_rows(self, v: Vectors, guard: TileGuard, x: Ref, weights: Lines, position: Sequence[Int]) -> DirectRows:
        """Sums those rows of a tile directly that its guard asks for."""
        k, (*shape, length), row_bytes = v.k, [t.size for t in self.transforms], self.width * v.itemsize
        sums = dense_ref(v, k.local(prod(shape) * length * row_bytes), [*shape, length], row_bytes)
        rows = DirectRows(guard.is_doubtful, dense_ref(v, k.local(8 * prod(shape)), shape, 8), sums)
        with k.when(guard.is_doubtful):
            for index in self._rows(v, position):
                fails = guard.fails(index, k.min(length, self.outputs[-1] - position[-1]))
                k.store(fails.resize(I64), rows.flags.at(*index).address)
                with k.when(fails, rare=True):
                    tile = Tile(v, length, len(weights.starts))
                    inputs = self.source.row(x, index)
                    convolve_row(tile, self.source, inputs, weights, unroll=1)
                    if self.source.skips:
                        with when_undefined(tile):
                            first = [*(start + i for start, i in zip(position, index)), position[-1]]
                            convolve_inside(tile, self.source, inputs, weights, first)
                    tile.save(sums.at(*index).address)
        return rows

    def _transform_output(
        self,
        v: Vectors,
        sums: Value,
        out: BoundEpilogue,
        position: Sequence[Int],
        count: int,
        direct: DirectRows | None,
        offset: Int,
    ) -> None:
        """Transforms back and stores one vector of a panel's columns, which is `offset` bytes into the panel."""
        k, (*above, last), shape = v.k, self.transforms, [t.products for t in self.transforms]
        points, integer = dense_ref(v, sums, shape, self.product_step), I32 if self.instruction else None
        lines = transform_axes(v, [t.outputs for t in above], shape, points, None, integer=integer)
        for index in self._rows(v, position):
            line = lines.at(*index)
            values = [v.load(line.moved(i).address) for i in range(last.products)]
            results, row = toom_cook.apply(v, last.outputs, values, integer), out.at(*index)
            if direct:
                results = direct.replacing(v, results, index, offset)
            else:  # these are integers, and each axis's filters were doubled
                results = [(value.bitcast(v.type.of(I32)) >> len(shape)).bitcast(v.type) for value in results]
            is_whole = is_(self.rest, 0) or position[-1] + last.size <= self.outputs[-1]
            with k.when(is_whole):
                row.tile(v, last.size, count, results)
            if is_whole is not True:
                with k.when(~is_whole):
                    self._store_rest(v, row, results, count)

    def _store_rest(self, v: Vectors, row: BoundEpilogue, results: Sequence[Value], count: int) -> None:
        if isinstance(self.rest, int):
            row.tile(v, self.rest, count, results[: self.rest])
            return
        size = v.target.vector_bytes
        spill = v.k.local(len(results) * size)
        for i, result in enumerate(results):
            v.store(result, spill + i * size)
        for i in v.k.loop(self.rest):
            row.moved(i, 0).tile(v, 1, count, [v.load(spill + i * size)])
