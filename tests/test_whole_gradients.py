"""Gradients of compiled functions and of the depthwise post-op, and gradients that add to arrays or round at random."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.arrays import guarded, normal, transposed, wide
from support.autograd import assert_near, check, expected, torch
from support.checks import assert_equal, same_on_any_threads

import dnnjit as dj

F = torch.nn.functional
X, W, BIAS = normal(6, 8), normal(8, 8, seed=1) / 4, normal(8, seed=2)


def block(x, w, bias):
    heads = dj.matmul(dj.layer_norm(x, bias), w, bias).reshape(1, 6, 2, 4).swapaxes(1, 2)
    mixed = dj.attention(heads, heads, heads, causal=True).swapaxes(1, 2).reshape(6, 8)
    return dj.matmul(mixed, w.T, post_ops=["gelu_erf", ("add", x)])


def torch_block(x, w, bias):
    heads = (F.layer_norm(x, (8,), bias) @ w + bias).reshape(1, 6, 2, 4).swapaxes(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).swapaxes(1, 2).reshape(6, 8)
    return F.gelu(mixed @ w.T) + x


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (block, torch_block),
        (lambda x, w, b: (x @ w + b) * x / (1 + x**2) - x.mean(0), None),
        (lambda x, w, b: x[1:, ::2] * w[:5, 3:7] + x[:-1, 1::2] + b[2], None),
        (lambda x, w, b: b.broadcast_to(6, 8) * x.T.reshape(6, 8), None),
        (lambda x, w, b: x.T, None),
        (lambda x, w, b: (x[2:2] * b).sum() + x[0, 0], None),
        (lambda x, w, b: dj.select(x > 0, x, b)[::-1], lambda x, w, b: torch.where(x > 0, x, b).flip(0)),
        (lambda x, w, b: dj.concat([x, w, x]), lambda x, w, b: torch.cat([x, w, x])),
        (lambda x, w, b: dj.gather(w, x.argmax(1)) * b, lambda x, w, b: w[x.argmax(1)] * b),
    ],
)
def test_a_compiled_function(function, reference):
    check(dj.compile(function), reference or function, X, W, BIAS)


@pytest.mark.parametrize("x", [guarded(X, transposed(2)), guarded(X)[::-1], np.broadcast_to(X[0], (6, 8)), dj.pack(X)])
def test_any_layout_of_an_operand(x):
    check(dj.compile(lambda x, w: x[1:4] @ w), lambda x, w: x[1:4] @ w, x, W)


def test_images_and_sequences():
    def network(x, w):
        return dj.pool(dj.conv(x, w, padding=1, post_ops=["tanh"]), "max", 2).reshape(2, -1)

    def reference(x, w):
        return F.max_pool2d(F.conv2d(x, w, padding=1).tanh(), 2).reshape(2, -1)

    check(dj.compile(network), reference, normal(2, 3, 4, 6), normal(5, 3, 3, 3, seed=1))
    x, w = normal(3, 2, 4), normal(1, 1, 4, 4, 4, seed=1)
    _, back = dj.vjp(dj.compile(lambda x, w: dj.rnn(x, w, w, cell="lstm")[0]), x, w)
    dx, *parts = dj.vjp(dj.rnn, x, w, w, cell="lstm")[1]((x, None, None))
    for got, want in zip(back(x), (dx, sum(parts)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_containers_keywords_and_operands_without_gradients():
    def model(weights, x, *, gain):
        return {"y": x @ weights["w"] * gain + weights["q"][0], "unused": x + 1, "count": 3}

    weights = {"w": W, "q": np.arange(8, dtype=np.int32)[None]}
    y, back = dj.vjp(dj.compile(model), weights, X, gain=BIAS, wrt=("gain", 0))
    d_gain, d_weights = back({"y": X})
    _, (gain, w) = expected(lambda gain, w: torch.tensor(wide(X)) @ w * gain, X, [BIAS, W])
    assert (y["count"], d_weights["q"]) == (3, None)
    assert_near(d_gain, gain, X)
    assert_near(d_weights["w"], w, X)
    quantized = dj.Quantized(np.ones((8, 2), np.int8), np.float32([[0.5, 2]]))
    dx, none = dj.vjp(dj.compile(dj.matmul), X, quantized)[1](np.ones((6, 2), np.float32))
    assert none is None
    assert_equal(dx, np.full_like(X, 2.5))


def test_a_training_step_is_one_graph_and_a_closure_is_a_constant():
    @dj.compile
    def step(x, w):
        loss, back = dj.vjp(dj.compile(lambda own: ((x @ own) * (x @ w)).sum()), w)
        w -= back(1.0)[0] * 0.5
        return loss

    step(X, w := W.copy())
    np.testing.assert_allclose(w, W - 0.5 * wide(X).T @ (wide(X) @ W), atol=1e-4)
    same_on_any_threads(lambda: dj.vjp(dj.compile(block), X, W, BIAS)[1](X)[1])


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, seed, offset: dj.dropout(dj.dropout(x, 0.5, seed=seed, offset=offset), 0.2, seed=7, offset=offset),
        lambda x, seed, offset: x * dj.dropout(X, 0.5, seed=seed, offset=offset),
        lambda x, seed, offset: dj.matmul(x, W, dropout=dj.Dropout(0.5, seed, offset)),
        lambda x, seed, offset: dj.attention(x, x, x, dropout=dj.Dropout(0.5, seed, offset)),
    ],
)
def test_back_keeps_the_draws_of_its_own_step(layer, is_captured):
    seed, offset = np.array(3), np.array(1)
    graph = dj.compile((lambda x: layer(x, seed, offset)) if is_captured else layer)
    operands = (X,) if is_captured else (X, seed, offset)
    y, back = dj.vjp(graph, *operands)
    np.testing.assert_allclose(y, layer(X, seed, offset), atol=1e-5)
    want = back(X)[0]
    seed += 1
    offset += 1
    later = dj.vjp(graph, *operands)[1](X)[0]
    assert_equal(back(X)[0], want)
    assert not np.array_equal(later, want)


def test_the_backward_graph_is_kept_as_long_as_the_function():
    graph = dj.compile(lambda x: x * x)
    assert_equal(dj.vjp(graph, X)[1](X)[0], 2 * X * X)
    compiles, back, alive = dj.cache_info().compiles, dj.vjp(graph, X)[1], weakref.ref(graph)
    del graph
    assert_equal(back(X)[0], 2 * X * X)
    assert dj.cache_info().compiles == compiles
    del back
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("function", "options", "dy", "message"),
    [
        (lambda x: dj.eltwise(x, "relu", out=x), {}, X, "in place"),
        (lambda x: dj.pad(x, 0, "edge"), {}, X, "only constant padding"),
        (lambda x: dj.batch_norm(x, mean=x[0], variance=BIAS), {}, X, "mean, which has no gradient"),
        (lambda x: dj.dequantize(dj.Quantized(np.ones((6, 8), np.int8), x)), {}, X, "no gradient"),
        (lambda x: dj.softmax(X, dropout=dj.Dropout(x[0, 0], 1)), {}, X, "dropout, which has no gradient"),
        (lambda x: dj.vjp(dj.eltwise, x, "tanh")[1](x)[0], {}, X, "no gradient"),
        (lambda x: x + 1, {}, W, "dy is of shape"),
        (lambda x: (x + 1, x), {}, (X,), "keys or length"),
        (lambda x: x + 1, {"wrt": 1}, X, "wrt has 1"),
    ],
)
def test_refusals_leave_the_operands_alone(function, options, dy, message):
    with pytest.raises(dj.Error, match=message):
        dj.vjp(dj.compile(function), x := X.copy(), **options)[1](dy)
    assert_equal(x, X)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_depthwise_post_op(stride):
    x, w, filters, slopes = normal(2, 3, 6, 7), normal(8, 3, 1, 1, seed=1), normal(8, 1, 3, 3, seed=2), normal(8, 1, 1)
    chain = [("mul", slopes), "tanh", ("depthwise", filters, BIAS, stride, 1), ("add", slopes), "logistic"]

    def reference(x, w, gain, filters, bias, shift):
        return (F.conv2d((F.conv2d(x, w) * gain).tanh(), filters, bias, stride, 1, groups=8) + shift).sigmoid()

    y, back = dj.vjp(dj.conv, x, w, post_ops=chain, wrt=(0, 1, "post_ops"))
    dx, dw, others = back(dy := normal(*y.shape, seed=5))
    result, gradients = expected(reference, dy, [x, w, slopes, filters, BIAS, slopes])
    for got, want in zip((y, dx, dw, *others), (result, *gradients), strict=True):
        assert_near(got, want, x)
    assert_equal(dj.vjp(dj.conv, x, w, post_ops=chain, wrt=1)[1](dy)[0], dw)
    graph = dj.compile(lambda f: dj.conv(x, w, post_ops=[*chain[:2], ("depthwise", f, BIAS, stride, 1), *chain[3:]]))
    assert_near(dj.vjp(graph, filters)[1](dy)[0], gradients[3], x)
    assert dj.vjp(dj.conv, x.astype(np.float16), w, post_ops=chain)[0].dtype == np.float16


def test_recurrent_gradients_add_to_arrays():
    x, w, u = normal(3, 2, 4), normal(2, 2, 4, 3, 4, seed=1), normal(2, 2, 4, 3, 4, seed=2)
    options = {"cell": "gru", "direction": "sum"}
    y, _, _, saved = dj.rnn(x, w, u, return_workspace=True, **options)
    arguments = y, None, None, saved, x, w, u
    fresh, totals = dj.backward.rnn(*arguments, **options), {"w_layer": guarded(u), "w_iter": guarded(w)}
    for _ in range(2):
        dx, dw, du = dj.backward.rnn(*arguments, add_to=totals, **options)
    assert dw is totals["w_layer"] and du is totals["w_iter"]
    np.testing.assert_allclose([dw, du], [u + 2 * fresh[1], w + 2 * fresh[2]], atol=1e-5)
    np.testing.assert_allclose(dx, fresh[0], atol=1e-6)
    for bad, message in [({"w_iter": x}, "has shape"), ({"bias": x}, "by any of x"), ([w], "use a dict")]:
        with pytest.raises(dj.InvalidArguments, match=message):
            dj.backward.rnn(*arguments, add_to=bad, **options)


@pytest.mark.parametrize(
    ("op", "operands", "name"),
    [
        (dj.backward.matmul, [(3, 40), (3, 50), (50, 40)], "b"),
        (dj.backward.gemm, [(40, 3), (40, 50), (50, 3)], "a"),
        (dj.backward.inner_product, [(3, 40), (3, 50), (40, 50)], "w"),
        (dj.backward.grouped_matmul, [(3, 40), (3, 50), (1, 50, 40), np.int32([3])], "b"),
        (dj.backward.conv, [(3, 40, 1), (3, 50, 1), (40, 50, 1)], "w"),
        (dj.backward.conv, [(40, 3, 1), (40, 50, 1), (3, 50, 1)], "x"),
    ],
)
def test_a_gradient_takes_post_ops(op, operands, name):
    operands = [np.ones(each, np.float32) if isinstance(each, tuple) else each for each in operands]
    chain = [("add", 2.0**-8), ("stochastic_round", 1)]  # a quarter of the way from 3 to the next bf16
    (rounded,) = op(*operands, wrt=(name,), post_ops=chain, out_dtype=ml_dtypes.bfloat16)
    assert set(wide(rounded).flat) == {3, 3 + 2.0**-6}
    assert 0.2 < (wide(rounded) > 3).mean() < 0.3
    (total,) = op(*operands, wrt=(name,), post_ops=["sum"], out=guarded(np.ones(rounded.shape, np.float32)))
    assert_equal(total, np.full(total.shape, 4, np.float32))
