"""The two core kernels as OpenCL C 1.2."""

from dataclasses import dataclass
from functools import lru_cache

from dnnjit.backends.gpu.kernels import BATCH, COLUMN, ROW, GemmKernel, K, Launch, MapKernel, expressions_of
from dnnjit.backends.gpu.opencl.spelling import BARRIER, TYPES, CWriter
from dnnjit.core.view import ceil_div, round_up
from dnnjit.expr.node import Expr

ENTRY = "run"
GROUP = 128  # threads in a work-group of a map
SIDE = 16  # a product's work-group is a square of threads, smaller where the device cannot hold so many
EACH = 4  # and each thread holds so many rows and columns of accumulators
STEP = 16  # of K: so much of a and b is in local memory at a time


@dataclass(frozen=True)
class CSource:
    """Its arguments are the sizes, and then each buffer with an offset in bytes."""

    text: str
    threads: int  # in a work-group

    @property
    def needs_f64(self) -> bool:
        return "double" in self.text


def _side(most_threads: int) -> int:
    return min(SIDE, 1 << (most_threads.bit_length() - 1) // 2)


def work_items(launch: Launch, source: CSource) -> int:
    (batches, rows, columns), kernel = launch.grid, launch.kernel
    if isinstance(kernel, GemmKernel):
        tile = _side(source.threads) * EACH
        return batches * ceil_div(rows, tile) * ceil_div(columns, tile) * source.threads
    return rows * source.threads if kernel.lanes == "columns" else round_up(rows, source.threads)


def arguments(launch: Launch) -> tuple[int, ...]:
    """What `sizes` holds: the launch's own, after the most rows of any batch."""
    return launch.grid[1], *launch.sizes


@lru_cache(maxsize=1024)
def source_of(kernel: MapKernel | GemmKernel, buffers: int, most_threads: int) -> CSource:
    if isinstance(kernel, GemmKernel):
        threads, writer = _side(most_threads) ** 2, CWriter(expressions_of(kernel), kernel.compute_type)
        _product(writer, kernel, _side(most_threads))
    else:
        threads = min(GROUP, 1 << most_threads.bit_length() - 1)
        writer = CWriter(expressions_of(kernel), kernel.compute_type, threads if kernel.lanes == "columns" else 1)
        _map(writer, kernel)
    parameters = "".join(f", __global uchar* p{n}, long offset{n}" for n in range(buffers))
    lines = [
        "const long most_rows = *sizes++;",
        "const int lane = get_local_id(0);",
        *(f"p{n} += offset{n};" for n in range(buffers)),
        *writer.blocks[0].lines,
    ]
    body = "".join(f"  {line}\n" for line in lines)
    head = "#pragma OPENCL FP_CONTRACT OFF\n" + "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in body)
    head += f"__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))\n"
    return CSource(f"{head}void {ENTRY}(__global const long* restrict sizes{parameters}) {{\n{body}}}\n", threads)


def _map(w: CWriter, kernel: MapKernel) -> None:
    is_shared = w.lanes > 1
    w.line(f"const long row = {'get_group_id' if is_shared else 'get_global_id'}(0);")
    w.line(*([] if is_shared else ["if (row >= most_rows) return;"]))
    w.bind({ROW: "row"})
    along = [store for store in kernel.stores if COLUMN in w.free[store.offset] | w.free[store.value]]
    once = w.stores([store for store in kernel.stores if store not in along])
    if along:
        first, stop = "lane" if is_shared else "0", w.value(kernel.columns)
        with w.block(f"for (long column = {first}; column < {stop}; column += {w.lanes})", {COLUMN: "column"}):
            w.line(*w.stores(along))
            if is_shared:  # all that belongs to the row has now been read, and none of it is written before this
                w.blocks[0].lines.append("barrier(CLK_GLOBAL_MEM_FENCE);")
    with w.block("if (lane == 0)" if is_shared else ""):
        w.line(*once)


def _product(w: CWriter, kernel: GemmKernel, side: int) -> None:
    """A work-group takes a square tile. At each step along K, it fills local memory and then multiplies."""
    tile, kind = side * EACH, TYPES[kernel.accumulator]
    columns = w.value(kernel.columns)
    w.line(
        f"__local {kind} a[{STEP}][{tile + 1}], b[{STEP}][{tile + 1}];",  # odd, to spread a column over the banks
        f"const uint across = ({columns} + {tile - 1}) / {tile}, down = (most_rows + {tile - 1}) / {tile};",
        "const uint group = get_group_id(0);",
        f"const long left = (long)(group % across) * {tile}, top = (long)(group / across % down) * {tile};",
        "const long batch = group / across / down;",
        f"const int x = lane % {side}, y = lane / {side};",
        f"{kind} sums[{EACH}][{EACH}] = {{{{0}}}};",
    )
    w.bind({BATCH: "batch"})
    rows, start, stop = (w.value(bound) for bound in (kernel.rows, kernel.start, kernel.stop))
    with w.block(f"for (long step = {start}; top < {rows} && step < {stop}; step += {STEP})"):
        for name, factor, index, origin, extent, along_k in (
            ("a", kernel.a, ROW, "top", rows, kernel.along_k[0]),
            ("b", kernel.b, COLUMN, "left", columns, kernel.along_k[1]),
        ):
            with w.block(f"for (int turn = 0; turn < {STEP * tile // side**2}; turn++)"):
                k, i = (f"n % {STEP}", f"n / {STEP}") if along_k else (f"n / {tile}", f"n % {tile}")
                w.line(f"const int n = turn * {side**2} + lane, k = {k}, i = {i};", f"{kind} value = 0;")
                w.line(f"const long depth = step + k, place = {origin} + i;")
                with w.block(f"if (depth < {stop} && place < {extent})", {K: "depth", index: "place"}):
                    w.line(f"value = {w.value(factor)};")
                w.line(f"{name}[k][i] = value;")
        w.line(BARRIER)
        a, b = f"a[k][y + i * {side}]", f"b[k][x + j * {side}]"
        added = f"fma({a}, {b}, sums[i][j])" if kernel.accumulator.is_float else f"sums[i][j] + {a} * {b}"
        w.line(f"for (int k = 0; k < {STEP}; k++)")
        w.line(*(text for i in "ij" for text in ("  #pragma unroll", f"  for (int {i} = 0; {i} < {EACH}; {i}++)")))
        w.line(f"    sums[i][j] = {added};", BARRIER)
    # The epilogue is written once, as a loop. It indexes a copy, so that the accumulators can stay in registers.
    copies = ", ".join(f"sums[{i}][{j}]" for i in range(EACH) for j in range(EACH))
    w.line(f"const {kind} totals[] = {{{copies}}};")
    with w.block(f"#pragma unroll 1\n  for (int n = 0; n < {EACH * EACH}; n++)"):
        w.line(f"const long row = top + y + n / {EACH} * {side}, column = left + x + n % {EACH} * {side};")
        names = {ROW: "row", COLUMN: "column", Expr("sum", (), kernel.accumulator): "totals[n]"}
        with w.block(f"if (row < {rows} && column < {columns})", names):
            w.line(*w.stores(kernel.stores))
