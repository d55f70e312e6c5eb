"""A fused graph gives what its operations give one by one, and what float64 gives, in few steps."""

import gc
import math

import ml_dtypes
import numpy as np
import pytest
from fuzzing import seeds
from support.checks import assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit.compiler.context import Context
from dnnjit.compiler.passes import tiling
from dnnjit.compiler.passes.flow import Step, map_views
from dnnjit.compiler.passes.indexing import carried
from dnnjit.core.dtypes import U8
from dnnjit.core.view import Buffer, View
from dnnjit.frontends.eager import invocation
from dnnjit.ir.epilogue import Epilogue

TOLERANCE = 2e-5  # of the largest value, through a few layers in f32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_near(got, want):
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    scale = max(1, abs(want[np.isfinite(want)]).max(initial=0))
    np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE * scale)


def check(function, *arguments, kernels, want=None):
    """The graph runs just these kernels, and agrees with `want`, or with the same function of float64 arrays."""
    graph = dj.compile(function)
    found = [step.kernel.split(":")[0] for step in graph.steps(*arguments)]
    assert len(found) == len(kernels) and all(map(str.startswith, found, kernels)), str(graph)
    want = (
        function(*(a.astype(np.float64) if a.dtype == np.float32 else a for a in arguments)) if want is None else want
    )
    assert_near(graph(*arguments), want)
    return graph


def softmax(x):
    power = np.exp(x - x.max(-1, keepdims=True))
    return power / power.sum(-1, keepdims=True)


def test_maps_join_a_products_epilogue_through_views(isa):
    w, bias, residual = normal(19, 24), normal(3, 8), normal(13, 3, 8).swapaxes(0, 1)

    def layer(x):
        heads = ((x @ w).reshape(13, 3, 8) + bias).transpose(1, 0, 2)
        return np.tanh(heads * 0.5) * heads + residual

    graph = check(layer, x := normal(13, 19), kernels=["gemm"])
    same_on_any_threads(lambda: graph(x))


def test_spelled_out_norms_and_softmax_are_one_reduction_each(isa):
    def layer_norm(x, y):
        x = x + y
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * y[0]

    check(layer_norm, normal(5, 67), normal(5, 67, seed=1), kernels=["along"])
    check(lambda x: x * ((x**2).mean(-1, keepdims=True) + 1e-6) ** -0.5, normal(5, 67), kernels=["along"])
    check(softmax, normal(5, 67), kernels=["along"])
    check(lambda x: softmax(np.tanh(x).T), normal(21, 67), kernels=["across"])


def test_a_broadcast_map_is_inlined_through_a_reshape_that_joins_its_axes():
    bias = normal(4, 1)
    check(lambda x: (x + bias).reshape(3, 20).sum(1), normal(3, 4, 5), kernels=[""])


def test_dead_and_repeated_operations_go():
    w = normal(8, 8)

    def function(x):
        np.exp(x @ w.T)
        return dj.concat([(x @ w)[:2], (x @ w)[::2]])

    check(function, normal(4, 8), kernels=["gemm", "map", "map"])


def test_a_repeat_after_a_write_is_not_shared():
    def function(x):
        before = x.sum(0)
        x += 1
        return (x.sum(0) - before).sum()

    assert dj.compile(function)(np.zeros((3, 5), np.float32)) == 15


def test_constants_fold_once_and_are_packed():
    w, scale = normal(24, 16), normal(24, 1)
    packed = dj.pack(w), dj.pack(scale)
    want = (x := normal(7, 16)) @ (w.astype(np.float64) * scale * 2).T
    graph = check(lambda x: x @ (dj.traced(packed[0]) * packed[1] * 2).T, x, kernels=["gemm"], want=want)
    assert_near(graph(x[:3]), want[:3])
    folded = [
        {id(use.buffer.constant.packed) for use in t.callee.pipeline.latest.steps[0].form.operands[1:]}
        for t in graph._traces.values()
    ]
    assert folded[0] == folded[1]


