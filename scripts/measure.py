"""The measurements of docs/performance.md that are not races of benchdnn cases. Each prints a Markdown table."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import ml_dtypes
import numpy as np

import dnnjit as dj
from dnnjit.bench.reports import markdown
from dnnjit.bench.timing import Budget, race
from dnnjit.core.memory import aligned_bytes
from dnnjit.frontends.limits import measure_limits

Rows = Iterator[list[object]]
S4 = ml_dtypes.int4
RANDOM = np.random.default_rng(0)
# A name, x's shape, output channels, kernel and stride.
LAYERS = [
    ("3x3, 64 at 56²", (1, 64, 56, 56), 64, 3, 1),
    ("3x3, 128 at 28²", (1, 128, 28, 28), 128, 3, 1),
    ("3x3, 256 at 14²", (1, 256, 14, 14), 256, 3, 1),
    ("3x3, 512 at 7²", (1, 512, 7, 7), 512, 3, 1),
    ("3x3x3, 32 at 24³", (1, 32, 24, 24, 24), 32, 3, 1),
    ("5x5, 64 at 56²", (1, 64, 56, 56), 64, 5, 1),
    ("3x3 stride 2, 128 at 56²", (1, 128, 56, 56), 128, 3, 2),
    ("7x7 stride 2, 3 to 64 at 224²", (1, 3, 224, 224), 64, 7, 2),
    ("1x1, 256 to 64 at 56²", (1, 256, 56, 56), 64, 1, 1),
    ("1x1, 512 to 2048 at 7²", (1, 512, 7, 7), 2048, 1, 1),
]
STARTUP = """
import time
start = time.perf_counter()
import dnnjit as dj, numpy as np
imported, a = time.perf_counter(), np.ones((100, 100), np.float32)
dj.matmul(a, a)
print(imported - start, time.perf_counter() - imported, dj.cache_info().compiles)
"""


def normal(*shape: int, last: bool = False) -> np.ndarray:
    if last:
        return np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1)
    array = aligned_bytes(4 * prod(shape)).view(np.float32).reshape(shape)
    return RANDOM.standard_normal(dtype=np.float32, out=array)


def seconds(*calls: Callable[[], object]) -> list[float]:
    for call in calls:
        call()
    return [timing.best for timing in race([("", call) for call in calls], Budget(0.15))]


def startup() -> Rows:
    yield ["process", "import, s", "first matmul, s", "compilations"]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("empty cache", "second"):
            command, environment = [sys.executable, "-c", STARTUP], os.environ | {"DNNJIT_CACHE_DIR": folder}
            imported, first, compiles = subprocess.check_output(command, env=environment, text=True).split()
            yield [name, f"{float(imported):.2f}", f"{float(first):.2f}", compiles]


def calls() -> Rows:
    import torch

    yield ["4x16 by 16x16 matmul", "µs"]
    a, w, out = normal(4, 16), dj.pack(normal(16, 16)), normal(4, 16)
    planned, tensor, tensor_out = dj.plan(dj.matmul, dj.Desc(a.shape, "f32"), w), torch.tensor(a), torch.tensor(out)
    ways = {
        "function, with out": lambda: dj.matmul(a, w, out=out),
        "function": lambda: dj.matmul(a, w),
        "plan, with out": lambda: planned(a, out=out),
        "tensors, with out": lambda: dj.matmul(tensor, w, out=tensor_out),
        "tensors": lambda: dj.matmul(tensor, w),
    }
    yield from ([name, f"{1e6 * time:.2f}"] for name, time in zip(ways, seconds(*ways.values())))


def peak() -> Rows:
    yield ["packed M x K x N", "GFLOP/s", "of the FMA peak"]
    limit = measure_limits().flops
    for m, k, n in [(1024, 1024, 1024), (1000, 1001, 999), (3000, 2048, 1500)]:
        (time,) = seconds(partial(dj.matmul, normal(m, k), dj.pack(normal(k, n)), out=normal(m, n)))
        yield [f"{m} x {k} x {n}", f"{2e-9 * m * k * n / time:.0f}", f"{2 * m * k * n / time / limit:.0%}"]


def linear() -> Rows:
    import torch

    counts = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
    yield ["(N, K), by rows", *counts]
    for shape in [(768, 768), (3072, 768), (384, 1536)]:
        w, row = normal(*shape), list[object]([shape])
        for x in (normal(rows, shape[1]) for rows in counts):
            theirs = partial(torch.nn.functional.linear, torch.from_numpy(x), torch.from_numpy(w))
            row.append(f"{np.divide(*seconds(theirs, partial(dj.inner_product, x, w))):.2f}")
        yield row


def convolution() -> Rows:
    import torch

    yield ["layer", "auto takes", "µs", "error", "direct, µs", "direct, GFLOP/s", "channels-first costs"]
    for name, shape, channels, kernel, stride in LAYERS:
        x, w = normal(*shape, last=True), normal(channels, shape[1], *[kernel] * len(shape[2:]))
        options, plans = {"stride": stride, "padding": kernel // 2}, []
        for image, algorithm in ((x, "auto"), (x, "direct"), (dj.reorder(x, "abx"), "auto")):
            out = dj.conv(image, w, algorithm="direct", **options)
            plans.append(dj.plan(dj.conv, image, dj.pack(w), algorithm=algorithm, out=out, **options))
        reference = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
        want = reference(torch.from_numpy(x).double(), torch.from_numpy(w).double(), **options).numpy()
        error, (auto, direct, first) = abs(plans[0]() - want).max() / abs(want).max(), seconds(*plans)
        figures = (
            f"{1e6 * auto:.0f}",
            f"{error:.1e}",
            f"{1e6 * direct:.0f}",
            f"{2e-9 * want.size * w[0].size / direct:.0f}",
        )
        yield [name, plans[0].impl.split(":")[0], *figures, f"{first / auto - 1:+.0%}"]


def _streams(channels: int, last: bool) -> dict[str, tuple[float, Callable[[], object]]]:
    """Each operation's call on arrays of 128 MB, and the bytes that it must move."""
    side = int((4e6 / channels) ** 0.5)
    x, y, z = (normal(8, channels, side, side, last=last) for _ in range(3))
    other, wide = normal(*x.shape, last=not last), normal(8, 2 * channels, side, side, last=last)
    p, groups = abs(normal(channels)), 10 if channels == 1000 else channels
    passes = {
        "reorder to the other layout": (2, partial(dj.reorder, x, out=other)),
        "concat of channels": (4, partial(dj.concat, [x, y], 1, out=wide)),
        "sum": (3, partial(dj.sum, [x, y], [1, 2], out=z)),
        "shuffle": (2, partial(dj.shuffle, x, groups, out=z)),
        "reduce over the image": (1, partial(dj.reduce, x, "sum", (2, 3))),
        "reduce over channels": (1 + 1 / channels, partial(dj.reduce, x, "sum", 1, out=normal(8, side, side))),
        "prelu": (2, partial(dj.prelu, x, p[:, None, None], out=z)),
        "batch_norm, given statistics": (2, partial(dj.batch_norm, x, p, p, mean=p, variance=p, out=z)),
        "batch_norm": (3, partial(dj.batch_norm, x, p, p, out=z)),
        "group_norm": (3, partial(dj.group_norm, x, groups, p, p, out=z)),
    }
    return {name: (count * x.nbytes, call) for name, (count, call) in passes.items()}


