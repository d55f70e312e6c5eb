"""What every test runs under: default settings, a cold kernel cache, and hypothesis examples that never vary."""

import os
import shutil
import tempfile

import hypothesis
import numpy as np
import pytest

import dnnjit as dj
from dnnjit.isa import host

pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "dnnjit",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # shrinking would compile a kernel for each step
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("dnnjit")


def pytest_addoption(parser):
    parser.addoption("--shape", choices=["avx512", "neon"], help="plan for that CPU, and run the kernels on this one")


def pytest_configure(config):
    if shape := config.getoption("shape"):
        from support.shapes import stand_in  # not before its asserts are set to be rewritten

        stand_in(shape)
    if hasattr(config, "workerinput"):  # an xdist worker inherits this environment
        return
    for name in [name for name in os.environ if name.startswith(("DNNJIT_", "ONEDNN_", "OMP_NUM_THREADS"))]:
        del os.environ[name]
    os.environ["DNNJIT_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="dnnjit-tests-")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin on the cores that other workers need
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_generate_tests(metafunc):
    own = any("isa" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "isa" in metafunc.fixturenames and not own:
        metafunc.parametrize("isa", host.levels(), ids=lambda level: level.name, indirect=True)


@pytest.fixture
def isa(request):
    """Runs the test at each instruction set of this CPU, and gives its `Target`."""
    with dj.config(max_isa=request.param.name):
        yield request.param


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def real(request):
    """Each precision that kernels compute in."""
    return request.param
