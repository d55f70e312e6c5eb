"""matmul, gemm, inner_product and pack."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import SIZES, broadcastable, layouts, normal, operands, shapes, transposed, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.kernels import planned

import dnnjit as dj
from dnnjit.backends.cpu.contraction.gemm import Gemm
from dnnjit.machine import host
from dnnjit.machine.model import MachineModel

sizes = st.sampled_from([*SIZES, 0, 130])
LARGE = [521, 1024, 1601, 2311], [64, 131, 256, 263], SIZES  # one of each, in any order


def terms_differ(a, b):
    """The tolerance is for roundings that mostly cancel. Those of a sum of equal terms all go one way."""
    return a.shape[-1] <= 16 or a.strides[-1] or b.strides[-2]


@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
def test_both_operands_broadcast_along_k(isa, real, weights):
    column, row = np.arange(17, dtype=real)[:, None], np.arange(131, dtype=real)
    got = dj.matmul(np.broadcast_to(column, (17, 263)), weights(np.broadcast_to(row, (263, 131))))
    assert np.array_equal(got, 263 * column * row)


@settings(max_examples=50)
@given(data=st.data(), m=sizes, k=sizes, n=sizes, batch=st.just(()) | shapes(1, 10, most=12))
def test_matmul(isa, real, data, m, k, n, batch):
    a = data.draw(operands((*batch, m, k), real))
    b = data.draw(operands((*data.draw(broadcastable(batch)), k, n), real))
    assume(terms_differ(a, b))
    bias = data.draw(st.none() | broadcastable((*batch, m, n)).flatmap(lambda shape: operands(shape, real)))
    weights, layout = dj.pack(b) if data.draw(st.booleans()) else b, data.draw(layouts(a.ndim, output=True))
    got = written(lambda out: dj.matmul(a, weights, bias, out=out), (*batch, m, n), real, layout)
    assert_close(got, *oracles.matmul(a, b, bias))


@pytest.mark.parametrize(
    ("a", "b"),
    [((67,), (67,)), ((67,), (67, 33)), ((33, 67), (67,)), ((9,), (2, 9, 5)), ((2, 5, 9), (9,)), ((5, 9), (3, 9, 7)),
     ((2, 1, 5, 9), (3, 9, 7))],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
def test_vectors_and_broadcast_batches(isa, a, b, weights):
    a, b = normal(*a), normal(*b, seed=1)
    assert_close(dj.matmul(a, weights(b)), *oracles.matmul(a, b))


def is_dots(spec):
    return spec.k_rest is not None


# (M, K, N), how A and B are given, and what the last product kernel must be for the case to earn its name.
PATHS = {
    "b in place": ((50, 40, 48), "plain", "plain", lambda s: not (s.packs_b or s.panel or is_dots(s))),
    "k blocks, packed": ((67, 4601, 131), "plain", "packed", lambda s: s.panel and s.kc),
    "k blocks, staged": ((67, 4701, 131), "plain", "plain", lambda s: s.packs_b and s.kc),
    "staged from columns": ((263, 131, 257), "plain", "transposed", lambda s: s.packs_b),
    "dots": ((2, 1031, 301), "plain", "transposed", is_dots),
    "streamed": ((2, 521, 1031), "plain", "plain", lambda s: s.kc and not (s.packs_b or s.panel)),
    "flipped onto packed a": ((131, 97, 3), "packed", "plain", lambda s: s.panel),
    "flipped": ((263, 67, 2), "transposed", "plain", lambda s: s.rows.height == 2),
    "one row, packed": ((1, 769, 1031), "plain", "packed", lambda s: s.panel and s.rows.height == 1),
    "prefetched a": ((1031, 131, 67), "plain", "packed", lambda s: "a_run" in s.prefetches),
    "prefetched b": ((17, 389, 521), "plain", "packed", lambda s: "b" in s.prefetches),
    "b as a panel": ((67, 131, 1031), "plain", "plain", lambda s: "b_rows" in s.prefetches),
    "copied a": ((131, 263, 259), "transposed", "packed", lambda s: s.a.strides[-1] == s.compute_type.size),
    "split k": ((5, 13001, 7), "plain", "plain", lambda s: s.batch),
    "split k, packed": ((5, 13001, 19), "plain", "packed", lambda s: s.batch and s.panel),
}


@pytest.mark.parametrize("name", PATHS)
def test_each_path_is_right_and_independent_of_threads(isa, real, name, monkeypatch):
    (m, k, n), *kinds, is_reached = PATHS[name]
    target = replace(isa, model=MachineModel())  # so that a shape takes the same path on every machine
    monkeypatch.setattr(host, "target", lambda _: target)
    plain = [
        normal(*shape, dtype=real, **{"layout": transposed(2)} if kind == "transposed" else {})
        for shape, kind in zip([(m, k), (k, n)], kinds)
    ]
    a, b = (dj.pack(x) if kind == "packed" else x for x, kind in zip(plain, kinds))
    bias = normal(n, dtype=real)
    specs = planned(lambda: dj.matmul(a, b, bias), target)
    assert any(isinstance(spec, Gemm) and is_reached(spec) for spec in specs)
    got = same_on_any_threads(lambda: written(lambda out: dj.matmul(a, b, bias, out=out), (m, n), real))
    assert_close(got, *oracles.matmul(*plain, bias))


@settings(max_examples=10)
@given(data=st.data(), m=sizes, k=sizes, n=sizes, trans_a=st.booleans(), trans_b=st.booleans())
def test_gemm(isa, real, data, m, k, n, trans_a, trans_b):
    alpha, beta = (data.draw(st.sampled_from([-0.75, 1, 0])) for _ in range(2))
    a, b, c = (data.draw(operands(shape, real)) for shape in [(m, k), (k, n), (m, n)])
    options = {"alpha": alpha, "beta": beta, "trans_a": trans_a, "trans_b": trans_b}
    got = dj.gemm(a.T if trans_a else a, b.T if trans_b else b, c, **options)
    assert_close(got, *oracles.matmul(alpha * wide(a), b, beta * wide(c)))


@settings(max_examples=10)
@given(data=st.data(), rows=sizes, outputs=sizes, inner=shapes(1, 4, most=300), packed=st.booleans())
def test_inner_product(isa, real, data, rows, outputs, inner, packed):
    x, w, bias = (data.draw(operands(shape, real)) for shape in [(rows, *inner), (outputs, *inner), (outputs,)])
    depth = np.prod(inner)
    want = oracles.matmul(x.reshape(rows, depth), w.reshape(outputs, depth).T, bias)
    assert_close(dj.inner_product(x, dj.pack(w) if packed else w, bias), *want)


@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
def test_nan_and_infinity_stay_in_their_rows_and_columns(isa, weights):
    a, b = normal(13, 19), normal(19, 35)
    a[3, 18], a[12, 0], b[18, 34], b[0, 0] = np.nan, np.inf, -np.inf, np.nan
    assert_close(dj.matmul(a, weights(b)), *oracles.matmul(a, b))


def test_pack_is_a_snapshot_and_a_plain_array_is_not():
    x, w = normal(5, 16), normal(16, 32)
    packed, before = dj.pack(w), w.copy()
    dj.matmul(x, w)
    w *= 2
    assert_close(dj.matmul(x, packed), *oracles.matmul(x, before))
    assert_close(dj.matmul(x, w), *oracles.matmul(x, w))


def test_used_weights_hold_one_copy_and_give_their_values_back(isa):
    w = normal(67, 128)
    packed = dj.pack(w)
    for rows in (1, 5, 40):
        dj.matmul(normal(rows, 67), packed)
    assert packed.nbytes == w.nbytes
    assert_equal(packed, w)
    assert_equal(pickle.loads(pickle.dumps(packed)), w)


def test_the_same_weights_serve_every_use_and_instruction_set():
    x, w = normal(35, 35), normal(35, 35, seed=1)
    packed = dj.pack(w)
    for level in host.levels() * 2:
        with dj.config(max_isa=level.name):
            assert_close(dj.matmul(x, packed), *oracles.matmul(x, w))
            assert_close(dj.inner_product(x, packed), *oracles.matmul(x, w.T))
            assert_close(dj.matmul(packed, packed), *oracles.matmul(w, w))
            assert_equal(dj.binary(x, packed, "add"), x + w)


@settings(max_examples=15)
@given(data=st.data(), extents=st.tuples(*map(st.sampled_from, LARGE)).flatmap(st.permutations))
def test_large_products_in_any_layout(isa, real, data, extents):
    m, k, n = extents
    plain = data.draw(operands((m, k), real)), data.draw(operands((k, n), real))
    assume(terms_differ(*plain))
    a, b = (data.draw(st.sampled_from([np.asarray, np.asarray, dj.pack]))(x) for x in plain)
    layout = data.draw(layouts(2, output=True))
    got = same_on_any_threads(lambda: written(lambda out: dj.matmul(a, b, out=out), (m, n), real, layout))
    assert_close(got, *oracles.matmul(*plain))
