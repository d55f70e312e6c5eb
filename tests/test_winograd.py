"""Winograd's transforms are exact, and its kernels keep the promises of a direct sum."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import images
from support.arrays import channels_last, guarded, normal, wide, written
from support.checks import same_on_any_threads
from support.images import LAYOUTS, ORACLES, assert_convolved, geometries, image_layouts, weights
from support.kernels import planned

import dnnjit as dj
from dnnjit.backends.cpu.windows.toom_cook import MOST_PRODUCTS, transform
from dnnjit.backends.cpu.windows.winograd import Winograd

# The operation, x's shape, the output channels, the kernel, and the options.
CASES = {
    "3x3": ("conv", (2, 35, 29, 31), 37, (3, 3), {"padding": 1}),
    "5x5": ("conv", (1, 24, 27, 26), 32, (5, 5), {"padding": 2}),
    "1d": ("conv", (2, 48, 263), 24, (7,), {"padding": [(6, 0)]}),
    "3d": ("conv", (1, 16, 9, 12, 13), 16, (3, 3, 3), {"padding": 1}),
    "stride 2": ("conv", (1, 32, 37, 41), 24, (3, 3), {"stride": 2, "padding": 1}),
    "groups": ("conv", (1, 34, 14, 14), 48, (3, 3), {"groups": 2}),
    "many channels": ("conv", (1, 1024, 14, 14), 32, (3, 3), {"padding": 1}),
    "deconv": ("deconv", (1, 32, 15, 16), 24, (4, 4), {"stride": 2, "padding": 1}),
}


def problem(case, real=np.float32, layout="last"):
    """The operation under Winograd, its oracle, x and w."""
    name, shape, outputs, kernel, options = CASES[case]
    x = normal(*shape, dtype=real, layout=LAYOUTS[layout](len(shape)))
    w = weights(name, shape[1], outputs, kernel, options.get("groups", 1), dtype=real)
    return partial(getattr(dj, name), algorithm="winograd", **options), partial(ORACLES[name], **options), x, w


def uses_winograd(call, target):
    return any(isinstance(spec, Winograd) for spec in planned(call, target))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("taps", range(1, 9))
def test_transforms_are_exact(taps, stride):
    for size in range(1, MOST_PRODUCTS + 2 - len(range(0, taps, stride))):
        t = transform(size, taps, stride)
        inputs, filters, outputs = (np.array(matrix, object) for matrix in (t.inputs, t.filters, t.outputs))
        for tap in range(taps):
            picked = np.eye(t.span, dtype=int)[tap::stride][:size]
            assert ((outputs * filters[:, tap]) @ inputs).tolist() == picked.tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_error_is_bounded_and_independent_of_threads(isa, case):
    function, oracle, x, w = problem(case)
    call, (want, magnitude) = partial(function, x, dj.pack(w)), oracle(x, w)
    assert uses_winograd(call, isa)
    got = same_on_any_threads(lambda: written(lambda out: call(out=out), want.shape, layout=channels_last(x.ndim)))
    assert_convolved(got, want, magnitude)


@pytest.mark.parametrize("mean", [1, 1e4])
@pytest.mark.parametrize("case", CASES)
def test_inputs_with_a_large_mean(isa, case, mean):
    function, oracle, x, w = problem(case)
    x += mean
    assert_convolved(function(x, dj.pack(w)), *oracle(x, w))


@pytest.mark.parametrize("case", ["3x3", "3d", "stride 2"])
def test_plain_weights_and_channels_first(isa, real, case):
    function, oracle, x, w = problem(case, real, "first")
    assert_convolved(function(x, w), *oracle(x, w))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("case", CASES)
def test_one_bad_input_reaches_only_its_windows(isa, case, value):
    function, oracle, x, w = problem(case)
    x[(-1, -1, *(n // 2 for n in x.shape[2:]))] = value
    assert_convolved(function(x, dj.pack(w)), *oracle(x, w))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("case", ["groups", "3x3", "stride 2"])
def test_one_bad_weight_reaches_only_its_channel(isa, case, value):
    function, oracle, x, w = problem(case)
    w[-1, 3, 0, 2] = value
    assert_convolved(function(x, dj.pack(w)), *oracle(x, w))


def test_large_inputs_do_not_overflow_in_the_transforms(isa):
    function, oracle, x, w = problem("3x3")
    x, w = guarded(x * np.float32(5e37), channels_last(4)), w * np.float32(1e-3)
    assert_convolved(function(x, dj.pack(w)), *oracle(x, w))


def test_a_sum_post_op_is_added_once_where_a_tile_is_computed_again(isa):
    function, oracle, x, w = problem("3x3")
    x[0, 0, 9, 9] = np.nan
    bias, out = normal(37), normal(2, 37, 29, 31, layout=channels_last(4))
    want, magnitude = oracle(x, w, bias)
    want = np.maximum(want + 2 * wide(out), 0)
    assert_convolved(function(x, dj.pack(w), bias, post_ops=[("sum", 2), "relu"], out=out), want, magnitude)


@settings(max_examples=8)
@given(data=st.data(), geometry=geometries(), inputs=st.sampled_from([9, 1, 16]), outputs=st.sampled_from([19, 1, 8]))
def test_any_geometry_in_any_layout(isa, data, geometry, inputs, outputs):
    extents, kernel, options = geometry
    x = normal(2, inputs, *extents, layout=data.draw(image_layouts(len(kernel) + 2)))
    w, options = weights("conv", inputs, outputs, kernel), options | {"dilation": 1}
    want, magnitude = images.conv(x, w, **options)
    layout = data.draw(image_layouts(x.ndim, output=True))
    got = written(lambda out: dj.conv(x, w, algorithm="winograd", out=out, **options), want.shape, layout=layout)
    assert_convolved(got, want, magnitude)


@pytest.mark.parametrize(
    ("dtype", "algorithm", "expected"), [("f4", "auto", True), ("f4", "direct", False), ("i1", "direct", False)]
)
def test_winograd_is_chosen_for_a_typical_layer_unless_sums_must_be_direct(isa, dtype, algorithm, expected):
    x = normal(1, 64, 56, 56, dtype=dtype, layout=channels_last(4))
    w = dj.pack(normal(64, 64, 3, 3, dtype=dtype))
    assert uses_winograd(lambda: dj.conv(x, w, padding=1, algorithm=algorithm), isa) == expected
