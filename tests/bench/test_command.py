import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import dnnjit
from dnnjit import cli
from dnnjit.bench import command, timing
from dnnjit.bench.outcome import Fastest, Measurement, Status
from dnnjit.bench.reports.roofline import share
from dnnjit.bench.syntax.cases import Case, parse
from dnnjit.bench.timing import Budget, Timing, race
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import run_cases
from dnnjit.frontends.limits import Bandwidth, Limits

LIMITS = Limits(1e9, (Bandwidth("L1", 1000, 4e9, 2e9), Bandwidth("memory", 1 << 40, 2e8, 1e8)))
QUICK = ("--mode=P", "--fix-times-per-prb=2")
ONEDNN_CASES = """
--matmul --dt=u8:s8:f32 --attr-scales=wei:per_oc+dst:common:2 --attr-zero-points=src:common:1 5x32:32x7
--matmul --bia-dt=f32 --attr-post-ops=sum:0.5+relu:0.5+add:f32:per_oc 5x32:32x7
--matmul --attr-dropout=0.5:12,0.25:34:any:56 5x8:8x7
--ip ic5ih3oc7 --binary --alg=DIV,SELECT 4x9:1x9 --eltwise --alg=exp,hardswish --alpha=0.25 --beta=0.5 67
--softmax 3x67 --lnorm --flags=CH,G,CM 3x67 --lrn --alg=ACROSS,WITHIN ic9ih6ls4 ic9ih6
--conv g2ic4oc6ih9oh5kh3sh2dh1ph1 --deconv g2ic4oc6ih4oh9kh3sh2ph1
--pool --alg=max,avg_p,avg_np ic3ih8oh5kh3sh2ph1 --resampling --alg=nearest,linear ic3ih6oh4iw5ow9
"""


@pytest.fixture(autouse=True)
def known_limits(monkeypatch):
    for module in (command, cli.commands):
        monkeypatch.setattr(module, "measure_limits", lambda: LIMITS)


def test_the_closing_line_counts_and_the_status_fails(bench):
    status, text = bench("--eltwise", "--attr-scales=,wei:common:2", "--alg=round", "--dt=f32,f16", "8")
    assert status == 1
    assert text.endswith(
        "tests:4 passed:1 skipped:2 mistrusted:0 unimplemented:1 invalid_arguments:0 failed:1 listed:0\n"
    )
    assert bench("--eltwise", "8")[0] == 0


def test_listing_runs_nothing(bench):
    status, text = bench("--mode=L", "--rnn", "--cfg=f32,bf16", "sic4")
    assert status == 0 and "1:LISTED __REPRO: --rnn --cfg=bf16 sic4" in text and "listed:2" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--matmul"], "no cases"),
        (["2x2:2x2"], "comes before a driver"),
        (["--matmul", "--csv=absent/a.csv", "2x2:2x2"], "cannot write"),
        (["--matmul", "--plot=a.png", "2x2:2x2"], "--plot needs"),
    ],
)
def test_usage_errors_are_one_line(bench, words, message):
    status, text = bench(*words)
    assert status == 2 and message in text and text.count("\n") == 1


def test_a_race_reports_everywhere_and_names_stay_text(bench):
    pytest.importorskip("matplotlib")
    name = "=[red]$\\x$\x1b"
    status, text = bench(*QUICK, "--vs", "numpy", "--csv=a.csv", "--json=a.json", "--matmul", f"8x4:4x2n{name}")
    assert status == 0 and "speed-up over numpy" in text and "=[red]$\\x$\\x1b" in text and "\x1b" not in text
    [row] = csv.DictReader(Path("a.csv").read_text().splitlines())
    [record] = json.loads(Path("a.json").read_text())["cases"]
    assert row["name"].startswith("'=[red]") and record["name"] == name
    assert record["numpy_speed_up"] == pytest.approx(record["numpy_ms"] / record["ms"])
    assert Path(command.DEFAULT_PLOT).read_bytes().startswith(b"\x89PNG")


