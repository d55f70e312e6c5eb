"""Matrices in a thread's scratch, and the two products between them.

Scores are held transposed, a row for each key, with a strip of two vectors of queries in the lanes. A softmax then
needs no move between lanes, and keys and values are used as they lie, in rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.attention.heads import columns, is_transposed, modified, read, read_rows
from dnnjit.backends.cpu.contraction.tile import Lines, Tile
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div, round_up
from dnnjit.jit.values import Int, Value
from dnnjit.machine.model import LINE, odd_lines
from dnnjit.machine.target import Target

STRIP = 2  # vectors of queries in a tile of scores
KEY_BLOCK = 192  # keys between two rescalings: a multiple of every tile's height and of every vector's lanes
PREFETCH_ROWS = 16  # how far a copy prefetches


def score_rows(target: Target) -> int:
    return target.tile[0] * target.tile[1] // STRIP


@dataclass(frozen=True)
class Matrix:
    """A matrix of the compute type in scratch, with its rows padded to whole vectors."""

    address: Int
    pitch: int
    size: int  # bytes of an element

    def at(self, row: Int, column: Int = 0) -> Value:
        return self.address + row * self.pitch + column * self.size

    def as_epilogue(self, compute_type: DType) -> BoundEpilogue:
        ref = Ref(self.address, compute_type, (self.pitch, self.size))
        return BoundEpilogue.copy(ref, ref)

    def moved(self, row: Int, column: Int = 0) -> "Matrix":
        return replace(self, address=self.at(row, column))


class ScratchAllocator:
    """A bump allocator for scratch. Started at address 0, it tells a planner how much a kernel needs."""

    def __init__(self, address: Int, compute_type: DType) -> None:
        self.address, self.compute_type, self.taken = address, compute_type, 0

    def matrix(self, rows: Int, width: int, spread: bool = False) -> Matrix:
        """Allocates a matrix. `spread` pads its rows to an odd number of cache lines, for reading down its columns."""
        nbytes = width * self.compute_type.size
        pitch = odd_lines(nbytes) if spread else max(nbytes, 1)
        matrix = Matrix(self.address + self.taken, pitch, self.compute_type.size)
        self.taken += round_up(rows * matrix.pitch, LINE)
        return matrix


def prefetch_row(v: Vectors, row: BoundEpilogue, width: int, level: int, part: Int = 0, parts: int = 1) -> None:
    """Prefetches one of `parts` shares of a row, in each input that is not broadcast along it."""
    for ref in row.refs[len(row.values) :]:
        if isinstance(ref.strides[-1], int) and ref.strides[-1]:
            lines = ceil_div(ceil_div(width * ref.dtype.size, LINE), parts)
            for line in v.k.loop(lines, unroll=16):
                v.k.prefetch(ref.address + part * (lines * LINE) + line * LINE, level)


def fill(v: Vectors, matrix: Matrix, start: Int, stop: Int, width: int, value: Value) -> None:
    for row in v.k.loop(start, stop):
        for column, _ in columns(v, width):
            v.store(value, matrix.at(row, column))


def copy_rows(v: Vectors, source: BoundEpilogue, matrix: Matrix, rows: Int, padded: Int, width: int) -> None:
    """Packs the first `rows` of an operand into `matrix`, and fills the rest with zeros up to `padded`."""
    squares = rows // v.lanes * v.lanes if is_transposed(source) else 0
    for column, count in columns(v, width, 1) if is_transposed(source) else ():
        for top in v.k.loop(0, squares, v.lanes):
            for i, vector in enumerate(read_rows(v, source.moved(top, column), v.lanes, count)):
                v.store(vector, matrix.at(top + i, column))
    for row in v.k.loop(squares, rows):
        prefetch_row(v, source.at(row + PREFETCH_ROWS), width, 1)
        for column, count in columns(v, width):
            v.store(read(v, source.at(row), column, count), matrix.at(row, column))
    fill(v, matrix, rows, padded, width, v.constant(0))


def transpose_strip(v: Vectors, rows: Matrix, strip: Matrix, width: int) -> None:
    for column in v.k.loop(0, width, v.lanes):
        for top in range(0, STRIP * v.lanes, v.lanes):
            square = v.transpose([v.load(rows.at(top + i, column)) for i in range(v.lanes)])
            for i, vector in enumerate(square):
                v.store(vector, strip.at(column + i, top))


def multiply_scores(
    v: Vectors, keys: Matrix, count: Int, strip: Matrix, width: int, scores: Matrix
) -> Iterator[tuple[Int, Tile]]:
    """scores = keys @ strip, in whole tiles. Gives each tile and its first row, while it is still in registers."""
    height = score_rows(v.target)
    for top in v.k.loop(0, count, height):
        tile = Tile(v, height, STRIP)
        rows = Lines([keys.at(top + i) for i in range(height)], keys.size, v.compute_type)
        tile.multiply(rows, Lines([strip.at(0, j * v.lanes) for j in range(STRIP)], strip.pitch, v.compute_type), width)
        tile.save(scores.at(top), scores.pitch)
        yield top, tile


def _row_tiles(v: Vectors, rows: Int) -> Iterator[tuple[Int, int]]:
    """Near-equal tiles of a known number of rows, or whole tiles that cover any other."""
    height = v.target.tile[0]
    if not isinstance(rows, int):
        yield from ((top, height) for top in v.k.loop(0, rows, height))
        return
    count = ceil_div(rows, height)
    height = ceil_div(rows, count)
    tall = (rows - count * (height - 1)) * height
    yield from ((top, height) for top in v.k.loop(0, tall, height))
    yield from ((top, height - 1) for top in v.k.loop(tall, rows, max(height - 1, 1)))


def accumulate(
    v: Vectors,
    a: Matrix,
    b: Matrix,
    sums: Matrix,
    shape: tuple[Int, Int, int],
    transposed: bool,
    factor: Callable[[Int], Value] | None = None,
) -> None:
    """sums = sums * factor(row) + a @ b, or a.T @ b if it is `transposed`. `shape` is the rows, K and columns."""
    (rows, k_size, width), most = shape, v.target.tile[1]
    down, along = (a.size, a.pitch) if transposed else (a.pitch, a.size)
    for group, vectors in Run.of(ceil_div(width, v.lanes), most, int).each(v.k, most):
        lefts = [(group * most + j) * v.lanes for j in range(vectors)]
        for top, height in _row_tiles(v, rows):
            tile = Tile(v, height, vectors)
            lines = Lines([a.address + (top + i) * down for i in range(height)], along, v.compute_type)
            tile.multiply(lines, Lines([b.at(0, left) for left in lefts], b.pitch, v.compute_type), k_size)
            for i, row in enumerate(tile.values()):
                scale = factor(top + i) if factor else None
                for left, value in zip(lefts, row):
                    old = v.load(place := sums.at(top + i, left))
                    v.store(old + value if scale is None else v.fma(old, scale, value), place)


def add_row(v: Vectors, weight: Value, row: BoundEpilogue, sums: Matrix, width: int) -> None:
    """The first row of sums += weight * row."""
    for column, count in columns(v, width, 1):
        v.store(v.fma(weight, read(v, row, column, count), v.load(sums.at(0, column))), sums.at(0, column))


def all_finite(v: Vectors, matrix: Matrix, start: Int, stop: Int, width: int) -> Value:
    spoiled = v.k.var(v.below(0))
    for row in v.k.loop(start, stop):
        for column, _ in columns(v, width):
            spoiled.value |= (v.load(matrix.at(row, column)) * 0).ne(0)
    return ~v.any(spoiled.value)


def modify_strip(v: Vectors, epilogue: BoundEpilogue, source: Matrix, scores: Matrix, keys: Int, queries: Int) -> None:
    """scores = epilogue(source). The epilogue has the axes (queries, keys), and its origin is the strip's."""
    epilogue = epilogue.map(lambda ref: replace(ref, strides=ref.strides[::-1]))
    for left in v.k.loop(0, queries, v.lanes):
        for top in v.k.loop(0, keys, v.lanes):
            with v.k.scope():
                tile = [v.load(source.at(top + i, left)) for i in range(v.lanes)]
                for i, row in enumerate(modified(v, epilogue.moved(top, left), tile, (keys - top, queries - left))):
                    v.store(row, scores.at(top + i, left))


def first_lanes(v: Vectors, count: Int) -> Value:
    """True in the first `count` lanes, of which there may be fewer than none or more than all."""
    return v.k.constant(v.type, range(v.lanes)) < v.k.index(count).cast("sitofp", v.type.times(1))
