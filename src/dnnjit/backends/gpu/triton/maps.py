"""A `MapKernel` as tiles of rows by columns."""

from dnnjit.backends.gpu.kernels import COLUMN, ROW, Launch, MapKernel, expressions_of, free_variables
from dnnjit.backends.gpu.triton.source import TileConfig, TritonSource, TritonTarget, power_of_two
from dnnjit.backends.gpu.triton.writer import Writer
from dnnjit.core.dtypes import S64
from dnnjit.core.view import ceil_div
from dnnjit.expr.node import Expr, walk

ELEMENTS = 1024  # of a tile: 16 bytes of bf16 for each thread of four warps
LONGEST_ROW = 4096  # that a tile reduces in one step
SERIAL_ELEMENTS = 256  # of a tile whose lanes each run a loop, since there are seldom enough of those to fill a device
UNKNOWN_LENGTH = 256  # assumed of a fold whose end is computed
ELEMENTS_PER_WARP = 512
BARRIER = "tl.debug_barrier()"


def _tile(launch: Launch, kernel: MapKernel, folds: list[Expr]) -> TileConfig:
    """A row's reductions are ordered by their lengths alone, and never by the number of rows."""
    _, rows, columns = launch.grid
    if kernel.lanes == "columns":
        ends = [fold.args[1] for fold in folds]
        lengths = [launch.sizes[end.payload] if end.op == "size" else UNKNOWN_LENGTH for end in ends]
        width = power_of_two(max([columns, *lengths]), 2, LONGEST_ROW if folds else ELEMENTS)
        return TileConfig(max(1, ELEMENTS // width), width, max(4, width // ELEMENTS_PER_WARP))
    elements = SERIAL_ELEMENTS if folds or kernel.lanes == "ordered" else ELEMENTS
    width = 1 if kernel.lanes == "ordered" else power_of_two(columns, 1, elements // power_of_two(rows, 1, elements))
    return TileConfig(elements // width, width)


def map_choices(launch: Launch, target: TritonTarget) -> list[list[TritonSource]]:
    kernel, (_, rows, columns) = launch.kernel, launch.grid
    assert isinstance(kernel, MapKernel)
    free = free_variables(expressions_of(kernel))
    folds = [node for node in walk(expressions_of(kernel)) if node.op == "fold"]
    tile = _tile(launch, kernel, folds)
    each = [store for store in kernel.stores if COLUMN in free[store.offset] | free[store.value]]
    once = [store for store in kernel.stores if store not in each]
    # A program keeps a whole row only if its columns have something in common.
    is_shared = bool(once) or kernel.lanes == "ordered" or any(COLUMN not in free[fold] for fold in folds)
    across = 1 if is_shared else ceil_div(columns, tile.columns)

    w = Writer(launch, target, tile.columns if kernel.lanes == "columns" else 1)
    top = w.let(f"(tl.program_id(0) // across).to(tl.int64) * {tile.rows}", kind=S64)
    with w.bound({ROW: w.indices(top, w(kernel.rows), tile.rows, 0)}):
        last, stop = w.stores(once), w(kernel.columns)
        if not is_shared:
            left = w.let(f"(tl.program_id(0) % across).to(tl.int64) * {tile.columns}", kind=S64)
            with w.bound({COLUMN: w.indices(left, stop, tile.columns, 1)}):
                w.store(each)
        elif each:
            with w.loop(w.constant(0, S64), stop, tile.columns) as left:
                with w.bound({COLUMN: w.indices(left, stop, tile.columns, 1)}):
                    w.store(each)
                if kernel.lanes == "ordered":
                    w.line(BARRIER)  # the thread that stores an element need not be the one that loads it next
            if last:
                w.line(BARRIER)  # every warp has read what belongs to the row before one of them writes it
        for line in last:
            w.line(line)
    return [[TritonSource(w.text(["across"]), ceil_div(rows, tile.rows) * across, (across,), tile)]]
