"""The batch-reduce product and the transform, against NumPy."""

import doctest
import threading
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.arrays import guarded, wide
from support.checks import assert_equal

import dnnjit as dj
from dnnjit import cli, ukernel
from dnnjit.ukernel import Brgemm, Transform

UNWRITTEN = 77


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(0 if dtype is np.uint8 else -4, 5, shape).astype(dtype)


def pairs(a, b, order):
    return np.array([(i * a[0].nbytes, j * b[0].nbytes) for i, j in order], np.int64)


def summed(a, b, order):
    return sum(a[i].astype(np.float64) @ b[j].astype(np.float64) for i, j in order)


def test_the_examples_in_docstrings_are_right():
    failed, attempted = doctest.testmod(ukernel)
    assert attempted and not failed


@pytest.mark.parametrize("isa", ["all", "sse41"])
@pytest.mark.parametrize(("m", "n", "k", "add_c"), [(1, 1, 1, False), (13, 35, 9, True), (32, 64, 16, False)])
def test_leading_dimensions_and_offsets_place_the_matrices(isa, m, n, k, add_c):
    a, b, c, order = whole(3, m, k + 2), whole(2, k, n + 1), whole(m, n + 3), [(2, 0), (0, 1), (2, 1)]
    expected = c.copy()
    expected[:, :n] = summed(a[..., :k], b[..., :n], order) + add_c * c[:, :n]
    with dj.config(max_isa=isa):
        kernel = Brgemm(m, n, k, 3, lda=k + 2, ldb=n + 1, ldc=n + 3, add_c=add_c)
        assert kernel.execute(a, b, pairs(a, b, order), c) is c
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("a_type", "b_type", "c_type"),
    [(np.uint8, np.int8, np.int32), (ml_dtypes.bfloat16, np.float16, np.float32), (np.float64,) * 3],
)
def test_c_has_the_type_of_the_sums(a_type, b_type, c_type):
    a, b, order = whole(2, 5, 7, dtype=a_type), whole(2, 7, 19, dtype=b_type), [(0, 1), (1, 0)]
    kernel = Brgemm(5, 19, 7, 2, a_dtype=a_type, b_dtype=b_type)
    c = kernel.execute(a, b, pairs(a, b, order), np.empty((5, 19), c_type))
    np.testing.assert_array_equal(c, summed(a, b, order))


def test_scales_and_post_ops_go_into_a_block_of_d_and_leave_c_alone():
    a, b, c, bias, scale = whole(1, 4, 6), whole(1, 6, 20), whole(4, 20), whole(20), whole(1, 20)[0]
    wide = np.full((6, 32), UNWRITTEN, np.float16)
    expected = wide.copy()
    kernel = Brgemm(4, 20, 6, ldd=32, d_dtype="f16", add_c=True, post_ops=[("add", bias), "relu"])
    for post_ops, added in ((None, bias), ([("add", -bias), "relu"], -bias)):
        kernel.execute(a, b, [(0, 0)], c, wide[1:5, 3:23], a_scale=0.5, b_scale=scale, d_scale=2, post_ops=post_ops)
        expected[1:5, 3:23] = np.maximum((a[0] @ b[0] + whole(4, 20)) * 0.5 * scale + added, 0) / 2
        np.testing.assert_array_equal(wide, expected)
    np.testing.assert_array_equal(c, whole(4, 20))


def test_d_may_be_c_and_c_may_be_a():
    a, b, c = whole(20, 20), whole(1, 20, 20)[0], whole(2, 20, 20)[1]
    kernel, expected = Brgemm(20, 20, 20, add_c=True, post_ops=["relu"]), np.maximum(a @ b + c, 0)
    np.testing.assert_array_equal(kernel.execute(a, b, [(0, 0)], c, c), expected)
    expected = a @ b + a
    np.testing.assert_array_equal(kernel.execute(a, b, [(0, 0)], a), expected)


def test_after_generate_new_offsets_and_buffers_compile_nothing():
    kernel, a, b, c = Brgemm(7, 24, 11, 2), whole(3, 7, 11), whole(4, 11, 24), np.empty((7, 24), np.float32)
    assert kernel.finalize() and kernel.scratchpad_size == 0 and kernel.b_pack_type("bf16", "bf16") == "no_trans"
    kernel.generate()
    before, offsets = dj.cache_info(), np.empty((2, 2), np.int64)
    for order in ([(0, 0), (1, 1)], [(2, 3), (0, 2)]):
        offsets[...] = pairs(a, b, order)
        np.testing.assert_array_equal(kernel.execute(a, b, offsets, c), summed(a, b, order))
    assert replace(dj.cache_info(), plans=before.plans) == before


@pytest.mark.parametrize("pair", [(-4, 0), (0, -4), (28, 0), (0, 52), (2, 0), (2**63 - 4, 0), (0, -(2**63))])
def test_an_offset_outside_its_buffer_writes_nothing(pair):
    kernel, a, b, c = Brgemm(2, 4, 3, 3), whole(2, 2, 3), whole(2, 3, 4), np.full((2, 4), UNWRITTEN, np.float32)
    for _ in range(2):  # the second call does not pass through the planner
        with pytest.raises(dj.InvalidArguments, match=r"brgemm: a pair of offsets does not place 2 x 3 .*\(24, 48\)"):
            kernel.execute(a, b, np.array([(0, 0), pair, pair]), c)
    assert (c == UNWRITTEN).all()
    np.testing.assert_array_equal(kernel.execute(a, b, np.array([(24, 48)] * 3), c), 3 * a[1] @ b[1])


