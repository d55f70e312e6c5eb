"""Reductions along axes, and weighted sums of arrays."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dnnjit.bench.blocks import blocks
from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles.bounds import Bounds

MEAN_ERROR = EPS  # the count's reciprocal may be rounded, and then the product
NORM_ERROR = 5 * EPS
EXACT: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum, "sum": np.add, "mul": np.multiply}


Term = Callable[[np.ndarray], np.ndarray]


def _folded(x: np.ndarray, fold: np.ufunc, axes: tuple[int, ...], term: Term = np.asarray) -> np.ndarray:
    """In float64, a block at a time. It keeps the reduced axes."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    parts = (fold.reduce(term(x[index].astype(np.float64)), axes, keepdims=True) for index in blocks(x.shape, kept))
    return functools.reduce(fold, parts)


def reduce(
    x: np.ndarray, algorithm: str, axis: tuple[int, ...], keepdims: bool, p: float = 2, eps: float = 0
) -> Bounds:
    """The driver always keeps the reduced axes."""
    if algorithm in EXACT:
        return Bounds.exact(_folded(x, EXACT[algorithm], axis))
    if algorithm == "mean":
        return Bounds.exact(_folded(x, np.add, axis) / math.prod(x.shape[i] for i in axis)).widened(MEAN_ERROR)
    powers = _folded(x, np.add, axis, lambda values: abs(values) ** p)
    guarded = np.maximum(powers, eps) if algorithm.endswith("max") else powers + eps
    return Bounds.exact(guarded if "power_p" in algorithm else guarded ** (1 / p)).widened(NORM_ERROR)


def weighted_sum(arrays: Sequence[np.ndarray], scales: Sequence[float]) -> Bounds:
    """Exact where every scale is a multiple of 1/64; else each term may round."""
    terms = np.array([scale * array for scale, array in zip(scales, arrays, strict=True)])
    result = Bounds.exact(terms.sum(0))
    if all(scale * 64 % 1 == 0 and abs(scale) * len(scales) <= 256 for scale in scales):
        return result
    return result.widened(absolute=len(terms) * EPS / 2 * abs(terms).sum(0))
