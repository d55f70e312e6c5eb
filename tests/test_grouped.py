"""grouped_matmul: each run of rows times its own matrix, with sizes that are read when the kernel runs."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import SIZES, Layout, guarded, is_untouched, layouts, normal, operands, poisoned, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit.frontends.eager import dispatch

GROUPS = (0, 1, 19, 0, 0, 7, 2, 0)


def ends(sizes, dtype=np.int32):
    return guarded(np.cumsum(sizes).astype(dtype), Layout(read_only=True))


def oracle(a, b, sizes, bias=0):
    group = np.repeat(range(len(sizes)), sizes)
    biases = np.broadcast_to(bias, (len(b), b.shape[2]))[group]
    want, magnitude = oracles.matmul(a[:, None], b[group], biases[:, None])
    return want[:, 0], magnitude[:, 0]


def problem(sizes=GROUPS, depth=37, width=45, dtype=np.float32):
    return normal(sum(sizes), depth, dtype=dtype), normal(len(sizes), depth, width, dtype=dtype)


@pytest.mark.parametrize("prepare", [np.asarray, dj.pack], ids=["plain", "packed"])
def test_each_group_has_its_own_matrix_and_bias(isa, prepare):
    (a, b), bias = problem(), normal(len(GROUPS), 45)
    got = written(lambda out: dj.grouped_matmul(a, prepare(b), ends(GROUPS), bias, out=out), (len(a), 45))
    assert_close(got, *oracle(a, b, GROUPS, bias))


@settings(max_examples=12)
@given(st.data())
def test_any_sizes_and_layouts(data):
    sizes = data.draw(st.lists(st.sampled_from((0, 0, *SIZES)), min_size=1, max_size=5))
    depth, width = (data.draw(st.sampled_from(SIZES)) for _ in range(2))
    a, b = data.draw(operands((sum(sizes), depth))), data.draw(operands((len(sizes), depth, width)))
    bias = data.draw(operands((width,)) | operands((len(sizes), width)))
    steps = (data.draw(st.sampled_from([1, 2, -1])),)
    offsets = guarded(ends(sizes, data.draw(st.sampled_from([np.int32, np.int64]))), Layout(steps=steps))
    weights, layout = dj.pack(b) if data.draw(st.booleans()) else b, data.draw(layouts(2, output=True))
    got = written(lambda out: dj.grouped_matmul(a, weights, offsets, bias, out=out), (len(a), width), layout=layout)
    assert_close(got, *oracle(a, b, sizes, bias))


@pytest.mark.parametrize(("sizes", "depth", "width"), [((0, 0), 5, 3), ((2, 1), 0, 3), ((2, 1), 5, 0)])
def test_empty_dimensions(sizes, depth, width):
    (a, b), bias = problem(sizes, depth, width), normal(2, width)
    assert_close(dj.grouped_matmul(a, b, ends(sizes), bias), *oracle(a, b, sizes, bias))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_floats(dtype):
    a, b = problem(dtype=dtype)
    got = dj.grouped_matmul(a, b, ends(GROUPS))
    assert got.dtype == dtype
    assert_close(got, *oracle(a, b, GROUPS))


def test_integers_are_exact():
    a, b = np.full((3, 1001), 255, np.uint8), np.full((2, 1001, 5), -128, np.int8)
    b[1] = 127
    assert_equal(dj.grouped_matmul(a, b, ends((1, 2)), out_dtype=np.int32), oracle(a, b, (1, 2))[0])


@pytest.mark.parametrize("prepare", [lambda w: w, dj.pack], ids=["plain", "packed"])
def test_quantized_weights(prepare):
    random, a = np.random.default_rng(0), normal(sum(GROUPS), 64)
    values, scale = random.integers(0, 16, (len(GROUPS), 64, 21)), normal(len(GROUPS), 2, 21)
    weights = prepare(dj.Quantized(guarded(values.astype(ml_dtypes.uint4)), scale, 8))
    real = (values - 8) * wide(scale).repeat(32, 1)
    assert_close(dj.grouped_matmul(a, weights, ends(GROUPS)), *oracle(a, real, GROUPS))


def test_post_ops_see_the_rows_of_the_whole_result():
    a, b = problem()
    routing, gate, old = normal(len(a), 1), normal(len(a), 45), normal(len(a), 45, seed=1)
    post_ops = ["relu", ("mul", routing), ("add", gate), ("sum", 0.5)]
    want, magnitude = oracle(a, b, GROUPS)
    want = np.maximum(want, 0) * routing + gate + 0.5 * wide(old)
    got = dj.grouped_matmul(a, b, ends(GROUPS), post_ops=post_ops, out=guarded(old))
    assert_close(got, want, magnitude * abs(routing) + abs(gate) + abs(old))


def test_a_nan_stays_in_its_group():
    a, b = problem()
    b[0], b[5, 3, 4], a[1, 2] = np.nan, np.nan, np.inf
    assert_close(dj.grouped_matmul(a, b, ends(GROUPS)), *oracle(a, b, GROUPS))


def test_out_may_be_the_rows():
    a, b = problem(width=37)
    want = oracle(a, b, GROUPS)
    assert_close(dj.grouped_matmul(a, b, ends(GROUPS), out=a), *want)


def test_the_same_bits_on_any_threads():
    sizes = (130, 0, 1, 57, 3)
    a, b = problem(sizes, 160, 150)
    assert_close(same_on_any_threads(lambda: dj.grouped_matmul(a, b, ends(sizes))), *oracle(a, b, sizes))


def test_new_offsets_compile_and_plan_nothing(monkeypatch):
    a, b = problem((10, 10, 10))
    weights, offsets = dj.pack(b), np.int32([10, 20, 30])
    dj.grouped_matmul(a, weights, offsets)
    compiles = dj.cache_info().compiles
    monkeypatch.setattr(dispatch, "_plan", lambda *_: pytest.fail("the call was planned again"))
    for sizes in [(30, 0, 0), (0, 0, 30), (1, 28, 1), (13, 0, 17)]:
        offsets[:] = np.cumsum(sizes)
        for given_offsets in (offsets, offsets.copy()):
            assert_close(dj.grouped_matmul(a, weights, given_offsets), *oracle(a, b, sizes))
    assert dj.cache_info().compiles == compiles


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bad_offsets_are_refused_with_nothing_written(dtype):
    (a, b), out, huge = problem((2, 2, 2)), poisoned((6, 45)), np.iinfo(dtype).max
    bad = [(4, 2, 6), (-1, 2, 6), (2, 4, 5), (2, 4, 7), (2, huge, 6), (-huge - 1, 4, 6), (0, 0, 0)]
    for offsets in bad + [(2, 4, 2**32 + 6)] * (dtype == np.int64):
        with pytest.raises(dj.InvalidArguments, match=r"grouped_matmul.*offsets"):
            dj.grouped_matmul(a, b, np.array(offsets, dtype), out=out)
        assert is_untouched(out)
        good = dj.grouped_matmul(a, b, np.array([2, 4, 6], dtype), out=poisoned((6, 45)))
        assert_close(good, *oracle(a, b, (2, 2, 2)))


@pytest.mark.parametrize(
    "change",
    [
        {"a": normal(6, 36)},
        {"a": normal(1, 6, 37)},
        {"b": normal(37, 45)},
        {"offsets": np.int32([3, 6])},
        {"offsets": np.int32([[2, 4, 6]])},
        {"offsets": np.float32([2, 4, 6])},
        {"offsets": None},
        {"bias": normal(6, 45)},
        {"post_ops": [("mul", normal(3, 45))]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_operands_are_refused_with_nothing_written(change):
    (a, b), out = problem((2, 2, 2)), poisoned((6, 45))
    with pytest.raises(dj.InvalidArguments, match="grouped_matmul"):
        dj.grouped_matmul(**{"a": a, "b": b, "offsets": ends((2, 2, 2)), "out": out} | change)
    assert is_untouched(out)
