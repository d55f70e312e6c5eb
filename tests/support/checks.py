"""Comparisons with an oracle, and the tolerances that they allow."""

import ml_dtypes
import numpy as np

import dnnjit as dj
from support.arrays import wide

ROUNDINGS = 8  # in epsilons: 4 for a transcendental function or a sum, and as many for the arithmetic around it
THREAD_COUNTS = (1, 2, 3, 7)


def assert_close(got, want, magnitude=0):
    """`got` is within `ROUNDINGS` epsilons of the larger of |want| and `magnitude`, plus one rounding to its type.

    The epsilon is f64's for an f64 result, else f32's. Where terms can cancel, `magnitude` is the sum of their absolute
    values, such as |a| @ |b|. NaN and infinity must be in just the same places.
    """
    got, want = np.asarray(got), wide(want)
    assert got.shape == want.shape
    stored, computed = ml_dtypes.finfo(got.dtype), np.finfo(np.float64 if got.dtype == np.float64 else np.float32)
    got, finite = wide(got), np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    allowed = ROUNDINGS * float(computed.eps) * np.fmax(abs(want), magnitude)
    allowed = allowed + np.fmax(float(stored.eps) * abs(want), float(stored.smallest_subnormal)) / 2
    with np.errstate(invalid="ignore"):
        wrong = finite & ~(abs(got - want) <= allowed)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} are wrong; at {at}: {got[at]!r}, not {want[at]!r} +- {allowed[at]:.3g}"
        )


def assert_equal(got, want):
    """The same shape and exactly the same values, with NaN equal to NaN."""
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(got), wide(want), strict=True)


def same_on_any_threads(call):
    """The result of `call()`, which must have the same bits for every thread count."""
    results = []
    for threads in THREAD_COUNTS:
        with dj.config(threads=threads):
            results.append(call())
    differing = [n for n, result in zip(THREAD_COUNTS, results) if result.tobytes() != results[0].tobytes()]
    assert not differing, "these thread counts give other bits than one thread"
    return results[0]
