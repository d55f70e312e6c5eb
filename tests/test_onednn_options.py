"""Resampling factors, precomputed reductions, mapped memory, `next_impl`, pack32 and the depthwise post-op."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support.arrays import DENSE, channels_last, guarded, normal, poisoned, wide
from support.checks import assert_equal

import dnnjit as dj
from dnnjit.ukernel import Brgemm, Transform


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


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (dj.matmul, (normal(9, 40), normal(21, 40, seed=1).T), {"gemm", "gemm_transposed", "gemm_dots"}),
        (dj.conv, (normal(1, 16, 14, 14), normal(16, 16, 3, 3, seed=1)), {"direct", "planar"}),
    ],
)
def test_each_implementation_can_be_chosen(op, operands, expected, capsys):
    primitive, exact, names = dj.plan(op, *operands), op(*map(wide, operands)), []
    while primitive:
        with dj.config(verbose="profile_exec"):
            np.testing.assert_allclose(primitive(), exact, atol=2e-5 * abs(exact).max())
        assert f",{primitive.impl}," in capsys.readouterr().out
        assert pickle.loads(pickle.dumps(primitive)).impl == primitive.impl
        names.append(primitive.impl.partition(":")[0])
        primitive = primitive.next_impl()
    assert len(set(names)) == len(names) and set(names) >= expected
    for impl, error in (("stencil", dj.Unimplemented), (3, dj.InvalidArguments)):
        with pytest.raises(error, match="candidates"):
            dj.plan(op, *operands, impl=impl)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (7, 16), (16, 37), (22, 19)])
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"),
    [(np.uint8, np.int8), (ml_dtypes.bfloat16,) * 2, (np.float32, ml_dtypes.float8_e4m3fn), (np.float64, np.float16)],
)
def test_micro_kernels_on_pack32(isa, k, n, a_dtype, b_dtype):
    random, shared = np.random.default_rng(0), 4 // np.dtype(b_dtype).itemsize
    a, b = random.integers(0, 200, (7, k)).astype(a_dtype), random.integers(-128, 128, (k, n)).astype(b_dtype)
    padded = np.pad(wide(b), [(0, -k % shared), (0, -n % 48)])
    expected = padded.reshape(-1, shared, 1, 48).transpose(2, 0, 3, 1)
    transform = Transform(k, n, out_ld=48, in_dtype=b_dtype, out_pack_type="pack32")
    assert_equal(packed := transform.execute(guarded(b), poisoned(expected.shape, b_dtype)), expected)
    kernel = Brgemm(7, n, k, 2, ldb=48, a_dtype=a_dtype, b_dtype=b_dtype, c_dtype="f32", b_layout="pack32")
    tight = guarded(packed.ravel()[: packed.size - (48 - n) * shared])
    points = {"a_zero_point": 3, "b_zero_point": 5} if a_dtype is np.uint8 else {}
    c = kernel.execute(guarded(a), tight, [(0, 0)] * 2, poisoned((7, n)), **points)
    assert_equal(c, 2 * (wide(a) - points.get("a_zero_point", 0)) @ (wide(b) - points.get("b_zero_point", 0)))
    with pytest.raises(dj.InvalidArguments, match="offsets"):
        kernel.execute(a, tight, [(0, 0), (0, 4)], c)


@pytest.mark.parametrize("layout", [DENSE, channels_last(4)], ids=["planar", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding", "dtype"),
    [
        ((2, 4, 21, 6), 1, 1, 1, np.float32),
        ((5, 4, 2, 6), 1, 2, 1, np.float32),
        ((1, 4, 23, 6), 3, 2, [(20, -2), 1], np.float32),
        ((1, 4, 21, 6), 1, 1, 1, np.int8),
    ],
)
def test_the_depthwise_post_op_in_bands(monkeypatch, layout, shape, taps, stride, padding, dtype):
    x, w = guarded((normal(*shape) * 9).astype(dtype), layout), (normal(10, 2, taps, taps, seed=1) * 9).astype(dtype)
    x = dj.Quantized(x, 0.5, 3) if dtype is np.int8 else x
    filters, residual = normal(10, 1, 3, 3, seed=2), normal(shape[0], 10, *shape[2:], seed=3)
    options = {"padding": taps // 2, "groups": 2, "out_dtype": "f32"}
    middle = dj.conv(x, w, post_ops=[("add", residual), "relu"], **options)
    exact = dj.conv(wide(middle), wide(filters), stride=stride, padding=padding, groups=10)
    chain = [
        ("add", residual),
        "relu",
        ("depthwise", filters, None, stride, padding),
        ("add", old := normal(*exact.shape)),
    ]
    whole = dj.plan(dj.conv, x, w, post_ops=chain, **options)
    monkeypatch.setattr("dnnjit.compiler.passes.tiling.MOST_CACHE", 3000)
    banded = dj.plan(dj.conv, x, w, post_ops=chain, **options)
    assert len(banded._example.calls) > len(whole._example.calls)
    for y in (
        banded(out=poisoned(exact.shape)),
        dj.compile(lambda: dj.conv(x, w, post_ops=chain, **options) * 2)() / 2,
    ):
        np.testing.assert_allclose(y, exact + old, atol=2e-5 * abs(exact).max())


def test_the_effective_instruction_set(isa):
    assert dj.effective_isa() == isa.name
