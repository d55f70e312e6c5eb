"""Object files and their headers."""

import ctypes
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import oracles
from support.arrays import normal
from support.checks import assert_close, assert_equal

import dnnjit as dj
from dnnjit import cli
from dnnjit.jit import llvm
from dnnjit.machine import host
from dnnjit.machine.target import TARGETS

EXAMPLE = Path(__file__).parents[1] / "examples" / "export"
BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, BODY, ctypes.c_void_p)
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def call(exported, *arrays, parallel_for=None, short=0):
    """The status, with a scratchpad that is misaligned and `short` bytes too small."""
    size = int(re.search(r"SCRATCHPAD_BYTES (\d+)", exported.header)[1])
    library, scratchpad = llvm.Library(exported.code, [exported.name]), np.full(size + 65, 255, np.uint8)
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * (len(arrays) + 4))(library[exported.name])
    addresses = [None if array is None else array.ctypes.data for array in (*arrays, scratchpad[1:])]
    status = function(*addresses, size - short, parallel_for and PARALLEL_FOR(parallel_for), None)
    assert scratchpad[0] == 255 and (scratchpad[size + 1 :] == 255).all()
    return status


def test_a_primitive_gives_the_same_bits_on_the_callers_threads(isa):
    x, w, bias, counts = normal(150, 300), normal(300, 131), normal(131), []
    layer = dj.plan(dj.matmul, dj.Desc(x.shape, "f32"), dj.pack(w), bias, post_ops=["relu"])
    exported, want = dj.export(layer, threads=3), layer(x)
    bias[:] = 0  # the object holds a copy

    def backwards(context, count, body, job):
        counts.append(count)
        for i in reversed(range(count)):
            body(job, i)

    for parallel_for in (None, backwards):
        got = np.empty_like(want)
        assert call(exported, x, got, parallel_for=parallel_for) == 0
        assert_equal(got, want)
    assert max(counts) == 3


def test_winograds_weights_keep_the_copy_that_mends_a_nan():
    x, w = normal(1, 16, 12, 12), dj.pack(normal(16, 16, 3, 3))
    x[0, 0, 5, 5] = np.nan
    layer = dj.plan(dj.conv, dj.Desc(x.shape, "f32"), w, padding=1, algorithm="winograd")
    got = np.empty_like(x)
    assert call(dj.export(layer), x, got) == 0
    assert_equal(got, layer(x))


@pytest.mark.parametrize("target", ["sse41", "avx2", "avx512_bf16", "sve_256", "rvv_256"])
def test_an_export_does_not_depend_on_the_hosts_level(target):
    """The weights are transformed, and the product of the constants is folded, as the export is made."""
    w, a = normal(8, 16, 3, 3), normal(8, 300)

    def layer(x):
        return dj.conv(x, w, dj.reduce(dj.matmul(a, a.T), "sum", 1), algorithm="winograd")

    codes = set()
    for level in (host.levels()[0], host.levels()[-1]):
        with dj.config(max_isa=level.name):
            codes.add(dj.export(layer, dj.Desc((1, 16, 12, 12), "f32"), target=target).code)
    assert len(codes) == 1


def test_winograd_is_right_in_an_export_for_narrower_vectors():
    x, w = normal(1, 16, 12, 12), normal(4, 16, 3, 3)
    layer = dj.plan(dj.conv, dj.Desc(x.shape, "f32"), dj.pack(w), algorithm="winograd")
    got = np.empty((1, 4, 10, 10), np.float32)
    assert call(dj.export(layer, target=host.levels()[0].name), x, got) == 0
    with dj.config(max_isa=host.levels()[0].name):
        assert_equal(got, dj.conv(x, w, algorithm="winograd"))


def test_a_graph_takes_its_operands_then_its_state_then_its_results():
    total, w = np.zeros((5, 7), np.float32), normal(9, 7)

    def step(x, scale):
        y = dj.matmul(x, w) * scale
        dj.binary(total, y, "add", out=total)
        return y, dj.softmax(y)

    x, scale = normal(9, 5).T, np.full(7, 2, np.float32)
    exported = dj.export(dj.compile(step), x, scale=dj.Desc((7,), "f32"))
    declared = re.findall(r"^    (.*), /\* f32", exported.header, re.MULTILINE)
    assert declared == ["const float *x", "const float *scale", "float *state", "float *result", "float *result_2"]
    state, y, p = np.ones((3, 5, 7), np.float32)
    assert "strides (1, 5)" in exported.header
    assert call(exported, x, scale, state, y, p) == 0
    y, p = (result.reshape(7, 5).T if "strides (1, 5) */\n    void" in exported.header else result for result in (y, p))
    assert_close(y, *oracles.matmul(x, 2 * w))
    assert_close(p, *oracles.softmax(y))
    assert_close(state, y + 1.0, abs(y) + 1)
    assert not total.any()


def test_blocked_memory_is_passed_as_it_lies():
    x = normal(1, 5, 3, 3)
    source, result = dj.reorder(x, "nChw8c"), dj.reorder(np.ones_like(x), "nChw8c")
    layer = dj.plan(dj.eltwise, source.desc, "relu", post_ops=[("add", 1.0)], out=source.desc)
    for exported in (dj.export(layer), dj.export(layer, source)):
        assert call(exported, source.buffer, result.buffer) == 0
        assert_equal(result, np.maximum(x, 0) + 1)


