"""Activations and transcendental functions against float64 (for f32) and mpmath (for f64), on every instruction set."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import scipy.special

import dnnjit as dj
from dnnjit.expr import functions
from dnnjit.expr.activations import ACTIVATIONS
from dnnjit.expr.node import X, number, walk
from dnnjit.machine import host

ULPS = 4
CANCELLED = {np.float32: 1e-7, np.float64: 2e-16}
TYPES = list(CANCELLED)
LEVELS = list({(level.vector_bytes, level.fused): level.name for level in host.levels()}.values())  # the rest agree
inf, nan = np.inf, np.nan


def each(function):
    return np.frompyfunc(function, 1, 1)


# The oracles are written once, over either of these. mpmath's arguments are cut off far past where f64 saturates.
DOUBLE = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "rint", "sin", "cos")},
    erf=scipy.special.erf,
    normal=scipy.special.ndtr,
    real=float,
)
EXACT = SimpleNamespace(
    **{name: each(getattr(mpmath, name)) for name in ("log", "log1p", "sqrt", "sin", "cos")},
    **{
        name: each(lambda x, f=f: f(max(-5000, min(x, 5000))))
        for name, f in dict(exp=mpmath.exp, expm1=mpmath.expm1, tanh=mpmath.tanh, erf=mpmath.erf).items()
    },
    normal=each(lambda x: mpmath.ncdf(max(-100, min(x, 100)))),
    rint=each(mpmath.nint),
    real=mpmath.mpf,
)


def gated(x, gate):
    """x times a gate that closes faster than x grows."""
    return np.where(gate == 0, 0, x * gate)


def logistic(m, x):
    return m.exp(np.minimum(x, 0)) / (1 + m.exp(-abs(x)))


def soft_relu(m, x, alpha):
    return np.where(alpha * x > 0, x, 0) + m.log1p(m.exp(-abs(alpha * x))) / alpha


def gelu_tanh(m, x):
    slope = m.real("1.5957691216057307117597842397375")  # 2 sqrt(2 / pi)
    return gated(x, logistic(m, (x + x**3 * m.real("0.044715")) * slope))


def hardsigmoid(x, alpha, beta):
    return np.clip(x * alpha + beta, 0, 1)


def power(x, y):
    """C's pow, which NumPy's `**` is not for a scalar exponent of 0.5."""
    return np.power(x * 1, np.full(x.shape, y, x.dtype))  # the product quiets a signalling NaN, which C leaves open


@dataclass(frozen=True)
class Case:
    name: str
    oracle: Callable
    parameters: tuple = ()
    cancels: Callable = lambda x: False  # where the absolute bound applies
    formula: object = None  # an Expr, for a function that is not an activation


# Parameters are exact in f32, so that one oracle serves both types, and have enough bits that products round.
ODD, SMALL = float(np.float32(1.702)), float(np.float32(0.01))
EXPONENTS = (0, 1, 2, 3, 4, 0.5, 1.5, -0.5, -1, -2, ODD, -SMALL, 7, -6, -251, 3000.5)
CASES = [
    Case("abs", lambda m, x: abs(x)),
    *(Case(name, lambda m, x: np.clip(x, -2, 3), (-2, 3)) for name in ("clip", "clip_v2")),
    Case("elu", lambda m, x: np.where(x > 0, x, m.expm1(x))),
    Case("elu", lambda m, x: np.where(x > 0, x, -ODD * m.expm1(x)), (-ODD,)),
    Case("exp", lambda m, x: m.exp(x)),
    Case("gelu_erf", lambda m, x: gated(x, m.normal(x)), cancels=lambda x: x < -0.5),
    Case("gelu_tanh", gelu_tanh, cancels=lambda x: x < -0.5),
    Case("hardsigmoid", lambda m, x: hardsigmoid(x, m.real(1) / 6, 0.5), cancels=lambda x: x < -1.5),
    Case("hardsigmoid", lambda m, x: hardsigmoid(x, -2, 3), (-2, 3)),
    Case("hardswish", lambda m, x: gated(x, hardsigmoid(x, m.real(1) / 6, 0.5)), cancels=lambda x: x < -1.5),
    Case("hardswish", lambda m, x: gated(x, hardsigmoid(x, -2, 3)), (-2, 3)),
    Case("linear", lambda m, x: x),
    Case("linear", lambda m, x: x + 3, (1, 3)),
    Case("linear", lambda m, x: ODD * x, (ODD,)),
    Case("linear", lambda m, x: 3 - 2 * x, (-2, 3)),
    Case("linear", lambda m, x: np.where(x != x, x, 3), (0, 3)),
    Case("log", lambda m, x: m.log(x)),
    *(Case(f"log{base}", lambda m, x, base=base: m.log(x) / m.log(m.real(base))) for base in (2, 10)),
    Case("logistic", logistic),
    Case("mish", lambda m, x: gated(x, m.tanh(soft_relu(m, x, 1)))),
    *(Case("pow", lambda m, x, y=y: power(x, y), (1, y)) for y in EXPONENTS),
    Case("pow", lambda m, x: -ODD * power(x, SMALL), (-ODD, SMALL)),
    Case("relu", lambda m, x: np.maximum(x, 0)),
    Case("relu", lambda m, x: np.where(x > 0, x, -2 * x), (-2,)),
    Case("round", lambda m, x: m.rint(x)),
    *(Case("soft_relu", lambda m, x, a=a: soft_relu(m, x, a), (a,)) for a in (1, -1, ODD, -SMALL)),
    Case("sqrt", lambda m, x: m.sqrt(x)),
    Case("square", lambda m, x: x * x),
    Case("swish", lambda m, x: x / 2, (0,)),
    *(Case("swish", lambda m, x, a=a: gated(x, logistic(m, a * x)), (a,)) for a in (1, ODD, -SMALL)),
    Case("tanh", lambda m, x: m.tanh(x)),
    *(Case(name, lambda m, x, name=name: getattr(m, name)(x)) for name in ("erf", "sin", "cos")),
    *(
        Case(name, lambda m, x, name=name: getattr(np, name)(x.astype(float)))
        for name in ("ceil", "floor", "sign", "trunc")
    ),
    Case("neg", lambda m, x: -x),
    Case("reciprocal", lambda m, x: 1 / x),
    Case("rsqrt", lambda m, x: 1 / m.sqrt(x)),
    Case("expm1", lambda m, x: m.expm1(x), formula=functions.expm1(X)),
    Case("log1p", lambda m, x: m.log1p(x), formula=functions.log1p(X)),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda c: ":".join([c.name, *map("{:g}".format, c.parameters)]))
every_type = pytest.mark.parametrize("dtype", TYPES)


@pytest.fixture(params=LEVELS)
def level(request):
    with dj.config(max_isa=request.param):
        yield


def special_values(dtype):
    info = np.finfo(dtype)
    positive = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, inf, nan], dtype)
    return np.concatenate([positive, -positive])


def inputs(dtype, count, seed=0):
    """`count` values strided through all bit patterns, as many at each ordinary scale, and runs at the hard points."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    unsigned = np.dtype(f"u{info.bits // 8}")
    stride = (1 << info.bits) // count
    patterns = np.arange(count, dtype=unsigned) * stride + rng.integers(0, stride, count, dtype=unsigned)
    underflow = -np.log(info.smallest_subnormal)
    scales = [rng.uniform(-s, s, count) for s in (0.6, 2.5, 9, 40, 1.1 * underflow, 1.1 * underflow / SMALL)]
    hard = np.array(
        [np.log(2) / 4, np.log(2) / 2, 0.5**0.5, 1, 2**0.5, np.log(info.max), -np.log(info.tiny), underflow]
    )
    steps = np.geomspace(info.eps, 0.03, count // 32)
    runs = np.outer([*hard, *-hard], 1 + np.concatenate([steps, -steps])).ravel()
    return np.concatenate([patterns.view(dtype), *scales, runs, special_values(dtype)], dtype=dtype)


def ulp(values, dtype):
    info = np.finfo(dtype)
    return np.ldexp(1.0, np.frexp(np.clip(abs(values), info.tiny, info.max))[1] - 1 - info.nmant)


def truth(oracle, x):
    """The true values as f64, and how many ulp that leaves out."""
    want, rest = np.array(oracle(DOUBLE, x.astype(np.float64)), np.float64), np.zeros(x.shape)
    if x.dtype == np.float64:
        regular = np.isfinite(x) & np.isfinite(want) & (x != 0)
        with mpmath.workprec(100):
            exact = oracle(EXACT, each(mpmath.mpf)(x[regular]))
            want[regular] = exact.astype(np.float64)
            rest[regular] = ((exact - want[regular]) / ulp(want[regular], x.dtype)).astype(np.float64)
    return want, rest


def errors(got, want, rest=0):
    """In ulp. A NaN, or an overflow, must be matched exactly."""
    same = np.isnan(got) & np.isnan(want) | np.isinf(got) & (got == want.astype(got.dtype))
    return np.where(same, 0, np.nan_to_num(abs((got - want) / ulp(want, got.dtype) - rest), nan=inf))


@np.errstate(all="ignore")
def check(case, x):
    want, rest = truth(case.oracle, x)
    absolute = np.where(case.cancels(x) & np.isfinite(x), CANCELLED[x.dtype.type] / ulp(want, x.dtype), 0)
    for name in LEVELS:
        with dj.config(max_isa=name):
            got = dj.eltwise(x, case.name if case.formula is None else case.formula, *case.parameters)
        assert got.dtype == x.dtype
        error = errors(got, want, rest)
        i = np.argmax(error / np.maximum(ULPS, absolute))
        assert error[i] <= max(ULPS, absolute[i]), f"{name}: {got[i]!r} at {x[i]!r} is {error[i]} ulp from {want[i]!r}"
        limits = np.isinf(x)
        np.testing.assert_array_equal(got[limits], want[limits].astype(x.dtype))


@every_type
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_the_nearest_approaches_to_multiples_of_half_pi(name, dtype):
    worst = [16367173 * 2.0**72, 6381956970095103 * 2.0**797 if dtype == np.float64 else 0]
    turns = np.concatenate([np.arange(300), np.geomspace(300, 2.0**40, 600).round(), [29, 204551, 9206271]])
    check(next(case for case in CASES if case.name == name), np.array([*worst, *turns * (np.pi / 2)], dtype))


def test_every_activation_has_a_case():
    assert {case.name for case in CASES if case.formula is None} == set(ACTIVATIONS)


@every_case
@every_type
def test_accuracy(case, dtype):
    check(case, inputs(dtype, 1 << 14 if dtype == np.float32 else 1 << 8))


@pytest.mark.slow
@every_case
@every_type
def test_accuracy_densely(case, dtype):
    for seed in range(1, 9):
        check(case, inputs(dtype, 1 << 18 if dtype == np.float32 else 1 << 10, seed))


@every_type
@np.errstate(all="ignore")
def test_exp_nonpositive(dtype, level):
    formula, x = functions.exp_nonpositive(X), -abs(inputs(dtype, 1 << 14 if dtype == np.float32 else 1 << 8))
    got, (want, rest) = dj.eltwise(x, formula), truth(lambda m, x: m.exp(x), x)
    flushed = (got == 0) & (want < np.finfo(dtype).tiny)
    assert errors(got, want, rest)[~flushed].max() <= ULPS
    edges = np.array([0, -0.0, -inf, -1e30, nan], dtype)
    np.testing.assert_array_equal(dj.eltwise(edges, formula), [1, 1, 0, 0, nan])


@every_type
@np.errstate(all="ignore")
def test_power_has_the_special_cases_of_c(dtype, level):
    x = special_values(dtype)
    for y in (*x, 2**24 - 1, 1 - 2**24):
        got, want = dj.eltwise(x, X ** number(y)), power(x.astype(np.float64), y)
        assert errors(got, want).max() <= ULPS, y
        real = ~np.isnan(want)
        np.testing.assert_array_equal(np.signbit(got[real]), np.signbit(want[real]))


@pytest.mark.parametrize(
    ("name", "parameters", "x", "want"),
    [
        ("relu", (), [nan, -1, 7], [nan, 0, 7]),
        ("clip", (0, 6), [nan, -1, 7], [nan, 0, 6]),
        ("gelu_erf", (), [inf, 3e38, 20, -20, -3e38, -inf], [inf, 3e38, 20, 0, 0, 0]),
        ("gelu_tanh", (), [inf, 3e38, 20, -20, -3e38, -inf], [inf, 3e38, 20, 0, 0, 0]),
        *((name, (), [inf, 3e38, -3e38, -inf], [inf, 3e38, 0, 0]) for name in ("swish", "mish", "hardswish")),
        ("soft_relu", (), [-50, 0, 89, 1e4], [1.92875e-22, 0.6931472, 89, 1e4]),
    ],
)
def test_faults_known_from_onednn(name, parameters, x, want, level):
    got = dj.eltwise(np.resize(np.float32(x), 67), name, *parameters)
    np.testing.assert_allclose(got, np.resize(np.float32(want), 67), rtol=2e-7)


@pytest.mark.parametrize("name", ["gelu_erf", "gelu_tanh"])
def test_gelu_keeps_relative_accuracy_where_it_cancels(name, level):
    x = np.linspace(-2.5, -0.5, 10_000, dtype=np.float32)
    want, _ = truth(next(case.oracle for case in CASES if case.name == name), x)
    np.testing.assert_allclose(dj.eltwise(x, name), want, rtol=4e-6)


@pytest.mark.parametrize(("name", "bounds"), [("tanh", (-1, 1)), ("logistic", (0, 1))])
def test_bounded_functions_stay_in_range(name, bounds, level):
    got = dj.eltwise(inputs(np.float32, 1 << 14), name)
    assert (np.nanmin(got), np.nanmax(got)) == bounds


@pytest.mark.parametrize("name", ["relu", "elu", "swish", "soft_relu", "linear", "hardswish", "clip", "pow"])
def test_a_new_parameter_compiles_nothing(name):
    x, count = np.ones(67, np.float32), len(ACTIVATIONS[name].defaults)
    dj.eltwise(x, name, *(0.3, 2.3)[:count])
    compiles = dj.cache_info().compiles
    dj.eltwise(x, name, *(0.7, 2.7)[:count])
    assert dj.cache_info().compiles == compiles


def test_an_unused_parameter_may_be_zero():
    x = np.float32([-1, 0.5])
    np.testing.assert_array_equal(dj.eltwise(x, "tanh", 0, 0), dj.eltwise(x, "tanh"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gelu",), "gelu_erf"),
        (("clip",), "alpha has no default"),
        (("clip", 0), "beta has no default"),
        (("clip", 6, 0), "above the upper bound"),
        (("pow", 2), "beta has no default"),
        (("soft_relu", 0), "divides by it"),
        (("tanh", 2), "has no alpha"),
        (("relu", 0, 6), "has no beta"),
        (("elu", "1"), "use a number"),
        (("elu", nan), "real number"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.eltwise(np.ones(3, np.float32), *arguments)


def test_expand_leaves_only_primitives():
    roots = [functions.tanh(functions.exp(X) ** X), functions.gelu_erf(functions.mish(X))]
    assert not {node.op for node in walk(functions.expand(roots, 32, True))} & functions.FUNCTIONS


@every_type
def test_the_logarithm_of_a_power_of_its_base_is_whole(level, dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(dj.eltwise(np.ldexp(dtype(1), twos), "log2"), twos)
    tens = np.arange(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    np.testing.assert_array_equal(dj.eltwise(dtype([f"1e{n}" for n in tens]), "log10"), tens)