def test_a_graph_refuses_a_bad_offset_too():
    kernel, a, c = Brgemm(2, 2, 2, 1), whole(2, 2), np.full((2, 2), UNWRITTEN, np.float32)
    graph = dj.compile(kernel.execute)
    with pytest.raises(dj.InvalidArguments, match="offsets"):
        graph(a, a, np.int64([(4, 0)]), c)
    assert (c == UNWRITTEN).all()
    graph(a, a, np.int64([(0, 0)]), c)
    np.testing.assert_array_equal(c, a @ a)


def test_one_threads_bad_offsets_do_not_reach_another():
    kernel, a, refusals = Brgemm(64, 64, 64, 4), whole(64, 64), {}

    def work(offset):
        c, refusals[offset] = np.empty_like(a), 0
        for _ in range(200):
            try:
                kernel.execute(a, a, np.full((4, 2), offset), c)
            except dj.InvalidArguments:
                refusals[offset] += 1

    threads = [threading.Thread(target=work, args=(offset,)) for offset in (0, 4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert refusals == {0: 0, 4: 200}


def execute(**changes):
    given = {"a": whole(2, 3), "b": whole(3, 4), "offsets": [(0, 0)], "c": whole(2, 4)}
    return Brgemm(2, 4, 3).execute(**given | changes)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Brgemm(0, 1, 1), "brgemm: m is 0"),
        (lambda: Brgemm(2, 4, 3, lda=2), "brgemm: lda is 2; use 3 or more"),
        (lambda: Brgemm(2, 4, 3, a_dtype="s64"), "brgemm: a_dtype is s64"),
        (lambda: execute(a=whole(5)), "brgemm: a has 5 elements"),
        (lambda: execute(a=whole(3, 2).T), "brgemm: a has byte strides"),
        (lambda: execute(b=dj.pack(whole(3, 4))), "brgemm: b is packed"),
        (lambda: execute(c=whole(7)), "brgemm: c has 7 elements"),
        (lambda: execute(c=None), "brgemm: c is None"),
        (lambda: execute(c=np.zeros(8)), "brgemm: c has type f64"),
        (lambda: execute(offsets=[(0, 0)] * 2), "brgemm: offsets is an array of shape"),
        (lambda: execute(offsets=[(0.5, 0)]), "brgemm: offsets is not a list of pairs"),
        (lambda: execute(a_scale=2), "brgemm: scales and post-ops apply on the way to D"),
        (lambda: Transform(2, 2, out_ld=20), "transform: out_ld is 20"),
        (lambda: Transform(2, 2, "pack32"), "transform: in_pack_type"),
        (lambda: Transform(2, 2).execute(whole(2, 2), whole(127)), "transform: out has 127 elements"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        attempt()


@pytest.mark.parametrize(("pack_type", "n"), [("no_trans", 37), ("trans", 37), ("trans", 32), ("no_trans", 3)])
def test_transform_fills_panels_and_pads_them_with_zeros(pack_type, n):
    b = whole(5, n)
    stored = np.ascontiguousarray(np.pad(b.T if pack_type == "trans" else b, ((0, 0), (0, 2)), constant_values=9))
    transform = Transform(5, n, pack_type, in_ld=stored.shape[1], out_ld=16, out_dtype="f16")
    transform.generate()
    expected = np.pad(b, ((0, 0), (0, -n % 16))).reshape(5, -1, 16).swapaxes(0, 1)
    np.testing.assert_array_equal(transform.execute(stored, np.full(expected.shape, np.nan, np.float16)), expected)


def test_the_bench_driver_agrees_with_its_oracle(capsys):
    flags = "--bs=3 --beta=0,1 --ld=20:96:96 --attr-post-ops=,sum:2 --attr-scales=,src:common:0.5+wei:per_oc"
    assert cli.main(["bench", "--jobs=1", "--brgemm", *flags.split(), "13x16:16x35"]) == 0
    assert "tests:8 passed:8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("of_a", "of_b"), [(128, None), (None, np.int8([[3] * 18 + [-7]])), (np.int32([[200]] * 7), -2)]
)
def test_zero_points_alpha_and_beta(isa, of_a, of_b):
    random = np.random.default_rng(0)
    a, b = (
        guarded(random.integers(0, 256, (3, 7, 33), np.uint8)),
        guarded(random.integers(-128, 128, (3, 33, 19), np.int8)),
    )
    c, offsets = random.integers(-99, 99, (7, 19), np.int32), [(i * a[0].nbytes, i * b[0].nbytes) for i in (2, 0, 1)]
    sums = ((wide(a) - (0 if of_a is None else of_a)) @ (wide(b) - (0 if of_b is None else of_b))).sum(0)
    kernel = Brgemm(7, 19, 33, 3, a_dtype="u8", b_dtype="s8", alpha=2, beta=-3)
    d = kernel.execute(a, b, offsets, c, c.copy(), a_zero_point=of_a, b_zero_point=of_b, d_zero_point=5)
    assert_equal(d, 2 * sums - 3 * c + 5)
    with pytest.raises(dj.InvalidArguments, match="a pair of offsets"):
        kernel.execute(a, b, [(0, 0), (10**6, 10**6), (0, 0)], c, a_zero_point=of_a, b_zero_point=of_b)
