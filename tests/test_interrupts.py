"""Ctrl-C and fork at the worst moments, and the soak run that looks for more."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import run_python

from dnnjit.machine import host

SOAK = Path(__file__).parent.parent / "scripts" / "soak.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, fork and /proc")

# Python runs a signal's handler where a function starts, and after a call of one in C. So does this profiler.
AT_EVERY_STEP = """
    import itertools, threading
    from dnnjit.frontends.eager import dispatch
    from dnnjit.compiler import kernels
    dj.config(cache_capacity=2)
    sys.unraisablehook = lambda dropped: dropped.exc_type is KeyboardInterrupt or print(dropped)
    x, w = np.float32(np.arange(60).reshape(3, 20) % 5), np.float32(np.arange(400).reshape(20, 20) % 7)

    def is_interrupted(work, place):
        def profile(frame, event, function):
            if event == "c_return" and function.__name__ == "__enter__":
                return  # Python 3.14 reports this call, but it is Python's own job to keep `with lock` whole
            if event in ("call", "c_return") and frame.f_code.co_filename.endswith(FILES):
                if (here := (frame.f_code, frame.f_lasti)) not in place:
                    place.add(here)
                    raise KeyboardInterrupt
        count = len(place)
        try:
            sys.setprofile(profile)
            work()
        except KeyboardInterrupt as error:
            sys.last_value = error  # as at a prompt, the frames live on
        sys.setprofile(None)
        return len(place) > count

    def work():
        for _ in range(2):  # planned, and then from the memo
            assert (dj.matmul(x, packed) == x @ w).all()
        assert (dj.inner_product(x, packed) == x @ w.T).all()
        assert (np.asarray(packed) == w).all()
        assert (dj.eltwise(x, dj.formulas.X + len(places)) == x + len(places)).all()

    places, packed = set(), dj.pack(w)
    work()
    while (packed := dj.pack(w)) and is_interrupted(work, places):
        other = threading.Thread(target=work, daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive(), "a lock is still held"
        assert all(kernel in kernels._recent for found in kernels._variants.values() for kernel in found)
    dj.config(cache_capacity=0)
    assert not kernels._variants and not dispatch._memo
    print(len(places))
"""


@pytest.mark.parametrize(
    "files",
    [
        ("compiler/kernels.py", "jit/llvm.py", "jit/shield.py", "binding/ffi.py"),
        ("compiler/constants.py",),
        ("frontends/eager/dispatch.py", "expr/node.py"),
    ],
    ids=["kernels", "packed weights", "memo"],
)
def test_an_interrupt_at_any_step_leaves_everything_working(files):
    assert int(run_python(f"    FILES = {files}" + AT_EVERY_STEP)) > 20


@pytest.mark.parametrize("moment", ["entering", "leaving"])
@pytest.mark.parametrize("scope", ["dispatch.recorded_by(print)", "dj.Stream()"])
def test_an_interrupted_wait_for_another_threads_compilation_leaves_no_scope_open(scope, moment):
    code = f"""
        import signal, threading
        from dnnjit.frontends.eager import dispatch
        from dnnjit.storage import engine
        from dnnjit.jit.llvm import LOCK
        held, done = threading.Event(), threading.Event()
        def compile_for_long():
            with LOCK:
                held.set()
                done.wait()
        def block(moment):
            if moment == "{moment}":
                threading.Thread(target=compile_for_long).start()
                held.wait()
                signal.setitimer(signal.ITIMER_REAL, 0.2)
        def interrupt(*_):
            done.set()
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        try:
            block("entering")
            with {scope}:
                block("leaving")
        except KeyboardInterrupt:
            print(dispatch.recorder(), engine.entered)
    """
    assert run_python(code) == "None {}"


@pytest.mark.parametrize(
    ("name", "module"), [("conv", "dnnjit.ops.convolution"), ("backward.conv", "dnnjit.ops.pooling")]
)
def test_a_child_that_is_forked_during_a_first_import_can_finish_it(name, module):
    code = f"""
        import signal, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        importing = threading.Event()
        def linger(event, arguments):
            if event == "import" and arguments[0] == "{module}" and not importing.is_set():
                importing.set()
                time.sleep(0.3)
        sys.addaudithook(linger)
        threading.Thread(target=lambda: dj.{name}).start()
        assert importing.wait(60)
        if not os.fork():
            signal.alarm(60)
            os._exit(not callable(dj.{name}))
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


def test_a_childs_new_thread_does_not_continue_the_trace_of_one_that_was_lost():
    code = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ones, tracing, forked = np.ones(3, np.float32), threading.Event(), threading.Event()
        def slow(x):
            tracing.set()
            forked.wait()
            return x + 1
        threading.Thread(target=dj.compile(slow), args=[ones]).start()
        tracing.wait()
        if not os.fork():
            results = []
            thread = threading.Thread(target=lambda: results.append(dj.eltwise(ones, "relu")))
            thread.start()
            thread.join()
            os._exit(type(results[0]) is not np.ndarray)
        forked.set()
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


@pytest.mark.parametrize(
    "options",
    ["--problems=240 --batches=8 --rounds=7 --capacity=16 --allow-growth", pytest.param("", marks=pytest.mark.slow)],
    ids=["short", "whole"],
)
def test_soak(options):
    done = subprocess.run([sys.executable, SOAK, *options.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["failures: 0"]), done.stdout + done.stderr
    assert "Ctrl-C in" in done.stdout and "cache full" in done.stdout


LONG_CALLS = {
    "many tasks": "dj.conv(ones(64, 64, 128, 128), ones(512, 64, 31, 31), algorithm='direct')",
    "one product": "dj.matmul(ones(512, 1 << 26), ones(1 << 26, 512))",
    "attention": "dj.attention(*[ones(1, 1, 1 << 20, 64)] * 3)",
    "recurrence": "dj.rnn(ones(1 << 17, 1, 8), ones(1, 1, 8, 4, 1024), ones(1, 1, 1024, 4, 1024), cell='lstm')",
}
ALARM = """
    import signal
    from dnnjit.runtime import native
    def ones(*shape):
        return np.broadcast_to(np.float32(0.001), shape)
    def on_execute(frame, event, _):  # the alarm is set as planning ends, so that it rings in the kernels
        if event == "call" and frame.f_code is native.Runtime.execute.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
    sys.setprofile(on_execute)
"""


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
def test_ctrl_c_ends_a_long_call(call, threads):
    """Each of these would take minutes. The next call finds the pool in order."""
    code = f"""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        {call}
    except KeyboardInterrupt:
        sys.setprofile(None)
        print(np.unique(dj.matmul(np.ones((500, 500), "f"), np.ones((500, 500), "f"))))
    """
    assert run_python(ALARM + code, DNNJIT_NUM_THREADS=threads) == "[500.]"


def test_a_handler_that_raises_nothing_runs_during_the_call_and_may_use_dnnjit():
    code = """
    import signal
    a, seen = np.ones((4096, 4096), "f"), []
    out = dj.matmul(a, a)
    def handler(*_):
        seen.append((np.isnan(out).any() and not np.isnan(out).all(), dj.matmul(a[:300], a[:, :300])[-1, -1]))
    signal.signal(signal.SIGALRM, handler)
    while not any(midway for midway, _ in seen):
        out[:] = np.nan
        signal.setitimer(signal.ITIMER_REAL, 0.06)
        assert (dj.matmul(a, a, out=out) == 4096).all()
    print(*{corner for _, corner in seen})
    """
    assert run_python(code, DNNJIT_NUM_THREADS=2, DNNJIT_MAX_CPU_ISA=host.levels()[0].name) == "4096.0"
