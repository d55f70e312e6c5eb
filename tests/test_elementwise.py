"""eltwise, binary, select and prelu over shapes and layouts. Each activation's accuracy is in test_activations.py."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import Layout, broadcastable, guarded, layouts, normal, operands, shapes, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.oracles import BINARY

import dnnjit as dj
from dnnjit import formulas as f
from dnnjit.formulas import X

SPECIAL = [np.nan, -np.inf, -2.5, -0.0, 0.0, 1e-40, 2.5, 3e38, np.inf]


@given(data=st.data(), shape=shapes())
def test_eltwise(isa, real, data, shape):
    x, layout = data.draw(operands(shape, real)), data.draw(layouts(len(shape), output=True))
    assert_equal(written(lambda out: dj.eltwise(x, "relu", out=out), shape, real, layout), np.maximum(x, 0))


@settings(max_examples=40)
@given(data=st.data(), shape=shapes())
def test_binary(isa, real, data, shape):
    a, b = (data.draw(operands(data.draw(broadcastable(shape)), real)) for _ in range(2))
    want = a - b
    layout = data.draw(layouts(want.ndim, output=True))
    assert_equal(written(lambda out: dj.binary(a, b, "sub", out=out), want.shape, real, layout), want)


@pytest.mark.parametrize("name", BINARY)
@np.errstate(all="ignore")
def test_each_binary_algorithm_on_special_values(isa, real, name):
    a, b = (guarded(grid.ravel().astype(real)) for grid in np.meshgrid(SPECIAL, SPECIAL))
    assert_equal(dj.binary(a, b, name), BINARY[name](a, b))


@settings(max_examples=10)
@given(data=st.data(), shape=shapes())
def test_select_and_prelu(isa, real, data, shape):
    x, other = data.draw(operands(shape, real)), data.draw(operands(data.draw(broadcastable(shape)), real))
    condition = guarded(normal(*shape, seed=7) > 0, data.draw(layouts(len(shape))))
    assert_equal(dj.select(condition, x, other), np.where(condition, x, other))
    assert_equal(dj.prelu(x, other), np.where(x < 0, x * other, x))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((263, 521), (1, 0)), ((3, 3, 67, 67), (0, 2, 3, 1)), ((2, 67, 31, 33), (0, 2, 3, 1)), ((100_003,), (0,)),
     ((2,) * 12, (5, 0, 11, 3, 8, 1, 10, 2, 7, 4, 9, 6))],
    ids=str,
)  # fmt: skip
def test_large_operands_in_crossed_layouts(isa, real, shape, order):
    a, b = normal(*shape, dtype=real), normal(*shape, dtype=real, layout=Layout(order), seed=1)
    for x, y in ((a, b), (b, a)):
        assert_equal(same_on_any_threads(lambda x=x, y=y: dj.binary(x, y, "sub")), x - y)


@pytest.mark.parametrize(
    ("formula", "oracle"),
    [
        (X * f.logistic(1.702 * X), lambda x: x / (1 + np.exp(-1.702 * x))),
        (f.select((X > -1) & (X < 1), X * X, abs(X)), lambda x: np.where(abs(x) < 1, x * x, abs(x))),
        ((X > 0) * 3 - 1, lambda x: (x > 0) * 3 - 1),
        (f.select(f.floor(X), 1, 2), lambda x: np.where(np.floor(x), 1, 2)),
        (f.log1p(f.sqrt(f.maximum(X, 0))), lambda x: np.log1p(np.sqrt(np.maximum(x, 0)))),
        (X <= 0, lambda x: x <= 0),
    ],
)
def test_a_formula_is_an_algorithm_and_a_post_op(isa, real, formula, oracle):
    x = normal(67, dtype=real)
    assert_close(dj.eltwise(x, formula), oracle(wide(x)))
    assert_close(dj.binary(x, 2, "mul", post_ops=[formula]), oracle(2 * wide(x)))
