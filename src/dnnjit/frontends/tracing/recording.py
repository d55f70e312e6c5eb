"""One run of a traced function: each call that it made, as forms over buffers."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from dnnjit.compiler.constants import Packed, Use
from dnnjit.compiler.graph import Node, OpGraph, check_output
from dnnjit.compiler.passes import Folded
from dnnjit.compiler.pipeline import Pipeline
from dnnjit.compiler.program import address_of
from dnnjit.core.desc import Desc
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors
from dnnjit.core.view import Buffer, View, channels_last_order
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.eager.invocation import Recorded
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.trees import Outline
from dnnjit.frontends.tracing.values import MemoryTracer, Tracer
from dnnjit.ir.blocked import logical_view, physical
from dnnjit.ops.arguments import leaves
from dnnjit.ops.base import Op, written_arrays
from dnnjit.ops.movement import reorder
from dnnjit.ops.operands import Array, from_list
from dnnjit.ops.options import describe
from dnnjit.storage import arrays
from dnnjit.storage.arguments import Arguments, overlap, view_of_array
from dnnjit.storage.memory import Memory


class _BorrowedUse(Use):
    """Of a `Packed` argument. The trace ends with it, and so must not keep it alive."""

    @property
    def packed(self) -> Packed:
        packed = self._reference()
        assert packed is not None
        return packed

    @packed.setter
    def packed(self, packed: Packed) -> None:
        self._reference = weakref.ref(packed)


class _Walk(Arguments):
    """Converts arguments to the views that a recording has for them."""

    def __init__(self, recording: "Recording") -> None:
        super().__init__()
        self.recording = recording

    def convert(self, given: Array, depth: int = 0) -> Array:
        is_operand = isinstance(given, Tracer | Packed) or is_slot(given)
        return self.recording.lift(given).view if is_operand else self._converted(given, depth)


_NEVER_ARRAYS = (type(None), bool, int, float, str, bytes, list, tuple, dict, np.generic, Tracer, Packed)


def is_plain_array(given: object) -> bool:
    return type(given) is np.ndarray or (not isinstance(given, _NEVER_ARRAYS) and arrays.is_array(given))


def is_slot(given: object) -> bool:
    """Whether a program takes its address anew on each call."""
    return type(given) is Memory or is_plain_array(given)


def _slot_view(array: Array) -> tuple[View, np.ndarray]:
    """A watched tensor does not count as read by this."""
    with dispatch.unrecorded() if arrays.is_tensor(array) and dispatch.recorder() else nullcontext():
        return view_of_array(array)


class Recording(OpGraph):
    """`slots` are the views of the arrays that a call passes: the function's arguments, then what it captured."""

    def __init__(
        self, function: Callable[..., Any] | None = None, outline: Outline = None, leaves: Sequence[object] = ()
    ) -> None:
        """Without a function, it waits for `run`."""
        super().__init__()
        self.captured: list[Any] = []
        self._captures: dict[Hashable, View] = {}
        self.numbers: dict[View, int] = {}  # of the slots, by what operations see of each
        self.channels_last: set[Buffer] = set()  # channels-last, where a call outside a graph would have been row-major
        self._twins: dict[Buffer, set[Buffer]] = {}  # these would be one memory, but for the change to channels-last
        self._outdated: set[Buffer] = set()  # a twin has been written
        self.overwritten: set[Buffer] = set()  # the calls so far were given these to write
        self.capturer: Callable[[Any], Tracer] | None = None  # in place of `capture`, where arrays are under watch
        self._is_open = True
        if function is not None:
            self.run(function, outline, leaves)

    def run(self, function: Callable[..., object], outline: Outline, leaves: Sequence[object]) -> None:
        self.uses |= {id(packed): _BorrowedUse(packed) for packed in trees.borrowed(outline)}
        inputs = [self._tracer(leaf, self._slot(leaf)) for leaf in leaves]
        arguments, keywords = trees.unflatten(outline, iter(inputs))
        try:
            with dispatch.recorded_by(self):
                returned = function(*arguments, **keywords)
                results: list[Any] = []
                self.outline = trees.flatten(returned, lambda x: isinstance(x, Tracer) or is_slot(x), results)
                _refuse_lost((arguments, keywords), [*inputs, *results])
                self.results = self._placed(results)
        finally:
            self._is_open = False
        outputs = {view.buffer for node in self.nodes for form in node.forms for view in form.epilogue.outputs}
        self.written = [number for number, view in enumerate(self.slots) if view.buffer in outputs]

    def _slot(self, given: object) -> View:
        self.slots.append(view := _slot_view(given)[0])
        view = logical_view(given.desc, view) if type(given) is Memory else view
        self.numbers[view] = len(self.slots) - 1
        return view

    def _tracer(self, given: object, view: View) -> Tracer:
        return MemoryTracer(self, view, given.desc) if type(given) is Memory else Tracer(self, view)

    def lift(self, given: object) -> Tracer:
        """An array or a `Packed` that the function did not get as an argument, as a traced value."""
        if isinstance(given, Tracer):
            if given.recording is not self or not self._is_open:
                raise InvalidArguments(
                    "a traced value has outlived its function; return it, and use the graph's result"
                )
            if given.view.buffer in self._outdated:
                raise Unimplemented(
                    "in a graph a convolution's result is channels-last, so its reshape is a copy, and a write in "
                    "place to one has not reached the other; read the one that was written, or compute a new value"
                )
            return given
        if isinstance(given, Packed):
            if id(given) not in self.uses:
                self.uses[id(given)] = Use(given)
            return Tracer(self, self.uses[id(given)].view)
        given = from_list("a value", given) if isinstance(given, list | tuple) else given
        if not is_slot(given):
            raise InvalidArguments(f"a value is {describe(given)}; use an array")
        return (self.capturer or self.capture)(given)

    def capture(self, given: object) -> Tracer:
        key: Hashable = id(given)
        if type(given) is np.ndarray:  # slicing makes a new object each time
            key = address_of(given), given.shape, given.strides, given.dtype, given.flags.writeable
        if key not in self._captures:
            self._captures[key] = self._slot(given)
            self.captured.append(given)
        return self._tracer(given, self._captures[key])

    def __call__(self, given: Op) -> Array:
        """Records a call."""
        with named_errors(given.name):
            walk, out = _Walk(self), given.out
            outputs = walk.convert(given.outputs)  # first, so that the slots are in the order in which they are met
            op = given.replace(**vars(given.bound(outputs, walk.convert(given.arguments))))
            if any(isinstance(view, View) and view.buffer.constant for view in written_arrays(outputs)):
                raise InvalidArguments("out is a Packed, which is immutable; use a writeable array")
            is_channels_last = any(isinstance(x, View) and x.buffer in self.channels_last for x in leaves(op.arguments))
            if op.prefers_channels_last and out is None and (rank := _row_major_rank(op.arguments[0])) > 2:
                op, is_channels_last = op.replace(_order=channels_last_order(rank)), True
            node = Node.of(op)
            for view in node.written:
                check_output(view)
        self.nodes.append(node)
        for view in node.written:
            self.overwritten.add(view.buffer)
            self._outdated |= self._twins.get(view.buffer, set()) - {view.buffer}
        if is_channels_last and not op.moves_memory:
            self.channels_last.update(view.buffer for view in node.fresh)
        if self.capturer and type(out) is np.ndarray:  # NumPy would compute on its old values, as after `out += x`
            out = self.lift(out)
        results = [*([] if out is None else [out]), *(Tracer(self, view) for view in node.fresh)]
        return tuple(results) if isinstance(node.result, tuple) else results[0]

    def callee(self, name: str, folded: Folded, fuse: bool = True, general: bool = False) -> Recorded:
        return Recorded(name, Pipeline(self, folded if fuse else None, fuse, general), self.written)

    def note_reshaped(self, source: Buffer, copy: Buffer) -> None:
        if source in self.channels_last:
            self._twins[copy] = self._twins.setdefault(source, {source})
            self._twins[copy].add(copy)

    def copied(self, value: Tracer, order: Sequence[int] | None = None) -> Tracer:
        view = View.dense(value.shape, value.view.dtype, order)
        copy: Tracer = reorder(value, Desc(view.shape, view.dtype, view.element_strides))
        return copy

    def as_after(self, node: Node, given: object) -> Any:
        """A value as it was just after `node`. Where a later call may write it, a copy is made at that point."""
        value, count = self.lift(given), len(self.nodes)
        start = next(i for i in range(count, 0, -1) if self.nodes[i - 1] is node)
        written = (view for later in self.nodes[start:] for view in later.written)
        if not any(self.may_share(view, physical(value.view)) for view in written):
            return given
        copy = self.copied(value, value.view.order)
        self.nodes[start:] = [*self.nodes[count:], *self.nodes[start:count]]
        return copy

    def may_share(self, a: View, b: View) -> bool:
        """An argument may overlap any other slot on a later call."""
        slots = [view.buffer for view in self.slots]
        if a.buffer is b.buffer or a.buffer not in slots or b.buffer not in slots:
            return a.buffer is b.buffer
        numbers = [slots.index(view.buffer) - len(slots) for view in (a, b)]
        if min(numbers) < -len(self.captured):
            return a.dtype == b.dtype
        return overlap(*(_slot_view(self.captured[number])[1] for number in numbers))

    def _placed(self, results: Sequence[object]) -> list[int]:
        """Each result's number among the slots and then the fresh arrays. Nothing else shares a fresh one's memory."""
        views = [self.lift(result).view for result in results]
        numbers = {view: number for number, view in enumerate(self.slots)} | self.numbers
        taken = {view.buffer for view in numbers}
        for view in views:
            if view in numbers:
                continue
            is_whole = view.is_dense and view.size * view.dtype.size == view.buffer.nbytes > 0 and not view.offset
            is_channels_last = view.buffer in self.channels_last and view.order != tuple(range(view.rank))
            own = view
            if is_channels_last or not is_whole or view.buffer in taken or view.buffer.constant:
                own = self.copied(Tracer(self, view), None if is_channels_last else view.order).view
            taken.add(own.buffer)
            numbers[view] = len(self.slots) + len(self.fresh)
            self.fresh.append(own)
        return [numbers[view] for view in views]


