"""The native loop that runs a program.

A program is data, so a new shape that finds its kernels compiles nothing. It is a list of 64-bit words: a `Header`,
then for each launch a `StepHeader` and its arguments. An argument is two words, a slot and a number to add to that
slot's address. Slot 0 holds zero, slot 1 the workspace, and the rest the call's arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from dnnjit.core import system
from dnnjit.core.memory import HUGE_PAGE
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I64, PTR, VOID, Int, Value
from dnnjit.machine.control import get_mode, set_mode, system_call
from dnnjit.machine.target import Target
from dnnjit.runtime import external, pool, signals

ZERO_SLOT, WORKSPACE_SLOT, FIRST_SLOT = range(3)

OUT_OF_MEMORY, REFUSED, INTERRUPTED = 1, 2, 3
KEPT_WORKSPACE = 64 << 20  # a larger one is freed after IDLE_CALLS in a row that need no more than this
IDLE_CALLS = 256
LARGEST_KEPT = 2 << 30  # a larger one is freed after its call
_PREFIX = 128  # of a workspace, holding its size and its number of idle calls

OWN_MODE = 1 << 32  # above every bit of a floating-point mode


class Header(NamedTuple):
    steps: Int
    workspace: Int  # bytes: the temporaries, then every thread's scratch
    scratch_slot: Int  # the workspace's, or that of the user's scratchpad
    scratch: Int  # where scratch starts in it
    scratch_stride: Int
    mode: Int  # bits to set in the floating-point mode; with OWN_MODE among them, the caller's bits are cleared
    is_long: Int  # whether to release the GIL


class StepHeader(NamedTuple):
    kernel: Int
    tasks: Int
    threads: Int
    cycles: Int  # estimated, of one task
    checks: Int  # whether the kernel only inspects operands, and writes 1 to its scratch to refuse them
    arguments: Int


Record = TypeVar("Record", Header, StepHeader)
Share = Callable[[StepHeader, Callable[[Value], None]], Value]


def fields(k: Kernel, record: type[Record], address: Value) -> Record:
    """Loads a `Header` or a `StepHeader` as run-time values."""
    return record(*(k.load(I64, address + 8 * i) for i in range(len(record._fields))))


def run_steps(
    k: Kernel, program: Value, slots: Value, own_arguments: Value, share: Share, watch: Value | None = None
) -> Value:
    """Runs a program's steps in order. Gives 0, REFUSED where a check ended it, or INTERRUPTED where `watch` did.

    `share(step, write_arguments)` runs a step on several threads, and tells whether it could.
    """
    header, refusal, status = fields(k, Header, program), k.local(8), k.var(0)
    scratch, cursor = scratch_of(k, program, slots), k.var(program + 8 * len(Header._fields))
    meter = signals.Meter(k) if watch is not None else None
    k.store(0, refusal)
    for _ in k.loop(header.steps):
        step = fields(k, StepHeader, cursor.value)
        with k.when(status.value.eq(0)):
            write = partial(_write_arguments, k, cursor.value + 8 * len(StepHeader._fields), step.arguments, slots)
            shared = k.var(step.threads > 1)
            with k.when(shared.value):
                with k.when(meter is None or meter.allows(own_arguments, step.cycles * step.tasks)):
                    shared.value = share(step, write)
            with k.when(~shared.value):
                write(own_arguments)
                room = k.select(step.checks.ne(0), refusal, scratch)
                for task in k.loop(step.tasks):
                    with k.when(meter is None or meter.allows(own_arguments, step.cycles)):
                        k.call(step.kernel.cast("inttoptr", PTR), VOID, own_arguments, task, room)
            status.value = k.load(I64, refusal) * REFUSED
            if watch is not None:
                status.value = k.select(signals.has_stopped(k, watch), INTERRUPTED, status.value)
        cursor.value += 8 * len(StepHeader._fields) + 16 * step.arguments
    return status.value


def _write_arguments(k: Kernel, pairs: Value, count: Value, slots: Value, arguments: Value) -> None:
    for i in k.loop(count):
        word = k.load(I64, slots + 8 * k.load(I64, pairs + 16 * i)) + k.load(I64, pairs + 16 * i + 8)
        k.store(word, arguments + 8 * i)


def scratch_of(k: Kernel, program: Value, slots: Value) -> Value:
    """The address of the first thread's scratch."""
    header = fields(k, Header, program)
    return k.load(PTR, slots + 8 * header.scratch_slot) + header.scratch


