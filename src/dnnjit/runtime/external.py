"""Runs jobs on external pools: threads that belong to OpenMP, TBB or the user.

Each has a launcher, `launch(state, team)`, that gets threads to call `join(state, slot)`. A worker slot is a range of
tasks and its scratch. The job is shared out as on our own pool, and the caller finishes whatever is left, so a slot may
be taken late, twice or never.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, partial
from numbers import Integral
from typing import Any

from dnnjit.core import system
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.core.settings import MAX_THREADS
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I8, I32, I64, PTR, VOID, Int, Value
from dnnjit.runtime import pool

# The functions of each library, whose addresses the state holds. LLVM's and Intel's OpenMP have GNU's interface too.
FUNCTIONS = {
    "openmp": {"parallel": "GOMP_parallel", "number": "omp_get_thread_num"},
    "tbb": {
        "initialize": "_ZN3tbb6detail2r110initializeERNS0_2d118task_group_contextE",
        "spawn": "_ZN3tbb6detail2r15spawnERNS0_2d14taskERNS2_18task_group_contextE",
        "wait": "_ZN3tbb6detail2r116execute_and_waitERNS0_2d14taskERNS2_18task_group_contextERNS2_12wait_contextES6_",
        "notify": "_ZN3tbb6detail2r114notify_waitersEm",
        "destroy": "_ZN3tbb6detail2r17destroyERNS0_2d118task_group_contextE",
    },
}
EXPORTS = ("join", "launch_openmp", "launch_tbb", "launch_python")

# Offsets in the state, for an external pool: the team's size, the functions, and TBB's structures.
THREADS, ADDRESSES, _VTABLE, _WAIT, _GROUP = (pool.EXTERNAL + offset for offset in (0, 8, 64, 128, 256))
_GROUP_BYTES, _GROUP_VERSION, _GROUP_TRAITS, _ISOLATED = 128, 12, 13, 0
_TASK_BYTES = 64  # of TBB's own fields. The state and the worker slot follow them


def _call(k: Kernel, state: Value, name: str, function: str, *arguments: Int) -> Value:
    return k.call(k.load(PTR, state + ADDRESSES + 8 * list(FUNCTIONS[name]).index(function)), I32, *arguments)


def _clear(k: Kernel, address: Value, nbytes: int) -> None:
    k.store(k.constant(I8.times(nbytes), 0), address)


def define(module: Module) -> None:
    _define_openmp(module)
    _define_tbb(module)
    k = module.function("launch_python", VOID, PTR, I64)
    state, team = k.parameters
    with k.when(k.call(k.load(PTR, state + ADDRESSES), I64, team).ne(0)):
        k.call("PyErr_SetInterrupt", VOID)  # no exception can leave a callback, so the signal is given again


def _define_openmp(module: Module) -> None:
    k = module.function("openmp_region", VOID, PTR)
    (state,) = k.parameters
    k.call("join", I64, state, _call(k, state, "openmp", "number").resize(I64))

    k = module.function("launch_openmp", VOID, PTR, I64)
    state, _ = k.parameters
    # Always the whole team: libgomp ends the threads that a smaller region leaves out.
    _call(k, state, "openmp", "parallel", Value(k, PTR, "@openmp_region"), state, k.load(I64, state + THREADS), 0)


def _define_tbb(module: Module) -> None:
    k = module.function("tbb_task", PTR, PTR, PTR)
    task, _ = k.parameters
    state = k.load(PTR, task + _TASK_BYTES)
    k.call("join", I64, state, k.load(I64, task + _TASK_BYTES + 8))
    with k.when(k.atomic("add", state + _WAIT + 8, -1).eq(1)):
        _call(k, state, "tbb", "notify", state + _WAIT)
    k.ret(k.constant(PTR, 0))

    k = module.function("launch_tbb", VOID, PTR, I64)
    state, team = k.parameters
    group, wait = state + _GROUP, state + _WAIT
    for method in (2, 3):  # `execute` and `cancel`, after the two destructors
        k.store(Value(k, PTR, "@tbb_task"), state + _VTABLE + 8 * method)
    k.store(1, wait)  # its version
    k.atomic_store(team, wait + 8)
    _clear(k, group, _GROUP_BYTES)
    k.store(k.constant(I8, 1), group + _GROUP_VERSION)
    k.store(k.constant(I8, _ISOLATED), group + _GROUP_TRAITS)
    _call(k, state, "tbb", "initialize", group)
    for slot in k.loop(team):
        task = pool.worker(state, slot) + pool.SLOT_DATA
        _clear(k, task, _TASK_BYTES)
        for offset, word in ((0, state + _VTABLE), (_TASK_BYTES, state), (_TASK_BYTES + 8, slot)):
            k.store(word, task + offset)
        with k.when(slot > 0):
            _call(k, state, "tbb", "spawn", task, group)
    _call(k, state, "tbb", "wait", pool.worker(state, 0) + pool.SLOT_DATA, group, wait, group)
    _call(k, state, "tbb", "destroy", group)


@cache
def library(name: str) -> ctypes.CDLL:
    """OpenMP's or TBB's library. A second OpenMP would fight PyTorch's for the cores, so that one comes first."""
    names = system.LIBRARIES[name][system.NAME]
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    bundled = tuple(f"{torch.removesuffix('__init__.py')}lib/{file}" for file in names) if torch else ()
    found = system.load_library(bundled + names)
    if found is None or not all(hasattr(found, function) for function in FUNCTIONS[name].values()):
        remedy = f"install {names[0]}, or use 'pool'" if names else "use 'pool'"
        raise Unimplemented(f"runtime is {name!r}, but its library cannot be loaded; {remedy}")
    return found


def size_of(users_pool: object) -> int:
    """Its threads, by oneDNN's name for them or in an executor. 0 where it does not tell."""
    ask = getattr(users_pool, "get_num_threads", None)
    size = ask() if callable(ask) else getattr(users_pool, "_max_workers", 0)
    if not isinstance(size, Integral) or int(size) < 0:
        raise InvalidArguments(f"runtime's get_num_threads() gave {shown(size)}; use a whole number")
    return min(int(size), MAX_THREADS)


class PythonLauncher:
    """Hands worker slots to the user's pool: an executor with `submit(f)`, or an object with `parallel_for(n, f)`."""

    def __init__(self, join: Callable[[int], object]) -> None:
        self.pool: Any = None
        self._join = join
        self._queued: set[int] = set()
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._launch)

    def use(self, users_pool: object) -> None:
        if users_pool is not self.pool:
            self.pool, self._queued = users_pool, set()

    def _work_in(self, slots: range, slot: int, *_: object) -> None:
        self._queued.discard(slot)
        if slot in slots:
            self._join(int(slot))

    def _launch(self, team: int) -> bool:
        """Whether the user interrupted it. Where the pool fails, or has been shut down, the caller works alone."""
        try:
            if hasattr(self.pool, "parallel_for"):
                self.pool.parallel_for(team, partial(self._work_in, range(team)))
                return False
            for slot in set(range(1, team)) - self._queued:  # a busy pool's queue must not grow with every call
                self._queued.add(slot)
                self.pool.submit(partial(self._work_in, range(team), slot))
        except (Exception, KeyboardInterrupt) as error:
            self._queued.clear()
            return isinstance(error, KeyboardInterrupt)
        return False
