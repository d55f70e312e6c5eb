"""`compile` as a user meets it: what is traced and when, arguments and results, state, and errors."""

import gc
import math
import pickle
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from support.arrays import guarded
from support.checks import assert_close, assert_equal
from support.processes import run_python

import dnnjit as dj
from dnnjit.frontends.eager import dispatch


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_it_traces_once_for_each_signature_and_then_plans_nothing(monkeypatch):
    seen = []
    graph = dj.compile(lambda x, factor: seen.append((x.shape, x.dtype, factor)) or x * factor)
    calls = [(counting(2, 3), 2), (counting(3, 2).T, 2), (counting(4), 2), (counting(4), 0.0), (counting(4), -0.0)]
    for x, factor in calls * 2:
        assert graph(x, factor).tobytes() == (x * factor).tobytes()
    assert len(seen) == len(calls) and seen[0] == ((2, 3), np.float32, 2)
    monkeypatch.setattr(dispatch, "_plan", None)
    assert_equal(graph(counting(4) + 1, 2), [2, 4, 6, 8])


VIEWS = [
    lambda x: x.reshape(-1),
    lambda x: x.reshape(4, 1, 15).T,
    lambda x: x.transpose(2, 0, 1).reshape(5, 2, 6),
    lambda x: x.swapaxes(0, -1).reshape(20, 3),
    lambda x: x[::-1, 1:3, ::2].reshape(3, 6),
    lambda x: x[..., None, -1].mT,
    lambda x: x[1, None, ..., 4:0:-3],
    lambda x: x[2, 3, 4:].squeeze(),
    lambda x: x[:, :0].reshape(0, 7),
    lambda x: x[:, 9:2],
    lambda x: list(x)[1],
]


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_numpys(view):
    x = guarded(counting(3, 4, 5))
    direct, of_a_result, computed = dj.compile(lambda x: (view(x), view(x + 1), view(x) * 2))(x)
    for got, want in ((direct, view(x)), (of_a_result, view(x + 1)), (computed, view(x) * 2)):
        assert_equal(got, want)
    assert not np.shares_memory(direct, x)


def test_operators_are_numpys():
    def function(a, b):
        return a + b, 2 - a, a * b, 1 / b, a**2, -a, abs(a), a < b, a >= 0, a == b, a != b, np.minimum(a, b), b @ a.T

    a, b = np.float32([[1, -2, 4]]), np.float32([[1, 8, -0.5], [2, 2, 4]])
    for got, want in zip(dj.compile(function)(a, b), function(a, b), strict=True):
        assert got.dtype == want.dtype
        assert_equal(got, want)
    assert_equal(dj.compile(lambda x: x / 2)(np.int32([1, 3])), [0.5, 1.5])


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass(frozen=True)
class Box:
    content: Any
    label: str


def test_containers_go_in_and_come_out():
    def function(pair, *, options):
        y = pair.first + options["box"].content[0]
        return OrderedDict(y=Pair(y, y), box=Box([pair.second, None, 1.5], options["box"].label), flipped=y[::-1])

    graph, x = dj.compile(function), counting(3)
    for label in "aab":
        result = graph(Pair(x + 1, x), options={"box": Box([x], label)})
        assert type(result) is OrderedDict and list(result) == ["y", "box", "flipped"]
        assert result["y"].first is result["y"].second and result["box"].content[0] is x
        assert result["box"].content[1:] == [None, 1.5] and result["box"].label == label
        assert_equal(result["y"].first, [1, 3, 5])
        assert_equal(result["flipped"], [5, 3, 1])


def test_a_quantized_goes_in_and_comes_out():
    graph = dj.compile(lambda q: dj.quantize(dj.dequantize(q) * 2, "s8"))
    assert_equal(dj.dequantize(graph(dj.Quantized(np.int8([127, -3]), np.float32([0.5])))), [127, -3])


