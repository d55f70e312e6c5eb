"""Operations on blocked layouts: their values, their padding, and that they need no plain copy."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import guarded, normal

import dnnjit as dj
from dnnjit import backward

HEIGHT, WIDTH = 5, 7


def as_stored(values, block, padding):
    """(N, C, H, W) as the elements of nChwXc."""
    images, channels, *spatial = values.shape
    padded = np.full((images, -(-channels // block) * block, *spatial), padding, values.dtype)
    padded[:, :channels] = values
    return np.moveaxis(padded.reshape(images, -1, block, *spatial), 2, -1).ravel()


def soiled(values, block):
    """On a guarded buffer, with dirt in the padding."""
    buffer = guarded(as_stored(values, block, np.nan if values.dtype.kind == "f" else 77))
    return dj.Memory(dj.Desc(values.shape, values.dtype, f"nChw{block}c"), buffer)


def parameter(x, *shape):
    """The same for every call, and in x's precision."""
    return np.random.default_rng(1).uniform(0.5, 1.5, (x.shape[1], *shape)).astype(x.dtype)


def smallest_factor(x):
    return next((n for n in range(2, x.shape[1]) if not x.shape[1] % n), 1)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def batch_norm_gradient(x, y, out):
    statistic = parameter(x)
    return backward.batch_norm(y, x, statistic, statistic, mean=statistic, variance=statistic, out=out)


SAME = {"stride": 1, "padding": 1}
DIRECT = {
    "logistic": lambda x, y, out: dj.eltwise(x, "logistic", out=out),
    "sum": lambda x, y, out: dj.sum([x, y], out=out),
    "by channel": lambda x, y, out: dj.binary(x, parameter(x, 1, 1), "add", out=out),
    "reorder": lambda x, y, out: dj.reorder(x, out=out),
    "max": lambda x, y, out: dj.pool(x, "max", 3, **SAME, out=out),
    "average": lambda x, y, out: dj.pool(x, "avg_exclude_padding", 3, **SAME, post_ops=["exp", ("add", y)], out=out),
    "global": lambda x, y, out: dj.pool(x, "avg_include_padding", (HEIGHT, WIDTH), out=out),
    "scaled": lambda x, y, out: dj.pool(x, "max", 2, post_ops=[("mul", parameter(x, 1, 1))], out=out),
    "nearest": lambda x, y, out: dj.resample(x, (3, 11), "nearest", out=out),
    "linear": lambda x, y, out: dj.resample(x, (8, 9), "linear", post_ops=["exp"], out=out),
    "lrn": lambda x, y, out: dj.lrn(x, 3, algorithm="within_channel", out=out),
    "across channels": lambda x, y, out: dj.lrn(x, 5, alpha=1, out=out),
    "across many channels": lambda x, y, out: dj.lrn(x, 13, alpha=1, out=out),
    "softmax": lambda x, y, out: dj.softmax(x, 1, out=out),
    "log_softmax": lambda x, y, out: dj.log_softmax(x, 1, out=out),
    "softmax of rows": lambda x, y, out: dj.softmax(x, 3, out=out),
    "least channel": lambda x, y, out: dj.reduce(x, "min", 1, keepdims=True, out=out),
    "mean pixel": lambda x, y, out: dj.reduce(x, "mean", (2, 3), keepdims=True, out=out),
    "shuffle": lambda x, y, out: dj.shuffle(x, smallest_factor(x), out=out),
    "concat": lambda x, y, out: dj.concat([x, y, x], 1, out=out),
    "concat of rows": lambda x, y, out: dj.concat([x, y], 2, out=out),
    "average's gradient": lambda x, y, out: backward.pool(y, x, "avg_exclude_padding", 3, **SAME, out=out),
    "linear's gradient": lambda x, y, out: backward.resample(y, (*x.shape[:2], 3, 4), "linear", out=out),
    "softmax's gradient": lambda x, y, out: backward.softmax(y, x, 1, out=out),
}
# These have small temporaries of their own: statistics, packed weights, the maxima's positions, or LRN's terms.
WITH_TABLES = {
    "depthwise": lambda x, y, out: dj.conv(
        x, parameter(x, 1, 3, 3), parameter(x), padding=1, groups=x.shape[1], post_ops=[("add", y)], out=out
    ),
    "depthwise deconv": lambda x, y, out: dj.deconv(x, parameter(x, 1, 3, 3), stride=2, groups=x.shape[1], out=out),
    "batch_norm": lambda x, y, out: dj.batch_norm(x, parameter(x), parameter(x), out=out),
    "group_norm": lambda x, y, out: dj.group_norm(x, smallest_factor(x), parameter(x), out=out),
    "batch_norm's gradient": batch_norm_gradient,
    "prelu's gradient": lambda x, y, out: backward.prelu(y, x, parameter(x, 1, 1), out=out),
    "lrn's gradient": lambda x, y, out: backward.lrn(y, x, 5, alpha=1, out=out),
    "max's gradient": lambda x, y, out: backward.pool(y, x, "max", 3, **SAME, out=out),
}
THROUGH_COPIES = {
    "dense": lambda x, y, out: dj.conv(x, parameter(x, x.shape[1], 1, 1) / 8, post_ops=[("add", y)], out=out)
}
OPERATIONS = DIRECT | WITH_TABLES | THROUGH_COPIES


