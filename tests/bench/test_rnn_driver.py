"""The rnn driver: its oracle against PyTorch, its cases, and the replay of a log."""

import numpy as np
import pytest
import torch
from support.recurrent import reference

import dnnjit as dj
from dnnjit.bench import replay
from dnnjit.bench.drivers import build
from dnnjit.bench.oracles import expect
from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case

CELLS = [
    "--alg=VANILLA_RNN --direction=sum",
    "--alg=VANILLA_LSTM --direction=concat --with-peephole=true --with-projection=true",
    "--alg=VANILLA_AUGRU --direction=right2left",
    "--alg=LBR_GRU",
]


def case_of(flags):
    (case,) = parse(["--rnn", *flags.split(), "l2t3mb2sic8"])
    return case


@pytest.mark.parametrize("flags", CELLS)
def test_the_oracle_agrees_with_autograd(flags):
    call = build(case_of(f"{flags} --prop=BWD_DW"))
    leaves, results = reference({name: operand.values for name, operand in call.named.items()}, **call.options)
    sum((result * torch.tensor(seed)).sum() for result, seed in zip(results, call.seeds.values())).backward()
    for bounds, leaf in zip(expect(call).values(), leaves.values(), strict=True):
        np.testing.assert_allclose((bounds.low + bounds.high) / 2, leaf.grad, atol=1e-12)
        assert (bounds.high - bounds.low).max() < 1e-4 * leaf.grad.abs().max()


@pytest.mark.parametrize("flags", [f"{CELLS[1]} --prop=BWD_DW", "--alg=VANILLA_GRU --cfg=u8u8u8u8 --scaling=per_oc"])
def test_cases_pass(flags):
    outcome = run_case(case_of(flags), Trial())
    assert outcome.status is Status.PASSED, outcome


def test_a_log_gives_the_case_again(capsys, tmp_path):
    with dj.config(verbose="1"):
        run_case(case := case_of(f"{CELLS[1]} --prop=BWD_DW"), Trial())
    (log := tmp_path / "log").write_text(capsys.readouterr().out)
    forward, backward = replay.read(str(log))
    assert (forward["prop"], backward["prop"]) == ("fwd_d", "bwd_dw")
    again, original = build(backward), build(case)
    assert again.options == original.options
    assert [x.shape for x in again.seeds.values()] == [x.shape for x in original.seeds.values()]
    assert again.names == original.names
