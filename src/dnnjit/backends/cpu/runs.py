"""Ways to cut an axis into pieces whose sizes are compiled in and whose number need not be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dnnjit.core.view import ceil_div
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import Int


def is_(size: Int, value: int) -> bool:
    """Whether a size is known, while generating, to be `value`."""
    return isinstance(size, int) and size == value


def share(part: Int, parts: Int, total: Int) -> tuple[Int, Int]:
    """The range of one of `parts` near-equal shares."""
    return (0, total) if is_(parts, 1) else (part * total // parts, (part + 1) * total // parts)


@dataclass(frozen=True)
class Run(Spec):
    """An axis as whole steps and a remainder."""

    steps: Int
    rest: int

    @staticmethod
    def of(extent: int, step: int, mark: Callable[[int], Int] = runtime) -> "Run":
        return Run(mark(extent // step) if extent >= step else 0, extent % step)

    @property
    def total(self) -> Int:
        return self.steps + bool(self.rest)

    def each(self, k: Kernel, step: int, first: Int = 0, last: Int = None) -> Iterator[tuple[Int, int]]:
        """The number and the size of each piece from `first` to `last`, a range that must not be empty, or of all
        pieces.
        """
        if not is_(self.steps, 0):
            for number in k.loop(first, self.steps if last is None else k.min(last, self.steps)):
                yield number, step
        if self.rest:
            with k.when(last is None or last > self.steps):
                yield self.steps, self.rest


@dataclass(frozen=True)
class RowTiles(Spec):
    """Rows as near-equal tiles: first the `tall` ones of `height` rows, then some of one row less. No tile is thin."""

    height: int
    count: Int
    tall: Int  # how many tiles have the full height; None where there is a single tile

    @staticmethod
    def of(rows: int, most: int) -> "RowTiles":
        count = ceil_div(rows, most)
        height = ceil_div(rows, count)
        if count == 1:
            return RowTiles(height, 1, None)
        return RowTiles(height, runtime(count), runtime(rows - count * (height - 1)))

    def first_row(self, k: Kernel, tile: Int) -> Int:
        return tile * self.height if self.tall is None else tile * (self.height - 1) + k.min(tile, self.tall)

    def each(self, k: Kernel, start: Int, stop: Int) -> Iterator[tuple[Int, Int, int]]:
        """Each tile of a range: its number, its first row and its height."""
        if self.tall is None:
            yield 0, 0, self.height
            return
        for tile in k.loop(start, k.min(stop, self.tall)):
            yield tile, tile * self.height, self.height
        for tile in k.loop(k.max(start, self.tall), stop) if self.height > 1 else ():
            yield tile, tile * (self.height - 1) + self.tall, self.height - 1


@dataclass(frozen=True)
class AnyRows(Spec):
    """Rows whose number is read when the kernel runs: whole tiles, and a last one with code for every height."""

    height: int
    rows: Int = None

    @property
    def count(self) -> Int:
        return ceil_div(self.rows, self.height)

    def each(self, k: Kernel, start: Int, stop: Int) -> Iterator[tuple[Int, Int, int]]:
        whole = self.rows // self.height
        for tile in k.loop(start, k.min(stop, whole)):
            yield tile, tile * self.height, self.height
        for height in range(1, self.height):
            with k.when((stop > whole) & (start < stop) & (self.rows % self.height).eq(height)):
                yield whole, whole * self.height, height
