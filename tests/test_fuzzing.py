"""A sample of each fuzzer, which `make fuzz` runs at length, and the faults that they have found."""

import math
from fractions import Fraction

import numpy as np
import pytest
from fuzzing import runner, seeds
from fuzzing.mutations import nested, repeated
from support.processes import run_python

import dnnjit as dj
from dnnjit.core import system
from dnnjit.formulas import X

SAMPLES = [
    ("calls,calls,objects,objects,tags,sizes,transforms,graphs", 1200, "plan"),
    ("benchdnn,logs", 150, "plan"),
    ("onnx,onnx,onnx,onnx,commands", 100, "plan"),
    ("calls", 20, "run"),
]
ERRORS = {"Error", "InvalidArguments", "OutOfMemory", "Unimplemented"}
A = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(("name", "count", "depth"), SAMPLES)
def test_a_fuzzer_finds_nothing(name, count, depth):
    report = runner.fuzz(name, range(count), depth)
    assert not report.faults, str(report)
    assert report.outcomes["accepted"] and report.outcomes["refused"]


def test_every_public_name_has_a_valid_seed():
    code = """
        sys.path.insert(0, os.environ["TESTS"])
        from fuzzing import calls, runner, seeds
        runner.stop_at("plan")
        objects = seeds.object_calls()
        for call in calls.operations() + sum(objects.values(), []):
            call.function(*call.arguments, **call.options)
        seeded = {call.function for call in calls.operations()}
        print(*(name for name in dj.__all__ if name not in objects and getattr(dj, name) not in seeded))
        print(*(name for name in dj.backward.__all__ if getattr(dj.backward, name) not in seeded))
    """
    assert set(run_python(code, TESTS=runner.TESTS).split()) == {*ERRORS, "backward"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dj.cast(A, "a,("), r"out_dtype has type a,\(;"),
        (lambda: dj.cast(A, 10**5000), "out_dtype has type a huge number"),
        (lambda: dj.eltwise(A, "relu", Fraction(10**400)), "alpha is .*f64 can hold"),
        (lambda: X + 10**5000, "f64 can hold"),
        (lambda: dj.plan(dj.softmax, nested(3000)), "nested"),
        (lambda: dj.compile(lambda a: a[nested(3000) :])(A), "the slice .* is not valid"),
        (lambda: dj.Packed([1.0]), "use dj.pack"),
        (lambda: dj.rnn(repeated((1, 0, 1)), *[repeated((2**31, 1, 1, 1, 1))] * 2, cell="vanilla"), "layers; at most"),
    ],
)
def test_a_refusal_says_what_is_wrong(call, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "what"),
    [
        (lambda: dj.pad(A, 2**24), "pad: the result of shape"),
        (lambda: dj.resample(seeds.IMAGE, 2**24), "resample: the result of shape"),
        (lambda: dj.pack([repeated((10**14,))] * 2), "pack: the list w"),
        (lambda: dj.pack([[[[1.0] * 10**4] * 10**4] * 10**4] * 10**4), "pack: the list w"),
        (lambda: dj.softmax([[[[1.0] * 10**4] * 10**4] * 10**4] * 10**4), "softmax: a list"),
        (lambda: dj.Sparse.packed(repeated((10**7, 10**7))), "Sparse: the matrix"),
        (lambda: dj.backward.resample(repeated((0, 1, 2**45)), repeated((0, 1, 2))), "table"),
    ],
)
def test_a_size_that_cannot_be_allocated_is_a_memory_error(call, what):
    with pytest.raises(dj.OutOfMemory, match=f"{what}.* needs .* GB") as caught:
        call()
    assert isinstance(caught.value, MemoryError) and isinstance(caught.value, dj.InvalidArguments)


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}, 4096),
        ("3:memory:/a", {"memory/a/memory.limit_in_bytes": "8192"}, 8192),
        ("0::/", {"memory.max": "max"}, math.inf),
    ],
)
def test_a_cgroups_memory_limit_is_read(tmp_path, membership, files, want):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.memory_quota(tmp_path, tmp_path / "membership") == want


def test_a_result_over_the_cgroups_limit_is_refused(monkeypatch):
    monkeypatch.setattr(system, "memory_quota", lambda: 10**8)
    with pytest.raises(dj.OutOfMemory, match=r"needs 0\.4 GB, and this process may have 0\.1 GB"):
        dj.full(10**8, 0.5)


def test_a_graph_with_no_fresh_result_is_logged(capsys):
    with dj.config(verbose="1"):
        dj.compile(lambda x: dj.eltwise(x, "relu", out=x))(A.copy())
    assert ",exec," in capsys.readouterr().out