def test_captured_arrays_are_read_live_and_packed_ones_are_not():
    w = np.float32([[1], [10]])
    packed = dj.pack(w)
    graph = dj.compile(lambda x: dj.concat([x @ dj.eltwise(w, "square"), x @ packed, x @ w[::-1]]))
    assert_equal(graph(np.float32([1, 2])), [201, 21, 12])
    w += 1
    assert_equal(graph(np.float32([1, 2])), [246, 21, 15])


def test_state_is_written_in_place():
    cache, position = np.zeros((3, 2), np.float32), np.zeros(1, np.int32)

    @dj.compile
    def step(x):
        dj.scatter(x, position, out=cache)
        np.add(position, 1, out=dj.traced(position))
        return dj.reduce(cache[:, 1], "sum")  # another view of what was just written

    assert [step(np.float32([[0, n]])).item() for n in (1, 10, 100)] == [1, 11, 111]
    with pytest.raises(dj.InvalidArguments, match="step: an index lies outside"):
        step(np.float32([[0, 7]]))
    assert position == 3


def test_a_bad_index_among_the_arguments_is_refused_before_anything_is_written():
    def function(count, table, index):
        count += 1
        return dj.gather(table, index), dj.gather(table, index + 1)

    graph, count = dj.compile(function), np.zeros(1, np.float32)
    assert_equal(np.stack(graph(count, counting(3), np.int32([1]))), [[1], [2]])
    with pytest.raises(dj.InvalidArguments, match="outside"):
        graph(count, counting(3), np.int32([3]))
    assert count == 1
    with pytest.raises(dj.InvalidArguments, match="outside"):  # only the computed index is bad
        graph(count, counting(3), np.int32([2]))
    assert count == 1


def test_one_graph_serves_arguments_that_overlap_and_those_that_do_not():
    def function(a, b):
        before = b * 2
        a += b
        return before + b

    graph = dj.compile(function)
    for start in (8, 0, 1, 8, 3, 0) * 2:
        got, want = counting(16), counting(16)
        assert_equal(graph(got[1:9], got[start : start + 8]), function(want[1:9], want[start : start + 8]))
        assert_equal(got, want)


def test_further_results_survive_a_copy_for_overlap():
    def function(x):
        return dj.layer_norm(x, return_stats=True, out=x[::-1])

    for got, want in zip(dj.compile(function)(normal(4, 9)), function(normal(4, 9)), strict=True):
        assert_equal(got, want)


def test_graphs_primitives_and_gradients_nest():
    w = normal(4, 4)
    inner, primitive = dj.compile(lambda x: x + 1), dj.plan(dj.matmul, dj.Desc((None, 4), "f32"), w)

    def function(x):
        y, back = dj.vjp(dj.eltwise, primitive(inner(x)), "tanh")
        return back(y)[0]

    graph = dj.compile(function)
    y = np.tanh((normal(3, 4).astype(np.float64) + 1) @ w)
    assert_close(graph(normal(3, 4)), y * (1 - y * y), 4)


def test_blocked_and_sparse_operands():
    x, sparse = normal(2, 5, 3, 3), dj.Sparse.csr(np.float32([2, 3]), np.int32([1, 0]), np.int32([0, 1, 2]), (2, 2))
    blocked = dj.compile(lambda x: dj.reorder(dj.eltwise(dj.reorder(x, "nChw8c"), "abs"), "nChw16c"))(x)
    assert_equal(np.asarray(blocked), abs(x))
    assert_equal(dj.compile(lambda m, x: dj.binary(m, x, "add"))(blocked, x), abs(x) + x)
    assert_equal(dj.compile(lambda x: dj.matmul(sparse, x) + 1)(np.float32([1, 10])), [21, 4])


def test_the_users_scratchpad_holds_the_temporaries():
    graph, x = dj.compile(lambda x: x @ x @ x @ x @ x @ x), normal(32, 32)
    size = graph.scratchpad_size(x)
    assert 2 * x.nbytes <= size < 4 * x.nbytes  # four temporaries take turns in two places
    scratchpad = guarded(np.zeros(size, np.uint8))
    for _ in range(2):
        assert_equal(graph(x, scratchpad=scratchpad), graph(x))
    assert scratchpad.any()
    for bad, message in ((scratchpad[1:], "needs"), (scratchpad[::2], "contiguous"), (x, "overlaps"), (3, "an array")):
        with pytest.raises(dj.InvalidArguments, match=message):
            graph(x, scratchpad=bad)


