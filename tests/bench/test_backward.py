"""The backward directions: the library against the oracles, and the oracles against oneDNN where it is installed."""

import os

import pytest

from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case

CASES = [
    "--ip --dir=BWD_D,BWD_WB mb3ic5ih2iw3oc7",
    "--eltwise --dir=BWD_D --alg=gelu_erf,mish,tanh_dst,hardswish --alpha=0.25 --beta=0.5 --inplace=true 3x67",
    "--softmax --dir=BWD_D --alg=SOFTMAX,LOGSOFTMAX 3x19x5",
    "--lnorm --dir=BWD_DW --flags=CH,GCH,CM 5x33",
    "--bnorm --dir=BWD_DW --flags=CH,GCHR --tag=axb,aBx8b mb3ic11ih5",
    "--gnorm --dir=BWD_DW --flags=CH g2mb3ic6ih5",
    "--prelu --dir=BWD_DW 3x9x5:1x9x1",
    "--shuffle --dir=BWD_D --group=3 2x12x5",
]


@pytest.mark.parametrize("subject", ["dnnjit", "onednn"])
@pytest.mark.parametrize("line", CASES)
def test_a_backward_case_passes(line, subject):
    if subject == "onednn" and "ONEDNN_PREFIX" not in os.environ:
        pytest.skip("oneDNN is not installed")
    for case in parse(line.split()):
        outcome = run_case(case, Trial(subject=subject))
        assert outcome.status is Status.PASSED, outcome
