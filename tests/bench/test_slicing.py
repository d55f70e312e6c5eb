"""A large case is checked in slices. Here small ones are, under a small limit."""

import tracemalloc

import numpy as np
import pytest

from dnnjit.bench import blocks, trial
from dnnjit.bench.drivers import build
from dnnjit.bench.outcome import Status
from dnnjit.bench.peers import implementation
from dnnjit.bench.slicing import slices
from dnnjit.bench.syntax.cases import parse

CASES = [
    "--eltwise --alg=gelu_erf --attr-dropout=0.5:7:abx:3 9x7x11",
    "--eltwise --dir=BWD_D --alg=tanh_dst 701",
    "--binary --attr-post-ops=add:f32:per_oc+sum 6x9x13:1x9x1",
    "--prelu --dir=BWD_DW 6x9x13:1x9x1",
    "--softmax --axis=1 --stag=aBx8b 6x9x13",
    "--softmax --dir=BWD_D --axis=1 30x17",
    "--matmul --dt=f32:s8:f32 --attr-fpmath=strict:true --attr-scales=wei:3:f32:8x2 --bia-dt=f32 21x16:16x30",
    "--matmul --attr-post-ops=mul:f32:per_tensor 3x20x6:1x6x25",
    "--ip --dir=FWD_B mb20ic9oc30",
    "--ip --dir=BWD_WB mb80ic4oc5",
    "--conv --dir=FWD_B mb5ic3oc12ih6kh3",
    "--conv --dir=BWD_D g2mb9ic4oc4ih6kh3",
    "--conv --dir=BWD_WB mb9ic2oc3ih6kh3",
    "--deconv --dir=FWD_B mb3ic2oc12ih4kh3",
    "--pool --dir=BWD_D --alg=max mb3ic7ih8kh2sh2",
    "--resampling --alg=linear mb3ic7ih4oh7",
    "--lrn mb3ic7ih6",
    "--lnorm --dir=FWD_D --flags=CH 5x9x16",
    "--lnorm --dir=BWD_DW --flags=CH 5x9x16",
    "--bnorm --dir=BWD_DW --flags=CHR mb4ic11ih4",
    "--bnorm --dir=FWD_I --flags=GCH mb4ic11ih4",
    "--gnorm --dir=BWD_DW --flags=CH g2mb9ic4ih4",
    "--reduction --alg=mean 5x200x3:5x1x1",
    "--reorder --sdt=f32 --ddt=s8 --stag=abx --dtag=axb --attr-scales=dst:per_dim_1 6x9x13",
    "--concat --axis=1 20x9:20x14",
    "--sdpa 2x4x9x8:2x2x8x7:2x2x7x8",
]


def one(text):
    [case] = parse(text.split())
    return case


@pytest.mark.parametrize("text", CASES)
def test_slices_accept_the_right_values_and_miss_no_wrong_one(text, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_VALUES", 200)
    call = build(one(text))
    results = implementation("dnnjit")(call)[0].results()
    assert len(list(slices(call, results))) > 2
    trial._check(call, results)
    for array in results.values():
        for index in {0, array.size // 2, array.size - 1}:
            right = array.flat[index]
            array.flat[index] = 99 if right < 50 else -99
            with pytest.raises(trial.WrongValues):
                trial._check(call, results)
            array.flat[index] = right


@pytest.mark.parametrize(
    "text", ["--eltwise --alg=tanh 1048576", "--softmax 1024x1024", "--reduction --alg=max 1024x1024:1x1"]
)
def test_a_case_needs_little_more_than_its_own_arrays(text, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_VALUES", 1 << 14)
    assert trial.run_case(one(text), trial.Trial()).status == Status.PASSED
    tracemalloc.start()
    try:
        assert trial.run_case(one(text), trial.Trial()).status == Status.PASSED
        assert tracemalloc.get_traced_memory()[1] < 3.5 * np.dtype(np.float32).itemsize * 2**20
    finally:
        tracemalloc.stop()
