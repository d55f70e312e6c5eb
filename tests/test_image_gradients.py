"""The gradients of convolution, pooling, resampling and LRN, against PyTorch's autograd in float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import images
from support.arrays import DENSE, Layout, channels_last, guarded, normal, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj

torch = pytest.importorskip("torch")
F = torch.nn.functional
LAST = channels_last(4)


def autograd(function, dy, *operands):
    tensors = [torch.tensor(wide(operand), requires_grad=True) for operand in operands]
    return [g.numpy() for g in torch.autograd.grad(function(*tensors), tensors, torch.tensor(wide(dy)))]


def flat_pads(pads):
    return [int(side) for pair in reversed(pads) for side in pair]


def convolved(name, stride=1, padding=0, dilation=1, groups=1, output_padding=0):
    def function(x, w, bias):
        rank, kernel = x.ndim - 2, w.shape[2:]
        if name == "conv":
            x = F.pad(x, flat_pads(images.window_padding(x.shape[2:], kernel, stride, padding, dilation)))
            return getattr(F, f"conv{rank}d")(x, w, bias, stride, 0, dilation, groups)
        full = getattr(F, f"conv_transpose{rank}d")(x, w, None, stride, 0, 0, groups, dilation)
        same = [span - step for span, step in zip(images.spans(kernel, dilation), images.each(stride, rank))]
        crops = [(-a, more - b) for (a, b), more in zip(images.pairs(padding, same), images.each(output_padding, rank))]
        grown = F.pad(full, flat_pads(np.maximum(crops, 0)))
        return F.pad(grown, flat_pads(np.minimum(crops, 0))) + bias.reshape(-1, *[1] * rank)

    return function


def check_convolution(name, x, w, layout, algorithm="auto", wrt=("x", "w", "bias"), **options):
    function = convolved(name, **options)
    bias = normal(len(w) if name == "conv" else w.shape[1] * options.get("groups", 1), dtype=w.dtype)
    shape = function(*(torch.tensor(wide(operand)) for operand in (x, w, bias))).shape
    dy = normal(*shape, dtype=x.dtype, layout=layout, seed=2)
    found = getattr(dj.backward, name)(dy, x, w, bias, algorithm=algorithm, wrt=wrt, **options)
    wants = autograd(function, dy, x, w, bias)
    magnitudes = autograd(function, abs(wide(dy)), abs(wide(x)), abs(wide(w)), bias)
    for own, got in zip(wrt, found, strict=True):
        number = ("x", "w", "bias").index(own)
        assert got.dtype == (x, w, bias)[number].dtype
        images.assert_convolved(got, wants[number], magnitudes[number], "direct" if own == "bias" else algorithm)


@settings(max_examples=14)
@given(st.data())
@pytest.mark.parametrize("name", ["conv", "deconv"])
def test_convolutions_of_any_geometry(name, data):
    extents, kernel, options = data.draw(images.geometries())
    groups, inputs, outputs = data.draw(
        st.sampled_from([(1, 3, 17), (1, 13, 5), (11, 1, 1), (2, 9, 8), (5, 2, 2), (1, 1, 1), (3, 1, 2), (4, 2, 1)])
    )
    rank, real = len(extents) + 2, data.draw(st.sampled_from([np.float32, np.float32, np.float64]))
    x = normal(2, groups * inputs, *extents, dtype=real, layout=data.draw(images.image_layouts(rank)))
    w = images.weights(name, groups * inputs, groups * outputs, kernel, groups, dtype=real)
    if name == "deconv":
        options |= {"output_padding": 7}
    algorithm = data.draw(st.sampled_from(["direct", "winograd"]))
    wrt = ("x", "w", "bias") if np.prod(options["stride"]) < 4 else ("w",)
    check_convolution(name, x, w, data.draw(images.image_layouts(rank)), algorithm, wrt, groups=groups, **options)


LAYERS = {
    "several boxes and slices": ((5, 20, 41, 39), (24, 20, 3, 3), {"padding": 1}),
    "several blocks": ((1, 300, 6, 5), (35, 300, 3, 3), {"padding": 1}),
    "first layer": ((2, 3, 37, 41), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "pointwise": ((3, 64, 25, 23), (40, 64, 1, 1), {}),
    "strided pointwise": ((2, 16, 9, 9), (8, 16, 1, 1), {"stride": 2}),
    "depthwise": ((4, 36, 15, 17), (36, 1, 3, 3), {"padding": 1, "groups": 36}),
    "large depthwise": ((1, 72, 9, 19), (72, 1, 7, 13), {"padding": 3, "groups": 72}),
    "narrow groups": ((2, 20, 9, 12), (20, 4, 3, 3), {"padding": 1, "groups": 5, "stride": 2}),
    "dilated": ((1, 5, 12, 45), (4, 5, 2, 2), {"padding": 20, "dilation": 40}),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_weight_gradients_at_every_level(isa, layer):
    x, w, options = LAYERS[layer]
    algorithm = "winograd" if layer.startswith("several") else "direct"
    check_convolution("conv", normal(*x, layout=LAST), normal(*w), LAST, algorithm, ("w",), **options)


@pytest.mark.parametrize("layer", LAYERS)
def test_channels_first_layers(layer):
    x, w, options = LAYERS[layer]
    check_convolution("conv", normal(*x), normal(*w), DENSE, "direct", **options)


@pytest.mark.parametrize("layer", ["several boxes and slices", "several blocks", "pointwise", "depthwise"])
def test_weight_gradients_have_the_same_bits_on_any_threads(layer):
    shape, w, options = LAYERS[layer]
    x, dy = normal(*shape, layout=LAST), normal(shape[0], w[0], *shape[2:], layout=LAST)
    got = same_on_any_threads(lambda: dj.backward.conv(dy, x, w, wrt=("w",), algorithm="winograd", **options)[0])
    images.assert_convolved(got, autograd(convolved("conv", **options), dy, x, got, np.zeros(w[0]))[1], 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("layer", ["pointwise", "depthwise"])
def test_short_floats_accumulate_in_f32(dtype, layer):
    x, w, options = LAYERS[layer]
    check_convolution("conv", normal(*x, dtype=dtype, layout=LAST), normal(*w, dtype=dtype), LAST, "direct", **options)


@pytest.mark.parametrize("special", [np.inf, np.nan, 3e38, "tiny"])
def test_winograd_gives_way_to_direct_sums_where_values_are_special(special):
    x, dy = normal(3, 16, 12, 12, layout=LAST), normal(3, 16, 12, 12, layout=LAST, seed=1)
    if special == "tiny":
        x *= np.float32(2.0**-135)
    else:
        x[1, 2, 0, 4] = special
    fast, plain = (
        dj.backward.conv(dy, x, (16, 16, 3, 3), padding=1, algorithm=algorithm, wrt=("w",))[0]
        for algorithm in ("winograd", "direct")
    )
    assert_equal(fast, plain)
    assert np.isfinite(np.delete(fast, 2, axis=1)).all()


def test_winograd_keeps_its_promise_for_long_sums_of_rectified_inputs():
    x = guarded(np.maximum(normal(16, 16, 56, 56), 0), LAST)
    assert "winograd" in dj.plan(dj.backward.conv, x, x, (16, 16, 3, 3), padding=1, wrt=("w",)).impl
    check_convolution("conv", x, normal(16, 16, 3, 3), LAST, "auto", ("w",), padding=1)


def test_an_empty_batch_gives_zeros():
    y, back = dj.vjp(dj.conv, normal(0, 4, 5, 5), normal(6, 4, 3, 3), normal(6))
    dx, dw, dbias = back(y)
    assert dx.shape == (0, 4, 5, 5)
    assert_equal(dw, np.zeros((6, 4, 3, 3)))
    assert_equal(dbias, np.zeros(6))


def test_a_weight_gradient_can_be_added_to_the_last():
    x, dy, total = normal(2, 4, 6), normal(2, 3, 4), normal(3, 4, 3)
    want = total + dj.backward.conv(dy, x, total.shape, wrt=("w",))[0]
    dj.backward.conv(dy, x, total.shape, wrt=("w",), out=total, post_ops=["sum"])
    assert_equal(total, want)


def test_scratch_does_not_grow_with_the_batch():
    x = dj.Desc((4096, 32, 112, 112), np.float32, "nhwc")  # 6.6 GB
    with dj.config(threads=2):
        assert dj.plan(dj.backward.conv, x, x, (32, 32, 3, 3), padding=1, wrt=("w",)).scratchpad_size < 32 << 20


def check_unary(op, function, x, layout, *arguments, **options):
    y, back = dj.vjp(op, x, *arguments, **options)
    assert_equal(y, op(x, *arguments, **options))
    dy = normal(*y.shape, dtype=x.dtype, layout=layout, seed=3)
    (got,) = back(dy)
    assert got.dtype == x.dtype
    assert_close(got, *(autograd(function, d, x)[0] for d in (dy, abs(wide(dy)))))
    return dy, got


@settings(max_examples=20)
@given(st.data())
def test_pooling_of_any_geometry(data):
    rank = data.draw(st.sampled_from([2, 1, 3]))
    kernel, stride = (data.draw(st.tuples(*[st.integers(1, 4)] * rank)) for _ in range(2))
    algorithm = data.draw(st.sampled_from(["max", "avg_exclude_padding", "max", "avg_include_padding"]))
    padding, ceil_mode = [data.draw(st.integers(0, n // 2)) for n in kernel], data.draw(st.booleans())
    dtype = data.draw(st.sampled_from([np.float32, ml_dtypes.bfloat16, np.float64]))
    shape = (2, data.draw(st.sampled_from([67, 3, 16, 1])), *(9, 8, 11)[:rank])
    x = guarded(np.round(normal(*shape)).astype(dtype), data.draw(images.image_layouts(rank + 2)))  # with many ties
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    if algorithm == "max":
        options["dilation"] = data.draw(st.sampled_from([1, 2]))
    extra = {} if algorithm == "max" else {"count_include_pad": algorithm == "avg_include_padding"}

    def function(x):
        return getattr(F, f"{algorithm[:3]}_pool{rank}d")(x, kernel, **options, **extra)

    layout = data.draw(images.image_layouts(rank + 2))
    dy, got = check_unary(dj.pool, function, x, layout, algorithm, kernel, **options)
    assert_equal(dj.backward.pool(dy, x, algorithm, kernel, **options), got)


def test_maxima_are_where_pytorch_finds_them(isa):
    x = guarded(np.random.default_rng(0).choice(np.float32([-np.inf] * 9 + [np.nan, 0, 1]), (2, 19, 7, 9)), LAST)
    y, indices = dj.pool(x, "max", 3, stride=2, padding=1, return_indices=True)
    want, places = F.max_pool2d(torch.tensor(np.ascontiguousarray(x)), 3, 2, 1, return_indices=True)
    assert_equal(y, want.numpy())
    assert_equal(indices, places.numpy())
    dy = normal(*y.shape, layout=LAST)
    (wanted,) = autograd(lambda x: F.max_pool2d(x.contiguous(), 3, 2, 1), dy, x)
    for saved in (indices, places.numpy()):

        def backward(out, saved=saved):
            return dj.backward.pool(dy, x.shape, "max", 3, saved, stride=2, padding=1, out=out)

        assert_close(written(backward, x.shape, layout=LAST), wanted, 4)


def test_a_window_of_padding_has_no_maximum():
    x = np.float32([[[1, 2]]])
    assert dj.pool(x, "max", 2, padding=[(2, 2)], return_indices=True)[1].tolist() == [[[-1, 1, -1]]]
    assert dj.backward.pool(np.float32([[[1, 2, 4]]]), x, "max", 2, padding=[(2, 2)]).tolist() == [[[0, 2]]]


def test_overlapping_windows_round_once():
    x = np.zeros((1, 9, 601), ml_dtypes.bfloat16)
    x[..., 300] = 1
    y, back = dj.vjp(dj.pool, x, "max", 300, stride=1)
    assert_equal(back(np.ones_like(y))[0][0, :, 300], np.full(9, 300))


@settings(max_examples=12)
@given(st.data())
def test_resampling(data):
    rank, algorithm = data.draw(st.sampled_from([2, 1, 3])), data.draw(st.sampled_from(["linear", "nearest"]))
    old, new = data.draw(st.tuples(*[st.sampled_from([5, 1, 7, 3])] * rank)), (16, 2, 8)[:rank]
    mode = "nearest-exact" if algorithm == "nearest" else ["linear", "bilinear", "trilinear"][rank - 1]
    x = normal(2, data.draw(st.sampled_from([19, 2, 72])), *old, layout=data.draw(images.image_layouts(rank + 2)))
    layout = data.draw(images.image_layouts(rank + 2))
    check_unary(dj.resample, lambda x: F.interpolate(x, new, mode=mode), x, layout, new, algorithm)


@pytest.mark.parametrize("layout", [DENSE, LAST], ids=["first", "last"])
@pytest.mark.parametrize(("algorithm", "beta"), [("across_channels", 0.75), ("within_channel", 0.6)])
def test_lrn(layout, algorithm, beta):
    def function(x):
        if algorithm == "across_channels":
            return F.local_response_norm(x, 5, 0.7, beta, 1.5)
        return x / (1.5 + 0.7 * F.avg_pool2d(x * x, 5, 1, 2)) ** beta

    x, dy = (normal(2, 19, 7, 9, layout=layout, seed=seed) for seed in range(2))
    _, back = dj.vjp(dj.lrn, x, 5, alpha=0.7, beta=beta, k=1.5, algorithm=algorithm)
    assert_close(back(dy)[0], autograd(function, dy, x)[0], 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dj.backward.conv(x, x, normal(4, 4, 3)), "dy has shape"),
        (lambda x: dj.backward.conv(x, x.shape, normal(4, 4, 1)), "x is only a shape"),
        (lambda x: dj.backward.conv(x, x, normal(4, 3, 1)), "x has 4 channels"),
        (lambda x: dj.backward.conv(x, x, normal(4, 4, 1), wrt=("bias",)), "wrt"),
        (lambda x: dj.backward.conv(x, x, normal(4, 4, 1), post_ops=["sum"]), "give out="),
        (lambda x: dj.backward.deconv(x, x, normal(4, 4, 1), normal(3)), "bias has shape"),
        (lambda x: dj.backward.pool(x, x.shape, "max", 1), "x is only a shape"),
        (lambda x: dj.backward.pool(x, x, "max", 1, x), "indices are f32"),
        (lambda x: dj.pool(x, "avg_include_padding", 2, return_indices=True), "has no indices"),
        (lambda x: dj.backward.resample(x, (2, 5, 6)), "no resampling"),
        (lambda x: dj.backward.lrn(x[:1], x, 3), "dy has shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        call(normal(2, 4, 6))


def test_the_last_of_many_groups_has_a_verdict_of_its_own():
    x, w = normal(1, 70 * 9, 6, 6, layout=LAST), normal(70 * 9, 9, 3, 3)
    x[0, -1, 3, 3] = np.inf
    check_convolution("conv", x, w, LAST, "winograd", ("w",), groups=70)


def test_packed_weights_and_blocked_images():
    x, w, dy = normal(2, 19, 6, 7), normal(5, 19, 3, 3), normal(2, 5, 4, 5)
    blocked = dj.reorder(x, "nChw8c")
    for got, want in zip(
        dj.backward.conv(dy, blocked, dj.pack(w), algorithm="direct"), dj.backward.conv(dy, x, w, algorithm="direct")
    ):
        assert_equal(got, want)


def test_one_plan_serves_any_batch():
    w = normal(8, 8, 3, 3)
    x = dj.Desc((None, 8, 10, 10), np.float32, "nhwc")
    backward = dj.plan(dj.backward.conv, x, x, w, padding=1)
    for batch in (1, 3, 20):
        x = normal(batch, 8, 10, 10, layout=LAST)
        for got, want in zip(backward(x, x, w), autograd(convolved("conv", padding=1), x, x, w, np.zeros(8))):
            images.assert_convolved(got, want, 0)


def test_a_compiled_step_gives_the_same_gradients():
    def step(x, w, bias):
        y, conv_back = dj.vjp(dj.conv, x, w, bias, padding=1, post_ops=["relu"])
        z, pool_back = dj.vjp(dj.pool, y, "max", 3, stride=2)
        return conv_back(*pool_back(z))

    operands = normal(2, 5, 9, 9, layout=LAST), normal(12, 5, 3, 3), normal(12)
    for got, want in zip(dj.compile(step)(*operands), step(*operands), strict=True):
        images.assert_convolved(got, wide(want), 0)


@pytest.mark.parametrize(
    ("layout", "algorithm", "stride", "impl"),
    [(LAST, "direct", 2, "direct"), (LAST, "winograd", 1, "winograd"), (DENSE, "direct", 1, "planar")],
)
def test_an_infinite_weight_reaches_only_the_results_that_it_is_a_term_of(isa, layout, algorithm, stride, impl):
    x, w = normal(1, 5, 7, 29, layout=layout), normal(5, 19, 3, 3)
    w[1, 2, 0, 0], w[3, 18, 2, 1] = np.inf, np.nan
    options = {"stride": stride, "padding": 1}
    assert dj.plan(dj.deconv, x, w, algorithm=algorithm, **options).impl.startswith(impl)
    want, magnitude = images.deconv(x, w, **options)
    assert np.isfinite(want[0, 2]).any()
    images.assert_convolved(dj.deconv(x, w, algorithm=algorithm, **options), want, magnitude, algorithm)


@pytest.mark.parametrize("layout", [DENSE, LAST])
def test_the_gradient_of_a_global_maximum(isa, layout):
    x, dy = normal(2, 11, 5, 7, layout=layout), normal(2, 11, 1, 1, seed=1)
    want = np.where(x == x.max((2, 3), keepdims=True), dy, 0)
    _, indices = dj.pool(x, "max", (5, 7), return_indices=True)
    for known in (indices, None):
        assert_equal(dj.backward.pool(dy, x, "max", (5, 7), indices=known), want)


@pytest.mark.parametrize("inputs", [1, 3])
@pytest.mark.parametrize("step", [1, -1, 2])
def test_a_gradient_of_filters_with_their_outputs_side_by_side(isa, inputs, step):
    x, dy = normal(1, inputs, 9, 9), normal(1, 16, 7, 7)
    w = normal(16, inputs, 3, 3, layout=(layout := Layout((2, 3, 1, 0), (1, 1, 1, step))))
    want, magnitude = (autograd(F.conv2d, f(dy), f(x), w)[1] for f in (wide, abs))
    got = written(
        lambda out: dj.backward.conv(dy, x, w, algorithm="direct", wrt=["w"], out=out)[0], w.shape, layout=layout
    )
    assert_close(got, want, magnitude)


@pytest.mark.parametrize("algorithm", ["avg_include_padding", "avg_exclude_padding"])
@pytest.mark.parametrize("tag", ["abx", "axb", "aBx8b"])
def test_a_global_average_gives_every_element_the_same_share(isa, tag, algorithm):
    dy, x = normal(3, 19, 1, 1), dj.reorder(normal(3, 19, 7, 9), tag)
    got = dj.backward.pool(dy, x, algorithm, (7, 9))
    assert_close(np.asarray(got), np.broadcast_to(dy.astype(float) / 63, (3, 19, 7, 9)))