@pytest.mark.parametrize("call", seeds.FORWARD + seeds.backward_calls(), ids=lambda call: call.function.__name__)
def test_a_form_names_every_view_that_it_holds(monkeypatch, call):
    steps, make = [], Step.of
    monkeypatch.setattr(Step, "of", lambda *arguments: steps.append(make(*arguments)) or steps[-1])
    monkeypatch.setattr(Context, "bind", lambda *_: 1 / 0)
    with dj.config(cache_capacity=0), pytest.raises(ZeroDivisionError):
        call.function(*call.arguments, **call.options)
    for step in steps:
        held = set()
        map_views(step.form, lambda view, held=held: held.add(view.buffer) or view)
        assert {buffer for buffer in held if buffer.nbytes} <= step.reads | step.writes | unstored(step.form)


def unstored(form):
    """Attention's operands are expressions, whose outputs only give their shapes."""
    parts = [*vars(form).values(), *vars(form.scores).values()] if hasattr(form, "scores") else []
    return {view.buffer for part in parts if isinstance(part, Epilogue) for view in part.outputs}


def test_a_folded_step_has_its_tables():
    x = np.float32(np.random.default_rng(0).standard_normal((1, 4, 5, 5)))
    packed, want = dj.pack(x), dj.resample(x, 9, "linear")
    assert_equal(dj.compile(lambda z: z + dj.resample(packed, 9, "linear"))(want), 2 * want)
    pooled = dj.backward.pool(x, want, "avg_include_padding", 5, stride=1)
    graph = dj.compile(lambda z: z + dj.backward.pool(packed, want, "avg_include_padding", 5, stride=1))
    assert_equal(graph(pooled), 2 * pooled)
    out = dj.Quantized(np.zeros(want.shape, np.int8), np.zeros((), np.float32), dynamic=True)
    dj.resample(packed, 9, "linear", out=out)
    np.testing.assert_allclose(out.scale, abs(want).max() / 127, rtol=1e-6)


def test_folded_constants_follow_the_settings(isa):
    ones, zeros, tiny = np.ones((2, 4, 3), np.float32), np.zeros(4, np.float32), np.full(4, 1e-39, np.float32)
    packed = {"mean": dj.pack(zeros), "variance": dj.pack(tiny)}
    for flush in (False, True, False):
        with dj.config(flush_subnormals=flush):
            assert_equal(dj.batch_norm(ones, **packed, eps=0), dj.batch_norm(ones, mean=zeros, variance=tiny, eps=0))


def test_a_plain_call_keeps_widened_weights_only_for_a_convolution():
    def kept(call, x, values, scales):
        gc.collect()
        before, w = set(invocation._folded._values), dj.pack(dj.Quantized(np.ones(values, np.int8), scales))
        call(np.ones(x, np.float32), w)
        return len(set(invocation._folded._values) - before)

    scale = np.ones((), np.float32)
    assert kept(dj.conv, (1, 128, 4, 4), (128, 128, 3, 3), scale) == 1
    assert kept(lambda x, w: dj.backward.matmul(x, x, w, wrt="a"), (2, 512), (512, 512), scale) == 0


def test_folding_tells_constants_apart():
    first, second = dj.pack(np.float32([1, 2])), dj.pack(np.float32([3, 4]))

    def function(x):
        return [x + dj.traced(w)[i] * factor for w in (first, second) for i in (0, 1) for factor in (1.5, -2)]

    assert_equal(np.stack(dj.compile(function)(np.zeros((), np.float32))), [1.5, -2, 3, -4, 4.5, -6, 6, -8])


def test_a_constant_that_is_then_written_is_not_folded():
    w = dj.pack(np.float32([1, 2, 3]))

    def function(x):
        y = dj.traced(w) * 2
        early = y + x
        y[1:] += x[1:]
        return early * y

    graph = dj.compile(function)
    for _ in range(2):
        assert_equal(graph(np.float32([1, 1, 1])), [6, 25, 49])


@pytest.mark.parametrize("constant", [dj.pack, np.asarray])
def test_batch_norm_and_a_residual_join_a_convolution(constant):
    x, w, (scale, shift, mean, variance) = normal(2, 16, 9, 9), normal(16, 16, 3, 3), abs(normal(4, 16)) + 0.1
    parts = [constant(part) for part in (w, scale, shift, mean, variance)]

    def block(x):
        w, scale, shift, mean, variance = parts
        for _ in range(2):
            y = dj.batch_norm(dj.conv(x, w, padding=1), scale, shift, mean=mean, variance=variance)
            x = dj.eltwise(dj.binary(y, x, "add"), "relu")
        return x

    graph = dj.compile(block)
    assert_near(got := graph(x), block(x.astype(np.float64)))
    assert got.flags.c_contiguous
    layers = [step for step in graph.steps(x) if "conv" in step.operations]
    assert [step.operations[:4] for step in layers] == [("conv", "batch_norm", "binary", "eltwise")] * 2
    assert len(graph.steps(x)) == (2 if constant is dj.pack else 4)


