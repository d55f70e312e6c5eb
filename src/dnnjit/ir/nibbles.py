"""Memory that holds two 4-bit values a byte, the first in the low half.

Operations see a logical view with one value a byte. It is unpacked before them and packed after.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import F32, U16
from dnnjit.core.view import Buffer, View
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import to_integer, to_real
from dnnjit.ir.epilogue import Epilogue, load
from dnnjit.ir.families import Form, Nest, inputs_of


@dataclass(frozen=True)
class Nibbles:
    desc: Desc
    physical: View  # the bytes, from the one that holds the first value

    def logical_view(self) -> View:
        """With an axis for each of the layout's digits."""
        view = self.desc.physical()
        return View(Buffer(2 * self.physical.size, blocked=self), view.dtype, view.shape, view.strides, view.offset % 2)

    @property
    def has_gaps(self) -> bool:
        """Whether its bytes also hold values that are not its own."""
        return self.desc.physical().size < 2 * self.physical.size


def _convert(source: View, destination: View, change: Callable[[Expr], Expr]) -> Nest:
    return Nest(Epilogue.of(source.shape, [(destination, to_real(change(to_integer(load(source), 32))))]), F32)


def _pairs(buffer: Buffer) -> View:
    return View(buffer, U16, buffer.blocked.physical.shape, (U16.size,))


def without_nibbles(forms: Sequence[Form]) -> list[Form]:
    def logical_buffers(views: Sequence[View]) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in views if isinstance(view.buffer.blocked, Nibbles)))

    read = logical_buffers([view for form in forms for view in inputs_of(form)])
    written = logical_buffers([view for form in forms for view in form.epilogue.outputs])
    before = [
        _convert(buffer.blocked.physical, _pairs(buffer), lambda byte: byte & 15 | (byte & 240) << 4)
        for buffer in dict.fromkeys(read + [buffer for buffer in written if buffer.blocked.has_gaps])
    ]
    after = [
        _convert(_pairs(buffer), buffer.blocked.physical, lambda pair: pair & 15 | pair >> 4 & 240)
        for buffer in written
    ]
    return [*before, *forms, *after]
