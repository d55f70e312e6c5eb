"""pool, resample and lrn."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support import images
from support.arrays import channels_last, guarded, normal, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.images import LAYOUTS, geometries, image_layouts

import dnnjit as dj

POOLING = ["max", "avg_include_padding", "avg_exclude_padding"]
channels = st.sampled_from([19, 1, 3, 8, 33])
extents = st.lists(st.sampled_from([7, 1, 2, 4, 13, 18]), min_size=1, max_size=3)


def resampled(x, size, algorithm):
    x = wide(x)
    for axis, (old, new) in enumerate(zip(x.shape[2:], size), 2):
        centres = (2 * np.arange(new) + 1) * old  # in units of which an input has 2 * new, so that they are exact
        if algorithm == "nearest":
            x = x.take(centres // (2 * new), axis)
        else:
            x = np.apply_along_axis(partial(np.interp, centres, (2 * np.arange(old) + 1) * new), axis, x)
    return x


def normalized(x, size, alpha=1e-4, beta=0.75, k=1.0, algorithm="across_channels"):
    x, half = wide(x), (size - 1) // 2
    squares = x**2 if algorithm == "within_channel" else x[:, None] ** 2
    axes = squares.ndim - 2 if algorithm == "within_channel" else 1
    reach = [half] * axes + [0] * (squares.ndim - 2 - axes)
    means, _ = images.pool(squares, "avg_include_padding", [2 * n + 1 for n in reach], stride=1, padding=reach)
    return x / (k + alpha * means.reshape(x.shape) * ((2 * half + 1) / size) ** axes) ** beta


def drawn_call(data, function, shape, real):
    """A drawn input, and a function that runs `function` on it into an `out` of a given shape and a drawn layout."""
    x = normal(*shape, dtype=real, layout=data.draw(image_layouts(len(shape))))
    layout = data.draw(image_layouts(len(shape), output=True))
    return x, lambda result: written(lambda out: function(x, out=out), result, real, layout)


@settings(max_examples=8)
@given(data=st.data(), geometry=geometries(), channels=channels)
@pytest.mark.parametrize("algorithm", POOLING)
def test_pool(isa, real, algorithm, data, geometry, channels):
    extents, kernel, options = geometry
    options = options | {"algorithm": algorithm, "kernel": kernel}
    x, run = drawn_call(data, partial(dj.pool, **options), (2, channels, *extents), real)
    want, magnitude = images.pool(x, **options)
    assert_close(run(want.shape), want, magnitude)


@settings(max_examples=6)
@given(data=st.data(), extents=extents, channels=channels)
@pytest.mark.parametrize("algorithm", ["nearest", "linear"])
def test_resample(isa, real, algorithm, data, extents, channels):
    size = [data.draw(st.sampled_from([2 * n, n, 1, 5, 19])) for n in extents]
    x, run = drawn_call(data, partial(dj.resample, size=size, algorithm=algorithm), (2, channels, *extents), real)
    magnitude = abs(x).max() * (algorithm == "linear")
    assert_close(run((2, channels, *size)), resampled(x, size, algorithm), magnitude)


@settings(max_examples=6)
@given(data=st.data(), extents=extents, channels=channels, size=st.sampled_from([5, 1, 3, 4]))
@pytest.mark.parametrize("algorithm", ["across_channels", "within_channel"])
def test_lrn(isa, real, algorithm, data, extents, channels, size):
    beta = data.draw(st.sampled_from([0.75, 0.5, 1, 0.625]))
    options = {"size": size, "alpha": 1.5, "beta": beta, "k": 2, "algorithm": algorithm}
    x, run = drawn_call(data, partial(dj.lrn, **options), (2, channels, *extents), real)
    assert_close(run(x.shape), normalized(x, **options))


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (2, 2, 1), (3, 3, 0), (4, 3, 2)])
@pytest.mark.parametrize("algorithm", POOLING)
def test_ceil_mode_is_torchs(algorithm, kernel, stride, padding):
    torch = pytest.importorskip("torch")
    average = partial(torch.nn.functional.avg_pool2d, count_include_pad=algorithm == "avg_include_padding")
    function, x = torch.max_pool2d if algorithm == "max" else average, normal(1, 5, 7, 10, layout=channels_last(4))
    want = function(torch.tensor(wide(x)), kernel, stride, padding, ceil_mode=True).numpy()
    assert_close(dj.pool(x, algorithm, kernel, stride=stride, padding=padding, ceil_mode=True), want, abs(x).max())


def test_the_oracles_agree_with_torch():
    torch = pytest.importorskip("torch")
    x, functional = wide(normal(2, 7, 6, 9)), torch.nn.functional
    for algorithm, mode in [("nearest", "nearest-exact"), ("linear", "bilinear")]:
        want = functional.interpolate(torch.tensor(x), (13, 4), mode=mode).numpy()
        assert_close(resampled(x, (13, 4), algorithm), want, abs(x).max())
    assert_close(normalized(x, 5, alpha=2), functional.local_response_norm(torch.tensor(x), 5, 2).numpy())


def pooling(*arguments, **options):
    return lambda x, **more: dj.pool(x, *arguments, **options, **more), lambda x: images.pool(x, *arguments, **options)


def resampling(algorithm, size=(50, 23)):
    function = partial(dj.resample, size=size, algorithm=algorithm)
    return function, lambda x: (resampled(x, size, algorithm), resampled(abs(wide(x)), size, algorithm))


# An operation on a 37x41 image, and its oracle.
PATHS = {
    "max": pooling("max", 3, stride=2, padding=1),
    "uneven counts": pooling("avg_exclude_padding", 3, stride=1, padding=1),
    "long rows": pooling("max", (2, 17), stride=1, padding=(0, 8)),
    "large windows": pooling("avg_include_padding", 18),
    "global average": pooling("avg_exclude_padding", None),
    "global max": pooling("max", None),
    "nearest": resampling("nearest"),
    "linear": resampling("linear"),
    "lrn": (partial(dj.lrn, size=5, alpha=1), lambda x: (normalized(x, 5, alpha=1), 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", PATHS)
def test_each_path_keeps_nan_in_its_window_on_any_threads(isa, path, layout):
    (function, oracle), laid = PATHS[path], LAYOUTS[layout](4)
    x = normal(2, 35, 37, 41, layout=laid)
    x[1, 34, 20, 20] = np.nan
    want, magnitude = oracle(x)
    got = same_on_any_threads(lambda: written(lambda out: function(x, out=out), want.shape, layout=laid))
    assert_close(got, want, magnitude)


@pytest.mark.parametrize("path", ["max", "uneven counts", "global average", "linear", "lrn"])
def test_narrow_floats_and_post_ops(isa, path):
    (function, oracle), gains = PATHS[path], normal(19, 1, 1)
    x = normal(1, 19, 37, 41, dtype=bfloat16, layout=channels_last(4))
    got, (want, magnitude) = function(x, post_ops=[("mul", gains), "relu"]), oracle(x)
    assert got.dtype == bfloat16
    assert_close(got, np.maximum(want * gains, 0), magnitude * abs(gains))


@pytest.mark.parametrize("path", PATHS)
def test_an_empty_batch(path):
    function, oracle = PATHS[path]
    assert function(normal(0, 3, 37, 41)).shape == (0, *oracle(normal(1, 3, 37, 41))[0].shape[1:])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
@pytest.mark.parametrize("path", ["max", "nearest"])
def test_picked_integers_are_exact(isa, path, dtype):
    (function, oracle), limits = PATHS[path], np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (1, 19, 37, 41), dtype, endpoint=True)
    got = function(guarded(x, channels_last(4)))
    assert got.dtype == dtype
    assert_equal(got, oracle(x)[0])


@pytest.mark.parametrize("path", ["uneven counts", "lrn"])
def test_out_may_be_x(path):
    (function, oracle), x = PATHS[path], normal(2, 35, 37, 41, layout=channels_last(4))
    want = oracle(x)
    assert_close(function(x, out=x), *want)


@pytest.mark.parametrize("factors", [(2, 2), (1, 3), (3, 1), (2, 5)])
def test_nearest_resampling_by_whole_factors(isa, factors):
    x = normal(2, 3, 5, 19)
    size = (5 * factors[0], 19 * factors[1])
    want = x.repeat(factors[0], 2).repeat(factors[1], 3)
    assert_equal(written(lambda out: dj.resample(x, size, "nearest", out=out), want.shape), want)


@pytest.mark.parametrize(("channels", "size"), [(8, 5), (21, 5), (96, 7), (320, 5), (301, 3)])
def test_lrn_along_contiguous_channels(isa, channels, size):
    x = normal(2, channels, 3, 5, layout=channels_last(4))
    want = torch.nn.functional.local_response_norm(torch.tensor(wide(x)), size, 0.5).numpy()
    assert_close(dj.lrn(x, size, alpha=0.5), want)
