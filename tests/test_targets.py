"""Every level: how it is detected, the instructions in its hot loops, and a short run in an emulator."""

import runpy
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import emulators
from support.kernels import hot_loop, planned

import dnnjit as dj
from dnnjit.backends.cpu import proving
from dnnjit.backends.cpu.contraction.gemm import Gemm
from dnnjit.core import system
from dnnjit.jit import llvm
from dnnjit.machine import host
from dnnjit.machine.target import AVX2, AVX512_VNNI, LEVELS, SSE41, TARGETS
from dnnjit.runtime import native

every_target = pytest.mark.parametrize("target", [t for t in TARGETS.values() if not t.matrices], ids=lambda t: t.name)
INTEGER_DOTS = {
    **dict.fromkeys(("sse41", "avx", "avx2", "avx512"), "v?pmaddwd"),
    **dict.fromkeys(("avx2_vnni", "avx2_vnni_2"), r"\{vex\}\s+vpdpbusd"),
    **dict.fromkeys(("avx512_vnni", "avx512_bf16", "avx512_fp16", "avx10_2"), r"vpdpbusd\s.*zmm"),
    "neon_dot": r"sdot\s+v",
    "neon_bf16": r"usmmla\s+v",
    **dict.fromkeys(("sve_128", "sve_256", "sve_512"), r"sdot\s+z"),
    **dict.fromkeys(("rvv_128", "rvv_256", "rvv_zvfh"), r"vm(acc|add)\."),
    "neon": r"mla\s",
    "vsx": "vmsummbm",
    "mma": "xvi8ger4pp",
    "vxe": "vmalf",
}
OTHER_DOTS = [
    ("avx2_vnni_2", np.uint8, "vpdpbuud"),
    ("avx2_vnni_2", np.int8, "vpdpbssd"),
    ("avx512_bf16", ml_dtypes.bfloat16, "vdpbf16ps"),
    ("avx10_2", np.float16, "vdpphps"),
    ("avx10_2", np.uint8, "vpdpbuud"),
    ("neon_dot", np.uint8, "udot"),
    ("neon_bf16", ml_dtypes.bfloat16, "bfmmla"),
    ("neon_bf16", np.int8, "smmla"),
    ("neon_bf16", np.uint8, "ummla"),
    ("vsx", np.uint8, "vmsumubm"),
]


def product_loop(target, a, b, instruction=None):
    weights = dj.pack(np.full((512, 256), 127).astype(b) * (2 if b is np.uint8 else 1))
    specs = planned(lambda: dj.matmul(np.zeros((96, 512), a), weights), target)
    *others, last = (spec for spec in specs if isinstance(getattr(spec, "kernel", spec), Gemm))
    loops = [*(hot_loop(spec, target, "pmaddubsw") for spec in others), hot_loop(last, target, instruction)]
    assert [loop.calls + loop.spills for loop in loops] == [[]] * len(loops)
    return loops[-1]


@every_target
def test_a_float_product_is_multiply_adds_in_registers(target):
    assert len(product_loop(target, np.float32, np.float32).multiplies) >= np.prod(target.tile)


@every_target
def test_an_integer_product_uses_the_dot_instruction(target):
    instruction = INTEGER_DOTS[target.name]
    assert len(product_loop(target, np.uint8, np.int8, instruction).matching(instruction)) >= 8


@pytest.mark.parametrize(("name", "dtype", "instruction"), OTHER_DOTS)
def test_other_products_use_theirs(name, dtype, instruction):
    assert len(product_loop(TARGETS[name], dtype, dtype, instruction).matching(instruction)) >= 8


@pytest.mark.parametrize("architecture", ["riscv64", "powerpc64le", "s390x"])
def test_the_runtime_compiles(architecture):
    target = LEVELS[architecture][0]
    assert "pthread_create" in llvm.assembly(str(native.source(target)), target.machine)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's auxiliary vector")
@pytest.mark.parametrize(
    ("architecture", "hwcap", "hwcap2", "vector_bytes", "want"),
    [
        ("aarch64", 0x8FF, 0, 0, ["neon"]),
        ("aarch64", 0x10119FFF, 0, 0, ["neon", "neon_dot"]),
        ("aarch64", 0xDFFFFFFF, 0x1F201, 32, ["neon", "neon_dot", "sve_256", "neon_bf16"]),
        ("aarch64", 0x415FE7, 0, 64, ["neon", "sve_512"]),
        ("riscv64", 0x112D, 0, 0, []),
        ("riscv64", 0x20112D, 0, 16, ["rvv_128"]),
        ("riscv64", 0x20112D, 0, 128, ["rvv_128", "rvv_256"]),
        ("powerpc64le", 0xDC0065C2, 0xAE000000, 0, []),
        ("powerpc64le", 0xDC0065C2, 0xAEC00000, 0, ["vsx"]),
        ("powerpc64le", 0xDC0065C2, 0xAEC60000, 0, ["vsx", "mma"]),
        ("s390x", 0x7FFF, 0, 0, ["vxe"]),
    ],
)
def test_detection(architecture, hwcap, hwcap2, vector_bytes, want):
    present = system.capabilities(architecture, {16: hwcap, 26: hwcap2}.get)
    assert [level.name for level in host.supported(architecture, present, vector_bytes)] == want


