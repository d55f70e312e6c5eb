"""Prints each launch of a few hundred calls on four targets: its name, tasks, threads, scratch and a hash of its IR.

Nothing is compiled or run. A change that only moves or renames code must leave the output as it was:

    python scripts/fingerprint.py > before.txt; ...; python scripts/fingerprint.py | diff before.txt -
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import dnnjit as dj
from dnnjit.backends.cpu import proving
from dnnjit.compiler import kernels
from dnnjit.compiler.program import Bound
from dnnjit.jit.specs import outline
from dnnjit.machine import host
from dnnjit.machine.target import TARGETS

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fuzzing import runner, seeds

LEVELS = ("sse41", "avx2", "avx512_amx", "neon_bf16")
TYPES = (np.float32, ml_dtypes.bfloat16, np.int8)


def image(n: int, channels: int, side: int, dtype: type = np.float32, is_last: bool = True) -> np.ndarray:
    pixels = np.zeros((n, side, side, channels), dtype).transpose(0, 3, 1, 2)
    return pixels if is_last else np.ascontiguousarray(pixels)


def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.zeros(shape, dtype)


def block(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    q, k, v = (dj.matmul(dj.rms_norm(x), w).reshape(2, -1, 4, 64).transpose(0, 2, 1, 3) for _ in range(3))
    return x + (dj.softmax(q @ k.transpose(0, 1, 3, 2) * 0.125) @ v).transpose(0, 2, 1, 3).reshape(x.shape)


def inverted_residual(x: np.ndarray, *w: np.ndarray) -> np.ndarray:
    wide = dj.eltwise(dj.conv(x, w[0]), "relu")
    return x + dj.conv(dj.conv(wide, w[1], padding=1, groups=192, post_ops=["relu"]), w[2])


def layers() -> Iterator[Callable[[], object]]:
    """Of the sizes at which the planners have choices to make."""
    sizes = [(1, 2048, 2048), (7, 768, 3000), (128, 768, 768), (1000, 1000, 1000), (4096, 64, 33), (50, 9000, 16)]
    for (m, k, n), dtype, place in product(sizes, TYPES, (dj.pack, np.asarray, np.asfortranarray)):
        yield partial(dj.matmul, zeros(m, k, dtype=dtype), place(zeros(k, n, dtype=dtype)))
    for m in (1, 16, 300):
        weights = dj.Quantized(zeros(1024, 512, dtype=ml_dtypes.int4), zeros(32, 512))
        yield partial(dj.matmul, zeros(m, 1024), dj.pack(weights))
        yield partial(dj.attention, zeros(1, 8, m, 64), *[zeros(1, 2, 700, 64)] * 2, causal="bottom_right")
        yield partial(dj.rnn, zeros(20, m, 256), *[dj.pack(zeros(1, 1, 256, 4, 256))] * 2, cell="lstm")
        yield partial(dj.gated_mlp, zeros(20 * m, 256), *[zeros(256, 1024)] * 2, zeros(1024, 256))
    filters = [(3, 64, 7, 2, 1, 112), (64, 64, 3, 1, 1, 56), (256, 64, 1, 1, 1, 28), (96, 96, 3, 2, 96, 56)]
    for (inputs, outputs, taps, stride, groups, side), is_last in product(filters, (True, False)):
        options = {"stride": stride, "padding": taps // 2, "groups": groups}
        for dtype in TYPES:
            x, w = image(4, inputs, side, dtype, is_last), zeros(outputs, inputs // groups, taps, taps, dtype=dtype)
            yield partial(dj.conv, x, dj.pack(w), **options)
        x, dy = image(4, inputs, side, is_last=is_last), image(4, outputs, side // stride, is_last=is_last)
        yield partial(dj.backward.conv, dy, x, w.astype(np.float32), **options)
    for x in (image(32, 64, 56), image(2, 19, 30, is_last=False), image(8, 256, 14, is_last=False)):
        yield from (partial(f, x) for f in (dj.softmax, dj.layer_norm, dj.batch_norm, dj.cumsum))
        yield from (partial(dj.pool, x, kind, 3, stride=2, padding=1) for kind in ("max", "avg_exclude_padding"))
        yield from (partial(dj.reorder, x, tag) for tag in ("nchw", "nhwc", "nChw16c"))
        yield from (partial(dj.reduce, x, "sum", axis) for axis in (0, 1, (2, 3)))
        yield from (partial(dj.concat, [x, x], 1), partial(dj.lrn, x, 5), partial(dj.resample, x, 64, "linear"))
        yield partial(dj.eltwise, x, "gelu_erf", out=x)
    yield partial(dj.compile(block), zeros(2, 200, 256), dj.pack(zeros(256, 256)))
    weights = (dj.pack(zeros(*shape)) for shape in ((192, 32, 1, 1), (192, 1, 3, 3), (32, 192, 1, 1)))
    yield partial(dj.compile(inverted_residual), image(16, 32, 56), *weights)
    depthwise = ("depthwise", zeros(192, 1, 3, 3), None, 1, 1)
    yield partial(dj.conv, image(1, 32, 224), zeros(192, 32, 1, 1), post_ops=[depthwise])


def main() -> None:
    link, title = Bound.link, [""]

    def listed(bound: Bound, *arguments: object, **options: object) -> object:
        for launch in bound.schedule.launches:
            outline(launch.spec, taken := [])
            ir = str(kernels.trace(launch.spec, bound.schedule.target, kernels.exact(taken)))
            digest = hashlib.sha256(f"{ir}{[argument.value for argument in taken]}".encode()).hexdigest()[:12]
            print(*title, launch.name, launch.tasks, launch.threads, launch.scratch, digest)
        return link(bound, *arguments, **options)

    small = [partial(call.function, *call.arguments, **call.options) for call in seeds.FORWARD + seeds.backward_calls()]
    runner.stop_at("plan")
    mock.patch.object(proving, "is_proven", return_value=True).start()
    for level in LEVELS:
        with dj.config(threads=8, cache_capacity=0), mock.patch.object(Bound, "link", listed):
            with mock.patch.object(host, "target", lambda _, level=level: TARGETS[level]):
                for number, call in enumerate([*small, *layers()]):
                    title[:] = level, number, getattr(call.func, "__name__", "graph")
                    call()


if __name__ == "__main__":
    main()
