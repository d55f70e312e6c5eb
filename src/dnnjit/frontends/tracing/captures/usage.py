"""Which captured arrays Python reads during one trace, and which the graph has written by then."""

from typing import Any

import numpy as np

from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.ir.blocked import physical
from dnnjit.storage import arrays
from dnnjit.storage.arguments import overlap
from dnnjit.storage.memory import Memory


def _memory(given: Any) -> Any:
    given = given._leaves[1] if type(given) is Memory else given.detach() if arrays.is_tensor(given) else given
    return arrays.located(given)


def _in_memory_order(given: object) -> np.ndarray:
    array = given if type(given) is np.ndarray else np.asarray(_memory(given))
    return array.T if array.flags.f_contiguous else array


class Snapshot:
    """An array with the bytes that it has now."""

    def __init__(self, array: object) -> None:
        self.array, self._bytes = array, _in_memory_order(array).tobytes()

    def holds(self) -> bool:
        now = _in_memory_order(self.array)
        if now.nbytes < 4096 or now.dtype.hasobject or not now.flags.c_contiguous:
            return now.tobytes() == self._bytes
        return now.nbytes == len(self._bytes) and self._bytes.startswith(now.reshape(-1).view(np.uint8).data)

    def restore(self) -> None:
        if (now := _in_memory_order(self.array)).flags.writeable and not now.dtype.hasobject:
            now[...] = np.frombuffer(self._bytes, now.dtype).reshape(now.shape)


class Usage:
    def __init__(self, recording: Recording, captured: dict[int, Any]) -> None:
        self.recording, self.captured = recording, captured  # the arrays are listed by their ids
        self.snapshots: dict[int, Snapshot] = {}  # the trace holds only while these arrays keep their values

    @property
    def is_tracing(self) -> bool:
        """It is not on another thread, or once the function has returned."""
        return bool(getattr(dispatch.recorder(), "lift", None) == self.recording.lift)

    def is_written(self, array: object) -> bool:
        """Whether the graph has written its memory by now, so that Python would see old values."""
        if not (recording := self.recording).overwritten:
            return False
        slots = zip(reversed(recording.slots), reversed(recording.captured))
        written = (given for view, given in slots if physical(view).buffer in recording.overwritten)
        with dispatch.unrecorded():  # so that a look at a tensor's address does not count as a read
            return any(overlap(_memory(array), _memory(given)) for given in written)

    def read(self, key: int) -> None:
        if key not in self.snapshots:
            self.snapshots[key] = Snapshot(self.captured[key])


def untraceable(name: str) -> Unimplemented:
    return Unimplemented(
        f"compile: {name} cannot be traced, and would work on a captured array only once and not on each call; use "
        "dnnjit's operations with out=, or Python's operators on dj.traced(array)"
    )
