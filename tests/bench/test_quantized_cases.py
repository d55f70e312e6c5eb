"""The harness on dynamic scales, stochastic rounding, compensation and the micro-kernel's attributes."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dnnjit.bench.drivers import build
from dnnjit.bench.oracles import expect
from dnnjit.bench.oracles.bounds import compare
from dnnjit.bench.peers import implementation
from dnnjit.bench.syntax.cases import parse

# Each case, and the output to spoil.
CASES = [
    ("--matmul --dt=f8_e4m3 --attr-scales=dst:mx:e8m0:1x32 3x32:32x64", "scale"),
    ("--matmul --dt=f4_e2m1 --attr-scales=dst:dynamic_fp:f8_e4m3:1x16 3x32:32x64", "dst"),
    ("--matmul --dt=f8_e5m2 --attr-rounding-mode=dst:stochastic 3x32:32x9", "dst"),
    ("--matmul --dt=s8:u4:f32 --attr-precomputed-reductions=src:per_ocic:s32:1x32 4x64:64x8", "dst"),
    ("--reorder --ddt=s8 --dtag=ba --oflag=s8s8_comp:1+zp_comp:1 5x9", "s8s8"),
    ("--reorder --ddt=s4 --dtag=aB8b 5x9", "dst"),
    ("--brgemm --dt=u8:s8:f32 --bs=2 --alpha=2 --beta=0.5 --attr-zero-points=src:common:9+dst:common:1 5x8:8x9", "dst"),
]


@pytest.mark.parametrize(("words", "output"), CASES)
def test_right_answers_pass_and_wrong_ones_do_not(words, output):
    call = build(*parse(words.split()))
    results, expected = implementation("dnnjit")(call)[0].results(), expect(call)
    assert [compare(name, got, expected[name]) for name, got in results.items()] == [""] * len(results)
    spoiled = results[output].copy()
    spoiled.view(f"u{spoiled.itemsize}").flat[1] ^= 4
    assert compare(output, spoiled, expected[output])


@pytest.mark.parametrize(("direction", "role"), [("BWD_D", "diff_src"), ("BWD_WB", "diff_weights")])
def test_a_gradient_is_rounded_at_random(direction, role):
    call = build(
        *parse(f"--ip --dt=f8_e5m2 --dir={direction} --attr-rounding-mode={role}:stochastic mb9ic8oc8".split())
    )
    prepare = implementation("dnnjit")
    rounded, nearest = (prepare(each)[0].results()["dst"] for each in (call, replace(call, post_ops=[])))
    assert compare("dst", rounded, call.expected()["dst"]) == ""
    assert (rounded != nearest).any()


def test_conformance_goes_on_where_it_stopped(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("conformance", Path(__file__).parents[2] / "scripts/conformance.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    (tmp_path / "eltwise").mkdir()
    (tmp_path / "eltwise/test_eltwise_ci").write_text("--dt=f32,bf16 8 9 10")
    folders = [f"--inputs={tmp_path}", f"--state={tmp_path / 'state'}", f"--output={tmp_path / 'page'}"]
    for more, row in ((["--sample=2"], "| 6 | 2 | 2 | 0 | 0 | 0 |"), ([], "| 6 | all | 6 | 0 | 0 | 0 |")):
        monkeypatch.setattr(sys, "argv", ["conformance", "test_eltwise_ci", *folders, *more])
        assert script.main() == 0
        assert row in (tmp_path / "page").read_text()
    assert len((tmp_path / "state/test_eltwise_ci").read_text().splitlines()) == 6
