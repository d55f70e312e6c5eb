"""reduce, batch_norm and group_norm."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import guarded, layouts, normal, operands, shapes, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.images import LAYOUTS, image_layouts

import dnnjit as dj

PLAIN = {"max": np.max, "min": np.min, "sum": np.sum, "mul": np.prod, "mean": np.mean}
NORMS = ["norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"]


def reduced(x, algorithm, axis=None, keepdims=False, p=2, eps=0):
    """In extended precision, since NumPy adds along an outer axis in one chain, whose error would show in f64."""
    x, along = wide(x).astype(np.longdouble), {"axis": axis, "keepdims": keepdims}
    if algorithm in NORMS:
        total = (np.maximum if algorithm.endswith("max") else np.add)((abs(x) ** p).sum(**along), eps)
        return total if "power_p" in algorithm else total ** (1 / p), 0
    want = PLAIN[algorithm](x, **along)
    if algorithm == "mul":  # each factor's rounding stays in a product, and they add up as a random walk
        return want, abs(want) * (x.size / want.size) ** 0.5
    return want, PLAIN[algorithm](abs(x), **along) if algorithm in ("sum", "mean") else 0


@settings(max_examples=4)
@given(data=st.data(), shape=shapes(1).filter(all), keepdims=st.booleans())
@pytest.mark.parametrize("algorithm", [*PLAIN, *NORMS])
def test_reduce(isa, algorithm, data, shape, keepdims):
    real, rank = data.draw(st.sampled_from([np.float32, np.float64])), len(shape)
    axis = data.draw(st.sets(st.integers(0, rank - 1), min_size=1).map(tuple) | st.integers(-rank, -1) | st.none())
    x = data.draw(operands(shape, real))
    x = guarded(1 + x / 64, data.draw(layouts(rank))) if algorithm == "mul" else x
    options = {"p": data.draw(st.sampled_from([2, 1, 3, 1.5])), "eps": 2.5} if algorithm in NORMS else {}
    want, magnitude = reduced(x, algorithm, axis, keepdims, **options)
    call = partial(dj.reduce, x, algorithm, axis, keepdims=keepdims, **options)
    got = written(lambda out: call(out=out), want.shape, real, data.draw(layouts(want.ndim, output=True)))
    assert_close(got, want, magnitude)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [None, 1, (2, 3), (0, 2, 3), (1, 3)], ids=str)
@pytest.mark.parametrize("algorithm", ["sum", "max"])
def test_large_reductions_are_independent_of_threads_and_keep_nan(isa, algorithm, axis, layout):
    x = normal(3, 17, 67, 71, layout=LAYOUTS[layout](4))
    assert_close(same_on_any_threads(lambda: dj.reduce(x, algorithm, axis)), *reduced(x, algorithm, axis))
    x[2, 16, 66, 70], x[0, 3, 5, 5] = np.nan, np.inf
    assert_close(dj.reduce(x, algorithm, axis), *reduced(x, algorithm, axis))


@pytest.mark.parametrize("algorithm", ["sum", "mean", "norm_lp_sum"])
@pytest.mark.parametrize("axis", [None, 0, (0, 1)], ids=str)
def test_the_roundings_of_a_broadcast_do_not_pile_up(algorithm, axis):
    x = np.broadcast_to(wide(normal(9)) / 3, (400, 3, 9))
    assert_close(dj.reduce(x, algorithm, axis), *reduced(x, algorithm, axis))


@pytest.mark.parametrize(("algorithm", "want"), [("sum", 0), ("mul", 1), ("norm_lp_sum", 0)])
def test_an_empty_reduction_gives_the_identity(algorithm, want):
    assert_equal(dj.reduce(normal(3, 0), algorithm, 1), [want] * 3)
    assert dj.reduce(normal(0, 3), algorithm, 1).shape == (0,)


def test_reduce_takes_post_ops(isa):
    x, offsets = normal(19, 67), normal(19)
    want, magnitude = reduced(x, "mean", 1)
    got = dj.reduce(x, "mean", 1, post_ops=[("add", offsets), "relu"])
    assert_close(got, np.maximum(want + offsets, 0), magnitude + abs(offsets))


def normalized(x, groups, scale=None, shift=None):
    """The result, its magnitude, and the rows that share statistics. Without `groups` it is the batch norm."""
    order = (0, 1) if groups else (1, 0)
    moved = x.swapaxes(0, order[0])
    rows = moved.reshape((len(x), groups, -1) if groups else (len(moved), -1))
    want, magnitude = (part.reshape(moved.shape).swapaxes(0, order[0]) for part in oracles.layer_norm(rows))
    scale, shift = (per_channel(x, default if v is None else v) for v, default in [(scale, 1), (shift, 0)])
    return want * scale + shift, magnitude * abs(scale) + abs(shift), rows


def per_channel(x, values):
    return wide(values).reshape(-1, *[1] * (x.ndim - 2))


def norm(x, groups, *arguments, **options):
    return dj.group_norm(x, groups, *arguments, **options) if groups else dj.batch_norm(x, *arguments, **options)


@settings(max_examples=6)
@given(data=st.data(), channels=st.sampled_from([3, 1, 8, 17]), extents=shapes(0, 3, most=300).filter(all))
@pytest.mark.parametrize("groups", [None, 2], ids=["batch", "group"])
def test_norm(isa, real, groups, data, channels, extents):
    shape = (3, channels * (groups or 1), *extents)
    x = normal(*shape, dtype=real, layout=data.draw(image_layouts(len(shape))))
    scale, shift = (data.draw(operands(shape[1:2], real) | st.none()) for _ in range(2))
    layout = data.draw(image_layouts(len(shape), output=True))
    got = written(lambda out: norm(x, groups, scale, shift, out=out), shape, real, layout)
    assert_close(got, *normalized(x, groups, scale, shift)[:2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [None, 1, 6, 18], ids=["batch", "layer", "group", "instance"])
def test_statistics_are_right_at_a_large_mean_on_any_threads(isa, groups, layout):
    x = normal(3, 18, 53, 59, layout=LAYOUTS[layout](4))
    x += 1e4
    want, magnitude, rows = normalized(x, groups)
    _, mean, variance = norm(x, groups, return_stats=True)
    for got, statistic in zip((mean, variance), oracles.statistics(rows)):
        assert_close(got, statistic[..., 0])
    assert_close(same_on_any_threads(lambda: norm(x, groups)), want, magnitude)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [None, 2], ids=["batch", "group"])
def test_variance_does_not_cancel(isa, groups, layout):
    x = guarded(100 + normal(2, 4, 1024) / 100, LAYOUTS[layout](3))
    assert_close(norm(x, groups), *normalized(x, groups)[:2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [None, 3], ids=["batch", "group"])
def test_given_statistics_with_a_fused_add_and_relu(isa, groups, layout):
    x, residual = (normal(2, 21, 5, 7, layout=LAYOUTS[layout](4), seed=seed) for seed in range(2))
    shape, scale, shift = (2, groups) if groups else (21,), normal(21, seed=1), normal(21, seed=2)
    mean, variance = normal(*shape), guarded(normal(*shape, seed=3) ** 2)
    got = norm(x, groups, scale, shift, mean=mean, variance=variance, eps=0.25, post_ops=[("add", residual), "relu"])
    mean, variance = (wide(v).repeat(21 // shape[-1], -1)[..., None, None] for v in (mean, variance))
    gain, shift = per_channel(x, scale) / np.sqrt(variance + 0.25), per_channel(x, shift)
    magnitude = abs((x - mean) * gain) + abs(shift) + abs(residual)
    assert_close(got, np.maximum((x - mean) * gain + shift + residual, 0), magnitude)


X = normal(2, 6, 5)
BAD_CALLS = {
    "algorithm": (dj.reduce, (X, "median"), {}),
    "axis": (dj.reduce, (X, "sum", 3), {}),
    "repeated axis": (dj.reduce, (X, "sum", (1, -2)), {}),
    "p": (dj.reduce, (X, "norm_lp_sum"), {"p": 0}),
    "no channels": (dj.batch_norm, (X[0, 0],), {}),
    "scale": (dj.batch_norm, (X, normal(5)), {}),
    "mean alone": (dj.batch_norm, (X,), {"mean": normal(6)}),
    "groups": (dj.group_norm, (X, 4), {}),
    "statistics": (dj.group_norm, (X, 3), {"mean": normal(6), "variance": normal(6)}),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_refused(name):
    function, arguments, options = BAD_CALLS[name]
    with pytest.raises(dj.InvalidArguments, match=f"^{function.__name__}: "):
        function(*arguments, **options)