def _refuse_lost(arguments: object, known: Sequence[object]) -> None:
    """The function gets copies of the caller's containers, so what it stores in them reaches nobody."""
    held = trees.leaves_of(arguments, lambda given: isinstance(given, Tracer))
    if set(map(id, held)) - set(map(id, known)):
        raise InvalidArguments(
            "compile: fn stored a traced value in a list, dict or dataclass among its arguments, which the caller "
            "would not see; return it, or write into an array in place, as in state[key][...] = value"
        )


def _row_major_rank(x: Array) -> int:
    """0 for an operand in any other layout."""
    view = getattr(x, "values", x)
    return view.rank if isinstance(view, View) and view.order == tuple(range(view.rank)) else 0


def traced(value: object) -> Any:
    """Inside a compiled function, a captured array or `Packed` as a traced value. Elsewhere, `value` itself.

    All arithmetic on it is then part of the graph, where NumPy's own may need a new trace whenever the array changes.

    >>> import numpy as np, dnnjit as dj
    >>> w = np.float32([1, 2])
    >>> graph = dj.compile(lambda x: x + dj.traced(w) * 10)
    >>> graph(np.float32([0, 0])), w.fill(3), graph(np.float32([0, 0]))
    (array([10., 20.], dtype=float32), None, array([30., 30.], dtype=float32))
    """
    recording = dispatch.recorder()
    return value if recording is None else recording.lift(value)
