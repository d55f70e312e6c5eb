"""Verbose mode's notices and log files, dumps of kernels, cold caches, and the prefer-YMM hint."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import channels_last, normal, wide
from support.checks import assert_close, assert_equal
from support.processes import run_python

import dnnjit as dj
from dnnjit import cli
from dnnjit.bench import timing
from dnnjit.core import settings
from dnnjit.machine import host
from dnnjit.machine.target import TARGETS

RELU = "dj.eltwise(np.ones(5, np.float32), 'relu')\n"


def test_warnings_and_debug_lines(tmp_path):
    (blocked := tmp_path / "file").touch()
    variables = {"DNNJIT_CACHE_DIR": blocked, "DNNJIT_CACHE_CAPACITY": 0}
    printed = run_python(RELU, ONEDNN_VERBOSE="warn,debuginfo=1", **variables)
    for line in ("warn,the disk cache cannot keep", "warn,evicting 1 kernels", "debuginfo,loaded Map:"):
        assert f"onednn_verbose,v1,common,{line}" in printed
    assert "primitive,exec" not in printed
    assert "common" not in run_python(RELU, ONEDNN_VERBOSE="1,debuginfo=0", **variables)


@pytest.mark.parametrize("console", [0, 1])
def test_log_files_rotate(tmp_path, console):
    variables = {"LOGFILE": tmp_path / "log", "LOGFILE_SIZE": 600, "NUM_LOGFILES": 2, "LOG_WITH_CONSOLE": console}
    printed = run_python(RELU * 20, ONEDNN_VERBOSE=1, **{f"ONEDNN_VERBOSE_{n}": v for n, v in variables.items()})
    assert printed.count("exec,cpu,eltwise") == 20 * console
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2"]
    for path in tmp_path.iterdir():
        assert 0 < path.stat().st_size <= 600
        assert all(line.startswith("onednn_verbose,v1,primitive,exec") for line in path.read_text().splitlines())


@pytest.mark.parametrize("count", [None, 0])
def test_the_log_has_onednns_defaults(tmp_path, count):
    variables = {"LOGFILE": tmp_path / "new" / "log", "LOGFILE_SIZE": 200, "NUM_LOGFILES": count}
    run_python(RELU * 20, ONEDNN_VERBOSE=1, **{f"ONEDNN_VERBOSE_{n}": v for n, v in variables.items()})
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"log", *(f"log.{n}" for n in range(1, 11))}


def test_a_log_file_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "no").touch()
    code = "try: dj.config(verbose=1)\nexcept dj.InvalidArguments as error: print(error)"
    assert "log file cannot be written" in run_python(code, DNNJIT_VERBOSE_LOGFILE=tmp_path / "no" / "log")


def test_the_dumps_hold_the_loaded_code(tmp_path):
    code = f"os.chdir({str(tmp_path)!r})\n{RELU}dj.softmax(np.ones(5))\nprint(os.getpid())"
    process = int(run_python(code, ONEDNN_JIT_DUMP=1, ONEDNN_JIT_PROFILE=4, JITDUMPDIR=None))
    objects = {path.stem: path.read_bytes() for path in tmp_path.glob("*.o")}
    (dump,) = [path.read_bytes() for path in tmp_path.glob(f".debug/jit/*/jit-{process}.dump")]
    magic, version, start, _, _, owner = struct.unpack_from("=6I", dump)
    assert (magic, version, owner, len(objects)) == (0x4A695444, 1, process, 2)
    while start < len(dump):
        kind, size, *_, code_size, _ = struct.unpack_from("=2IQ2I4Q", dump, start)
        name, _, loaded = dump[start + 56 : start + size].partition(b"\0")
        stored = objects.pop(name.decode().replace("dnnjit:", "dnnjit_dump_").replace(":", "_"))
        assert (kind, len(loaded)) == (0, code_size)
        assert loaded[-4:] in stored
        start += size
    assert not objects


@pytest.mark.parametrize(("mode", "count"), [("all", 4), ("none", 0)])
def test_cold_caches_come_before_each_timed_call(monkeypatch, mode, count):
    monkeypatch.setattr("dnnjit.bench.command.measure_limits", lambda: None)
    emptied, empty = [], timing.empty_caches
    monkeypatch.setattr(timing, "empty_caches", lambda: emptied.append(empty()))
    assert not cli.main(
        ["bench", "--mode=P", "--fix-times-per-prb=4", f"--cold-cache={mode}", "--eltwise", "--alg=abs", "8"]
    )
    assert len(emptied) == count


@pytest.mark.skipif(not {"avx2", "fma"} <= host.levels()[-1].features, reason="its logic is run in AVX2")
def test_the_prefer_ymm_hint(monkeypatch):
    own, level = host.levels()[-1], TARGETS["avx512"]
    x, w = normal(2, 19, 9, 9, layout=channels_last(4)), normal(35, 19, 3, 3, seed=1)
    a, b = normal(13, 21), normal(21, 43, seed=1)
    bytes_a, bytes_b = (abs(a) * 50).astype(np.uint8), (b * 30).astype(np.int8)
    with dj.config(max_isa="avx2"):
        image = dj.conv(wide(x), wide(w))
    with dj.config(max_isa="avx10_2_amx"):  # a cap that nothing else has planned under
        settings.install(replace(settings.current(), isa_hints="prefer_ymm"))
        monkeypatch.setattr(host, "levels", lambda: (TARGETS["avx512_bf16"],))
        for operands in ((a, b), (bytes_a, bytes_b)):
            planned = dj.plan(dj.matmul, *operands)  # compiled, and never run
            assert planned.impl.endswith(":avx512_bf16_ymm")
            assert "ymm2" in planned.assembly() and "zmm" not in planned.assembly()
        monkeypatch.setattr(host, "levels", lambda: (replace(level, name="run", machine=own.machine, register=""),))
        assert_close(dj.matmul(a, b), wide(a) @ wide(b), 21)
        assert_equal(dj.matmul(bytes_a, bytes_b), wide(bytes_a) @ wide(bytes_b))
        np.testing.assert_allclose(dj.conv(x, w), image, atol=2e-5 * abs(image).max())
