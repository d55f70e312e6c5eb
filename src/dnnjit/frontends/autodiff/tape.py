"""The gradients of a whole function: its calls go through `vjp` one by one, and their pullbacks run in reverse.

A reshape or a slice is only a view, so gradients belong to buffers. That of a buffer has the layout of the value that
filled it, and the gradient of a view is added through the same strides.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from numbers import Real
from typing import Any, TypeAlias

from dnnjit.compiler.constants import Packed
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.core.view import Buffer, View
from dnnjit.frontends.autodiff.epilogues import float_type
from dnnjit.frontends.autodiff.rules import checked, differentiate, post_op_arrays
from dnnjit.frontends.autodiff.saving import kept
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.graph import Graph
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.captures.usage import Snapshot
from dnnjit.frontends.tracing.captures.watch import turn
from dnnjit.frontends.tracing.recording import Recording, is_slot
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.arguments import WRAPPERS, rebuilt
from dnnjit.ops.base import Op
from dnnjit.ops.functions import binary, full, reorder
from dnnjit.ops.operands import Array, Dropout, Quantized
from dnnjit.ops.options import describe
from dnnjit.ops.reduction import reduce
from dnnjit.storage.sparse import Sparse


def _is_array(given: object) -> bool:
    return isinstance(given, Tracer | Packed | Quantized | Sparse) or is_slot(given)


_arrays = partial(trees.leaves_of, is_leaf=_is_array)
_mapped = partial(trees.mapped, is_leaf=_is_array)


_Counter: TypeAlias = Callable[[object], object]  # gives what to read in place of a dropout's seed or offset
_Keys: TypeAlias = Sequence[int | str]  # the positions and keywords of the arguments whose gradients are wanted
_Options: TypeAlias = dict[str, object]
_Pullback: TypeAlias = Callable[[object], Array]


@dataclass(frozen=True)
class _Step:
    back: Callable[[object], Sequence[object]]
    operands: list[Any]  # for each gradient that `back` gives, its operand or list of them
    result: object


class _Tape:
    """Takes a function's calls in place of the `Recording`. A buffer is *live* if it depends on a wanted operand."""

    def __init__(self, recording: Recording, counter: _Counter) -> None:
        self.recording, self.lift = recording, recording.lift
        self.counter = counter
        self.steps: list[_Step] = []
        self.live: dict[Buffer, View] = {}  # each with the value that fills it
        self.aliases: dict[Buffer, View] = {}

    def watched(self, given: object) -> object:
        """An operand under a buffer of its own, so that no other use of its memory counts towards its gradient."""
        if isinstance(given, Quantized | Sparse) or not float_type(x := self.lift(given)):
            return given
        if x.view.buffer.blocked or not x.view.is_dense or min(x.strides, default=0) < 0:
            x = x.copy()
        alias = replace(x.view, buffer=Buffer(x.size * x.view.dtype.size), offset=0)
        self.live[alias.buffer], self.aliases[alias.buffer] = alias, x.view
        return Tracer(self.recording, alias)

    def unaliased(self, given: object) -> object:
        """A view of a watched operand, back under the operand's own buffer."""
        if not isinstance(given, Tracer) or (own := self.aliases.get(given.view.buffer)) is None:
            return given
        return Tracer(self.recording, replace(given.view, buffer=own.buffer, offset=own.offset + given.view.offset))

    def is_live(self, given: object) -> bool:
        return any(x.view.buffer in self.live for x in trees.leaves_of(given, lambda x: isinstance(x, Tracer)))

    def __call__(self, op: Op) -> Array:
        if op.out is not None:
            raise Unimplemented(f"vjp: {op.name} writes in place, which has no gradient; make a new value")
        with dispatch.recorded_by(self.recording):
            counters = {id(given): self.counter(given) for given in _arrays(op.counters)}
            op = rebuilt(op, lambda given: counters.get(id(given), given), (Dropout,))
            if not self.is_live(list(vars(op).values())):
                return self.recording(op)
            plain = self.recording(rebuilt(op, self.unaliased, WRAPPERS))  # this call is dropped if nothing reads it
            return self._differentiated(op) if any(map(float_type, _arrays(plain))) else plain

    def _differentiated(self, op: Op) -> Array:
        names = [name for name in op.annotations if name not in op.selectors and self.is_live(op.get(name))]
        operands = [post_op_arrays(op) if name == "post_ops" else op.get(name) for name in names]
        if "post_ops" in names and not self.is_live(operands[names.index("post_ops")]):
            raise Unimplemented(f"vjp: {op.name}: a post-op's condition or scale has no gradient")
        given, options = rebuilt(op, self.unaliased).as_arguments()
        result, back = differentiate(*checked(type(op), given, options, names))
        self.live |= {y.view.buffer: y.view for y in _arrays(result) if float_type(y)}
        self.steps.append(_Step(back, operands, result))
        return result

    def pulled(self, seeds: Sequence[tuple[Tracer, object]], watched: object) -> object:
        """The gradients of the watched operands, from pairs of a result and its gradient."""
        terms: dict[Buffer, list[Tracer]] = defaultdict(list)

        def add(x: Tracer, gradient: object) -> None:
            if gradient is not None and self.is_live(x) and x.size:
                terms[x.view.buffer].append(self._in_whole(x.view, self.lift(gradient)))

        def total(x: object) -> Tracer | None:
            found = terms.get(x.view.buffer) if isinstance(x, Tracer) else None
            return functools.reduce(partial(binary, algorithm="add"), found) if found else None

        def final(x: Tracer) -> object:
            if (found := total(x)) is None:
                return full(x.shape, 0.0, out_dtype=x.dtype) if self.is_live(x) else None
            return reorder(found, out_dtype=x.dtype)

        for pair in seeds:
            add(*pair)
        for step in reversed(self.steps):
            if _arrays(dy := rebuilt(step.result, total)):
                for operand, gradient in zip(step.operands, step.back(dy)):
                    for pair in zip(operand, gradient) if isinstance(gradient, list) else [(operand, gradient)]:
                        add(*pair)
        return _mapped(final, watched)

    def _in_whole(self, view: View, gradient: Tracer) -> Tracer:
        """A view's gradient, as a term of that of the value which it views."""
        if view == (whole := self.live[view.buffer]):
            return gradient
        if repeated := [axis for axis, n in enumerate(view.shape) if n > 1 and not view.strides[axis]]:
            gradient = reduce(gradient, "sum", repeated, keepdims=True)
            view = view.restride(gradient.shape, view.strides)
        buffer = Buffer(view.buffer.nbytes)
        term, part = (Tracer(self.recording, replace(each, buffer=buffer)) for each in (whole, view))
        if view.size < whole.size:
            full(whole.shape, 0.0, out=term)
        reorder(gradient, out=part)
        return term