def test_a_graph_of_onednns_ops():
    x, y = dj.LogicalTensor(0, "f32", (5,)), dj.LogicalTensor(1, "f32")
    values, got = normal(5), np.empty(5, np.float32)
    assert call(dj.export(dj.Graph([dj.Op("Abs", x, y)]), values), values, got) == 0
    assert_equal(got, abs(values))


def test_statuses():
    a, b, out = normal(6, 8), normal(2, 8, 4), np.zeros((6, 4), np.float32)
    offsets = np.int32([2, 6])
    exported = dj.export(dj.grouped_matmul, a, b, offsets)
    assert call(exported, a, None, offsets, out) == 1
    assert call(exported, a, b, np.int32([2, 7]), out) == 2
    assert not out.any()
    assert call(exported, a, b, offsets, out) == 0
    assert_equal(out, dj.grouped_matmul(a, b, offsets))
    twice = dj.export(lambda x: dj.matmul(dj.matmul(x, b[0]), b[0].T), a)
    assert call(twice, a, np.empty_like(a), short=1) == 1


def test_flushing_is_compiled_in_and_ends_with_the_call():
    tiny = np.full(64, 2.0**-135, np.float32)
    with dj.config(flush_subnormals=True):
        exported = dj.export(lambda x: x + x, tiny)
    got = np.ones_like(tiny)
    assert call(exported, tiny, got) == 0
    assert not got.any() and tiny[0] + tiny[0] > 0


@pytest.mark.parametrize(
    ("target", "system", "magic"),
    [("sve_256", None, b"\x7fELF"), ("asimd", "macos", b"\xcf\xfa\xed\xfe"), ("AVX512_CORE", "windows", b"\x64\x86")],
)
def test_other_systems(target, system, magic):
    assert dj.export(dj.softmax, dj.Desc((3, 5), "bf16"), target=target, system=system).code.startswith(magic)


def test_constants_are_in_the_targets_byte_order():
    w = np.full((4, 16), np.pi, np.float32)
    for weights in (w, dj.pack(w)):
        layer = dj.plan(dj.matmul, dj.Desc((2, 4), "f32"), weights)
        assert w[0, :4].astype(">f4").tobytes() in dj.export(layer, target="vxe").code
        assert w[0, :4].astype("<f4").tobytes() in dj.export(layer, target="vsx").code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "name is .*; use a C identifier") for name in ("2x", "a b", "int", "é", "", None, "size_t")),
        ({"target": "all"}, "target is 'all'"),
        ({"target": "vxe", "system": "macos"}, "does not run on vxe"),
        ({"threads": -1}, "threads is -1"),
        ({"axes": 1}, "do not fit the model"),
    ],
    ids=str,
)
def test_bad_requests(options, message):
    with pytest.raises(dj.InvalidArguments, match=f"^export: .*{message}"):
        dj.export(dj.softmax, dj.Desc((3, 5), "f32"), **options)


def test_a_run_time_dimension_needs_a_size():
    layer = dj.plan(dj.softmax, dj.Desc((None, 5), "f32"))
    with pytest.raises(dj.InvalidArguments, match="give an operand of the whole shape"):
        dj.export(layer)
    assert "shape (3, 5)" in dj.export(layer, dj.Desc((3, 5), "f32")).header


@needs_cc
def test_any_names_give_a_valid_header(tmp_path):
    names = [
        "*/ oops",
        "int",
        "Int",
        "int",
        "a.b",
        "a-b",
        "A_B",
        "größe",
        "",
        "1",
        "context",
        "NULL",
        "int32_t",
        "x\n#",
    ]
    exported = dj.export(lambda **named: dj.sum(list(named.values())), **dict.fromkeys(names, dj.Desc((4,), "f32")))
    _, header = exported.save(tmp_path)
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only", "-xc", header], check=True)


@needs_cc
def test_the_example_links_and_needs_no_library(tmp_path, capsys):
    assert cli.main(["export", f"{EXAMPLE}/model.py:classify", "32x64", "--threads", "4", "-o", str(tmp_path)]) == 0
    code, _ = capsys.readouterr().out.split()
    subprocess.run(["cc", "-shared", "-nostdlib", "-Wl,--no-undefined", code, "-o", tmp_path / "bare.so"], check=True)
    command = ["cc", "-Wall", "-Werror", "-fopenmp", f"-I{tmp_path}", EXAMPLE / "main.c", code, "-o", tmp_path / "main"]
    subprocess.run(command, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout
    x = np.float32(np.arange(1, 33)[:, None] * np.arange(64) % 7 - 3)
    want = runpy.run_path(f"{EXAMPLE}/model.py")["classify"](x)
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), want, atol=2e-6)


@pytest.mark.parametrize(
    "words", [["none.py:f"], ["model.py:f"], ["model.py:classify", "3y"], ["model.py:classify", "3x5"]]
)
def test_the_command_explains_mistakes(words, capsys, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    assert cli.main(["export", *words]) == cli.USAGE_ERROR
    assert capsys.readouterr().err.startswith("dnnjit: ")


def test_every_level_can_be_named():
    for name in TARGETS:
        with dj.config(max_isa=name) as now:
            assert now.max_isa == name
