"""Dynamic scales, stochastic rounding and int8 compensation."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from dnnjit.bench.call import CaseArray, spread
from dnnjit.bench.dtypes import DTYPES, EPS, is_integer, limits, store
from dnnjit.bench.oracles.bounds import Bounds

COMPENSATIONS = {"zero_point": -1, "s8s8": -128}


def _binade(x: np.ndarray | float) -> np.ndarray:
    return np.ldexp(0.5, np.frexp(x)[1])


def _scale(sizes: np.ndarray, dst: CaseArray, slack: float) -> np.ndarray:
    """For the largest of each group's `sizes`: OCP's MX rule in e8m0, and else its ratio to the values' greatest."""
    assert dst.scale is not None
    digits = [n for count, size in zip(dst.scale.shape, sizes.shape) for n in (count, size // count)]
    largest = sizes.reshape(digits).max(tuple(range(1, len(digits), 2)))
    top, dtype = limits(dst.values.dtype)[1], dst.scale.dtype
    ideal = _binade(largest) / _binade(top) if dtype == DTYPES["e8m0"] else largest / top * slack
    least = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 2.0**-126)
    return store(np.where(largest == 0, 1, np.clip(ideal, least, limits(dtype)[1])), dtype).astype(np.float64)


def dynamic(x: Bounds, dst: CaseArray) -> tuple[Bounds, Bounds]:
    """The values, which saturate, and the scales."""
    nearest, farthest = np.maximum(0, np.maximum(x.low, -x.high)), np.maximum(abs(x.low), abs(x.high))
    scales = _scale(nearest, dst, 1 - EPS), _scale(farthest, dst, 1 + EPS)
    corners = [side / spread(scale, side.shape) for side in (x.low, x.high) for scale in scales]
    values = Bounds(np.minimum.reduce(corners), np.maximum.reduce(corners))
    if dst.scale is not None and dst.scale.dtype != DTYPES["e8m0"]:
        values = values.widened(EPS)
    saturated = values.map(lambda side: np.clip(side, *limits(dst.values.dtype)))
    return saturated, Bounds(np.minimum(*scales), np.maximum(*scales))


def stochastic(x: Bounds, dtype: np.dtype) -> Bounds:
    """Either of the type's values around x. Finite values saturate."""

    def rounded(values: np.ndarray, whole: np.ufunc) -> np.ndarray:
        if is_integer(dtype):
            return whole(values)
        info = ml_dtypes.finfo(dtype)
        step = np.maximum(_binade(values), float(info.smallest_normal)) * float(info.eps)
        return np.where(np.isfinite(values), np.clip(whole(values / step) * step, *limits(dtype)), values)

    return Bounds(rounded(x.low, np.floor), rounded(x.high, np.ceil))


def compensation(x: Bounds, dtype: np.dtype, kind: str, channels: Sequence[int]) -> Bounds:
    others = tuple(axis for axis in range(x.low.ndim) if axis not in channels)
    high, low = (COMPENSATIONS[kind] * store(side, dtype).astype(np.float64).sum(others) for side in (x.low, x.high))
    return Bounds(low, high)
