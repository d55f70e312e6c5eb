"""`quantize`, dynamic scales, uneven groups and stochastic rounding, against NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import channels_last, guarded, is_untouched, normal, operands, poisoned, shapes, transposed, wide
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit.core.dtypes import ALL, BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, S4, S8, U4, U8

NARROW = [S8, U8, S4, U4, E4M3, E5M2, E2M1]
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")


def over_groups(function, x, lengths):
    for axis, length in enumerate(lengths):
        x = function.reduceat(x, range(0, x.shape[axis], length), axis)
    return x


def repeated(parameter, lengths, shape):
    return parameter[np.ix_(*(np.arange(n) // length for n, length in zip(shape, lengths)))]


def reference(x, dtype, lengths, scale_type=F32):
    """Values, scale and zero point, in f32 arithmetic as ONNX and OCP define them."""
    top, zero_point = np.float32(dtype.largest), None
    reach = over_groups(np.maximum, abs(x), lengths)
    if dtype.kind == "unsigned":
        low = np.minimum(over_groups(np.minimum, x, lengths), 0)
        reach = np.maximum(over_groups(np.maximum, x, lengths), 0) - low
    scale = reach / top
    if scale_type is E8M0:
        scale = np.ldexp(np.float32(1), np.frexp(reach)[1] - np.frexp(top)[1])
    least = np.float32(max(float(ml_dtypes.finfo(scale_type.numpy).smallest_subnormal), 2.0**-126))
    scale = np.where(reach == 0, 1, np.maximum(scale, least)).astype(scale_type.numpy).astype(np.float32)
    values = x / repeated(scale, lengths, x.shape)
    if dtype.kind == "unsigned":
        zero_point = np.rint(np.minimum(0 - low / scale, top))
        values = np.maximum(np.rint(values) + repeated(zero_point, lengths, x.shape), 0)
    values = np.clip(values if dtype.is_float else np.rint(values), -top, top).astype(dtype.numpy)
    return values, scale, zero_point


def assert_quantized(q, values, scale, zero_point):
    assert q.values.dtype == values.dtype
    assert_equal(np.reshape(q.scale, scale.shape), scale)
    assert_equal(q.values, values)
    assert (q.zero_point is None) == (zero_point is None)
    if zero_point is not None:
        assert_equal(np.reshape(q.zero_point, scale.shape), zero_point)


@pytest.mark.parametrize("dtype", [t for t in ALL if t.kind != "bool"], ids=str)
def test_the_limits_of_each_type(dtype):
    info = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    assert dtype.largest == float(info.max)
    if dtype.mantissa:
        assert dtype.least_normal == float(info.smallest_normal)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize(
    ("options", "lengths"),
    [({}, (70, 67)), ({"group": 32}, (32, 1)), ({"group": 32, "axis": -1}, (1, 32))],
    ids=["tensor", "weights", "activations"],
)
def test_each_type(isa, dtype, options, lengths):
    x = normal(70, 67)
    x[:32, :32] = 0
    q = dj.quantize(x, dtype.name, **options)
    assert_quantized(q, *reference(x, dtype, lengths))
    scale, zero_point = (0 if p is None else repeated(wide(p), lengths, x.shape) for p in (q.scale, q.zero_point))
    assert_close(dj.dequantize(q), (wide(q.values) - zero_point) * scale)


@given(st.data())
def test_any_groups_in_any_layout(data):
    shape = data.draw(shapes(1, 4).filter(all))
    x, dtype = data.draw(operands(shape)), data.draw(st.sampled_from(NARROW))
    lengths = tuple(data.draw(st.sampled_from([1, 1, 2, 3, 16, n, n])) for n in shape)
    scale_type = data.draw(st.sampled_from([F32, F16, BF16, E4M3]))
    q = dj.quantize(x, dtype.numpy, group=lengths, scale_dtype=scale_type.name)
    assert_quantized(q, *reference(x, dtype, lengths, scale_type))


def test_an_axis_without_a_group_gives_a_scale_for_each_channel():
    w = normal(8, 5, 3, 3)
    assert_quantized(dj.quantize(w, "s8", axis=(1, 2, 3)), *reference(w, S8, (1, 5, 3, 3)))


@pytest.mark.parametrize(("scheme", "dtype"), [("mxfp8", E4M3), ("mxfp4", E2M1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_mx_follows_the_specification(isa, scheme, dtype, axis):
    x = guarded(normal(64, 80) * np.float32(2.0 ** np.linspace(-100, 100, 80)))
    q = dj.quantize(x, scheme, axis=axis)
    assert q.scale.dtype == E8M0.numpy
    assert_quantized(q, *reference(x, dtype, (1, 32) if axis else (32, 1), E8M0))


@pytest.mark.parametrize("axis", [0, 1])
def test_nvfp4_has_two_levels_of_scale(isa, axis):
    x = guarded(normal(48, 35) * np.float32(1e6))
    q = dj.quantize(x, "nvfp4", axis=axis)
    assert_equal(q.global_scale, abs(x).max() / np.float32(6 * 448))
    assert_quantized(q, *reference(x / q.global_scale, E2M1, (1, 16) if axis else (16, 1), E4M3))
    assert abs(dj.dequantize(q) - x).max() <= abs(x).max() / 5


def test_the_examples_of_dynamic_quantize_linear():
    for x, values, zero_point in [
        ([0, 2, -3, -2.5, 1.34, 0.5], [153, 255, 0, 26, 221, 179], 153),
        ([-1.0, -2.1, -1.3, -2.5, -3.34, -4.0], [191, 121, 172, 96, 42, 0], 255),
    ]:
        q = dj.quantize(np.float32(x), "u8")
        assert (q.values.tolist(), q.zero_point.item()) == (values, zero_point)


@pytest.mark.parametrize("scheme", [*(t.name for t in NARROW), "mxfp8", "mxfp4", "nvfp4"])
def test_nan_and_infinity_are_not_lost_and_stay_in_their_group(scheme):
    x = normal(6, 32)
    x[0, 3], x[1, 31], x[2, 0], x[3], x[4] = np.nan, np.inf, -np.inf, 0, 1e-42
    y = dj.dequantize(dj.quantize(x, scheme, group=32, axis=1))
    spoiled = ~np.isfinite(x) if "f8" in scheme or scheme == "mxfp8" else np.arange(6)[:, None] + np.zeros(32) < 3
    assert_equal(~np.isfinite(y), spoiled)
    assert_equal(y[3], x[3])
    assert abs(y - x)[~spoiled].max() < 0.8


def test_a_range_that_overflows():
    x = np.float32([-3e38, 0, 3e38])
    assert abs(wide(dj.dequantize(dj.quantize(x, "u8"))) - x).max() < 6e38 / 255


@pytest.mark.parametrize("scheme", ["u8", "nvfp4"])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1,)])
def test_empty_and_single_inputs(scheme, shape):
    q = dj.quantize(np.ones(shape, np.float32), scheme)
    assert_close(dj.dequantize(q), np.ones(shape))
    assert np.isfinite(wide(q.scale)).all()


def test_f64_and_bf16_inputs():
    x = normal(40, 9, dtype=BF16.numpy)
    assert_quantized(dj.quantize(x, "u4", group=8), *reference(x.astype(np.float32), U4, (8, 1)))
    q = dj.quantize(wide(x), "s8", group=8)
    assert (abs(dj.dequantize(q) - wide(x)) <= np.repeat(q.scale, 8, 0) * 0.5001).all()


def test_a_long_tensor_on_any_threads():
    x = normal(300, 701)
    assert_equal(same_on_any_threads(lambda: dj.quantize(x, "u8").values), reference(x, U8, x.shape)[0])


@pytest.mark.parametrize("scheme", ["s4", "u8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("depth", [64, 100])
def test_quantized_weights_multiply_as_their_values(scheme, depth):
    a, q = normal(3, depth), dj.quantize(normal(depth, 19), scheme, group=32)
    w = wide(dj.dequantize(q))
    for weights in (q, dj.pack(q), pickle.loads(pickle.dumps(q))):
        assert_close(dj.matmul(a, weights), wide(a) @ w, abs(wide(a)) @ abs(w))


def test_grouped_scales_need_no_temporary():
    q = dj.quantize(normal(100, 64), "u4", group=32)
    assert dj.plan(dj.dequantize, q).scratchpad_size == 0
    assert_close(dj.reduce(q, "sum", 1), wide(dj.dequantize(q)).sum(1), 64)
    assert_close(dj.reduce(q, "sum", 0), wide(dj.dequantize(q)).sum(0), 100)


def test_quantize_can_be_planned_and_compiled():
    x, w = normal(5, 70), dj.pack(normal(70, 9))
    want = reference(x, U8, (1, 32))
    assert_quantized(dj.plan(dj.quantize, dj.Desc(x.shape, "f32"), "u8", group=32, axis=1)(x), *want)

    def layer(x):
        return dj.matmul(dj.quantize(x, "u8", group=32, axis=1), w)

    assert_close(dj.compile(layer)(x), layer(x), 70)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = normal(32, 4).copy()
    assert dj.quantize(torch.from_numpy(x), "s8").values.dtype == torch.int8
    assert_quantized(dj.quantize(torch.from_numpy(x), "s4", group=8), *reference(x, S4, (8, 1)))


def dynamic(shape, dtype, lengths, scale_type):
    counts = tuple(-(-n // length) for n, length in zip(shape, lengths))
    zero_point = poisoned(counts, np.int32) if dtype.kind == "unsigned" else None
    scale = poisoned(counts, scale_type.numpy, transposed(len(shape)))
    return dj.Quantized(poisoned(shape, dtype.numpy), scale, zero_point, group=lengths, dynamic=True)


@pytest.mark.parametrize(("dtype", "scale_type"), [(E4M3, E8M0), (E2M1, E4M3), (U8, F32)], ids=str)
def test_operations_compute_their_results_scales(isa, dtype, scale_type):
    a, b, image, filters = (
        normal(9, 20),
        normal(20, 70),
        normal(2, 4, 5, 5, layout=channels_last(4)),
        normal(8, 4, 3, 3),
    )
    for call, lengths in [
        (lambda **out: dj.matmul(a, b, post_ops=["relu"], **out), (1, 32)),
        (lambda **out: dj.layer_norm(b, **out), (1, 70)),
        (lambda **out: dj.reorder(b, **out), (16, 1)),
        (lambda **out: dj.conv(image, filters, **out), (1, 4, 3, 3)),
    ]:
        plain = call()
        out = dynamic(plain.shape, dtype, lengths, scale_type)
        for _ in range(2):
            assert call(out=out) is out
            assert_quantized(out, *reference(plain, dtype, lengths, scale_type))


def test_quantize_into_out_and_in_place():
    x = guarded(np.rint(normal(9, 64) * 9).astype(np.int8))
    want = reference(x.astype(np.float32), S8, (1, 32))
    out = dj.Quantized(x, poisoned((9, 2)), dynamic=True)
    assert dj.quantize(x, "s8", out=out) is out
    assert_quantized(out, *want)


@pytest.mark.parametrize("dtype", [BF16, F16, E5M2, E4M3, E2M1, S8], ids=str)
def test_stochastic_rounding_is_unbiased(isa, dtype):
    grid = wide(np.arange(2**dtype.bits).astype(f"u{dtype.size}").view(dtype.numpy))
    grid = np.unique(grid[np.isfinite(grid)])
    chosen = np.array([0, len(grid) // 3, len(grid) // 2, len(grid) // 2 + 1, len(grid) - 2])
    low, high, shares = grid[chosen, None], grid[chosen + 1, None], np.array([[0.5], [0.125], [0.75], [0], [0.25]])
    x = np.broadcast_to(np.float32(low + shares * (high - low)), (5, 8191))
    y = wide(dj.reorder(x, out_dtype=dtype.name, post_ops=[("stochastic_round", 7)]))
    assert ((y == low) | (y == high)).all()
    assert (abs((y == high).mean(1, keepdims=True) - shares) <= 4 * np.sqrt(shares * (1 - shares) / 8191)).all()


def test_stochastic_rounding_follows_the_seed_and_the_index_alone():
    a, b, seed = normal(90, 33), normal(33, 200), np.array(1)
    rounding = {"post_ops": [("stochastic_round", seed)], "out_dtype": "f8_e5m2"}
    first = same_on_any_threads(lambda: dj.matmul(a, b, **rounding))
    assert_equal(dj.reorder(dj.matmul(a, b), "ba", **rounding), first)
    seed[...] = 2
    assert 0.2 < (dj.matmul(a, b, **rounding) != first).mean() < 0.5


def test_stochastic_rounding_in_windowed_kernels_and_under_scales():
    x, w, rounding = normal(1, 8, 9, 9, layout=channels_last(4)), normal(8, 8, 3, 3), [("stochastic_round", 3)]
    for call in (lambda **k: dj.conv(x, w, **k), lambda **k: dj.pool(x, "max", 2, **k)):
        assert_equal(call(post_ops=rounding, out_dtype="bf16"), dj.reorder(call(), post_ops=rounding, out_dtype="bf16"))
    values = np.append(np.float32(7), np.full(8191, 0.25, np.float32))
    assert abs(dj.dequantize(dj.quantize(values, "s4", post_ops=rounding))[1:].mean() - 0.25) < 0.02
    out = dj.Quantized(poisoned(values.shape, np.int8), 0.5)
    assert abs(dj.reorder(values, post_ops=rounding, out=out).values[1:].mean() - 0.5) < 0.03


def test_stochastic_rounding_keeps_nan_and_saturates():
    x = np.float32([np.nan, np.inf, -1e9, 0])
    assert_equal(dj.reorder(x, out_dtype="f16", post_ops=[("stochastic_round", 0)]), [np.nan, np.inf, -65504, 0])


def test_precomputed_reductions_are_not_needed_without_zero_points():
    a = np.rint(normal(3, 64) * 9).astype(np.int8)
    w = dj.pack(dj.quantize(normal(64, 9), "u4", group=32))
    sums = a.reshape(3, 2, 32).sum(2, dtype=np.int32)
    assert_close(dj.matmul(dj.Quantized(a, 0.5, reductions=sums), w), dj.matmul(dj.Quantized(a, 0.5), w), 640)


@pytest.mark.parametrize("layout", [None, "cdba", "ABcd4b4a"])
def test_compensation(isa, layout):
    w = guarded(normal(6, 7, 3, 3) * 90)
    want = np.clip(np.rint(w), -128, 127)
    y, zero_point, s8s8 = dj.reorder(w, layout, out_dtype="s8", compensation=("zero_point", "s8s8"))
    assert_equal(y, want)
    assert_equal(zero_point, -want.sum((1, 2, 3)))
    assert_equal(s8s8, -128 * want.sum((1, 2, 3)))
    assert_equal(dj.reorder(w, out_dtype="s8", compensation="zero_point", channels=(0, 1))[1], -want.sum((2, 3)))


X, VALUES = np.ones((4, 10), np.float32), np.ones((4, 10), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: dj.quantize(X, "int3"), "scheme is 'int3'"),
        (lambda out: dj.quantize(X, "f32"), "scheme is f32"),
        (lambda out: dj.quantize(X, "s8", group=0), "group is 0"),
        (lambda out: dj.quantize(X, "s8", group=(2,)), "group has 1 lengths"),
        (lambda out: dj.quantize(X, "s8", axis=2), "axis is 2"),
        (lambda out: dj.quantize(X, "s8", scale_dtype="s8"), "scale_dtype is s8"),
        (lambda out: dj.quantize(X, "s8", out=out), "use a Quantized"),
        (lambda out: dj.dequantize(X), "use a Quantized"),
        (lambda out: dj.dequantize(dj.Quantized(VALUES, X[:, :2], group=4), out=out), r"has \(1, 3\) of them"),
        (lambda out: dj.dequantize(dj.Quantized(VALUES, 1, reductions=X), out=out), "use s32 sums"),
        (lambda out: dj.reorder(X, out=dj.Quantized(out, 1.0, dynamic=True)), "out.scale is 1.0"),
        (lambda out: dj.reorder(X, out=dj.Quantized(out, X[:, :1].copy(), 3, dynamic=True)), "out.zero_point is 3"),
        (lambda out: dj.reorder(X, out=dj.Quantized(out, np.broadcast_to(X, X.shape), dynamic=True)), "read-only"),
        (lambda out: dj.reorder(X, out=dj.Quantized(out, X.copy(), dynamic=True), post_ops=["sum"]), "old values"),
        (lambda out: dj.reorder(X, out=out, post_ops=[("stochastic_round", 1), "relu"]), "comes last"),
        (lambda out: dj.reorder(X, out=out, post_ops=[("stochastic_round", 0.5)]), "seed is 0.5"),
        (lambda out: dj.reorder(X, compensation="zero_point"), "for integer weights"),
        (lambda out: dj.reorder(X, out=out, compensation="zp"), "zero_point"),
    ],
)
def test_bad_arguments(call, message):
    out = poisoned(X.shape, np.int8)
    with pytest.raises(dj.InvalidArguments, match=message):
        call(out)
    assert is_untouched(out)


def test_grouped_matmul_takes_the_math_modes():
    operands = X, np.ones((1, 10, 3), np.float32), [4]
    assert_equal(dj.grouped_matmul(*operands, fpmath="bf16", accumulation="relaxed"), np.full((4, 3), 10))
    with pytest.raises(dj.InvalidArguments, match="fpmath"):
        dj.grouped_matmul(*operands, fpmath="fast")