def _seeds(result: Any, dy: Any) -> list[tuple[Tracer, object]]:
    """Each array of the result with its gradient. None stands for zeros, at any depth."""
    if dy is None or not _arrays(result):
        return []
    if _is_array(result):
        if isinstance(dy, Real) and not result.shape:
            dy = full((), float(dy), out_dtype=result.dtype)
        if not _is_array(dy) or tuple(dy.shape) != tuple(result.shape):
            found = f"of shape {tuple(dy.shape)}" if _is_array(dy) else describe(dy)
            raise InvalidArguments(f"back: dy is {found}, but the function gave an array of shape {result.shape}")
        return [(result, dy)]
    ours, theirs = (getattr(each, "__dict__", each) for each in (result, dy))
    if isinstance(ours, dict) and isinstance(theirs, dict) and theirs.keys() <= ours.keys():
        return [pair for key in theirs for pair in _seeds(ours[key], theirs[key])]
    if isinstance(result, list | tuple) and isinstance(dy, list | tuple) and len(result) == len(dy):
        return [pair for both in zip(result, dy) for pair in _seeds(*both)]
    raise InvalidArguments(
        f"back: dy is {describe(dy)}; use the keys or length of the function's {type(result).__name__}"
    )


def _taped(
    graph: Graph, keys: _Keys, operands: Sequence[object], options: _Options, counter: _Counter
) -> tuple[object, _Pullback]:
    """`vjp`, inside a traced function."""
    recording = dispatch.recorder()
    if not isinstance(recording, Recording):
        raise Unimplemented("vjp: a function that calls vjp has no gradient")
    tape, given = _Tape(recording, counter), dict(enumerate(operands)) | options
    given |= {key: _mapped(tape.watched, given[key]) for key in dict.fromkeys(keys)}
    with dispatch.recorded_by(tape):
        result = graph(*(given[i] for i in range(len(operands))), **{name: given[name] for name in options})
    return _mapped(tape.unaliased, result), lambda dy: tape.pulled(
        _seeds(result, dy), tuple(given[key] for key in keys)
    )


