"""The native entry point reuses a program for the same signature, and for no other."""

import gc
import sys
import threading
import tracemalloc
import weakref
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from support import oracles
from support.arrays import normal
from support.checks import assert_close, assert_equal

import dnnjit as dj
from dnnjit.formulas import X
from dnnjit.frontends.eager import dispatch
from dnnjit.ops.base import router


@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
def test_the_same_signature_runs_on_new_data_without_planning(weights):
    def check(seed):
        x, w, bias, residual = (normal(*shape, seed=seed) for shape in [(5, 9), (9, 19), (19,), (5, 19)])
        given = weights(w)
        for _ in range(2):  # the first use lays packed weights out
            with mock.patch.object(dispatch, "_plan", wraps=dispatch._plan) as plan:
                got = dj.matmul(x, given, bias, post_ops=[("add", residual)])
            assert_close(got, *oracles.matmul(x, w, bias + residual))
        return plan.call_count

    check(0)
    assert [check(seed) for seed in (1, 2)] == [0, 0]


def test_calls_that_differ_slightly_do_not_share_a_program():
    x = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
    cases = [
        *((lambda a=a: dj.eltwise(x, "linear", a), x * np.float32(a)) for a in (1, 1.0, 1 + 2**-20, -1, -2, 2**64)),
        *((lambda z=z: dj.binary(x, z, "div"), x * np.copysign(np.inf, z)) for z in (0.0, -0.0)),
        *((lambda n=n: dj.binary(x, 5, n), oracles.BINARY[n](x, 5)) for n in ("ge", "gt", "le")),
        *((lambda s=s: dj.binary(x, s, "mul"), x * s) for s in (np.float32(2), np.float32(3), np.int8(4), [5], [6])),
        *((lambda v=v: dj.eltwise(v, X), v) for v in (x, x.T, x[::-1], x[:3], x.view(np.int32), x.reshape(2, 8))),
        *((lambda s=s: dj.eltwise(dj.Quantized(x, *s), X), w) for s, w in [((2,), 2 * x), ((2, 1), 2 * x - 2)]),
        (lambda: dj.eltwise(x, X, post_ops=[("add", 1), ("mul", 2)]), 2 * x + 2),
        (lambda: dj.eltwise(x, X, post_ops=[("mul", 2), ("add", 1)]), 2 * x + 1),
        (lambda: dj.gemm(x, x, trans_a=True), x.T @ x),
        (lambda: dj.gemm(x, x, trans_b=True), x @ x.T),
        (lambda: dj.matmul(x, x), x @ x),
        (lambda: dj.inner_product(x, x), x @ x.T),
    ]
    for call, want in cases * 2:
        assert_equal(call(), want)


def test_each_out_dtype_has_its_own_program():
    x = normal(7)
    for dtype in [np.float16, np.float64, np.dtype(np.int8), np.dtype(np.uint8), "float16", "float32"] * 2:
        assert dj.eltwise(x, "relu", out_dtype=dtype).dtype == dtype


def test_a_new_formula_is_not_taken_for_a_collected_one():
    x = normal(7)
    for addend in range(20):
        assert_equal(dj.eltwise(x, X + addend), x + addend)


def test_a_list_that_is_changed_is_read_again():
    x, post_ops = normal(7), [["mul", 0]]
    for post_ops[0][1] in (2, 3, 2):
        assert_equal(dj.eltwise(x, X, post_ops=post_ops), x * post_ops[0][1])


def test_calls_survive_another_threads_evictions_and_changes_to_a_list():
    """Without a GIL, the entry point must own each entry and item that it reads."""
    x, post_ops, done = normal(7), [["mul", 2.0]], threading.Event()

    def disturb():
        while not done.is_set():
            dispatch._memo.clear()
            post_ops[0] = ["mul", float("2")]

    (other := threading.Thread(target=disturb)).start()
    try:
        for _ in range(2000):
            assert (dj.eltwise(x, X, post_ops=post_ops) == 2 * x).all()
    finally:
        done.set()
        other.join()


