"""What follows every operation: post-ops, dropout, quantization, and where the result goes."""

import numpy as np
import pytest
import scipy.special
from support import oracles
from support.arrays import DENSE, Layout, guarded, normal, poisoned, transposed, wide
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj

SHAPE = (13, 35)
X, ROW, COLUMN, CROSSED = normal(*SHAPE), normal(35), normal(13, 1), normal(*SHAPE, layout=transposed(2), seed=1)
A, B = normal(13, 19), normal(19, 35)

# One for each kernel family. A post-op is checked against the same kernel's result without it.
PRODUCERS = {
    "matmul": lambda **options: dj.matmul(A, B, ROW, **options),
    "binary": lambda **options: dj.binary(X, ROW, "add", **options),
    "softmax": lambda **options: dj.softmax(X, **options),
    "layer_norm": lambda **options: dj.layer_norm(X, ROW, **options),
}
every_producer = pytest.mark.parametrize("produce", PRODUCERS.values(), ids=PRODUCERS)

CHAINS = {
    "gelu and residual": (["gelu_erf", ("add", CROSSED)], lambda y: y * scipy.special.ndtr(y) + CROSSED),
    "in order": ([("linear", 2, -1), ("clip", 0, 6), ("mul", COLUMN)], lambda y: np.clip(2 * y - 1, 0, 6) * COLUMN),
    "prelu": ([("sub", 0.25), ("prelu", ROW)], lambda y: np.where(y < 0.25, (y - 0.25) * ROW, y - 0.25)),
    "select": ([("select", ROW, guarded(CROSSED > 0))], lambda y: np.where(CROSSED > 0, y, ROW)),
}


@every_producer
@pytest.mark.parametrize(("post_ops", "oracle"), CHAINS.values(), ids=CHAINS)
def test_post_ops(isa, produce, post_ops, oracle):
    plain = wide(produce())
    assert_close(produce(post_ops=post_ops), oracle(plain), abs(plain) + 1)


@pytest.mark.parametrize("name", oracles.BINARY)
def test_each_binary_post_op(isa, name):
    produce = PRODUCERS["matmul"]
    assert_equal(produce(post_ops=[(name, ROW)]), oracles.BINARY[name](produce(), ROW))


@every_producer
def test_sum_adds_the_old_values(isa, produce):
    plain, out = wide(produce()), guarded(CROSSED)
    produce(post_ops=[("sum", 0.5), "relu"], out=out)
    assert_close(out, np.maximum(plain + 0.5 * CROSSED, 0), abs(plain) + abs(CROSSED))


@pytest.mark.parametrize("depth", [1601, 9001], ids=["k blocks", "split k"])
def test_post_ops_apply_once_however_k_is_cut(isa, depth):
    a, b, out = normal(13, depth), normal(depth, 35), guarded(X)
    dj.matmul(a, dj.pack(b), post_ops=["relu", "sum"], out=out)
    want, magnitude = oracles.matmul(a, b)
    assert_close(out, np.maximum(want, 0) + X, magnitude)


@every_producer
def test_a_quantized_out_rounds_and_saturates(isa, produce):
    out = dj.Quantized(poisoned(SHAPE, np.uint8), 2**-7, 100)
    assert produce(out=out) is out
    assert_equal(out.values, np.clip(np.rint(produce() * 2**7 + 100), 0, 255))