@pytest.mark.parametrize("flipped", [False, True])
def test_large_layers_are_tiled_by_images(monkeypatch, flipped):
    monkeypatch.setattr(tiling, "LARGE_SHARE", 0)
    monkeypatch.setattr(tiling, "MOST_CACHE", 2 * 32 * 49 * 4 / tiling.TILE_SHARE)
    wide, depthwise, narrow = (dj.pack(normal(*shape) / 4) for shape in [(32, 8, 1, 1), (32, 1, 3, 3), (8, 32, 1, 1)])

    def block(x):
        first = dj.eltwise(dj.conv(x, wide), "relu")
        second = dj.conv(first[::-1] if flipped else first, depthwise, padding=1, groups=32)
        return dj.conv(second + first, narrow) + x, second[1:].sum()

    graph, x = dj.compile(lambda x: block(x)[0]), normal(5, 7, 7, 8).transpose(0, 3, 1, 2)
    assert_near(graph(x), block(x.astype(np.float64))[0])
    assert len(graph.steps(x)) == (1 + 3 * 2 if flipped else 3 * 3)  # image 0 then needs image 4, so the first waits
    for pair in zip(dj.compile(block)(x), block(x.astype(np.float64))):
        assert_near(*pair)


@pytest.mark.parametrize("quantized", [False, True])
def test_sibling_products_become_one(quantized):
    values = [np.random.default_rng(n).integers(-8, 8, (64, n)) for n in (16, 16, 5)]
    scales, biases = [abs(normal(2, w.shape[1], seed=i)) / 8 for i, w in enumerate(values)], normal(3, 16)
    plain = [np.float32(w * scale.repeat(32, 0)) for w, scale in zip(values, scales)]
    weights = [dj.Quantized(w.astype(ml_dtypes.int4), s) for w, s in zip(values, scales)] if quantized else plain
    layers = [(dj.pack(w), dj.pack(bias[: w.shape[1]])) for w, bias in zip(weights, biases)]

    def combined(q, k, v):
        return (q.reshape(2, 3, 4, 4) @ k.reshape(2, 3, 4, 4)).sum(3).mT @ v

    x = normal(2, 3, 64)
    want = combined(*(x.astype(np.float64) @ w + bias[: w.shape[1]] for w, bias in zip(plain, biases)))
    graph = dj.compile(lambda x: combined(*(dj.matmul(x, *layer) for layer in layers)))
    assert_near(graph(x), want)
    assert graph.steps(x)[0].operations == ("matmul",) * 3


