"""Every kernel family compiles to a tight loop on every target, whether or not this machine runs it."""

import numpy as np
import pytest
from support.kernels import assembly, hot_loop, planned

import dnnjit as dj
from dnnjit.jit import llvm
from dnnjit.machine.target import AVX2, AVX512, NEON, SSE41
from dnnjit.runtime import native

pytestmark = pytest.mark.parametrize("target", [SSE41, AVX2, AVX512, NEON], ids=lambda target: target.name)

# Each takes a maker of arrays from their shapes.
PRODUCTS = {
    "packed": lambda array: dj.matmul(array(96, 1500), dj.pack(array(1500, 259)), array(259), post_ops=["relu"]),
    "staged": lambda array: dj.matmul(array(96, 256), array(256, 259)),
    "one row": lambda array: dj.matmul(array(1, 512), dj.pack(array(512, 512))),
    "dots": lambda array: dj.inner_product(array(2, 1031), array(301, 1031)),
}
NESTS = {
    "map": lambda array: dj.eltwise(array(1031), "linear", 2, 1),
    "transposing map": lambda array: dj.eltwise(array(67, 131).T, "linear", 2, 1, out=array(131, 67)),
    "along": lambda array: dj.layer_norm(array(67, 1031), array(1031), array(1031)),
    "across": lambda array: dj.layer_norm(array(1031, 67).T, array(1031), array(1031)),
    "short": lambda array: dj.layer_norm(array(1031, 3), array(3), array(3)),
}
CALLS = PRODUCTS | NESTS


def loop_of(name, target, real):
    return hot_loop(planned(lambda: CALLS[name](lambda *shape: np.zeros(shape, real)), target)[-1], target)


@pytest.mark.parametrize("name", CALLS)
def test_the_hot_loop_multiplies_whole_vectors_in_registers(target, real, name):
    loop = loop_of(name, target, real)
    assert loop.multiplies
    assert loop.calls == []
    assert loop.spills == []
    if name in ("packed", "staged"):
        assert len(loop.multiplies) % np.prod(target.tile) == 0


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8_e4m3", "s8"])
def test_functions_and_conversions_call_no_library(target, dtype):
    x = dj.eltwise(np.zeros((3, 67), np.float32), "relu", out_dtype=dtype)
    (spec,) = planned(lambda: dj.softmax(x, post_ops=["gelu_erf", "log", "round"], out_dtype=dtype), target)
    assert not {"call", "callq", "bl", "blr"} & set(assembly(spec, target).split())


def test_the_runtime_compiles(target):
    code = llvm.assembly(str(native.source(target)), target.machine)
    assert ("pause" if target.is_x86 else "yield") in code
