"""Sliding windows in float64 NumPy, one tap at a time. Each oracle gives `(want, magnitude)`."""

from functools import reduce

import numpy as np
from hypothesis import strategies as st

from support.arrays import DENSE, channels_last, layouts, normal, wide
from support.checks import assert_close

WINOGRAD_ERROR = {"float32": 2e-5, "float64": 1e-12}  # of the largest output
LAYOUTS = {"first": lambda rank: DENSE, "last": channels_last}


def each(value, rank):
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def spans(kernel, dilation):
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, each(dilation, len(kernel)))]


def pairs(padding, same):
    """`same` is the total along each axis that "same" stands for."""
    if padding == "same":
        return [(total // 2, total - total // 2) for total in same]
    return [each(item, 2) for item in each(padding, len(same))]


def window_padding(extents, kernel, stride, padding, dilation):
    axes = zip(extents, each(stride, len(kernel)), spans(kernel, dilation))
    return pairs(padding, [max(0, (n - 1) // step * step + span - n) for n, step, span in axes])


def padded(x, pads, value=0):
    """Negative padding crops."""
    x = np.pad(x, [(0, 0), (0, 0), *np.maximum(pads, 0)], constant_values=value)
    return x[(..., *(slice(max(0, -before), n + min(0, after)) for n, (before, after) in zip(x.shape[2:], pads)))]


def taps(x, kernel, stride, dilation):
    """Each tap, with the view of `x` that it sees from all the windows."""
    rooms = [n - span + 1 for n, span in zip(x.shape[2:], spans(kernel, dilation))]
    for tap in np.ndindex(*kernel):
        axes = zip(tap, each(dilation, len(kernel)), rooms, each(stride, len(kernel)))
        yield tap, x[(..., *(slice(t * d, t * d + room, step) for t, d, room, step in axes))]


def _mixed(x, w):
    """x (N, C, ...) times w (groups, outputs, inputs), at every pixel."""
    (groups, outputs, inputs), (images, _, *extents) = w.shape, x.shape
    return (w @ x.reshape(images, groups, inputs, np.prod(extents))).reshape(images, groups * outputs, *extents)


@np.errstate(all="ignore")
def _with_bias(linear, x, w, bias):
    x, w = wide(x), wide(w)
    bias = 0 if bias is None else np.expand_dims(wide(bias), tuple(range(1, x.ndim - 1)))
    return linear(x, w) + bias, linear(abs(x), abs(w)) + abs(bias)


def conv(x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    def linear(x, w):
        x = padded(x, window_padding(x.shape[2:], w.shape[2:], stride, padding, dilation))
        grouped = w.reshape(groups, len(w) // groups, *w.shape[1:])
        return sum(_mixed(seen, grouped[(..., *tap)]) for tap, seen in taps(x, w.shape[2:], stride, dilation))

    return _with_bias(linear, x, w, bias)


def deconv(x, w, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    def linear(x, w):
        steps, reach = np.array(each(stride, x.ndim - 2)), np.array(spans(w.shape[2:], dilation))
        full = np.zeros((len(x), w.shape[1] * groups, *((np.array(x.shape[2:]) - 1) * steps + reach)))
        grouped = w.reshape(groups, len(w) // groups, *w.shape[1:]).swapaxes(1, 2)
        for tap, seen in taps(full, w.shape[2:], stride, dilation):
            seen += _mixed(x, grouped[(..., *tap)])
        crops = zip(pairs(padding, reach - steps), each(output_padding, len(steps)))
        return padded(full, [(-before, more - after) for (before, after), more in crops])

    return _with_bias(linear, x, w, bias)


ORACLES = {"conv": conv, "deconv": deconv}


@np.errstate(all="ignore")
def pool(x, algorithm, kernel, *, stride=None, padding=0, dilation=1):
    x = wide(x)
    kernel = x.shape[2:] if kernel is None else each(kernel, x.ndim - 2)
    stride = stride or kernel
    pads = window_padding(x.shape[2:], kernel, stride, padding, dilation)

    def fold(function, values, fill):
        return reduce(function, (seen for _, seen in taps(padded(values, pads, fill), kernel, stride, dilation)))

    if algorithm == "max":
        return fold(np.maximum, x, -np.inf), 0
    counts = fold(np.add, np.ones_like(x), algorithm == "avg_include_padding")
    return fold(np.add, x, 0) / counts, fold(np.add, abs(x), 0) / counts


def assert_convolved(got, want, magnitude, algorithm="auto"):
    """Direct sums are right to their rounding, and the others to what Winograd promises."""
    if algorithm == "direct":
        assert_close(got, want, magnitude)
    else:
        allowed = WINOGRAD_ERROR[got.dtype.name] * abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(wide(got), want, rtol=0, atol=allowed, strict=True)


def weights(name, channels, outputs, kernel, groups=1, **options):
    """Standard-normal weights for `conv` or `deconv` from so many channels to so many."""
    first, second = (outputs, channels) if name == "conv" else (channels, outputs)
    return normal(first, second // groups, *kernel, seed=1, **options)


def image_layouts(rank, output=False):
    return st.sampled_from([channels_last(rank), DENSE]) | layouts(rank, output)


@st.composite
def geometries(draw):
    """The image's extents, a kernel that fits them, and its stride, padding and dilation."""
    rank = draw(st.sampled_from([2, 1, 3]))

    def for_each_axis(*values):
        return list(draw(st.tuples(*[st.sampled_from(values)] * rank)))

    kernel, stride, dilation = for_each_axis(3, 1, 2, 4, 5), for_each_axis(1, 1, 2, 3), for_each_axis(1, 1, 1, 2)
    pads = list(zip(for_each_axis(1, 0, 2, -1, 6), for_each_axis(1, 0, 3, -2)))
    rooms = for_each_axis(*{1: (37, 0, 8, 130), 2: (9, 0, 3, 18), 3: (4, 0, 1, 7)}[rank])
    extents = [max(4, span - sum(pad) + room) for span, pad, room in zip(spans(kernel, dilation), pads, rooms)]
    padding = draw(st.sampled_from([pads, pads, pads, "same"]))
    return extents, kernel, {"stride": stride, "padding": padding, "dilation": dilation}