@pytest.mark.skipif(not host.levels()[0].is_x86, reason="asks LLVM about this CPU")
def test_llvm_reports_every_x86_feature_that_a_level_needs():
    assert set().union(*(level.features for level in LEVELS["x86_64"])) <= set(llvm.llvm.get_host_cpu_features())


def test_a_cap_that_the_cpu_lacks_gives_the_best_level_below():
    known = [SSE41, AVX2, AVX512_VNNI]
    caps = {"avx": SSE41, "avx2_vnni": AVX2, "avx512": AVX2, "avx10_2": AVX512_VNNI, "neon": AVX512_VNNI}
    assert {cap: host.capped(known, cap) for cap in caps} == caps


@pytest.mark.skipif(not host.levels()[0].is_x86, reason="runs SSE's instructions")
def test_an_untried_instruction_is_checked_on_first_use_and_dropped_where_it_is_not_its_definition(monkeypatch):
    saturating, exact = (replace(dot, untried=True, limit=0) for dot in SSE41.dots)
    monkeypatch.setattr(host, "target", lambda _: replace(host.levels()[0], name="untried", dots=(saturating, exact)))
    monkeypatch.setattr(proving, "_agreed", {})
    a, b = np.full((4, 64), 255, np.uint8), np.full((64, 4), 127, np.int8)
    with dj.config(max_isa="vxe"):  # for a signature of its own
        assert (dj.matmul(a.astype(np.float32), b.astype(np.float32)) == 2072640).all()
        assert proving._agreed == {}
        with pytest.warns(UserWarning, match="pmadd.ub.sw"):
            assert (dj.matmul(a, b, out_dtype="s32") == 2072640).all()
    assert proving._agreed == {saturating: False, exact: True}


def test_only_amd_takes_the_bf16_dot_product_and_apple_no_squares():
    def bf16(level):
        return [dot for dot in level.dots if dot.a.name == "bf16"]

    assert bf16(host.tuned(TARGETS["avx512_bf16"], {"sse4a"}, "znver4"))
    assert not bf16(host.tuned(TARGETS["avx512_bf16"], set(), "cooperlake")) and not bf16(TARGETS["avx512_amx"])
    for cpu, has_squares in (("neoverse-v1", True), ("apple-m2", False)):
        assert {bool(dot.mmla) for dot in host.tuned(TARGETS["neon_bf16"], set(), cpu).dots} == {has_squares}


def run_emulated(module, name):
    if lacking := emulators.missing(name):
        pytest.skip(f"{name} needs {lacking}; `make cross` installs what it can")
    done = subprocess.run([sys.executable, "-m", module, name], cwd=emulators.TESTS, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("name", ["neon_bf16", "mma"])
def test_squares_of_sums_have_the_bits_of_vectors(name):
    run_emulated("support.mma", name)


FOREIGN = "neon_bf16" if host.levels()[0].is_x86 else "avx2"


@pytest.mark.parametrize("name", [FOREIGN, "avx512_bf16"])
def test_a_short_sample_in_an_emulator(name):
    run_emulated("support.sample", name)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the release of Linux")
def test_a_bare_machine_fetches_package_lists_and_then_the_tools(monkeypatch, tmp_path):
    commands = []

    def pretend(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0, "Inst lld-14 (1:14)\n")

    monkeypatch.setattr(sys, "path", list(sys.path))
    install = runpy.run_path(str(emulators.TESTS.parent / "scripts" / "cross.py"))["install"]
    monkeypatch.setattr(emulators, "TOOLS", tmp_path)
    monkeypatch.setattr(emulators, "tool", lambda name: name == "apt-get")
    monkeypatch.setattr(subprocess, "run", pretend)
    install(["neon_bf16"])
    update, _, download = commands
    assert "update" in update and set(download[-3:]) == {"qemu-user", "lld", "lld-14"}
    assert all(f"-oDir::State::Lists={tmp_path}/apt/system/lists" in command for command in commands)