def doubled(x):
    return x * 2


def test_it_pickles_as_its_function():
    graph = dj.compile(doubled)
    graph(counting(2))
    assert_equal(pickle.loads(pickle.dumps(graph))(counting(3)), [0, 2, 4])


def test_tensors_give_tensors_and_learn_of_writes():
    torch = pytest.importorskip("torch")
    w = torch.ones(3)
    graph, x = dj.compile(lambda x: dj.binary(x, w, "add", out=x) * 2), torch.zeros(3)
    assert [graph(x).tolist() for _ in range(2)] == [[2] * 3, [4] * 3] and x._version == 2
    w.data = torch.full((3,), 10.0)
    assert graph(x).tolist() == [24] * 3
    w.resize_(50)
    with pytest.raises(dj.InvalidArguments, match="captured array had shape"):
        graph(x)
    with pytest.raises(dj.InvalidArguments, match="records gradients"):
        graph(torch.zeros(3, requires_grad=True))


def test_more_arrays_than_the_native_walk_takes():
    graph, arrays = dj.compile(lambda arrays: arrays[0] + arrays[-1]), list(counting(1100, 1))
    assert [graph(arrays).item(), graph(arrays[::-1]).item(), graph([*arrays[1:], arrays[1]]).item()] == [1099, 1099, 2]


def test_another_threads_calls_run_while_one_traces():
    found = []

    def function(x):
        thread = threading.Thread(target=lambda: found.append(dj.binary(counting(2), 1, "add")))
        thread.start()
        thread.join()
        return x + found[0]

    assert_equal(dj.compile(function)(counting(2)), [1, 3])
    assert type(found[0]) is np.ndarray


def test_a_dead_graph_frees_its_weights():
    def run():
        packed = dj.pack(normal(8, 8))
        dj.compile(lambda x: x @ packed)(normal(2, 8))
        return weakref.ref(packed)

    alive = run()
    gc.collect()
    assert alive() is None


