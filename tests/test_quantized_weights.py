"""Floating-point rows times packed, quantized weights."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import SIZES, guarded, is_untouched, layouts, normal, operands, poisoned, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj

S4, U4 = ml_dtypes.int4, ml_dtypes.uint4
INTEGERS = (S4, U4, np.int8, np.uint8)
FLOATS = (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


def every_value(dtype):
    if dtype in INTEGERS:
        return np.arange(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1).astype(dtype)
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(np.uint8).view(dtype)


def weights(dtype, depth, width, scales=(), zero_points=None):
    """Packed weights, and what they stand for. `scales` and `zero_points` are shapes."""
    random, values = np.random.default_rng([depth, width]), every_value(dtype)
    values = values[np.isfinite(wide(values))]

    def spread(factors):
        factors = np.atleast_2d(wide(factors))
        return factors.repeat(depth // len(factors), 0)

    def draw(shape):
        return guarded(values[random.integers(len(values), size=shape)])

    stored, scale = draw((depth, width)), normal(*scales)
    zero_point = None if zero_points is None else draw(zero_points)
    real = (wide(stored) - (0 if zero_point is None else spread(zero_point))) * spread(scale)
    return dj.pack(dj.Quantized(stored, scale, zero_point)), real


@pytest.mark.parametrize("rows", [1, 29])
@pytest.mark.parametrize("dtype", [U4, np.int8])
def test_grouped_scales_and_zero_points(isa, dtype, rows):
    a, (b, real), bias = normal(rows, 96), weights(dtype, 96, 77, (3, 77), (3, 77)), normal(77)
    assert_close(written(lambda out: dj.matmul(a, b, bias, out=out), (rows, 77)), *oracles.matmul(a, real, bias))


@pytest.mark.parametrize("dtype", [S4, *FLOATS])
def test_every_value_is_read_exactly(isa, dtype):
    values = every_value(dtype)
    for row in (0, 1):  # either half of a byte
        stored = np.zeros((32, len(values)), dtype)
        stored[row] = values
        a = np.eye(1, 32, row, np.float32)
        assert_equal(dj.matmul(a, dj.pack(dj.Quantized(stored, 0.5))), wide(values)[None] / 2)


@settings(max_examples=20)
@given(st.data())
def test_any_types_sizes_and_groups(data):
    dtype, rows = data.draw(st.sampled_from(INTEGERS + FLOATS)), data.draw(st.sampled_from(SIZES))
    group, groups = data.draw(st.sampled_from([32, 16, 128, 8, 7, 1])), data.draw(st.sampled_from([3, 1, 4]))
    depth, width = group * groups, data.draw(st.sampled_from(SIZES[::-1]))
    shapes = st.sampled_from([(groups, width), (1, width), (), (groups, 1)])
    zero_points = data.draw(shapes | st.none()) if dtype in INTEGERS else None
    b, real = weights(dtype, depth, width, data.draw(shapes), zero_points)
    a = data.draw(operands((rows, depth), data.draw(st.sampled_from([np.float32, ml_dtypes.bfloat16, np.float16]))))
    got = written(lambda out: dj.matmul(a, b, out=out), (rows, width), layout=data.draw(layouts(2, output=True)))
    assert_close(got, *oracles.matmul(a, real))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("rows", "depth"), [(1, 72), (3, 70), (50, 72), (3, 20)])
def test_a_shorter_last_group(rows, depth, packed):
    values, scale = (normal(depth, 40) * 2).clip(-8, 7).astype(np.int8).astype(S4), normal(-(-depth // 32), 40)
    a, b = normal(rows, depth), dj.Quantized(guarded(values), scale, group=(32, 1))
    b = dj.pack(b) if packed else b
    assert_close(dj.matmul(a, b), *oracles.matmul(a, wide(values) * wide(scale).repeat(32, 0)[:depth]))
    assert not packed or depth % 8 or b.values.nbytes < 0.9 * values.size


@pytest.mark.parametrize("size", [2.0**120, 2.0**-140])
@pytest.mark.parametrize("dtype", [S4, *FLOATS])
def test_the_ends_of_the_range(isa, dtype, size):
    a, b = np.full((1, 32), size, np.float32), np.full((32, 24), -2, dtype)
    for weights in (b, dj.Quantized(b, np.ones((2, 24), np.float32))):
        assert_equal(dj.matmul(a, dj.pack(weights)), np.full((1, 24), -64 * size))


def test_one_packed_matrix_serves_any_rows():
    b, real = weights(S4, 64, 40, (2, 40))
    for shape in [(64,), (3, 64), (2, 4, 64), (70, 64), (0, 64), (1, 64)]:
        assert_close(dj.matmul(normal(*shape), b), *oracles.matmul(normal(*shape), real))


@pytest.mark.parametrize("rows", [2, 29])
def test_post_ops_and_a_narrow_result(rows):
    a, (b, real), residual = normal(rows, 64, dtype=ml_dtypes.bfloat16), weights(S4, 64, 40, (2, 40)), normal(rows, 40)
    want, magnitude = oracles.matmul(a, real)
    got = dj.matmul(a, b, post_ops=["relu", ("add", residual)])
    assert got.dtype == a.dtype
    assert_close(got, np.maximum(want, 0) + residual, magnitude + abs(residual))


def test_infinity_and_nan_come_out_where_the_formula_puts_them():
    a, (b, real) = normal(3, 64), weights(U4, 64, 40, (2, 40), (2, 40))
    a[0, 5], a[1, 40] = np.inf, np.nan
    assert_close(dj.matmul(a, b), *oracles.matmul(a, real))


def test_weights_at_their_zero_point_give_zero():
    b = dj.pack(dj.Quantized(np.full((128, 24), 201, np.uint8), normal(4, 24), np.full((4, 24), 201, np.uint8)))
    assert_equal(dj.matmul(normal(1, 128), b), np.zeros((1, 24)))


@pytest.mark.parametrize("rows", [1, 40])
def test_the_same_bits_on_any_threads(rows):
    a, (b, real) = normal(rows, 1024), weights(S4, 1024, 520, (32, 520))
    assert_close(same_on_any_threads(lambda: dj.matmul(a, b)), *oracles.matmul(a, real))


def test_packing_is_a_snapshot():
    values, scale, zero_point = np.ones((32, 8), np.int8), np.ones((1, 8), np.float32), np.zeros((1, 8), np.int8)
    b = dj.pack(dj.Quantized(values, scale, zero_point))
    values[:], scale[:], zero_point[:] = 5, 3, 1
    assert_equal(dj.matmul(np.ones((1, 32), np.float32), b), np.full((1, 8), 32))


def test_packed_s4_holds_under_seven_tenths_of_a_byte_a_weight():
    def used():
        b = dj.pack(dj.Quantized(np.ones((1024, 1024), S4), np.ones((32, 1024), np.float32)))
        assert_equal(dj.matmul(np.ones((1, 1024), np.float32), b), np.full((1, 1024), 1024))
        return b

    used()  # compiles the kernels
    tracemalloc.start()
    try:
        kept = used()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.5 <= held / np.prod(kept.shape) < 0.7


@pytest.mark.parametrize(
    ("depth", "scales", "zero_points"),
    [(63, (2, 40), ()), (64, (3, 40), ()), (64, (2, 39), ()), (64, (2, 40), (5, 40)), (64, (2, 1, 40), ())],
)
def test_shapes_that_do_not_fit_are_refused_with_nothing_written(depth, scales, zero_points):
    out = poisoned((1, 40))
    with pytest.raises(dj.InvalidArguments):
        b = dj.Quantized(np.ones((64, 40), S4), normal(*scales), np.zeros(zero_points, np.int8))
        dj.matmul(normal(1, depth), dj.pack(b), out=out)
    assert is_untouched(out)