def check(name, images, channels, blocks):
    """Against the same operation on plain arrays of f64. A block of 0 is a plain array."""
    x, y = normal(2, images, channels, HEIGHT, WIDTH)
    expected = OPERATIONS[name](x.astype(np.float64), y.astype(np.float64), None)
    arrays = (x, y, np.full(first(expected).shape, np.nan, np.float32))
    *inputs, out = (soiled(array, block) if block else guarded(array) for array, block in zip(arrays, blocks))
    results = OPERATIONS[name](*inputs, out)
    for result, wanted in zip(*(each if isinstance(each, tuple) else [each] for each in (results, expected))):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-5, atol=1e-5)
    if blocks[-1]:
        assert out.buffer.tobytes() == as_stored(np.asarray(out), blocks[-1], 0).tobytes()


@pytest.mark.parametrize("name", OPERATIONS)
def test_blocks_that_the_channels_do_not_fill(isa, name):
    check(name, 2, 21, (8, 8, 8))


@pytest.mark.parametrize("name", OPERATIONS)
def test_whole_blocks(name):
    check(name, 2, 32, (16, 16, 16))


BLOCKS = st.sampled_from([0, 4, 8, 16])


@given(st.sampled_from(list(OPERATIONS)), st.integers(1, 3), st.integers(1, 40), st.tuples(BLOCKS, BLOCKS, BLOCKS))
def test_any_mix_of_layouts(isa, name, images, channels, blocks):
    check(name, images, channels, blocks)


@pytest.mark.parametrize("channels", [21, 32])
@pytest.mark.parametrize("name", DIRECT | WITH_TABLES)
def test_no_plain_copy_is_made(name, channels, monkeypatch):
    monkeypatch.setattr("dnnjit.ir.unblocking._exchange", lambda *_: pytest.fail("a logical view was materialized"))
    with dj.config(cache_capacity=0):
        check(name, 3, channels, (8, 8, 8))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.int64])
@pytest.mark.parametrize(("source", "destination"), [(8, 8), (8, 16), (16, 8)])
def test_moves_keep_every_bit(dtype, source, destination):
    x = np.random.default_rng(0).integers(0, 256, (2, 30, 9, 9 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    for move in (dj.reorder, lambda x, **out: dj.concat([x, x], 1, **out)):
        expected = move(x)
        out = move(soiled(x, source), out=soiled(np.ones_like(expected), destination))
        assert out.buffer.tobytes() == as_stored(expected, destination, 0).tobytes()


@pytest.mark.parametrize("name", ["logistic", "max", "softmax", "shuffle", "batch_norm"])
def test_in_place(name):
    x = normal(2, 21, HEIGHT, WIDTH)
    memory = soiled(x, 8)
    OPERATIONS[name](memory, None, memory)
    expected = as_stored(OPERATIONS[name](x.astype(np.float64), None, None), 8, 0)
    np.testing.assert_allclose(memory.buffer.view(np.float32), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["reorder", "batch_norm", "shuffle", "concat", "scaled", "linear", "across channels"])
def test_large_images_are_shared_out(name):
    x = normal(1, 44, 61, 67)
    expected, memory = OPERATIONS[name](x, x, None), soiled(x, 16)
    np.testing.assert_allclose(OPERATIONS[name](memory, memory, None), expected, rtol=1e-5, atol=1e-5)
    out = OPERATIONS[name](memory, memory, soiled(np.zeros_like(expected), 16))
    np.testing.assert_allclose(out.buffer.view(np.float32), as_stored(expected, 16, 0), rtol=1e-5, atol=1e-5)


def test_a_graph_reads_blocked_memory():
    def layers(x):
        return dj.softmax(dj.resample(dj.pool(dj.shuffle(x, 3), "max", 2) + 1, (4, 4), "linear"), 1)

    x = normal(2, 21, HEIGHT, WIDTH)
    pooled = partial(dj.pool, algorithm="max", kernel=2)
    for function in (layers, lambda x: pooled(x) * 2):
        np.testing.assert_allclose(dj.compile(function)(soiled(x, 8)), function(x), rtol=1e-5)


@pytest.mark.parametrize("name", ["logistic", "max", "softmax", "across channels", "batch_norm", "concat", "depthwise"])
def test_a_sub_memory_leaves_the_rest_of_its_parent(name):
    x = normal(2, 21, HEIGHT, WIDTH)
    expected = OPERATIONS[name](x, x, None)

    def inside(values):
        parent = soiled(np.pad(values, [(1, 0), (8, 0), (1, 1), (2, 1)], constant_values=5), 8)
        return parent, dj.Memory(parent.desc.sub_memory(values.shape, (1, 8, 1, 2)), parent.buffer)

    (_, source), (parent, out) = inside(x), inside(np.zeros_like(expected))
    OPERATIONS[name](source, source, out)
    np.testing.assert_allclose(np.asarray(parent), np.asarray(inside(expected)[0]), rtol=1e-5, atol=1e-5)
