"""The native loop that runs a program.

A program is data, so a new shape that finds its kernels compiles nothing. It is a list of 64-bit words: a `Header`,
then for each launch a `Step` and its arguments. An argument is two words, a slot and a number to add to that slot's
address. Slot 0 holds zero, slot 1 the workspace, and the rest the call's arrays.
"""

import mmap
from typing import NamedTuple

from dnnjit.core.memory import HUGE_PAGE
from dnnjit.isa.target import Target
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import I32, I64, PTR, VOID, Value
from dnnjit.runtime import pool

ZERO_SLOT, WORKSPACE_SLOT, FIRST_SLOT = range(3)

OUT_OF_MEMORY, REFUSED = 1, 2
KEPT_WORKSPACE = 64 << 20  # a larger one is freed after its call
_PREFIX = 128  # of a workspace, holding its size


class Header(NamedTuple):
    steps: int
    workspace: int  # bytes: the temporaries, then every thread's scratch
    scratch_slot: int  # the workspace's, or that of the user's scratchpad
    scratch: int  # where scratch starts in it
    scratch_stride: int
    mode: int  # bits to set in the floating-point mode
    is_long: int  # whether to release the GIL


class Step(NamedTuple):
    kernel: int
    tasks: int
    threads: int
    cycles: int
    checks: int  # whether the kernel only inspects operands, and writes 1 to its scratch to refuse them
    arguments: int


def fields(k: Kernel, record: type, address: Value) -> list[Value]:
    return [k.load(I64, address + 8 * i) for i in range(len(record._fields))]  # type: ignore[attr-defined]


def define(module: Module, target: Target) -> None:
    """Adds `execute(state, program, slots)`, which gives 0, OUT_OF_MEMORY, or REFUSED where a check ended it."""
    pool.define(module, target)
    k = module.function("execute", I64, PTR, PTR, PTR)
    state, program, slots = k.parameters
    steps, size, scratch_slot, scratch_start, scratch_stride, mode_bits, _ = fields(k, Header, program)
    block = _take_workspace(k, state, size)
    k.store(0, slots + 8 * ZERO_SLOT)
    k.store(block + _PREFIX, slots + 8 * WORKSPACE_SLOT)
    scratch, callers_mode = k.load(PTR, slots + 8 * scratch_slot) + scratch_start, k.var(0)
    with k.when(mode_bits.ne(0)):
        callers_mode.value = pool.get_mode(k, target)
        pool.set_mode(k, target, callers_mode.value | mode_bits)

    cursor, own_arguments = k.var(program + 8 * len(Header._fields)), k.local(8 * pool.MAX_ARGUMENTS)
    refusal = k.local(8)
    k.store(0, refusal)
    for _ in k.loop(steps):
        kernel, tasks, threads, cycles, checks, count = fields(k, Step, cursor.value)
        tasks, threads = (k.select(k.load(I64, refusal).eq(0), n, 0) for n in (tasks, threads))
        pairs = cursor.value + 8 * len(Step._fields)
        cursor.value = pairs + 16 * count
        # While another Python thread has the pool, this one works alone.
        shared = k.var(threads > 1)
        with k.when(shared.value):
            shared.value = k.swap_if(state + pool.BUSY, 0, 1)
        arguments = k.select(shared.value, state + pool.ARGUMENTS, own_arguments)
        for i in k.loop(count):
            word = k.load(I64, slots + 8 * k.load(I64, pairs + 16 * i)) + k.load(I64, pairs + 16 * i + 8)
            k.store(word, arguments + 8 * i)
        with k.when(shared.value):
            job = (kernel, scratch, scratch_stride, pool.get_mode(k, target))
            for offset, value in zip((pool.KERNEL, pool.SCRATCH, pool.SCRATCH_STRIDE, pool.MODE), job):
                k.store(value, state + offset)
            k.call("parallel", VOID, state, tasks, threads, cycles)
            k.post(0, state + pool.BUSY)
        with k.when(~shared.value):
            for task in k.loop(tasks):
                k.call(kernel.cast("inttoptr", PTR), VOID, arguments, task, k.select(checks.ne(0), refusal, scratch))

    with k.when(mode_bits.ne(0)):
        pool.set_mode(k, target, callers_mode.value)
    with k.when(size > 0):
        spare = k.var(block.cast("ptrtoint", I64))
        with k.when(size <= KEPT_WORKSPACE):
            spare.value = k.atomic("xchg", state + pool.WORKSPACE, spare.value)
        k.call("free", VOID, spare.value.cast("inttoptr", PTR))
    k.give(k.load(I64, refusal) * REFUSED)


def _take_workspace(k: Kernel, state: Value, size: Value) -> Value:
    """The last call's workspace if it is free and large enough, since fresh pages cost more than most calls."""
    block = k.var(k.constant(PTR, 0))
    with k.when(size > 0):
        block.value = k.atomic("xchg", state + pool.WORKSPACE, 0).cast("inttoptr", PTR)
        room = k.var(0)
        with k.when(block.value.ne(0)):
            room.value = k.load(I64, block.value)
        with k.when(room.value < size):
            k.call("free", VOID, block.value)
            # On huge pages, contiguous scratch is contiguous in the caches' sets too.
            place, total = k.local(8), (size + (_PREFIX + HUGE_PAGE - 1)) & -HUGE_PAGE
            with k.when(k.call("posix_memalign", I32, place, HUGE_PAGE, total).ne(0)):
                k.give(k.index(OUT_OF_MEMORY))
            block.value = k.load(PTR, place)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                k.call("madvise", I32, block.value, total, k.constant(I32, mmap.MADV_HUGEPAGE))
            k.store(total - _PREFIX, block.value)
    return block.value
