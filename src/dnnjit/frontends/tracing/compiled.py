"""A function that is traced once for each signature, and then runs as one native call."""

import pkgutil
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import FunctionType, MethodType
from typing import Any

from dnnjit.compiler.constants import Packed
from dnnjit.compiler.context import Context
from dnnjit.compiler.passes import Folded
from dnnjit.compiler.pipeline import Lowered
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.view import View
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.eager.invocation import Recorded
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.captures.watch import Guard, record, turn
from dnnjit.frontends.tracing.recording import Recording, is_plain_array, is_slot
from dnnjit.frontends.tracing.reports import StepReport, as_dot, as_text, step_reports, step_times
from dnnjit.frontends.tracing.trees import Outline
from dnnjit.jit.llvm import LOCK
from dnnjit.ops.base import Outputs, router
from dnnjit.ops.options import as_flag, as_integer, describe
from dnnjit.storage import arrays
from dnnjit.storage.arguments import view_of_array
from dnnjit.storage.memory import Memory

MOST_TRACES = 128  # of one function; the oldest makes room

_array_types: set[type] = set()  # those met so far: a call with nothing else has no containers to open


@cache
def _positional(count: int) -> Outline:
    """The outline of a call with so many arrays."""
    return trees.flatten(((...,) * count, {}), lambda given: given is ..., [])


@dataclass(frozen=True)
class Traced:
    recording: Recording
    callee: Recorded
    guard: Guard
    watchers: list[weakref.ref[Packed]]  # these end the trace with any of its `Packed` arguments


def _forget(traces: dict[Hashable, Traced], *keys: Hashable) -> None:
    """The memo would keep their weights alive."""
    ended = [traces.pop(key, None) for key in keys]
    dispatch.forget({traced.callee for traced in ended if traced})


