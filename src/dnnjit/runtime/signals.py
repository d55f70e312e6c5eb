"""Lets Python handle signals during a long call, so that Ctrl-C ends it.

Python runs handlers only on its main thread, and only while that holds the GIL. So a call has a *watch* on its stack,
which its threads poll between tasks and at the safepoints of long kernels. When the main thread polls its own call's
watch, it takes the GIL now and then and runs the pending handlers. If one raises, the watch keeps the exception, and
every thread that polls it stops. Otherwise the call goes on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from dnnjit.core import system
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I32, I64, PTR, VOID, Int, Value
from dnnjit.machine.control import ensure_mode, get_mode, keeping_mode, nanoseconds
from dnnjit.machine.target import Target

CHECK_NS = 50_000_000  # from one taking of the GIL to the next; that waits 5 ms where another thread computes
POLL_CYCLES = 1_000_000  # estimated, from one poll to the next; a poll reads the clock
LONG_TASK_CYCLES = 100_000_000  # a kernel whose tasks are estimated to take longer is compiled with safepoints

# Offsets in a watch. The exception is three words: its type, its value and its traceback.
_POLL, _THREAD, _DUE, _STOPPED, _MODE, _EXCEPTION = range(0, 48, 8)
_WATCH_BYTES = _EXCEPTION + 24


def define(module: Module, target: Target) -> None:
    """Adds `poll_watch(watch)`, which gives 1 where the call is to stop."""
    k = module.function("poll_watch", I64, PTR)
    (watch,) = k.parameters
    with k.when(k.load(I64, watch + _THREAD).eq(_thread(k)) & ~has_stopped(k, watch)):
        now, due = nanoseconds(k), k.load(I64, watch + _DUE)
        with k.when(now >= due):
            with k.when(due.ne(0)), keeping_mode(k, target):  # the first poll only starts the clock
                ensure_mode(k, target, k.load(I64, watch + _MODE))
                held = k.call("PyGILState_Ensure", I32)
                with k.when(k.call("PyErr_CheckSignals", I32).ne(0)):
                    k.call("PyErr_Fetch", VOID, *(watch + _EXCEPTION + 8 * i for i in range(3)))
                    k.atomic_store(1, watch + _STOPPED)
                k.call("PyGILState_Release", VOID, held)
            k.store(nanoseconds(k) + CHECK_NS, watch + _DUE)
    k.ret(k.atomic_load(watch + _STOPPED))


def _thread(k: Kernel) -> Value:
    """As `threading.get_ident`, without the GIL. On Windows it has 32 bits."""
    return k.call("PyThread_get_thread_ident", I32 if system.CALLS[system.NAME].long_bits == 32 else I64).resize(I64)


@contextmanager
def watched(k: Kernel, target: Target, main_thread: Value) -> Iterator[Value]:
    """A watch for the block's work. After the block, which must end with the GIL, its exception is raised."""
    watch, thread = k.local(_WATCH_BYTES), _thread(k)
    words = {
        _POLL: Value(k, PTR, "@poll_watch"),
        _THREAD: k.select(thread.eq(main_thread), thread, 0),
        _DUE: 0,
        _STOPPED: 0,
        _MODE: get_mode(k, target),
    }
    for offset, word in words.items():
        k.store(word, watch + offset)
    yield watch
    with k.when(has_stopped(k, watch)):
        k.call("PyErr_Restore", VOID, *(k.load(PTR, watch + _EXCEPTION + 8 * i) for i in range(3)))


def has_stopped(k: Kernel, watch: Value) -> Value:
    return k.atomic_load(watch + _STOPPED).ne(0)


def poll(k: Kernel, watch: Value) -> Value:
    """True where the call is to stop."""
    return k.call(k.load(PTR, watch + _POLL), I64, watch).ne(0)


def watch_place(arguments: Value) -> Value:
    """The word before a kernel's arguments holds the address of the call's watch."""
    return arguments - 8


def safepoint(k: Kernel, arguments: Value) -> None:
    """In a kernel: leave the task unfinished if the call is to stop."""
    with k.when(poll(k, k.load(PTR, watch_place(arguments)))):
        k.ret()


class Meter:
    """Counts the cycles that one thread is about to spend, and polls after every POLL_CYCLES."""

    def __init__(self, k: Kernel) -> None:
        self.k, self._cycles = k, k.var(0)

    def allows(self, arguments: Value, cycles: Int) -> Value:
        """Whether to run a task with these arguments. Once it has said no, it polls for every task."""
        k, spent = self.k, self._cycles
        spent.value += cycles
        with k.when(spent.value >= POLL_CYCLES, rare=True):
            spent.value = k.select(poll(k, k.load(PTR, watch_place(arguments))), POLL_CYCLES, 0)
        return spent.value < POLL_CYCLES
