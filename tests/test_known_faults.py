"""Faults that have hurt the users of oneDNN and its neighbours."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan
from support import oracles
from support.arrays import DENSE, Layout, guarded, normal, transposed, wide
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj

EVERY_LEVEL = True
pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(params=[lambda rank: DENSE, transposed], ids=["rows", "columns"])
def laid(request):
    """Puts values in a guarded array, in each of two layouts."""
    return lambda values, dtype=np.float32: guarded(np.asarray(values, dtype), request.param(np.ndim(values)))


@pytest.fixture(params=[1, 2], ids=["dense", "strided"])
def tiled(request):
    """Repeats values until they reach both the vector body and the tail."""
    step = request.param
    return lambda values: guarded(np.resize(np.float32(values), 67).repeat(step))[step - 1 :: step]


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
@pytest.mark.parametrize(("a", "b", "want"), [(np.uint8(255), 127, 2072640), (np.int8(-128), -128, 1048576)])
def test_int8_sums_do_not_clip_at_16_bits(laid, rows, weights, a, b, want):
    a, b = laid(np.full((rows, 64), a), a.dtype), laid(np.full((64, 4), b), np.int8)
    assert_equal(dj.matmul(a, weights(b), out_dtype=np.int32), np.full((rows, 4), want))


def test_variance_does_not_cancel_under_a_large_mean(laid):
    got = dj.layer_norm(laid([[50000, 50001, 50002, 50003]]))
    np.testing.assert_allclose(got, [[-1.341635, -0.447212, 0.447212, 1.341635]], atol=1e-6)
    assert_equal(dj.layer_norm(laid(np.full((3, 256), 1234))), np.zeros((3, 256)))
    x = laid(100 + 0.01 * normal(2, 4, 1024))
    assert_close(dj.layer_norm(x), *oracles.layer_norm(x))


@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_variance_over_channels_does_not_cancel_under_a_large_mean(laid, name):
    x = laid(100 + 0.01 * normal(2, 4, 1024))
    got = dj.group_norm(x, 2) if name == "group_norm" else dj.batch_norm(x)
    groups, axes = (wide(x).reshape(2, 2, -1), 2) if name == "group_norm" else (wide(x), (0, 2))
    want = (groups - groups.mean(axes, keepdims=True)) / np.sqrt(groups.var(axes, keepdims=True) + 1e-5)
    np.testing.assert_allclose(got, want.reshape(x.shape), rtol=0, atol=5e-3)


def test_bf16_products_accumulate_in_f32(laid):
    got = dj.matmul(laid(np.ones((3, 1024)), bfloat16), laid(np.ones((1024, 5)), bfloat16))
    assert_equal(got, np.full((3, 5), 1024))


def test_a_large_bf16_product_is_rounded_once():
    a, b = (normal(512, 512, dtype=bfloat16, seed=seed) for seed in range(2))
    assert_close(dj.matmul(a, b), *oracles.matmul(a, b))


def test_relu_clip_min_and_max_keep_nan(tiled):
    x, zeros = tiled([nan, -1, 7]), tiled([0])
    assert_equal(dj.eltwise(x, "relu"), tiled([nan, 0, 7]))
    assert_equal(dj.eltwise(x, "clip", 0, 6), tiled([nan, 0, 6]))
    for name in ("min", "max"):
        for a, b in ((x, zeros), (zeros, x)):
            assert_equal(dj.binary(a, b, name), oracles.BINARY[name](a, b))
    assert_equal(dj.matmul([[nan]], [[1]], post_ops=["relu"]), [[nan]])
    assert_equal(dj.matmul([[1]], x[None], post_ops=["relu"])[0], tiled([nan, 0, 7]))


@pytest.mark.parametrize("name", ["gelu_erf", "gelu_tanh", "swish", "mish"])
def test_gated_activations_give_their_limits_when_fused(tiled, name):
    far = 20 if name.startswith("gelu") else 200
    x, want = tiled([inf, 3e38, far, -far, -3e38, -inf]), tiled([inf, 3e38, far, 0, 0, 0])
    assert_equal(dj.eltwise(x, name), want)
    assert_equal(dj.matmul([[1]], x[None], post_ops=[name])[0], want)


def test_softplus_does_not_overflow(tiled):
    x = tiled([-50, 0, 89, 1e4])
    assert_close(dj.eltwise(x, "soft_relu"), np.logaddexp(0, x, dtype=np.float64))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("row", "want"),
    [([-1e30] * 4, [0.25] * 4), ([-1000, -1001, -inf], [0.731059, 0.268941, 0]), ([-inf, -inf], [nan, nan])],
)
def test_softmax_of_very_negative_rows(laid, axis, row, want):
    x, want = (np.moveaxis(np.tile(values, (3, 67, 1)), -1, axis) for values in (row, want))
    np.testing.assert_allclose(dj.softmax(laid(x), axis), want, rtol=2e-6)


@pytest.mark.parametrize(("queries", "keys"), [(2, 3), (67, 67)])
def test_a_fully_masked_row_gives_zeros(laid, queries, keys):
    q, k, v = (laid(normal(1, 1, tokens, 8, seed=seed)) for seed, tokens in enumerate((queries, keys, keys)))
    seen = np.zeros((queries, keys), bool)
    seen[1::2, 0] = True
    for mask in (laid(seen, bool), laid(np.where(seen, 0, -inf))):
        assert_equal(dj.attention(q, k, v, mask)[0, 0], np.where(seen[:, :1], v[0, 0, 0], 0))


def test_a_zero_coefficient_does_not_read_old_values(laid):
    eye, old = laid(np.eye(2)), np.full((2, 2), nan)
    assert_equal(dj.gemm(eye, eye, laid(old), beta=0), eye)
    assert_equal(dj.matmul(eye, eye, post_ops=[("sum", 0)], out=laid(old)), eye)


def test_empty_dimensions(laid):
    assert dj.matmul(laid(np.zeros((0, 4))), laid(np.zeros((4, 3)))).shape == (0, 3)
    got = dj.matmul(laid(np.zeros((2, 0))), laid(np.zeros((0, 3))), [-1, 0, 2], post_ops=["relu"])
    assert_equal(got, [[0, 0, 2]] * 2)
    for shape in [(0, 16, 8, 8), (3, 0)]:
        x = laid(np.zeros(shape))
        results = dj.eltwise(x, "exp"), dj.binary(x, x, "add"), dj.select(x, x, x), dj.softmax(x), dj.layer_norm(x)
        assert {result.shape for result in results} == {shape}


def test_an_empty_batch_keeps_its_shape_and_gives_weight_gradients_of_zeros(laid):
    images, rows = laid(np.zeros((0, 16, 8, 8))), laid(np.zeros((0, 4)))
    assert dj.reorder(images, "nhwc").shape == images.shape
    for op, x, w in ((dj.conv, images, normal(5, 16, 3, 3)), (dj.matmul, rows, normal(4, 67))):
        y, back = dj.vjp(op, x, laid(w), wrt=1)
        assert_equal(back(y)[0], np.zeros(w.shape))


def test_a_plan_compiles_nothing_for_new_row_counts(laid):
    w = laid(normal(64, 16, seed=1))
    layer, compiles = dj.plan(dj.matmul, dj.Desc((None, 64), "f32", "ab"), w), dj.cache_info().compiles
    for rows in range(1, 201):
        a = normal(rows, 64)
        assert_close(layer(a), *oracles.matmul(a, w))
    assert dj.cache_info().compiles == compiles


@pytest.mark.parametrize("depth", [64, 300])
def test_nor_does_a_plan_for_a_transposed_operand(depth):
    w = normal(depth, 16, seed=1)
    layer, compiles = dj.plan(dj.matmul, dj.Desc((None, depth), "f32", "ba"), w), dj.cache_info().compiles
    for rows in range(1, 201):
        a = normal(rows, depth, layout=Layout((1, 0)))
        assert_close(layer(a), *oracles.matmul(a, w))
    assert dj.cache_info().compiles == compiles


def test_far_more_threads_than_cores_finish(laid):
    ones = laid(np.ones((256, 256)))
    with dj.config(threads=16):
        assert all((dj.matmul(ones, ones) == 256).all() for _ in range(20))


def test_subnormal_weights_count(laid):
    got = dj.matmul(laid(np.ones((16, 576))), laid(np.full((576, 64), 2.0**-135)))
    assert_equal(got, np.full((16, 64), 576 * 2.0**-135))


@pytest.mark.parametrize("layout", [DENSE, Layout((1, 0))], ids=["rows", "columns"])
def test_bits_do_not_change_with_the_thread_count(layout):
    a, b = normal(3, 4096), normal(4096, 5, layout=layout)
    assert_close(same_on_any_threads(lambda: dj.matmul(a, b)), *oracles.matmul(a, b))


def test_attentions_gradient_keeps_the_draws_of_its_own_step():
    q, k, v = (normal(9, 8, seed=seed) for seed in range(3))
    seed, offset = np.array(3), np.array(1)

    def step(seed, offset):
        y, back = dj.vjp(dj.attention, q, k, v, dropout=dj.Dropout(0.5, seed, offset))
        offset += 1
        return back(y)[0]

    y, back = dj.vjp(dj.attention, q, k, v, dropout=dj.Dropout(0.5, 3, 1))
    for run in (step, dj.compile(step)):
        assert_equal(run(seed, offset.copy()), back(y)[0])