def test_a_gated_mlp_holds_no_activation_apart():
    gate, up, down = normal(16, 40), normal(16, 40, seed=1), normal(40, 16)
    graph = dj.compile(lambda x: x + (dj.eltwise(x @ gate, "swish") * (x @ up)) @ down)
    x = normal(5, 16).astype(np.float64)
    assert_near(graph(np.float32(x)), x + (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down)
    assert [step.kernel[:4] for step in graph.steps(np.float32(x))] == ["gemm"] * 3


@pytest.mark.parametrize("spelling", [dj.softmax, softmax])
@pytest.mark.parametrize("queries", [1, 19])
def test_spelled_out_attention_is_fused(spelling, queries):
    q, k, v = normal(2, queries, 6, 8), normal(2, 2, 23, 8), normal(2, 2, 23, 5)
    mask = np.where(normal(2, 1, queries, 23) > -0.5, 0, -np.inf).astype(np.float32)
    mask[1, 0, 0] = -np.inf

    def repeated(x):
        shape = (2, 2, 3, *x.shape[2:])
        x = np.broadcast_to(x[:, :, None], shape) if isinstance(x, np.ndarray) else x[:, :, None].broadcast_to(shape)
        return x.reshape(2, 6, *shape[3:])

    def attention(q, k, v, mask):
        scores = np.tanh(q.swapaxes(1, 2) @ repeated(k).mT / math.sqrt(8)) * 3 + mask
        return (spelling(scores) @ repeated(v)).swapaxes(1, 2).reshape(2, queries, 30) + 1

    with np.errstate(invalid="ignore"):
        graph = check(attention, q, k, v, mask, kernels=["attention"])
    assert np.isnan(graph(q, k, v, mask)[1, 0]).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("flipped", [False, True])
def test_only_a_softmax_over_the_keys_is_attention(axis, flipped):
    def function(q, k, v):
        weights = dj.softmax(q @ k, axis)
        return (weights.T if flipped else weights) @ v

    kernels = ["attention"] if axis != flipped else ["gemm", "", "gemm"]
    check(function, *(normal(9, 9, seed=seed) for seed in range(3)), kernels=kernels)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.bool_, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
@pytest.mark.parametrize("convert", [dj.cast, lambda x, dtype: dj.reorder(x, out_dtype=dtype)], ids=["cut", "rounded"])
def test_a_quantizing_cast_stays(dtype, convert):
    x = np.float32([0, 0.3, -1.6, 2.5, 100.7, 200.2])

    def function(x):
        return convert(convert(x * 2, dtype), np.float32) + 1

    assert_equal(dj.compile(function)(x), function(x))


def test_a_long_chain_is_cut_into_bounded_kernels():
    def chain(x, y):
        for _ in range(300):
            x = x * 0.5 + y
        return x

    graph = dj.compile(chain)
    assert_near(graph(normal(9), y := normal(9, seed=1)), 2 * y)
    assert len(graph.steps(y, y)) < 20


@pytest.mark.parametrize("seed", range(4))
def test_a_carried_view_names_the_element_that_belongs_with_each_address(seed):
    random, found = np.random.default_rng(seed), 0

    def addresses(view):
        return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1).astype(int)

    for _ in range(300):
        shape = tuple(map(int, random.integers(1, 5, 3)))
        anchor = View.dense(shape, U8, list(map(int, random.permutation(3))))
        anchor = anchor.slice(0, shape[0] - 1, shape[0], -1) if random.random() < 0.3 else anchor
        other = View(Buffer(), U8, shape, tuple(map(int, random.choice([0, 1, 2, 4, 6, -3], 3))), 50)
        strides, extents = random.choice([0, 1, 2, 3, 4, 6, 8, -1, -2], 2), random.integers(1, 5, 2)
        place = anchor.restride(map(int, extents), map(int, strides), int(random.integers(8)) - anchor.offset)
        if not 0 <= addresses(place).min() <= addresses(place).max() < anchor.size:
            continue
        if (view := carried(other, anchor, place)) is not None:
            table = np.empty(anchor.size, int)
            table[addresses(anchor)] = addresses(other)
            assert_equal(addresses(view), table[addresses(place)])
            found += 1
    assert found > 30


def random_program(seed, length):
    """A function of three (6, 6) arrays, which NumPy can run as well as a graph. It writes in place, and into views."""

    def program(*arguments):
        random, values = np.random.default_rng(seed), list(arguments)

        def pick():
            return values[-1 - min(int(random.geometric(0.45)) - 1, len(values) - 1)]

        def viewed():
            x = pick()
            return [x, x, x, x.T, x[::-1], x[:, ::-1].T][random.integers(6)]

        def operand():
            x = viewed()
            return [x, x, x, x[2], x[:, 1:2], x[3, 4:5]][random.integers(6)]

        for _ in range(length):
            kind, x, axis = random.integers(13), viewed(), int(random.integers(2))
            if kind < 3:
                values.append([np.add, np.multiply, np.maximum][kind](x, operand()))
            elif kind == 3:
                values.append(np.tanh(x * 0.7))
            elif kind == 4:
                values.append(x @ viewed() * 0.2)
            elif kind == 5:
                values.append(viewed() - x.mean(axis, keepdims=True))
            elif kind == 6:
                values.append(softmax(x) @ viewed())
            elif kind == 7:
                values.append(x.reshape(2, 3, 3, 2).transpose(2, 0, 3, 1).copy().reshape(6, 6))
            elif kind == 8:
                x += operand() * 0.5 if axis else operand()
            elif kind == 9:
                x[1:4] = viewed()[2:5] * 0.9 if axis else viewed()[2:5]
            elif kind == 10:
                np.matmul(np.tanh(viewed()) if axis else viewed(), np.tanh(viewed()), out=x)
            elif kind == 11:
                np.tanh(viewed(), out=x)
            else:
                values.append(x * 1 + x.max(axis))
        return values[-1], values[-2].T, pick()[1:, ::2]

    return program


