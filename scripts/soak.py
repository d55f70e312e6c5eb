"""A long run of distinct problems on eight Python threads, under forks, Ctrl-C and a cache folder that keeps breaking.

Every answer is checked. The run fails on a wrong one, on a hang, and where memory, mappings, threads or descriptors
still grow in its second half. It reads /proc, so it needs Linux.
"""

import argparse
import faulthandler
import itertools
import math
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np

import dnnjit as dj
from dnnjit.bench import drawing
from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case
from dnnjit.jit import disk
from dnnjit.jit.llvm import LOCK

THREADS = 8
MOST_ELEMENTS, MOST_PRODUCTS = 2**11, 2**17  # the product of a problem's numbers, at a batch of 2
PRODUCTS = ("--matmul", "--ip", "--conv", "--deconv", "--rnn")
SHARED_EVERY = 10  # one problem in so many uses a plan, a graph or weights that all threads share
RETURN_AFTER = 60  # drawn problems: by then a problem's kernels have been evicted, and are looked for on disk
HANG_SECONDS = 300
ALLOWED_GROWTH = {"resident MB": 24, "mappings": 200, "threads": 2, "descriptors": 4}

Problem = Callable[[], None]  # raises where its answer is wrong


def with_batch(words: list[str], batch: int) -> list[str]:
    """The same problem with another first extent."""
    *flags, sizes = words
    if "mb" in sizes:
        return [*flags, re.sub(r"mb\d+", f"mb{batch}", sizes)]
    shapes = [shape.split("x") for shape in sizes.split(":")]
    first = shapes[0][0]
    for shape in shapes[:1] if flags[0] == "--matmul" and len(shapes[0]) == 2 else shapes:
        shape[0] = str(batch) if shape[0] == first else shape[0]
    return [*flags, ":".join(map("x".join, shapes))]


def small_draws(seed: int) -> Iterator[list[str]]:
    seen = set()
    for number in itertools.count():
        words = with_batch(drawing.problem(seed, number), 2)  # 1 would pass for an axis that broadcasts
        parts = words[-1:] if words[0] in PRODUCTS else words[-1].split(":")
        size = max(math.prod(int(n) or 1 for n in re.findall(r"\d+", part)) for part in parts)
        if 1 < size <= (MOST_PRODUCTS if words[0] in PRODUCTS else MOST_ELEMENTS) and tuple(words) not in seen:
            seen.add(tuple(words))
            yield words


def check_drawn(words: list[str]) -> None:
    outcome = run_case(parse(words)[0], Trial())
    assert outcome.status is Status.PASSED, f"{outcome.status}: {outcome.reason}"


def whole_numbers(*shape: int) -> np.ndarray:
    """So small that every sum of their products is exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


class Shared:
    """Packed weights, and a plan and a graph that hold them."""

    def __init__(self) -> None:
        self.w = whole_numbers(96, 96)
        self.packed = packed = dj.pack(self.w)
        self.plan = dj.plan(dj.matmul, dj.Desc((None, 96), "f32"), packed)
        self.graph = dj.compile(lambda x: x + dj.eltwise(dj.matmul(x, packed), "relu"))

    def check(self, number: int) -> None:
        rows, kind = divmod(number, 5)
        x = whole_numbers(1 + rows, 96)
        want = x.astype(np.float64) @ self.w
        match kind:
            case 0:
                got = self.plan(x)
            case 1:
                got, want = self.graph(x), x + np.maximum(want, 0)
            case 2:
                got, want = dj.inner_product(x, self.packed), x.astype(np.float64) @ self.w.T
            case 3:
                got, want = dj.gather(self.packed, np.arange(rows) % 96), self.w[np.arange(rows) % 96]
            case _:  # a graph and weights that are collected while other threads plan
                got, want = dj.compile(lambda x, w: -dj.matmul(x, w))(x, dj.pack(self.w)), -want
        assert np.array_equal(got, want), "wrong values"


def problems(count: int, batches: int, seed: int) -> deque[Problem]:
    """Each drawn problem comes at `batches` batch sizes: half of them at once, and half later."""
    shared, draw, placed = Shared(), random.Random(seed), list[tuple[float, Problem]]()
    sized = ((turn, words, n) for turn, words in enumerate(small_draws(seed)) for n in range(2, batches + 2))
    for number in range(count):
        if number % SHARED_EVERY == 1:
            problem = partial(shared.check, number // SHARED_EVERY)
        else:
            turn, words, batch = next(sized)
            problem = partial(check_drawn, with_batch(words, batch))
        placed.append((turn + 4 * draw.random() + RETURN_AFTER * draw.randrange(2), problem))
    return deque(problem for _, problem in sorted(placed, key=lambda pair: pair[0]))


def damage(folder: Path, turn: int, draw: random.Random) -> str:
    """Undoes the last turn's restrictions, and breaks the cache in the next way."""
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    kinds = ("truncated", "flipped", "deleted", "read-only", "full", "a file", "removed")
    kind = kinds[turn % len(kinds)] if turn // len(kinds) % 4 == 0 else kinds[turn % 5]  # let entries grow old too
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024 if kind == "full" else most, most))
    with suppress(OSError):  # other threads write meanwhile
        if folder.is_file():
            folder.unlink()
        folder.chmod(0o500 if kind == "read-only" else 0o700)
        if kind in ("removed", "a file"):
            shutil.rmtree(folder)
        if kind == "a file":
            folder.touch()
    entries = disk.entries(folder) if kind in kinds[:3] else []
    for entry in draw.sample(entries, math.ceil(len(entries) / 20)):
        with suppress(OSError, ValueError):
            data = bytearray(entry.read_bytes())
            place = draw.randrange(len(data))
            data[place] ^= 1 << draw.randrange(8)
            if kind == "deleted":
                entry.unlink()
            else:
                entry.write_bytes(data[:place] if kind == "truncated" else data)
    return kind


