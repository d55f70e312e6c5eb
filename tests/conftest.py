"""What every test runs under: default settings, a cold kernel cache, and hypothesis examples that never vary."""

import os
import random
import shutil
import tempfile
from contextlib import nullcontext

import hypothesis
import numpy as np
import pytest

import dnnjit as dj
from dnnjit.machine import host
from dnnjit.machine.target import TARGETS

pytest.register_assert_rewrite("support")
os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported, as torch may do

BASE_LEVELS = ("sse41", "avx2", "neon")  # with the best one. `make cross` samples those between
NOT_EMULATED = ("test_pool.py", "test_huge_arrays.py")  # they are about this process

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
    parser.addoption(
        "--shape", choices=["avx512", "amx", "neon"], help="plan for that CPU, and run the kernels on this one"
    )
    parser.addoption(
        "--emulate", choices=list(TARGETS), help="export every call for that CPU, and run it in an emulator"
    )
    parser.addoption("--engine", choices=["opencl", "sycl", "cuda"], help="run every call on that engine's device")
    parser.addoption("--each", type=int, default=1, help="with --emulate: how many cases of each test to run")


def pytest_configure(config):
    if shape := config.getoption("shape"):
        from support.shapes import simulate  # not before its asserts are set to be rewritten

        simulate(shape)
    if config.getoption("emulate"):
        hypothesis.settings.register_profile(
            "emulated", hypothesis.settings.default, max_examples=3 * config.getoption("each")
        )
        hypothesis.settings.load_profile("emulated")
    if hasattr(config, "workerinput"):  # an xdist worker inherits this environment
        return
    for name in [name for name in os.environ if name.startswith(("DNNJIT_", "ONEDNN_", "DNNL_", "OMP_NUM_THREADS"))]:
        del os.environ[name]
    os.environ["DNNJIT_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="dnnjit-tests-")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin on the cores that other workers need
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    """An emulator gets a sample of each test that runs at every level. The levels' samples differ."""
    if name := config.getoption("emulate"):
        cases = {}
        for item in items:
            if "isa" in item.fixturenames and name in item.name and item.path.name not in NOT_EMULATED:
                cases.setdefault(item.function, []).append(item)
        draw, each = random.Random(name).sample, config.getoption("each")
        items[:] = [item for group in cases.values() for item in draw(group, min(each, len(group)))]


def pytest_generate_tests(metafunc):
    own = any("isa" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "isa" in metafunc.fixturenames and not own:
        emulated = metafunc.config.getoption("emulate")
        wants_all = getattr(metafunc.module, "EVERY_LEVEL", False)
        main = [x for x in host.levels() if wants_all or x.name in BASE_LEVELS or x is host.levels()[-1]]
        levels = [TARGETS[emulated]] if emulated else main
        levels = levels[-1:] if metafunc.config.getoption("engine") else levels
        metafunc.parametrize("isa", levels, ids=lambda level: level.name, indirect=True)


@pytest.fixture(autouse=True)
def _emulated(request):
    if not (name := request.config.getoption("emulate")):
        yield
        return
    from support.emulators import emulate

    with emulate(name):
        yield


@pytest.fixture(autouse=True)
def _on_engine(request):
    with dj.Stream(dj.Engine(kind)) if (kind := request.config.getoption("engine")) else nullcontext():
        yield


@pytest.fixture
def isa(request):
    """Runs the test at this CPU's main levels, or all in a module with EVERY_LEVEL, and gives its `Target`."""
    with dj.config(max_isa=request.param.name):
        yield request.param


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def real(request):
    """Each precision that kernels compute in."""
    return request.param
