"""Times rivals in alternating bursts, so that a change in the machine's clock or load meets them all alike."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import dnnjit
from dnnjit.machine import host

ROUNDS = 3
OUTCLASSED = 20  # times the quickest rival
SHORTEST_SAMPLE = 2e-4  # seconds; faster calls are timed in groups, since reading the clock costs as much as they do
# How long a library's idle threads keep their cores busy.
SPIN_SECONDS = {"dnnjit": 0.001, "numpy": 0.15, "onnxruntime": 0.15}
USUAL_SPIN_SECONDS = 0.03
COLD_FACTOR = 2  # times the caches' size is read and written to empty them
BUSY_SHARE = 0.25  # of one core, taken by other processes
IDLE_FIELDS = (3, 4)  # idle and iowait, among the counters of a CPU in /proc/stat


@dataclass(frozen=True)
class Budget:
    """For each rival: run for `seconds` in all, or exactly `times` where that is not 0."""

    seconds: float = 0.25
    times: int = 0
    cold: bool = False  # whether the caches are emptied before each call


@dataclass
class Timing:
    """Seconds a call."""

    best: float = math.inf
    worst: float = 0.0
    total: float = 0.0
    calls: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.calls

    def burst(
        self, run: Callable[[], object], seconds: float, calls: float, before: Callable[[], object] | None = None
    ) -> None:
        """Runs until `seconds` or `calls` in all have been spent. `before` precedes each call, and spends them too."""
        end = time.perf_counter() + seconds - self.total
        while self.total < seconds and self.calls < calls and not (before and self.calls and time.perf_counter() > end):
            group = 1 if before else int(min(max(SHORTEST_SAMPLE / self.best, 1), calls - self.calls))
            if before:
                before()
            start = time.perf_counter()
            for _ in range(group):
                run()
            elapsed = max(time.perf_counter() - start, 1e-9)
            self.best, self.worst = min(self.best, elapsed / group), max(self.worst, elapsed / group)
            self.total, self.calls = self.total + elapsed, self.calls + group


def _foreign_seconds() -> float:
    """A counter of the time that other processes spend on this one's cores; constant where Linux does not tell."""
    try:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except OSError:
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    counters = [row[1:9] for row in rows if row[0] in ours]
    ticks = sum(int(count) for row in counters for field, count in enumerate(row) if field not in IDLE_FIELDS)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class LoadWatch:
    """Notices other processes at work. OpenMP peers then stall for milliseconds a call, which flatters their rivals."""

    def __init__(self) -> None:
        self._start, self._foreign = time.perf_counter(), _foreign_seconds()

    def was_busy(self) -> bool:
        elapsed = max(time.perf_counter() - self._start, 0.2)  # the counters move in steps of 10 ms
        return _foreign_seconds() - self._foreign > BUSY_SHARE * elapsed


@cache
def _ballast() -> np.ndarray:
    model = host.model()
    return np.zeros(COLD_FACTOR * (model.l3.size + host.usable_cpus() * model.l2.size) // 4, np.float32)


def empty_caches() -> None:
    """Every core streams through other data. The threads that did so are asleep again when this returns."""
    with dnnjit.Stream():
        dnnjit.eltwise(_ballast(), "abs", out=_ballast())
    time.sleep(SPIN_SECONDS["dnnjit"])


def _is_outclassed(timing: Timing, timings: Sequence[Timing], budget: Budget) -> bool:
    """Whether a rival has overspent its time on calls so slow that more of them would change nothing."""
    return timing.total > 2 * budget.seconds and timing.best > OUTCLASSED * min(other.best for other in timings)


def race(rivals: Sequence[tuple[str, Callable[[], object]]], budget: Budget) -> list[Timing]:
    """A timing for each (library, call), in order."""
    timings, before = [Timing() for _ in rivals], empty_caches if budget.cold else None
    for turn in range(1, ROUNDS + 1):
        for (library, run), timing in zip(rivals, timings):
            if not budget.times and _is_outclassed(timing, timings, budget):
                continue
            if budget.times:
                timing.burst(run, math.inf, math.ceil(budget.times * turn / ROUNDS), before)
            else:
                timing.burst(run, timing.total + budget.seconds / ROUNDS, math.inf, before)
            if len(rivals) > 1:
                time.sleep(SPIN_SECONDS.get(library, USUAL_SPIN_SECONDS))
    return timings
