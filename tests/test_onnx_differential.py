"""Every ONNX operator against ONNX Runtime, on random attributes, opsets, types and edge values.

ONNX_SEED in the environment draws other cases.
"""

import os
import warnings
from collections import Counter

import pytest
from onnx_suite import elementwise, graphs, images, movement, quantized, reductions, sequences  # noqa: F401
from onnx_suite.cases import GENERATORS, Draw
from onnx_suite.judging import verdict
from onnx_suite.runtime import Runtime

from dnnjit.onnx import operators

SEED = int(os.environ.get("ONNX_SEED") or 0)
CASES = 60  # of each generator


@pytest.fixture(scope="module")
def runtime():
    yield (started := Runtime())
    started.close()


def drawn(name, seed, number):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a type may have no NaN, or too short a range
        return GENERATORS[name](Draw(name, seed, number))


def verdicts(runtime, name, numbers):
    found, failures = Counter(), []
    for number in numbers:
        case = drawn(name, SEED, number)
        try:
            found[verdict(runtime, case)] += 1
        except AssertionError as error:
            failures.append(f"{name}, seed {SEED}, case {number}: {error}\n{case}")
    assert not failures, "\n\n".join(failures)
    return found


def test_every_operator_has_a_generator():
    assert set(GENERATORS) == {*operators(), *graphs.PATTERNS}


def test_a_sample_of_the_cases(runtime):
    found = sum((verdicts(runtime, name, [0]) for name in GENERATORS), Counter())
    assert found["agreed"] > 0.85 * len(GENERATORS)


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_every_case(runtime, name):
    assert verdicts(runtime, name, range(CASES))["agreed"] >= CASES // 2
