"""The thread pool, in generated code.

The caller gives each thread of a team a range of tasks, in one word. Anyone may claim a task from any range by
compare-and-swap, and the caller waits for tasks and not for threads: a worker that sleeps, or has lost its core, holds
nobody up unless it is inside a task. A job is read only after a claim, when it cannot end, so no epoch is needed.

The state is plain memory that starts as zeros, and a forked child resets it by zeroing it again. A state with a
LAUNCHER has no workers of its own, and uses an external pool (`external.py`). A worker inherits the affinity of the
thread that starts it, unless the state has a mask of CPUS.
"""

from dnnjit.core import system
from dnnjit.core.settings import MAX_THREADS
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I64, PTR, VOID, Int, Value
from dnnjit.machine.control import ensure_mode, keeping_mode, nanoseconds, pause, system_call
from dnnjit.machine.model import LINE
from dnnjit.machine.target import Target
from dnnjit.runtime import signals

MAX_ARGUMENTS = 2048
_NEXT, _TEAM = 26, 52  # a range is one word: its end, then from these bits up its next task and the team's size
MAX_TASKS = (1 << _NEXT) - 1
SPIN_NS = 100_000  # how long an idle worker stays awake
LOOK_EVERY = 8  # a thread that steals work checks after so many ranges whether every task is done
WAKE_CYCLES = 60_000  # a lone job shorter than this is done before a sleeper could join it

# Offsets in the state. What different threads write lies two lines apart, beyond the adjacent-line prefetcher.
_APART = 2 * LINE
BUSY, STARTED, LAST_JOB, LAUNCHER, CALLERS_MODE, MAIN_THREAD, CPUS, CPUS_BYTES = range(0, 64, 8)
DONE, TASKS = _APART, _APART + 8
WORKSPACE = 2 * _APART
KERNEL, SCRATCH, SCRATCH_STRIDE, MODE, TASK_CYCLES, _WATCH, ARGUMENTS = (3 * _APART + 8 * i for i in range(7))
EXTERNAL = 4 * _APART + 8 * MAX_ARGUMENTS  # room for a launcher's own data
_WORKERS = EXTERNAL + 4 * _APART
_RANGE, _ASLEEP, _NUMBER, _HANDLE, _MUTEX, _CONDITION = 0, _APART, _APART + 8, _APART + 16, 2 * _APART, 3 * _APART
_TAKEN, SLOT_DATA = _ASLEEP, _MUTEX  # an external thread never sleeps here, so its slot reuses these
_WORKER_BYTES = 4 * _APART
STATE_BYTES = _WORKERS + MAX_THREADS * _WORKER_BYTES


def worker(state: Value, number: Int) -> Value:
    return state + _WORKERS + number * _WORKER_BYTES


def _condition_variable(own: Value) -> dict[str, Value]:
    return {"lock": own + _MUTEX, "condition": own + _CONDITION}


def _has_tasks(word: Value) -> Value:
    return (word >> _NEXT & MAX_TASKS) < (word & MAX_TASKS)


def define(module: Module, target: Target) -> None:
    """Adds `parallel(state, tasks, threads, cycles)`. Its caller holds BUSY and has written the job."""
    _define_work(module, target)
    _define_worker(module, target)
    _define_join(module, target)
    _define_parallel(module, target)


