"""What `vjp` and `Primitive.backward` do for every operation, and dropout."""

import doctest
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.arrays import guarded, normal, poisoned, transposed, wide
from support.autograd import assert_near, check, expected, torch
from support.checks import assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit.bench.oracles.dropout import kept
from dnnjit.formulas import X

F = torch.nn.functional
A, B, BIAS, OTHER, DY = (
    normal(7, 5),
    normal(5, 9, seed=1),
    normal(9, seed=2),
    normal(7, 9, seed=3),
    normal(7, 9, seed=4),
)
T = torch.tensor(wide(OTHER))


@pytest.mark.parametrize("name", dj.backward.__all__)
def test_the_examples_of_backward_operations(name):
    test = doctest.DocTestParser().get_doctest(getattr(dj.backward, name).__doc__, {}, name, None, 0)
    assert test.examples
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("post_ops", "reference"),
    [
        (["relu"], F.relu),
        ([("add", OTHER)], lambda z: z + T),
        ([("sub", OTHER), ("linear", 2), "tanh"], lambda z: (2 * (z - T)).tanh()),
        ([("relu", -0.5)], lambda z: F.leaky_relu(z, -0.5)),
        (["gelu_erf", ("mul", OTHER), X * X], lambda z: (F.gelu(z) * T) ** 2),
        ([("select", 0.0, OTHER > 0), ("prelu", 0.5)], lambda z: F.leaky_relu(z * (T > 0), 0.5)),
    ],
)
def test_post_ops(dtype, post_ops, reference):
    a, b, bias = (array.astype(dtype) for array in (A, B, BIAS))
    check(dj.matmul, lambda a, b, bias: reference(a @ b + bias), a, b, bias, post_ops=post_ops)


def test_post_ops_after_a_softmax_and_their_own_gradients():
    y, back = dj.vjp(dj.softmax, DY, post_ops=[("mul", BIAS), "relu", ("add", OTHER)], wrt=("post_ops", 0))
    result, want = expected(lambda bias, other, x: F.relu(x.softmax(-1) * bias) + other, DY, [BIAS, OTHER, DY])
    found, dx = back(DY)
    for got, right in zip((y, *found, dx), (result, *want), strict=True):
        assert_near(got, right, DY)
    ((only,),) = dj.vjp(dj.matmul, A, B, post_ops=[("add", OTHER)], wrt="post_ops")[1](DY)
    assert_equal(only, DY)


@pytest.mark.parametrize("name", ["relu", "gelu_erf"])
def test_a_sum_post_op_reads_the_old_result(name):
    curve = {"relu": F.relu, "gelu_erf": F.gelu}[name]
    check(dj.matmul, lambda a, b: curve(a @ b + 2 * T), A, B, post_ops=[("sum", 2), name], out=OTHER.copy())


@pytest.mark.parametrize(("op", "more"), [(dj.eltwise, ("gelu_erf",)), (dj.layer_norm, (BIAS,)), (dj.softmax, ())])
def test_out_may_overwrite_an_operand_or_dy(op, more):
    want, x = dj.vjp(op, OTHER, *more)[1](DY), OTHER.copy()
    y, back = dj.vjp(op, x, *more, out=x)
    assert y is x
    for got, right in zip(back(DY), want, strict=True):
        assert_equal(got, right)


def test_a_backward_operation_runs_in_place():
    _, mean, variance = dj.layer_norm(OTHER, return_stats=True)
    want, dy = dj.backward.layer_norm(DY, OTHER, BIAS, BIAS, mean, variance), DY.copy()
    for got, right in zip(dj.backward.layer_norm(dy, OTHER, BIAS, BIAS, mean, variance, out=dy), want, strict=True):
        assert_equal(got, right)
    assert_equal(dy, want[0])


def test_wrt_chooses_and_orders():
    da, db, dbias = dj.vjp(dj.matmul, A, B, BIAS)[1](DY)
    for wrt, want in [((2, 0), (dbias, da)), (1, (db,)), (("bias", -2, 1), (dbias, db, db)), ((), ())]:
        for got, right in zip(dj.vjp(dj.matmul, A, B, BIAS, wrt=wrt)[1](DY), want, strict=True):
            assert_equal(got, right)
    assert len(dj.vjp(dj.matmul, A, B, bias=BIAS)[1](DY)) == len(dj.vjp(dj.matmul, A, B, None)[1](DY)) == 2


