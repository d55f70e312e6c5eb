"""Formulas of bytes run in 16-bit lanes where that is exact, and give what f32 would."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import channels_last, guarded, written
from support.checks import assert_equal
from support.kernels import planned
from support.oracles import BINARY

import dnnjit as dj

BYTES = st.sampled_from([np.int8, np.uint8])


def every_byte(shape, dtype, seed=0, **layout):
    return guarded(np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype), **layout)


def saturated(values, dtype):
    return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def lanes_of(call, isa):
    return planned(call, isa)[-1].compute_type.name


@given(
    types=st.tuples(BYTES, BYTES, BYTES),
    name=st.sampled_from(["add", "sub", "mul", "max", "min", "ge", "ne"]),
    data=st.data(),
)
def test_binary(isa, types, name, data):
    shape = data.draw(st.sampled_from([(3, 67), (1, 1000), (900, 3), (5, 16)]))
    a, b = every_byte(shape, types[0]), every_byte(data.draw(st.sampled_from([shape, shape[1:]])), types[1], 1)
    want = saturated(BINARY[name](a.astype(float), b.astype(float)).astype(float), types[2])
    assert_equal(written(lambda out: dj.binary(a, b, name, out=out), shape, types[2]), want)


@pytest.mark.parametrize(
    ("alpha", "beta", "lanes"), [(2, -3, "s16"), (-128, 0, "s16"), (129, 0, "f32"), (0.5, 0, "f32"), (1, 4e4, "f32")]
)
def test_numbers_decide_the_lanes(isa, alpha, beta, lanes):
    x = every_byte((2000,), np.uint8)

    def call(out=None):
        return dj.eltwise(x, "linear", alpha, beta, out=out, out_dtype="s8")

    assert_equal(written(call, x.shape, np.int8), saturated(x.astype(float) * alpha + beta, np.int8))
    assert lanes_of(call, isa) == lanes


@pytest.mark.parametrize("dtype", [np.int8, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_copy_keeps_every_bit(isa, dtype):
    x = every_byte((3, 1030), dtype)
    assert_equal(dj.concat([x, x], 1).view(np.uint8), np.concatenate([x.view(np.uint8)] * 2, 1))
    assert lanes_of(lambda: dj.concat([x, x], 1), isa) == "s16"


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (2, 0), (17, 8)])
def test_max_pooling_and_nearest_resampling(isa, dtype, kernel, padding):
    x = every_byte((2, 37, 9, 20), dtype, layout=channels_last(4))
    want = dj.pool(x.astype(np.float32), "max", kernel, stride=2, padding=padding)
    assert_equal(dj.pool(x, "max", kernel, stride=2, padding=padding), want.astype(dtype))
    assert_equal(dj.resample(x, (18, 40), "nearest"), x.repeat(2, 2).repeat(2, 3))
    assert lanes_of(lambda: dj.pool(x, "max", kernel, stride=2, padding=padding), isa) == "s16"
