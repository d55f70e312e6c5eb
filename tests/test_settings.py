"""`config` and the environment variables behind it."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.processes import run_python

import dnnjit as dj
from dnnjit.core import settings
from dnnjit.frontends.eager.config import _history
from dnnjit.frontends.graph_api import constants
from dnnjit.machine import host
from dnnjit.runtime.native import thread_count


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


@pytest.mark.parametrize("seed", range(20))
def test_blocks_of_several_threads_end_in_any_order(seed):
    """Each setting has the latest value that is not undone. A block undoes its own, and its thread's calls inside."""
    draw, before = random.Random(seed), settings.current()
    choices = {"threads": [1, 2, 3], "flush_subnormals": [False, True], "fpmath": ["strict", "bf16", "any"]}
    with ExitStack() as stack:
        stack.enter_context(dj.config())
        workers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        blocks, changes = [[] for _ in workers], []

        def enter(number, values):
            scope = workers[number].submit(lambda: dj.config(**values)).result()
            workers[number].submit(scope.__enter__).result()
            blocks[number].append(scope)
            changes.append((scope, values))

        def leave(number):
            workers[number].submit((scope := blocks[number].pop()).__exit__).result()
            changes[:] = [change for change in changes if change[0] is not scope]

        for number in range(len(workers)):
            enter(number, {})
        for _ in range(40):
            number, action = draw.randrange(len(workers)), draw.random()
            values = {name: draw.choice(choices[name]) for name in draw.sample(list(choices), draw.randint(1, 2))}
            if action < 0.35:
                enter(number, values)
            elif action < 0.6:
                workers[number].submit(lambda values=values: dj.config(**values) and None).result()
                changes.append((blocks[number][-1], values))
            elif len(blocks[number]) > 1:
                leave(number)
            wanted = vars(before) | {name: value for _, each in changes for name, value in each.items()}
            assert vars(settings.current()) == wanted
        while unfinished := [number for number, own in enumerate(blocks) if own]:
            leave(draw.choice(unfinished))
        assert settings.current() == before


def test_a_setting_made_inside_another_threads_block_survives_it():
    code = """
        import threading
        with dj.config(threads=1, fpmath="bf16"):
            other = threading.Thread(target=dj.config, kwargs={"threads": 3, "cache_capacity": 9})
            other.start(), other.join()
        with dj.config() as now:
            print(now.threads, now.fpmath, now.cache_capacity)
    """
    assert run_python(code) == "3 strict 9"


def test_a_scope_serves_again_and_old_calls_are_forgotten():
    with dj.config(threads=2):
        scope = dj.config(threads=3)
        for _ in range(2):
            with scope, scope:
                assert thread_count() == 3
            assert thread_count() == 2
        length = len(_history.changes)
        for count in range(1, 50):
            dj.config(threads=count)
        assert len(_history.changes) <= length + 2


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
        ({"DNNL_MAX_CPU_ISA": "AVX2"}, "max_isa", "avx2"),
        ({"DNNL_MAX_CPU_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "SSE41"}, "max_isa", "sse41"),
        ({"DNNL_MAX_CPU_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX512_MIC"}, "max_isa", "all"),
        ({"DNNL_DEFAULT_FPMATH_MODE": "f16"}, "fpmath", "f16"),
        ({"ONEDNN_DEFAULT_FPMATH_MODE": "fast"}, "fpmath", "strict"),
        ({"DNNL_PRIMITIVE_CACHE_CAPACITY": " 12 kernels"}, "cache_capacity", 12),
        ({"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "-1"}, "cache_capacity", settings.MAX_CAPACITY),
        ({"ONEDNN_JIT_DUMP": "2"}, "jit_dump", True),
        ({"DNNL_JIT_DUMP": "off"}, "jit_dump", False),
        ({"DNNL_JIT_PROFILE": "18"}, "jit_profile", 2),
        ({"DNNL_CPU_ISA_HINTS": "PREFER_YMM"}, "isa_hints", "prefer_ymm"),
        ({"ONEDNN_CPU_ISA_HINTS": "prefer_zmm"}, "isa_hints", "no_hints"),
        ({"ONEDNN_VERBOSE_NUM_LOGFILES": "-3"}, "log_files", 10),
        ({"DNNL_VERBOSE_TIMESTAMP": "1"}, "timestamps", True),
        ({"ONEDNN_RUNTIME": "sequential", "DNNL_CACHE_CAPACITY": "1"}, "runtime", "pool"),
        ({"OMP_NUM_THREADS": "2048"}, "threads", settings.MAX_THREADS),
        *(({"OMP_NUM_THREADS": text}, "threads", 3) for text in (" 3 ", "+3", "03", "3 , 2")),
        *(
            ({"OMP_NUM_THREADS": text}, "threads", 0)
            for text in ("0", " ", "-1", "many", "3x", "3,", "3,0", "3.5", "³")
        ),
    ],
)
def test_variables(environment, variables, field, want):
    assert getattr(environment(variables), field) == want


@pytest.mark.parametrize("prefix", ["ONEDNN", "DNNL"])
def test_no_text_in_a_variable_of_onednn_is_an_error(environment, prefix):
    names = [f"{prefix}_{field.variable}" for field in settings._FIELDS.values()]
    names += ["OMP_NUM_THREADS", f"{prefix}_PRIMITIVE_CACHE_CAPACITY"]
    for text in ("3", "-7", " ", "on", "1e9", "9" * 5000, ",", "\u0663", "1,filter=("):
        found = environment(dict.fromkeys(names, text))
        assert 0 <= found.threads <= settings.MAX_THREADS and found.cache_capacity >= 0
        assert found.max_isa == "all" and found.fpmath == "strict"


@pytest.mark.parametrize(("text", "lines"), [("3", 0), ("loud,profile_exec,filter=(,debuginfo=x", 1)])
def test_verbose_skips_what_onednn_skips(text, lines, tmp_path):
    (tmp_path / "file").touch()
    log = run_python("dj.softmax([1.0, 2.0])", DNNL_VERBOSE=text, DNNL_VERBOSE_LOGFILE=tmp_path / "file" / "log")
    assert log.count(",exec,cpu,softmax,") == lines


@pytest.mark.parametrize(
    ("text", "want"), [("CPU:12;gpu:3", 12), ("gpu:3;cpu:5MB", 5), ("cpu:-1", np.inf), ("7", np.inf)]
)
def test_the_constant_cache_takes_what_onednn_takes(text, want, monkeypatch):
    monkeypatch.setattr(constants, "_capacity", None)
    monkeypatch.setenv("DNNJIT_GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY", text)
    with pytest.raises(dj.InvalidArguments, match="DNNJIT_GRAPH"):
        dj.Graph.constant_cache()
    monkeypatch.delenv("DNNJIT_GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY")
    monkeypatch.setenv("DNNL_GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY", text)
    assert dj.Graph.constant_cache().capacity == want


def test_a_bad_variable_is_named_on_first_use_and_does_not_break_import():
    code = """
        try:
            dj.softmax([1, 2])
        except dj.InvalidArguments as error:
            print(error)
    """
    assert "DNNJIT_NUM_THREADS is 'many'; use a whole number" in run_python(code, DNNJIT_NUM_THREADS="many")
