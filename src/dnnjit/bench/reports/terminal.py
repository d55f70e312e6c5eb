"""Progress, the table of a race and the description of the machine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from dnnjit.bench.outcome import Outcome
from dnnjit.bench.reports.records import RunResults, printable
from dnnjit.frontends.limits import Limits

UNLIMITED_WIDTH = 10_000


def _print(table: Table) -> None:
    """Cells are plain text, never markup. Into a file or a pipe, nothing is wrapped."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else UNLIMITED_WIDTH
    console.print(table)


def with_progress(outcomes: Iterable[Outcome], total: int, title: str = "cases") -> Iterator[Outcome]:
    """Passes the outcomes on, under a bar where standard error is a terminal."""
    console = Console(stderr=True, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    settings: dict[str, Any] = {"transient": True, "auto_refresh": False, "redirect_stdout": Console().is_terminal}
    with Progress(*columns, console=console, disable=not console.is_terminal, **settings) as progress:
        task, drawn = progress.add_task(title, total=total), progress.get_time()
        progress.refresh()
        for outcome in outcomes:
            progress.advance(task)
            if progress.get_time() - drawn > 0.1:  # drawn here, since a drawing thread would disturb the timings
                progress.refresh()
                drawn = progress.get_time()
            yield outcome


def status_line(index: int, outcome: Outcome) -> str:
    reason = f" ({outcome.reason})" if outcome.reason else ""
    return printable(f"{index}:{outcome.status.name}{reason} __REPRO: {outcome.case}")


def _shared_flags(results: RunResults) -> list[str]:
    first, *others = (outcome.case.words()[:-1] for outcome in results.outcomes if outcome.measurement)
    return [word for word in first if all(word in other for other in others)]


def labels(results: RunResults) -> list[str]:
    """For each timed case, its problem and the flags that set it apart from the others."""
    shared = _shared_flags(results)
    words = [outcome.case.words() for outcome in results.outcomes if outcome.measurement]
    return [printable(" ".join(word for word in case if word not in shared)) for case in words]


def _figure(record: Mapping[str, object], key: str, form: str) -> str:
    return form.format(record[key]) if record.get(key) else "-"


def race_rows(results: RunResults) -> list[list[str]]:
    """The headings, and then a row for each timed case."""
    columns = [("ms", "ms", "{:.4g}"), ("GFLOP/s", "gflops", "{:.1f}"), ("GB/s", "gbytes_per_s", "{:.1f}")]
    columns.append(("roofline", "roofline_share", "{:.0%}"))
    for peer in results.peers:
        columns += [(f"{peer} ms", f"{peer}_ms", "{:.4g}"), ("speed-up", f"{peer}_speed_up", "{:.2f}x")]
    rows = [[printable(" ".join(_shared_flags(results))), *(heading for heading, _, _ in columns)]]
    for label, record in zip(labels(results), results.timed()):
        rows.append([label, *(_figure(record, key, form) for _, key, form in columns)])
    return rows


def verdicts(results: RunResults) -> Iterator[str]:
    for peer in results.peers:
        if ratios := results.speed_ups(peer):
            yield "speed-up over {}: geometric mean {:.2f}x, worst {:.2f}x".format(peer, *ratios)
        else:
            yield f"{peer} ran none of these cases"
    if busy := sum(record["machine_busy"] for record in results.timed()):
        yield f"other processes used these cores during {busy} of the cases, so those timings are not to be trusted"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    return table


def print_race(results: RunResults) -> None:
    headings, *rows = race_rows(results)
    _print(_table(headings, rows))
    for line in verdicts(results):
        print(line)


def print_machine(description: dict[str, str], limits: Limits) -> None:
    facts = Table.grid(padding=(0, 2))
    for row in (description | {"FMA peak": f"{limits.flops / 1e9:.1f} GFLOP/s in f32"}).items():
        facts.add_row(*row)
    _print(facts)
    rates = [(level.level, f"{level.read / 1e9:.1f}", f"{level.copy / 1e9:.1f}") for level in limits.bandwidths]
    _print(_table(("data in", "read GB/s", "copy GB/s"), rates))
