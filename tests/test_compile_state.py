"""What a graph reads afresh, what it lets go of, what it rounds, and what it leaves alone when it refuses."""

import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.checks import assert_equal

import dnnjit as dj


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


@dj.compile
def doubled(x):
    return x * 2


def test_a_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_a_decorated_method_gets_its_object():
    class Layer:
        w = whole(4)

        @dj.compile
        def forward(self, x):
            return x + self.w

    assert_equal(Layer().forward(Layer.w), 2 * Layer.w)


def test_an_inner_graph_reads_and_writes_captured_arguments_on_each_call():
    w, count, x = whole(4), np.zeros(4, np.float32), whole(4, seed=1)
    bump = dj.compile(lambda counter: counter.__iadd__(1))
    graph = dj.compile(lambda x: (bump(count), x + doubled(w))[1])
    graph(x)
    w += 1
    assert_equal(graph(x), x + 2 * w)
    assert count.tolist() == [2] * 4


def test_a_trace_inside_another_leaves_it_recording():
    graph = dj.compile(lambda x: (doubled.steps(whole(5)), x + 1)[1])
    assert_equal(graph(whole(4)), whole(4) + 1)


@pytest.mark.parametrize("layout", ["ab", "aB4b"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_memory_is_read_through_its_present_buffer(layout, captured):
    memory, other = (dj.Memory(dj.Desc((2, 6), "f32", layout)) for _ in range(2))
    dj.reorder(whole(2, 6), out=other)
    graph = dj.compile(lambda m=memory: dj.binary(m, 1.0, "add"))
    arguments = () if captured else (memory,)
    assert_equal(np.asarray(graph(*arguments)), np.ones((2, 6), np.float32))
    memory.buffer = other.buffer
    assert_equal(np.asarray(graph(*arguments)), whole(2, 6) + 1)


@pytest.mark.parametrize("layout", ["ab", "aB4b"])
def test_memories_of_one_layout_share_a_trace(layout):
    descs = []
    graph = dj.compile(lambda x, out: (descs.append(out.desc), dj.eltwise(x, "abs", out=out))[1])
    for seed in range(3):
        out = dj.Memory(dj.Desc((2, 6), "f32", layout))
        assert graph(whole(2, 6, seed=seed), out) is out
        assert_equal(np.asarray(out), abs(whole(2, 6, seed=seed)))
    assert descs == [out.desc]


def test_sparse_matrices_of_one_size_share_a_trace():
    traces, b = [], whole(3, 8)
    graph = dj.compile(lambda a, b: (traces.append(a.nnz), dj.matmul(a, b))[1])
    for shift in range(3):
        dense = np.roll(np.diag(np.float32([1, 2, 3])), shift, 1)
        assert_equal(graph(dj.Sparse.packed(dense), b), dense @ b)
    assert traces == [3]


def test_a_packed_argument_is_not_kept_alive():
    graph, x = dj.compile(lambda x, w: x @ (dj.traced(w) * 2) + x @ w), whole(2, 8)
    for seed in range(3):
        w = dj.pack(whole(8, 8, seed=seed))
        assert_equal(graph(x, w), 3 * x @ whole(8, 8, seed=seed))
        assert len(graph._traces) == 1
        reference = weakref.ref(w)
        del w
        gc.collect()
        assert reference() is None
        assert not graph._traces


def test_a_packed_cannot_be_written():
    w = dj.pack(whole(4))
    for function in (lambda x: dj.traced(w).__iadd__(x), lambda x: dj.eltwise(x, "abs", out=w)):
        with pytest.raises(dj.InvalidArguments, match="immutable"):
            dj.compile(function)(whole(4, seed=1))
    assert_equal(np.asarray(w), whole(4))


def test_numpy_zeros_of_either_sign_are_traced_apart():
    graph, x = dj.compile(lambda x, y: x / y), np.ones(1, np.float32)
    assert [graph(x, np.float32(zero))[0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_an_assignment_converts_as_numpy_does():
    def assign(whole_numbers, x):
        whole_numbers[1:] = x

    got = np.zeros(3, np.int32)
    dj.compile(assign)(got, np.float32([2.7, -2.7]))
    assert got.tolist() == [0, 2, -2]


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(np.float32, np.float16), (np.float32, bfloat16), (np.float64, np.float32), (np.float64, np.float16)],
)
@pytest.mark.parametrize("after", ["map", "product"])
def test_a_fused_cast_rounds(wide, narrow, after):
    random = np.random.default_rng(0)
    x = random.standard_normal(500) * 2.0 ** random.integers(-30, 20, 500)
    x = np.concatenate([x, [65519, 65520, -1e30, 3.4e38, np.inf, np.nan, 1e-40, 1 + 2**-8, 1 + 2**-11]]).astype(wide)
    x, one = x[:, None], np.ones((1, 1), wide)
    graph = dj.compile(
        lambda x: (x @ one if after == "product" else np.maximum(x, -np.inf)).astype(narrow).astype(wide)
    )
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(graph(x), x.astype(narrow).astype(wide))


def test_a_computed_index_is_refused_before_any_write():
    state, table, order = np.zeros(4, np.float32), whole(4, 4), np.int32([3, 2, 1, 0, 7])

    @dj.compile
    def step(x, position):
        dj.binary(state, x, "add", out=state)
        return dj.gather(table, dj.gather(order, position + 1)) + state

    x = whole(4)
    for bad in (3, 4):
        with pytest.raises(dj.InvalidArguments, match="ind"):
            step(x, np.int32([bad]))
        assert not state.any()
    assert_equal(step(x, np.int32([0])), table[[2]] + x)


def test_an_index_is_checked_after_the_write_that_makes_it():
    table = whole(4, 4)

    @dj.compile
    def step(position):
        position += 1
        return dj.gather(table, position * 2)

    position = np.int32([-1])
    assert_equal(step(position), table[[0]])
    assert_equal(step(position), table[[2]])
    with pytest.raises(dj.InvalidArguments, match="ind"):
        step(position)


def test_a_profile_checks_indices():
    graph = dj.compile(lambda table, indices: dj.gather(table, indices))
    with pytest.raises(dj.InvalidArguments, match="ind"):
        graph.profile(whole(4, 4), np.int32([4]))


def test_a_traced_function_is_one_partition():
    w, x = whole(8, 4), whole(2, 8)
    graph = dj.compile(lambda x, scale=2: dj.eltwise(x @ w, "relu") * scale)
    expected = np.maximum(x @ w, 0) * 2
    (partition,) = graph.partitions()
    assert partition.is_supported
    compiled = partition.compile([dj.LogicalTensor(0, "f32", (2, 8))])
    assert compiled.query(1).shape == (2, 4)
    assert compiled.inplace_ports == []
    assert_equal(compiled(x), expected)
    graph(x)
    (partition,) = graph.partitions()
    assert repr(partition) == "Partition(matmul 0, eltwise 1, binary 2)"
    assert partition.infer([dj.LogicalTensor(0, "f32", (5, 8))])[0].shape == (5, 4)
    assert_equal(partition.compile()(x), expected)


def test_fmod_of_doubles_is_exact_without_fused_products():
    random = np.random.default_rng(0)
    y = random.uniform(0.5, 2, 2000)
    x = y * 2.0 ** random.uniform(20, 120, 2000)
    with dj.config(max_isa="sse41"):
        np.testing.assert_array_equal(dj.binary(x, y, "fmod"), np.fmod(x, y))


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("early", [False, True])
def test_attention_with_statistics_is_fused(queries, early):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, 3, n, 8), np.float32) for n in (queries, 23, 23))
    mask = np.where(random.random((2, 1, queries, 23)) < 0.7, 0, -np.inf).astype(np.float32)
    mask[1, 0, 0] = -np.inf

    def attention(q, k, v, mask):
        weights, sums = dj.safe_softmax(q @ k.mT * 0.5 + mask, return_stats=True)
        sums = dj.reduce(sums, "sum", 1, keepdims=True) if early else sums
        return weights @ v, sums

    graph = dj.compile(attention)
    scores = np.exp(q.astype(float) @ k.mT * 0.5 + mask)
    totals = np.where(scores.any(-1, keepdims=True), scores.sum(-1, keepdims=True), 1)
    y, sums = graph(q, k, v, mask)
    np.testing.assert_allclose(y, scores / totals @ v, atol=1e-5)
    np.testing.assert_allclose(sums, np.log(totals).sum(1, keepdims=True) if early else np.log(totals), atol=1e-5)
    assert early or graph.steps(q, k, v, mask)[0].kernel.startswith("attention")


