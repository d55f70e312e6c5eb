"""Convolution, pooling, resampling and LRN, each as a loop over the taps of its window."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles.bounds import Bounds

Sizes = Sequence[int]
Padding = Sequence[tuple[int, int]]


def pad(x: np.ndarray, padding: Padding, value: float = 0.0) -> np.ndarray:
    """Pads the trailing dimensions; a negative amount crops."""
    pairs = [(0, 0)] * (x.ndim - len(padding)) + list(padding)
    x = np.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], constant_values=value)
    return x[tuple(slice(max(-before, 0), size - max(-after, 0)) for (before, after), size in zip(pairs, x.shape))]


def crop(x: np.ndarray, padding: Padding) -> np.ndarray:
    """The inverse of `pad`."""
    return pad(x, [(-before, -after) for before, after in padding])


def taps(x: np.ndarray, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Iterator[tuple[tuple, np.ndarray]]:
    """Each tap of the window, with the view of `x` that it meets over all of the window's positions."""
    axes = list(zip(x.shape[x.ndim - len(kernel) :], kernel, stride, dilation))
    for tap in np.ndindex(*kernel):
        spans = [slice(t * d, size - (k - 1 - t) * d, s) for t, (size, k, s, d) in zip(tap, axes)]
        yield tap, x[tuple([slice(None)] * (x.ndim - len(kernel)) + spans)]


def _mix(matrices: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Applies one (outputs, inputs) matrix to each group of channels."""
    (groups, outputs, inputs), (batch, _, *spatial) = matrices.shape, x.shape
    product = np.ascontiguousarray(matrices) @ x.reshape(batch, groups, inputs, math.prod(spatial))
    return product.reshape(batch, groups * outputs, *spatial)


def conv(x: np.ndarray, w: np.ndarray, stride: Sizes, padding: Padding, dilation: Sizes, groups: int) -> np.ndarray:
    grouped = w.reshape(groups, -1, *w.shape[1:])
    seen = taps(pad(x, padding), w.shape[2:], stride, dilation)
    return reduce(np.add, (_mix(grouped[(..., *tap)], view) for tap, view in seen))


def deconv(x: np.ndarray, w: np.ndarray, stride: Sizes, padding: Padding, dilation: Sizes, groups: int) -> np.ndarray:
    grouped = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    extents = [(size - 1) * s + (k - 1) * d + 1 for size, k, s, d in zip(x.shape[2:], w.shape[2:], stride, dilation)]
    full = np.zeros((x.shape[0], groups * w.shape[1], *extents))
    for tap, view in taps(full, w.shape[2:], stride, dilation):
        view += _mix(grouped[(..., *tap)], x)
    return crop(full, padding)


def pool(
    x: np.ndarray, lowest: float, algorithm: str, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> Bounds:
    """A maximum over nothing but padding may be anything from -inf to `lowest`, the source type's least value."""

    def fold(function: np.ufunc, values: np.ndarray, outside: float) -> np.ndarray:
        return reduce(function, (view for _, view in taps(pad(values, padding, outside), kernel, stride, dilation)))

    if algorithm == "max":
        largest = fold(np.maximum, x, -np.inf)
        return Bounds(largest, np.maximum(largest, lowest))
    count = fold(np.add, np.ones(x.shape[2:]), float(algorithm == "avg_include_padding"))
    return Bounds.exact(fold(np.add, x, 0.0) / count).widened(2 * EPS)  # the divisor may be applied as a reciprocal


def interpolate(x: np.ndarray, size: Sizes, coordinates: type[np.floating]) -> np.ndarray:
    for axis, result in enumerate(size, 2):
        source, middles = x.shape[axis], np.arange(result, dtype=coordinates) + 0.5
        centre = np.clip(middles * source / result - 0.5, 0, source - 1).astype(np.float64)
        weight = (centre % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        left, right = (x.take(edge(centre).astype(int), axis) for edge in (np.floor, np.ceil))
        x = left * (1 - weight) + right * weight
    return x


def in_either_precision(blend: Callable[..., np.ndarray], x: np.ndarray, error: float) -> Bounds:
    """Bounds that hold `blend(x, kind)` with coordinates in f64 and in f32. `error` is relative to the terms' sizes."""
    kinds = np.float64, np.float32
    exact, rounded = (Bounds.exact(blend(x, kind)).widened(absolute=error * blend(abs(x), kind)) for kind in kinds)
    return Bounds(np.minimum(exact.low, rounded.low), np.maximum(exact.high, rounded.high))


def resample(x: np.ndarray, size: Sizes, algorithm: str) -> Bounds:
    """Output pixel o has its centre at (o + 1/2) * source / result - 1/2: exactly, or in f32 as in oneDNN."""
    if algorithm == "nearest":
        for axis, result in enumerate(size, 2):
            x = x.take((2 * np.arange(result) + 1) * x.shape[axis] // (2 * result), axis)
        return Bounds.exact(x)
    return in_either_precision(lambda values, kind: interpolate(values, size, kind), x, 7 * EPS)


def neighbours(terms: np.ndarray, size: int, algorithm: str) -> tuple[np.ndarray, int]:
    """The sums over LRN's window, and the divisor of alpha. An even size sums one neighbour fewer."""
    half = (size - 1) // 2
    spans = [True] + [False] * (terms.ndim - 2) if algorithm == "across_channels" else [True] * (terms.ndim - 2)
    kernel, ones = [2 * half * span + 1 for span in spans], [1] * len(spans)
    padded = pad(terms, [(half * span, half * span) for span in spans])
    return reduce(np.add, (view for _, view in taps(padded, kernel, ones, ones))), size ** sum(spans)


def lrn(x: np.ndarray, size: int, algorithm: str, alpha: float, beta: float, k: float) -> Bounds:
    """x / (k + alpha * mean of the squares in the window)^beta."""
    squares, summands = neighbours(x * x, size, algorithm)
    return Bounds.exact(x * (k + alpha * squares / summands) ** -beta).widened(EPS * min(max(summands, 4), 8))
