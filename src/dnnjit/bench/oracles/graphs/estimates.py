"""A value on its way through a graph, with how far a right implementation's may lie from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from dnnjit.bench.dtypes import DTYPES, EPS, is_integer, store
from dnnjit.bench.oracles.bounds import Bounds, Number

SUM_ERROR = 16 * EPS  # of the sum of the terms' sizes
# The errors of a sum's terms are independent, so their total is within so many roots of the sum of their squares.
# Adding their sizes instead would allow any answer after two long products.
ROOTS = 6


@dataclass(frozen=True)
class Estimate:
    stored: np.ndarray  # of any type, so that a large input is widened only in parts
    error: Number = 0.0  # broadcasts to it

    @property
    def value(self) -> np.ndarray:
        return np.asarray(self.stored).astype(np.float64, copy=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.stored)

    @property
    def is_exact(self) -> bool:
        return not np.any(self.error)

    @property
    def bounds(self) -> Bounds:
        value = self.value
        if self.is_exact:
            return Bounds.exact(value)
        error = np.where(np.isfinite(value), self.error, 0)
        return Bounds(value - error, value + error)

    @staticmethod
    def of(bounds: Bounds) -> "Estimate":
        if bounds.low is bounds.high:
            return Estimate(bounds.low)
        width = np.where(bounds.low < bounds.high, bounds.high - bounds.low, 0)
        return Estimate((bounds.low + bounds.high) / 2, width / 2)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Estimate":
        return Estimate(move(self.stored), 0.0 if self.is_exact else move(np.broadcast_to(self.error, self.shape)))

    def widened(self, relative: float, absolute: Number = 0.0) -> "Estimate":
        error = np.asarray(abs(self.value))
        error[~np.isfinite(error)] = 0
        error *= relative
        error += self.error * (1 + relative) + absolute
        return Estimate(self.stored, error)

    def rounded_to(self, name: str) -> "Estimate":
        """The one value of an implementation that rounds every tensor, and makes no other error."""
        if name in ("boolean", "undef") or np.asarray(self.stored).dtype == DTYPES[name]:
            return Estimate(self.stored)
        return Estimate(store(self.value, DTYPES[name]))

    def held_as(self, name: str) -> "Estimate":
        """A fused kernel need not round to a float of 16 bits or more. To any other type it must."""
        if name in ("boolean", "undef") or np.asarray(self.stored).dtype == DTYPES[name]:
            return self
        if is_integer(dtype := DTYPES[name]) or dtype.itemsize == 1:
            return Estimate.of(self.bounds.map(lambda values: store(np.asarray(values), dtype).astype(np.float64)))
        info = ml_dtypes.finfo(dtype)
        return self.widened(float(info.eps) / 2, float(info.smallest_subnormal) / 2)


def attributes(op: dict[str, Any]) -> dict[str, Any]:
    return {name: entry["value"] for name, entry in op["attrs"].items()}


def bilinear(product: Callable[..., np.ndarray], a: Estimate, b: Estimate, precision: float = 0.0) -> Estimate:
    """A sum of products of a and b. `precision` is the relative error that the math mode allows each."""
    x, y = a.value, b.value
    error = (SUM_ERROR * product(abs(x), abs(y))) if x.size and y.size else 0.0
    squares: Number = precision**2 * product(x * x, y * y) if precision else 0.0
    if not a.is_exact:
        squares = squares + product(np.broadcast_to(a.error**2, x.shape), (abs(y) + b.error) ** 2)
    if not b.is_exact:
        squares = squares + product(x * x, np.broadcast_to(b.error**2, y.shape))
    return Estimate(product(x, y), error + ROOTS * np.sqrt(squares))


def linear(function: Callable[[np.ndarray], np.ndarray], x: Estimate) -> Estimate:
    """A sum with weights that are not negative."""
    return Estimate(function(x.value), function(SUM_ERROR * abs(x.value) + x.error))


def probed(function: Callable[..., Sequence[Estimate]], inputs: Sequence[Estimate]) -> list[Estimate]:
    """For a smooth function of exact arrays. What the inputs' errors do is measured at a few corners of their box."""
    results = list(function(*(x.value for x in inputs)))
    if all(x.is_exact for x in inputs):
        return results
    rng, squares, corners = np.random.default_rng(0), [0.0] * len(results), 8
    for _ in range(corners):
        moved = function(*(x.value + x.error * rng.choice([-1.0, 1.0], x.shape) for x in inputs))
        squares = [total + (new.value - old.value) ** 2 for total, new, old in zip(squares, moved, results)]
    return [Estimate(y.stored, y.error + ROOTS * np.sqrt(total / corners)) for y, total in zip(results, squares)]
