"""conv and deconv."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support import images
from support.arrays import channels_last, guarded, normal, operands, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.images import LAYOUTS, ORACLES, assert_convolved, geometries, image_layouts, weights
from support.kernels import planned

import dnnjit as dj
from dnnjit.machine import host
from dnnjit.machine.model import MachineModel

# Groups, and the inputs and outputs of each.
CHANNELS = [(1, 5, 19), (1, 1, 1), (1, 3, 32), (1, 17, 7), (19, 1, 1), (5, 1, 2), (3, 1, 3), (5, 4, 4), (2, 9, 17)]


@pytest.mark.parametrize("name", ORACLES)
def test_the_oracle_agrees_with_torch(name):
    torch = pytest.importorskip("torch")
    operands = [wide(x) for x in (normal(2, 4, 7, 9), weights(name, 4, 6, (3, 2), 2), normal(6))]
    options = {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}
    options |= {"output_padding": (1, 2)} if name == "deconv" else {}
    function = torch.conv2d if name == "conv" else torch.conv_transpose2d
    assert_close(function(*map(torch.tensor, operands), **options), *ORACLES[name](*operands, **options))


@settings(max_examples=25)
@given(data=st.data(), geometry=geometries(), channels=st.sampled_from(CHANNELS))
@pytest.mark.parametrize("name", ORACLES)
def test_any_geometry_in_any_layout(isa, real, name, data, geometry, channels):
    (extents, kernel, options), (groups, inputs, outputs) = geometry, channels
    options, rank = options | {"groups": groups}, len(kernel) + 2
    if name == "deconv":
        extents = [n // 2 + 1 for n in extents]
        options["output_padding"] = [data.draw(st.integers(0, step - 1)) for step in options["stride"]]
    batch = data.draw(st.sampled_from([2, 1, 3]))
    x = normal(batch, groups * inputs, *extents, dtype=real, layout=data.draw(image_layouts(rank)))
    w = weights(
        name, groups * inputs, groups * outputs, kernel, groups, dtype=real, layout=data.draw(image_layouts(rank))
    )
    bias = data.draw(operands((groups * outputs,), real) | st.none())
    want, magnitude = ORACLES[name](x, w, bias, **options)
    assume(want.size)
    w, algorithm = data.draw(st.sampled_from([dj.pack, np.asarray]))(w), data.draw(st.sampled_from(["direct", "auto"]))
    call = partial(getattr(dj, name), x, w, bias, algorithm=algorithm, **options)
    got = written(lambda out: call(out=out), want.shape, real, data.draw(image_layouts(rank, output=True)))
    assert_convolved(got, want, magnitude, algorithm)


def in_place(spec):
    return spec.source.packed is None


def packs_input(spec):
    return spec.source.packed is not None


# x's shape, the output channels, the kernel, the options, and the last kernel that channels-last input must reach.
PATHS = {
    "unpadded": ((2, 19, 17, 23), 35, (3, 3), {}, "Direct", in_place),
    "padded": ((2, 19, 17, 23), 35, (3, 3), {"padding": 1}, "Direct", packs_input),
    "first layer": ((1, 3, 61, 59), 64, (7, 7), {"stride": 2, "padding": 3}, "Direct", packs_input),
    "large weights": ((1, 259, 7, 7), 272, (3, 3), {"padding": 1}, "Direct", lambda s: s.chunk.value == 1),
    "wide groups": ((2, 48, 13, 11), 51, (3, 3), {"padding": 1, "groups": 3}, "Direct", packs_input),
    "volume": ((1, 5, 9, 10, 11), 17, (3, 3, 3), {"padding": 1}, "Direct", packs_input),
    "causal": ((1, 16, 1031), 24, (2,), {"dilation": 256, "padding": [(256, 0)]}, "Direct", packs_input),
    "one row": ((2, 9, 1, 131), 17, (1, 3), {}, "Direct", lambda s: len(s.source.windows) == 1),
    "pointwise": ((2, 67, 13, 11), 35, (1, 1), {}, "Gemm", bool),
    "gathered pointwise": ((2, 67, 13, 11), 35, (1, 1), {"stride": 2}, "Gemm", bool),
    "strided pointwise": ((2, 67, 13, 47), 35, (1, 1), {"stride": 2}, "Direct", in_place),
    "depthwise": ((2, 35, 29, 31), 35, (3, 3), {"padding": 1, "groups": 35}, "StencilKernel", in_place),
    "large depthwise": (
        (1, 64, 97, 89),
        64,
        (3, 3),
        {"stride": 2, "groups": 64},
        "StencilKernel",
        in_place,
    ),
    "long depthwise": ((2, 19, 131), 19, (31,), {"padding": 15, "groups": 19}, "StencilKernel", packs_input),
    "multiplier": ((1, 19, 23, 21), 38, (5, 5), {"groups": 19}, "StencilKernel", lambda s: s.group == (1, 2)),
    "narrow groups": ((1, 22, 23, 21), 22, (3, 3), {"groups": 11}, "StencilKernel", lambda s: s.group == (2, 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", PATHS)
def test_each_path_is_right_and_independent_of_threads(isa, path, layout, monkeypatch):
    shape, outputs, kernel, options, family, is_reached = PATHS[path]
    target = replace(isa, model=MachineModel())  # so that a shape takes the same path on every machine
    monkeypatch.setattr(host, "target", lambda _: target)
    laid = LAYOUTS[layout](len(shape))
    x, w = normal(*shape, layout=laid), weights("conv", shape[1], outputs, kernel, options.get("groups", 1))
    call = partial(dj.conv, x, dj.pack(w), algorithm="direct", **options)
    if layout == "last":
        spec = planned(call, target)[-1]
        assert type(spec).__name__ == family
        assert is_reached(spec)
    want, magnitude = images.conv(x, w, **options)
    got = same_on_any_threads(lambda: written(lambda out: call(out=out), want.shape, layout=laid))
    assert_close(got, want, magnitude)


# The operation, its kernel, and its options. Each maps 12 channels of 10x10 to the same shape.
KINDS = {
    "direct": ("conv", (3, 3), {"padding": 1}),
    "pointwise": ("conv", (1, 1), {}),
    "depthwise": ("conv", (3, 3), {"padding": 1, "groups": 12}),
    "phases": ("deconv", (3, 3), {"stride": 2, "padding": [(5, 6), (6, 5)]}),
}
SHAPE = (2, 12, 10, 10)


@pytest.fixture(params=KINDS)
def kind(request):
    """The direct operation, its oracle, and its weights."""
    name, kernel, options = KINDS[request.param]
    w = weights(name, 12, 12, kernel, options.get("groups", 1))
    return partial(getattr(dj, name), algorithm="direct", **options), partial(ORACLES[name], **options), w


@pytest.mark.parametrize("layout", LAYOUTS)
def test_post_ops(isa, kind, layout):
    (function, oracle, w), laid = kind, LAYOUTS[layout](4)
    x, residual, old = (normal(*SHAPE, layout=laid, seed=seed) for seed in range(3))
    bias, slopes, out = normal(12), normal(12, 1, 1), guarded(old, laid)
    function(x, w, bias, post_ops=[("sum", 0.5), ("prelu", slopes), ("add", residual), ("clip", -1, 6)], out=out)
    want, magnitude = oracle(x, w, bias)
    want += wide(old) / 2
    want = np.clip(np.where(want > 0, want, want * slopes) + residual, -1, 6)
    assert_close(out, want, (magnitude + abs(old)) * np.fmax(1, abs(slopes)) + abs(residual))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("tag", ["abx", "axb", "aBx8b"])
def test_a_depthwise_filter_of_one_tap(isa, tag, stride):
    x, w = normal(2, 19, 9, 11), normal(19, 1, 1, 1)
    for filters in (w, dj.pack(w)):
        got = dj.conv(dj.reorder(x, tag), filters, stride=stride, groups=19)
        assert_close(np.asarray(got), *images.conv(x, w, stride=stride, groups=19))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_depthwise_post_op(isa, stride):
    x, w, filters, bias = normal(*SHAPE, layout=channels_last(4)), normal(19, 12, 1, 1), normal(19, 1, 3, 3), normal(19)
    got = dj.conv(x, w, post_ops=["relu", ("depthwise", filters, bias, stride, 1), "abs"])
    second = partial(images.conv, w=filters, bias=bias, stride=stride, padding=1, groups=19)
    middle, magnitude = images.conv(x, w)
    assert_close(got, abs(second(np.maximum(middle, 0))[0]), second(magnitude)[1])


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_narrow_floats_accumulate_in_f32(isa, kind, dtype):
    function, oracle, w = kind
    x, w = normal(*SHAPE, dtype=dtype, layout=channels_last(4)), guarded(w.astype(dtype))
    got = function(x, dj.pack(w))
    assert got.dtype == dtype
    assert_close(got, *oracle(x, w))


def test_integers_are_exact(isa, kind):
    (function, oracle, w), rng = kind, np.random.default_rng(0)
    x, w = guarded(rng.integers(0, 256, SHAPE, np.uint8)), guarded(rng.integers(-128, 128, w.shape, np.int8))
    assert_equal(function(x, w, out_dtype=np.int32), oracle(x, w)[0])


def test_out_may_overlap_x(kind):
    function, oracle, w = kind
    both = normal(3, *SHAPE[1:], layout=channels_last(4))
    for x, out in [(both[:2], both[:2]), (both[:2], both[1:])]:
        want = oracle(x, w)
        assert_close(function(x, w, out=out), *want)


def test_nan_and_infinity_stay_in_their_windows(isa, kind):
    function, oracle, w = kind
    x = normal(*SHAPE, layout=channels_last(4))
    x[0, 11, 4, 4], x[1, 0, 6, 3], x[1, 5, 9, 9] = np.nan, np.inf, -np.inf
    assert_close(function(x, w), *oracle(x, w))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_has_the_layout_of_x(kind, layout):
    function, _, w = kind
    x = normal(*SHAPE, layout=LAYOUTS[layout](4))
    assert function(x, w).strides == x.strides


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
@pytest.mark.parametrize("name", ORACLES)
def test_empty_dimensions(name, batch, inputs, outputs):
    operands = normal(batch, inputs, 6, 7), weights(name, inputs, outputs, (3, 3)), normal(outputs)
    assert_equal(getattr(dj, name)(*operands, stride=2), ORACLES[name](*operands, stride=2)[0])


def test_an_empty_image_leaves_the_bias_in_its_padding():
    bias = normal(5)
    assert_equal(dj.conv(normal(1, 3, 0), normal(5, 3, 3), bias, padding=2), np.tile(bias[:, None], (1, 1, 2)))
