"""What became of a case, and the counts over a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.timing import Timing


class Status(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    UNIMPLEMENTED = "unimplemented"
    INVALID_ARGUMENTS = "invalid_arguments"
    FAILED = "failed"
    LISTED = "listed"


FAILURES = (Status.UNIMPLEMENTED, Status.INVALID_ARGUMENTS, Status.FAILED)


@dataclass(frozen=True)
class Fastest:
    """One library's fastest form in a race."""

    form: str
    timing: Timing


@dataclass(frozen=True)
class Measurement:
    flops: float
    bytes_read: int
    bytes_written: int
    first_call: float  # seconds, with packing and compilation
    ours: Fastest
    peers: dict[str, Fastest] = field(default_factory=dict)  # those that can run the case
    busy: bool = False  # other processes used the same cores meanwhile

    @property
    def seconds(self) -> float:
        return self.ours.timing.best

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    def speed_up(self, peer: str) -> float | None:
        return self.peers[peer].timing.best / self.seconds if peer in self.peers else None


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    reason: str = ""
    measurement: Measurement | None = None


def summary(outcomes: Iterable[Outcome]) -> str:
    """benchdnn's closing line, in which `failed` counts every case that fails the run."""
    counts = Counter(outcome.status for outcome in outcomes)
    return (
        f"tests:{counts.total()} passed:{counts[Status.PASSED]} skipped:{counts[Status.SKIPPED]} mistrusted:0 "
        f"unimplemented:{counts[Status.UNIMPLEMENTED]} invalid_arguments:{counts[Status.INVALID_ARGUMENTS]} "
        f"failed:{sum(counts[status] for status in FAILURES)} listed:{counts[Status.LISTED]}"
    )