def bandwidth() -> Rows:
    limit, columns = measure_limits().bandwidths[-1].copy, [(c, last) for last in (True, False) for c in (3, 17, 1000)]
    yield [f"of {limit / 1e9:.0f} GB/s", *(f"{'last' if last else 'first'}, {c}" for c, last in columns)]
    rows: dict[str, list[object]] = {}
    for channels, last in columns:
        for name, (nbytes, call) in _streams(channels, last).items():
            rows.setdefault(name, [name]).append(f"{nbytes / seconds(call)[0] / limit:.0%}")
    yield from rows.values()


def narrow(dtype: object, *shape: int, group: int = 32) -> object:
    """Packed weights. Integers have a scale for each `group` rows."""
    values = RANDOM.integers(-8, 8, shape, np.int8).astype(dtype)
    is_integer = dtype in (np.int8, S4)
    return dj.pack(dj.Quantized(values, normal(*shape[:-2], shape[-2] // group, shape[-1])) if is_integer else values)


def weights() -> Rows:
    counts, size = (1, 2, 4, 8, 16, 128), 4096
    yield [f"packed {size}², µs by rows", *counts]
    for dtype in (np.float32, ml_dtypes.bfloat16, np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, S4):
        w = narrow(dtype, size, size)
        times = seconds(*(partial(dj.matmul, normal(rows, size), w) for rows in counts))
        yield [np.dtype(dtype).name, *(f"{1e6 * time:.0f}" for time in times)]


def gigabyte() -> Rows:
    """One row through so many matrices that each comes from memory."""
    limit, size = measure_limits().bandwidths[-1].read, 4096
    yield ["one row by 1 GB of int4", "GB/s", f"of the {limit / 1e9:.0f} GB/s that a plain read reaches"]
    x, values = normal(1, size), RANDOM.integers(-8, 8, (size, size), np.int8).astype(S4)
    for group in (32, 128):
        matrices, held = [], 0
        while held < 1 << 30:
            matrices.append(w := dj.pack(dj.Quantized(values, normal(size // group, size))))
            dj.matmul(x, w)
            held += w.values.nbytes + w.scale.nbytes
        (time,) = seconds(lambda: [dj.matmul(x, w) for w in matrices])  # noqa: B023
        yield [f"groups of {group}", f"{held / time / 1e9:.0f}", f"{held / time / limit:.0%}"]


def _matmul_n_bits(x: np.ndarray, columns: int, accuracy: int) -> Callable[[], object]:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    depth = x.shape[1]
    stored = {"b": RANDOM.integers(256, size=(columns, depth // 32, 16), dtype=np.uint8)}
    stored["scales"] = normal(columns * depth // 32)
    attributes = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": accuracy}
    node = helper.make_node("MatMulNBits", ["x", *stored], ["y"], domain="com.microsoft", **attributes)
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph([node], "int4", *ends, [numpy_helper.from_array(a, name) for name, a in stored.items()])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    session = onnxruntime.InferenceSession(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )
    return partial(session.run, None, {"x": x})


def _torch_int4(x: np.ndarray, columns: int) -> Callable[[], object]:
    import torch

    codes = torch.randint(16, (columns, x.shape[1]), dtype=torch.int32)
    packed, scales = torch._convert_weight_to_int4pack_for_cpu(codes, 1), torch.rand(x.shape[1] // 32, columns, 2)
    return partial(torch._weight_int4pack_mm_for_cpu, torch.from_numpy(x).bfloat16(), packed, 32, scales.bfloat16())


def int4() -> Rows:
    yield ["M x K x N, µs", "dnnjit", "MatMulNBits", "MatMulNBits, int8 activations", "PyTorch, bf16 activations"]
    for m, k, n in [(1, 4096, 4096), (1, 896, 4864), (8, 2048, 5632), (128, 2048, 2048)]:
        x = normal(m, k)
        rivals = [("", partial(dj.matmul, x, narrow(S4, k, n)))]
        rivals += [("onnxruntime", _matmul_n_bits(x, n, accuracy)) for accuracy in (0, 4)] + [("", _torch_int4(x, n))]
        yield [f"{m} x {k} x {n}", *(f"{1e6 * timing.best:.0f}" for timing in race(rivals, Budget(0.3)))]


def sparse() -> Rows:
    import scipy.sparse

    yield ["CSR by dense, over SciPy; columns:", *(counts := (1, 4, 17, 64, 512))]
    for size, density in [(1000, 0.1), (4096, 0.01), (20_000, 0.0005)]:
        matrix, row = scipy.sparse.random_array((size, size), density=density, format="csr", dtype="f", rng=0), []
        for b in (normal(size, columns) for columns in counts):
            row.append(np.divide(*seconds(partial(matrix.__matmul__, b), partial(dj.matmul, dj.Sparse(matrix), b))))
        yield [f"{size}², {density:.2%} stored", *(f"{ratio:.1f}" for ratio in row)]


TABLES = {
    table.__name__: table
    for table in (startup, calls, peak, linear, convolution, bandwidth, weights, gigabyte, int4, sparse)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(TABLES)}; default: all")
    chosen = parser.parse_args().tables or TABLES
    if unknown := set(chosen) - set(TABLES):
        parser.error(f"no table {', '.join(sorted(unknown))}")
    for name in chosen:
        print(f"{markdown.table(list(TABLES[name]()))}\n", flush=True)
