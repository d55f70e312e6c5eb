"""The examples that need no download run, and pass their own checks."""

from pathlib import Path

import pytest
from support.processes import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
def test_digits(tmp_path):
    pytest.importorskip("sklearn")
    code = f"import digits; digits.main({str(tmp_path / 'loss.png')!r}, ('dnnjit',))"
    assert run_python(code, PYTHONPATH=EXAMPLES).count("held-out accuracy") == 2
    assert (tmp_path / "loss.png").stat().st_size


def test_demo():
    assert "matches float64" in run_python("import demo; demo.main(bursts=1)", PYTHONPATH=EXAMPLES)
