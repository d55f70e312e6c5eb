"""Faults of convolution and pooling that have hurt the users of oneDNN and its neighbours."""

import numpy as np
import pytest
from numpy import nan
from support import images
from support.arrays import guarded, wide
from support.checks import assert_equal
from support.images import LAYOUTS
from support.processes import run_python

import dnnjit as dj


@pytest.fixture(params=LAYOUTS)
def laid(request, isa):
    """Puts values in a guarded array, in each layout and at each instruction set."""
    return lambda values: guarded(values, LAYOUTS[request.param](values.ndim))


def row(values):
    """The same row in enough channels for both the vector body and the tail."""
    return np.tile(np.float32(values), (1, 67, 1))


@pytest.mark.parametrize(("x", "w", "want"), [(np.uint8(255), 127, 2072640), (np.int8(-128), -128, 1048576)])
def test_int8_sums_do_not_clip_at_16_bits(laid, x, w, want):
    got = dj.conv(laid(np.full((1, 64, 2, 2), x)), np.full((4, 64, 1, 1), w, np.int8), out_dtype=np.int32)
    assert_equal(got, np.full((1, 4, 2, 2), want))


@pytest.mark.parametrize("zero_point", [None, 7])
def test_int8_padding_is_real_zero(laid, zero_point):
    x, w = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in [(1, 16, 8, 8), (16, 16, 3, 3)])
    given = dj.Quantized(laid(x), 1.0, zero_point) if zero_point else laid(x)
    want, _ = images.conv(wide(x) - (zero_point or 0), w, padding=1)
    assert_equal(dj.conv(given, w, padding=1, out_dtype=np.int32), want)


@pytest.mark.parametrize(("options", "last"), [({"padding": [(1, 2)]}, 2), ({"padding": 1, "ceil_mode": True}, 3)])
def test_ceil_mode_is_not_extra_padding(laid, options, last):
    got = dj.pool(laid(row([1, 2, 3, 4, 5, 6])), "avg_include_padding", 3, stride=2, **options)
    assert_equal(got, row([1, 3, 5, last]))


def test_max_pooling_keeps_nan(laid):
    assert_equal(dj.pool(laid(row([1, nan, nan, 2, nan, nan, 3, 4])), "max", 2, stride=2), row([nan, nan, nan, 4]))


def test_subnormal_weights_count(laid):
    got = dj.conv(laid(np.ones((1, 64, 16, 16), np.float32)), np.full((64, 64, 3, 3), 2.0**-135, np.float32))
    assert_equal(got, np.full((1, 64, 14, 14), 576 * 2.0**-135))


def test_convolution_works_after_a_fork():
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def is_right(size):
            return (dj.conv(np.ones((1, 32, size, size), "f"), np.ones((32, 32, 3, 3), "f")).round() == 288).all()
        assert is_right(32)
        if not (child := os.fork()):
            os._exit(0 if is_right(32) and is_right(41) else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, DNNJIT_NUM_THREADS=4) == "0"
