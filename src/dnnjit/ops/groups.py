"""Parameters that serve groups of neighbouring elements, such as a scale for each 32 values along an axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from dnnjit.core.view import Buffer, Shape, View, pieces
from dnnjit.ir.families import Nest

Piece = tuple[int, int, int]  # the first group's number, how many groups, and their length


@dataclass(frozen=True)
class Grouping:
    """Each axis of `lengths` is cut into groups of that length. The last group may be shorter."""

    shape: Shape
    lengths: Mapping[int, int]

    def boxes(self) -> Iterator["Box"]:
        """The few parts of the shape in which all groups are alike."""
        axes = sorted(self.lengths)
        for chosen in product(*(pieces(self.shape[axis], self.lengths[axis]) for axis in axes)):
            yield Box(self, dict(zip(axes, chosen)))


@dataclass(frozen=True)
class Box:
    """Writes each grouped axis as two: the group, and the member."""

    grouping: Grouping
    pieces: Mapping[int, Piece]

    def elements(self, view: View) -> View:
        """For a view that has an index for each element."""
        for axis, (first, count, length) in reversed(list(self.pieces.items())):
            view = view.slice(axis, first * self.grouping.lengths[axis], count * length).split(axis, count, length)
        return view

    def groups(self, view: View, axes: Sequence[int] | None = None) -> View:
        """For a view that has an index for each group along `axes`, by default all, and for each element elsewhere."""
        for axis, (first, count, length) in reversed(list(self.pieces.items())):
            if axes is None or axis in axes:
                view = view.slice(axis, first, count).insert(axis + 1)
                view = view.broadcast((*view.shape[: axis + 1], length, *view.shape[axis + 2 :]))
            else:
                view = Box(self.grouping, {axis: (first, count, length)}).elements(view)
        return view

    def axis(self, axis: int) -> int:
        """Where an axis of the whole shape now is. If it is grouped, its members are the next axis."""
        return axis + sum(other < axis for other in self.pieces)


@dataclass(frozen=True)
class Repeated:
    """`wide` is a temporary in which each value of `source` is repeated for the members of its group."""

    wide: View
    source: View
    lengths: Mapping[int, int]

    def fill(self) -> Iterator[Nest]:
        for box in Grouping(self.wide.shape, self.lengths).boxes():
            yield Nest.copy(box.groups(self.source), box.elements(self.wide))


def without_repeats(nest: Nest, repeated: Mapping[Buffer, Repeated]) -> Iterator[Nest]:
    """The nest with its grouped axes split, so that it reads grouped parameters where they are."""
    shape, lengths, direct = nest.epilogue.shape, dict[int, int](), dict[View, Repeated]()
    for view in nest.epilogue.inputs:
        found = repeated.get(view.buffer)
        if found is None or found.wide.rank > len(shape) or view != found.wide.broadcast(shape):
            continue
        own = {axis + len(shape) - found.wide.rank: length for axis, length in found.lengths.items()}
        cuts_a_sum = any(axis in nest.reduced and shape[axis] % length for axis, length in own.items())
        if not cuts_a_sum and all(lengths.get(axis, length) == length for axis, length in own.items()):
            lengths |= own
            source = found.source.broadcast(
                [found.source.shape[axis - len(shape)] if axis in own else n for axis, n in enumerate(shape)]
            )
            direct[view] = Repeated(view, source, own)
    if not direct:
        yield nest
        return
    for box in Grouping(shape, lengths).boxes():
        views = [
            box.groups(direct[view].source, list(direct[view].lengths)) if view in direct else box.elements(view)
            for view in nest.epilogue.views
        ]
        reduced = [box.axis(axis) + digit for axis in nest.reduced for digit in range(1 + (axis in lengths))]
        yield replace(nest, epilogue=replace(nest.epilogue, views=tuple(views)), reduced=tuple(reduced))
