"""threadpoolctl and the cache command."""

import pytest
import threadpoolctl
from support.processes import run_python

import dnnjit as dj
from dnnjit import cli
from dnnjit.runtime.native import thread_count


def test_threadpoolctl_sees_the_threads():
    with dj.config(threads=3, runtime="pool"):
        (ours,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "dnnjit"]
    assert (ours["num_threads"], ours["version"]) == (3, dj.__version__)


@pytest.mark.parametrize(("user_api", "inside"), [(None, 1), ("dnnjit", 1), ("blas", 3)])
def test_threadpoolctl_limits_the_threads_and_puts_them_back(user_api, inside):
    with dj.config(threads=3, runtime="pool"):
        with threadpoolctl.threadpool_limits(1, user_api):
            assert thread_count() == inside
        assert thread_count() == 3


def test_a_bad_variable_does_not_break_threadpoolctl():
    code = "import threadpoolctl\nwith threadpoolctl.threadpool_limits(1): print('inside')"
    assert run_python(code, DNNJIT_NUM_THREADS="many") == "inside"


def test_cache_shows_and_clears_only_its_own_files(tmp_path, capsys):
    compiles = int(run_python("dj.eltwise([1.], 'relu'); print(dj.cache_info().compiles)", DNNJIT_CACHE_DIR=tmp_path))
    others = {tmp_path / "kernels" / "notes.txt", tmp_path / ("a" * 64)}
    for path in others:
        path.write_text("mine")
    with dj.config(cache_dir=tmp_path):
        for words, line in (([], f"kernels: {compiles}"), (["clear"], f"removed: {compiles}"), ([], "kernels: 0")):
            assert cli.main(["cache", *words]) == 0
            assert capsys.readouterr().out.splitlines()[:2] == [f"folder: {tmp_path / 'kernels'}", line]
    assert compiles and {path for path in tmp_path.rglob("*") if path.is_file()} == others


def test_cache_with_no_folder(tmp_path, capsys):
    for folder, text in ((tmp_path / "absent", "removed: 0"), (False, "The disk cache is off.")):
        with dj.config(cache_dir=folder):
            assert cli.main(["cache", "clear"]) == 0
        assert text in capsys.readouterr().out
