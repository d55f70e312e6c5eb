"""Races random problems against oneDNN, at each instruction set with one thread and with all, and draws the result.

Prints Markdown tables. Exits with 1 where a case gives wrong values, or a run misses the goal.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dnnjit.bench.reports import markdown
from dnnjit.core.settings import ISA_CAPS
from dnnjit.machine import host

ROOT = Path(__file__).resolve().parents[1]
CAP, SLOW = 6, 0.95  # a speed-up counts as at most CAP, and a case under SLOW as slower
GOAL_MEAN, GOAL_SLOW = 2, 0.01
MILLISECONDS = 24  # for each library and case
ONEDNN_NAMES = {level: name for name, level in reversed(ISA_CAPS.items()) if name != level}

Record = dict[str, Any]


def speed_up(case: Record) -> float:
    return float(case["onednn_speed_up"])


def mean(cases: Sequence[Record]) -> float:
    return geometric_mean(min(speed_up(case), CAP) for case in cases)


def slow_share(cases: Sequence[Record]) -> float:
    return sum(speed_up(case) < SLOW for case in cases) / len(cases)


@dataclass(frozen=True)
class Run:
    level: str
    threads: int
    cases: list[Record]

    @property
    def raced(self) -> list[Record]:
        """Those that oneDNN implements."""
        return [case for case in self.cases if "onednn_speed_up" in case]

    @property
    def failed(self) -> list[Record]:
        return [case for case in self.cases if case["status"] not in ("passed", "skipped")]

    def row(self) -> list[object]:
        raced = self.raced
        tuned = [case for case in raced if "ref" not in case["onednn_impl"]]
        figures = f"{mean(raced):.2f}x", f"{slow_share(raced):.1%}", len(tuned), f"{mean(tuned):.2f}x"
        return [self.level, self.threads, len(raced), *figures]


def race(level: str, threads: int, options: argparse.Namespace) -> Run:
    """In a process of its own, since oneDNN reads its cap once."""
    path = options.state / f"{level}-{threads}-{options.seed}-{options.count}.json"
    if not (options.resume and path.exists()):
        words = f"--random={options.count} --seed={options.seed} --mode=P --vs=onednn --max-ms-per-prb={MILLISECONDS}"
        caps = {"ONEDNN_MAX_CPU_ISA": ONEDNN_NAMES.get(level, level).upper(), "OMP_NUM_THREADS": str(threads)}
        path.unlink(missing_ok=True)
        command = [sys.executable, "-m", "dnnjit", "bench", *words.split(), "--plot=", f"--json={path}"]
        subprocess.run(command, env=os.environ | caps, stdout=subprocess.DEVNULL, check=False)
    if not path.exists():
        sys.exit(f"the run at {level} with {threads} threads did not finish")
    return Run(level, threads, json.loads(path.read_text(encoding="utf-8"))["cases"])


def draw(run: Run, path: Path) -> None:
    """A row of dots for each primitive, and a bar at its mean."""
    drivers = {case["driver"] for case in run.raced}
    rows = sorted(([case for case in run.raced if case["driver"] == driver] for driver in drivers), key=mean)
    figure, jitter = Figure(figsize=(8, 4.6), layout="constrained"), np.random.default_rng(0)
    axes = figure.subplots()
    for height, cases in enumerate(rows):
        ratios = np.minimum([*map(speed_up, cases)], CAP)
        colours = np.where(ratios < SLOW, "C3", "C0")
        axes.scatter(ratios, height + jitter.uniform(-0.25, 0.25, len(cases)), 9, colours, alpha=0.55, linewidths=0)
        axes.vlines(mean(cases), height - 0.42, height + 0.42, "black", linewidth=2)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 3, CAP], ["0.5x", "1x", "2x", "3x", f"{CAP}x or more"])
    axes.set_yticks(range(len(rows)), [cases[0]["driver"] for cases in rows])
    axes.minorticks_off()
    axes.margins(y=0.02)
    axes.set_title(f"{mean(run.raced):.1f}x oneDNN on {len(run.raced)} random problems", loc="left")
    axes.set_xlabel(f"oneDNN's time over dnnjit's: {run.level}, {run.threads} threads. Bars are geometric means.")
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--levels", nargs="+", default=[level.name for level in reversed(host.levels())])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({host.usable_cpus(), 1}, reverse=True))
    parser.add_argument("--state", type=Path, default=ROOT / "build/survey", help="where each run's records go")
    parser.add_argument("--resume", action="store_true", help="keep the runs that are there")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/speed-up.png", help="of the first run")
    options = parser.parse_args()
    options.state.mkdir(parents=True, exist_ok=True)
    runs = [race(level, threads, options) for level, threads in product(options.levels, options.threads)]
    draw(runs[0], options.plot)
    headings = ["Level", "Threads", "Raced", "Mean", f"Under {SLOW}x", "Not reference code", "Their mean"]
    print(markdown.table([headings, *(run.row() for run in runs)]), end="\n\n")
    worst = sorted((speed_up(c), run.level, run.threads, c["command"]) for run in runs for c in run.raced)[:10]
    rows = [[f"{ratio:.2f}x", level, threads, command] for ratio, level, threads, command in worst]
    print(markdown.table([["Speed-up", "Level", "Threads", "Case"], *rows]))
    for case in (case for run in runs for case in run.failed):
        print(f"{case['status']}: {case['command']}: {case['reason']}")
    return int(any(run.failed or mean(run.raced) < GOAL_MEAN or slow_share(run.raced) > GOAL_SLOW for run in runs))


if __name__ == "__main__":
    sys.exit(main())