def test_perf_template(bench):
    _, text = bench(*QUICK, "--perf-template=%driver%|%dt%|%Kops%|%iobytes%|%name%", "--matmul", "10x20:20x5nx")
    assert text.splitlines()[0] == "matmul|f32|2|1400|x"


@pytest.mark.parametrize("peer", ["numpy", "torch", "onnxruntime"])
def test_peers_agree_with_us_and_expose_a_fault(bench, monkeypatch, peer):
    pytest.importorskip(peer)
    words = ("--vs", peer, "--matmul", "--bia-dt=f32", "--attr-post-ops=relu", "5x9:9x7")
    assert bench(*words)[0] == 0
    monkeypatch.setattr(dnnjit, "matmul", lambda *_, out, **__: out.fill(1))
    status, text = bench(*QUICK, *words)
    assert status == 1 and f"against {peer}" in text


def test_numpy_is_a_peer_for_every_plain_reduction(bench):
    assert bench("--vs", "numpy", "--reduction", "--alg=max,min,sum,mul,mean", "3x17:3x1")[0] == 0


def run_process(*words, **variables):
    arguments = [sys.executable, "-m", "dnnjit", "bench", *words]
    return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_the_oracles_agree_with_onednn():
    done = run_process("--subject=onednn", "--jobs=1", *ONEDNN_CASES.split())
    if "oneDNN 3 is not" in done.stderr:
        pytest.skip("oneDNN is not installed; set ONEDNN_PREFIX")
    assert done.returncode == 0 and " skipped:0 " in done.stdout, done.stdout + done.stderr


def test_absent_onednn_names_the_package(tmp_path):
    done = run_process("--vs=onednn", "--eltwise", "8", ONEDNN_PREFIX=str(tmp_path))
    assert done.returncode == 2 and "conda-forge" in done.stderr


@dataclass(frozen=True)
class Fatal(Case):
    """Ends the process that unpickles it."""

    def __reduce_ex__(self, _):
        return os._exit, (1,)


def test_a_case_that_kills_its_worker_fails_alone():
    cases = parse(["--eltwise", "8", "9", "10"])
    cases[1] = Fatal("eltwise", {}, cases[1].problem)
    statuses = [outcome.status for outcome in run_cases(cases, Trial(), jobs=2)]
    assert statuses == [Status.PASSED, Status.FAILED, Status.PASSED]


@pytest.mark.parametrize(("foreign", "busy"), [(0.0, False), (1e6, True)])
def test_a_busy_machine_is_reported(bench, monkeypatch, foreign, busy):
    monkeypatch.setattr(timing, "_foreign_seconds", iter([0.0, foreign]).__next__)
    assert ("not to be trusted" in bench(*QUICK, "--eltwise", "8")[1]) == busy


def test_rivals_alternate():
    order = []
    timings = race([(name, lambda name=name: order.append(name)) for name in "ab"], Budget(times=3))
    assert order == list("ababab") and [entry.calls for entry in timings] == [3, 3]


@pytest.mark.parametrize(
    ("flops", "read", "written", "least"), [(1e6, 400, 400, 1e-3), (0, 600, 200, 3e-7), (0, 6000, 2000, 6e-5)]
)
def test_roofline_takes_the_binding_limit(flops, read, written, least):
    measured = Measurement(flops, read, written, 0, Fastest("", Timing(best=2 * least)))
    assert share(measured, LIMITS) == pytest.approx(0.5)


def test_info(capsys):
    assert cli.main(["info"]) == 0
    assert "1.0 GFLOP/s" in capsys.readouterr().out


@dataclass(frozen=True)
class _FatalToPeers(Trial):
    def __reduce__(self):
        return (os._exit, (1,)) if self.peers else (Trial, ())


def test_a_case_whose_peer_dies_runs_again_alone():
    (outcome,) = run_cases(parse(["--eltwise", "8"]), _FatalToPeers(peers=("numpy",)), jobs=2)
    assert outcome.status == Status.PASSED and "peers" in outcome.reason