@pytest.mark.parametrize("kind", ["quantized", "sparse"])
def test_frozen_weights_pass_a_gradient_and_have_none(kind):
    values = np.round(B * 2).astype(np.int8)
    dense = values.astype(np.float32) / 2
    w = dj.pack(dj.Quantized(values, 0.5)) if kind == "quantized" else dj.Sparse.packed(dense)
    da, none = dj.vjp(dj.matmul, A, w)[1](DY)
    assert none is None
    assert_near(da, torch.tensor(wide(DY) @ wide(dense).T), A)


def test_tensors_give_tensors():
    a, b, dy = (torch.tensor(np.array(x)).bfloat16() for x in (A, B, DY))
    y, back = dj.vjp(dj.matmul, a, b, post_ops=["swish"])
    want = expected(lambda a, b: F.silu(a @ b), dy.double(), [a.double(), b.double()])[1]
    assert y.dtype == torch.bfloat16
    for got, right in zip(back(dy), want, strict=True):
        torch.testing.assert_close(got, right.bfloat16())


def test_a_training_step_compiles():
    def step(a, b, dy):
        hidden, first = dj.vjp(dj.matmul, a, b, post_ops=["relu"])
        normed, second = dj.vjp(dj.layer_norm, hidden, BIAS, post_ops=["gelu_erf"], wrt=0)
        _, third = dj.vjp(dj.dropout, normed, 0.25, seed=3, out=normed)
        return first(*second(*third(dy)))

    for got, right in zip(dj.compile(step)(A, B, DY), step(A, B, DY), strict=True):
        assert_near(got, torch.tensor(wide(right)), A)


