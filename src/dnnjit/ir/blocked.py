"""Operands in blocked layouts.

An operation sees a strided logical view. Afterwards, `unblocking.py` moves its forms onto the blocked memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import U8
from dnnjit.core.view import Shape, View, channels_last_order
from dnnjit.ir.families import Nest
from dnnjit.ir.nibbles import Nibbles

Span = tuple[int, Shape]  # the first index, and how far each digit runs


@dataclass(frozen=True)
class Blocked:
    desc: Desc
    physical: View

    def logical_view(self) -> View:
        order = channels_last_order(self.desc.ndim) if self.desc.ndim > 2 else None  # that suits every kernel
        view = View.dense(self.desc.shape, self.physical.dtype, order)
        view.buffer.blocked = self
        return view

    def units(self, axis: int) -> Shape:
        """What each digit of an axis counts."""
        digits = self.desc.digits[axis]
        return tuple(prod(digits[i + 1 :]) for i in range(len(digits)))

    def offset(self, axis: int, index: Any) -> Any:
        """The bytes from index 0 of an axis to `index`, which may be an array."""
        total, first = 0, sum(map(len, self.desc.digits[:axis]))
        for unit, stride in zip(self.units(axis), self.physical.strides[first:]):
            total, index = total + index // unit * stride, index % unit
        return total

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
            for span in cover(shape[axis], padded[axis], digits[axis]):
                box = self.box([span if a == axis else (0, d) for a, d in enumerate(digits)])
                yield Nest.fill(box, 0.0)


def memory_of(desc: Desc) -> View:
    """A fresh buffer, as a `Memory` holds it."""
    return View.dense((desc.nbytes,), U8) if desc.physical().dtype.bits == 4 else desc.physical()


def logical_view(desc: Desc, memory: View) -> View:
    """What an operation sees of a `Memory`."""
    digits = Nibbles(desc, memory).logical_view() if desc.physical().dtype.bits == 4 else memory
    return Blocked(desc, digits).logical_view() if desc.is_blocked else digits


def is_logical_view(view: View) -> bool:
    return isinstance(view.buffer.blocked, Blocked)


def cover(start: int, stop: int, digits: Shape) -> Iterator[Span]:
    """Indices `start` to `stop` as boxes of digits, each the largest that fits."""
    while start < stop:
        units = (prod(digits[i + 1 :]) for i in range(len(digits)))
        level, unit = next((i, unit) for i, unit in enumerate(units) if not start % unit and start + unit <= stop)
        count = min((stop - start) // unit, digits[level] - start // unit % digits[level])
        yield start, (*[1] * level, count, *digits[level + 1 :])
        start += count * unit


def physical(view: View) -> View:
    """The memory behind a view, which may be a logical one."""
    return physical(view.buffer.blocked.physical) if view.buffer.blocked else view