def leaked():
    kept = []
    dj.compile(lambda x: kept.append(x))(counting(2))
    return kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branch"),
        (lambda x: float(x[0, 0]), "no data"),
        (lambda x: np.zeros((2, 3)).__setitem__(..., x), "no data"),
        (lambda x: x[: x[0, 0]], "no data"),
        (lambda x: x[x], "dj.gather"),
        (lambda x: x[2], "outside an axis of 2"),
        (lambda x: x[0, 0, 0], "names 3 axes"),
        (lambda x: x[::0], "not valid"),
        (lambda x: x.reshape(4, -1), "cannot become"),
        (lambda x: x.transpose(0, 0), "once"),
        (lambda x: x.squeeze(0), "size 1"),
        (lambda x: x.broadcast_to(3, 3), "does not broadcast"),
        (lambda x: x @ x, "matmul: a .* columns"),
        (lambda x: dj.eltwise(x, "relu", out=x[:1].broadcast_to(2, 3)), "share memory"),
        (lambda x: dj.eltwise(x, "relu", out=np.broadcast_to(counting(2, 3), (2, 3))), "read-only"),
        (lambda x: dj.eltwise(x, "relu", out=dj.pack(counting(2, 3))), "writeable"),
    ],
)
def test_mistakes_are_explained_and_leave_later_calls_alone(function, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.compile(function)(counting(2, 3))
    assert_equal(dj.binary(counting(2), 1, "add"), [1, 2])


def test_other_mistakes():
    stale = leaked()
    with pytest.raises(dj.InvalidArguments, match="outlived"):
        dj.compile(lambda x: x + stale)(counting(2))
    with pytest.raises(dj.InvalidArguments, match="Tracer"):
        stale + 1
    with pytest.raises(dj.InvalidArguments, match="hashable"):
        dj.compile(lambda x, names: x)(counting(2), {"a"})
    with pytest.raises(dj.InvalidArguments, match="use a function"):
        dj.compile(3)
    with pytest.raises(dj.Unimplemented, match="arctan"):
        dj.compile(np.arctan)(counting(2))


def test_it_prints_draws_and_profiles_its_steps():
    w = dj.pack(normal(8, 8))

    def block(x):
        return dj.layer_norm(x + x @ w)

    graph, x = dj.compile(block), normal(4, 8)
    assert str(graph) == "Graph(block)"
    title, product, norm = graph.explain(x).splitlines()
    assert title == "block: 3 operations in 2 steps" and str(graph) == graph.explain(x)
    assert "matmul + binary" in product and product.endswith("t0 <- arg0, const0") and norm.endswith("result0 <- t0")
    assert all(edge in graph.dot(x) for edge in ("arg0 -> step0", "step0 -> step1", "step1 -> final_result0"))
    assert graph.profile(x, repeats=2).count(" ms ") == 2


def test_identical_layers_share_kernels_and_new_token_counts_compile_next_to_nothing():
    width, layers = 64, []
    for n in range(3):
        weights = [normal(width, 3 * width), normal(width, width), normal(width, 96), normal(96, width)]
        layers.append([dj.pack(np.roll(w, n) / 8) for w in weights])

    def encoder(x, present, count):
        mask = dj.binary(present, 0, "gt", out_dtype="bool")
        for qkv, projection, up, down in layers[:count]:
            q, k, v = dj.matmul(x, qkv).reshape(len(x), 3, 2, -1).transpose(1, 2, 0, 3)
            x = dj.layer_norm(x + dj.matmul(dj.attention(q, k, v, mask).swapaxes(0, 1).reshape(x.shape), projection))
            x = dj.layer_norm(x + dj.matmul(dj.eltwise(dj.matmul(x, up), "gelu_erf"), down))
        return x

    def arguments(tokens):
        return normal(tokens, width), np.float32(np.arange(tokens) % 7 != 3)

    dj.compile(encoder)(*arguments(20), 1)
    before, graph = dj.cache_info().compiles, dj.compile(encoder)
    graph(*arguments(20), 3)
    assert dj.cache_info().compiles == before
    results = {tokens: graph(*arguments(tokens), 3) for tokens in range(3, 303, 3)}
    assert dj.cache_info().compiles - before <= 10
    for tokens in (3, 6, 21, 300):  # kernels that serve any size add in the same order
        assert_equal(results[tokens], dj.compile(encoder)(*arguments(tokens), 3))
        assert_close(results[tokens], encoder(*(a.astype(np.float64) for a in arguments(tokens)), 3), 20)


WARM_START = """
    from dnnjit.compiler import kernels
    from dnnjit.compiler import names
    traced, trace = [], kernels.trace
    kernels.trace = lambda *arguments: traced.append(1) or trace(*arguments)
    names._PACKAGE, kernels._LOADED = names.Path(os.environ["SOURCES"]), float(os.environ["LOADED"])
    x, w = np.ones((5, 9), np.float32), dj.pack(np.ones((9, 9), np.float32))
    assert (dj.compile(lambda x: dj.softmax(x @ w) * 9 + dj.eltwise(x, os.environ["F"]))(x).round() == 2).all()
    print(len(traced))
"""


def test_a_warm_start_writes_no_ir_until_the_sources_change(tmp_path):
    (source := tmp_path / "module.py").write_text("")

    def traced(function="abs", loaded=math.inf):
        return int(run_python(WARM_START, DNNJIT_CACHE_DIR=tmp_path, SOURCES=tmp_path, F=function, LOADED=loaded))

    cold = traced()
    assert (cold > 0, traced(), traced("square"), traced(loaded=0)) == (True, 0, 1, cold)
    source.write_text("changed = True")
    assert traced() == cold
