"""The thread pool, in generated code.

The caller gives each thread of a team a range of tasks, in one word. Anyone may claim a task from any range by
compare-and-swap, and the caller waits for tasks and not for threads: a worker that sleeps, or has lost its core, holds
nobody up unless it is inside a task. A job is read only after a claim, when it cannot end, so no epoch is needed.

The state is plain memory that starts as zeros, and a forked child resets it by zeroing it again.
"""

import time

from dnnjit.core.settings import MAX_THREADS
from dnnjit.isa.target import LINE, Target
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I32, I64, PTR, VOID, Int, Value

MAX_ARGUMENTS = 2048
MAX_TASKS = (1 << 26) - 1  # a range is team size, next task and end, in 11, 26 and 26 bits
SPIN_NS = 100_000  # how long an idle worker stays awake
WAKE_CYCLES = 60_000  # a lone job shorter than this is done before a sleeper could join it

# Offsets in the state. What different threads write lies two lines apart, beyond the adjacent-line prefetcher.
_APART = 2 * LINE
BUSY, STARTED, LAST_JOB = 0, 8, 16
DONE = _APART
WORKSPACE = 2 * _APART
KERNEL, SCRATCH, SCRATCH_STRIDE, MODE, ARGUMENTS = (3 * _APART + 8 * i for i in range(5))
_WORKERS = 4 * _APART + 8 * MAX_ARGUMENTS
_RANGE, _ASLEEP, _NUMBER, _HANDLE, _MUTEX, _CONDITION = 0, _APART, _APART + 8, _APART + 16, 2 * _APART, 3 * _APART
_WORKER_BYTES = 4 * _APART
STATE_BYTES = _WORKERS + MAX_THREADS * _WORKER_BYTES


def get_mode(k: Kernel, target: Target) -> Value:
    """The floating-point control register."""
    if not target.is_x86:
        return k.call("llvm.aarch64.get.fpcr", I64)
    place = k.local(4)
    k.call("llvm.x86.sse.stmxcsr", VOID, place)
    return k.load(I32, place).resize(I64) & ~0x3F  # without the sticky exception flags


def set_mode(k: Kernel, target: Target, mode: Value) -> None:
    if target.is_x86:
        place = k.local(4)
        k.store(mode.resize(I32), place)
        k.call("llvm.x86.sse.ldmxcsr", VOID, place)
    else:
        k.call("llvm.aarch64.set.fpcr", VOID, mode)


def flush_bits(target: Target) -> int:
    """The mode's bits that turn subnormal inputs and results to zero."""
    return 0x8040 if target.is_x86 else 1 << 24


def _pause(k: Kernel, target: Target) -> None:
    if target.is_x86:
        k.call("llvm.x86.sse2.pause", VOID)
    else:
        k.call("llvm.aarch64.hint", VOID, k.constant(I32, 1))


def _now(k: Kernel) -> Value:
    place = k.local(16)
    k.call("clock_gettime", I32, k.constant(I32, time.CLOCK_MONOTONIC), place)
    return k.load(I64, place) * 1_000_000_000 + k.load(I64, place + 8)


def _worker(state: Value, number: Int) -> Value:
    return state + _WORKERS + number * _WORKER_BYTES


def _has_tasks(word: Value) -> Value:
    return (word >> 26 & MAX_TASKS) < (word & MAX_TASKS)


def define(module: Module, target: Target) -> None:
    """Adds `parallel(state, tasks, threads, cycles)`. Its caller holds BUSY and has written the job."""
    _define_work(module, target)
    _define_worker(module, target)
    _define_parallel(module, target)


def _define_work(module: Module, target: Target) -> None:
    """Runs tasks, from the thread's own range and then from the others', until there are none."""
    k = module.function("work", VOID, PTR, I64, I64)
    state, me, team = k.parameters
    count = k.var(0)
    for turn in k.loop(team):
        victim = k.select(me + turn < team, me + turn, me + turn - team)
        place = _worker(state, victim) + _RANGE
        with k.forever() as leave:
            word = k.peek(place)
            leave(~_has_tasks(word) | (word >> 52 <= me))  # a later job's team may not include this thread
            # The owner takes from the front and a thief from the back, so each keeps to its own data.
            task = k.select(turn.eq(0), word >> 26 & MAX_TASKS, (word & MAX_TASKS) - 1)
            with k.when(k.swap_if(place, word, word + k.select(turn.eq(0), 1 << 26, -1))):
                mode = k.load(I64, state + MODE)
                with k.when(count.value.eq(0) & me.ne(0)):
                    with k.when(get_mode(k, target).ne(mode)):
                        set_mode(k, target, mode)
                scratch = k.load(PTR, state + SCRATCH) + me * k.load(I64, state + SCRATCH_STRIDE)
                k.call(k.load(PTR, state + KERNEL), VOID, state + ARGUMENTS, task, scratch)
                count.value += 1
        with k.when(count.value > 0):
            k.atomic("add", state + DONE, count.value)
            count.value = 0


