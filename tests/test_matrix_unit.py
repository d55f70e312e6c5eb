"""AMX's kernel: its instructions as assembled, and its results with each one's definition in its place."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import oracles
from support.arrays import guarded, normal
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.kernels import assembly, hot_loop, planned

import dnnjit as dj
from dnnjit.backends.cpu import proving
from dnnjit.jit import llvm
from dnnjit.machine import host
from dnnjit.machine.target import TARGETS

AMX = TARGETS["avx512_amx_fp16"]
BF16 = ml_dtypes.bfloat16


@pytest.fixture
def unit(monkeypatch):
    """The real one where this CPU has it."""
    own = host.levels()[-1]
    matrices = tuple(replace(dot, intrinsic="") for dot in AMX.matrices)
    stand_in = replace(own, name="unit", vector_bytes=64, tile=AMX.tile, register="", dots=(), lookup="")
    target = own if own.matrices == AMX.matrices else replace(stand_in, registers=32, matrices=matrices)
    monkeypatch.setattr(host, "target", lambda _: target)
    with dj.config(max_isa=AMX.name):  # for a signature of its own
        yield target


@pytest.mark.parametrize(
    ("a", "b", "instruction"),
    [(BF16, BF16, "tdpbf16ps"), ("f2", "f2", "tdpfp16ps"), ("u1", "i1", "tdpbusd"), ("i1", "u1", "tdpbsud")],
)
def test_the_hot_loop_is_four_products_and_four_loads(a, b, instruction):
    spec = planned(lambda: dj.matmul(np.zeros((96, 520), a), dj.pack(np.ones((520, 256), b))), AMX)[-1]
    loop, code = hot_loop(spec, AMX, instruction), assembly(spec, AMX)
    assert (len(loop.matching(instruction)), len(loop.matching("tileloadd"))) == (4, 4)
    assert loop.calls == loop.spills == []
    assert code.index("ldtilecfg") < code.index("tilezero") and "tilerelease" in code


@pytest.mark.parametrize(
    ("dtype", "batch", "m", "k", "n", "weights"),
    [(BF16, (), 32, 32, 32, dj.pack), (BF16, (2,), 45, 101, 75, np.asarray), (np.float16, (), 97, 70, 40, dj.pack)],
)
def test_floats(unit, dtype, batch, m, k, n, weights):
    a, b, bias = normal(*batch, m, k, dtype=dtype), normal(*batch, k, n, dtype=dtype), normal(n)
    a[..., m - 1, k - 1] = np.inf
    given = weights(b)
    assert dj.plan(dj.matmul, a, given).impl.startswith("gemm_amx")
    got = same_on_any_threads(lambda: dj.matmul(a, given, bias, out_dtype="f32"))
    assert_close(got, *oracles.matmul(a, b, bias))


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "i1"), ("i1", "u1")])
def test_integers_are_exact_and_added_to_out_once(unit, left, right):
    random = np.random.default_rng(0)
    a, b = (guarded(random.integers(0, 256, s, np.uint8).view(t)) for s, t in (((50, 132), left), ((132, 49), right)))
    want = a.astype(np.int64) @ b
    assert dj.plan(dj.matmul, a, b, out_dtype="s32").impl.startswith("gemm_amx")
    assert_equal(dj.matmul(a, b, out_dtype="s32"), want)
    assert_equal(dj.matmul(a, dj.pack(b), post_ops=[("sum", 1)], out=np.ones(want.shape, np.float32)), want + 1)


@pytest.mark.parametrize("dot", [*AMX.matrices, *TARGETS["avx10_2"].dots[-3:]], ids=lambda dot: dot.intrinsic)
def test_the_check_on_first_use_assembles_and_accepts_the_definition(unit, dot):
    target = TARGETS["avx10_2_amx"]
    assert dot.intrinsic.split(".")[2 if dot in AMX.matrices else 3] in llvm.assembly(
        str(proving.comparison(target, dot)), target.machine
    )
    assert proving.agrees(unit, replace(dot, intrinsic=""))
