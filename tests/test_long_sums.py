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


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def gradient(operation, *operands, wrt=0, **options):
    y, back = dj.vjp(operation, *operands, wrt=wrt, **options)
    return back(np.full_like(y, np.float32(0.1)))[0]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2_000_000,), 0),
        ((500_000, 3), 0),
        ((30_000, 40), 0),
        ((2048, 2, 20), (0, 2)),
        ((30_000, 2, 2), (0, 2)),
        ((200_000, 3, 3), (0, 2)),
        ((100, 300, 2, 20), (0, 1, 3)),
    ],
)
def test_reductions_along_any_axes(isa, shape, axis):
    x = tenths(*shape)
    assert_no_drift(dj.reduce(x, "sum", axis), x.sum(axis, np.float64))


def test_a_reduction_of_short_rows_with_gaps():
    x = tenths(20_000, 5)[:, :3]
    assert_no_drift(dj.reduce(x, "mean"), x.mean(dtype=np.float64))


def test_a_gradient_that_is_summed_beside_one_that_is_stored():
    x, w = tenths(2048, 4100), tenths(4100)
    assert_no_drift(dj.vjp(dj.binary, x, w, algorithm="mul")[1](x)[1], np.full(4100, 2048 * float(w[0]) ** 2))


IMAGE_SUMS = {
    "global average": lambda x: dj.pool(x, "avg_exclude_padding", x.shape[2:]),
    "padded average": lambda x: dj.pool(x, "avg_include_padding", 299, stride=2, padding=1),
    "average's gradient": lambda x: gradient(
        dj.pool, x[..., :99, :99], algorithm="avg_exclude_padding", kernel=50, stride=1
    ),
    "resampling's gradient": lambda x: gradient(dj.resample, x[..., :2, :2], size=x.shape[2:], algorithm="linear"),
    "batch mean": lambda x: dj.batch_norm(x, return_stats=True)[1],
    "shift's gradient": lambda x: gradient(dj.batch_norm, x.reshape(-1, 2, 2, 2), *x[0, :, 0, :2], wrt=2),
}


@pytest.mark.parametrize("name", IMAGE_SUMS)
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_sums_over_images(name, layout):
    x = layout(tenths(2, 2, 300, 300))
    assert_no_drift(IMAGE_SUMS[name](x), IMAGE_SUMS[name](x.astype(np.float64)))


def test_a_softmax_down_many_long_columns():
    x = tenths(1000, 4100)
    x[::7] = 1.3
    assert_no_drift(dj.softmax(x, 0), dj.softmax(x.astype(np.float64), 0))