def usage() -> dict[str, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident MB": pages * resource.getpagesize() >> 20,
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


class Soak:
    def __init__(self, waiting: deque[Problem], folder: Path, seed: int) -> None:
        self.waiting, self.folder, self.draw = waiting, folder, random.Random(seed)
        self.failures: list[str] = []
        self.events: Counter[str] = Counter()
        self.samples: list[dict[str, int]] = []
        self.is_armed = False
        self.last_error: BaseException | None = None

    def attempt(self, problem: Problem) -> None:
        try:
            problem()
        except Exception:
            self.failures.append(f"{problem}\n{traceback.format_exc()}")

    def work(self) -> None:
        with suppress(IndexError):
            while True:
                self.attempt(self.waiting.popleft())

    def on_signal(self, number: int, frame) -> None:
        """As Python's own handler, but only inside a problem."""
        if self.is_armed:
            self.is_armed = False
            files = [Path(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)]
            root = Path(dj.__file__).parent
            place = next((file.relative_to(root).parts[0] for file in files if file.is_relative_to(root)), "scripts")
            self.events[f"Ctrl-C in {place}"] += 1
            raise KeyboardInterrupt

    def interrupt(self, problem: Problem) -> None:
        """Ctrl-C at a random moment, and then the same call again, with the traceback alive as at a prompt."""
        sender = threading.Timer(2e-4 * 200 ** self.draw.random(), os.kill, (os.getpid(), signal.SIGINT))
        with LOCK if self.draw.random() < 0.7 else nullcontext():  # else nearly all would land in the wait for it
            sender.start()
            try:
                self.is_armed = True
                self.attempt(problem)
                self.is_armed = False
            except KeyboardInterrupt as error:
                self.last_error = error
        sender.cancel()
        sender.join()
        self.attempt(problem)

    def fork(self, problems: list[Problem]) -> None:
        if not (child := os.fork()):
            signal.alarm(HANG_SECONDS // 2)
            self.failures.clear()
            worker = threading.Thread(target=self.attempt, args=problems[:1])
            worker.start()
            self.attempt(problems[-1])
            worker.join()
            os._exit(len(self.failures))
        if status := os.waitpid(child, 0)[1]:
            self.failures.append(f"a forked child ended with status {status} on {problems}")
        self.events["forks"] += 1

    def run(self, rounds: int) -> None:
        """Each round has one kind of damage and one fork, and interrupts the main thread for as long as it lasts."""
        total, workers = len(self.waiting), [threading.Thread(target=self.work, daemon=True) for _ in range(THREADS)]
        signal.signal(signal.SIGINT, self.on_signal)
        for worker in workers:
            worker.start()
        with suppress(IndexError):
            for turn in range(rounds):
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                self.events[f"cache {damage(self.folder, turn, self.draw)}"] += 1
                self.fork([self.waiting[0], self.waiting[min(len(self.waiting) - 1, 200)]])
                self.samples.append(usage())
                with suppress(OSError):  # standard error may be a file, and as full as the cache
                    os.write(2, f"{total - len(self.waiting)} problems: {self.samples[-1]}\n".encode())
                while len(self.waiting) > total * (rounds - 1 - turn) // rounds:
                    self.interrupt(self.waiting.popleft())
        for worker in workers:
            worker.join()
        faulthandler.cancel_dump_traceback_later()
        damage(self.folder, 0, self.draw)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=20_000)
    parser.add_argument("--batches", type=int, default=60, help="batch sizes of each drawn problem")
    parser.add_argument("--capacity", type=int, default=128, help="the cache_capacity setting")
    parser.add_argument("--rounds", type=int, default=100, help="forks, and changes to the cache folder")
    parser.add_argument("--allow-growth", action="store_true", help="for a run too short to fill the caches")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    with tempfile.TemporaryDirectory(prefix="dnnjit-soak-") as home:
        dj.config(cache_dir=home, cache_capacity=options.capacity, threads=2)
        soak = Soak(problems(options.problems, options.batches, options.seed), Path(home, "kernels"), options.seed)
        # Python drops an exception that is raised in a finalizer. For a Ctrl-C, that is no fault of ours.
        sys.unraisablehook = lambda dropped: (
            dropped.exc_type is KeyboardInterrupt or soak.failures.append(f"in a finalizer: {dropped.exc_value!r}")
        )
        soak.run(options.rounds)

    print(f"{options.problems} problems in {time.process_time():.0f} s of CPU; {dj.cache_info()}")
    print(", ".join(f"{name}: {count}" for name, count in sorted(soak.events.items())))
    for name, allowed in ALLOWED_GROWTH.items():
        fifths = [int(np.median(part)) for part in np.array_split([sample[name] for sample in soak.samples], 5)]
        print(f"{name}, in each fifth of the run: {', '.join(map(str, fifths))}")
        if fifths[-1] > fifths[2] + allowed and not options.allow_growth:
            soak.failures.append(f"{name} did not level off")
    print(*soak.failures[:20], f"failures: {len(soak.failures)}", sep="\n")
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main())
