"""Softmax and the normalizations."""

import numpy as np

from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles.bounds import Bounds

NORM_ERROR = 5e-7


def softmax(x: np.ndarray, axis: int, logarithm: bool, epsilon: float) -> Bounds:
    """`epsilon` is that of the type in which the sums may be kept."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    log = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    relative = max(10 * EPS, epsilon)
    if logarithm:
        return Bounds.exact(log).widened(max(50 * EPS, epsilon), EPS)
    return Bounds.exact(np.exp(log)).widened(relative, EPS / 128)


def normalize(
    x: np.ndarray,
    scale: np.ndarray | None,
    shift: np.ndarray | None,
    eps: float,
    mean: np.ndarray | None,
    variance: np.ndarray | None,
    axes: tuple[int, ...] = (-1,),
) -> dict[str, Bounds]:
    """(x - mean) / sqrt(variance + eps) * scale + shift along `axes`. A missing statistic is computed."""
    mean = x.mean(axes) if mean is None else mean
    centred = x - np.expand_dims(mean, axes)
    variance = np.square(centred).mean(axes) if variance is None else variance
    gain = (1 if scale is None else scale) / np.sqrt(np.expand_dims(variance, axes) + eps)
    offset = 0.0 if shift is None else shift
    # The error follows the sizes of the terms where they cancel.
    terms = (abs(x) + abs(np.expand_dims(mean, axes))) * abs(gain) + np.abs(offset)
    # The sums behind both statistics are exact in f32 while they count at most 2^24 quarters, or sixteenths.
    in_quarters = not (x * 4 % 1).any() and not (mean * 4 % 1).any()
    counts = np.maximum(4 * abs(x).sum(axes), 16 * np.square(centred).sum(axes))
    error = 0 if in_quarters and counts.max(initial=0) <= 2**24 else NORM_ERROR
    return {
        "dst": Bounds.exact(centred * gain + offset).widened(absolute=NORM_ERROR * terms),
        "mean": Bounds.exact(mean).widened(error),
        "variance": Bounds.exact(variance).widened(error),
    }