def _keys(operands: Sequence[object], options: _Options, wrt: object) -> _Keys:
    if wrt is None:
        return tuple(i for i, operand in enumerate(operands) if _arrays(operand))
    given, keys = dict(enumerate(operands)) | options, []
    for each in wrt if isinstance(wrt, list | tuple | range) else (wrt,):
        key = each + len(operands) if type(each) is int and each < 0 else each
        if type(key) not in (int, str) or key not in given or not _arrays(given[key]):
            raise InvalidArguments(
                f"vjp: wrt has {shown(each)}; use the position or keyword of an argument with arrays"
            )
        keys.append(key)
    return tuple(keys)


def _forward(graph: Graph, keys: _Keys, operands: Sequence[object], options: _Options) -> tuple[object, list[Tracer]]:
    """The result, and a copy of each dropout's seed and offset, which the caller may advance before `back`."""
    copies: list[Tracer] = []

    def saved(counter: object) -> Tracer:
        copies.append(reorder(counter))
        return copies[-1]

    return _taped(graph, keys, operands, options, saved)[0], copies


def _backward(
    graph: Graph, copies: list[Tracer], dy: object, keys: _Keys, operands: Sequence[object], options: _Options
) -> object:
    earlier = iter(copies)
    return _taped(graph, keys, operands, options, lambda _: next(earlier))[1](dy)


def graph_vjp(graph: Graph, operands: Sequence[object], options: _Options, wrt: object) -> tuple[object, _Pullback]:
    """Outside a traced function no result is saved: `back` is a graph that repeats what it needs of the forward."""
    keys = _keys(operands, options, wrt)
    if dispatch.recorder() is not None:
        return _taped(graph, keys, operands, options, lambda counter: counter)
    if not graph._passes:
        own = Graph(graph.function) if graph._ops is None else graph  # without a cycle, the weights end with the graph
        graph._passes = [Graph(partial(each, own), graph.fuse) for each in (_forward, _backward)]
    forward, backward = graph._passes
    traced, slots = forward._traced((keys, operands, options), {})
    result, counters = forward._run(traced, slots)
    saved = [_mapped(lambda x: kept(x)(), given) for given in (operands, options)]
    captured = slots[len(slots) - len(traced.recording.captured) :]
    snapshots = [Snapshot(x) for x in captured if not (counters and prod(x.shape) == 1 and not float_type(x))]

    def back(dy: object) -> Array:
        with turn():
            if traced.guard() is None or not all(each.holds() for each in snapshots):
                raise InvalidArguments(
                    "back: something that the function captures has changed since vjp ran it; call back before the "
                    "change, or pass that value as an argument"
                )
        return backward(counters, dy, keys, *saved)

    return result, back