def test_integers_and_a_float_give_a_float():
    n, x = np.int32([1, 3]), np.float32([0.25, 0.5])

    def mixed(n, x):
        return n * 0.5, n + x, (n > 1) * x, (n > 1) * -2.5, 1.5 - n, n / x, np.maximum(n, 1.5), n**0.5

    for got, want in zip(dj.compile(mixed)(n, x), mixed(n, x)):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_numpys_functions_reach_the_methods():
    def spelled(x):
        return np.sum(x, axis=0), np.max(x.T.ravel()), (+x).flatten()

    for got, want in zip(dj.compile(spelled)(whole(2, 3)), spelled(whole(2, 3))):
        np.testing.assert_array_equal(got, want)


def test_a_captured_tensor_is_written_in_place():
    torch = pytest.importorskip("torch")
    state = torch.ones(3)

    def step(x, w=state):
        w += x
        w *= x
        w -= x
        w /= x
        return w * x + (w @ x)

    graph, x, expected = dj.compile(step), torch.full((3,), 2.0), torch.ones(3)
    for _ in range(2):
        assert torch.equal(graph(x), step(x, expected))
        assert torch.equal(state, expected)


def test_a_value_stored_in_an_argument_must_be_returned():
    x = whole(3)
    with pytest.raises(dj.InvalidArguments, match="would not see"):
        dj.compile(lambda cache, x: cache.append(x * 2))([], x)
    assert_equal(dj.compile(lambda cache, x: (cache.append(x * 2), cache)[1])([], x)[0], x * 2)


