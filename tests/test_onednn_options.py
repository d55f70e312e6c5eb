"""Resampling by factors, precomputed reductions, mapped memory, and choosing an implementation."""

import numpy as np
import pytest
from support.arrays import guarded, normal, wide
from support.checks import assert_equal

import dnnjit as dj


@pytest.mark.parametrize("algorithm", ["nearest", "linear"])
@pytest.mark.parametrize(("factors", "size"), [(2, (20, 14)), ((0.7, 1.5), (7, 10))])
def test_resampling_factors_give_the_size(algorithm, factors, size):
    x = normal(2, 3, 10, 7)
    y, back = dj.vjp(dj.resample, x, algorithm=algorithm, factors=factors)
    assert_equal(y, dj.resample(x, size, algorithm))
    assert_equal(back(y)[0], dj.backward.resample(y, x, algorithm))


@pytest.mark.parametrize("factors", [None, 0, -1, 0.01, np.nan, np.inf, 1e300, (1, 2, 3), "2"])
def test_bad_resampling_factors(factors):
    with pytest.raises(dj.InvalidArguments, match="factors"):
        dj.resample(normal(1, 1, 4, 4), factors=factors)


@pytest.mark.parametrize("runs", [1, 4])
@pytest.mark.parametrize("shape", [(24,), (2, 5, 24)])
def test_precomputed_reductions_stand_for_the_row_sums(isa, shape, runs):
    random = np.random.default_rng(0)
    a, w = random.integers(0, 256, shape, np.uint8), random.integers(-128, 128, (24, 9), np.int8)
    sums = a.reshape(*shape[:-1], runs, -1).sum(-1, dtype=np.int32)
    exact = (wide(a) - 3) @ (wide(w) - 5)
    for error in (0, 1):  # a wrong sum shows that it is used
        source = dj.Quantized(guarded(a), 1, 3, reductions=guarded(sums + error))
        assert_equal(dj.matmul(source, dj.Quantized(w, 1, 5)), exact - 5 * runs * error)


@pytest.mark.parametrize("kind", ["cpu", "opencl"])
def test_mapped_memory_is_read_and_written(kind):
    try:
        engine = dj.Engine(kind)
    except dj.Unimplemented as error:
        pytest.skip(str(error))
    memory = dj.Memory(dj.Desc((1, 3), "f32", "aB4b"), engine=engine)
    with memory.mapped() as data:
        data.view(np.float32)[:3] = -1, 2, 3
    dj.eltwise(memory, "relu", out=memory)
    with memory.mapped() as data:
        assert_equal(data.view(np.float32), [0, 2, 3, 0])
