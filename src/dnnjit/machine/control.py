"""What generated code asks of the CPU and the operating system: the floating-point mode, a pause, a system call."""

from collections.abc import Iterator
from contextlib import contextmanager

from dnnjit.core import system
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.values import I32, I64, VOID, Int, Type, Value
from dnnjit.machine.target import Target

_S390_ROUNDING = 7


def get_mode(k: Kernel, target: Target) -> Value:
    """The floating-point control register, without the sticky exception flags."""
    match target.architecture:
        case "x86_64":
            place = k.local(4)
            k.call("llvm.x86.sse.stmxcsr", VOID, place)
            return k.load(I32, place).resize(I64) & ~0x3F
        case "aarch64":
            return k.call("llvm.aarch64.get.fpcr", I64)
        case "s390x":
            return k.call("llvm.s390.efpc", I32).resize(I64) & _S390_ROUNDING
    return k.call("llvm.get.rounding", I32).resize(I64)


def set_mode(k: Kernel, target: Target, mode: Value) -> None:
    match target.architecture:
        case "x86_64":
            place = k.local(4)
            k.store(mode.resize(I32), place)
            k.call("llvm.x86.sse.ldmxcsr", VOID, place)
        case "aarch64":
            k.call("llvm.aarch64.set.fpcr", VOID, mode)
        case "s390x":
            k.call("llvm.s390.sfpc", VOID, k.call("llvm.s390.efpc", I32) & ~_S390_ROUNDING | mode.resize(I32))
        case _:
            k.call("llvm.set.rounding", VOID, mode.resize(I32))


def ensure_mode(k: Kernel, target: Target, mode: Value) -> None:
    with k.when(get_mode(k, target).ne(mode)):
        set_mode(k, target, mode)


@contextmanager
def keeping_mode(k: Kernel, target: Target) -> Iterator[None]:
    """Restores the floating-point mode afterwards, for a thread of an external pool."""
    own = get_mode(k, target)
    yield
    ensure_mode(k, target, own)


def default_mode(target: Target) -> int:
    """Rounding to nearest, with subnormals and no traps."""
    return {"x86_64": 0x1F80, "aarch64": 0, "s390x": 0}.get(target.architecture, 1)


def flush_bits(target: Target) -> int:
    """The mode's bits that turn subnormal inputs and results to zero, where the CPU has such."""
    return {"x86_64": 0x8040, "aarch64": 1 << 24}.get(target.architecture, 0)


def pause(k: Kernel, target: Target) -> None:
    if target.is_x86:
        k.call("llvm.x86.sse2.pause", VOID)
    elif target.architecture == "aarch64":
        k.call("llvm.aarch64.hint", VOID, k.constant(I32, 1))


def system_call(k: Kernel, name: str, result: Type = VOID, /, **values: Int) -> Value:
    """Calls one of `system.Calls`. Every 64-bit ABI passes a small integer in the same place as a 64-bit one."""
    function, *arguments = getattr(system.CALLS[system.NAME], name)
    return k.call(function, result, *(values[a] if isinstance(a, str) else a for a in arguments))


def give_way(k: Kernel, target: Target) -> None:
    """Yields this core to another thread, where there is a C library to ask."""
    if target.has_libc:
        system_call(k, "give_way")


def nanoseconds(k: Kernel) -> Value:
    place, fraction = k.local(16), Type(f"i{system.CALLS[system.NAME].long_bits}")
    system_call(k, "clock", place=place)
    return k.load(I64, place) * 1_000_000_000 + k.load(fraction, place + 8).resize(I64)
