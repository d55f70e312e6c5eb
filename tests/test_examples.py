"""The examples that need no download run, and pass their own checks."""

from pathlib import Path

from support.processes import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_demo():
    assert "matches float64" in run_python("import demo; demo.main(bursts=1)", PYTHONPATH=EXAMPLES)
