"""Devices and their queues."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from dnnjit.core.errors import InvalidArguments, named_errors, one_of, shown
from dnnjit.core.pickles import ByState

KINDS = ("cpu", "cuda", "opencl", "sycl")

entered: dict[int, list[object]] = {}  # for each thread, the devices of its `with stream:` blocks. None is the CPU
on_change: list[Callable[[], None]] = []  # called when a thread enters or leaves such a block


def _announce() -> None:
    for listener in on_change:
        listener()


def current_device() -> Any:
    """That of this thread's innermost `with stream:`, or None."""
    return entered.get(threading.get_ident(), [None])[-1] if entered else None


def back_end(kind: str) -> ModuleType:
    from dnnjit.backends.gpu import device  # a process without devices never loads their package

    return device.back_end(kind)


@dataclass(frozen=True)
class Engine(ByState):
    """A device: the "cpu", or one that "opencl", "sycl" or "cuda" reaches. `index` counts those of its kind.

    >>> import dnnjit as dj
    >>> dj.Engine("cpu")
    Engine(kind='cpu', index=0)
    """

    kind: str = "cpu"
    index: int = 0

    def __post_init__(self) -> None:
        one_of("Engine: kind", self.kind, KINDS)
        if self.kind == "cpu" and (not isinstance(self.index, int) or self.index):
            raise InvalidArguments(f"Engine: index is {shown(self.index)}, but there is one CPU engine; use 0")
        if not isinstance(self.index, int) or self.index < 0:
            raise InvalidArguments(f"Engine: index is {shown(self.index)}; use a whole number from 0")
        self._device()

    def _device(self) -> Any:
        with named_errors("Engine"):
            return None if self.kind == "cpu" else back_end(self.kind).open_device(self.index)

    @property
    def name(self) -> str:
        """The device's, as its driver gives it."""
        return "cpu" if self.kind == "cpu" else self._device().name


class Stream:
    """An engine's queue: its default one, or the user's own. A call on a device returns once it is queued.

    Inside `with stream:`, all of this thread's calls run there. Arrays in the host's memory are then copied to the
    device for each call, and back if it writes them. On the CPU, as in oneDNN, a call has finished when it returns.

    >>> import dnnjit as dj
    >>> dj.Stream(dj.Engine()).wait()
    """

    def __init__(self, engine: Engine = Engine(), queue: object = None) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArguments(f"Stream: engine is a {type(engine).__name__}; use an Engine")
        if queue is not None and engine.kind == "cpu":
            raise InvalidArguments("Stream: the CPU has no queue; give the engine that this queue belongs to")
        with named_errors("Stream"):
            self._device = engine._device() if queue is None else back_end(engine.kind).adopt(queue)
        self.engine = engine if queue is None else Engine(engine.kind, self._device.index)

    @property
    def queue(self) -> Any:
        """The driver's own object."""
        return self._device and self._device.queue

    def wait(self) -> None:
        """Return once everything on this stream has finished."""
        if self._device:
            self._device.wait()

    def __enter__(self) -> Self:
        devices = entered.setdefault(threading.get_ident(), [])
        try:
            devices.append(self._device)
            _announce()
        except BaseException:  # Ctrl-C, while another thread compiles
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        devices = entered[threading.get_ident()]
        devices.pop()
        if not devices:
            del entered[threading.get_ident()]
        _announce()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.engine, self.queue) == (other.engine, other.queue)

    def __hash__(self) -> int:
        return hash(self.engine)

    def __repr__(self) -> str:
        return f"Stream(engine={self.engine})"