def test_a_dataclass_keeps_what_its_constructor_adds():
    @dataclass
    class Layer:
        w: np.ndarray

        def __post_init__(self):
            self.width = len(self.w)

    assert_equal(dj.compile(lambda layer: layer.w * layer.width)(Layer(whole(4))), whole(4) * 4)


def test_a_write_that_a_reshaped_convolution_would_miss_is_refused():
    def function(x, w, which):
        y = dj.conv(x, w)
        flat = y.reshape(-1)
        flat += 1
        return (y, flat)[which]

    graph, x, w = dj.compile(function), whole(1, 2, 3, 3), whole(2, 2, 1, 1)
    assert_equal(graph(x, w, 1), function(x, w, 1))
    with pytest.raises(dj.Unimplemented, match="channels-last"):
        graph(x, w, 0)


@pytest.mark.parametrize(("dtype", "layout"), [("f32", "aB4b"), ("s4", "ab")])
def test_a_memory_is_read_again_after_a_write(dtype, layout):
    def function(memory, x):
        before = dj.reduce(memory, "sum", 1, out_dtype="f32")
        dj.reorder(x, out=memory)
        return before, dj.reduce(memory, "sum", 1, out_dtype="f32")

    graph, memory, old = dj.compile(function), dj.Memory(dj.Desc((2, 6), dtype, layout)), np.zeros((2, 6), np.float32)
    for x in (whole(2, 6), whole(2, 6, seed=1)):
        assert_equal(np.stack(graph(memory, x)), np.stack([old.sum(1), x.sum(1)]))
        old = x
