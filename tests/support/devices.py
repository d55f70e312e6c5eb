"""What every engine's tests hold it to."""

import numpy as np

import dnnjit as dj
from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case


def check_case(engine, words):
    """A benchdnn case, with its driver first, against its oracle."""
    driver, *rest = words.split()
    (case,) = parse([driver, f"--engine={engine}", *rest])
    outcome = run_case(case, Trial())
    assert outcome.status == Status.PASSED, outcome


def check_conversions(stream, reals, name):
    """To a type and back, a device gives the bits that the CPU does."""
    expected = dj.reorder(reals, out_dtype=name)
    with stream:
        got = dj.reorder(reals, out_dtype=name)
        back = dj.reorder(got, out_dtype="f32")
    is_number = ~np.isnan(widened := dj.reorder(expected, out_dtype="f32"))
    assert got[is_number].tobytes() == expected[is_number].tobytes()
    np.testing.assert_array_equal(back, widened)
