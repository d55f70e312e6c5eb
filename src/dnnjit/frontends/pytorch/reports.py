"""What became of each graph that the back end was given."""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dnnjit.core.pickles import ByState, Reduced, as_call

MOST_GRAPHS = 4096
LOG = logging.getLogger("dnnjit.torch")


class Fallback(NamedTuple):
    """An operator that runs in PyTorch."""

    operator: str
    reason: str
    is_floating: bool  # whether it reads or writes floating-point tensors

    def __reduce__(self) -> Reduced:
        return as_call("Fallback", *self)


@dataclass
class GraphReport(ByState):
    kind: str  # "inference", "forward" or "backward"
    operators: int = 0  # without views
    regions: int = 0  # native calls
    plans: int = 0  # one for each region and set of sizes
    seconds: float = 0.0  # spent in dnnjit: cutting, tracing, planning and compiling
    fallbacks: Counter[Fallback] = field(default_factory=Counter)

    def note(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            LOG.info("%s runs in PyTorch: %s", fallback.operator, fallback.reason)
        self.fallbacks[fallback] += 1

    def __str__(self) -> str:
        title = f"{self.kind}: {self.operators} operators, {self.regions} native call{'s' * (self.regions != 1)}"
        lines = [f"  in PyTorch: {n} x {each.operator}: {each.reason}" for each, n in self.fallbacks.items()]
        return "\n".join([title, *lines])


@dataclass(frozen=True)
class Report(ByState):
    graphs: tuple[GraphReport, ...]

    @property
    def fallbacks(self) -> list[Fallback]:
        return list(dict.fromkeys(each for graph in self.graphs for each in graph.fallbacks))

    @property
    def seconds(self) -> float:
        return sum(graph.seconds for graph in self.graphs)

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "dnnjit has been given no graph"


GRAPHS: deque[GraphReport] = deque(maxlen=MOST_GRAPHS)
