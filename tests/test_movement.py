"""reorder, concat, sum and shuffle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.arrays import (
    channels_last,
    guarded,
    is_untouched,
    layouts,
    normal,
    operands,
    poisoned,
    shapes,
    wide,
    written,
)
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.images import LAYOUTS

import dnnjit as dj


def shuffled(x, groups, axis=1):
    return x.take(np.arange(x.shape[axis]).reshape(groups, x.shape[axis] // groups).T.ravel(), axis)


def in_any_layout(data, call, shape, dtype=np.float32):
    return written(call, shape, dtype, data.draw(layouts(len(shape), output=True)))


@settings(max_examples=15)
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from([np.float32, np.float64, bfloat16, np.int8]))
def test_reorder(isa, data, shape, dtype):
    x = data.draw(operands(shape, dtype))
    assert_equal(in_any_layout(data, lambda out: dj.reorder(x, out=out), shape, dtype), x)


@pytest.mark.parametrize(
    ("tag", "order"), [("nchw", (0, 1, 2, 3)), ("nhwc", (0, 2, 3, 1)), ("hwio", (2, 3, 1, 0)), ("dbca", (3, 1, 2, 0))]
)
def test_reorder_to_a_plain_tag_gives_an_array(tag, order):
    x = normal(2, 17, 5, 9, layout=channels_last(4))
    got = dj.reorder(x, tag)
    assert got.transpose(order).flags.c_contiguous
    assert_equal(got, x)


def test_reorder_of_an_empty_array_keeps_its_shape():
    assert dj.reorder(normal(0, 16, 8, 8), "nhwc").shape == (0, 16, 8, 8)


def test_reorder_rounds_and_saturates(isa):
    x = guarded(np.resize(np.float32([0.5, 1.5, -2.5, 300, -300]), 67))
    assert_equal(dj.reorder(x, out_dtype=np.int8), np.resize([0, 2, -2, 127, -128], 67))


@pytest.mark.parametrize(
    "move",
    [dj.reorder, lambda x: dj.concat([x[:30], x[30:]]), lambda x: dj.shuffle(x, 1, 0)],
    ids=["reorder", "concat", "shuffle"],
)
def test_large_integers_are_moved_exactly(isa, move):
    x = guarded(np.int32(2**31 - 1) - np.arange(67, dtype=np.int32))
    assert_equal(move(x), x)


@settings(max_examples=10)
@given(
    data=st.data(), shape=shapes(1, most=600), sizes=st.lists(st.sampled_from([3, 0, 1, 17]), min_size=1, max_size=3)
)
def test_concat(isa, data, shape, sizes):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    before, after = shape[:axis], shape[axis:][1:]
    parts = [data.draw(operands((*before, size, *after))) for size in sizes]
    want = np.concatenate(parts, axis)
    assert_equal(in_any_layout(data, lambda out: dj.concat(parts, axis, out=out), want.shape), want)


@settings(max_examples=8)
@given(data=st.data(), shape=shapes(), count=st.sampled_from([2, 1, 3, 5]), scaled=st.booleans())
def test_sum(isa, real, data, shape, count, scaled):
    parts = [data.draw(operands(shape, real)) for _ in range(count)]
    scales = [0.5, -3, 1, 0, 2][:count] if scaled else None
    terms = np.array([scale * wide(part) for scale, part in zip(scales or [1] * count, parts)])
    got = in_any_layout(data, lambda out: dj.sum(parts, scales, out=out), shape, real)
    assert_close(got, terms.sum(0), abs(terms).sum(0))


def test_many_arrays():
    parts = [normal(3, 19, seed=seed) for seed in range(100)]
    assert_equal(dj.concat(parts, 1), np.concatenate(parts, 1))
    assert_close(dj.sum(parts), wide(parts).sum(0), abs(wide(parts)).sum(0))


@settings(max_examples=10)
@given(data=st.data(), shape=shapes(1, 5, most=600), groups=st.sampled_from([2, 1, 3, 8]))
def test_shuffle(isa, data, shape, groups):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape = (*shape[:axis], shape[axis] * groups, *shape[axis:][1:])
    x = data.draw(operands(shape))
    assert_equal(
        in_any_layout(data, lambda out: dj.shuffle(x, groups, axis, out=out), shape), shuffled(x, groups, axis)
    )


def test_shuffle_is_torchs():
    torch = pytest.importorskip("torch")
    x = torch.tensor(normal(2, 12, 3, 5))
    assert torch.equal(dj.shuffle(x, 3), torch.channel_shuffle(x, 3))


# An operation that keeps x's shape, and its exact result.
MOVES = {
    "reorder": (lambda x, out: dj.reorder(x[:, ::-1], out=out), lambda x: x[:, ::-1]),
    "concat": (lambda x, out: dj.concat([x[:, 3:], x[:, :3]], 1, out=out), lambda x: np.roll(x, -3, 1)),
    "sum": (lambda x, out: dj.sum([x, x[::-1]], out=out), lambda x: x + x[::-1]),
    "shuffle": (lambda x, out: dj.shuffle(x, 2, out=out), lambda x: shuffled(x, 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MOVES)
def test_large_images_on_any_threads_and_in_place(isa, name, layout):
    (function, oracle), x = MOVES[name], normal(3, 34, 41, 43, layout=LAYOUTS[layout](4))
    want = oracle(x).copy()
    got = same_on_any_threads(lambda: written(lambda out: function(x, out), x.shape, layout=channels_last(4)))
    assert_equal(got, want)
    assert_equal(function(x, x), want)


A = normal(3, 4)
BAD_CALLS = {
    "unknown tag": (dj.reorder, A, "rows"),
    "tag of another rank": (dj.reorder, A, "nhwc"),
    "nothing to join": (dj.concat, []),
    "other extents": (dj.concat, [A[:1], A[1:, :3]]),
    "other ranks": (dj.concat, [A[:2], A[0]]),
    "axis to join": (dj.concat, [A], 2),
    "nothing to add": (dj.sum, []),
    "other shapes": (dj.sum, [A, A.T]),
    "too few scales": (dj.sum, [A, A], [1]),
    "groups that do not divide": (dj.shuffle, A, 3),
    "no groups": (dj.shuffle, A, 0),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_writes_nothing(name):
    (function, *arguments), out = BAD_CALLS[name], poisoned(A.shape)
    with pytest.raises(dj.InvalidArguments, match=f"^{function.__name__}: "):
        function(*arguments, out=out)
    assert is_untouched(out)
