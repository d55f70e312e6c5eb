"""Seeded arrays in any layout, against pages that end the process when they are touched."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

PAGE = mmap.PAGESIZE
POISON = 0xFF  # a NaN in f64, f32, bf16, f16 and f8
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 33, 67)  # primes, and either side of each vector width

_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] | None = None  # the axes, outermost first
    steps: tuple[int, ...] | None = None  # for each axis: 1 is dense, 2 every other element, -1 reversed, 0 broadcast
    unaligned: bool = False
    read_only: bool = False
    at_start: bool = False  # touches the guard before it, not the one after; so does any reversed array


DENSE = Layout()


def transposed(rank):
    return Layout(order=tuple(reversed(range(rank))))


def channels_last(rank):
    return Layout(order=(0, *range(2, rank), 1))


def guarded(values, layout=DENSE):
    """A copy of `values` that ends at a guard page, with poison in its gaps. A broadcast axis repeats index 0."""
    values = np.asarray(values)
    steps = layout.steps or (1,) * values.ndim
    strides, pitch = [0] * values.ndim, values.itemsize
    for axis in reversed(layout.order or range(values.ndim)):
        strides[axis] = pitch * steps[axis]
        pitch *= max(values.shape[axis] * abs(steps[axis]), 1)
    reaches = [stride * (n - 1) for stride, n in zip(strides, values.shape) if values.size]
    span = sum(map(abs, reaches)) + values.itemsize * bool(values.size)
    room = (span // PAGE + 1) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    usable = pages[PAGE:-PAGE]
    usable[:] = POISON
    start = layout.unaligned if layout.at_start or min(steps, default=1) < 0 else room - span - layout.unaligned
    first = PAGE + start - sum(reach for reach in reaches if reach < 0)
    array = np.ndarray(values.shape, values.dtype, pages, first, strides)
    array[...] = values[tuple(slice(None if step else 1) for step in steps)]
    array.flags.writeable = not layout.read_only
    assert _mprotect(pages.ctypes.data, pages.size, 0) == 0
    assert _mprotect(usable.ctypes.data, room, mmap.PROT_READ | (0 if layout.read_only else mmap.PROT_WRITE)) == 0
    return array


def poisoned(shape, dtype=np.float32, layout=DENSE):
    """A guarded array for `out=`."""
    element = np.full(np.dtype(dtype).itemsize, POISON, np.uint8).view(dtype).reshape(())
    return guarded(np.broadcast_to(element, shape), layout)


def is_untouched(out):
    """Whether a `poisoned` array, and everything around it, is as it was made."""
    return bool((out.base[PAGE:-PAGE] == POISON).all())


def written(call, shape, dtype=np.float32, layout=DENSE):
    """What `call(out)` writes to a guarded `out`. It must return `out`, and write nothing around or between."""
    out = poisoned(shape, dtype, layout)
    assert call(out) is out
    result = out.copy()
    out[...] = poisoned((), dtype)
    assert is_untouched(out), "memory outside the result was written"
    return result


def normal(*shape, dtype=np.float32, layout=DENSE, seed=0):
    """Guarded standard-normal values, the same on every run."""
    return guarded(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype), layout)


def wide(array):
    return np.asarray(array).astype(np.float64)


@st.composite
def shapes(draw, min_rank=0, max_rank=12, most=4000):
    """Shapes of at most `most` elements. About one in ten is empty."""
    shape = []
    for _ in range(draw(st.integers(min_rank, min(max_rank, min_rank + 3)) | st.integers(min_rank, max_rank))):
        shape.append(draw(st.sampled_from([n for n in SIZES if n <= most])))
        most //= shape[-1]
    if shape and draw(st.sampled_from(range(10))) == 5:
        shape[0] = 0
    return tuple(draw(st.permutations(shape)))


def broadcastable(shape):
    """Shapes that broadcast to `shape`."""
    full = st.tuples(*(st.sampled_from([n, n, 1]) for n in shape))
    return st.builds(lambda own, dropped: own[dropped:], full, st.just(0) | st.integers(0, len(shape)))


def layouts(rank, output=False):
    """Transposed, sliced, reversed and unaligned layouts; for inputs, broadcast and read-only ones too."""
    steps = st.sampled_from([1, 1, 1, -1, 2, -2] + ([] if output else [0]))
    return st.builds(
        Layout,
        st.none() | st.permutations(range(rank)).map(tuple),
        st.none() | st.tuples(*[steps] * rank),
        st.booleans(),
        st.just(False) if output else st.booleans(),
        st.booleans(),
    )


def operands(shape, dtype=np.float32):
    """Guarded standard-normal inputs, in any layout."""
    return st.builds(
        lambda layout, seed: normal(*shape, dtype=dtype, layout=layout, seed=seed),
        layouts(len(shape)),
        st.integers(0, 1000),
    )
