"""Runs every driver's smoke file on a device, and a sample of the ci files of those that have none.

Each outcome is saved as it comes, so a run that was stopped goes on where it left off.
Exits with 1 where a case did not pass, and oneDNN does not call it invalid.
"""

import argparse
import contextlib
import math
import os
import re
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

from conformance import ROOT, Suite, state_for_source

import dnnjit as dj
from dnnjit.bench.drivers import DRIVERS
from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import FAILURES
from dnnjit.cli import guarded

CI_SAMPLE = 12


def files(inputs: Path, drivers: list[str]) -> list[Path]:
    found = []
    for driver in drivers:
        paths = sorted(inputs.glob(f"{driver}/test_*_smoke")) or sorted(inputs.glob(f"{driver}/test_*_ci"))
        if not paths:
            raise UsageError(f"there are no test files for {driver} in {inputs}")
        found += paths
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("engine", help="opencl, sycl or cuda, perhaps with an index: opencl:1")
    option("drivers", nargs="*", help="default: all but brgemm, which is the CPU's alone")
    option("--inputs", type=Path, default=ROOT.parent / "shared/benchdnn", help="benchdnn's input files")
    option("--state", type=Path, help="the folder of outcomes (default: one for each device and version of the source)")
    option("--sample", type=int, help="run no more than so many cases of a file")
    option("--quick", action="store_true", help="opencl: build many kernels to a program, in one process")
    option("--jobs", type=int, default=0, help="processes (default: one a core)")
    options = parser.parse_intermixed_args()
    if not (engine := re.fullmatch(r"(opencl|sycl|cuda)(?::(\d+))?", options.engine)):
        raise UsageError(f"the engine is {options.engine}; use opencl, sycl or cuda")
    if options.quick and (engine[1] != "opencl" or options.sample):
        raise UsageError("--quick is for whole files on opencl")
    paths = files(options.inputs, options.drivers or [name for name in DRIVERS if name != "brgemm"])
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL would compile each kernel twice
    name = dj.Engine(engine[1], int(engine[2] or 0)).name
    state = options.state or state_for_source() / re.sub(r"\W+", "-", f"{options.engine} {name} {options.quick}")
    state.mkdir(parents=True, exist_ok=True)
    print(name, flush=True)
    failures = 0
    for path in paths:
        suite = Suite(path, state, f"--engine={options.engine}")
        sample = options.sample or (None if path.name.endswith("_smoke") else CI_SAMPLE)
        together, jobs = contextlib.nullcontext(), options.jobs
        if options.quick and not sample:
            left = [case for index, case in enumerate(suite.cases) if suite.statuses.get(index) in (None, *FAILURES)]
            together, jobs = import_module("opencl_batches").built_together(left), 1
        with together:
            suite.run(argparse.Namespace(only=(), seed=0, sample=sample, minutes=math.inf, jobs=jobs))
        counts = Counter(suite.statuses.values())
        failures += sum(counts[status] for status in FAILURES)
        tally = ", ".join(f"{status} {count}" for status, count in sorted(counts.items()))
        print(f"{path.name}: cases {len(suite.cases)}, {tally}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(guarded(main))
