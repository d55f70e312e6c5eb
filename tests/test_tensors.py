"""What whole models need beside oneDNN's primitives, against NumPy: integers, casts, padding, positions and scans."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import guarded, layouts, normal, shapes, transposed, written
from support.checks import assert_close, same_on_any_threads

import dnnjit as dj

LOW, HIGH = -(2**63), 2**63 - 1
EDGES = np.array([0, 1, -1, 2, -2, 3, -7, 63, 64, 2**31, -(2**31) - 1, 2**53 + 1, 2**53, LOW, LOW + 1, HIGH, HIGH - 1])
ON_INTEGERS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum},
    **{"ge": np.greater_equal, "lt": np.less, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift},
    **{
        "floor_div": np.floor_divide,
        "mod": np.mod,
        "fmod": np.fmod,
        "trunc_div": lambda a, b: (a - np.fmod(a, b)) // b,
    },
}


def identical(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def longs(*shape):
    return np.random.default_rng(shape).integers(LOW, HIGH, shape)


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_64_bit_arithmetic_is_exact(name, isa):
    a, b = guarded(EDGES[:, None]), guarded(EDGES)
    with np.errstate(all="ignore"):
        want = ON_INTEGERS[name](a, b).astype(np.int64)
    identical(written(lambda out: dj.binary(a, b, name, out=out), want.shape, want.dtype), want)


def test_a_python_integer_is_not_rounded():
    identical(dj.binary(EDGES, 2**53 + 1, "eq", out_dtype=bool), EDGES == 2**53 + 1)
    identical(dj.binary(2**62 + 1, EDGES, "sub"), 2**62 + 1 - EDGES)
    identical(dj.select(EDGES > 0, EDGES, HIGH - 2), np.where(EDGES > 0, EDGES, HIGH - 2))


def test_short_rows_of_integers_stay_exact():
    a, b = longs(3000, 3), longs(3)
    identical(dj.binary(a, b, "add"), a + b)
    identical(dj.reorder(np.broadcast_to(b, a.shape)), np.broadcast_to(b, a.shape))
    identical(dj.concat([a, a[:, :1]], 1), np.concatenate([a, a[:, :1]], 1))


def test_integer_powers():
    a, b = np.arange(-5, 6)[:, None], np.arange(27)
    identical(dj.binary(a, b, "pow"), a**b)
    identical(
        dj.binary(np.array([-1, -1, 1, 0, 2]), np.array([-3, 1000, -2, 100, -1]), "pow"), np.array([-1, 1, 1, 0, 0])
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8, bool])
@pytest.mark.parametrize("name", ["and", "xor", "shl", "shr", "floor_div", "mod"])
def test_narrow_integers(name, dtype):
    a, b = longs(37).astype(dtype) if dtype is not bool else longs(37) > 0, np.arange(7).astype(dtype)[:, None]
    with np.errstate(all="ignore"):
        identical(dj.binary(a, b, name), ON_INTEGERS[name](a, b).astype(dtype))


@pytest.mark.parametrize("name", ["abs", "neg", "sign", "square"])
def test_functions_of_one_long_integer(name):
    identical(dj.eltwise(EDGES, name), getattr(np, name.replace("neg", "negative"))(EDGES))


@pytest.mark.parametrize("name", ["fmod", "mod", "floor_div"])
def test_remainders_of_reals(name, real, isa):
    info, random = np.finfo(real), np.random.default_rng(0)
    spread = np.ldexp(random.uniform(-1, 1, 40), random.integers(info.minexp - info.nmant, info.maxexp, 40))
    edges = [0, -0.0, 1, -1, 5.5, -5.5, 6, 0.1, 0.3, -1e7, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan]
    a, b = (values := np.array([*edges, *spread], real))[:, None], values
    with np.errstate(all="ignore"):
        got, want = dj.binary(a, b, name), ON_INTEGERS[name](a, b)
    np.testing.assert_allclose(got, want, 2 * info.eps if name == "floor_div" else 0)  # NumPy rounds it twice
    identical(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_a_power_of_integers_wraps_in_s64_and_saturates_elsewhere():
    a, b = np.int64([[3], [-2], [-1], [0]]), np.int64([0, 5, 63, 64, 100, 2**30 + 1])
    identical(dj.binary(a, b, "pow"), a**b)
    want = np.clip(a.astype(float) ** np.float64([0, 5, 63, 64, 100, 101]), -(2**31), 2**31 - 1)
    identical(dj.binary(np.int32(a), np.int32(b), "pow"), np.int32(want))


def test_powers_of_reals_and_logic():
    a, b = abs(normal(5, 1)), normal(19)
    assert_close(dj.binary(a, b, "pow"), a.astype(float) ** b)
    a, b = np.float32([0, 2, np.nan])[:, None], np.array([0, -1])
    for name in ("logical_and", "logical_or", "logical_xor"):
        identical(dj.binary(a, b, name), getattr(np, name)(a, b))


TYPES = [np.float64, np.float32, np.float16, np.int64, np.int32, np.int8, np.uint8, bool]


@pytest.mark.parametrize("source", TYPES)
def test_casts(source):
    values = np.linspace(0, 120, 67) if np.dtype(source).kind == "f" else np.array([*EDGES, 2**60 + 2**36 + 1, 300])
    x = guarded(values.astype(source))
    for dtype in TYPES:
        with np.errstate(over="ignore"):
            identical(dj.cast(x, dtype), x.astype(dtype))


def test_reals_are_cut_towards_zero_and_saturate(isa):
    x = np.float32([-1.9, -0.5, 2.99, np.nan, 1e30, -np.inf])
    identical(dj.cast(x, "s64"), np.array([-1, 0, 2, 0, HIGH, LOW]))
    identical(dj.cast(x.astype(ml_dtypes.bfloat16), "s8"), np.int8([-1, 0, 2, 0, 127, -128]))


@pytest.mark.parametrize("bounds", [(5,), (0,), (3, -40, -3), (4, 2), (HIGH - 5, HIGH), (0.5, 9, 0.25), (1, -2.0, -1)])
def test_arange(bounds):
    want = np.arange(*bounds)
    identical(dj.arange(*bounds), want if want.dtype == np.int64 else want.astype(np.float32))


def test_full_and_iota():
    identical(dj.full((3, 11), HIGH), np.full((3, 11), HIGH))
    identical(dj.full(5, True), np.full(5, True))
    identical(dj.full((), np.array([-np.inf], np.float16)), np.full((), -np.inf, np.float16))
    for axis, want in enumerate(np.indices((3, 40, 5), np.int32)):
        identical(
            written(lambda out, a=axis: dj.iota(out.shape, a, out=out), want.shape, np.int32, transposed(3)), want
        )


@given(st.data())
def test_pad(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 11), min_size=1, max_size=3)))
    mode, dtype = data.draw(st.sampled_from(["constant", "edge", "reflect", "wrap"])), data.draw(st.sampled_from(TYPES))
    pairs = [(data.draw(st.integers(0, n - 1)), data.draw(st.integers(0, n - 1))) for n in shape]
    x = guarded(longs(*shape).astype(dtype) if dtype is np.int64 else abs(9 * normal(*shape)).astype(dtype))
    want = np.pad(x, pairs, mode, **({"constant_values": 3} if mode == "constant" else {}))
    layout = data.draw(layouts(len(shape), output=True))
    identical(written(lambda out: dj.pad(x, pairs, mode, 3, out=out), want.shape, dtype, layout), want)


def test_negative_padding_cuts():
    identical(dj.pad(np.int32([1, 2, 3, 4]), [(-2, 1)], "edge"), np.int32([3, 4, 4]))


@given(st.data())
def test_argmax_and_argmin(data):
    shape = data.draw(shapes(1, 3).filter(all))
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    values = np.rint(normal(*shape))
    values[values > 1] = data.draw(st.sampled_from([2, np.nan, np.inf]))
    x, name = guarded(values, data.draw(layouts(len(shape)))), data.draw(st.sampled_from(["argmax", "argmin"]))
    identical(getattr(dj, name)(x, axis, keepdims=True), getattr(np, name)(x, axis, keepdims=True))


def test_positions_in_long_and_hard_rows(isa):
    x = np.zeros((2, 70_001), np.float32)
    x[0, [66_000, 69_000]], x[1] = 1, -np.inf
    identical(same_on_any_threads(lambda: dj.argmax(x, 1)), np.array([66_000, 0]))
    identical(dj.argmax(x, 1, last=True), np.array([69_000, 70_000]))
    identical(dj.argmax(np.array([2**62, 2**62 + 1, 2**62])), np.array(1))


@pytest.mark.parametrize("shape", [(5, 9), (40, 37), (70_000, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_long_integers_and_booleans(shape, axis):
    x = longs(*shape)
    for name in ("sum", "max", "min"):
        identical(dj.reduce(x, name, axis), getattr(x, name)(axis))
    identical(dj.reduce(x > HIGH * 0.9, "any", axis), (x > HIGH * 0.9).any(axis))
    identical(dj.reduce(x > LOW * 0.9, "all", axis), (x > LOW * 0.9).all(axis))
    identical(dj.reduce(x > 0, "sum", axis, out_dtype="s64"), (x > 0).sum(axis))


@given(st.data())
def test_cumsum(data):
    shape = data.draw(shapes(1, 3))
    axis, reverse = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.booleans())
    values = data.draw(st.sampled_from([normal(*shape), longs(*shape), longs(*shape) > 0]))
    x, flip = guarded(values, data.draw(layouts(len(shape)))), (lambda a: np.flip(a, axis) if reverse else a)
    want = flip(np.cumsum(flip(x), axis))
    identical(written(lambda out: dj.cumsum(x, axis, reverse=reverse, out=out), shape, want.dtype), want)


def test_cumsum_in_place(isa):
    x = normal(19, 37).copy()
    want = np.cumsum(x, 1)
    identical(dj.cumsum(x, out=x), want)


def test_safe_softmax_keeps_nan_and_gives_zeros_for_a_masked_row(isa):
    x = normal(4, 37).copy()
    x[0], x[1], x[1, 5], x[2, 3:] = -np.inf, -np.inf, np.nan, -np.inf
    with np.errstate(all="ignore"):
        sums = np.log(np.exp(x.astype(float)).sum(1, keepdims=True))
    sums[0] = 0
    y, statistics = dj.safe_softmax(x, return_stats=True)
    assert_close(y, np.exp(x - sums))
    assert_close(statistics, sums, 1)


@pytest.mark.parametrize("return_stats", [False, True])
def test_a_masked_row_of_safe_softmax_has_no_gradient(return_stats):
    _, back = dj.vjp(dj.safe_softmax, np.float32([[0, 0], [-np.inf, -np.inf]]), return_stats=return_stats)
    identical(back(np.float32([[4, 0], [1, 2]]))[0], np.float32([[1, -1], [0, 0]]))


def test_traced_integers_and_booleans_behave_as_numpys():
    def function(ids, x):
        hashed = (ids * 0x9E3779B97F4A7C1 >> 7 ^ ids) % 1009 // 3
        return hashed, ~(ids > 0) & (x < 1) | (ids == 2**53), (x * 3).astype(np.int32) ** 2, -ids, x.argmax(), ~ids

    for got, want in zip(dj.compile(function)(EDGES, normal(17)), function(EDGES, normal(17)), strict=True):
        identical(got, want)


def test_fusion_keeps_integers_exact():
    def function(x):
        padded = dj.pad(dj.cumsum(x + dj.arange(17)), 1, "edge")
        return dj.cast(padded, "s32") * 0.5, dj.concat([padded, x]) - 1, dj.reduce(dj.reorder(x), "max") - x

    for got, want in zip(dj.compile(function)(EDGES), dj.compile(function, fuse=False)(EDGES), strict=True):
        identical(got, want)


def test_verbose_knows_these_operations(capsys):
    with dj.config(verbose="all"):
        dj.argmax(dj.safe_softmax(dj.cast(dj.cumsum(dj.pad(dj.binary(dj.arange(5), dj.full(5, 3), "mod"), 1)), "f32")))
    assert capsys.readouterr().out.count(",exec,") == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dj.binary(normal(2), 1, "and"), "bits of integers"),
        (lambda: dj.binary(EDGES, 2**70, "add"), "s64 cannot hold"),
        (lambda: dj.cast(EDGES), "name the result's type"),
        (lambda: dj.arange(0, 5, 0), "no step of 0"),
        (lambda: dj.arange(0, 1e300), "too large"),
        (lambda: dj.full((-1,), 0), "0 or more"),
        (lambda: dj.pad(normal(0), 3, "reflect"), "no elements for reflect"),
        (lambda: dj.pad(normal(3), [1, 1]), "each of 1 dimensions"),
        (lambda: dj.pad(normal(3), -2), "cuts more"),
        (lambda: dj.argmax(normal(0)), "no elements"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        call()


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 5)])
@pytest.mark.parametrize("padding", [[(3, 0), (0, 9)], [(7, 20), (41, 5)]])
def test_a_border_may_be_longer_than_its_axis(mode, shape, padding):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(dj.pad(x, padding, mode), np.pad(x, padding, mode))
    np.testing.assert_array_equal(dj.compile(lambda x: dj.pad(x + 1, padding, mode) - 1)(x), np.pad(x, padding, mode))
