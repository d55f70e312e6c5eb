"""Runs oneDNN's smoke and ci files for every driver, and writes the table of counts.

Exits with 1 where a case gives wrong values, or where a forward f32 case does not pass.
"""

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dnnjit.api.machine import describe
from dnnjit.bench.drivers import DRIVERS
from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import FAILURES, Outcome, Status
from dnnjit.bench.reports import markdown
from dnnjit.bench.reports.terminal import status_line, with_progress
from dnnjit.bench.selection import meets
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import run_cases
from dnnjit.cli import guarded

ROOT = Path(__file__).resolve().parents[1]
SLICE = ("fwd", "f32")
WRONG = (Status.FAILED, Status.INVALID_ARGUMENTS)
HEADINGS = ("file", "cases", "run", "passed", "invalid", "unimplemented", "failed")
PAGE = """# Conformance

oneDNN's own test files, checked against float64 oracles by `make conformance`; [bench.md](bench.md) gives the rules.
*Invalid* cases are those that oneDNN itself refuses. *Failed* ones gave wrong values or an error.

{sampling}

{machine}

## Forward, f32, in every layout

{narrow}

## All cases

{whole}
"""


class Suite:
    """The cases of one file. Each is run once, whichever table asks for it."""

    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        self.path, self.options = path, options
        self.cases = parse([f"--{path.parent.name}", f"--batch={path}"])
        self.outcomes: dict[int, Outcome] = {}

    def _run(self, indices: Sequence[int]) -> float:
        """Returns the seconds that each new case took."""
        new, start = sorted(set(indices) - set(self.outcomes)), time.perf_counter()
        running = run_cases([self.cases[index] for index in new], Trial())
        for index, outcome in zip(new, with_progress(running, len(new), self.path.name), strict=True):
            self.outcomes[index] = outcome
            if outcome.status in WRONG:
                print(status_line(index, outcome), flush=True)
        return (time.perf_counter() - start) / max(len(new), 1)

    def row(self, filters: Sequence[str], most: int | None = None) -> tuple[list[object], Counter[Status]]:
        """Runs all the cases that meet the filters, or two samples of them where all would take too long."""
        indices = [index for index, case in enumerate(self.cases) if meets(case, filters)]
        random.Random(self.options.seed).shuffle(indices)
        size = self.options.sample
        if most is None and self._run(indices[:size]) * len(indices) > 60 * self.options.minutes:
            most = 2 * size
        chosen = indices[:most]
        self._run(chosen)
        counts = Counter(self.outcomes[index].status for index in chosen)
        run = "all" if len(chosen) == len(indices) else f"{len(chosen)} sampled"
        figures = [counts[status] for status in (Status.PASSED, Status.SKIPPED, Status.UNIMPLEMENTED)]
        return [self.path.name, len(indices), run, *figures, sum(counts[status] for status in WRONG)], counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drivers", nargs="*", default=list(DRIVERS), metavar="DRIVER")
    parser.add_argument("--inputs", type=Path, default=ROOT.parent / "shared/benchdnn", help="benchdnn's input files")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/conformance.md")
    parser.add_argument("--minutes", type=float, default=15, help="sample a file that would take longer")
    parser.add_argument("--sample", type=int, default=3000, help="the size of each of the two samples")
    parser.add_argument("--rest", type=int, help="run only so many of each file's cases for the table of all types")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 16), help="default: a fresh one")
    options = parser.parse_args()
    patterns = [f"{driver}/test_*_{kind}" for driver in options.drivers for kind in ("smoke", "ci")]
    paths = [path for pattern in patterns for path in sorted(options.inputs.glob(pattern))]
    if not paths:
        raise UsageError(f"no test files for {', '.join(options.drivers)} under {options.inputs}")
    narrow, whole, failures = [], [], 0
    for path in paths:
        suite = Suite(path, options)
        (narrow_row, narrow_counts), (whole_row, whole_counts) = suite.row(SLICE), suite.row((), options.rest)
        narrow += [narrow_row] if narrow_counts else []
        whole.append(whole_row)
        failures += sum(narrow_counts[status] for status in FAILURES) + sum(whole_counts[status] for status in WRONG)
        print(", ".join(f"{heading} {cell}" for heading, cell in zip(HEADINGS, whole_row)), flush=True)
    sampling = (
        f"A file that would take over {options.minutes:g} minutes is run on two disjoint samples "
        f"of {options.sample} cases (seed {options.seed})."
        + (f" The second table is a sample of {options.rest} from each file (`--rest`)." if options.rest else "")
    )
    tables = {"narrow": markdown.table([HEADINGS, *narrow]), "whole": markdown.table([HEADINGS, *whole])}
    page = PAGE.format(sampling=sampling, machine=markdown.machine(describe()), **tables)
    options.output.write_text(page, encoding="utf-8")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(guarded(main))
