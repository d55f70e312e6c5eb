"""The packed layout of B: panels of NR columns, each read from top to bottom as one stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit.core.dtypes import F32, F64, S4, S32, U4, DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.cpu.contraction.tile import NIBBLES, Lines
from dnnjit.cpu.formula import Ref
from dnnjit.cpu.vectors import Vectors
from dnnjit.expr.node import lift
from dnnjit.expr.primitives import floor
from dnnjit.forms.body import Body, load
from dnnjit.forms.families import Nest
from dnnjit.isa.target import Target
from dnnjit.jit.values import Int


@dataclass(frozen=True)
class Panels:
    """(..., *depth, N) as (..., panels, *depth, width). The last panel is padded with ones."""

    width: int
    depth_axes: int = 1
    dtype: DType | None = None  # a wider type to hold it in

    def allocate(self, source: View) -> View:
        *above, columns = source.shape
        above.insert(len(above) - self.depth_axes, ceil_div(columns, self.width))
        return View.dense([*above, self.width], self.dtype or source.dtype)

    def _by_column(self, laid: View) -> View:
        return laid.move(-2 - self.depth_axes, -2)

    def _pieces(self, source: View, laid: View) -> Iterator[tuple[View, View]]:
        (whole, rest), laid = divmod(source.shape[-1], self.width), self._by_column(laid)
        yield source.slice(-1, 0, whole * self.width).split(-1, whole, self.width), laid.slice(-2, 0, whole)
        if rest:
            yield source.slice(-1, whole * self.width, rest), laid.at(-2, whole).slice(-1, 0, rest)

    def fill(self, source: View, laid: View) -> list[Nest]:
        forms = [Nest.copy(plain, packed) for plain, packed in self._pieces(source, laid)]
        if rest := source.shape[-1] % self.width:  # never stored, but it must not be slow: every type has a 1
            padding = self._by_column(laid).at(-2, source.shape[-1] // self.width).slice(-1, rest, self.width - rest)
            forms.append(Nest(Body.of(padding.shape, [(padding, lift(1.0))]), F32))
        return forms

    def restore(self, laid: View, source: View) -> list[Nest]:
        return [Nest.copy(packed, plain) for plain, packed in self._pieces(source, laid)]


@dataclass(frozen=True)
class NibblePanels:
    """Panels of a 4-bit type at its true width: each column's 32-bit word holds eight values of k, the first lowest."""

    width: int

    def _words(self, source: View) -> View:
        return View.dense((*source.shape[:-2], source.shape[-2] // NIBBLES, source.shape[-1]), S32)

    def _nibble(self, source: View, number: int, dtype: DType = U4) -> View:
        return replace(source.slice(-2, number, source.shape[-2] // NIBBLES, NIBBLES), dtype=dtype)

    def allocate(self, source: View) -> View:
        return Panels(self.width).allocate(self._words(source))

    def fill(self, source: View, laid: View) -> list[Nest]:
        words, last = self._words(source), NIBBLES - 1
        top = load(self._nibble(source, last, S4)) * 16.0**last
        word = sum((load(self._nibble(source, i)) * 16.0**i for i in range(last)), top)
        return [Nest(Body.of(words.shape, [(words, word)]), F64), *Panels(self.width).fill(words, laid)]

    def restore(self, laid: View, source: View) -> list[Nest]:
        words = self._words(source)
        above = [floor(load(words) / 16.0**i) for i in range(NIBBLES + 1)]
        stores = [(self._nibble(source, i), above[i] - 16 * above[i + 1]) for i in range(NIBBLES)]
        return [*Panels(self.width).restore(laid, words), Nest(Body.of(words.shape, stores), F64)]


def panel_width(target: Target, lanes: int, columns: int) -> int:
    return int(min(target.tile[1] * lanes, round_up(columns, lanes)))


def panel_lines(v: Vectors, panels: Ref, panel: int, width: int, group: Int, columns: int) -> Lines:
    """The vectors of one group of `width` columns. `panels` has the axes (panel, k, column)."""
    offsets = range(0, columns, v.lanes)
    if width % panel:
        places = [((first := group * width + j) // panel, first % panel) for j in offsets]
    else:
        places = [(group * (width // panel) + j // panel, j % panel) for j in offsets]
    return Lines(
        [panels.moved(number, 0, column).address for number, column in places], panels.strides[-2], panels.dtype
    )
