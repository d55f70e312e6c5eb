"""softmax, log_softmax, layer_norm and rms_norm."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import DENSE, layouts, normal, operands, shapes, transposed, wide, written
from support.checks import assert_close, same_on_any_threads
from support.kernels import planned

import dnnjit as dj

SOFTMAXES, NORMS = ["softmax", "log_softmax"], ["layer_norm", "rms_norm"]


@settings(max_examples=12)
@given(data=st.data(), shape=shapes(1))
@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax(isa, real, name, data, shape):
    x, axis = data.draw(operands(shape, real)), data.draw(st.integers(-len(shape), len(shape) - 1))
    layout = data.draw(layouts(len(shape), output=True))
    got = written(lambda out: getattr(dj, name)(x, axis, out=out), shape, real, layout)
    assert_close(got, *getattr(oracles, name)(x, axis))


@settings(max_examples=12)
@given(data=st.data(), shape=shapes(1))
@pytest.mark.parametrize("name", NORMS)
def test_norm(isa, real, name, data, shape):
    x, layout = data.draw(operands(shape, real)), data.draw(layouts(len(shape), output=True))
    scale, shift = (data.draw(operands(shape[-1:], real) | st.none()) for _ in range(2))
    got = written(lambda out: getattr(dj, name)(x, scale, shift=shift, out=out), shape, real, layout)
    assert_close(got, *getattr(oracles, name)(x, scale, shift))


# The shape and layout, the kernel that must reduce it, and whether it is cut into pieces.
PATHS = {
    "along": ((67, 1031), DENSE, "AlongLanes", False),
    "across": ((1031, 67), transposed(2), "AcrossLanes", False),
    "short": ((4099, 5), DENSE, "Map", False),
    "short across": ((4099, 11), transposed(2), "Map", False),
    "along in pieces": ((2, 70_001), DENSE, "AlongLanes", True),
    "across in pieces": ((37, 2503), transposed(2), "AcrossLanes", True),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", SOFTMAXES + NORMS)
def test_each_path_is_right_and_independent_of_threads(isa, name, path):
    shape, layout, kernel, in_pieces = PATHS[path]
    x, function = normal(*shape, layout=layout), getattr(dj, name)
    first, *others = planned(lambda: function(x), isa)
    assert (type(first).__name__, bool(others)) == (kernel, in_pieces)
    got = same_on_any_threads(lambda: written(lambda out: function(x, out=out), shape, layout=layout))
    assert_close(got, *getattr(oracles, name)(x))


@pytest.mark.parametrize("path", PATHS)
def test_statistics_are_returned_and_taken(isa, path):
    shape, layout, *_ = PATHS[path]
    x = normal(*shape, layout=layout)
    y, mean, variance = dj.layer_norm(x, return_stats=True)
    assert_close(y, *oracles.layer_norm(x))
    assert_close(mean, oracles.statistics(x)[0][:, 0], abs(wide(x)).mean(-1))
    assert_close(variance, oracles.statistics(x)[1][:, 0])
    want = (wide(x) - wide(mean)[:, None]) / np.sqrt(4 * wide(variance)[:, None] + 1e-5)
    assert_close(dj.layer_norm(x, mean=mean, variance=4 * variance), want)


def test_rms_statistics_are_returned_and_taken(isa):
    x = normal(5, 67)
    _, variance = dj.rms_norm(x, return_stats=True)
    assert_close(variance, (wide(x) ** 2).mean(-1))
    assert_close(dj.rms_norm(x, variance=4 * variance, eps=0), wide(x) / np.sqrt(4 * wide(variance))[:, None])


@pytest.mark.parametrize("layout", [DENSE, transposed(2)], ids=["along", "across"])
@pytest.mark.parametrize("columns", [5, 67])
@pytest.mark.parametrize("name", SOFTMAXES + NORMS)
def test_nan_and_infinity_stay_in_their_rows(isa, name, columns, layout):
    x = normal(19, columns, layout=layout)
    x[1, 0], x[3, -1], x[5, 2], x[7, -1], x[18] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    assert_close(getattr(dj, name)(x), *getattr(oracles, name)(x))


def test_log_softmax_keeps_the_digits_of_a_confident_prediction(isa):
    x = np.float32([0, -20, -21] + [-200] * 64)
    assert dj.log_softmax(x)[0] == pytest.approx(-np.log1p(np.exp(-20) + np.exp(-21)), rel=5e-7, abs=0)


@pytest.mark.parametrize("shape", [(3, 37, 40), (7, 5, 3, 130), (70, 300_000)])
def test_rows_keep_their_own_statistics_in_bands_and_slabs(shape):
    """Slices keep the outer axes apart, so that bands end where those do."""
    x = (normal(*shape) + np.arange(np.prod(shape[:-1]), dtype=np.float32).reshape(*shape[:-1], 1))[..., 1:, :]
    y, mean, _ = dj.layer_norm(x, return_stats=True)
    assert_close(mean, wide(x).mean(-1), 1)
    assert np.abs(y - (wide(x) - wide(x).mean(-1, keepdims=True)) / wide(x).std(-1, keepdims=True)).max() < 1e-4


def test_a_variance_that_overflows_is_infinite():
    y, _, variance = dj.layer_norm(np.float32([[1e30, 3e29, -7e29]]), return_stats=True)
    assert variance == np.inf and not y.any()
