"""The packed layout of B: panels of NR columns, each read from top to bottom as one stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.contraction.narrow import NIBBLES
from dnnjit.backends.cpu.contraction.tile import Lines
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import F32, U4, U8, DType
from dnnjit.core.view import Buffer, View, ceil_div, round_up
from dnnjit.core.vnni import VnniGroup, in_elements
from dnnjit.expr.primitives import floor
from dnnjit.ir.epilogue import Epilogue, load
from dnnjit.ir.families import Nest
from dnnjit.jit.values import Int
from dnnjit.machine.model import LINE
from dnnjit.machine.target import Target


@dataclass(frozen=True)
class Panels:
    """(..., *K, N) as (..., panels, *K, width), where K has `k_axes` axes. The last panel is padded with ones."""

    width: int
    k_axes: int = 1
    dtype: DType | None = None  # a wider type to hold it in

    def allocate(self, source: View) -> View:
        *above, columns = source.shape
        above.insert(len(above) - self.k_axes, ceil_div(columns, self.width))
        own = source.dtype.compact if isinstance(source.dtype, VnniGroup) else source.dtype
        return View.dense([*above, self.width], self.dtype or own)

    def _by_column(self, laid: View) -> View:
        return laid.move(-2 - self.k_axes, -2)

    def _pieces(self, source: View, laid: View) -> Iterator[tuple[View, View]]:
        (whole, rest), laid = divmod(source.shape[-1], self.width), self._by_column(laid)
        yield source.slice(-1, 0, whole * self.width).split(-1, whole, self.width), laid.slice(-2, 0, whole)
        if rest:
            yield source.slice(-1, whole * self.width, rest), laid.at(-2, whole).slice(-1, 0, rest)

    def fill(self, source: View, laid: View) -> list[Nest]:
        forms = [Nest.copy(plain, packed) for plain, packed in self._pieces(source, laid)]
        # The padding reaches no result, but must not be subnormal, and every type has a 1.
        if rest := source.shape[-1] % self.width:
            padding = self._by_column(laid).at(-2, source.shape[-1] // self.width).slice(-1, rest, self.width - rest)
            forms.append(Nest.fill(padding, 1.0))
        return forms

    def restore(self, laid: View, source: View) -> list[Nest]:
        return [Nest.copy(packed, plain) for plain, packed in self._pieces(source, laid)]


@dataclass(frozen=True)
class NibblePanels:
    """Panels of a 4-bit type at its true width, in the order that `narrow.NIBBLES` gives."""

    width: int
    holds_bytes = True  # its 32-bit elements are four separate bytes, so they are never byte-swapped

    def _bytes(self, source: View) -> View:
        """A plain matrix of the packed bytes, with the axes (..., group of 8, column, byte)."""
        k_size, columns = self._halves(source)[0].shape[-3:-1]
        return View.dense((*source.shape[:-2], k_size, columns, NIBBLES // 2), U8)

    def _halves(self, source: View) -> tuple[View, View]:
        """The values for the bytes' low halves and for their high ones."""
        if isinstance(source.dtype, VnniGroup):
            steps = replace(in_elements(source), dtype=U4).split(-3, source.shape[-2] // 2, 2)
        else:
            steps = replace(source, dtype=U4).split(-2, source.shape[-2] // NIBBLES, 2, NIBBLES // 2).mT
        return steps.at(-3, 0), steps.at(-3, 1)

    def allocate(self, source: View) -> View:
        laid = Panels(self.width).allocate(replace(self._bytes(source).at(-1, 0), dtype=F32))
        # The tiles' unaligned loads reach a little past either end.
        return replace(laid, buffer=Buffer(laid.buffer.nbytes + 2 * LINE), offset=LINE)

    def fill(self, source: View, laid: View) -> list[Nest]:
        octets, (low, high) = self._bytes(source), self._halves(source)
        joined = Nest(Epilogue.of(octets.shape, [(octets, load(low) + 16 * load(high))]), F32)
        return [joined, *Panels(self.width).fill(replace(octets.at(-1, 0), dtype=F32), laid)]

    def restore(self, laid: View, source: View) -> list[Nest]:
        octets, (low, high) = self._bytes(source), self._halves(source)
        stores = [(low, load(replace(octets, dtype=U4))), (high, floor(load(octets) / 16))]
        plain = Panels(self.width).restore(laid, replace(octets.at(-1, 0), dtype=F32))
        return [*plain, Nest(Epilogue.of(octets.shape, stores), F32)]


def in_panels(schedule: Schedule, view: View, layout: Panels | NibblePanels) -> Ref:
    """Packs (batch..., k, n), each distinct matrix once, as (batch..., panel, k, column)."""
    batch = view.shape[:-2]
    laid = schedule.lay_out(view.distinct(len(batch)), layout)
    ref = Ref.of(laid.broadcast([*batch, *laid.shape[-3:]]), len(batch))
    step = layout.width * laid.dtype.size * laid.shape[-2] // max(view.shape[-2], 1)
    return replace(ref, strides=(*ref.strides[: len(batch)], laid.strides[-3], step, laid.dtype.size))


def panel_width(target: Target, lanes: int, columns: int) -> int:
    return int(min(target.tile[1] * lanes, round_up(columns, lanes)))


def panel_lines(v: Vectors, panels: Ref, panel: int, width: int, group: Int, columns: int) -> Lines:
    """The vectors of one group of `width` columns. `panels` has the axes (panel, k, column)."""
    offsets = range(0, columns, v.lanes)
    if width % panel:
        places = [((first := group * width + j) // panel, first % panel) for j in offsets]
    else:
        places = [(group * (width // panel) + j // panel, j % panel) for j in offsets]
    starts = [panels.moved(number, 0, column).address for number, column in places]
    return Lines(starts, panels.strides[-2], panels.dtype)
