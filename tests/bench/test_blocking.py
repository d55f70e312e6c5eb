"""Blocked layouts: the harness's own bytes, every driver on them, and the check of the padding."""

import numpy as np
import pytest

import dnnjit
from dnnjit.bench.blocking import BlockedCopy
from dnnjit.bench.call import PADDING
from dnnjit.bench.dtypes import DTYPES
from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.syntax.tags import tag
from dnnjit.bench.trial import Trial, run_case

CASES = [
    "--matmul --wtag=BA16a16b --dtag=aB8b 5x19:19x21",
    "--ip --stag=aBx8b --wtag=aBx8b ic11oc5ih2",
    "--conv --stag=nChw8c --wtag=OIhw8i8o --dtag=nChw8c ic11oc5ih5kh3ph1",
    "--deconv --stag=aBx8b --wtag=ABx4b8a --dtag=aBx8b ic11oc5ih3kh2sh2",
    "--eltwise --alg=exp --inplace=true --tag=aBx8b --attr-post-ops=add:f32:per_tensor:aBx4b 2x11x3",
    "--binary --stag=aBx8b:abx 2x11x3:1x11x1",
    "--softmax --stag=aBx8b 2x11x3",
    "--lnorm --tag=aBx8b --flags=CH 2x11x5",
    "--bnorm --tag=aBx8b --flags=CHA ic11ih3",
    "--bnorm --tag=aBx8b --inplace=true ic19ih3",
    "--gnorm --tag=aBx8b --flags=CH g3ic12ih3",
    "--pool --tag=aBx8b ic11ih6kh3ph1",
    "--lrn --tag=aBx8b ic11ih3",
    "--resampling --tag=aBx8b ic11ih3oh5",
    "--prelu --stag=aBx8b:any 2x11x3:1x11x1",
    "--reduction --stag=aBx8b --alg=max 2x11x3:2x1x3",
    "--reorder --stag=aBx8b --dtag=OIhw4i16o4i --ddt=s8 --attr-scales=dst:per_dim_1 5x19x3x2",
    "--concat --stag=aBx8b 2x11x3:2x3x3",
    "--sum --sdt=f32:s8 --stag=aBx8b:abx 2x11x3",
    "--shuffle --tag=aBx8b --group=3 2x12x3",
    "--zeropad --tag=ABc4b8a2b 3x11x2",
]


def outcome_of(text):
    [case] = parse(text.split())
    return run_case(case, Trial())


def test_each_element_lies_where_the_tag_says():
    values = np.arange(1, 1 + 5 * 11 * 3, dtype=np.float32).reshape(5, 11, 3)
    expected = np.zeros((2, 2, 3, 4, 4, 2), np.float32)
    for (o, i, w), value in np.ndenumerate(values):
        expected[i // 8, o // 4, w, i % 8 // 2, o % 4, i % 2] = value
    assert BlockedCopy(values, tag("IOw4i4o2i")).buffer.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["f64", "bf16", "u4"])
def test_reading_back_gives_the_values_and_counts_dirty_padding(dtype):
    values = (np.arange(30).reshape(2, 5, 3) % 13).astype(DTYPES[dtype])
    copy = BlockedCopy(values.copy(), tag("aBx4b"))
    assert copy.read_back() == 0
    copy.soil_padding()
    copy.values[...] = 0
    assert copy.read_back() == 2 * 3 * 3 and np.array_equal(copy.values, values)


@pytest.mark.parametrize("text", CASES)
def test_every_driver_passes_on_blocked_layouts(text):
    outcome = outcome_of(text)
    assert outcome.status == Status.PASSED, outcome.reason


def test_padding_that_is_left_alone_is_caught(monkeypatch):
    monkeypatch.setattr(dnnjit.Memory, "zero_padding", lambda _: None)
    assert outcome_of("--zeropad --tag=aBx8b 2x5").reason.startswith(f"{PADDING}[0] is 6,")


def test_clearing_more_than_the_padding_is_caught(monkeypatch):
    monkeypatch.setattr(dnnjit.Memory, "zero_padding", lambda memory: memory.buffer[16:32].fill(0))
    assert outcome_of("--zeropad --tag=aBx8b 1x5").reason.startswith("dst[0, 4] is 0,")