def test_results_do_not_share_memory():
    x = normal(7)
    first, second, third = (dj.eltwise(x, "relu") for _ in range(3))
    assert not np.shares_memory(first, second) and not np.shares_memory(second, third)


def test_calls_leak_neither_references_nor_memory():
    x, bias, out, w = normal(5, 8), normal(8), normal(5, 8), dj.pack(normal(8, 8))
    post_ops, quantized = [("add", x)], dj.Quantized(x, 2.0)
    held = [x, bias, out, w, post_ops, quantized]

    def repeat(count):
        for _ in range(count):
            dj.matmul(quantized, w, bias, post_ops=post_ops)
            dj.matmul(x, w, out=out)
            dj.layer_norm(x, bias, return_stats=True)
            with suppress(dj.Error):
                dj.matmul(x, x, bias, out=out)
        gc.collect()
        return [sys.getrefcount(item) for item in held], tracemalloc.get_traced_memory()[0]

    repeat(3)
    tracemalloc.start()
    try:
        counts, sizes = zip(*(repeat(500) for _ in range(4)))
    finally:
        tracemalloc.stop()
    assert counts[-1] == counts[0]
    assert np.diff(sizes).min() < 500 * 8  # a leak grows in every period; a table that is resized does so once


def test_the_memo_keeps_no_operand_or_result_alive():
    x, w = normal(3, 21), dj.pack(normal(21, 21))
    references = [weakref.ref(item) for item in (x, w, dj.matmul(x, w), dj.matmul(x, w))]
    del x, w
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_one_packed_in_two_places_is_not_mistaken_for_two():
    p, q = dj.pack(np.float32([1, 2])), dj.pack(np.float32([10, 20]))
    assert dj.binary(p, p, "add").tolist() == [2, 4]
    assert dj.binary(p, q, "add").tolist() == [11, 22]
    w, other = np.eye(8, dtype=np.float32), np.full((8, 8), 2, np.float32)
    twice, pair = dj.pack(w), (dj.pack(w), dj.pack(other))
    for a, b in [(twice, twice)] * 2 + [pair] * 2:
        assert np.array_equal(dj.matmul(a, b), np.asarray(a) @ np.asarray(b))


def test_statistics_follow_an_out_that_holds_packed_scales():
    x, scale = normal(4, 8), dj.pack(np.float32([[0.5]]))
    out = dj.Quantized(np.zeros(x.shape, np.int8), scale)
    for _ in range(3):
        _, mean, variance = dj.layer_norm(x, out=out, return_stats=True)
        assert np.allclose([mean, variance], [x.mean(1), x.var(1)], atol=1e-6)
    assert np.asarray(scale).tolist() == [[0.5]]


def test_a_layout_that_rounds_leaves_the_snapshot():
    w = np.full((16, 16, 3, 3), 2**24 + 1, np.int32)
    packed = dj.pack(w)
    dj.conv(normal(1, 16, 4, 4), packed)
    assert np.array_equal(np.asarray(packed), w)


@pytest.mark.parametrize("rows", [0, 3, 2000])
def test_a_warm_call_makes_every_result_afresh(rows):
    x = np.arange(rows * 5, dtype=np.float32).reshape(rows, 5)
    out, references = np.empty_like(x), sys.getrefcount(x.dtype)
    calls = [dj.layer_norm(x, return_stats=True, out=place) for place in (None, None, out, out)]
    assert [y is out for y, _, _ in calls] == [False, False, True, True]
    for y, mean, variance in calls:
        assert y.flags.writeable and y.flags.c_contiguous and y.shape == x.shape
        assert np.array_equal(mean, x[:, 2]) and np.array_equal(variance, np.full(rows, 2))
    assert not any(np.shares_memory(calls[0][i], calls[1][i]) for i in range(3))
    assert rows < 2000 or calls[1][0].ctypes.data % 64 == 0
    for _ in range(1000):
        dj.layer_norm(x, return_stats=True)
    assert abs(sys.getrefcount(x.dtype) - references) < 100


def test_a_stream_on_the_cpu_keeps_calls_native():
    dj.reorder(normal(3))
    native = router.call
    with dj.Stream():
        assert router.call is native
