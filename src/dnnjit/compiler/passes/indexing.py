"""Carries views from one form's axes to another's, through the memory that both name.

An *anchor* is a view that holds each element of its buffer exactly once. So an address in that buffer tells an index
of the anchor's form, and with it an element of any of that form's other views.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from dnnjit.core.view import View
from dnnjit.ir.families import Nest


class Digit(NamedTuple):
    stride: int  # in the anchor
    extent: int
    other: int  # the stride of the other view


def covers(view: View) -> bool:
    """Whether it holds every element of its buffer, with repeats only along broadcast axes."""
    reach, start = view.dtype.size, view.offset
    for length, stride, n in sorted((abs(s), s, n) for s, n in zip(view.strides, view.shape) if s and n > 1):
        if length != reach:
            return False
        reach, start = reach * n, start + min(stride, 0) * (n - 1)
    return start == 0 and reach == view.buffer.nbytes and view.size > 0


def repeats(view: View) -> bool:
    return any(n > 1 and not stride for n, stride in zip(view.shape, view.strides))


def is_anchor(view: View) -> bool:
    return not repeats(view) and covers(view)


def _digits(anchor: View, other: View) -> tuple[list[Digit], int]:
    """The fewest digits of an address along which `other` is strided, the least first, and its offset at address 0."""
    digits: list[Digit] = []
    offset = other.offset
    for length, stride, n, step in sorted(
        (abs(s), s, n, step) for s, n, step in zip(anchor.strides, anchor.shape, other.strides) if n > 1
    ):
        if stride < 0:
            offset, step = offset + step * (n - 1), -step
        if digits and step == digits[-1].other * digits[-1].extent:
            digits[-1] = digits[-1]._replace(extent=digits[-1].extent * n)
        else:
            digits.append(Digit(length, n, step))
    return digits, offset


def carried(other: View, anchor: View, place: View) -> View | None:
    """At each index of `place`, a view of the anchor's buffer, the element of `other` that belongs with it.

    None where that is not strided: where a step along one of `place`'s axes would carry from one digit to the next.
    """
    digits, offset = _digits(anchor, other)
    low = [place.offset // digit.stride % digit.extent for digit in digits]
    high, strides = list(low), []
    offset += sum(start * digit.other for start, digit in zip(low, digits))
    for n, stride in zip(place.shape, place.strides):
        if n == 1 or not stride:
            strides.append(0)
            continue
        level = sum(digit.stride <= abs(stride) for digit in digits) - 1
        if level < 0 or stride % digits[level].stride:
            return None
        step = stride // digits[level].stride
        (high if step > 0 else low)[level] += step * (n - 1)
        if low[level] < 0 or high[level] >= digits[level].extent:
            return None
        strides.append(step * digits[level].other)
    return View(other.buffer, other.dtype, place.shape, tuple(strides), offset)


def all_carried(others: Iterable[View], anchor: View, place: View) -> list[View] | None:
    found = []
    for other in others:
        if (view := carried(other, anchor, place)) is None:
            return None
        found.append(view)
    return found


def refined(nest: Nest, anchor: View, others: Sequence[View]) -> Nest:
    """The nest with each axis split where its reads of the anchor's buffer would carry between digits."""
    edges = sorted({digit.stride for other in others for digit in _digits(anchor, other)[0]}, reverse=True)
    places = [view for view in nest.epilogue.inputs if view.buffer is anchor.buffer]
    epilogue, reduced = nest.epilogue, list[int]()
    axis = 0
    for old, n in enumerate(nest.epilogue.shape):
        cuts = [n]  # each divides the one before
        for stride in (abs(place.strides[old]) for place in places if place.strides[old]):
            for edge in edges:
                if edge % stride == 0 and 1 < edge // stride < cuts[-1] and cuts[-1] % (edge // stride) == 0:
                    cuts.append(edge // stride)
        extents = [outer // inner for outer, inner in pairwise([*cuts, 1])]
        if len(extents) > 1:
            epilogue = epilogue.map(lambda view, axis=axis, extents=extents: view.split(axis, *extents))  # type: ignore[misc]
        reduced += range(axis, axis + len(extents)) if old in nest.reduced else ()
        axis += len(extents)
    return Nest(epilogue, nest.compute_type, tuple(reduced))