class Compiled:
    def __init__(self, function: Callable[..., object], fuse: bool = True) -> None:
        self.function, self.fuse = function, as_flag("compile: fuse", fuse)
        self.name = getattr(function, "__name__", type(function).__name__)
        self._traces: dict[Hashable, Traced] = {}
        self._kinds: set[Hashable] = set()  # the signatures met so far, without their sizes
        self._folded = Folded()
        self._callees: weakref.WeakSet[Recorded] = weakref.WeakSet()  # a trace's guard may lead back to this graph
        weakref.finalize(self, dispatch.forget, self._callees).atexit = False

    def __reduce__(self) -> Reduced:
        if isinstance(self.function, FunctionType):  # as a decorator, this has taken the function's name
            name = f"{self.function.__module__}:{self.function.__qualname__}"
            with suppress(ImportError, AttributeError, ValueError):
                if pkgutil.resolve_name(name) is self:
                    return pkgutil.resolve_name, (name,)
        return as_call(type(self).__name__, self.function, self.fuse)

    def __get__(self, instance: object, owner: object = None) -> Any:
        """A decorated method gets its `self`, as a fixed argument."""
        is_method = isinstance(self.function, FunctionType) and instance is not None
        return MethodType(self, instance) if is_method else self

    def __call__(self, *arguments: object, scratchpad: object = None, **keywords: object) -> Any:
        if (outer := dispatch.recorder()) is not None:  # inside another graph, of which this becomes a part
            captured: list[object] = []
            outline = trees.flatten((arguments, keywords), is_slot, captured)
            if captured:  # else NumPy would compute on them, and only once
                arguments, keywords = trees.unflatten(outline, map(outer.lift, captured))
            return self.function(*arguments, **keywords)
        traced, slots = self._traced(arguments, keywords)
        return self._run(traced, slots, scratchpad)

    def _run(self, traced: Traced, slots: list[object], scratchpad: object = None) -> Any:
        recording = traced.recording
        outputs = None
        if scratchpad is not None and not is_plain_array(scratchpad):
            raise InvalidArguments(f"compile: scratchpad is {describe(scratchpad)}; use an array")
        if recording.written or scratchpad is not None:
            outputs = Outputs((None, [slots[number] for number in recording.written], scratchpad))
        fresh = router.call(traced.callee, outputs, slots)
        found = [*slots, fresh] if len(recording.fresh) == 1 else [*slots, *fresh]
        if recording.outline is trees.LEAF:
            return found[recording.results[0]]
        return trees.unflatten(recording.outline, (found[number] for number in recording.results))

    def _traced(self, arguments: Sequence[object], keywords: dict[str, object]) -> tuple[Traced, list[object]]:
        """The trace for these arguments, and the arrays that its program takes."""
        leaves: list[object] = []
        if keywords or not _array_types.issuperset(map(type, arguments)):
            outline = trees.flatten((arguments, keywords), is_slot, leaves, weak=True)
            _array_types.update(type(leaf) for leaf in leaves)
        else:
            outline, leaves = _positional(len(arguments)), list(arguments)
        key = outline, dispatch.signature(leaves) or _slow_signature(leaves)
        try:
            traced = self._traces.get(key)
        except TypeError as error:
            raise InvalidArguments(
                f"compile: an argument that is not an array must be hashable, since each value is traced anew: {error}"
            ) from None
        if traced is not None and (captured := traced.guard()) is not None:
            return traced, leaves + captured
        if traced is not None:
            with turn():
                if (captured := traced.guard()) is not None:
                    return traced, leaves + captured
                outdated = [other for other, each in self._traces.copy().items() if each.guard() is None]
            with LOCK:
                _forget(self._traces, *outdated)
        return self._trace(outline, leaves, key)

    def _trace(self, outline: Outline, leaves: list[object], key: Hashable) -> tuple[Traced, list[object]]:
        recording, guard, captured = record(self.function, outline, leaves)
        kind = tuple((view.dtype, *(n == 1 for n in view.shape)) for view in recording.slots[: len(leaves)])
        with LOCK:
            # The first sizes get kernels of their own. Once they are seen to change, kernels must serve any.
            callee = recording.callee(self.name, self._folded, self.fuse, kind in self._kinds)
            self._kinds.add(kind)
            if len(self._traces) >= MOST_TRACES:
                _forget(self._traces, next(iter(self._traces)))
            self._callees.add(callee)
            traces = self._traces
            watchers = [weakref.ref(packed, lambda _: _forget(traces, key)) for packed in trees.borrowed(outline)]
            if key in traces:  # another thread has traced it too
                _forget(traces, key)
            traces[key] = traced = Traced(recording, callee, guard, watchers)
        return traced, leaves + captured

    def _latest_arguments(self) -> list[View] | None:
        """Of the latest trace whose arguments were all positional arrays."""
        for key, traced in reversed(list(self._traces.items())):
            count = len(traced.recording.slots) - len(traced.recording.captured)
            if isinstance(key, tuple) and key[0] == _positional(count):
                return list(traced.recording.numbers)[:count]
        return None

    def _lowered(
        self, arguments: Sequence[object], keywords: dict[str, object]
    ) -> tuple[Traced, Lowered, list[object]]:
        traced, slots = self._traced(arguments, keywords)
        with named_errors(self.name), LOCK:
            return traced, traced.callee.lowered(slots, Context.current()), slots

    def steps(self, *arguments: object, **keywords: object) -> list[StepReport]:
        """What a call with these arguments runs, after fusion. This compiles it, and runs nothing."""
        traced, lowered, _ = self._lowered(arguments, keywords)
        return step_reports(traced.recording, lowered)

    def explain(self, *arguments: object, **keywords: object) -> str:
        """`steps` as a table."""
        traced, lowered, _ = self._lowered(arguments, keywords)
        return self._table(traced, step_reports(traced.recording, lowered))

    def dot(self, *arguments: object, **keywords: object) -> str:
        """`steps` as a drawing, in Graphviz's language."""
        return as_dot(self.steps(*arguments, **keywords))

    def profile(self, *arguments: object, repeats: int = 10, **keywords: object) -> str:
        """`explain`, with each step's median time. The graph runs `repeats` times, with all its writes in place."""
        traced, lowered, slots = self._lowered(arguments, keywords)
        with named_errors(self.name), LOCK:
            memory = traced.callee.checked(slots)
            if any(map(arrays.engine_of, memory)):
                raise Unimplemented("profile times the CPU's kernels; for a device's times, set verbose")
            times = step_times(traced.recording, lowered, memory, as_integer("repeats", repeats, 1))
        for number in traced.recording.written:
            arrays.mark_written(slots[number])
        reports = step_reports(traced.recording, lowered)
        return self._table(traced, [report._replace(milliseconds=each) for report, each in zip(reports, times)])

    def _table(self, traced: Traced, reports: Sequence[StepReport]) -> str:
        return as_text(f"{self.name}: {len(traced.recording.nodes)} operations in {len(reports)} steps", reports)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def __str__(self) -> str:
        """`explain` for the arguments that were traced last."""
        for traced in reversed(list(self._traces.values())):
            if lowered := traced.callee.pipeline.latest:
                return self._table(traced, step_reports(traced.recording, lowered))
        return repr(self)

    def scratchpad_size(self, *arguments: object, **keywords: object) -> int:
        """The bytes that `scratchpad=` needs for a call with these arguments, at the present number of threads."""
        traced, lowered, _ = self._lowered(arguments, keywords)
        return lowered.workspace(traced.recording)


def _slow_signature(leaves: Sequence[object]) -> Hashable:
    """For arrays that the native walk has not met yet, or too many for it."""
    views = [view_of_array(leaf)[0] for leaf in leaves]
    return dispatch.signature(leaves) or (
        dispatch.signature([]),
        *((type(leaf), view.dtype, view.shape, view.strides) for leaf, view in zip(leaves, views)),
        *(leaf._leaves[0] for leaf in leaves if type(leaf) is Memory),
    )
