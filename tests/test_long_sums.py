"""A sum of very many terms is about as accurate as a pairwise one. Equal terms are the worst case: they round alike."""

import ml_dtypes
import numpy as np
import pytest

import dnnjit as dj

BF16 = ml_dtypes.bfloat16
DRIFT = 4e-6  # relative. A plain loop over 48,000 terms of 0.01 is off by 6e-4


def assert_no_drift(got, expected):
    rounding = float(ml_dtypes.finfo(got.dtype).eps) / 2
    bound = 1e-14 if got.dtype == np.float64 else DRIFT
    np.testing.assert_allclose(got.astype(np.float64), expected, bound + rounding)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
@pytest.mark.parametrize(("shape", "axis"), [((48000,), 0), ((48000, 3), 0), ((3, 48000), 1)])
def test_running_sums(dtype, shape, axis):
    x = np.full(shape, 0.01, dtype)
    assert_no_drift(dj.cumsum(x, axis), x.astype(np.float64).cumsum(axis))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
@pytest.mark.parametrize(("rows", "along"), [(5, False), (30000, False), (5, True)])
def test_scattered_sums(dtype, rows, along):
    indices, values = np.int64([1, -1, 1, 1] * 5000).reshape(-1, 1 if along else 8), np.full((), 0.01, dtype)
    table, expected = np.ones((rows, 3), dtype), np.zeros((rows, 3))
    expected[[1, -1]] = float(values) * np.array([[15000], [5000]])
    dj.scatter(values, indices, along=along, accumulate=True, out=table)
    assert_no_drift(table, expected + 1)
    y, back = dj.vjp(dj.gather, table, indices, along=along, wrt=0)
    assert_no_drift(back(np.full_like(y, values))[0], expected)


@pytest.mark.parametrize("rows", [4, 5000])
def test_scattered_sums_keep_infinities_and_leave_the_rest_alone(rows):
    table, values = np.full(rows, -0.0, np.float32), np.ones(3000, np.float32)
    values[[0, 1, 4]] = np.inf, np.inf, -np.inf
    dj.scatter(values, np.arange(3000) % 3, accumulate=True, out=table)
    np.testing.assert_array_equal(table[:4], [np.inf, np.nan, 1000, 0])
    assert np.signbit(table[3:]).all()
    with pytest.raises(dj.InvalidArguments, match=f"to {rows - 1}"):
        dj.scatter(values, np.arange(3000) * 2, accumulate=True, out=table)
    assert table[2] == 1000
