"""A weight gradient through Winograd's transforms.

Where y = A'((G w) * (B' x)), the gradient is dw = G'((A dy) * (B' x)). That is linear in the products, so they are
summed over all tiles, as one matrix product for each point, and transformed back once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.backends.cpu.backward.direct import Operands, accumulate, clear, prefetch_sums
from dnnjit.backends.cpu.contraction.tile import Lines, Prefetch, Tile
from dnnjit.backends.cpu.epilogues import Ref, tree
from dnnjit.backends.cpu.runs import RowTiles
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlock
from dnnjit.backends.cpu.windows.locality import larger_magnitude
from dnnjit.backends.cpu.windows.toom_cook import Matrix, Transform
from dnnjit.backends.cpu.windows.winograd import dense_ref, transform_axes
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix))


@dataclass(frozen=True)
class Points(Spec):
    """A matrix for each point, in scratch: where they start, and the bytes to the next point and to the next row."""

    start: Int
    point_step: int
    row_step: int

    def row(self, scratch: Value, point: Int, row: Int) -> Value:
        return scratch + self.start + point * self.point_step + row * self.row_step


@dataclass(frozen=True, kw_only=True)
class WinogradWeights(Spec):
    """A cache block's units are images and tiles. Its x is transformed once, and its dy a panel at a time."""

    compute_type: DType
    operands: Operands
    transforms: tuple[Transform, ...]
    rows: RowTiles  # tiles of a channel block's input channels
    inputs: Points  # tiles by channels
    gradients: Points  # tiles by a panel's columns
    products: Points  # channels by a panel's columns
    # Bytes between panels' products; 0 where a slice is one cache block, so that panels reuse one buffer.
    panel_step: Int
    noise: Ref  # (slice, group, block, column): the largest product, times its weight in a result

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, operands, sizes = v.k, self.operands, [1, *(t.size for t in self.transforms)]
        part = operands.part(k, task)
        first, last = operands.block_range(part)
        # The lanes past the last channel are never used, but subnormal garbage there would be slow.
        if part.source.channels % v.lanes:
            clear(v, scratch, operands.panel_at)
        for number in k.loop(first, last):
            block = operands.blocks.block(k, number)
            for tile, starts, counts in _rows(k, block, sizes):
                x = part.source.fetch(v, part.group, starts, counts, scratch).at(0)
                step = sizes[-1] * part.source.windows[-1].stride
                for i in k.loop(block.counts[-1]):
                    matrices = [t.inputs for t in self.transforms]
                    _spread(v, matrices, x.moved(i * step, 0), part.source.channels, self.inputs, scratch, tile + i)
            for panel, columns in operands.panels.each(k, operands.width, *part.panels):
                for tile, starts, counts in _rows(k, block, sizes):
                    dy = operands.fetch_panel(v, part, panel, columns, (starts, counts), scratch).at(0)
                    for i in k.loop(block.counts[-1]):
                        matrices = [transposed(t.outputs) for t in self.transforms]
                        _spread(v, matrices, dy.moved(i * sizes[-1], 0), columns, self.gradients, scratch, tile + i)
                own, vectors = scratch + (panel - part.panels[0]) * self.panel_step, ceil_div(columns, v.lanes)
                noise = self.noise.at(part.slice, part.group, part.channel_block).moved(panel * operands.width)
                order = k.index(number) > first, k.index(number + 1).eq(last)
                self._multiply(v, scratch, own, vectors, prod(block.counts), *order, noise)
                with k.when(order[1]):
                    self._finish(v, own, vectors, part.sums.moved(panel * operands.width))

    def _multiply(
        self,
        v: Vectors,
        scratch: Value,
        own: Value,
        vectors: int,
        tiles: Int,
        is_later: Value,
        is_last: Value,
        noise: Ref,
    ) -> None:
        k, inputs, gradients, products = v.k, self.inputs, self.gradients, self.products
        step = k.min(ceil_div(inputs.row_step, self.rows.count), LINE // 2)
        weights = [[float(max(map(abs, row))) for row in t.filters] for t in self.transforms]
        table, size = k.table(v.type.times(1), [prod(each) for each in product(*weights)]), v.target.vector_bytes
        clear(v, peaks := k.local(vectors * size), vectors * size)
        for point in k.loop(prod(t.products for t in self.transforms)):
            starts = [gradients.row(scratch, point, 0) + j * v.target.vector_bytes for j in range(vectors)]
            for number, row, height in self.rows.each(k, 0, self.rows.count):
                tile, sums = Tile(v, height, vectors), products.row(own, point, row)
                prefetch_sums(tile, sums, products.row_step)
                channels = [inputs.row(scratch, point, 0) + (row + i) * v.itemsize for i in range(height)]
                a = Lines(channels, inputs.row_step, v.compute_type)
                b = Lines(starts, gradients.row_step, v.compute_type)
                next_point = Prefetch(inputs.row(scratch, point + 1, 0) + number * step * tiles, step)
                tile.multiply(a, b, tiles, [next_point])
                accumulate(tile, sums, products.row_step, is_later)
                with k.when(is_last):
                    weight = v.broadcast(table + point * v.itemsize)
                    for j, column in enumerate(zip(*tile.values())):
                        peak = tree(larger_magnitude, [abs(value) for value in column]) * weight
                        v.store(larger_magnitude(v.load(peaks + j * size), abs(peak)), peaks + j * size)
        with k.when(is_last):
            for j in range(vectors):
                v.store(v.load(peaks + j * size), noise.address + j * size)

    def _finish(self, v: Vectors, own: Value, vectors: int, sums: Ref) -> None:
        matrices, shape = [transposed(t.filters) for t in self.transforms], [t.products for t in self.transforms]
        for channel, j in v.k.grid([self.operands.source.channels, v.k.index(vectors)]):
            start = self.products.row(own, 0, channel) + j * v.target.vector_bytes
            place = Ref(sums.moved(channel, j * v.lanes).address, v.compute_type, sums.strides[:-2])
            transform_axes(v, matrices, shape, dense_ref(v, start, shape, self.products.point_step), place)


def _rows(k: Kernel, block: CacheBlock, sizes: Sequence[int]) -> Iterator[tuple[Int, list[Int], list[Int]]]:
    """Each row of a cache block's tiles: its first tile's number, and its pixels' starts and counts.

    A row is fetched and transformed on its own, so that its packed input stays in L1.
    """
    number = k.var(0)
    for index in k.grid(block.counts[:-1]):
        starts = [(start + i) * size for start, i, size in zip(block.starts, (*index, 0), sizes)]
        yield number.value, starts, [*sizes[:-1], block.counts[-1] * sizes[-1]]
        number.value += block.counts[-1]


def _spread(
    v: Vectors, matrices: Sequence[Matrix], origin: Ref, channels: int, points: Points, scratch: Value, tile: Int
) -> None:
    """Transform a tile of a packed input, into its row of every point's matrix."""
    for j in v.k.loop(v.k.index(ceil_div(channels, v.lanes))):
        offset = j * v.target.vector_bytes
        result = dense_ref(v, points.row(scratch, 0, tile) + offset, [len(m) for m in matrices], points.point_step)
        source = Ref(origin.address + offset, v.compute_type, origin.strides[:-1])
        transform_axes(v, matrices, [len(m[0]) for m in matrices], source, result)
