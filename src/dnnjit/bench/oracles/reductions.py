"""Reductions along axes, and weighted sums of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles.bounds import Bounds

MEAN_ERROR = EPS  # the count's reciprocal may be rounded, and then the product
NORM_ERROR = 5 * EPS
EXACT: dict[str, Callable[..., Any]] = {"max": np.max, "min": np.min, "sum": np.sum, "mul": np.prod}


def reduce(
    x: np.ndarray, algorithm: str, axis: tuple[int, ...], keepdims: bool, p: float = 2, eps: float = 0
) -> Bounds:
    if algorithm in EXACT:
        return Bounds.exact(EXACT[algorithm](x, axis, keepdims=keepdims))
    if algorithm == "mean":
        return Bounds.exact(np.mean(x, axis, keepdims=keepdims)).widened(MEAN_ERROR)
    powers = np.sum(abs(x) ** p, axis, keepdims=keepdims)
    guarded = np.maximum(powers, eps) if algorithm.endswith("max") else powers + eps
    return Bounds.exact(guarded if "power_p" in algorithm else guarded ** (1 / p)).widened(NORM_ERROR)


def weighted_sum(arrays: Sequence[np.ndarray], scales: Sequence[float]) -> Bounds:
    """Exact where every scale is a multiple of 1/64; else each term may round."""
    terms = np.array([scale * array for scale, array in zip(scales, arrays, strict=True)])
    result = Bounds.exact(terms.sum(0))
    if all(scale * 64 % 1 == 0 and abs(scale) * len(scales) <= 256 for scale in scales):
        return result
    return result.widened(absolute=len(terms) * EPS / 2 * abs(terms).sum(0))