def test_backward_primitives():
    a, b = dj.Desc((None, 5), "f32"), dj.Desc((5, 9), "f32")
    back = dj.plan(dj.matmul, a, b).backward()
    assert [desc.shape for desc in back.descs] == [(None, 9), (None, 5), (5, 9), (None, 5), (5, 9)]
    for got, want in zip(pickle.loads(pickle.dumps(back))(DY, A, B), dj.vjp(dj.matmul, A, B)[1](DY), strict=True):
        assert_near(got, torch.tensor(wide(want)), A)
    forward = dj.plan(dj.matmul, dj.Desc(A.shape, "f32"), dj.pack(B), post_ops=["relu"])
    (got,) = forward.backward(wrt=0)(DY, forward(A), A)
    assert_near(got, expected(lambda a, b: F.relu(a @ b), DY, [A, B])[1][0], A)
    norm = dj.plan(dj.layer_norm, dj.Desc(DY.shape, "f32"), BIAS, return_stats=True)
    (got,) = norm.backward(wrt=1)(DY, OTHER, *norm(OTHER)[1:])
    assert_equal(got, dj.vjp(dj.layer_norm, OTHER, BIAS)[1](DY)[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dj.vjp(np.add, A, A), "use one of dnnjit's operations"),
        (lambda: dj.vjp(dj.pack, A), "one of dnnjit.s operations"),
        (lambda: dj.vjp(dj.matmul, A), "lacks b"),
        (lambda: dj.vjp(dj.matmul, A, B, None, None), "got 4 operands"),
        (lambda: dj.vjp(dj.matmul, A, B, stride=1), "no parameter stride"),
        (lambda: dj.vjp(dj.matmul, A, B, wrt=2), "wrt has 2"),
        (lambda: dj.vjp(dj.matmul, A, B, wrt="bias"), "bias, which has no gradient"),
        (lambda: dj.vjp(dj.matmul, A, B, out_dtype=np.int8), "integer result"),
        (lambda: dj.vjp(dj.matmul, A, B, post_ops=["tanh", "nonsense"]), "nonsense"),
        (lambda: dj.vjp(dj.matmul, A, B, dropout=0.5), "use dj.Dropout"),
        (lambda: dj.vjp(dj.matmul, A, B)[1](A), r"dy has shape \(7, 5\)"),
        (lambda: dj.vjp(dj.matmul, A, B)[1](None), "dy is None"),
        (lambda: dj.vjp(dj.layer_norm, A, return_stats=True)[1]((A, A, None)), "give None for the rest"),
        (lambda: dj.backward.matmul(DY, A, B, wrt=("c",)), "use one of a, b"),
        (lambda: dj.backward.eltwise(A, A, "swish", use_dst=True), "cannot be told from its result"),
        (lambda: dj.backward.post_ops(A, A, ["tanh", "relu"], use_dst=True), "one activation"),
        (lambda: dj.backward.batch_norm(A, A, None, None, BIAS, BIAS), r"needs \(5,\)"),
        (lambda: dj.backward.grouped_matmul(DY, A, B[None], np.int32([8]), wrt="b"), "the last is 7"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(dj.Error, match=message):
        call()


@pytest.mark.parametrize("offset", [0, 5, None])
def test_dropout_follows_philox_in_every_layout(isa, offset):
    x, mask = normal(37, 67, layout=transposed(2)), poisoned((37, 67), np.uint8)
    y = same_on_any_threads(lambda: dj.dropout(x, 0.5, seed=(7 << 32) + 1, offset=offset, mask=mask))
    assert_equal(y, np.where(mask, 2 * x, 0))
    assert_equal(y, dj.eltwise(x, "linear", dropout=dj.Dropout(0.5, (7 << 32) + 1, offset)))
    if offset != 0:  # the oracle, like benchdnn, writes no offset as 0
        assert_equal(mask, kept(x.shape, 0.5, (7 << 32) + 1, offset or 0))


def test_neighbours_draw_independently_by_default():
    _, mask = dj.dropout(np.ones(40_000, np.float32), 0.5, seed=1, return_mask=True)
    counts = np.bincount(mask.reshape(-1, 4) @ [1, 2, 4, 8], minlength=16)
    assert abs(counts - 625).max() < 125  # five standard deviations


def test_a_new_seed_compiles_nothing_and_the_gradient_keeps_the_old_mask():
    seed = np.array(1)
    y, back = dj.vjp(dj.dropout, OTHER, 0.5, seed=seed)
    back(DY)
    seed[...], compiles = 2, dj.cache_info().compiles
    assert (dj.vjp(dj.dropout, OTHER, 0.5, seed=12345)[0] != y).any()
    assert_equal(back(DY)[0], np.where(y != 0, 2 * DY, 0))
    assert dj.cache_info().compiles == compiles


def test_dropout_scales_f64_in_f64():
    assert dj.dropout(np.ones(50), 0.1, seed=1).max() == 1 / 0.9


def test_dropout_can_be_planned():
    want, kept = dj.dropout(OTHER, 0.5, seed=4, return_mask=True)
    mask = np.zeros_like(kept)
    forward = dj.plan(dj.dropout, dj.Desc(OTHER.shape, "f32"), 0.5, seed=4, mask=mask)
    assert_equal(forward(OTHER), want)
    assert_equal(mask, kept)
    assert_equal(forward.backward()(OTHER, mask), want)


def test_casts_running_sums_and_padding():
    check(dj.cast, lambda x: x, OTHER, np.float16)
    check(dj.cumsum, lambda x: x.cumsum(0), OTHER, 0)
    check(dj.pad, lambda x: F.pad(x, (-2, 3, 1, 0), value=5), OTHER, [(1, 0), (-2, 3)], value=5)


def test_dropout_as_an_attribute():
    mask = guarded(np.zeros((7, 9), np.uint8))
    dropout = dj.Dropout(0.25, 1, mask=mask)
    dj.matmul(A, B, dropout=dropout)
    gain = torch.tensor(mask / 0.75)
    check(dj.matmul, lambda a, b: (a @ b * gain).tanh(), A, B, dropout=dropout, post_ops=["tanh"])
    check(dj.softmax, lambda x: x.softmax(-1) * gain, OTHER, dropout=dj.Dropout(0.25, 1))


@pytest.mark.parametrize(("op", "flag"), [(dj.layer_norm, "return_stats"), (dj.safe_softmax, "return_stats")])
def test_a_flag_is_checked_before_a_rule_reads_it(op, flag):
    with pytest.raises(dj.InvalidArguments, match=flag):
        dj.vjp(op, np.ones((2, 3), np.float32), **{flag: np.ones(3)})
