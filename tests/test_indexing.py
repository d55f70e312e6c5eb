"""gather, scatter and gather's gradient, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import guarded, is_untouched, layouts, normal, operands, poisoned, shapes, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj


def indices(extent, *shape, dtype=np.int64):
    return guarded(np.random.default_rng(1).integers(-extent, extent, shape).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_every_bit_is_moved(isa, dtype):
    random = np.random.default_rng(0)
    x = random.integers(0, 2 if dtype is bool else 256, (9, 67 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    for axis in (0, 1):
        picks = indices(x.shape[axis], 3, 5, dtype=np.int32)
        got = dj.gather(guarded(x), picks, axis)
        assert got.dtype == x.dtype and got.tobytes() == np.take(x, picks, axis).tobytes()


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(shapes(1, 4, 600))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = data.draw(operands(shape))
    picks = indices(shape[axis], *data.draw(shapes(0, 2, 12))) if shape[axis] else np.int64([])
    want = np.take(x, picks, axis)
    layout = data.draw(layouts(want.ndim, output=True))
    assert_equal(written(lambda out: dj.gather(x, picks, axis, out=out), want.shape, layout=layout), want)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_along_an_axis(axis):
    x, picks = normal(4, 5, 19), indices(4, *[3 if i == axis else n for i, n in enumerate((4, 1, 19))])
    assert_equal(dj.gather(x, picks, axis, along=True), want := np.take_along_axis(x, picks, axis))
    out, placed = np.zeros_like(x), np.zeros_like(x)
    np.put_along_axis(placed, picks, want, axis)
    assert_equal(dj.scatter(want, picks, axis, along=True, out=out), placed)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("scales", "group"),
    [((), None), ((12, 1), None), ((1, 40), None), ((12, 5), None), ((3, 1), None), ((12, 3), (1, 16))],
)
def test_quantized_tables(packed, scales, group):
    values, scale = guarded(np.clip(3 * normal(12, 40), -8, 7).astype(ml_dtypes.int4)), normal(*scales, seed=1)
    lengths = group or [n // count for n, count in zip((12, 40), scales)]
    repeated = np.repeat(np.repeat(scale, lengths[0], 0), lengths[1], 1)[:, :40] if scales else scale
    table = dj.Quantized(values, scale, 1, group=group)
    for axis in (0, 1):
        picks = indices(12, 2, 3)
        got = dj.gather(dj.pack(table) if packed else table, picks, axis)
        assert_close(got, np.take((wide(values) - 1) * repeated, picks, axis))


def test_only_the_picked_rows_are_decoded():
    table = dj.Quantized(dj.Desc((50000, 512), "s8"), dj.Desc((50000, 16), "f16"))
    assert dj.plan(dj.gather, table, dj.Desc((4,), "s64")).scratchpad_size < 1 << 16


def test_a_packed_table_that_a_product_shares():
    table, x = normal(40, 24), normal(3, 24, seed=1)
    packed = dj.pack(table)
    for _ in range(2):
        assert_close(dj.inner_product(x, packed), wide(x) @ wide(table).T, abs(x) @ abs(table).T)
        assert_equal(dj.gather(packed, [3, -1]), table[[3, -1]])


def test_post_ops_types_and_out_over_the_table():
    x, picks = normal(6, 20), np.int64([5, 4, 3, 2, 1, 0])
    assert_close(dj.gather(x, picks, post_ops=[("add", x[0])], out_dtype=np.float16), wide(x)[picks] + x[0])
    want = x[picks]
    assert_equal(dj.gather(x, picks, out=x), want)


def test_scatter_writes_only_its_slices_and_the_last_of_equals(isa):
    out, values = normal(2, 9, 37, dtype=np.float16), normal(2, 4, 37, seed=1)
    want = out.copy()
    want[:, [8, 0, 3]] = values[:, 1:]
    assert dj.scatter(values, np.int32([3, -1, 0, 3]), 1, out=out) is out
    assert_equal(out, want)
    want[:, 1] = 0
    assert_equal(dj.scatter(0, 1, 1, out=out), want)


def test_scatter_of_token_ids():
    out = np.arange(4)
    dj.scatter(2**60 + 1, [1], out=out)
    dj.scatter(np.int32([-7]), [3], out=out)
    assert out.tolist() == [0, 2**60 + 1, 2, -7]


def test_scatter_into_a_quantized_or_blocked_array():
    out = dj.Quantized(np.zeros((3, 2), np.int8), np.float32([[1], [0.5], [0.25]]))
    dj.scatter(np.float32([[1, 2]]), [2], out=out)
    assert_equal(out.values, [[0, 0], [0, 0], [4, 8]])
    x = normal(2, 5, 3, 3)
    memory = dj.reorder(x, "nChw8c")
    x[1] = 7
    assert_equal(np.asarray(dj.scatter(7, 1, out=memory)), x)


@pytest.mark.parametrize("shape", [(50, 300), (50,)])
def test_sums_are_taken_in_order_on_any_threads(shape):
    picks, dy, want = indices(50, 40, 30), normal(40, 30, *shape[1:]), np.zeros(shape, np.float32)
    np.add.at(want, picks, dy)
    assert_equal(same_on_any_threads(lambda: dj.scatter(dy, picks, accumulate=True, out=np.zeros_like(want))), want)
    assert_equal(same_on_any_threads(lambda: dj.backward.gather(dy, picks, shape)), want)
    assert_equal(dj.vjp(dj.gather, normal(*shape), picks)[1](dy)[0], want)


def test_a_short_gradient_is_rounded_once():
    dy = np.ones((1000, 3), ml_dtypes.bfloat16)
    assert_equal(dj.backward.gather(dy, np.zeros(1000, np.int32), (2, 3)), [[1000] * 3, [0] * 3])


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_writes_nothing(bad):
    x, good = normal(5, 8), np.int64([0, 1, 2, 3, 4])
    calls = (
        lambda picks, out: dj.gather(x, picks, out=out),
        lambda picks, out: dj.scatter(x, picks, out=out),
        lambda picks, out: dj.backward.gather(x, picks, (5, 8), out=out),
    )
    for call in calls:
        assert_equal(call(good, poisoned((5, 8))), x)  # the refusal then comes from the memo
        with pytest.raises(dj.InvalidArguments, match="use -5 to 4"):
            call(np.int64([0, 1, 2, 3, bad]), out := poisoned((5, 8)))
        assert is_untouched(out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dj.gather(x, np.float32([0])), "use s32 or s64"),
        (lambda x: dj.gather(x, [0.5]), "use s32 or s64"),
        (lambda x: dj.gather(x, [[0], [1, 2]]), "use s32 or s64"),
        (lambda x: dj.gather(x, True), "use s32 or s64"),
        (lambda x: dj.gather(x, [0], 2), "axis is 2"),
        (lambda x: dj.gather(x[:0], [0]), "it has no elements"),
        (lambda x: dj.gather(x, [0], along=True), "use 2 dimensions"),
        (lambda x: dj.scatter(x, [0]), "as out="),
        (lambda x: dj.scatter(1, [0], out=dj.Quantized(np.int8(x), x[:, :1], dynamic=True)), "dynamic scales"),
        (lambda x: dj.scatter(x, [0, 1], out=x.copy()), "does not broadcast"),
        (lambda x: dj.backward.gather(x, [0], (3, 4)), "dy has shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        call(normal(3, 4))


def test_token_counts_compile_nothing():
    x = normal(100, 48)
    dj.gather(x, indices(100, 1, 2))
    before = dj.cache_info().compiles
    for tokens in range(1, 60):
        assert_equal(dj.gather(x, picks := indices(100, 1 + tokens % 3, tokens)), x[picks])
    assert dj.cache_info().compiles == before
