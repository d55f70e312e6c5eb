"""The options of `dnnjit bench` that hold for a whole run, and the run itself."""

import argparse
import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path

from dnnjit.bench import drawing, replay, selection
from dnnjit.bench.drivers import DRIVERS
from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import FAILURES, Outcome, Status, summary
from dnnjit.bench.peers import PEERS, implementation
from dnnjit.bench.reports import template, terminal
from dnnjit.bench.reports.records import RunResults, printable, write_csv, write_json
from dnnjit.bench.syntax import values
from dnnjit.bench.syntax.cases import Case, parse
from dnnjit.bench.timing import Budget
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import run_cases
from dnnjit.frontends.limits import measure_limits

DEFAULT_PLOT = "dnnjit-bench.png"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
COLD = ("none", "all")
MAX_JOBS = 1024
MAX_RANDOM = 100_000


def _typed(parser: values.Parser) -> values.Parser:
    """Lets argparse show the parser's own message."""

    def convert(text: str) -> object:
        try:
            return parser(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(printable(str(error))) from None

    return convert


def _names(known: Iterable[str]) -> values.Parser:
    return _typed(lambda text: tuple(dict.fromkeys(map(values.one_of(known), text.split(",")))))


def _positive(text: str) -> int:
    if not (number := values.natural(text)):
        raise ValueError("it must be at least 1")
    return number


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] --DRIVER [flags] PROBLEM... [--batch=FILE]"
    parser.epilog = f"Drivers: {', '.join(DRIVERS)}. Example: dnnjit bench --matmul --dt=f32,bf16 64x96:96x32"
    option, positive = parser.add_argument, _typed(_positive)
    option("--mode", type=_typed(values.one_of("c p cp l")), default="c", help="C checks, P times, CP both, L lists")
    option("--vs", type=_names(PEERS), default=(), metavar="PEERS", help=f"compare with any of {','.join(PEERS)}")
    option("--only", type=_names(selection.FILTERS), default=(), help="keep cases that are all of, say, fwd,f32,plain")
    option("--replay", metavar="LOG", help="run the cases of a verbose log; - reads standard input")
    option("--random", type=positive, default=0, metavar="N", help="add N random problems of every primitive")
    option("--sample", type=positive, metavar="N", help="run N cases chosen at random")
    option("--seed", type=_typed(values.natural), default=0, help="the seed of --random and --sample")
    option("--jobs", type=positive, default=0, metavar="N", help="processes for checking (default: one a core)")
    option("--subject", choices=("dnnjit", *PEERS), default="dnnjit", help="the library to check")
    option("--max-ms-per-prb", type=positive, default=250, metavar="MS", help="time each library for this long")
    option("--fix-times-per-prb", type=_typed(values.natural), default=0, metavar="N", help="or for this many calls")
    option("--cold-cache", choices=COLD, default="none", help="all empties the caches before each timed call")
    option("--perf-template", type=_typed(template.parse), metavar="TEXT", help="def, csv or text with %%tokens%%")
    option("--csv", type=Path, metavar="FILE", help="write a row for each case")
    option("--json", type=Path, metavar="FILE", help="write the machine and a record for each case")
    option("--plot", metavar="FILE", help=f"draw the timings (default with --vs: {DEFAULT_PLOT}; empty for none)")
    option("-v", "--verbose", type=int, default=0, metavar="N", help="1 also prints the cases that pass")


def _plot_path(options: argparse.Namespace, trial: Trial) -> Path | None:
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if not options.plot:
        return Path(DEFAULT_PLOT) if options.plot is None and trial.timed and trial.peers and can_draw else None
    if not can_draw:
        raise UsageError("--plot needs `pip install '.[plot]'`")
    if not trial.timed or not options.plot.endswith(PLOT_SUFFIXES):
        raise UsageError(f"--plot needs --mode=P, and a file name that ends in one of {', '.join(PLOT_SUFFIXES)}")
    return Path(options.plot)


def _cases(options: argparse.Namespace, words: Sequence[str]) -> list[Case]:
    if options.random > MAX_RANDOM:
        raise UsageError(f"--random takes at most {MAX_RANDOM}")
    drawn = [word for number in range(options.random) for word in drawing.problem(options.seed, number)]
    cases = parse([*words, *drawn]) + ([] if options.replay is None else replay.read(options.replay))
    if not cases:
        raise UsageError("no cases; give a driver and a problem, as in `dnnjit bench --matmul 64x96:96x32`")
    cases = [case for case in cases if selection.meets(case, options.only)]
    return selection.sample(cases, options.sample, options.seed) if options.sample else cases


def _outcomes(cases: list[Case], trial: Trial, options: argparse.Namespace) -> list[Outcome]:
    """Runs the cases, and prints the lines of each as it ends."""
    listed = (Outcome(case, Status.LISTED) for case in cases)
    running = listed if options.mode == "l" else run_cases(cases, trial, min(options.jobs, MAX_JOBS))
    outcomes = []
    for index, outcome in enumerate(terminal.with_progress(running, len(cases))):
        outcomes.append(outcome)
        if outcome.status != Status.PASSED or options.verbose:
            print(terminal.status_line(index, outcome), flush=True)
        if outcome.measurement and options.perf_template:
            print(printable(template.render(options.perf_template, index, outcome.case, outcome.measurement)))
    return outcomes


def run(options: argparse.Namespace, words: Sequence[str]) -> int:
    """Runs the cases that `words` describe. Returns 1 where any fails, and else 0."""
    budget = Budget(options.max_ms_per_prb / 1e3, options.fix_times_per_prb, options.cold_cache == "all")
    trial = Trial("c" in options.mode, "p" in options.mode, options.vs, options.subject, budget)
    plot, cases = _plot_path(options, trial), _cases(options, words)
    for path in (options.csv, options.json, plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"cannot write '{path}': it is a folder, or its folder does not exist")
    for library in (trial.subject, *trial.peers):
        implementation(library)  # a missing peer stops the run before it starts
    limits = measure_limits() if trial.timed else None
    results = RunResults(_outcomes(cases, trial, options), trial.peers, limits)
    if limits and results.timed():
        if not options.perf_template:
            terminal.print_race(results)
        if plot:
            from dnnjit.bench.reports.plot import draw

            draw(results, limits, plot)
            print(printable(f"plot: {plot}"))
    for path, write in ((options.csv, write_csv), (options.json, write_json)):
        if path:
            write(results, path)
    print(summary(results.outcomes))
    return int(any(outcome.status in FAILURES for outcome in results.outcomes))
