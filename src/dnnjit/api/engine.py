"""Devices and their queues."""

from dataclasses import dataclass, field

from dnnjit.core.errors import InvalidArguments, Unimplemented, one_of, shown


@dataclass(frozen=True)
class Engine:
    """A device. The CPU is the only one so far.

    >>> import dnnjit as dj
    >>> dj.Engine("cpu")
    Engine(kind='cpu', index=0)
    """

    kind: str = "cpu"
    index: int = 0

    def __post_init__(self) -> None:
        if one_of("Engine: kind", self.kind, ("cpu", "cuda", "opencl", "sycl")) != "cpu":
            raise Unimplemented(f"Engine: there is no {self.kind} engine yet; use 'cpu'")
        if not isinstance(self.index, int) or self.index:
            raise InvalidArguments(f"Engine: index is {shown(self.index)}, but there is one CPU engine; use 0")


@dataclass(frozen=True)
class Stream:
    """An engine's queue. On the CPU, as in oneDNN, a call has finished when it returns.

    >>> import dnnjit as dj
    >>> dj.Stream(dj.Engine()).wait()
    """

    engine: Engine = field(default_factory=Engine)

    def __post_init__(self) -> None:
        if not isinstance(self.engine, Engine):
            raise InvalidArguments(f"Stream: engine is a {type(self.engine).__name__}; use an Engine")

    def wait(self) -> None:
        """Return once everything on this stream has finished."""
