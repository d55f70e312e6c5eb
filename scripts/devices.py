"""Runs every driver's smoke file on a device, and a sample of the ci files of those that have none.

Exits with 1 where a case did not pass, and oneDNN does not call it invalid.
"""

import argparse
import os
import sys
from pathlib import Path

import dnnjit as dj
from dnnjit.bench import selection
from dnnjit.bench.drivers import DRIVERS
from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import FAILURES, summary
from dnnjit.bench.reports.terminal import status_line
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import run_cases
from dnnjit.cli import guarded

ROOT = Path(__file__).resolve().parents[1]
CI_SAMPLE = 12


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("engine", choices=("opencl", "sycl", "cuda"))
    option("drivers", nargs="*", help="default: all but brgemm, which is the CPU's alone")
    option("--inputs", type=Path, default=ROOT.parent / "shared/benchdnn", help="benchdnn's input files")
    option("--sample", type=int, help="run no more than so many cases of a file")
    option("--jobs", type=int, default=0, help="processes (default: one a core)")
    options = parser.parse_args()
    if not options.inputs.is_dir():
        raise UsageError(f"there are no test files in {options.inputs}")
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL would compile each kernel twice
    print(dj.Engine(options.engine).name)
    failures = 0
    for driver in options.drivers or [name for name in DRIVERS if name != "brgemm"]:
        smoke = sorted(options.inputs.glob(f"{driver}/test_*_smoke"))
        for path in smoke or sorted(options.inputs.glob(f"{driver}/test_*_ci")):
            cases = parse([f"--{driver}", f"--engine={options.engine}", f"--batch={path}"])
            count = options.sample or (len(cases) if smoke else CI_SAMPLE)
            outcomes = list(run_cases(selection.sample(cases, count, 0), Trial(), options.jobs))
            for index, outcome in enumerate(outcomes):
                if outcome.status in FAILURES:
                    failures += 1
                    print(status_line(index, outcome))
            print(path.name, summary(outcomes), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(guarded(main))
