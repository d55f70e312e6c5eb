"""Operands in blocked layouts.

An operation sees a plain stand-in. Afterwards, an element-wise nest is cut into the few boxes in which a blocked
layout is strided, and so runs on it directly. For any other form, the stand-in is filled before and emptied after.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import F32, U8
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.expr.node import lift
from dnnjit.forms.body import Body
from dnnjit.forms.families import Form, Nest
from dnnjit.forms.nibbles import Nibbles, without_nibbles

Span = tuple[int, Shape]  # the first index, and how far each digit runs


@dataclass(frozen=True)
class Blocked:
    desc: Desc
    physical: View

    def stand_in(self) -> View:
        order = [0, *range(2, self.desc.ndim), 1] if self.desc.ndim > 2 else None  # channels-last suits every kernel
        view = View.dense(self.desc.shape, self.physical.dtype, order)
        view.buffer.blocked = self
        return view

    def box(self, spans: Sequence[Span]) -> View:
        view, axis = self.physical, 0
        for (start, counts), digits in zip(spans, self.desc.digits):
            for i, count in enumerate(counts):
                view = view.slice(axis, start // prod(digits[i + 1 :]) % max(digits[i], 1), count)
                axis += 1
        return view

    def zero_padding(self) -> Iterator[Nest]:
        shape, padded, digits = self.desc.shape, self.desc.padded_shape, self.desc.digits
        for axis in range(len(shape)):
            for span in _cover(shape[axis], padded[axis], digits[axis]):
                box = self.box([span if a == axis else (0, d) for a, d in enumerate(digits)])
                yield Nest(Body.of(box.shape, [(box, lift(0.0))]), F32)


def memory_of(desc: Desc) -> View:
    """A fresh buffer, as a `Memory` holds it."""
    return View.dense((desc.nbytes,), U8) if desc.physical().dtype.bits == 4 else desc.physical()


def stand_in(desc: Desc, memory: View) -> View:
    """What an operation sees of a `Memory`."""
    digits = Nibbles(desc, memory).stand_in() if desc.physical().dtype.bits == 4 else memory
    return Blocked(desc, digits).stand_in() if desc.is_blocked else digits


def _is_stand_in(view: View) -> bool:
    return isinstance(view.buffer.blocked, Blocked)


def _cover(start: int, stop: int, digits: Shape) -> Iterator[Span]:
    """Indices `start` to `stop` as boxes of digits, each the largest that fits."""
    while start < stop:
        level = next(
            i for i in range(len(digits)) if not start % (unit := prod(digits[i + 1 :])) and start + unit <= stop
        )
        count = min((stop - start) // unit, digits[level] - start // unit % digits[level])
        yield start, (*[1] * level, count, *digits[level + 1 :])
        start += count * unit


def _in_boxes(nest: Nest, direct: set[Buffer]) -> Iterator[Nest]:
    """The nest on the blocked memory of the `direct` stand-ins, which all have the same digits."""
    digits = next(iter(direct)).blocked.desc.digits

    def boxed(view: View, spans: Sequence[Span]) -> View:
        if view.buffer in direct:
            return view.buffer.blocked.box(spans)
        for axis, (start, counts) in reversed(list(enumerate(spans))):
            view = view.slice(axis, start, prod(counts)).split(axis, *counts)
        return view

    for spans in product(*(list(_cover(0, n, d)) for n, d in zip(nest.body.shape, digits))):
        yield Nest(replace(nest.body, views=tuple(boxed(view, spans) for view in nest.body.views)), nest.real)


def _direct(form: Form, shared: set[Buffer]) -> set[Buffer]:
    """The stand-ins that a form can do without: those that it uses whole, with the digits of the first."""
    if not isinstance(form, Nest) or form.reduced:
        return set()
    whole: dict[Buffer, bool] = {}
    for view in form.body.views:
        if isinstance(blocked := view.buffer.blocked, Blocked) and view.buffer not in shared:
            plain = blocked.stand_in().broadcast(blocked.desc.shape)
            as_it_is = (view.shape, view.strides, view.dtype) == (plain.shape, plain.strides, plain.dtype)
            whole[view.buffer] = whole.get(view.buffer, True) and as_it_is
    usable = [buffer for buffer, ok in whole.items() if ok]
    return {buffer for buffer in usable if buffer.blocked.desc.digits == usable[0].blocked.desc.digits}


def _exchange(buffer: Buffer, inward: bool) -> Iterator[Nest]:
    """Copies between a stand-in and its blocked memory."""
    blocked = buffer.blocked.stand_in()
    pair = blocked, replace(blocked, buffer=buffer)
    return _in_boxes(Nest.copy(*(pair if inward else pair[::-1])), {blocked.buffer})


def without_stand_ins(forms: Sequence[Form]) -> list[Form]:
    writers = [view.buffer for form in forms for view in form.body.outputs if _is_stand_in(view)]
    shared = {buffer for buffer in writers if writers.count(buffer) > 1}
    filled: set[Buffer] = set()
    written: dict[Buffer, None] = {}
    result: list[Form] = []
    for form in forms:
        direct = _direct(form, shared)
        for view in (*form.operands, *form.body.inputs):
            if _is_stand_in(view) and view.buffer not in direct | filled | written.keys():
                filled.add(view.buffer)
                result += _exchange(view.buffer, inward=True)
        written |= {view.buffer: None for view in form.body.outputs if _is_stand_in(view) and view.buffer not in direct}
        result += _in_boxes(form, direct) if direct and isinstance(form, Nest) else [form]
    result += (nest for buffer in written for nest in _exchange(buffer, inward=False))
    result += (nest for buffer in dict.fromkeys(writers) for nest in buffer.blocked.zero_padding())
    return without_nibbles(result)
