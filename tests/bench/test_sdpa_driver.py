"""The sdpa driver: its oracle against PyTorch, and its cases."""

import numpy as np
import pytest
from support.attention import expected

from dnnjit.bench.drivers import build
from dnnjit.bench.oracles import expect
from dnnjit.bench.oracles.bounds import compare
from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case

PROBLEM = "2x4x19x16:1x2x16x45:1x2x45x8"


@pytest.mark.parametrize("flags", ["--mask=buffer --scale=div", "--mask=causal_bottom_right"])
def test_the_oracle_agrees_with_pytorch_and_is_tight(flags):
    (case,) = parse(["--sdpa", *flags.split(), PROBLEM])
    call = build(case)
    want, _ = expected(*(operand.values for operand in call.given), **call.options)
    bounds = expect(call)["dst"]
    assert not compare("dst", want, bounds)
    assert compare("dst", want * (1 + 1e-4), bounds)
    assert np.isfinite(want).all()


@pytest.mark.parametrize(
    "flags",
    [
        "--dt=f16 --mask=buffer_1d --scale=mul",
        "--dt=bf16:s8:u8:f32 --ktag=abdc --attr-dropout=0.25:3",
        "--dir=BWD_D --mask=buffer_2d",
        "--dir=BWD_D --dt=bf16 --mask=causal_top_left",
    ],
)
def test_cases_pass(flags):
    (case,) = parse(["--sdpa", *flags.split(), PROBLEM])
    outcome = run_case(case, Trial())
    assert outcome.status is Status.PASSED, outcome.reason


@pytest.mark.parametrize("problem", ["1x3x4x8:1x2x8x4:1x2x4x8", "1x1x4x8:1x1x4x8:1x1x4x8", "4x8:8x4:4x8"])
def test_shapes_that_do_not_fit_are_skipped(problem):
    (case,) = parse(["--sdpa", problem])
    assert run_case(case, Trial()).status is Status.SKIPPED
