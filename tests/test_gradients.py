"""Every gradient but the images', the recurrent networks' and attention's, against PyTorch's float64 autograd."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import DENSE, SIZES, broadcastable, channels_last, guarded, layouts, normal, operands, shapes, wide
from support.autograd import assert_near, check, expected, torch
from support.checks import assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit import formulas
from dnnjit.expr.activations import ACTIVATIONS
from dnnjit.formulas import X

F = torch.nn.functional
BF16 = ml_dtypes.bfloat16
few = settings(max_examples=4)
types = st.sampled_from([np.float32, np.float64, np.float32, BF16, np.float16])
sizes = st.sampled_from(SIZES[::-1])

CURVES = {
    ("abs",): torch.abs,
    ("ceil",): torch.ceil,
    ("clip", -0.5, 1): lambda x: x.clamp(-0.5, 1),
    ("clip_v2", -0.5, 1): lambda x: x.clamp(-0.5, 1),
    ("cos",): torch.cos,
    ("elu", 0.5): lambda x: F.elu(x, 0.5),
    ("erf",): torch.erf,
    ("exp",): torch.exp,
    ("floor",): torch.floor,
    ("gelu_erf",): F.gelu,
    # The slopes of tanh and sigmoid in PyTorch cancel in the tails, and that of logsigmoid does not.
    ("gelu_tanh",): lambda x: x * F.logsigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).exp(),
    ("hardsigmoid",): lambda x: (x / 6 + 0.5).clamp(0, 1),
    ("hardswish",): lambda x: x * (x / 6 + 0.5).clamp(0, 1),
    ("linear", 3, 1): lambda x: 3 * x + 1,
    ("log",): torch.log,
    ("log2",): torch.log2,
    ("log10",): torch.log10,
    ("logistic",): torch.sigmoid,
    ("mish",): F.mish,
    ("neg",): torch.neg,
    ("pow", 2, 1.75): lambda x: 2 * x**1.75,
    ("reciprocal",): torch.reciprocal,
    ("relu",): F.relu,
    ("relu", 0.25): lambda x: F.leaky_relu(x, 0.25),
    ("round",): torch.round,
    ("rsqrt",): torch.rsqrt,
    ("sign",): torch.sign,
    ("sin",): torch.sin,
    ("soft_relu", -2): lambda x: torch.log1p(torch.exp(-2 * x)) / -2,
    ("sqrt",): torch.sqrt,
    ("square",): torch.square,
    ("swish", 1.5): lambda x: x * torch.sigmoid(1.5 * x),
    ("tanh",): torch.tanh,
    ("trunc",): torch.trunc,
}
POSITIVE = ("log", "log2", "log10", "pow", "sqrt", "rsqrt", "reciprocal")


def test_every_activation_is_tested():
    assert {name for name, *_ in CURVES} == set(ACTIVATIONS)


@pytest.mark.parametrize("curve", CURVES, ids=str)
def test_an_activations_slope_is_right_at_every_point(curve, real):
    x = np.linspace(-12, 12, 1999).astype(real) + real(0.001)
    x, ones = guarded(abs(x) + 1 / 16 if curve[0] in POSITIVE else x), np.ones(1999, real)
    (want,) = expected(CURVES[curve], ones, [x])[1]
    eps = np.finfo(real).eps
    np.testing.assert_allclose(dj.backward.eltwise(ones, x, *curve), want, 16 * eps, 16 * eps)


def test_gelus_slope_is_close_everywhere_and_relatively_so_in_the_tail(isa):
    x = np.linspace(-12.5, 12.5, 100_001).astype(np.float32)
    exact = torch.from_numpy(wide(x))
    want = (torch.erfc(-exact / 2**0.5) / 2 + exact * torch.exp(-exact * exact / 2) / (2 * np.pi) ** 0.5).numpy()
    got = dj.backward.eltwise(np.ones_like(x), x, "gelu_erf")
    np.testing.assert_allclose(got, want, 0, 2e-7)
    np.testing.assert_allclose(got[x < -2], want[x < -2], 1e-3)
    assert got[50_000] == 0.5


@pytest.mark.parametrize("name", ["gelu_erf", "gelu_tanh", "swish", "mish", "soft_relu", "elu", "hardswish", "tanh"])
def test_a_slope_gives_its_limits_and_keeps_a_nan(isa, name):
    x = np.tile(np.float32([-np.inf, -3e38, -200, 200, 3e38, np.inf, np.nan]), 5)
    want = np.tile([0, 0, 0, *[name != "tanh"] * 3, np.nan], 5)
    assert_equal(dj.backward.eltwise(np.ones_like(x), x, name), want.astype(np.float32))


@pytest.mark.parametrize(
    ("curve", "x", "want"),
    [
        (("relu",), [-1, 0, 1], [0, 0, np.inf]),
        (("abs",), [-1, 0, 1], [-np.inf, 0, np.inf]),
        (("clip", 0, 1), [0, 0.5, 1], [0, np.inf, np.inf]),
        (("clip_v2", 0, 1), [0, 0.5, 1], [0, np.inf, 0]),
        (("pow", 1, 0), [0, 1, 2], [0, 0, 0]),
        ((formulas.select(X > 0, formulas.log(X), X),), [-1, 0, 1], [np.inf] * 3),
    ],
)
def test_kinks_and_flat_ranges(curve, x, want):
    assert_equal(dj.backward.eltwise(np.full(3, np.inf, np.float32), np.float32(x), *curve), np.float32(want))


@pytest.mark.parametrize("curve", [("relu", 0.5), ("tanh",), ("elu", 2), ("sqrt",), ("logistic",), ("exp",)], ids=str)
def test_a_slope_from_the_result(curve):
    x, dy = normal(67) + 4 * (curve[0] == "sqrt"), normal(67, seed=1)
    got = dj.backward.eltwise(dy, dj.eltwise(x, *curve), *curve, use_dst=True)
    assert_near(got, torch.tensor(wide(dj.backward.eltwise(dy, x, *curve))), x)


def test_a_formula(isa, real):
    f, x = formulas, normal(67, dtype=real)
    formula = f.tanh(X * X) / (2 + f.erf(X)) - f.maximum(X, 0.3) ** 3 + f.log1p(f.exp(-abs(X))) * (X > 0) + 2**X

    def reference(x):
        return (x * x).tanh() / (2 + x.erf()) - x.clamp(min=0.3) ** 3 + (-x.abs()).exp().log1p() * (x > 0) + 2**x

    check(dj.eltwise, reference, x, formula)


BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "max": torch.maximum}
BINARY |= {"min": torch.minimum, "pow": torch.pow, "mod": torch.remainder, "fmod": torch.fmod}


@pytest.mark.parametrize("name", BINARY)
@few
@given(shape=shapes(max_rank=4), dtype=types, data=st.data())
def test_binary(name, shape, dtype, data):
    a, b = (normal(*data.draw(broadcastable(shape)), dtype=dtype, seed=seed) for seed in (1, 2))
    if name in ("div", "pow", "mod", "fmod"):
        a, b = (guarded(np.asarray(abs(wide(x)) + 0.5).astype(dtype)) for x in (a, b))
    check(dj.binary, BINARY[name], a, b, name, scale=np.prod(shape) ** 0.5 + 1)


@pytest.mark.parametrize("count", [17, 18, 33, 100, 103])
def test_the_lanes_past_a_sum_of_quotients_do_not_reach_it(isa, real, count):
    dy, b = np.ones(count, real), np.full(count, 2, real)
    assert_equal(dj.backward.binary(dy, np.ones(1, real), b, "div", wrt="a")[0], np.full(1, count / 2))
    assert_equal(dj.compile(lambda x, y: dj.reduce(x / y, "sum"))(dy, b), np.array(count / 2))


def test_a_tie_shares_the_gradient_and_a_comparison_has_none():
    a, dy = np.float32([1, 2, 3]), np.float32([8, 8, 8])
    assert_equal(np.stack(dj.backward.binary(dy, a, a[::-1], "max")), np.float32([[0, 4, 8], [8, 4, 0]]))
    assert_equal(dj.backward.binary(dy, a, 2, "ge", wrt="a")[0], np.zeros(3, np.float32))


@few
@given(shape=shapes(max_rank=4), dtype=types, data=st.data())
def test_prelu_and_select(isa, shape, dtype, data):
    x, w = data.draw(operands(shape, dtype)), normal(*data.draw(broadcastable(shape)), dtype=dtype, seed=3)
    check(dj.prelu, lambda x, w: torch.where(x > 0, x, x * w), x, w, layout=data.draw(layouts(len(shape))), scale=8)
    condition = np.asarray(normal(*shape, seed=4) > 0)
    dy, (_, back) = normal(*shape, dtype=dtype, seed=5), dj.vjp(dj.select, condition, x, w)
    none, *found = back(dy)
    assert none is None
    for got, want in zip(found, expected(partial(torch.where, torch.tensor(condition)), dy, [x, w])[1], strict=True):
        assert_near(got, want, x, 8)


@few
@given(batch=shapes(max_rank=2, most=12), m=sizes, k=sizes, n=sizes, dtype=types, data=st.data())
def test_matmul(isa, batch, m, k, n, dtype, data):
    a, b = (data.draw(operands((*data.draw(broadcastable(batch)), *own), dtype)) for own in ((m, k), (k, n)))
    bias = normal(*data.draw(broadcastable((m, n))), dtype=dtype)
    b = dj.pack(b) if data.draw(st.booleans()) else b
    check(dj.matmul, lambda a, b, bias: a @ b + bias, a, b, bias, scale=8)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[((5,), (5,)), ((5,), (3, 5, 4)), ((3, 4, 5), (5,)), ((3, 7, 5), (5, 9)), ((2, 1, 3, 5), (4, 5, 9))],
        *[((0, 4), (4, 3)), ((2, 0), (0, 3)), ((0, 2, 4), (4, 3)), ((9000, 3), (3, 5))],
    ],
)
def test_matmul_of_vectors_batches_and_nothing(a, b):
    check(dj.matmul, torch.matmul, normal(*a), normal(*b, seed=1))


@few
@given(m=sizes, k=sizes, n=sizes, flips=st.tuples(st.booleans(), st.booleans()), dtype=types)
def test_gemm(m, k, n, flips, dtype):
    a, b = (normal(*own[:: -1 if flip else 1], dtype=dtype) for own, flip in zip(((m, k), (k, n)), flips))

    def reference(a, b, c):
        return 0.5 * (a.T if flips[0] else a) @ (b.T if flips[1] else b) - 2 * c

    check(dj.gemm, reference, a, b, normal(n, dtype=dtype), alpha=0.5, beta=-2, trans_a=flips[0], trans_b=flips[1])


@few
@given(rows=sizes, columns=sizes, inner=shapes(1, 3, 60), dtype=types, data=st.data())
def test_inner_product(isa, rows, columns, inner, dtype, data):
    x, w, bias = (data.draw(operands(shape, dtype)) for shape in [(rows, *inner), (columns, *inner), (columns,)])
    w = dj.pack(w) if data.draw(st.booleans()) else w
    check(dj.inner_product, lambda x, w, bias: F.linear(x.flatten(1), w.flatten(1), bias), x, w, bias, scale=8)


@few
@given(counts=st.lists(st.sampled_from([7, 0, 1, 20]), min_size=1, max_size=4), k=sizes, n=sizes, data=st.data())
def test_grouped_matmul(isa, counts, k, n, data):
    dtype, ends = data.draw(types), guarded(np.cumsum(counts).astype(np.int32))
    a, b = data.draw(operands((sum(counts), k), dtype)), data.draw(operands((len(counts), k, n), dtype))
    bias = normal(*data.draw(st.sampled_from([(len(counts), n), (n,)])), dtype=dtype)

    def reference(a, b, bias):
        return torch.cat([rows @ w + c for rows, w, c in zip(a.split(counts), b, bias.expand(len(counts), n))])

    dy = data.draw(operands((sum(counts), n), dtype))
    da, db, none, dbias = dj.vjp(dj.grouped_matmul, a, b, ends, bias)[1](dy)
    assert none is None
    for got, want in zip((da, db, dbias), expected(reference, dy, [a, b, bias])[1]):
        assert_near(got, want, a, 8)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@few
@given(shape=shapes(1, 4), data=st.data())
def test_softmax(isa, name, shape, data):
    x = data.draw(operands(shape, data.draw(st.sampled_from([np.float32, np.float64]))))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    check(getattr(dj, name), lambda x: getattr(F, name)(x, axis), x, axis, layout=data.draw(layouts(len(shape))))


REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "mul": lambda x, axes: x.prod(axes[0]) if len(axes) == 1 else x.prod(axes[1]).prod(axes[0]),
    "norm_lp_sum": lambda x, axes: (x.abs().pow(3).sum(axes) + 2) ** (1 / 3),
    "norm_lp_max": lambda x, axes: x.abs().pow(3).sum(axes).clamp(min=2) ** (1 / 3),
    "norm_lp_power_p_sum": lambda x, axes: x.abs().pow(3).sum(axes) + 2,
    "norm_lp_power_p_max": lambda x, axes: x.abs().pow(3).sum(axes).clamp(min=2),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("axes", [(2,), (1,), (0, 2)])
def test_reduce(name, axes):
    x = guarded(np.round(normal(3, 5, 19) * 4) / 4)  # with ties and zeros
    check(dj.reduce, lambda x: REDUCTIONS[name](x, axes), x, name, axes, p=3, eps=2)


def test_a_norm_of_zero_has_no_gradient():
    x = np.float32([[0, 0], [3, 4]])
    check(dj.reduce, lambda x: x.norm(dim=1, keepdim=True), x, "norm_lp_sum", 1, keepdims=True)


def standardized(x, axes, centre=True):
    x = x - x.mean(axes, keepdim=True) if centre else x
    return x / (x.square().mean(axes, keepdim=True) + 0.25).sqrt()


@few
@given(shape=shapes(1, 4), dtype=types, data=st.data())
def test_layer_and_rms_norm(isa, shape, dtype, data):
    x, layout = data.draw(operands(shape, dtype)), data.draw(layouts(len(shape)))
    scale, shift = (normal(shape[-1], dtype=dtype, seed=seed) for seed in (1, 2))
    options = {"eps": 0.25, "layout": layout, "scale": 8}
    check(dj.layer_norm, lambda x, scale, shift: standardized(x, -1) * scale + shift, x, scale, shift, **options)
    check(dj.rms_norm, lambda x, scale: standardized(x, -1, False) * scale, x, scale, **options)


def channel_norms(x, groups, layout):
    scale, shift = (normal(x.shape[1], dtype=x.dtype, seed=seed) for seed in (1, 2))
    axes, over, options = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2)), {"eps": 0.25, "layout": layout, "scale": 8}

    def by_batch(x, scale, shift):
        return standardized(x, axes) * scale.view(over) + shift.view(over)

    def by_group(x, scale, shift):
        grouped = x.reshape(len(x), groups, int(np.prod(x.shape[1:])) // groups)
        return standardized(grouped, -1).reshape(x.shape) * scale.view(over) + shift.view(over)

    check(dj.batch_norm, by_batch, x, scale, shift, **options)
    check(dj.group_norm, by_group, x, groups, scale, shift, **options)


@few
@given(images=st.integers(0, 3), groups=st.sampled_from([3, 1, 8]), space=shapes(0, 2, 100), data=st.data())
def test_batch_and_group_norm(isa, images, groups, space, data):
    shape = (images, groups * data.draw(st.sampled_from([1, 2, 5])), *space)
    channel_norms(data.draw(operands(shape, data.draw(types))), groups, data.draw(layouts(len(shape))))


@pytest.mark.parametrize("last", [False, True])
def test_norms_of_large_images_on_any_threads(last):
    layout = channels_last(4) if last else DENSE
    x, scale = normal(2, 12, 190, 190, layout=layout), normal(12)
    channel_norms(x, 3, layout)
    back = dj.vjp(dj.batch_norm, x, scale)[1]
    same_on_any_threads(lambda: np.concatenate([gradient.ravel() for gradient in back(x[::-1])]))


def test_given_statistics_are_constants():
    x, scale, mean, variance = normal(5, 5), normal(5, seed=1), normal(5, seed=2), abs(normal(5, seed=3))
    m, deviation = torch.tensor(wide(mean)), torch.tensor(wide(variance) + 1e-5).sqrt()
    check(dj.batch_norm, lambda x, scale: (x - m) / deviation * scale, x, scale, mean=mean, variance=variance)
    check(dj.layer_norm, lambda x: (x - m[:, None]) / deviation[:, None], x, mean=mean, variance=variance)


def test_batch_norm_with_a_fused_addition_and_relu():
    x, other, dy, scale = *(normal(4, 9, 7, seed=seed) for seed in range(3)), normal(9)
    y, mean, variance = dj.batch_norm(x, scale, eps=0.25, post_ops=[("add", other), "relu"], return_stats=True)
    want = expected(lambda x, s, z: F.relu(standardized(x, (0, 2)) * s[:, None] + z), dy, [x, scale, other])[1]
    found = dj.backward.batch_norm(dy, x, scale, None, mean, variance, eps=0.25, relu=y, wrt=("x", "scale", "addend"))
    back = dj.vjp(dj.batch_norm, x, scale, eps=0.25, post_ops=[("add", other), "relu"], wrt=(0, 1, "post_ops"))[1]
    dx, dscale, (dother,) = back(dy)
    for got, right in zip((*found, dx, dscale, dother), want * 2, strict=True):
        assert_near(got, right, x)


def test_movements():
    x = normal(2, 12, 5, layout=channels_last(3))
    check(dj.shuffle, lambda x: F.channel_shuffle(x, 3), x, 3)
    check(dj.reorder, lambda x: x, x, out_dtype=BF16)
    check(dj.reorder, torch.tanh, x, "abc", post_ops=["tanh", "linear"])
    parts = [normal(2, 3), normal(2, 0), normal(2, 9, dtype=BF16)]
    dy = normal(2, 12, seed=1)
    (found,) = dj.vjp(dj.concat, parts, 1)[1](dy)
    for got, want, part in zip(found, np.split(dy, [3, 3], 1), parts, strict=True):
        assert_equal(got, want.astype(part.dtype))
    terms, scales = [normal(2, 12, seed=seed) for seed in range(18)], normal(18)
    found, dscales = dj.vjp(dj.sum, terms, scales)[1](dy)
    want = expected(lambda s, *terms: sum(a * b for a, b in zip(s, terms)), dy, [scales, *terms])[1]
    for got, right in zip((dscales, *found), want, strict=True):
        assert_near(got, right, dy)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("shape", "slopes"), [((3, 19, 40), (19, 1)), ((5, 3, 15000), (3, 1)), ((9001, 3, 3), (1,))])
def test_prelu_stores_dx_in_the_pass_that_sums_dw(isa, last, shape, slopes):
    layout = channels_last(3) if last else DENSE
    x, w, dy = normal(*shape, layout=layout), normal(*slopes), normal(*shape, layout=layout, seed=1)
    want = expected(lambda x, w: torch.where(x > 0, x, x * w), dy, [x, w])[1]
    for got, right in zip(dj.backward.prelu(dy, x, w, out=dy), want, strict=True):
        assert_near(got, right, x)


@pytest.mark.parametrize("shape", [(3, 19, 40), (4, 5, 20000)])
def test_a_fused_addition_in_channels_last(shape):
    x, other, dy = (normal(*shape, layout=channels_last(3), seed=seed) for seed in range(3))
    y, mean, variance = dj.batch_norm(x, eps=0.25, post_ops=[("add", other), "relu"], return_stats=True)
    want = expected(lambda x, z: (standardized(x, (0, 2)) + z) * torch.tensor(y > 0), dy, [x, other])[1]
    found = dj.backward.batch_norm(dy, x, None, None, mean, variance, eps=0.25, relu=y, wrt=("x", "addend"), out=dy)
    for got, right in zip(found, want, strict=True):
        assert_near(got, right, x)