def _define_work(module: Module, target: Target) -> None:
    """Runs tasks, from the thread's own range and then from the others', until there are none."""
    k = module.function("work", VOID, PTR, I64, I64)
    state, me, team = k.parameters
    count, meter = k.var(0), signals.Meter(k)
    for turn in k.loop(team):
        with k.when((turn % LOOK_EVERY).eq(LOOK_EVERY - 1)):
            with k.when(k.atomic_load(state + DONE).eq(k.atomic_load(state + TASKS))):
                k.ret()
        victim = k.select(me + turn < team, me + turn, me + turn - team)
        place = worker(state, victim) + _RANGE
        with k.forever() as leave:
            word = k.atomic_load(place)
            leave(~_has_tasks(word) | (word >> _TEAM <= me))  # a later job's team may not include this thread
            # The owner takes from the front and a thief from the back, so each keeps to its own data.
            task = k.select(turn.eq(0), word >> _NEXT & MAX_TASKS, (word & MAX_TASKS) - 1)
            with k.when(k.compare_exchange(place, word, word + k.select(turn.eq(0), 1 << _NEXT, -1))):
                with k.when(count.value.eq(0)):
                    ensure_mode(k, target, k.load(I64, state + MODE))
                scratch = k.load(PTR, state + SCRATCH) + me * k.load(I64, state + SCRATCH_STRIDE)
                with k.when(meter.allows(state + ARGUMENTS, k.load(I64, state + TASK_CYCLES))):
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
    if system.CALLS[system.NAME].set_affinity:
        with k.when((size := k.load(I64, state + CPUS_BYTES)).ne(0)):
            system_call(k, "set_affinity", size=size, cpus=k.load(PTR, state + CPUS))
    with k.forever():
        word, spins, since = k.var(0), k.var(0), k.var(0)
        with k.forever() as ready:
            word.value = k.atomic_load(own + _RANGE)
            ready(_has_tasks(word.value))
            pause(k, target)
            spins.value += 1
            with k.when((spins.value & 127).eq(0)):
                now = nanoseconds(k)
                since.value = k.select(since.value.eq(0), now, since.value)
                with k.when(now - since.value > SPIN_NS // 8):
                    system_call(k, "give_way")  # whoever shares this core has more use for it
                with k.when(now - since.value > SPIN_NS):
                    system_call(k, "lock", **_condition_variable(own))
                    k.atomic("xchg", own + _ASLEEP, 1)
                    with k.when(~_has_tasks(k.atomic_load(own + _RANGE))):
                        system_call(k, "sleep", **_condition_variable(own))
                    k.atomic("xchg", own + _ASLEEP, 0)
                    system_call(k, "unlock", **_condition_variable(own))
                    since.value = 0
        for line in range(5):
            k.prefetch(state + KERNEL + line * LINE)
        k.call("work", VOID, state, me, word.value >> _TEAM)


def _define_join(module: Module, target: Target) -> None:
    """Works in a worker slot, with its range and its scratch. Gives 0 where another thread holds that slot."""
    k = module.function("join", I64, PTR, I64)
    state, slot = k.parameters
    own = worker(state, slot)
    with k.when(~k.compare_exchange(own + _TAKEN, 0, 1)):
        k.ret(k.index(0))
    team = k.atomic_load(own + _RANGE) >> _TEAM
    with k.when(slot < team), keeping_mode(k, target):
        k.call("work", VOID, state, slot, team)
    k.atomic_store(0, own + _TAKEN)
    k.ret(k.index(1))


def _define_parallel(module: Module, target: Target) -> None:
    k = module.function("parallel", VOID, PTR, I64, I64, I64)
    state, tasks, team, cycles = k.parameters
    launcher = k.load(PTR, state + LAUNCHER)
    k.atomic_store(tasks, state + TASKS)
    k.atomic_store(0, state + DONE)
    for turn in k.loop(team):
        number = team - 1 - turn
        word = team << _TEAM | (number * tasks // team) << _NEXT | (number + 1) * tasks // team
        k.atomic_store(word, worker(state, number) + _RANGE)
    has_worked = k.var(launcher.eq(0))
    with k.when(launcher.eq(0)):
        _start_workers(k, state, team)
        _wake_workers(k, state, team, cycles)
        k.call("work", VOID, state, 0, team)
    with k.when(launcher.ne(0)), keeping_mode(k, target):
        ensure_mode(k, target, k.load(I64, state + CALLERS_MODE))  # a thread that starts now would inherit ours
        k.call(launcher, VOID, state, team)
    spins = k.var(0)
    with k.forever() as leave:
        leave(k.atomic_load(state + DONE).eq(tasks))
        with k.when(~has_worked.value):
            has_worked.value = k.call("join", I64, state, 0).ne(0)
        pause(k, target)
        spins.value += 1
        with k.when((spins.value & 1023).eq(0)):
            system_call(k, "give_way")  # the last task may be waiting for this very core
            signals.poll(k, k.load(PTR, state + _WATCH))


def _start_workers(k: Kernel, state: Value, team: Value) -> None:
    for number in k.loop(k.load(I64, state + STARTED) + 1, team):  # the others take the share of one that cannot start
        own = worker(state, number)
        k.store(number, own + _NUMBER)
        k.store(number, state + STARTED)
        system_call(k, "make_lock", **_condition_variable(own))
        system_call(k, "make_condition", **_condition_variable(own))
        system_call(k, "start", handle=own + _HANDLE, function=Value(k, PTR, "@worker"), data=own)


def _wake_workers(k: Kernel, state: Value, team: Value, cycles: Value) -> None:
    k.emit(VOID, "fence seq_cst")  # a worker that is falling asleep sees its range, or is seen to sleep
    worthwhile, asked = k.var(cycles >= WAKE_CYCLES), k.var(0)
    for number in k.loop(1, team):
        own = worker(state, number)
        with k.when(k.atomic_load(own + _ASLEEP).ne(0)):
            with k.when(asked.value.eq(0)):
                now, asked.value = nanoseconds(k), 1
                worthwhile.value |= now - k.load(I64, state + LAST_JOB) < SPIN_NS
                k.store(now, state + LAST_JOB)
            with k.when(worthwhile.value):
                system_call(k, "lock", **_condition_variable(own))
                k.atomic_store(0, own + _ASLEEP)
                system_call(k, "unlock", **_condition_variable(own))
                system_call(k, "wake", **_condition_variable(own))
