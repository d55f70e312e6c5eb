"""Intervals that hold every right answer, and the comparison of an output with them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dnnjit.bench.dtypes import DTYPES, is_integer, store

Number = np.ndarray | float
F64_SLACK = 2 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Bounds:
    """Each right value lies in [low, high]. Both are NaN where it must be NaN, and one is where it may be anything.

    Where the data makes a result exact, `low is high`.
    """

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def exact(values: np.ndarray) -> "Bounds":
        return Bounds(values, values)

    def reshaped(self, shape: tuple[int, ...]) -> "Bounds":
        return Bounds(self.low.reshape(shape), self.high.reshape(shape))

    def widened(self, relative: float = 0.0, absolute: Number = 0.0) -> "Bounds":
        """Allows the larger of the two errors."""

        def error(values: np.ndarray) -> np.ndarray:
            return np.where(np.isfinite(values), np.maximum(relative * abs(values), absolute), 0)

        return Bounds(self.low - error(self.low), self.high + error(self.high))

    def map(self, function: Callable[[np.ndarray], np.ndarray], turn: Number | None = None) -> "Bounds":
        """The image under a function that is monotonic on each side of `turn`, over intervals this narrow."""
        if self.low is self.high:
            return Bounds.exact(function(self.low))
        points = [self.low, self.high] + ([] if turn is None else [np.clip(turn, self.low, self.high)])
        images = [function(point) for point in points]
        return Bounds(reduce(np.minimum, images), reduce(np.fmax, images))

    def rounded(self, in_f64: bool) -> "Bounds":
        """Allows one rounding in the arithmetic's type, and also none, as in a fused multiply-add."""
        low = self.low.astype(np.float32)
        if self.low is self.high and np.array_equal(low, self.low):
            return self
        if in_f64:
            return self.widened(F64_SLACK)
        high = self.high.astype(np.float32)
        lowest = np.where(np.isinf(low), low, np.minimum(self.low, low))
        return Bounds(lowest, np.where(np.isinf(high), high, np.maximum(self.high, high)))


def _stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    stored = store(values, dtype).astype(np.float64)
    if dtype == DTYPES["f8_e4m3"]:  # it overflows to NaN, which has no place in the order
        return np.where(np.isnan(stored), values * np.inf, stored)
    return stored


def compare(name: str, got: np.ndarray, bounds: Bounds) -> str:
    """Describes where `got` is not a rounding of a value within `bounds`. Empty where all is well."""
    if got.shape != bounds.low.shape:
        return f"{name} has shape {got.shape}, expected {bounds.low.shape}"
    with np.errstate(all="ignore"):
        values, low = got.astype(np.float64), _stored(bounds.low, got.dtype)
        high = low if bounds.low is bounds.high else _stored(bounds.high, got.dtype)
    right = (low <= values) & (values <= high)
    if right.all():
        return ""
    low_nan, high_nan = np.isnan(bounds.low), np.isnan(bounds.high)
    right |= (low_nan != high_nan) | (low_nan & (np.isnan(values) | is_integer(got.dtype)))
    if got.dtype == DTYPES["f8_e4m3"]:
        right |= np.isnan(values) & (np.isinf(low) | np.isinf(high))
    if right.all():
        return ""
    first = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
    expected = f"{low[first]:.9g}" + (f" to {high[first]:.9g}" if low[first] < high[first] else "")
    wrong = right.size - np.count_nonzero(right)
    return f"{name}{list(first)} is {values[first]:.9g}, expected {expected} ({wrong} of {right.size} wrong)"
