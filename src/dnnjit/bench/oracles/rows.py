"""Softmax and layer normalization."""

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
) -> dict[str, Bounds]:
    """(x - mean) / sqrt(variance + eps) * scale + shift along the last axis. A missing statistic is computed."""
    mean = x.mean(-1) if mean is None else mean
    centred = x - mean[..., None]
    variance = np.square(centred).mean(-1) if variance is None else variance
    gain = (1 if scale is None else scale) / np.sqrt(variance[..., None] + eps)
    offset = 0.0 if shift is None else shift
    terms = (abs(x) + abs(mean[..., None])) * abs(gain) + np.abs(offset)  # the error follows these where they cancel
    return {
        "dst": Bounds.exact(centred * gain + offset).widened(absolute=NORM_ERROR * terms),
        "mean": Bounds.exact(mean).widened(NORM_ERROR),
        "variance": Bounds.exact(variance).widened(NORM_ERROR),
    }
