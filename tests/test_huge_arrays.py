"""Sums too long for one f32 accumulator, and indices too large for 32 bits."""

import numpy as np
import pytest
from support.checks import assert_close, assert_equal

import dnnjit as dj

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 2**15 + 1, 2**16 + 3


@pytest.fixture
def huge():
    """More than 2^31 bytes. Each row holds its number modulo 101, and the very last element is 120."""
    x = np.empty((ROWS, COLUMNS), np.uint8)
    x[...] = (np.arange(ROWS) % 101).astype(np.uint8)[:, None]
    x[-1, -1] = 120
    return x


def test_a_sum_of_1e8_floats(isa):
    x = np.random.default_rng(0).random(10**8, np.float32)
    assert_close(dj.reduce(x, "sum"), x.sum(dtype=np.float64))


def test_eltwise(huge):
    got = dj.eltwise(huge, "linear", 2, 1)
    assert all(np.array_equal(row, 2 * source + 1) for row, source in zip(got, huge, strict=True))


def test_reorder(huge):
    got = dj.reorder(huge, "ba")
    assert got.flags.f_contiguous
    assert (got.T[:-1].min(0) == huge[:, 0]).all()
    assert (got.T[:-1].max(0) == huge[:, 0]).all()
    assert_equal(got[:, -1], huge[:, -1])


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reduce(huge, axis):
    assert_equal(dj.reduce(huge, "max", axis), huge.max(axis))
