"""Runs oneDNN's test files in every type, and writes the table of counts.

Each outcome is saved as it comes, so a run that was stopped, or cut short by --minutes, goes on where it left off.
Exits with 1 where a case that was run did not pass, and oneDNN does not call it invalid.
"""

import argparse
import hashlib
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from dnnjit.bench.drivers import DRIVERS
from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import FAILURES, Status
from dnnjit.bench.reports import markdown
from dnnjit.bench.reports.terminal import status_line, with_progress
from dnnjit.bench.selection import FILTERS, meets
from dnnjit.bench.syntax.cases import Case, parse
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import NEIGHBOURS, run_cases
from dnnjit.cli import guarded
from dnnjit.frontends.limits import describe

ROOT = Path(__file__).resolve().parents[1]
FURTHER_FILES = {"matmul": ("test_matmul_fp8", "test_matmul_fp4", "harness_matmul_decompression")}
DIRECTIONS = {"fwd": "Forward", "bwd": "Backward"}
HEADINGS = ("file", "cases", "run", "passed", "invalid", "unimplemented", "failed")
PAGE = """# Conformance

oneDNN's own test files, in every type and layout, checked against float64 oracles by `make conformance`;
[bench.md](bench.md) gives the rules. *Invalid* cases are those that oneDNN itself refuses. *Failed* ones gave wrong
values or an error.

Where a file was not run whole, the cases are first a set that has every problem and every value of every flag, and then
runs of {neighbours} neighbours in a random order.

{machine}
"""


def in_order(cases: Sequence[Case], indices: Sequence[int], seed: int) -> list[int]:
    """An order of which any start is a useful sample. Neighbours stay together, since they share kernels."""
    shuffler, seen, first = random.Random(seed), set(), []
    for index in shuffler.sample(indices, len(indices)):
        traits = {cases[index].problem.text, *((flag, choice.text) for flag, choice in cases[index].chosen.items())}
        if not traits <= seen:
            seen |= traits
            first.append(index)
    runs = [indices[start : start + NEIGHBOURS] for start in range(0, len(indices), NEIGHBOURS)]
    shuffler.shuffle(runs)
    return list(dict.fromkeys([*first, *(index for run in runs for index in run)]))


class Suite:
    """The cases of one file, and the log of their outcomes: a line for each, with its number and its status."""

    def __init__(self, path: Path, state: Path, *flags: str) -> None:
        self.name, self.log = path.name, state / path.name
        self.cases = parse([f"--{path.parent.name}", *flags, f"--batch={path}"])
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        self.statuses = {int(index): Status(status) for index, status in map(str.split, lines)}

    def run(self, options: argparse.Namespace) -> None:
        """The cases that have no outcome yet, after those that failed."""
        wanted = [index for index, case in enumerate(self.cases) if meets(case, options.only)]
        chosen = in_order(self.cases, wanted, options.seed)[: options.sample]
        todo = [index for index in chosen if self.statuses.get(index) in FAILURES]
        todo += [index for index in chosen if index not in self.statuses]
        deadline = time.monotonic() + 60 * options.minutes
        running = run_cases([self.cases[index] for index in todo], Trial(), options.jobs)
        with self.log.open("a", buffering=1) as log, closing(running):
            for index, outcome in zip(todo, with_progress(running, len(todo), self.name)):
                self.statuses[index] = outcome.status
                log.write(f"{index} {outcome.status}\n")
                if outcome.status in FAILURES:
                    print(status_line(index, outcome), flush=True)
                if time.monotonic() > deadline:
                    break

    def row(self, filters: Sequence[str]) -> list[object]:
        indices = [index for index, case in enumerate(self.cases) if meets(case, filters)]
        counts = Counter(self.statuses[index] for index in indices if index in self.statuses)
        figures = [counts[status] for status in (Status.PASSED, Status.SKIPPED, Status.UNIMPLEMENTED)]
        wrong = counts[Status.FAILED] + counts[Status.INVALID_ARGUMENTS]
        return [self.name, len(indices), "all" if counts.total() == len(indices) else counts.total(), *figures, wrong]


def files(inputs: Path) -> list[Path]:
    patterns = [
        f"{driver}/{name}"
        for driver in DRIVERS
        for name in ("test_*_smoke", "test_*_ci", *FURTHER_FILES.get(driver, ()))
    ]
    return [path for pattern in patterns for path in sorted(inputs.glob(pattern))]


def state_for_source() -> Path:
    """Outcomes hold only for the code that gave them."""
    source = b"".join(path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py")))
    return ROOT / "build/conformance" / hashlib.sha256(source).hexdigest()[:12]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("names", nargs="*", metavar="NAME", help="drivers or files to run (default: all)")
    option("--inputs", type=Path, default=ROOT.parent / "shared/benchdnn", help="benchdnn's input files")
    option("--output", type=Path, default=ROOT / "docs/conformance.md", help="the table, of every file's outcomes")
    option("--state", type=Path, help="the folder of outcomes (default: one for each version of the source)")
    option("--only", nargs="+", choices=FILTERS, default=(), metavar="FILTER", help="such as fwd or bf16")
    option("--minutes", type=float, default=15, help="leave a file after so long; 0 only writes the table")
    option("--sample", type=int, help="run no more than so many cases of a file")
    option("--seed", type=int, default=0, help="of the order")
    option("--jobs", type=int, default=0, help="processes (default: one a core)")
    options = parser.parse_args()
    paths = files(options.inputs) if options.inputs.is_dir() else []
    known = {name for path in paths for name in (path.name, path.parent.name)}
    if not paths or not known.issuperset(options.names):
        raise UsageError(
            f"no test files for {', '.join(sorted({*options.names} - known) or DRIVERS)} in {options.inputs}"
        )
    state = options.state or state_for_source()
    state.mkdir(parents=True, exist_ok=True)
    tables, failures = {direction: [HEADINGS] for direction in DIRECTIONS}, 0
    for path in paths:
        suite = Suite(path, state)
        if options.minutes and (not options.names or {path.name, path.parent.name} & {*options.names}):
            suite.run(options)
            print(
                ", ".join(f"{heading} {cell}" for heading, cell in zip(HEADINGS, suite.row(options.only))), flush=True
            )
        failures += sum(status in FAILURES for status in suite.statuses.values())
        for direction, rows in tables.items():
            rows += [row] if (row := suite.row([direction]))[1] else []
    sections = [f"\n## {DIRECTIONS[direction]}\n\n{markdown.table(rows)}\n" for direction, rows in tables.items()]
    page = PAGE.format(neighbours=NEIGHBOURS, machine=markdown.machine(describe()))
    options.output.write_text(page + "".join(sections), encoding="utf-8")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(guarded(main))
