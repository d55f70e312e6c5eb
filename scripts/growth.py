"""How time and memory grow from a usual size to ten times that. Prints a Markdown table. It needs Linux.

Each size runs in a fresh process with a full kernel cache. Memory is the rise of the peak resident size over the
first call, less the result: temporaries, scratch, packed weights and code.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit.bench.reports import markdown
from dnnjit.bench.timing import Budget, race

RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def image(batch: int, channels: int, *sizes: int) -> np.ndarray:
    return np.moveaxis(normal(batch, *sizes, channels), -1, 1)


def _gradients(op: Any, x: np.ndarray, w: np.ndarray, **options: Any) -> Callable[[], Any]:
    return partial(op, x, x, w, None, **options)


def _layers(count: int) -> Callable[[], Any]:
    weights = [dj.pack(normal(64, 64) / 8) for _ in range(count)]
    chain = dj.compile(lambda x: reduce(lambda h, w: dj.layer_norm(h + dj.matmul(h, w)), weights, x))
    return partial(chain, normal(16, 64))


# For a factor of 1 or 10: the call. And how much the arithmetic grows.
JOBS: dict[str, tuple[Callable[[int], Callable[[], Any]], int]] = {
    "matmul, rows": (lambda n: partial(dj.matmul, normal(700 * n, 900), normal(900, 1100)), 10),
    "matmul, depth": (lambda n: partial(dj.matmul, normal(300, 2500 * n), normal(2500 * n, 700)), 10),
    "3x3 convolution, image": (lambda n: partial(dj.conv, image(1, 48, 150 * n, 200), normal(48, 48, 3, 3)), 10),
    "its gradients, batch": (
        lambda n: _gradients(dj.backward.conv, image(6 * n, 48, 60, 60), normal(48, 48, 3, 3), padding=1),
        10,
    ),
    "max pooling, image": (lambda n: partial(dj.pool, image(1, 48, 450 * n, 450), "max", 3, stride=2), 10),
    "softmax, row": (lambda n: partial(dj.softmax, normal(40, 250_000 * n)), 10),
    "batch norm, batch": (lambda n: partial(dj.batch_norm, image(40 * n, 72, 60, 60)), 10),
    "transposition, rows": (lambda n: partial(dj.reorder, normal(3000 * n, 3300).T, "ab"), 10),
    "attention, tokens": (lambda n: partial(dj.attention, *(normal(1, 6, 900 * n, 80) for _ in range(3))), 100),
    "LSTM, steps": (
        lambda n: partial(dj.rnn, normal(80 * n, 12, 200), *normal(2, 1, 1, 200, 4, 200) / 15, cell="lstm"),
        10,
    ),
    "concat, operands": (lambda n: partial(dj.concat, [normal(40, 500) for _ in range(90 * n)]), 10),
    "graph, layers": (lambda n: _layers(40 * n), 10),
}


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, factor: int) -> list[float]:
    """Seconds of the first call and of a warm one, and bytes."""
    dj.softmax(dj.matmul(normal(64, 64), normal(64, 64)))
    call = JOBS[name][0](factor)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _resident("VmRSS"), time.perf_counter()
    result = call()
    first, peak = time.perf_counter() - start, _resident("VmHWM")
    own = sum(array.nbytes for array in (result if isinstance(result, tuple) else [result]))
    del result
    return [first, race([("", call)], Budget(0.3))[0].best, max(0, peak - before - own)]


def _in_a_process(name: str, factor: int) -> list[float]:
    runs = [subprocess.check_output([sys.executable, __file__, name, str(factor)]) for _ in range(2)]
    return list(json.loads(runs[-1]))


def main() -> None:
    table: list[list[object]] = [["Job, and what grows", "Work", "Warm time", "First call, s", "Memory, MB"]]
    for name, (_, work) in JOBS.items():
        (first, warm, memory), (first_10, warm_10, memory_10) = (_in_a_process(name, factor) for factor in (1, 10))
        changes = f"{first:.2f} to {first_10:.2f}", f"{memory / 1e6:.0f} to {memory_10 / 1e6:.0f}"
        table.append([name, f"{work}x", f"{warm_10 / warm:.1f}x", *changes])
    print(markdown.table(table))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2])))) if sys.argv[1:] else main()