def check_random_program(seed):
    program = random_program(seed, 5 + seed % 9)

    def arguments(memory):
        """Every third program has arguments that overlap."""
        rows = [(0, 6, 12), (0, 6, 12), (0, 0, 3 * (seed % 5))][seed % 3]
        return [memory[row : row + 6] for row in rows]

    start = normal(18, 6, seed=seed)
    wanted = program(*arguments(wanted_memory := start.astype(np.float64)))
    for fuse in (True, False):
        got = dj.compile(program, fuse=fuse)(*arguments(memory := start.copy()))
        for pair in zip([*got, memory], [*wanted, wanted_memory]):
            assert_near(*pair)


@pytest.mark.parametrize("seed", range(45))
def test_random_programs_with_writes_in_place(seed):
    check_random_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(50, 650, 100))
def test_many_more_random_programs(first):
    for seed in range(first, first + 100):
        check_random_program(seed)


def random_network(seed):
    """A function of one array of any rank, through dnnjit's operations, views and constants."""

    def network(x):
        random, values = np.random.default_rng(seed), [x]

        def weights(*shape):
            w = random.standard_normal(shape).astype(x.dtype) / math.sqrt(math.prod(shape[1:]) or 1)
            return dj.pack(w) if random.integers(2) else w

        def partner(y):
            alike = [value for value in values if value.shape == y.shape]
            if alike and random.integers(2):
                return alike[random.integers(len(alike))]
            w = weights(*(n if random.integers(2) else 1 for n in y.shape))
            return dj.eltwise(w, "tanh") if random.integers(2) else w

        for _ in range(6 + seed % 7):
            y, kind = values[-1 - (len(values) > 1 and random.random() < 0.2)], random.integers(15)
            axis = int(random.integers(y.ndim))
            if kind < 3:
                y = dj.binary(y, partner(y), ["add", "mul", "max"][kind])
            elif kind == 3:
                y = dj.eltwise(y, str(random.choice(["gelu_erf", "relu", "swish"])))
            elif kind == 4:
                y = y.transpose(*map(int, random.permutation(y.ndim)))
            elif kind == 5:
                first = int(random.choice([n for n in range(1, 9) if y.size % n == 0]))
                y = y.reshape(first, -1, *([2] if y.size // first % 2 == 0 else []))
            elif kind == 6:
                y = y[(slice(None),) * axis + (slice(None, None, int(random.choice([-1, 2]))),)]
            elif kind == 7:
                y = dj.inner_product(y.reshape(-1, y.shape[-1]), weights(10, y.shape[-1])).reshape(*y.shape[:-1], 10)
            elif kind == 8 and y.ndim > 2:
                groups, taps = [1, y.shape[1]][random.integers(2)], [1, 3][random.integers(2)]
                w = weights(y.shape[1], y.shape[1] // groups, *[taps] * (y.ndim - 2))
                y = dj.conv(y, w, padding="same", groups=groups)
            elif kind == 9 and y.ndim > 2:
                y = dj.pool(y, "avg_include_padding", 3, stride=1, padding=1)
            elif kind == 10:
                y = dj.binary(y, dj.reduce(dj.eltwise(y, "tanh"), "mean", axis, keepdims=True), "sub")
            elif kind == 11:
                y = dj.softmax(y, axis) if random.integers(2) else dj.rms_norm(y, eps=0.1)
            elif kind == 12 and y.size < 2000:
                y = dj.concat([y, dj.eltwise(y, "abs")], axis)
            elif kind == 13:
                y = dj.gather(y, random.integers(y.shape[axis], size=4), axis)
            elif kind == 14:
                y = dj.matmul(dj.softmax(dj.matmul(y, y.mT)), y) if y.shape[-2] < 100 else y
            values.append(y)
        return dj.eltwise(values[-1], "linear"), values[random.integers(len(values))]

    return network


def check_random_network(seed):
    x, network = normal(*[(2, 8, 5, 6), (3, 6, 20), (12, 18)][seed % 3], seed=seed), random_network(seed)
    for pair in zip(dj.compile(network)(x), network(x.astype(np.float64))):
        assert_near(*pair)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    check_random_network(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(12, 312, 100))
def test_many_more_random_networks(first):
    for seed in range(first, first + 100):
        check_random_network(seed)


def bytes_of(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


def gradients(operation, *operands, **options):
    y, back = dj.vjp(operation, *operands, **options)
    return back(y * 0.5)


def quantized_layer(x):
    activations = dj.quantize(x.reshape(-1, 6), "u8")
    return dj.matmul(activations, dj.pack(dj.Quantized(bytes_of(6, 9), abs(normal(1, 9)) / 50)))


OPERATIONS = {
    "integer matmul": lambda x: dj.matmul(dj.Quantized((x * 9).astype("s8"), 0.1, 3), dj.pack(bytes_of(6, 9))),
    "integer conv": lambda x: dj.conv((x * 9).astype("u8"), dj.pack(bytes_of(8, 8, 3, 3)), out_dtype="f32") / 1e4,
    "quantized layer": quantized_layer,
    "narrow weights": lambda x: x.reshape(-1, 48) @ dj.pack(dj.Quantized(bytes_of(48, 9), normal(3, 9) / 50)),
    "dequantized weights": lambda x: x @ dj.dequantize(dj.pack(dj.Quantized(bytes_of(6, 9), normal(3, 9) / 50))),
    "dropout": lambda x: dj.dropout(x.mT, 0.5, seed=7)[::-1] + dj.iota(x.shape, 2).astype("f32").mT[0, 0, 0, 0],
    "deconv": lambda x: dj.deconv(x, normal(8, 4, 3, 3), stride=2),
    "resample": lambda x: dj.resample(x, (7, 9), "linear"),
    "lrn": lambda x: dj.lrn(x, 3),
    "norms": lambda x: dj.group_norm(dj.batch_norm(x, return_stats=True)[0], 2),
    "shuffle and pad": lambda x: dj.pad(dj.shuffle(x, 2), [(0, 0), (1, 0), (0, 0), (2, 1)]),
    "argmax": lambda x: dj.gather(x, dj.argmax(x * -1, 3, keepdims=True), 3, along=True),
    "cumsum": lambda x: dj.cumsum(x, 2),
    "mask": lambda x: dj.select(dj.binary(dj.iota((5, 6), 1), dj.iota((5, 6), 0), "gt", out_dtype="bool"), x, 0),
    "grouped": lambda x: dj.grouped_matmul(x.reshape(-1, 6), normal(2, 6, 5), np.int32([30, 80])),
    "attention": lambda x: dj.attention(x, x[:, ::2], x[:, 1::2], causal=True),
    "gated mlp": lambda x: dj.gated_mlp(x, normal(6, 12), normal(6, 12, seed=1), normal(12, 6)),
    "rnn": lambda x: dj.rnn(x[0], normal(1, 1, 6, 4, 6), normal(1, 1, 6, 4, 6, seed=1), cell="lstm")[0],
    "conv gradients": lambda x: gradients(dj.conv, x, normal(4, 8, 3, 3) / 8, padding=1)[1],
    "pool gradient": lambda x: gradients(dj.pool, x, "max", 2)[0],
    "norm gradients": lambda x: gradients(dj.layer_norm, x, normal(6))[1],
    "attention gradients": lambda x: gradients(dj.attention, x, x * 0.5, x[::-1])[1],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_fuses_with_its_neighbours_and_keeps_its_values(name):
    def function(x):
        y = OPERATIONS[name](abs(x) - 0.5)
        return np.tanh(y * 0.25 + y[:1]) + y

    x = normal(2, 8, 5, 6)
    assert_near(dj.compile(function)(x), dj.compile(function, fuse=False)(x))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, pytest.param(np.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operations_result_is_rounded_before_its_neighbour_reads_it(name, dtype):
    def function(x):
        y = OPERATIONS[name](abs(x) - 0.5).astype(dtype)
        return (y + 3) - 3 + y * 0.3

    x = normal(2, 8, 5, 6).astype(dtype)
    assert_equal(dj.compile(function)(x), dj.compile(function, fuse=False)(x))
