from pathlib import Path

import pytest

from dnnjit.cli import main


@pytest.fixture
def inputs():
    folder = Path(__file__).resolve().parents[3] / "shared" / "benchdnn"
    if not folder.is_dir():
        pytest.skip("benchdnn's input files are not in ../shared/benchdnn")
    return folder


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Runs `dnnjit bench` in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["bench", *words])
        return status, "".join(capsys.readouterr())

    return run
