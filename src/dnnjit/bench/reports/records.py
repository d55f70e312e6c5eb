"""One flat record for each case, written as CSV or JSON."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from dnnjit.bench.outcome import Outcome, summary
from dnnjit.bench.reports.roofline import share
from dnnjit.frontends.limits import Limits, describe

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str) -> str:
    """Text from a batch file, with its control characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


@dataclass(frozen=True)
class RunResults:
    outcomes: Sequence[Outcome]
    peers: Sequence[str] = ()
    limits: Limits | None = None  # measured where the run was timed

    def record(self, outcome: Outcome) -> dict[str, Any]:
        case, measured = outcome.case, outcome.measurement
        record: dict[str, object] = {
            "driver": case.driver,
            "name": case.problem.name,
            "problem": case.problem.text,
            "command": f"dnnjit bench {case}",
            "status": outcome.status.value,
            "reason": outcome.reason,
        }
        if measured and self.limits:
            record["ms"] = measured.seconds * 1e3
            record["mean_ms"] = measured.ours.timing.mean * 1e3
            record["first_call_ms"] = measured.first_call * 1e3
            record["gflops"] = measured.flops / measured.seconds / 1e9
            record["gbytes_per_s"] = measured.bytes_moved / measured.seconds / 1e9
            record["roofline_share"] = share(measured, self.limits)
            record["machine_busy"] = measured.busy
            for peer, entry in measured.peers.items():
                record[f"{peer}_impl"], record[f"{peer}_ms"] = entry.form, entry.timing.best * 1e3
                record[f"{peer}_speed_up"] = measured.speed_up(peer)
        return record

    def timed(self) -> list[dict[str, Any]]:
        return [self.record(outcome) for outcome in self.outcomes if outcome.measurement]

    def speed_ups(self, peer: str) -> tuple[float, float] | None:
        """The geometric mean and the worst, over the cases that the peer ran."""
        ratios = [record[key] for record in self.timed() if (key := f"{peer}_speed_up") in record]
        return (geometric_mean(ratios), min(ratios)) if ratios else None


def _cell(value: object) -> object:
    """A leading quote keeps a spreadsheet from reading text as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(FORMULA_STARTS) + printable(value)


def write_csv(results: RunResults, path: Path) -> None:
    records = [results.record(outcome) for outcome in results.outcomes]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)))
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in record.items()} for record in records)


def write_json(results: RunResults, path: Path) -> None:
    document = {
        "machine": describe(),
        "limits": asdict(results.limits) if results.limits else None,
        "summary": summary(results.outcomes),
        "cases": [results.record(outcome) for outcome in results.outcomes],
    }
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
