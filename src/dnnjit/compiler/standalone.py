"""A program for any CPU as one LLVM module, with its kernels and constants. It calls no library.

    int entry(void *array, ..., void *scratchpad, size_t size, parallel_for, void *context)

Its steps run as they do in this process, except that the threads are the caller's.
"""

import re
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnnjit.backends.cpu.schedule import Layout, Schedule
from dnnjit.compiler import kernels
from dnnjit.compiler.context import Context
from dnnjit.compiler.program import Bound, Program
from dnnjit.core.view import Buffer, View
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Form
from dnnjit.jit.kernel import Module
from dnnjit.jit.specs import Argument, outline
from dnnjit.jit.values import I32, I64, PTR, VOID, Value
from dnnjit.machine import host
from dnnjit.machine.control import ensure_mode, get_mode, keeping_mode
from dnnjit.machine.model import LINE
from dnnjit.runtime import execute
from dnnjit.runtime.execute import FIRST_SLOT, WORKSPACE_SLOT, ZERO_SLOT, Header
from dnnjit.runtime.native import thread_count

SUCCESS, INVALID_ARGUMENTS, REFUSED = 0, 1, execute.REFUSED
_ALIGNMENT = 2 * LINE
_KERNEL_MARK = -(1 << 63)  # plus its number, stands for a kernel's address among a program's words
_NEXT_TASK, _TASKS, _KERNEL, _SCRATCH, _MODE, _ARGUMENTS = 0, *range(_ALIGNMENT, _ALIGNMENT + 40, 8)  # of a job
_ESCAPES = np.frombuffer(b"".join(b"\\%02X" % byte for byte in range(256)), "S3")


@dataclass(eq=False)
class _Unloaded:
    """In the place of a `kernels.Loaded`."""

    module: Module
    baked: kernels.Baked
    library: dict[str, int]
    on_eviction: dict[Hashable, object] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportContext(Context):
    """Any CPU. Its kernels are traced, and not loaded."""

    _units: dict[Buffer | None, int] = field(default_factory=dict)  # the bytes of each number in laid-out weights
    _traced: dict[Hashable, _Unloaded] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", replace(self.target, has_libc=False))

    def trusts(self, dot: Dot) -> bool:
        return True

    def run(self, forms: Sequence[Form], arrays: Mapping[Buffer, np.ndarray], flush: bool = False) -> None:
        """As on the target, so that an export's constants do not depend on this machine."""
        Context(host.simulated(self.target), thread_count()).run(forms, arrays, flush)

    def lay_out(self, source: View, layout: Layout) -> View:
        laid = super().lay_out(source, layout)
        element = getattr(laid.dtype, "element", laid.dtype)
        self._units[laid.buffer] = 1 if getattr(layout, "holds_bytes", False) else element.size
        return laid

    def bind(self, planned: Schedule) -> Bound:
        calls: list[Any] = []
        for launch in planned.launches:
            arguments: list[Argument] = []
            key = outline(launch.spec, arguments), (baked := kernels.exact(arguments))
            if key not in self._traced:
                module = kernels.trace(launch.spec, self.target, baked)
                self._traced[key] = _Unloaded(module, baked, {"kernel": _KERNEL_MARK + len(self._traced)})
            calls.append((self._traced[key], [a for a, value in zip(arguments, baked) if value is None]))
        return _Portable(planned, calls, self)

    def numbers(self, buffer: Buffer | None, array: np.ndarray) -> np.ndarray:
        """An array as unsigned integers, each of which has a byte order. Laid-out weights are held as bytes."""
        return array.view(f"u{self._units.get(buffer, array.itemsize)}")


@dataclass(frozen=True)
class _Portable(Bound):
    context: ExportContext

    def link(
        self,
        passed: Sequence[Buffer],
        embedded: Mapping[Buffer, np.ndarray],
        flush: bool = False,
        scratchpad: View | None = None,
    ) -> "Standalone":
        """No address of this process may be among the words, so the embedded arrays get slots after the others."""
        used = self.lifetimes
        constants = {buffer: array for buffer, array in embedded.items() if buffer in used}
        linked = super().link([*passed, *constants], {}, flush, scratchpad)
        buffers = dict(enumerate([*passed, *constants]))
        most = max((len(arguments) for _, arguments in self.calls), default=0)
        parts = linked.words, linked.kernels, tuple(constants.values()), linked.message
        return Standalone(*parts, self.context, buffers, len(passed), most)


def _image(numbers: np.ndarray, swap: bool) -> tuple[np.ndarray, int]:
    """A copy of the bytes that an array spans, and its first element's offset."""
    low, high = np.lib.array_utils.byte_bounds(numbers)
    copy, first = np.zeros(high - low if numbers.size else 0, np.uint8), numbers.ctypes.data - low
    if numbers.size:
        stored = numbers.dtype.newbyteorder() if swap else numbers.dtype
        np.ndarray(numbers.shape, stored, copy, first, numbers.strides)[...] = numbers
    return copy, first


