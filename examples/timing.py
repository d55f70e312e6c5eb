"""Times rivals that share the same cores."""

import time
from collections.abc import Callable
from statistics import median

BURST_SECONDS = 0.15
PAUSE_SECONDS = 0.25  # OpenBLAS's and OpenMP's threads spin after their last call, which would slow the next rival


def race(rivals: dict[str, Callable[[], object]], bursts: int) -> str:
    """Each one's median time over alternating bursts, and how many times as fast as the last one the first is."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(bursts):
        for name, call in rivals.items():
            time.sleep(PAUSE_SECONDS)
            call()
            end = time.perf_counter() + BURST_SECONDS
            while (start := time.perf_counter()) < end or not times[name]:
                call()
                times[name].append(time.perf_counter() - start)
    medians = [median(samples) for samples in times.values()]
    columns = "   ".join(f"{name} {1000 * seconds:7.3f} ms" for name, seconds in zip(rivals, medians))
    return f"{columns}   {medians[-1] / medians[0]:5.2f}x"
