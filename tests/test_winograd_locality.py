"""Winograd's error stays under 1e-4 of what a result's own window could give, forward and in both gradients."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import images
from support.arrays import channels_last, guarded, normal, wide
from support.checks import assert_equal, same_on_any_threads

import dnnjit as dj

# x's shape, w's shape and the options.
LAYERS = {
    "3x3": ((2, 35, 23, 26), (37, 35, 3, 3), {"padding": 1}),
    "deep": ((1, 256, 14, 14), (16, 256, 3, 3), {"padding": 1}),
    "5x5": ((1, 16, 21, 22), (16, 16, 5, 5), {}),
    "1d": ((2, 24, 150), (24, 24, 7), {"padding": 3}),
    "3d": ((1, 16, 9, 10, 11), (16, 16, 3, 3, 3), {"padding": 1}),
    "stride 2": ((1, 16, 33, 37), (24, 16, 5, 5), {"stride": 2, "padding": 2}),
}


def blotched(shape, ratio, rng, alike=False):
    """An image with blotches that are `ratio` times the rest. With `alike`, all its channels are the same."""
    values = rng.standard_normal((shape[0], 1 if alike else shape[1], *shape[2:]))
    blotches = rng.random((shape[0], 1, *shape[2:])) < 0.5
    for axis in range(2, len(shape)):
        blotches = blotches.take(np.arange(shape[axis]) // 7, axis)
    image = np.broadcast_to(np.where(blotches, ratio * values, values), shape)
    return guarded(image.astype(np.float32), channels_last(len(shape)))


def magnitudes(x):
    return abs(wide(x)).max(1, keepdims=True)


def assert_local(got, want, reach):
    excess = abs(wide(got) - want) - 1e-4 * reach
    assert excess.max() <= 0, np.unravel_index(excess.argmax(), excess.shape)


def check_forward(x, w, options, packed=True):
    got = dj.conv(x, dj.pack(w) if packed else w, algorithm="winograd", **options)
    reach = images.conv(magnitudes(x), abs(wide(w)).sum(1, keepdims=True), **options)[0]
    assert_local(got, images.conv(x, w, **options)[0], reach)
    return got


def weight_gradient(dy, x, kernel, stride=1, padding=0):
    x = images.padded(wide(x), images.window_padding(x.shape[2:], kernel, stride, padding, 1))
    result, axes = np.zeros((dy.shape[1], x.shape[1], *kernel)), [0, *range(2, x.ndim)]
    for tap, seen in images.taps(x, kernel, stride, 1):
        result[(..., *tap)] = np.tensordot(wide(dy), seen, (axes, axes))
    return result


def check_weight_gradient(dy, x, shape, options):
    (got,) = dj.backward.conv(dy, x, shape, algorithm="winograd", wrt="w", **options)
    oracle = partial(weight_gradient, kernel=shape[2:], **options)
    assert_local(got, oracle(dy, x), oracle(abs(dy), magnitudes(x)))
    return got


def result_shape(shape, w, options):
    return images.conv(np.zeros((shape[0], 1, *shape[2:])), np.zeros((w[0], 1, *w[2:])), **options)[0].shape


@pytest.mark.parametrize("layer", LAYERS)
def test_windows_beside_larger_ones_and_windows_of_zeros(isa, layer):
    shape, w, options = LAYERS[layer]
    for ratio in (0, 30, 1e3, 1e9):
        check_forward(blotched(shape, ratio, np.random.default_rng(1)), normal(*w), options)


@settings(max_examples=40)
@given(
    layer=st.sampled_from(list(LAYERS)),
    power=st.floats(0, 3),
    filters=st.sampled_from(["normal", "ones", "alike", "positive", "one strong tap"]),
    alike=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_contrast_with_filters_whose_roundings_add_up(layer, power, filters, alike, seed):
    (shape, size, options), rng = LAYERS[layer], np.random.default_rng(seed)
    w = rng.standard_normal(size)
    if filters == "one strong tap":
        w[(..., *[0] * (len(size) - 2))] *= 1e3
    w = {"ones": np.ones(size), "alike": w[:, :1] + 0 * w, "positive": abs(w)}.get(filters, w)
    check_forward(blotched(shape, 10**power, rng, alike), w.astype(np.float32), options, packed=False)


def test_nothing_passes_through_a_masked_tap(isa, real):
    """The causal filter of a PixelCNN: the outputs before a pixel keep their bits when it changes."""
    x, w = normal(1, 32, 20, 20, dtype=real), normal(40, 32, 3, 3, dtype=real)
    w[..., 1, 1:] = w[..., 2, :] = 0
    before = check_forward(x, w, {"padding": 1})
    x[..., 9, 9] *= 1.5
    after = check_forward(x, w, {"padding": 1})
    assert_equal(after.reshape(40, -1)[:, : 9 * 20 + 10], before.reshape(40, -1)[:, : 9 * 20 + 10])


def test_ordinary_data_and_dead_filters_stay_with_the_transforms(isa):
    x, w = np.maximum(normal(1, 64, 24, 24), 0), normal(32, 64, 3, 3)
    w[3], w[4] = 0, w[4] * np.float32(1e-20)
    fast, plain = (dj.conv(x, w, padding=1, algorithm=name) for name in ("winograd", "direct"))
    assert (fast != plain).any(axis=1).all() and not fast[:, 3].any()
    fast, plain = (dj.backward.conv(plain, x, w, padding=1, algorithm=a, wrt="w")[0] for a in ("winograd", "direct"))
    assert (fast != plain).any(axis=(1, 2, 3)).sum() == 31


@pytest.mark.parametrize("layer", ["3x3", "1d", "stride 2"])
def test_the_data_gradient(layer):
    shape, size, options = LAYERS[layer]
    for ratio in (0, 100, 1e9):
        dy, w = blotched(result_shape(shape, size, options), ratio, np.random.default_rng(2)), normal(*size)
        (got,) = dj.backward.conv(dy, shape, w, algorithm="winograd", wrt="x", **options)
        reach = images.deconv(magnitudes(dy), abs(wide(w)).sum(0, keepdims=True), **options)[0]
        assert_local(got, images.deconv(dy, w, **options)[0], reach)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_weight_gradient_of_a_few_outputs(isa, layer):
    """Each channel of dy has one pixel. Some taps then see only zeros or padding, and some lie beside outliers."""
    (shape, size, options), rng = LAYERS[layer], np.random.default_rng(3)
    dy = np.zeros(result_shape(shape, size, options), np.float32)
    for channel in range(size[0]):
        dy[(0, channel, *(rng.integers(n) for n in dy.shape[2:]))] = 1.1
    for ratio in (0, 30, 1e9):
        check_weight_gradient(dy, blotched(shape, ratio, rng), size, options)


def test_a_weight_gradient_with_an_outlier_that_only_some_taps_see():
    x, dy = normal(4, 40, 18, 18), normal(4, 70, 16, 16)
    x[2, 5, 0, 0] = 1e9
    check_weight_gradient(dy, x, (70, 40, 3, 3), {})


def test_the_choices_do_not_follow_the_threads():
    (shape, size, options), rng = ((6, 130, 30, 30), (200, 130, 3, 3), {"padding": 1}), np.random.default_rng(4)
    x, w = blotched(shape, 12, rng), normal(*size)
    dy = same_on_any_threads(lambda: check_forward(x, w, options))
    dy[:, 70] = 0
    dy[0, 70, 0, 0] = 1
    same_on_any_threads(lambda: check_weight_gradient(dy, x, size, options))


@pytest.mark.parametrize(("taps", "channels", "filters", "side"), [(3, 64, 33, 16), (5, 64, 16, 18), (3, 256, 64, 14)])
def test_one_loud_channel_keeps_the_global_bound(taps, channels, filters, side):
    for seed in range(25, 40):
        rng = np.random.default_rng(seed)
        x, w = (rng.standard_normal(s, "f4") for s in ((2, channels, side, side), (filters, channels, taps, taps)))
        x[:, 0] *= 100
        windows = np.lib.stride_tricks.sliding_window_view(wide(x), (taps, taps), (2, 3))
        want = np.einsum("nchwij,ocij->nohw", windows, wide(w), optimize=True)
        assert abs(dj.conv(x, dj.pack(w)) - want).max() < 2e-5 * abs(want).max()