@dataclass(frozen=True)
class Standalone(Program):
    context: ExportContext
    buffers: dict[int, Buffer]  # by their numbers
    passed: int  # the numbers from here on are those of the embedded arrays
    most_arguments: int

    @property
    def header(self) -> Header:
        return Header(*struct.unpack_from(f"{len(Header._fields)}q", self.words))

    @property
    def scratchpad_size(self) -> int:
        """With room to align it."""
        return self.header.workspace and self.header.workspace + _ALIGNMENT

    def source(self, name: str, parameters: Mapping[int, bool], constants: Mapping[int, np.ndarray]) -> Module:
        """`parameters` tells whether each array that is passed has elements. `constants` gives the other arrays."""
        target, module = self.context.target, Module(self.context.target.attributes)
        self._define_task(module)
        k = module.function(name, I32, *[PTR] * len(parameters), PTR, I64, PTR, PTR)
        *arrays, scratchpad, size, parallel_for, context = k.parameters
        faults = [array.eq(0) for array, number in zip(arrays, parameters) if parameters[number]]
        if self.scratchpad_size:
            faults += [scratchpad.eq(0), (size >= 0) & (size < self.scratchpad_size)]
        for fault in faults:
            with k.when(fault):
                k.ret(k.constant(I32, INVALID_ARGUMENTS))

        slots = k.local(8 * (FIRST_SLOT + self.passed + len(self.embedded)))
        program = Value(k, PTR, self._program(module))
        k.store(0, slots + 8 * ZERO_SLOT)
        k.store(scratchpad.cast("ptrtoint", I64) + (_ALIGNMENT - 1) & -_ALIGNMENT, slots + 8 * WORKSPACE_SLOT)
        for number, array in zip(parameters, arrays):
            k.store(array, slots + 8 * (FIRST_SLOT + number))
        for number, data in {**constants, **dict(enumerate(self.embedded, self.passed))}.items():
            copy, offset = _image(self.context.numbers(self.buffers.get(number), data), target.swaps_bytes)
            text = f'[{copy.size} x i8] c"{_ESCAPES[copy].tobytes().decode()}"'
            module.declarations[f"data.{number}"] = f"@data.{number} = private constant {text}, align {LINE}"
            k.store(Value(k, PTR, f"@data.{number}") + offset, slots + 8 * (FIRST_SLOT + number))
        job = k.local(_ARGUMENTS + 8 * self.most_arguments)

        def share(step: Any, write_arguments: Callable[[Value], None]) -> Value:
            with k.when(parallel_for.ne(0)):
                write_arguments(job + _ARGUMENTS)
                words = {_NEXT_TASK: 0, _TASKS: step.tasks, _KERNEL: step.kernel, _MODE: get_mode(k, target)}
                for offset, word in {**words, _SCRATCH: execute.scratch_of(k, program, slots)}.items():
                    k.store(word, job + offset)
                k.call(parallel_for, VOID, context, step.threads, Value(k, PTR, "@task.body"), job)
            return parallel_for.ne(0)

        with keeping_mode(k, target):
            ensure_mode(k, target, get_mode(k, target) | self.header.mode)
            status = execute.run_steps(k, program, slots, job + _ARGUMENTS, share)
        k.ret(status.resize(I32))
        return module

    def _define_task(self, module: Module) -> None:
        """`body(job, index)` takes tasks until there are none, with the scratch of thread `index`."""
        target, own = self.context.target, Module(module.attributes)
        k = own.function("body", VOID, PTR, I64)
        job, index = k.parameters
        scratch = k.load(PTR, job + _SCRATCH) + index * self.header.scratch_stride
        with keeping_mode(k, target):
            ensure_mode(k, target, k.load(I64, job + _MODE))
            with k.forever() as leave:
                task = k.atomic("add", job + _NEXT_TASK, 1)
                leave(task >= k.load(I64, job + _TASKS))
                k.call(k.load(PTR, job + _KERNEL), VOID, job + _ARGUMENTS, task, scratch)
        _absorb(module, own, "task.")

    def _program(self, module: Module) -> str:
        """Adds the kernels, and the words that point to them."""
        addresses: dict[int, str] = {}
        for number, kernel in enumerate(dict.fromkeys(self.kernels)):
            assert isinstance(kernel, _Unloaded)
            _absorb(module, kernel.module, f"k{number}.")
            addresses[kernel.library["kernel"]] = f"ptrtoint (ptr @k{number}.kernel to i64)"
        words = [f"i64 {addresses.get(word, word)}" for (word,) in struct.iter_unpack("q", self.words)]
        table = f"[{len(words)} x i64] [{', '.join(words)}]"
        module.declarations["program.words"] = f"@program.words = private constant {table}, align 8"
        return "@program.words"


def _absorb(module: Module, other: Module, prefix: str) -> None:
    """Copy `other`'s functions and tables in, as private ones with longer names."""
    shared = {name: text for name, text in other.declarations.items() if text.startswith("declare")}
    own = {k.name: str(k).replace("define", "define internal", 1) for k in other.kernels}
    own |= {name: text for name, text in other.declarations.items() if name not in shared}
    for name, text in own.items():
        renamed = re.sub(r"@([\w.]+)", lambda found: f"@{prefix * (found[1] in own)}{found[1]}", text)
        module.declarations[prefix + name] = renamed
    module.declarations |= {name: text for name, text in shared.items() if name not in own}
