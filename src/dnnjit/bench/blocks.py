"""Large arrays a block at a time, so that their float64 temporaries stay small."""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

MOST_VALUES = 1 << 22  # in one block, or in all the arrays of one slice of a call

Shape = tuple[int, ...]


def blocks(shape: Shape, whole: Collection[int] = ()) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a shape, and never cut the `whole` axes."""
    steps, count = [max(size, 1) for size in shape], math.prod(shape)
    for axis, size in enumerate(shape):
        if count > MOST_VALUES and axis not in whole:
            steps[axis] = max(1, MOST_VALUES * size // count)
            count = count // size * steps[axis]
    for position in np.ndindex(*(max(1, -(-size // step)) for size, step in zip(shape, steps))):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(position, steps))


def filled(shape: Shape, make: Callable[[Shape], np.ndarray], whole: Collection[int] = ()) -> np.ndarray:
    """An array of which `make` gives each block, from the block's shape."""
    if math.prod(shape) <= MOST_VALUES:
        return make(shape)
    array = None
    for index in blocks(shape, whole):
        block = make(np.broadcast_to(0, shape)[index].shape)
        array = np.empty(shape, block.dtype) if array is None else array
        array[index] = block
    assert array is not None
    return array
