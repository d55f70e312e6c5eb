"""Every element type: loads are exact, and stores round once, as ml_dtypes does."""

import ml_dtypes
import numpy as np
import pytest
from support import oracles
from support.arrays import Layout, guarded, normal, transposed, wide, written
from support.checks import assert_close, assert_equal

import dnnjit as dj
from dnnjit.core.dtypes import BF16, BOOL, E2M1, E4M3, E5M2, E8M0, F16, S4, S8, S32, U4, U8
from dnnjit.formulas import X

FLOATS, INTEGERS = [BF16, F16, E5M2, E4M3, E2M1], [S8, U8, S4, U4]
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def every_value(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.size}").view(dtype.numpy)


def converted(x, dtype):
    return written(lambda out: dj.eltwise(guarded(x), X, out=out), x.shape, dtype)


def assert_same_floats(got, want):
    assert_equal(got, want)
    assert_equal(np.signbit(wide(got)) & (wide(got) == 0), np.signbit(wide(want)) & (wide(want) == 0))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, BOOL], ids=str)
def test_every_value_loads_exactly(isa, real, dtype):
    values = np.resize(every_value(dtype), 2**dtype.bits + 67)
    assert_same_floats(converted(values, real), values.astype(real))


def neighbours(dtype):
    values = wide(every_value(dtype))
    values = np.unique(values[np.isfinite(values)])
    return values[:-1], values[1:]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_as_ml_dtypes_does(isa, dtype):
    low, high = neighbours(dtype)
    ties = np.append((low + high) / 2, high[-1] + (high[-1] - low[-1]) / 2).astype(np.float32)
    limits = np.float32([np.inf, 3.4e38, 1e-45, 0, *[np.nan] * (dtype is not E2M1)])
    x = np.concatenate(
        [np.float32(low), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), limits, -limits]
    )
    assert_same_floats(converted(x, dtype.numpy), x.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_f64_is_not_rounded_to_f32_on_the_way(isa, dtype):
    low, high = neighbours(dtype)
    for side in (low, high):
        assert_equal(converted(np.nextafter((low + high) / 2, side), dtype.numpy), side)


@pytest.mark.parametrize("dtype", [*INTEGERS, S32], ids=str)
def test_integers_round_to_even_and_saturate(isa, real, dtype):
    x = np.append(np.arange(-300, 300, 0.25), [2**31, -(2**31), 2**31 - 128, 1e30, -1e30, np.inf, -np.inf]).astype(real)
    limits = ml_dtypes.iinfo(dtype.numpy)
    assert_equal(converted(x, dtype.numpy), np.clip(np.rint(wide(x)), limits.min, limits.max))


def test_e8m0_loads_and_rounds_as_ml_dtypes_does(isa, real):
    powers = every_value(E8M0)
    assert_equal(dj.reorder(guarded(powers), out_dtype=real), powers)
    ties = (1.5 * wide(powers)).astype(np.float32)
    x = np.concatenate([np.float32(powers), ties, np.nextafter(ties, 0), np.float32([0, -0.0, -1, np.inf, 1e-45])])
    assert_equal(converted(x.astype(real), E8M0.numpy), x.astype(E8M0.numpy))


@pytest.mark.parametrize("source", [BF16, F16, E5M2, E4M3, E2M1, S8, U8], ids=str)
def test_every_value_converts_to_every_float(source):
    values = every_value(source)
    for dtype in FLOATS:
        kept = values[~np.isnan(wide(values))] if dtype is E2M1 else values
        assert_same_floats(dj.reorder(kept, out_dtype=dtype.name), kept.astype(np.float32).astype(dtype.numpy))


def test_s32_keeps_every_bit(isa):
    x = guarded(np.resize(np.int32([2**31 - 1, -(2**31), 2**24 + 1]), 67))
    assert_equal(dj.binary(x, np.int32([1]), "add"), np.minimum(wide(x) + 1, 2**31 - 1))


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3, S8, U4], ids=str)
@pytest.mark.parametrize("layout", [transposed(2), Layout(steps=(1, -2))], ids=["transposed", "strided"])
def test_narrow_types_in_other_layouts(isa, dtype, layout):
    x = abs(normal(19, 35) * 3).astype(dtype.numpy)
    assert_equal(written(lambda out: dj.eltwise(guarded(x, layout), X, out=out), x.shape, x.dtype), x)
    assert_equal(written(lambda out: dj.eltwise(guarded(x), X, out=out), x.shape, x.dtype, layout), x)


@pytest.mark.parametrize("dtype", [BF16, F16, E5M2, E4M3], ids=str)
def test_narrow_floats_compute_in_f32(isa, dtype):
    a, b = normal(29, 67, dtype=dtype.numpy), normal(67, 35, dtype=dtype.numpy)
    for got, want in [
        (dj.matmul(a, b), oracles.matmul(a, b)),
        (dj.matmul(a[:2], dj.pack(b)), oracles.matmul(a[:2], b)),
        (dj.softmax(a), oracles.softmax(a)),
        (dj.layer_norm(a), oracles.layer_norm(a)),
    ]:
        assert got.dtype == dtype.numpy
        assert_close(got, *want)


@pytest.mark.parametrize(("first", "second"), [(U8, S8), (S8, S8), (S8, S4)], ids=str)
def test_integer_products_are_exact(isa, first, second):
    generator = np.random.default_rng(0)
    a, b = guarded(generator.choice(every_value(first), (13, 2003))), generator.choice(every_value(second), (2003, 35))
    for weights in (guarded(b), dj.pack(b)):
        got = dj.matmul(a, weights)
        assert got.dtype == np.int32
        assert_equal(got, wide(a) @ wide(b))
