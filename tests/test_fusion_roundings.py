"""Fusion changes no value: each step sees what it would have read from memory, on NaN, overflow and signed zero too."""

import ml_dtypes
import numpy as np
import pytest

import dnnjit as dj

BF16 = ml_dtypes.bfloat16
FLOATS = (np.float16, BF16, np.float32, np.float64)
EDGES = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 400, -257, 65504, 65520, 3e38, -1e30, 1e-7, 1e-39, 0.1, 0.5, 2.5]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(random, dtype, *shape):
    values = random.standard_normal(shape) * 4.0 ** random.integers(-3, 6, shape)
    return np.where(random.random(shape) < 0.15, random.choice(EDGES, shape), values).astype(dtype)


def assert_same(got, want):
    assert got.dtype == want.dtype
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def fused_in(steps, function, *arguments):
    """Its result, which is that of the separate calls."""
    graph = dj.compile(function)
    assert len(graph.steps(*arguments)) == steps, graph.explain(*arguments)
    got, want = graph(*arguments), dj.compile(function, fuse=False)(*arguments)
    for pair in zip(*(each if isinstance(each, tuple) else [each] for each in (got, want)), strict=True):
        assert_same(*pair)
    return got


def test_a_stored_value_is_what_its_readers_see(isa):
    def square(x):
        y = x * x
        return y, abs(y) == np.inf, y - 65504

    y, is_infinite, rest = fused_in(1, square, np.float16([400, 255.9, 3]))
    assert is_infinite.tolist() == np.isinf(y).tolist() == [True, False, False]
    assert_same(rest, y - 65504)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_f32_rounds_in_a_register_as_in_a_store(isa, dtype):
    codes = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 0xFFF, 0x1000, 0x7FFF, 0x8000, 0xFFFF])
    x = codes.view(np.float32)
    assert_same(fused_in(1, lambda x: x.astype(dtype).astype(np.float32), x), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("narrow", FLOATS[:3])
@pytest.mark.parametrize(
    "convert",
    [
        dj.cast,
        lambda x, dtype: dj.reorder(x, out_dtype=dtype),
        lambda x, dtype: dj.binary(x, 1, "mul", out_dtype=dtype),
        lambda x, dtype: dj.matmul(x, np.ones((1, 1)), out_dtype=dtype),
        lambda x, dtype: dj.reduce(x, "sum", 1, keepdims=True, out_dtype=dtype),
    ],
    ids=["cast", "reorder", "binary", "matmul", "reduce"],
)
def test_a_conversion_rounds(convert, narrow):
    x = np.float64([[0.1], [1e39], [1e5], [1e-50], [1 + 2**-30]])
    assert_same(fused_in(1, lambda x: x - convert(x, narrow), x), x - x.astype(narrow).astype(np.float64))
    constant = dj.pack(x)
    assert_same(dj.compile(lambda x: x - convert(constant, narrow))(x), x - x.astype(narrow).astype(np.float64))


def attention_operands(dtype):
    return [np.random.default_rng(seed).standard_normal((2, 19, 8)).astype(dtype) * dtype(3) for seed in range(3)]


@pytest.mark.parametrize("narrow", [np.float16, BF16])
@pytest.mark.parametrize("place", ["scores", "weights", "powers", "out_dtype"])
def test_a_conversion_inside_attention_rounds(narrow, place):
    def attention(q, k, v):
        def at(name, x):
            return x.astype(narrow).astype(np.float32) if name == place else x

        scores = at("scores", q @ k.mT)
        if place == "out_dtype":
            return dj.matmul(dj.softmax(scores, out_dtype=narrow), v, out_dtype="f32")
        powers = at("powers", np.exp(scores - scores.max(-1, keepdims=True)))
        return at("weights", powers / powers.sum(-1, keepdims=True)) @ v

    operands, graph = attention_operands(np.float32), dj.compile(attention)
    np.testing.assert_allclose(graph(*operands), dj.compile(attention, fuse=False)(*operands), rtol=0, atol=1e-5)
    assert place != "scores" or len(graph.steps(*operands)) == 1


def test_weights_whose_type_is_only_storage_do_not_stop_attention():
    def attention(q, k, v):
        weights = dj.softmax(dj.matmul(q, k.mT, out_dtype="f32"), out_dtype=BF16)
        weights.view.buffer.is_storage_only = True
        return weights @ v

    assert len(dj.compile(attention).steps(*attention_operands(BF16))) == 1


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("is_spelled_out", [False, True])
def test_attention_in_a_short_float_is_still_one_step(dtype, is_spelled_out):
    def attention(q, k, v):
        scores = q @ k.mT * 0.3
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return (powers / powers.sum(-1, keepdims=True) if is_spelled_out else dj.softmax(scores)) @ v

    (q, k, v), graph = attention_operands(dtype), dj.compile(attention)
    assert [step.kernel.split(":")[0] for step in graph.steps(q, k, v)] == ["attention"]
    weights = dj.softmax(dj.compile(lambda q, k: q @ k.mT * 0.3, fuse=False)(q, k), out_dtype="f64")
    want = weights @ v.astype(np.float64)
    np.testing.assert_allclose(graph(q, k, v).astype(np.float64), want, float(ml_dtypes.finfo(dtype).eps), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fused_attention_has_nan_where_its_steps_do(dtype):
    def attention(q, k, v, mask):
        return dj.softmax(q @ k.mT + mask) @ v

    (q, k, v), mask = attention_operands(dtype), np.zeros((2, 19, 19), dtype)
    mask[0, 0], mask[0, 1, 3], mask[0, 2, 3], mask[1, :9, 5] = -np.inf, np.inf, np.nan, -np.inf
    v[1, 5, 0], q[0, 4], k[0, 4] = np.nan, 200, 200  # in f16, the last two make a score overflow
    got, want = (dj.compile(attention, fuse=fuse)(q, k, v, mask) for fuse in (True, False))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


UNARY = ("abs", "neg", "relu", "square", "sqrt", "exp", "tanh", "floor", "round", "sign", "reciprocal", "log")
BINARY = ("add", "sub", "mul", "div", "max", "min", "lt", "eq", "mod")


def random_graph(seed):
    """Of three (5, 19) arrays. It has no long sum, whose order fusion may change, so every bit must agree."""

    def graph(*arguments):
        random, values = np.random.default_rng(seed), list(arguments)
        pool = [arguments[0].dtype] * 6 + [*FLOATS, np.int8, np.uint8, np.int32, np.bool_]

        def pick():
            return values[-min(int(random.geometric(0.5)), len(values))]

        for _ in range(4 + seed % 7):
            kind, x, dtype = random.integers(14), pick(), pool[random.integers(len(pool))]
            typed = {"out_dtype": dtype} if random.random() < 0.3 else {}
            if kind < 3:
                y = dj.eltwise(x, str(random.choice(UNARY)), **typed)
            elif kind < 7:
                other = [pick(), pick(), pick()[2], float(random.choice(EDGES))][random.integers(4)]
                y = dj.binary(x, other, str(random.choice(BINARY)), **typed)
            elif kind == 7:
                y = dj.cast(x, dtype) if random.integers(2) else dj.reorder(x, out_dtype=dtype)
            elif kind == 8:
                y = dj.select(pick(), x, pick(), **typed)
            elif kind == 9:
                extreme = dj.reduce(x, str(random.choice(["max", "min"])), 1, keepdims=True, **typed)
                y = dj.binary(pick(), dj.binary(extreme, 0.0, "add"), "sub")  # of two zeros, either is the extreme
            elif kind == 10:
                y = dj.matmul(x[:, :1], pick()[:1], **typed)
            elif kind == 11:
                y = dj.gather(x, random.integers(5, size=5), **typed)
            elif kind == 12:
                y = dj.binary(x, dj.eltwise(dj.pack(samples(random, dtype, 19)), "square", **typed), "mul")
            else:
                y = dj.binary(x, pick(), "add", out=pick())
            values.append(y)
        return values[-1], values[random.integers(len(values))], dj.binary(pick(), 1, "gt", out_dtype=bool)

    return graph


def check_random_graph(seed):
    def run(fuse):
        random = np.random.default_rng(seed)
        types = [FLOATS[seed % 4]] * 2 + [FLOATS[seed // 4 % 4]]
        arguments = [samples(random, dtype, 5, 19) for dtype in types]
        return [*dj.compile(random_graph(seed), fuse=fuse)(*arguments), *arguments]

    for pair in zip(run(True), run(False)):
        assert_same(*pair)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    check_random_graph(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 1000))
def test_many_more_random_graphs(seed):
    check_random_graph(seed)