@pytest.mark.parametrize("groups", [(1, 1), (1, 35), (32, 1), (4, 35), (2, 5)], ids=str)
@pytest.mark.parametrize("weights", [lambda w: w, dj.pack], ids=["plain", "packed"])
def test_quantized_operands(isa, groups, weights):
    generator = np.random.default_rng(0)
    values, zero_point = (guarded(generator.integers(-128, 128, shape, np.int8)) for shape in [(32, 35), groups])
    x, scale, members = normal(5, 32), normal(*groups), np.ones((32 // groups[0], 35 // groups[1]))
    want = (values - np.kron(zero_point, members)) * np.kron(scale, members) * 0.5
    w = weights(dj.Quantized(values, scale, zero_point, 0.5))
    assert_close(dj.eltwise(w, "linear"), want)
    assert_close(dj.matmul(x, w), *oracles.matmul(x, want))


def philox(counter, key):
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_dropout_draws_from_philox_and_precedes_the_post_ops(isa, name):
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)  # Random123's known answer
    draws = np.reshape([philox((9, 0, i & ~3, 0), (5, 3))[i & 3] for i in range(X.size)], SHAPE)
    produce, mask, kept = PRODUCERS[name], poisoned(SHAPE, np.uint8), draws >= 2**30
    got = produce(dropout=dj.Dropout(0.25, (3 << 32) + 5, 9, mask), post_ops=[("add", 1)])
    assert_equal(mask, kept)
    assert_close(got, wide(produce()) * kept / 0.75 + 1, 1)


def test_dropout_depends_on_neither_layout_nor_threads(isa):
    x, dropout = normal(131, 263), dj.Dropout(0.5, 1, 2)
    got = same_on_any_threads(lambda: dj.eltwise(x, "linear", dropout=dropout))
    assert_equal(dj.eltwise(guarded(x, transposed(2)), "linear", dropout=dropout), got)
    assert (got == 0).mean() == pytest.approx(0.5, abs=0.015)  # five standard deviations


def test_dropout_reads_its_arrays_on_every_call():
    probability, seed = np.array(0, np.float32), np.array(0)
    dropout = dj.Dropout(probability, seed)
    for probability[...], seed[...] in [(0.5, 1), (0.5, 2), (0.125, 2)]:
        want = dj.eltwise(X, "linear", dropout=dj.Dropout(float(probability), int(seed)))
        assert_equal(dj.eltwise(X, "linear", dropout=dropout), want)
    assert_equal(dj.eltwise(X, "linear", dropout=dj.Dropout(0, 1)), X)
    assert_equal(dj.eltwise(X, "linear", dropout=dj.Dropout(1, 1)), 0 * X)


SQUARE = normal(35, 35, seed=2)
UNARY = {
    "eltwise": lambda x, **options: dj.eltwise(x, "square", **options),
    "broadcast row": lambda x, **options: dj.binary(x, x[0], "sub", **options),
    "softmax": dj.softmax,
    "log_softmax across": lambda x, **options: dj.log_softmax(x, 0, **options),
    "layer_norm": lambda x, **options: dj.layer_norm(x, x[1], **options),
    "matmul": lambda x, **options: dj.matmul(x, x, **options),
    "residual": lambda x, **options: dj.matmul(SQUARE, SQUARE, post_ops=[("add", x)], **options),
    "gemm": lambda x, **options: dj.gemm(SQUARE, SQUARE, x, beta=2, **options),
}
OVERLAPS = {
    "same": lambda room: room[:35],
    "shifted": lambda room: room[1:],
    "transposed": lambda room: room[:35].T,
    "reversed": lambda room: room[34::-1],
}


@pytest.mark.parametrize("place", OVERLAPS.values(), ids=OVERLAPS)
@pytest.mark.parametrize("function", UNARY.values(), ids=UNARY)
def test_an_out_that_overlaps_an_input_gives_what_a_fresh_one_does(isa, function, place):
    for _ in range(2):  # planned, then from the memo
        room = normal(36, 35)
        want = function(room[:35], out=place(normal(36, 35)))
        assert_equal(function(room[:35], out=place(room)), want)


@pytest.mark.parametrize("layout", [DENSE, Layout((2, 0, 1)), Layout((1, 2, 0), (2, -1, 1)), transposed(3)], ids=repr)
@pytest.mark.parametrize(
    "function",
    [lambda x: dj.eltwise(x, "relu"), lambda x: dj.binary(x, normal(3, 4, 5), "add"), dj.softmax, dj.rms_norm,
     lambda x: dj.matmul(x, normal(5, 5))],
    ids=["eltwise", "binary", "softmax", "rms_norm", "matmul"],
)  # fmt: skip
def test_a_result_is_dense_in_the_order_of_the_first_operand(function, layout):
    x = normal(3, 4, 5, layout=layout)
    for _ in range(2):
        assert function(x).transpose(layout.order or (0, 1, 2)).flags.c_contiguous


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_holds_integers_and_conditions_between_rows(isa, axis):
    x, mask = normal(19, 21), np.empty((19, 21), np.uint8)
    condition = normal(21, seed=1) > 0
    dropout = dj.Dropout(0.5, 7, 3, mask)
    got = dj.softmax(x, axis, dropout=dropout, post_ops=[("select", -1.0, condition)])
    assert 0 < mask.mean() < 1
    assert np.allclose(got, np.where(condition, dj.softmax(x, axis) * 2 * mask, -1), rtol=1e-6, atol=0)
