"""Products of 8-bit and 4-bit integers are exact, with every dot-product instruction and every layout."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import SIZES, guarded, normal, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.kernels import planned

import dnnjit as dj
from dnnjit.core.dtypes import S16
from dnnjit.machine import host

S8, U8, S4, U4 = np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4


def integers(dtype, *shape, most=None):
    limits, random = ml_dtypes.iinfo(dtype), np.random.default_rng(shape)
    low, high = (limits.min, limits.max) if most is None else (-most, most)
    return guarded(random.integers(low, high + 1, shape).astype(dtype))


def exact(a, b):
    return a.astype(np.int64) @ b.astype(np.int64)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("types", [(U8, S8), (S8, S8), (U8, U8), (S8, S4), (U8, U4)], ids=str)
def test_packed_weights(isa, types, rows):
    a, b = integers(types[0], rows, 136), integers(types[1], 136, 77)
    packed = dj.pack(b)
    assert_equal(written(lambda out: dj.matmul(a, packed, out=out), (rows, 77), np.int32), exact(a, b))
    assert_equal(np.asarray(packed).astype(int), b.astype(int))


@pytest.mark.parametrize("weight", [-128, 127, -65, 65, -64, 64])
def test_nothing_saturates_on_the_way(isa, weight):
    a, b = np.full((7, 64), 255, U8), np.full((64, 24), weight, S8)
    assert_equal(dj.matmul(a, dj.pack(b)), exact(a, b))


def test_small_weights_share_no_program_with_large_ones():
    a = np.full((7, 64), 255, U8)
    for b in [np.full((64, 24), weight, S8) for weight in (3, 127, 3, 127)]:
        packed = dj.pack(b)
        for _ in range(2):
            assert_equal(dj.matmul(a, packed), exact(a, b))


@pytest.mark.parametrize("columns", [72, 77])
@pytest.mark.parametrize("layout", ["packed", "packed transposed", "plain", "transposed"])
def test_each_call_looks_whether_its_activations_fit_seven_bits(isa, layout, columns):
    """One program meets both kinds. The last two activations alone would saturate the quicker instruction."""
    a, b = integers(U8, 70, 260) // 2, integers(S8, 260, columns)
    b[-2:] = -128
    weights = guarded(b.T.copy()).T if "transposed" in layout else b
    weights = dj.pack(weights) if "packed" in layout else weights
    for largest in (127, 129, 255, 127):
        a[-1, -2:] = largest
        assert_equal(written(lambda out: dj.matmul(a, weights, out=out), (70, columns), np.int32), exact(a, b))
    ways = {getattr(spec, "fits", None) for spec in planned(lambda: dj.matmul(a, b), isa)}
    assert ({True, False} <= ways) == any(dot.limit for dot in isa.dots)


def test_both_ways_share_one_copy_of_the_weights(isa):
    b = dj.pack(integers(S8, 256, 256))
    for rows in (1, 100):
        dj.matmul(integers(U8, rows, 256), b)
    assert b.nbytes < 1.1 * 256 * 256


@pytest.mark.parametrize("most", [64, 127])
@pytest.mark.parametrize("post_ops", [[], ["relu"], [("clip", -5, 100)], [("clip", -0.5, 1e6)]], ids=str)
def test_signed_activations_and_choices_of_sums_past_f32(isa, most, post_ops):
    a, b = integers(S8, 9, 4100), integers(S8, 4100, 21, most=most)
    a[0], b[:, 0], b[:, 1] = 127, most, -most
    want = exact(a, b)
    if post_ops:
        want = np.rint(np.clip(want, *((0, None) if post_ops == ["relu"] else post_ops[0][1:])))
    assert_equal(dj.matmul(a, dj.pack(b), post_ops=post_ops), want)


def test_a_sum_past_s32_saturates():
    a, b = np.full((1, 70_000), 255, U8), np.full((70_000, 2), -128, S8)
    assert_equal(dj.matmul(a, b), np.full((1, 2), -(2**31)))


@settings(max_examples=40)
@given(st.data())
def test_any_types_sizes_and_layouts(data):
    m, k, n = (data.draw(st.sampled_from(SIZES)) for _ in range(3))
    a, b = (
        integers(dtype, *shape[::-1]).T if data.draw(st.booleans()) else integers(dtype, *shape)
        for shape, dtype in (
            ((m, k), data.draw(st.sampled_from([U8, S8]))),
            ((k, n), data.draw(st.sampled_from([S8, U8, S4, U4]))),
        )
    )
    bias = integers(np.int32, n, most=2**30) if data.draw(st.booleans()) else None
    got = dj.matmul(a, dj.pack(b) if data.draw(st.booleans()) else b, bias)
    assert_equal(got, exact(a, b) + (0 if bias is None else bias))


@pytest.mark.parametrize("packed", [False, True])
def test_zero_points_cancel_exactly(isa, packed):
    a, b = integers(U8, 9, 4096) // 64 + 250, integers(U8, 4096, 21) // 64 + 250
    za, zb, sa, sb = (
        integers(U8, 9, 1) // 64 + 250,
        integers(np.int32, 1, 21, most=2) + 251,
        normal(9, 1),
        normal(1, 21),
    )
    weights = dj.Quantized(b, sb, zb)
    got = dj.matmul(dj.Quantized(a, sa, za), dj.pack(weights) if packed else weights)
    want = exact(a - za.astype(int), b - zb) * wide(sa) * wide(sb)
    assert_close(got, want, abs(want))


def test_a_zero_point_does_not_keep_a_second_copy_of_the_weights():
    b = dj.pack(integers(S8, 256, 256))
    dj.matmul(dj.Quantized(integers(U8, 1, 256), 0.5, 3), b)
    assert b.nbytes < 1.1 * 256 * 256


def test_four_bit_weights_stay_at_four_bits():
    b = dj.pack(integers(S4, 256, 256))
    dj.matmul(integers(U8, 1, 256), b)
    assert b.nbytes < 0.6 * 256 * 256


def test_inner_product_and_groups_of_rows():
    x, w, scale = integers(U8, 5, 6, 3, 3), integers(S8, 19, 6, 3, 3), normal(19, 1, 1, 1)
    want = exact(x.reshape(5, -1).astype(int) - 9, w.reshape(19, -1).T) * wide(scale).ravel() / 4
    assert_close(dj.inner_product(dj.Quantized(x, 0.25, 9), dj.pack(dj.Quantized(w, scale))), want, abs(want))
    a, b = integers(S8, 20, 36), integers(S8, 3, 36, 19)
    want = np.concatenate([exact(a[:13], b[0]), exact(a[13:], b[2])])
    assert_equal(dj.grouped_matmul(a, dj.pack(b), np.int32([13, 13, 20])), want)
    assert_equal(dj.grouped_matmul(a, b, np.int32([13, 13, 20]), np.int32([2**30])), want + 2**30)


def test_the_same_bits_on_any_threads():
    a, b = integers(U8, 100, 700), dj.pack(integers(S8, 700, 300))
    assert_equal(same_on_any_threads(lambda: dj.matmul(a, b)), exact(a, np.asarray(b)))


LAYERS = {
    "3x3": ((2, 16, 9, 11), (24, 16, 3, 3), {"padding": 1}),
    "wide 3x3": ((1, 66, 13, 14), (40, 66, 3, 3), {"padding": 1}),
    "three channels": ((1, 3, 15, 15), (20, 3, 5, 5), {"padding": 2, "stride": 2}),
    "1x1": ((2, 20, 5, 5), (17, 20, 1, 1), {}),
    "groups": ((1, 12, 7, 7), (22, 6, 3, 2), {"groups": 2, "dilation": 2, "padding": 1}),
    "depthwise": ((1, 19, 7, 7), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
}


def channels_last(x):
    return np.moveaxis(guarded(np.moveaxis(x, 1, -1).copy()), -1, 1)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("dtype", "zero_point"), [(U8, 7), (S8, None)])
def test_convolution(isa, layer, dtype, zero_point):
    image, filters, options = LAYERS[layer]
    x, w = integers(dtype, *image), integers(S8, *filters)
    want = torch.conv2d(torch.from_numpy(wide(x) - (zero_point or 0)), torch.from_numpy(wide(w)), **options).numpy()
    if zero_point is None:
        assert_equal(dj.conv(x, w, **options), want)
        return
    scale, packed = normal(len(w), 1, 1, 1), dj.pack(w)
    got = dj.conv(dj.Quantized(channels_last(x), 0.5, zero_point), dj.Quantized(packed, scale), **options)
    assert_close(got, want := want * wide(scale)[..., 0] / 2, abs(want))
    assert_equal(np.asarray(packed), w)


@pytest.mark.parametrize("layer", LAYERS)
def test_convolution_with_zero_points_on_both_sides(layer):
    image, filters, options = LAYERS[layer]
    x, w = channels_last(integers(U8, *image)), integers(U8, *filters)
    of_images, of_filters = integers(U8, len(x), 1, 1, 1), integers(U8, len(w), 1, 1, 1)
    want = torch.conv2d(torch.from_numpy(wide(x) - of_images), torch.from_numpy(wide(w) - of_filters), **options)
    weights = dj.pack(dj.Quantized(w, 1.0, of_filters))
    assert_equal(dj.conv(dj.Quantized(x, 1.0, of_images), weights, **options, out_dtype="s32"), want.numpy())


@pytest.mark.parametrize("layer", LAYERS)
def test_signed_images_on_small_weights_keep_their_padding_zero(isa, layer):
    """The quicker instruction takes them as unsigned, so the padding must move with them."""
    image, filters, options = LAYERS[layer]
    x, w, bias = integers(S8, *image), integers(S8, *filters, most=64), integers(np.int32, filters[0], most=2**30)
    sides = [torch.from_numpy(wide(side)) for side in (x, w, bias)]
    got = dj.conv(channels_last(x), dj.pack(w), bias, algorithm="direct", **options)
    assert_equal(got, torch.conv2d(*sides, **options).numpy())
    if "groups" not in options:
        got = dj.deconv(x, dj.pack(w.swapaxes(0, 1)), **options)
        assert_equal(got, torch.conv_transpose2d(sides[0], sides[1].transpose(0, 1), **options).numpy())


@pytest.mark.parametrize("largest", [127, 129])
def test_a_convolution_looks_whether_its_image_fits_seven_bits(isa, largest):
    x, w = channels_last(integers(U8, 2, 20, 24, 25) // 2), integers(S8, 40, 20, 3, 3)
    x[-1, -2:, -1, -1], w[:, -2:] = largest, -128
    want = torch.conv2d(torch.from_numpy(wide(x)), torch.from_numpy(wide(w)), stride=2, padding=1).numpy()
    assert_equal(dj.conv(x, dj.pack(w), stride=2, padding=1, algorithm="direct"), want)


def test_a_zero_point_meets_every_tap_of_a_broadcast_filter():
    x, w = integers(U8, 1, 6, 5, 5), np.broadcast_to(integers(S8, 1, 3, 3, 1), (10, 3, 3, 3))
    want = torch.conv2d(torch.from_numpy(wide(x) - 3), torch.tensor(wide(w)), padding=1, groups=2)
    assert_equal(dj.conv(dj.Quantized(x, 1.0, 3), w, padding=1, groups=2), want.numpy())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("spatial", [(21,), (9, 12), (5, 6, 7)], ids=str)
def test_winograd_is_exact_at_the_extremes(spatial, stride):
    convolve = getattr(torch, f"conv{len(spatial)}d")
    image, filters = (2, 35, *spatial), (21, 35, *[3] * len(spatial))
    random = integers(U8, *image), integers(S8, *filters)
    for x, w in (random, (np.full(image, 255, U8), np.full(filters, -128, S8))):
        want = convolve(torch.from_numpy(wide(x)), torch.from_numpy(wide(w)), stride=stride, padding=1).numpy()
        layer = dj.plan(dj.conv, channels_last(x), packed := dj.pack(w), stride=stride, padding=1, algorithm="winograd")
        assert layer.impl.startswith("winograd") or not any(dot.a is S16 for dot in host.levels()[-1].dots)
        assert_equal(layer(), want)
        assert_equal(np.asarray(packed), w)


def test_deconvolution(isa):
    x, w, scale = channels_last(integers(S8, 1, 10, 5, 6)), integers(S8, 10, 18, 4, 3), normal(1, 18, 1, 1)
    want = torch.conv_transpose2d(torch.from_numpy(wide(x) + 5), torch.from_numpy(wide(w)), stride=2, padding=1).numpy()
    got = dj.deconv(dj.Quantized(x, 1.0, -5), dj.pack(dj.Quantized(w, scale)), stride=2, padding=1)
    assert_close(got, want := want * wide(scale), abs(want))


@pytest.mark.parametrize("channels", [3, 7])
def test_weights_that_need_padding_are_still_laid_out_once(isa, channels):
    x, w = integers(U8, 1, channels, 9, 9), integers(S8, 20, channels, 3, 3)
    packed = dj.pack(w)
    want = torch.nn.functional.conv2d(torch.tensor(wide(x)), torch.tensor(wide(w))).numpy()
    assert_equal(dj.conv(x, packed, out_dtype="s32"), want)
    assert_equal(np.asarray(packed), w)
    launches = dj.plan(dj.conv, x, packed, out_dtype="s32")._example.schedule.launches
    assert not any(ref.dtype.name.startswith("s8") for launch in launches for ref in launch.spec.epilogue.refs)


def test_weights_that_need_padding_hold_one_copy(isa):
    w = integers(S8, 301, 64)
    packed, twin = dj.pack(w), dj.pack(w[::-1])
    for rows in (1, 40, 7, 40):
        a = integers(U8, rows, 301)
        assert_equal(dj.matmul(a, packed, out_dtype="s32"), wide(a) @ wide(w))
        assert_equal(dj.matmul(a, twin, out_dtype="s32"), wide(a) @ wide(w[::-1]))
        assert packed.nbytes < 1.1 * w.nbytes
    assert_equal(np.asarray(packed), w)


@pytest.mark.parametrize("order", [1, -1])
def test_padded_weights_serve_as_either_operand_in_one_graph(isa, order):
    w, sources = integers(S8, 301, 5), [integers(U8, 3, 301), integers(U8, 301, 400).T][::order]
    packed = dj.pack(w)
    both = dj.compile(lambda a, b, first, second: (dj.matmul(a, first), dj.matmul(b, second)))
    for result, a in zip(both(*sources, packed, packed), sources):
        assert_equal(result, wide(a) @ wide(w))


def test_half_width_instructions_are_exact():
    a, w = integers(U8, 11, 70), integers(S8, 70, 21)
    with dj.config(max_isa="avx") if host.levels()[0].is_x86 else nullcontext():
        for b in (w, dj.pack(w)):
            assert_equal(dj.matmul(a, b, out_dtype="s32"), wide(a) @ wide(w))


@pytest.mark.parametrize("bias_type", [np.int32, np.float32])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_s32_result_keeps_every_digit_of_its_bias(isa, bias_type, order):
    a, w = integers(U8, 19, 700), integers(S8, 700, 21)
    bias = (np.arange(-10, 11) * 200_000_001).astype(bias_type)
    out = dj.matmul(a, dj.pack(w), bias, post_ops=["relu"], out=np.empty((19, 21), np.int32, order))
    assert_equal(out, np.clip(wide(a) @ wide(w) + wide(bias), 0, 2**31 - 1))