def _define_worker(module: Module, target: Target) -> None:
    k = module.function("worker", PTR, PTR)
    (own,) = k.parameters
    me = k.load(I64, own + _NUMBER)
    state = own + (0 - _WORKERS - me * _WORKER_BYTES)
    with k.forever():
        word, spins, since = k.var(0), k.var(0), k.var(0)
        with k.forever() as ready:
            word.value = k.peek(own + _RANGE)
            ready(_has_tasks(word.value))
            _pause(k, target)
            spins.value += 1
            with k.when((spins.value & 127).eq(0)):
                now = _now(k)
                since.value = k.select(since.value.eq(0), now, since.value)
                with k.when(now - since.value > SPIN_NS // 8):
                    k.call("sched_yield", I32)  # whoever shares this core has more use for it
                with k.when(now - since.value > SPIN_NS):
                    k.call("pthread_mutex_lock", I32, own + _MUTEX)
                    k.atomic("xchg", own + _ASLEEP, 1)
                    with k.when(~_has_tasks(k.peek(own + _RANGE))):
                        k.call("pthread_cond_wait", I32, own + _CONDITION, own + _MUTEX)
                    k.atomic("xchg", own + _ASLEEP, 0)
                    k.call("pthread_mutex_unlock", I32, own + _MUTEX)
                    since.value = 0
        for line in range(5):
            k.prefetch(state + KERNEL + line * LINE)
        k.call("work", VOID, state, me, word.value >> 52)


def _define_parallel(module: Module, target: Target) -> None:
    k = module.function("parallel", VOID, PTR, I64, I64, I64)
    state, tasks, team, cycles = k.parameters
    nothing = k.constant(PTR, 0)
    for number in k.loop(k.load(I64, state + STARTED) + 1, team):  # the others take the share of one that cannot start
        own = _worker(state, number)
        k.store(number, own + _NUMBER)
        k.store(number, state + STARTED)
        k.call("pthread_mutex_init", I32, own + _MUTEX, nothing)
        k.call("pthread_cond_init", I32, own + _CONDITION, nothing)
        k.call("pthread_create", I32, own + _HANDLE, nothing, Value(k, PTR, "@worker"), own)
    k.post(0, state + DONE)
    for turn in k.loop(team):
        number = team - 1 - turn
        word = team << 52 | (number * tasks // team) << 26 | (number + 1) * tasks // team
        k.post(word, _worker(state, number) + _RANGE)
    k.emit(VOID, "fence seq_cst")  # a worker that is falling asleep sees its range, or is seen to sleep
    worthwhile, asked = k.var(cycles >= WAKE_CYCLES), k.var(0)
    for number in k.loop(1, team):
        own = _worker(state, number)
        with k.when(k.peek(own + _ASLEEP).ne(0)):
            with k.when(asked.value.eq(0)):
                now, asked.value = _now(k), 1
                worthwhile.value |= now - k.load(I64, state + LAST_JOB) < SPIN_NS
                k.store(now, state + LAST_JOB)
            with k.when(worthwhile.value):
                k.call("pthread_mutex_lock", I32, own + _MUTEX)
                k.post(0, own + _ASLEEP)
                k.call("pthread_mutex_unlock", I32, own + _MUTEX)
                k.call("pthread_cond_signal", I32, own + _CONDITION)
    k.call("work", VOID, state, 0, team)
    spins = k.var(0)
    with k.forever() as leave:
        leave(k.peek(state + DONE).eq(tasks))
        _pause(k, target)
        spins.value += 1
        with k.when((spins.value & 1023).eq(0)):
            k.call("sched_yield", I32)  # the last task may be waiting for this very core
