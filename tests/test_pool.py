"""The thread pool: other Python threads, fork, idleness, floating-point modes and CPU limits."""

import ctypes
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import oracles
from support.arrays import normal
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.processes import run_python

import dnnjit as dj
from dnnjit.core import system
from dnnjit.machine import host

UPWARD = 0x800 if host.levels()[0].is_x86 else 0x400000  # C's FE_UPWARD
LONG = 1 << 21  # elements: enough that every worker takes a share
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")


def test_many_python_threads_plan_and_run_at_once():
    w = normal(301, 131)
    packed = dj.pack(w)

    def work(number):
        x = normal(60 + number % 4, 301, seed=number)
        first = dj.matmul(x, packed)
        assert_close(first, *oracles.matmul(x, w))
        for _ in range(30):
            assert_equal(dj.matmul(x, packed), first)
            assert_close(dj.softmax(x), *oracles.softmax(x))

    with dj.config(threads=3), ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(16)))


def test_a_long_call_releases_the_gil():
    a, out = normal(384, 384), normal(384, 384)
    dj.matmul(a, a, out=out)
    start, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=start.wait)
    other.start()
    sys.setswitchinterval(1000)  # the other thread now ends only if this one gives way by itself
    try:
        start.set()
        assert any(dj.matmul(a, a, out=out) is out and not other.is_alive() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_child_forked_in_the_middle_of_calls_and_compilations_works():
    code = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ones, stop = np.ones((256, 256), np.float32), threading.Event()
        def keep_busy():
            for columns in range(1, 40):
                dj.softmax(ones[:, :columns])
                if stop.is_set():
                    return
                dj.matmul(ones, ones)
        dj.matmul(ones, ones)
        busy = threading.Thread(target=keep_busy)
        busy.start()
        for rows in range(100, 105):
            if not os.fork():
                signal.alarm(60)
                os._exit(int(not all((dj.matmul(ones[:n], ones) == 256).all() for n in (256, rows))))
            print(os.wait()[1], end="")
        stop.set()
        busy.join()
    """
    assert run_python(code, DNNJIT_NUM_THREADS=4) == "00000"


@linux_only
def test_workers_start_on_demand_and_go_to_sleep():
    code = """
        import time
        before = set(os.listdir("/proc/self/task"))
        ones = np.ones((256, 256), np.float32)
        dj.matmul(ones[:4, :4], ones[:4, :4])
        while set(os.listdir("/proc/self/task")) - before:  # the thread that compiled may still be ending
            time.sleep(0.01)
        for _ in range(2):
            assert (dj.matmul(ones, ones) == 256).all()
            while len(workers := set(os.listdir("/proc/self/task")) - before) > 3:
                time.sleep(0.01)
            while {open(f"/proc/self/task/{n}/stat").read().rsplit(")")[-1].split()[0] for n in workers} != {"S"}:
                time.sleep(0.01)
        print(len(workers))
    """
    assert run_python(code, DNNJIT_NUM_THREADS=4) == "3"


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_constants_do_not_keep_the_rounding_mode_of_their_first_use(algorithm):
    libm, x, w, statistic = ctypes.CDLL(None), normal(1, 32, 12, 12), normal(32, 32, 3, 3), abs(normal(32))

    def layer():
        filters, mean, variance = map(dj.pack, (w, statistic, statistic))
        return lambda: dj.batch_norm(dj.conv(x, filters, algorithm=algorithm), mean=mean, variance=variance)

    used, fresh = layer(), layer()
    assert libm.fesetround(UPWARD) == 0
    try:
        used()
        assert libm.fegetround() == UPWARD
    finally:
        libm.fesetround(0)
    assert_equal(used(), fresh())


def test_workers_round_as_the_caller_does(isa):
    libm, ones = ctypes.CDLL(None), np.ones(LONG, np.float32)

    def add():
        return dj.binary(ones, 2.0**-30, "add")

    assert_equal(same_on_any_threads(add), ones)
    assert libm.fesetround(UPWARD) == 0
    try:
        upward, mode = same_on_any_threads(add), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert mode == UPWARD
    assert_equal(upward, ones + 2.0**-23)
    assert_equal(same_on_any_threads(add), ones)


def test_flushing_reaches_the_workers_and_ends_with_the_call(isa):
    tiny = np.full(LONG, 2.0**-135, np.float32)

    def double():
        return dj.binary(tiny, tiny, "add")

    with dj.config(flush_subnormals=True):
        assert not same_on_any_threads(double).any()
        assert tiny[0] + tiny[0] > 0
    assert_equal(same_on_any_threads(double), np.full(LONG, 2.0**-134))


@linux_only
def test_the_default_thread_count_follows_the_affinity_mask():
    code = f"""
        from dnnjit.runtime.native import thread_count
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        print(thread_count())
    """
    assert run_python(code) == "1"


@linux_only
@pytest.mark.parametrize(
    "variables",
    [{"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}, {"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}],
    ids=str,
)
def test_openmps_binding_of_the_main_thread_leaves_the_pool_all_cpus(variables):
    pytest.importorskip("torch")
    code = """
        import ctypes, glob, importlib.util
        from dnnjit.machine import host
        cpus, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        for openmp in glob.glob(importlib.util.find_spec("torch").submodule_search_locations[0] + "/lib/libgomp*"):
            ctypes.CDLL(openmp)
        assert len(os.sched_getaffinity(0)) == 1
        with dj.config(threads=3):
            dj.matmul(np.ones((1024, 1024), "f"), np.ones((1024, 1024), "f"))
        workers = set(os.listdir("/proc/self/task")) - before
        print(host.usable_cpus(), sum(os.sched_getaffinity(int(thread)) == cpus for thread in workers) >= 2)
    """
    assert run_python(code, **variables) == f"{host.usable_cpus()} True"


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, 0.5),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "nonsense"}, math.inf),
        ("1:memory:/a\n2:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "300000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, want):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_quota(tmp_path, tmp_path / "membership") == want


@pytest.mark.parametrize("quota", [0.5, 1])
def test_a_quota_limits_the_default_thread_count(monkeypatch, quota):
    monkeypatch.setattr(system, "cpu_quota", lambda: quota)
    assert host.usable_cpus.__wrapped__() == 1
