"""OpenMP, TBB and the user's own pool, and what the runtime asks of each operating system."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import normal
from support.checks import assert_equal
from support.processes import run_python

import dnnjit as dj
from dnnjit.core import settings, system
from dnnjit.jit import llvm
from dnnjit.machine import host
from dnnjit.machine.target import AVX2, NEON
from dnnjit.runtime import external, native

UPWARD = 0x800 if host.levels()[0].is_x86 else 0x400000  # C's FE_UPWARD
LONG = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


class Threads:
    """oneDNN's thread pool interface."""

    def __init__(self, waits=True):
        self.waits, self.calls = waits, 0

    def get_num_threads(self):
        return 3

    def parallel_for(self, n, function):
        self.calls += 1
        threads = [threading.Thread(target=function, args=(i, n)) for i in range(n)]
        for thread in threads:
            thread.start()
        for thread in threads if self.waits else ():
            thread.join()


def available(name):
    try:
        external.library(name)
    except dj.Unimplemented as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["openmp", "tbb", "executor", "parallel_for", "asynchronous"])
def runtime(request):
    with ThreadPoolExecutor(3) as executor:
        own = {"executor": executor, "parallel_for": Threads(), "asynchronous": Threads(waits=False)}
        yield own.get(request.param) or available(request.param)


def test_every_runtime_gives_the_same_bits(runtime):
    a, b, x, w = normal(150, 300), normal(300, 131), normal(2, 16, 24, 24), normal(16, 16, 3, 3)

    def results():
        return dj.matmul(a, b), dj.conv(x, w, padding=1), dj.softmax(a)

    with dj.config(runtime="sequential"):
        want = results()
    for threads in (0, 2, 5):
        with dj.config(runtime=runtime, threads=threads):
            for _ in range(20):
                assert [got.tobytes() for got in results()] == [array.tobytes() for array in want]


def test_borrowed_threads_work_in_the_callers_mode(runtime):
    libm, ones, tiny = ctypes.CDLL(None), np.ones(LONG, np.float32), np.full(LONG, 2.0**-135, np.float32)
    with dj.config(runtime=runtime, threads=3):
        with dj.config(flush_subnormals=True):
            assert not any(dj.binary(tiny, tiny, "add").any() for _ in range(5))
        assert dj.binary(tiny, tiny, "add").all()
        libm.fesetround(UPWARD)
        try:
            upward = [dj.binary(ones, 2.0**-30, "add") for _ in range(5)]
        finally:
            libm.fesetround(0)
        assert all((result > 1).all() for result in upward)
        assert_equal(dj.binary(ones, 2.0**-30, "add"), ones)


def test_borrowed_threads_get_their_own_mode_back():
    tiny = np.full(LONG, 2.0**-135, np.float32)
    with ThreadPoolExecutor(1) as executor, dj.config(runtime=executor, threads=2, flush_subnormals=True):
        for _ in range(20):
            dj.binary(tiny, tiny, "add")
        assert executor.submit(lambda: tiny[0] + tiny[0]).result() > 0


def test_the_users_pool_sets_the_thread_count_and_gets_the_work():
    ones, threads = np.ones((256, 256), np.float32), Threads()
    with dj.config(runtime=threads):
        assert native.thread_count() == 3
        assert (dj.matmul(ones, ones) == 256).all()
    calls = threads.calls
    dj.matmul(ones, ones)
    assert threads.calls == calls > 0


def test_a_pool_that_is_busy_or_shut_down_holds_nobody_up():
    ones = np.ones((256, 256), np.float32)
    with ThreadPoolExecutor(1) as executor, dj.config(runtime=executor, threads=4):
        assert (executor.submit(dj.matmul, ones, ones).result(60) == 256).all()
        executor.shutdown()
        assert (dj.matmul(ones, ones) == 256).all()


def test_what_is_no_pool_of_threads_is_refused(monkeypatch):
    before = settings.current()
    with ProcessPoolExecutor(1) as processes:
        for given in (3, processes, ThreadPoolExecutor):
            with pytest.raises(dj.InvalidArguments, match=r"config: runtime is .*; use 'pool'"):
                dj.config(runtime=given)
    monkeypatch.setattr(external, "library", external.library.__wrapped__)
    monkeypatch.setattr(system, "load_library", lambda names: None)
    with pytest.raises(dj.Unimplemented, match="config: runtime is 'tbb', but its library cannot be loaded"):
        dj.config(runtime="tbb")
    assert settings.current() == before


@linux_only
@pytest.mark.parametrize("name", ["'openmp'", "'tbb'", "ThreadPoolExecutor(2)"])
def test_a_forked_child_works(name):
    if "(" not in name:
        available(name.strip("'"))
    code = f"""
        import signal, warnings
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore", DeprecationWarning)
        ones = np.ones((256, 256), np.float32)
        dj.config(runtime={name}, threads=3)
        dj.matmul(ones, ones)
        if not os.fork():
            signal.alarm(60)
            first = dj.matmul(ones, ones)
            with dj.config(threads=2):
                os._exit(int((first != 256).any() or (dj.matmul(ones, ones) != 256).any()))
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


@linux_only
def test_openmp_shares_pytorchs_threads():
    pytest.importorskip("torch")
    code = """
        import torch
        torch.set_num_threads(2)
        ones = torch.ones(512, 512)
        (ones + ones).sum()
        before = os.listdir("/proc/self/task")
        assert (dj.matmul(ones, ones) == 512).all()
        copies = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
        print(len(copies), os.listdir("/proc/self/task") == before)
    """
    assert run_python(code, DNNJIT_RUNTIME="openmp") == "1 True"


@linux_only
def test_no_page_is_writable_and_executable():
    """A thread reads the map throughout, since LLVM loads code without the GIL."""
    code = """
        import threading
        def both():
            return {line for line in open("/proc/self/maps") if line.split()[1].startswith("rwx")}
        before, seen, done = both(), set(), threading.Event()
        def watch():
            while not done.wait(0.001):
                seen.update(both())
        watcher = threading.Thread(target=watch)
        watcher.start()
        for columns in range(60, 64):
            dj.softmax(dj.matmul(np.ones((256, 256), np.float32), np.ones((256, columns), np.float32)))
        done.set()
        watcher.join()
        print((seen | both()) - before)
    """
    assert run_python(code) == "set()"


@pytest.mark.parametrize(
    ("name", "target", "triple", "calls"),
    [
        ("macos", NEON, "arm64-apple-darwin", "_pthread_cond_wait"),
        ("windows", AVX2, "x86_64-pc-windows-msvc", "SleepConditionVariableSRW"),
    ],
)
def test_the_runtime_compiles_for_other_systems(monkeypatch, name, target, triple, calls):
    monkeypatch.setattr(system, "NAME", name)
    target = replace(target, machine=replace(target.machine, triple=triple))
    words = set(llvm.assembly(str(native.source(target)), target.machine).split())
    assert calls in words
    assert not any("madvise" in word or (name == "windows" and "pthread" in word) for word in words)


def test_a_file_that_others_can_write_is_not_private(tmp_path):
    (path := tmp_path / "kernel").touch(0o600)
    assert system.is_private(os.stat(path))
    path.chmod(0o660)
    assert not system.is_private(os.stat(path))
