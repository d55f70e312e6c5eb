"""Every operator that we run, on PyTorch's own samples, against eager. `OP_DB_SEED` draws other samples."""

import logging
import os
import random
from itertools import islice

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's samples import it

from support import op_db_lists as lists  # noqa: E402
from support.op_db import NotApplicable, disagreements, operators, trials  # noqa: E402

SEED = os.environ.get("OP_DB_SEED", "0")
QUICK_OPERATORS, QUICK_TRIALS, ROUNDS = 60, 2, 2

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _unlogged(monkeypatch):
    """With pytest's handler on this logger, PyTorch would print every graph."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


def is_expected(fallback):
    if fallback.reason == "dnnjit has no such operator":
        return fallback.operator.removeprefix("aten::") in lists.LACKING
    return any(reason in fallback.reason for reason in lists.REFUSALS)


def native_trials(name, rounds, most=None):
    """How many ran wholly in dnnjit. None may differ from eager, or leave anything else to PyTorch than is listed."""
    faults, count = [], 0
    for trial in islice(trials(operators()[name], random.Random(f"{SEED} {name}"), rounds), most):
        try:
            wrong, fallbacks = disagreements(trial)
        except NotApplicable:
            continue
        wrong += [f"{each.operator} ran in PyTorch: {each.reason}" for each in fallbacks if not is_expected(each)]
        faults += [f"{trial}\n    {fault}" for fault in wrong]
        count += not fallbacks
    assert not faults, "\n".join(faults)
    return count


@pytest.mark.parametrize("part", range(4))
def test_a_sample_matches_eager(part):
    names = random.Random(SEED).sample(sorted(lists.NATIVE), QUICK_OPERATORS)[part::4]
    assert sum(native_trials(name, 1, QUICK_TRIALS) for name in names) > 0.7 * QUICK_TRIALS * len(names)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(lists.NATIVE))
def test_an_operator_matches_eager(name):
    assert native_trials(name, ROUNDS)
