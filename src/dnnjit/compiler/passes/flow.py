"""A graph's forms in order, with who reads and who writes each buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from dnnjit.core.view import Buffer, View
from dnnjit.ir.attention import LOG_SUM, Attention
from dnnjit.ir.epilogue import NOWHERE, Epilogue
from dnnjit.ir.families import Contraction, Form, Nest, inputs_of
from dnnjit.ir.indexed import Indexed
from dnnjit.ir.windows import Convolution, Interpolation, Stencil


@dataclass(frozen=True)
class Step:
    form: Any
    names: tuple[str, ...]  # of the operations that it does the work of
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]

    @staticmethod
    def of(form: Form, names: tuple[str, ...]) -> Step:
        reads = frozenset(view.buffer for view in inputs_of(form)) - {NOWHERE}
        return Step(form, names, reads, frozenset(view.buffer for view in form.epilogue.outputs))

    def changed(self, change: Callable[[View], View]) -> Step:
        return Step.of(map_views(self.form, change), self.names)

    def renamed(self, names: Mapping[Buffer, Buffer]) -> Step:
        if not any(buffer in names for buffer in self.reads | self.writes):
            return self
        return self.changed(lambda view: in_buffer(view, names.get(view.buffer, view.buffer)))


def in_buffer(view: View, buffer: Any) -> View:
    return View(buffer, view.dtype, view.shape, view.strides, view.offset)


def map_views(item: object, change: Callable[[View], View]) -> Any:
    """A form, or any part of one, with each of its views changed."""
    if isinstance(item, View):
        return change(item)
    if isinstance(item, Epilogue):
        return item.map(change)
    if isinstance(item, tuple):
        parts = [map_views(part, change) for part in item]
        return item._make(parts) if hasattr(item, "_make") else tuple(parts)
    if is_dataclass(item) and not isinstance(item, type) and item.__dataclass_params__.eq:  # type: ignore[attr-defined]
        return replace(item, **{field.name: map_views(getattr(item, field.name), change) for field in fields(item)})
    return item


def has_epilogue(form: Form) -> bool:
    """Whether the form evaluates its epilogue once at every index, so that it may hold any expression and views."""
    if isinstance(form, Contraction):
        return form.ends is None
    if isinstance(form, Indexed):
        return not form.scatters
    if isinstance(form, Attention):
        return form.epilogue.values[-1] is not LOG_SUM
    return isinstance(form, Nest | Convolution | Stencil | Interpolation)


def with_epilogue(form: Any, epilogue: Epilogue) -> Any:
    """For a form that `has_epilogue`."""
    if isinstance(form, Indexed):
        return replace(form, epilogue=epilogue, steps=(form.steps[0], *[0] * len(epilogue.views)))
    return replace(form, epilogue=epilogue)


def _conversions(step: Step) -> set[Buffer]:
    """The results that have a narrower type than a float that they are made from, as after a cast or `out_dtype=`."""
    floats = {view.dtype for view in inputs_of(step.form) if view.dtype.is_float}
    outputs = (view for view in step.form.epilogue.outputs if not view.buffer.is_storage_only)
    return {view.buffer for view in outputs if not all(map(view.dtype.holds, floats))}


class Flow:
    """A step keeps its number when others go. `external` buffers outlive the program; `aliases` share memory."""

    def __init__(self, steps: Sequence[Step], external: set[Buffer], aliases: Mapping[Buffer, Buffer]) -> None:
        self.external, self.aliased = external, aliases
        self._steps: list[Step | None] = [None] * len(steps)
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._writers: dict[Buffer, set[int]] = defaultdict(set)
        self.converted = {buffer for step in steps for buffer in _conversions(step)}
        for number, step in enumerate(steps):
            self.put(number, step)

    def __iter__(self) -> Iterator[tuple[int, Step]]:
        """Each step as it is when its turn comes."""
        return ((number, step) for number, step in enumerate(self._steps) if step)

    def __getitem__(self, number: int) -> Step:
        step = self._steps[number]
        assert step is not None
        return step

    def put(self, number: int, step: Step | None) -> None:
        for each, edit in ((self._steps[number], set.discard), (step, set.add)):
            for table, buffers in ((self._readers, each.reads), (self._writers, each.writes)) if each else ():
                for buffer in buffers:
                    edit(table[self.memory(buffer)], number)
        self._steps[number] = step

    def memory(self, buffer: Buffer) -> Buffer:
        """The same for all buffers that may overlap."""
        return self.aliased.get(buffer, buffer)

    def readers(self, buffer: Buffer) -> set[int]:
        return self._readers[self.memory(buffer)]

    def writers(self, buffer: Buffer) -> set[int]:
        return self._writers[self.memory(buffer)]

    def producer(self, buffer: Buffer, before: int) -> int | None:
        """The last step to write it."""
        return max((number for number in self.writers(buffer) if number < before), default=None)

    def is_private(self, buffer: Buffer, writer: int, reader: int) -> bool:
        """Whether it only carries values from one step to another."""
        return buffer not in self.external and self.writers(buffer) == {writer} and self.readers(buffer) == {reader}

    def can_cross(self, step: Step, first: int, last: int) -> bool:
        """Whether a step may move past all those strictly between two."""
        rivals = [*map(self.writers, step.reads | step.writes), *map(self.readers, step.writes)]
        return not any(first < number < last for numbers in rivals for number in numbers)
