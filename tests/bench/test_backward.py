"""The backward directions: the library against the oracles, and the oracles against oneDNN where it is installed."""

import subprocess
import sys

import pytest

from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.timing import Budget
from dnnjit.bench.trial import Trial, run_case

CASES = [
    "--ip --dir=BWD_D,BWD_WB mb3ic5ih2iw3oc7",
    "--eltwise --dir=BWD_D --alg=gelu_erf,mish,tanh_dst,hardswish --alpha=0.25 --beta=0.5 --inplace=true 3x67",
    "--softmax --dir=BWD_D --alg=SOFTMAX,LOGSOFTMAX 3x19x5",
    "--lnorm --dir=BWD_DW --flags=CH,GCH,GCM 5x33",
    "--bnorm --dir=BWD_DW --flags=CH,GCHR --tag=axb,aBx8b mb3ic11ih5",
    "--gnorm --dir=BWD_DW --flags=CH g2mb3ic6ih5",
    "--prelu --dir=BWD_DW 3x9x5:1x9x1",
    "--shuffle --dir=BWD_D --group=3 2x12x5",
]


@pytest.mark.parametrize("line", [*CASES, "--lnorm --dir=BWD_DW --flags=CM 5x33"])
def test_a_backward_case_passes(line):
    for case in parse(line.split()):
        outcome = run_case(case, Trial())
        assert outcome.status is Status.PASSED, outcome


@pytest.mark.parametrize("line", [*CASES, "--bnorm --dir=BWD_DW --flags=CHA mb2ic16ih8"])
def test_a_backward_case_can_be_timed(line):
    for case in parse(line.split()):
        outcome = run_case(case, Trial(check=False, timed=True, budget=Budget(times=1)))
        assert outcome.status is Status.PASSED, outcome


def test_the_oracles_agree_with_onednn():
    words = ["bench", "--subject=onednn", "--jobs=1", *" ".join(CASES).split()]
    done = subprocess.run([sys.executable, "-m", "dnnjit", *words], capture_output=True, text=True, timeout=120)
    if "oneDNN 3 is not" in done.stderr:
        pytest.skip("oneDNN is not installed; set ONEDNN_PREFIX")
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped:0 " in done.stdout
