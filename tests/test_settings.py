"""`config` and the environment variables behind it."""

from pathlib import Path

import numpy as np
import pytest
from support.processes import run_python

import dnnjit as dj
from dnnjit.compiler.program import thread_count
from dnnjit.core import settings
from dnnjit.isa import host


@pytest.fixture
def environment(monkeypatch):
    """Gives the settings that a new process would read from some variables."""

    def read(variables):
        with monkeypatch.context() as patch:
            patch.setattr(settings, "_current", None)
            for name, value in variables.items():
                patch.setenv(name, value)
            return settings.current()

    return read


def test_scopes_nest_and_end_on_an_error():
    before = settings.current()
    with pytest.raises(KeyError), dj.config(threads=3):
        with dj.config(runtime="sequential") as inner:
            assert (inner.threads, thread_count()) == (3, 1)
        assert thread_count() == 3
        raise KeyError
    assert settings.current() == before


def test_without_a_scope_a_setting_stays():
    with dj.config():
        dj.config(threads=5)
        assert thread_count() == 5


def test_max_isa_changes_the_code_that_a_known_call_runs():
    a, b = np.float32([[-1, 1 + 2**-12]] * 12), np.float32([[1] * 16, [1 + 2**-12] * 16])
    for level in host.levels() * 2:
        with dj.config(max_isa=level.name):
            assert dj.matmul(a, dj.pack(b))[0, 0] == 2**-11 + 2**-24 * level.fused


@pytest.mark.parametrize(
    "options",
    [{"threads": -1}, {"threads": 1.5}, {"threads": True}, {"threads": 10**6}, {"max_isa": "avx3"}, {"fpmath": "fast"},
     {"runtime": "threads"}, {"cache_capacity": -1}, {"cache_dir": 3}, {"flush_subnormals": "maybe"}],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_changes_nothing(options):
    before = settings.current()
    with pytest.raises(dj.InvalidArguments, match=f"^config: {next(iter(options))} is .*; use "):
        dj.config(verbose="all", **options)
    assert settings.current() == before


@pytest.mark.parametrize(
    ("variables", "field", "want"),
    [
        ({"OMP_NUM_THREADS": "3,2"}, "threads", 3),
        ({"DNNJIT_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, "threads", 5),
        ({"DNNJIT_NUM_THREADS": "", "OMP_NUM_THREADS": "3"}, "threads", 3),
        ({"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}, "max_isa", "avx512_vnni"),
        ({"ONEDNN_MAX_CPU_ISA": "AVX"}, "max_isa", "avx"),
        ({"DNNJIT_MAX_CPU_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "SSE41"}, "max_isa", "avx2"),
        ({"DNNJIT_RUNTIME": "sequential"}, "runtime", "sequential"),
        ({"DNNJIT_DEFAULT_FPMATH_MODE": "tf32"}, "fpmath", "tf32"),
        ({"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}, "fpmath", "bf16"),
        ({"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "7"}, "cache_capacity", 7),
        ({"DNNJIT_CACHE_DIR": "~/kernels"}, "cache_dir", Path.home() / "kernels"),
        ({"DNNJIT_FLUSH_SUBNORMALS": "1"}, "flush_subnormals", True),
    ],
)
def test_variables(environment, variables, field, want):
    assert getattr(environment(variables), field) == want


def test_a_bad_variable_is_named_on_first_use_and_does_not_break_import():
    code = """
        try:
            dj.softmax([1, 2])
        except dj.InvalidArguments as error:
            print(error)
    """
    assert "DNNJIT_NUM_THREADS is 'many'; use a whole number" in run_python(code, DNNJIT_NUM_THREADS="many")
