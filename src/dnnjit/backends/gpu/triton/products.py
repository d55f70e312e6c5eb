"""A `GemmKernel` as tiles of `tl.dot`. A long K with few tiles is split, and a second kernel adds up its pieces.

The step along K and the number of pieces follow from the shape alone. So every tile that the tuner may choose
adds the same terms in the same order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd

from dnnjit.backends.gpu.indexing import ZERO
from dnnjit.backends.gpu.kernels import BATCH, COLUMN, ROW, GemmKernel, K, Launch
from dnnjit.backends.gpu.triton import dots, patterns
from dnnjit.backends.gpu.triton.dots import LEAST_EXTENT
from dnnjit.backends.gpu.triton.source import TileConfig, TritonSource, TritonTarget, power_of_two
from dnnjit.backends.gpu.triton.spelling import TYPES
from dnnjit.backends.gpu.triton.writer import Symbol, Writer
from dnnjit.core.dtypes import F32, S32, S64
from dnnjit.core.view import ceil_div
from dnnjit.expr.node import walk
from dnnjit.ir.integers import is_byte

STEP_BYTES = 128  # of a row of a, for each step along K: one line of shared memory's swizzle
BAND = 8  # rows of tiles that run together, and so share their columns of b in the L2 cache
FEW_ROWS = 32  # up to so many, a product is bound by reading b
PROGRAMS_TO_FILL = 512  # a few for each multiprocessor of the largest devices
FEW_TILES = 64  # under so many, a product of many rows is split too
LEAST_PIECE, MOST_PIECES = 256, 64  # terms in a piece of a split sum, and the number of those
SIDE = 128  # of the usual tile

# The first of each list is taken where there is no tuning. All of a list use the same matrix instruction.
HALF_TILES = (
    TileConfig(128, 128, 4, 3),
    TileConfig(128, 256, 8, 3),
    TileConfig(256, 128, 8, 3),
    TileConfig(128, 128, 8, 4),
    TileConfig(64, 128, 4, 4),
)
WIDE_TILES = (TileConfig(64, 64, 4, 3), TileConfig(128, 64, 4, 3), TileConfig(128, 128, 8, 3))
THIN_TILES = (TileConfig(FEW_ROWS, 64, 4, 4), TileConfig(FEW_ROWS, 128, 4, 4), TileConfig(FEW_ROWS, 32, 2, 5))
PLAIN_TILES = (TileConfig(64, 64, 8, 1),)


@dataclass(frozen=True)
class GemmTiling:
    launch: Launch
    kernel: GemmKernel
    step: int  # along K; 1 where no matrix instruction takes the types
    pieces: int

    @staticmethod
    def of(launch: Launch) -> "GemmTiling":
        kernel, (batches, rows, columns) = launch.kernel, launch.grid
        assert isinstance(kernel, GemmKernel)
        depth = launch.work // (batches * rows * columns)
        tiles = batches * ceil_div(rows, SIDE) * ceil_div(columns, THIN_TILES[0].columns if rows <= FEW_ROWS else SIDE)
        wanted = PROGRAMS_TO_FILL // tiles if rows <= FEW_ROWS else 2 * FEW_TILES // tiles
        return GemmTiling(launch, kernel, _step(launch, kernel), max(1, min(wanted, depth // LEAST_PIECE, MOST_PIECES)))

    def tiles(self, target: TritonTarget) -> list[TileConfig]:
        _, rows, columns = self.launch.grid
        if self.step == 1:
            listed: tuple[TileConfig, ...] = PLAIN_TILES
        else:
            listed = THIN_TILES if rows <= FEW_ROWS else HALF_TILES if _is_narrow(self.kernel) else WIDE_TILES
        fitted = [
            TileConfig(power_of_two(rows, LEAST_EXTENT, height), power_of_two(columns, LEAST_EXTENT, width), *rest)
            for height, width, *rest in listed
        ]
        return list(dict.fromkeys(map(target.fitted, fitted)))

    def sources(self, target: TritonTarget, tile: TileConfig) -> list[TritonSource]:
        batches, rows, columns = self.launch.grid
        counts = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns), self.pieces
        programs, names = batches * counts[0] * counts[1], ("down", "across", "pieces")
        first = Writer(self.launch, target)
        with self._tile(first, tile) as (row, column):
            sums = self._sums(first, tile)
            if self.pieces == 1:
                self._finish(first, sums, row, column)
            else:
                first.line(f"tl.store({self._partial(tile, 'piece')}, {sums})")
        if self.pieces == 1:
            return [TritonSource(first.text(names), programs, counts, tile)]
        second = Writer(self.launch, target)
        with self._tile(second, tile, is_split=False) as (row, column):
            sums = second.filled(0, self.kernel.accumulator, (tile.rows, tile.columns))
            with second.loop(second.constant(0, S64), second.let("pieces.to(tl.int64)", kind=S64)) as piece:
                second.assign(sums, f"{{}} + tl.load({self._partial(tile, piece.text)})", sums)
            self._finish(second, sums, row, column)
        nbytes = programs * self.pieces * tile.rows * tile.columns * self.kernel.accumulator.size
        return [
            TritonSource(first.text(names, True), programs * self.pieces, counts, tile, nbytes),
            TritonSource(second.text(names, True), programs, counts, tile._replace(stages=1), nbytes),
        ]

    @contextmanager
    def _tile(self, w: Writer, tile: TileConfig, is_split: bool = True) -> Iterator[tuple[Symbol, Symbol]]:
        """Binds the batch, the rows and the columns of this program's tile."""
        is_split = is_split and self.pieces > 1
        w.line("number = tl.program_id(0)" + " // pieces" * is_split)
        w.line("piece = tl.program_id(0) % pieces")
        w.line("place = number % (down * across)")
        w.line(f"band = place // ({BAND} * across) * {BAND}")
        w.line(f"height = tl.minimum(down - band, {BAND})")
        w.line(f"within = place % ({BAND} * across)")
        top = w.let(f"(band + within % height).to(tl.int64) * {tile.rows}", kind=S64)
        left = w.let(f"(within // height).to(tl.int64) * {tile.columns}", kind=S64)
        with w.bound({BATCH: w.let("(number // (down * across)).to(tl.int64)", kind=S64)}):
            rows = w(self.kernel.rows)
            row, column = w.indices(top, rows, tile.rows, 0), w.indices(left, w(self.kernel.columns), tile.columns, 1)
            with w.bound({ROW: row, COLUMN: column}, f"if {top} < {rows}:" if w.free[self.kernel.rows] else ""):
                yield row, column

    def _partial(self, tile: TileConfig, piece: str) -> str:
        start = f"(number.to(tl.int64) * pieces + {piece}) * {tile.rows * tile.columns}"
        steps = f"tl.arange(0, {tile.rows})[:, None] * {tile.columns} + tl.arange(0, {tile.columns})[None, :]"
        return f"workspace.to(tl.pointer_type({TYPES[self.kernel.accumulator]})) + {start} + ({steps})"

    def _sums(self, w: Writer, tile: TileConfig) -> Symbol:
        kernel, step = self.kernel, self.step
        start, stop = w(kernel.start), w(kernel.stop)
        end = stop
        if self.pieces > 1:
            length = w.let(f"tl.cdiv(tl.maximum({{1}} - {{0}}, 0), pieces * {step}) * {step}", start, stop)
            start = w.let("{} + piece * {}", start, length)
            end = w.let("tl.minimum({} + {}, {})", start, length, stop)
        sums = w.filled(0, kernel.accumulator, (tile.rows, tile.columns))
        with w.loop(start, end, step) as first:
            if step == 1:
                with w.bound({K: first}):
                    is_float = kernel.accumulator.is_float
                    a, b = (w.broadcast(w(each), sums.shape) for each in (kernel.a, kernel.b))
                    w.assign(sums, "tl.fma({}, {}, {})" if is_float else "{} * {} + {}", a, b, sums)
                return sums
            factors = []
            for node, holder, axis in zip((kernel.a, kernel.b), kernel.types, (1, 0)):
                with w.bound({K: (depth := w.indices(first, stop, step, axis, kernel.start is ZERO))}):
                    factors.append(dots.factor(w, node, depth, axis, holder))
            if kernel.accumulator is S32:
                dots.add_bytes(w, sums, factors[0], factors[1], kernel.types, step)
            else:
                w.assign(sums, "{}", dots.product(w, factors[0], factors[1], tile.rows, step, tile.columns, sums))
        return sums

    def _finish(self, w: Writer, sums: Symbol, row: Symbol, column: Symbol) -> None:
        leaves = [node for node in w.free if node.op == "sum"]
        with w.bound(dict.fromkeys(leaves, replace(sums, guards=row.guards + column.guards))):
            w.store(self.kernel.stores)


def product_choices(launch: Launch, target: TritonTarget) -> list[list[TritonSource]]:
    blocking = GemmTiling.of(launch)
    return [blocking.sources(target, tile) for tile in blocking.tiles(target)]


def _is_narrow(kernel: GemmKernel) -> bool:
    return all(patterns.halves_of(dtype) for dtype in kernel.types)


def _step(launch: Launch, kernel: GemmKernel) -> int:
    """It stays within one tap of a window, or one run of scales, wherever a matrix instruction is short enough."""
    if kernel.accumulator is S32 and all(map(is_byte, kernel.types)):
        step, least = STEP_BYTES, 2 * LEAST_EXTENT
    elif kernel.accumulator is F32:
        step, least = STEP_BYTES // (2 if patterns.halves_of(kernel.types[0]) else F32.size), LEAST_EXTENT
    else:
        return 1
    for node in walk([kernel.a, kernel.b]):
        if (found := patterns.division(node, launch.sizes)) and found[0] is K and not found[1] % least:
            step = gcd(step, found[1])
    return step
