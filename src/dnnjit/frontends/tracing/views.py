"""NumPy's rules for reshaping and indexing, on views."""

from collections.abc import Sequence
from math import prod
from numbers import Integral

from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.view import MAX_RANK, Shape, View
from dnnjit.ops.operands import broadcasts_to
from dnnjit.ops.options import as_axis, as_integer


def whole_numbers(name: str, given: Sequence[object]) -> Shape:
    """From `f(2, 3)` or `f((2, 3))`."""
    items = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    if len(items) > MAX_RANK:
        raise InvalidArguments(f"{name} has {len(items)} dimensions; at most {MAX_RANK} are allowed")
    return tuple(as_integer(name, item) for item in items)


def resolved_shape(old: Shape, shape: Shape) -> Shape:
    """With the extent that a -1 stands for."""
    known = prod(n for n in shape if n != -1)
    filled = tuple(prod(old) // known if n == -1 and known > 0 else n for n in shape)
    if shape.count(-1) > 1 or min(filled, default=0) < 0 or prod(filled) != prod(old):
        raise InvalidArguments(f"{old} cannot become {shape}; use a shape of {prod(old)} elements, with at most one -1")
    return filled


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in row-major order, or None where no strides express that."""
    if not view.size:
        return view.restride(shape, [0] * len(shape))
    old = [(n, stride) for n, stride in zip(view.shape, view.strides) if n > 1]
    strides, left, step = [], 1, 0  # of the run of memory that is being handed out, from its innermost end
    for n in reversed(shape):
        while left % n:
            extent, stride = old.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * extent, step if left > 1 else stride
        strides.append(step)
        left, step = left // n, step * n
    return view.restride(shape, [stride if n > 1 else 0 for n, stride in zip(shape, reversed(strides))])


def permuted(view: View, axes: Shape) -> View:
    order = [as_axis(axis, view.rank) for axis in axes]
    if sorted(order) != list(range(view.rank)):
        raise InvalidArguments(f"axes is {axes}; name each of 0 to {view.rank - 1} once")
    return view.permute(order)


def broadcast(view: View, shape: Shape) -> View:
    if not broadcasts_to(view.shape, shape) or min(shape, default=0) < 0:
        raise InvalidArguments(f"{view.shape} does not broadcast to {shape}: each dimension must be equal, or 1")
    return view.broadcast(shape)


def indexed(view: View, index: object) -> View:
    """Basic indexing: whole numbers, slices, None and one ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = sum(item is Ellipsis for item in items)
    taken = sum(item is not None for item in items) - ellipses
    if ellipses > 1 or taken > view.rank:
        raise InvalidArguments(f"the index names {taken} axes, but the value has shape {view.shape}")
    axis, skipped = 0, view.rank - taken
    for item in items:
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            view, axis = view.insert(axis), axis + 1
        elif isinstance(item, slice):
            view, axis = _sliced(view, axis, item), axis + 1
        elif isinstance(item, Integral) and not isinstance(item, bool):
            if not -view.shape[axis] <= int(item) < view.shape[axis]:
                raise InvalidArguments(f"the index {shown(item)} is outside an axis of {view.shape[axis]}")
            view = view.at(axis, int(item) % view.shape[axis])
        else:
            raise InvalidArguments(f"an index is a {type(item).__name__}; use whole numbers and slices, or dj.gather")
    return view


def _sliced(view: View, axis: int, item: slice) -> View:
    try:
        chosen = range(view.shape[axis])[item]
    except InvalidArguments:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArguments(
            f"the slice {':'.join(map(shown, (item.start, item.stop, item.step)))} is not valid: {error}"
        ) from None
    return view.slice(axis, chosen.start if chosen else 0, len(chosen), chosen.step if len(chosen) > 1 else 1)