def define(module: Module, target: Target) -> None:
    """Adds `execute(state, program, slots)`, for a thread that holds the GIL.

    It gives 0, OUT_OF_MEMORY, REFUSED where a check ended the program, or INTERRUPTED with an exception set.
    """
    signals.define(module, target)
    pool.define(module, target)
    external.define(module)
    _define_run(module, target)
    k = module.function("execute", I64, PTR, PTR, PTR)
    state, program, slots = k.parameters
    with signals.watched(k, target, k.load(I64, state + pool.MAIN_THREAD)) as watch:
        thread = k.var(k.constant(PTR, 0))
        with k.when(fields(k, Header, program).is_long.ne(0)):
            thread.value = k.call("PyEval_SaveThread", PTR)
        status = k.call("run_program", I64, state, program, slots, watch)
        with k.when(thread.value.ne(0)):
            k.call("PyEval_RestoreThread", VOID, thread.value)
    k.ret(status)


def _define_run(module: Module, target: Target) -> None:
    k = module.function("run_program", I64, PTR, PTR, PTR, PTR)
    state, program, slots, watch = k.parameters
    header = fields(k, Header, program)
    block = _take_workspace(k, state, header.workspace)
    k.store(0, slots + 8 * ZERO_SLOT)
    k.store(block + _PREFIX, slots + 8 * WORKSPACE_SLOT)
    callers_mode = k.var(0)
    with k.when(header.mode.ne(0)):
        callers_mode.value = get_mode(k, target)
        set_mode(k, target, k.select(header.mode < OWN_MODE, callers_mode.value, 0) | header.mode % OWN_MODE)

    def share(step: StepHeader, write_arguments: Callable[[Value], None]) -> Value:
        # While another Python thread has the pool, this one works alone.
        is_ours = k.compare_exchange(state + pool.BUSY, 0, 1)
        with k.when(is_ours):
            write_arguments(state + pool.ARGUMENTS)
            mode = get_mode(k, target)
            job = {
                pool.KERNEL: step.kernel,
                pool.SCRATCH: scratch_of(k, program, slots),
                pool.SCRATCH_STRIDE: header.scratch_stride,
                pool.MODE: mode,
                pool.TASK_CYCLES: step.cycles,
                pool.CALLERS_MODE: k.select(header.mode.ne(0), callers_mode.value, mode),
            }
            for offset, value in job.items():
                k.store(value, state + offset)
            k.store(watch, signals.watch_place(state + pool.ARGUMENTS))
            k.call("parallel", VOID, state, step.tasks, step.threads, step.cycles * step.tasks)
            k.atomic_store(0, state + pool.BUSY)
        return is_ours

    own_arguments = k.local(8 + 8 * pool.MAX_ARGUMENTS) + 8
    k.store(watch, signals.watch_place(own_arguments))
    status = run_steps(k, program, slots, own_arguments, share, watch)
    with k.when(header.mode.ne(0)):
        set_mode(k, target, callers_mode.value)
    with k.when(header.workspace > 0):
        spare = k.var(block.cast("ptrtoint", I64))
        idle = k.select(header.workspace > KEPT_WORKSPACE, k.index(0), k.load(I64, block + 8) + 1)
        k.store(idle, block + 8)
        limit = k.select(idle < IDLE_CALLS, k.index(LARGEST_KEPT), k.index(KEPT_WORKSPACE + HUGE_PAGE))
        with k.when(k.load(I64, block) <= limit):
            spare.value = k.atomic("xchg", state + pool.WORKSPACE, spare.value)
        system_call(k, "free", block=spare.value.cast("inttoptr", PTR))
    k.ret(status)


def _take_workspace(k: Kernel, state: Value, size: Value) -> Value:
    """The last call's workspace if it is free and large enough, since fresh pages cost more than most calls."""
    block = k.var(k.constant(PTR, 0))
    with k.when(size > 0):
        block.value = k.atomic("xchg", state + pool.WORKSPACE, 0).cast("inttoptr", PTR)
        room = k.var(0)
        with k.when(block.value.ne(0)):
            room.value = k.load(I64, block.value)
        with k.when(room.value < size):
            system_call(k, "free", block=block.value)
            # On huge pages, contiguous scratch is contiguous in the caches' sets too.
            total = (size + (_PREFIX + HUGE_PAGE - 1)) & -HUGE_PAGE
            block.value = system_call(k, "allocate", PTR, alignment=HUGE_PAGE, size=total)
            with k.when(block.value.eq(0)):
                k.ret(k.index(OUT_OF_MEMORY))
            if system.CALLS[system.NAME].advise:
                system_call(k, "advise", block=block.value, size=total)
            k.store(total - _PREFIX, block.value)
            k.store(0, block.value + 8)
    return block.value
