"""Traces a function with its captured state under watch, and writes the guard for later calls."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from dnnjit.core import system
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.captures.proxies import Proxy, unwrapped
from dnnjit.frontends.tracing.captures.survey import NUMPY_ARRAYS, PLAIN, Survey
from dnnjit.frontends.tracing.captures.temporaries import temporaries
from dnnjit.frontends.tracing.captures.usage import Snapshot, Usage, untraceable
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.frontends.tracing.trees import Outline
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.storage import arrays

PATIENCE = 30  # seconds: a longer wait for another thread's trace may mean that it is waiting for this one

Guard = Callable[[], list[Any] | None]  # gives the captured arrays of a call, or None where the trace no longer holds

_locks = [threading.RLock()]
system.at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


@contextmanager
def turn() -> Iterator[bool]:
    """Only one thread at a time has proxies in the user's objects, where they fail every guard. Is it this one?"""
    is_ours = (lock := _locks[-1]).acquire(timeout=PATIENCE)
    try:
        yield is_ours
    finally:
        if is_ours:
            lock.release()


def _same(a: object, b: object) -> bool:
    """The text of a number tells 0.0 from -0.0, and matches a NaN."""
    return type(a) is type(b) and repr(a) == repr(b)


def _whereabouts(tensor: Any) -> Hashable:
    """An assignment to `data` changes these, and leaves the tensor the same object."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _holds_tracer(value: object) -> bool:
    with suppress(InvalidArguments):  # it is nested too deep to be a result
        return bool(trees.leaves_of(value, lambda given: isinstance(given, Tracer)))
    return False


def _tensor_watch(usage: Usage) -> AbstractContextManager[object]:
    from dnnjit.frontends.tracing.captures.tensors import TensorWatch  # it imports torch

    return TensorWatch(usage)


class _Watch:
    """One run of the function. The guard is Python source with a line for each condition, which is the quickest."""

    def __init__(self, function: Callable[..., object], survey: Survey, with_proxies: bool) -> None:
        self.function, self.survey, self.recording = function, survey, Recording()
        self.usage = Usage(self.recording, survey.arrays)
        own = {key: array for key, array in survey.arrays.items() if type(array) in NUMPY_ARRAYS}
        self._proxies = {key: Proxy.of(self.usage, array) for key, array in own.items() if with_proxies}
        self._unwatched, self._bases = set(own), {id(arrays.base_of(array)) for array in own.values()}
        self._unnamed: list[Snapshot] = []  # of the arrays that operations took, and that no place explains
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []
        for owner, key, value, is_attribute in survey.places.values():
            now = f"{{0}}.{key}" if is_attribute else "{0}[{1}]"
            otherwise = f" or {{3}}({now}, {{2}})" if issubclass(type(value), PLAIN) else ""
            self._require(f"{now} is {{2}}{otherwise}", owner, key, value, _same)
        for container in survey.sized.values():
            self._require("len({}) == {}", container, len(container))
        for table in survey.tables.values():
            self._require("{} == {}", table, copy(table))

    def _named(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _require(self, condition: str, *values: object) -> None:
        self._lines.append(f"if not ({condition.format(*map(self._named, values))}): return None")

    def _with_proxies(self, value: Any) -> Any:
        """What the function finds in place of a value. A tuple or a partial that holds an array is made again."""
        kind = type(value)
        if id(value) in self._proxies:
            self._unwatched.discard(id(value))
            return self._proxies[id(value)]
        if kind not in (tuple, partial) and not (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return value
        old = (value.func, value.args) if kind is partial else value
        new: Any = [self._with_proxies(part) for part in old]
        if all(a is b for a, b in zip(old, new)):
            return value
        if kind is partial:
            return partial(new[0], *new[1], **{key: self._with_proxies(x) for key, x in value.keywords.items()})
        return tuple.__new__(kind, new)

    def _lift(self, given: Any) -> Tracer:
        """In place of `Recording.capture`."""
        is_named, count = type(given) is Proxy, len(self.recording.captured)
        if is_named and isinstance(given := given.lifted(self.usage), Tracer):
            return self.recording.lift(given)
        tracer = self.recording.capture(given)
        is_new = len(self.recording.captured) > count and type(given) is np.ndarray
        if is_new and id(arrays.base_of(given)) not in self._bases:
            self._unnamed.append(Snapshot(given))
        return tracer

    def _watched(self, *arguments: object, **keywords: object) -> Any:
        function, places = self._with_proxies(self.function), self.survey.places.values()
        shown = [self._with_proxies(place.value) for place in places]
        for key in self._unwatched:  # nothing will tell what NumPy does with these
            self.usage.read(key)
        has_tensors = any(map(arrays.is_tensor, self.survey.arrays.values()))
        lost = []
        try:
            for place, new in zip(places, shown):
                if new is not place.value:
                    place.put(new)
            with _tensor_watch(self.usage) if has_tensors else nullcontext():
                result = function(*arguments, **keywords)
        finally:
            for place, new in zip(places, shown):
                if (now := place.get()) is not new and _holds_tracer(now):
                    lost.append(place)
                own = place.value if now is new or (lost and lost[-1] is place) else unwrapped(now)
                if own is not now:
                    place.put(own)
        if lost:
            raise InvalidArguments(
                "compile: fn assigned a traced value to a captured variable, attribute or item, which later calls "
                "would not do; return it, or write into the array in place, as in w[...] = value or w -= step"
            )
        return result

    def traced(self, outline: Outline, leaves: Sequence[object]) -> tuple[Recording, Guard, list[Any]]:
        self.recording.capturer = self._lift
        try:
            self.recording.run(self._watched, outline, leaves)
        finally:
            self.recording.capturer = None
            written = [each for each in self.usage.snapshots.values() if not each.holds()]
            for each in reversed(written):
                each.restore()
        if written:
            raise untraceable("a write by NumPy or PyTorch")
        if not all(each.holds() for each in self._unnamed):
            raise Unimplemented(
                "compile: fn changed an array with NumPy after giving it to an operation, which runs only once fn has "
                "returned; give each operation an array of its own"
            )
        self._unnamed.clear()
        return self.recording, *self._guard()

    def _guard(self) -> tuple[Guard, list[Any]]:
        """With the captured arrays for this first call."""
        recording, captured = self.recording, self.recording.captured
        tensors = {key: each for key, each in self.survey.arrays.items() if arrays.storage_id(each)}
        viewed = {arrays.storage_id(array) for array in captured if id(array) not in tensors}
        for key, tensor in tensors.items():
            if key in self.usage.snapshots or arrays.storage_id(tensor) in viewed:
                self._require("{}({}) == {}", _whereabouts, tensor, _whereabouts(tensor))
        for snapshot in self.usage.snapshots.values():
            self._require("{}()", snapshot.holds)
        first_number = len(recording.slots) - len(captured)
        exposed = {number - first_number for number in (*recording.written, *recording.results)}
        unnamed = [
            number
            for number, array in enumerate(captured)
            if id(array) not in self.survey.arrays
            and not (type(array) is np.ndarray and id(arrays.base_of(array)) in self._bases)
        ]
        fresh = list(temporaries(captured, unnamed, exposed))
        self._lines.append(f"captured = {self._named(captured)}{'.copy()' if fresh else ''}")
        for numbers, anew in fresh:
            self._lines.append(f"{''.join(f'captured[{n}], ' for n in numbers)}= {self._named(anew)}()")
        body = "".join(f"  {line}\n" for line in (*self._lines, "return captured"))
        exec(f"def guard():\n try:\n{body} except Exception:\n  return None", namespace := dict(self._constants))
        return namespace.pop("guard"), captured  # it is taken out so that no cycle keeps the constants alive


def record(
    function: Callable[..., object], outline: Outline, leaves: Sequence[object]
) -> tuple[Recording, Guard, list[Any]]:
    """The trace, its guard, and the captured arrays for this call."""
    roots = [function, *trees.constants(outline)]
    if not ((survey := Survey(roots, {})).has_code or survey.arrays):
        recording = Recording(function, outline, leaves)
        return recording, recording.captured.copy, recording.captured
    with turn() as is_ours:
        survey = Survey.complete(roots)
        if is_ours and any(type(array) in NUMPY_ARRAYS for array in survey.arrays.values()):
            try:
                return _Watch(function, survey, with_proxies=True).traced(outline, leaves)
            except TypeError:  # compiled code, such as torch.from_numpy, takes no proxy
                survey = Survey.complete(roots)
    return _Watch(function, survey, with_proxies=False).traced(outline, leaves)
