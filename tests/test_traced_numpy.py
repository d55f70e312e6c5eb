"""Every NumPy spelling on traced values gives NumPy's type and values, or is refused where NumPy refuses it."""

import operator
import random
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import dnnjit as dj
from dnnjit.frontends.tracing import ufuncs

TYPES = [np.dtype(t) for t in (bool, np.int8, np.uint8, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, "f4", "f8")]
STAND_INS = {"int16": "int32", "uint64": "int64"}  # for the types that dnnjit lacks
NUMBERS = [True, 2, -3, 300, 2**40, 0.1, 0.5, -np.inf, 1e10, np.float32(0.1), np.float64(0.1), np.int64(3)]
UNARY, BINARY = (sorted(name for name in ufuncs.NAMES if getattr(np, name).nin == n) for n in (1, 2))
OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "matmul",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]
REDUCTIONS = ("sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin")
# Each library rounds these in its own way. All others agree in every bit.
INEXACT = {"exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "power", "pow", "ipow"}
INEXACT |= {"floor_divide", "floordiv", "ifloordiv", "matmul", "imatmul", "sum", "prod", "mean"}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def is_float(dtype):
    return dtype.kind not in "biu"


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True, True])
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        return np.array([0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, 300, info.max, info.tiny, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array([0, 1, -1, 2, 3, -7, 8, 31, 64, 100, 2**24 + 1, 2**53 + 1, info.min, info.max]).astype(dtype)


def moderate(dtype, *shape):
    """For sums, whose order is free: floats that add exactly, and integers of any size."""
    values = np.array([1, -2, 0.5, 4, -1], dtype) if is_float(dtype) else edges(dtype)
    return np.random.default_rng(shape).choice(values, shape)


def check(name, function, *arguments):
    try:
        want = np.asarray(function(*(x.copy() for x in arguments)))
    except (TypeError, ValueError, OverflowError):
        with pytest.raises(dj.InvalidArguments):
            dj.compile(function)(*arguments)
        return
    got = dj.compile(function)(*(x.copy() for x in arguments))
    if "matmul" in name and want.dtype == np.float32:  # ml_dtypes has no loop for it, so NumPy widens bf16
        want = want.astype(np.add(arguments[0][0, 0], arguments[1][0, 0]).dtype if name == "matmul" else want.dtype)
    assert (got.dtype, got.shape) == (STAND_INS.get(want.dtype.name, want.dtype), want.shape)
    if not is_float(got.dtype):
        np.testing.assert_array_equal(got, want.astype(got.dtype))
        return
    info, is_inexact = ml_dtypes.finfo(got.dtype), name in INEXACT
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_allclose(got, want, 4 * float(info.eps) * is_inexact, float(info.smallest_subnormal) * is_inexact)
    if name not in ("maximum", "minimum", "max", "min", "sign", "sum", "mean", "matmul", "imatmul"):
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def function_of(name):
    return getattr(np if name in ufuncs.NAMES else operator, name)


def unary(name, dtype):
    x = edges(dtype)
    check(name, function_of(name), x[x != 0] if name == "reciprocal" and not is_float(dtype) else x)


def binary(name, first, second):
    a, b = np.broadcast_arrays(edges(first)[:, None], edges(second))
    if "matmul" in name:
        a, b = moderate(first, 3, 5), moderate(second, 5, 5)
    check(name, function_of(name), a, b)
    if "pow" in name and second.kind == "i":  # the negative exponents made that one an error
        check(name, function_of(name), a, np.maximum(b, 0))


def with_number(name, dtype, number):
    check(name, lambda x: function_of(name)(x, number), edges(dtype))
    check(name, lambda x: function_of(name)(number, x), edges(dtype))


def into_out(name, dtype, other):
    x = moderate(dtype, 2, 5)
    if name in REDUCTIONS:
        x = abs(x) if is_float(dtype) else x if name == "sum" else (x & 63).astype(dtype)  # so that out holds a maximum
        check(name, lambda x, out: getattr(x, name)(1, out=out), x, np.zeros(2, other))
    else:
        check(name, lambda x, out: function_of(name)(x[0], x[1], out=out), x, np.zeros((3, 5), other))


def reduction(name, dtype, axis):
    x = moderate(dtype, 3, 7) if name in INEXACT else np.stack([edges(dtype), edges(dtype)[::-1]])
    check(name, lambda x: getattr(x, name)(axis), x)
    check(name, lambda x: getattr(np, name)(x, axis, keepdims=True), x)


def typed_reduction(name, dtype, other):
    x = abs(moderate(dtype, 3, 5)) if is_float(dtype) or not is_float(other) else np.ones((3, 5), dtype)
    check(name, lambda x: getattr(x, name)(1, other), x)


def conversion(name, dtype, other):
    x = edges(dtype)
    if is_float(dtype) and other.kind in "iu":  # C leaves the rest undefined, and ml_dtypes differs beyond the range
        limits = np.iinfo(other if dtype == ml_dtypes.bfloat16 else np.int32)
        x = x[(x.astype(np.float64) >= limits.min) & (x.astype(np.float64) <= limits.max)]
    check(name, (lambda x, y: x.astype(other)) if name == "astype" else assigned, x, np.zeros(x.shape, other))


def assigned(x, y):
    y[...] = x
    return y


IN_PLACE = [f"i{name.rstrip('_')}" for name in OPERATORS[:13]]
GROUPS = {
    unary: product([*UNARY, "neg", "pos", "abs", "inv"], TYPES),
    binary: product(dict.fromkeys([*BINARY, *OPERATORS, *IN_PLACE]), TYPES, TYPES),
    with_number: product([name for name in [*BINARY, "pow"] if name != "matmul"], TYPES, NUMBERS),
    into_out: product(["add", "divide", "less", "sum", "max"], TYPES, TYPES),
    reduction: product(REDUCTIONS, TYPES, [None, 0, -1]),
    typed_reduction: product(["sum", "prod"], TYPES, TYPES),
    conversion: product(["astype", "assign"], TYPES, TYPES),
}
SAMPLED = 30  # of each group, in the quick run


def cases():
    for group, members in GROUPS.items():
        members = list(members)
        quick = set(random.Random(group.__name__).sample(range(len(members)), SAMPLED))
        for number, member in enumerate(members):
            marks = [] if number in quick else [pytest.mark.slow]
            yield pytest.param(group, member, marks=marks, id="-".join([group.__name__, *map(str, member)]))


@pytest.mark.parametrize(("group", "member"), list(cases()))
def test_against_numpy(group, member):
    group(*member)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.sum(), np.int32([2**31 - 1] * 2)),
        (lambda x: abs(-(x * x + x)) ** 7 // -1, np.int8([-128, 127, 100])),
        (lambda x: x.mean(), np.int32([2**24 + 1] * 3)),
        (lambda x: x + x, np.array([True, False])),
        (lambda x: x**2, np.array([True, False])),
        (lambda x: x < 2**70, np.int64([2**63 - 1])),
        (lambda x: x + 2**70, np.int64([1])),
        (lambda x: x == 0.1, np.float16([0.1])),
        (lambda x: x * [0.1, 0.2], np.float32([1, 3])),
        (lambda x: assigned([2**60 + 1, 3], x), np.int64([0, 0])),
        (lambda x: (x @ np.eye(2, dtype="f") + 0.5).astype(np.uint8), np.float32([[-1.7, 300]] * 40)),
    ],
)
def test_what_dnnjits_own_functions_do_otherwise(function, x):
    check("", function, x)


def test_quantized_and_packed_operands_keep_their_operators():
    w, x = np.int8([[1, 2], [3, 4]]), np.float32([[1, -1]])
    quantized = dj.Quantized(w, 0.5)
    got = dj.compile(lambda x: (x @ quantized, x @ dj.pack(quantized), x @ dj.pack(w), x + quantized))(x)
    for pair in zip(got, (x @ w / 2, x @ w / 2, x @ w, x + w / 2), strict=True):
        np.testing.assert_array_equal(*pair)
