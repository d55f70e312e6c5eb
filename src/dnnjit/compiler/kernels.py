"""The bounded cache of loaded kernels, and the choice of which sizes to compile in."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dnnjit.backends.cpu.schedule import EXACT_VARIANTS, KernelSpec
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.compiler.names import name_of
from dnnjit.core import notices, settings
from dnnjit.jit import disk, llvm
from dnnjit.jit.kernel import Module
from dnnjit.jit.specs import Argument, fill, outline
from dnnjit.jit.values import I64, PTR, VOID
from dnnjit.machine.target import Target
from dnnjit.runtime import signals

Baked = tuple[int | None, ...]  # for each argument, the value that is compiled in


@dataclass(eq=False)
class Loaded:
    library: llvm.Library
    baked: Baked
    compiled: disk.ObjectCode
    on_eviction: dict[Hashable, Callable[[], object]] = field(default_factory=dict)


_variants: dict[Hashable, list[Loaded]] = {}
_recent: OrderedDict[Loaded, Hashable] = OrderedDict()
_LOADED = time.time() - 1  # before any of the package was read, even by the coarse clock of files


def trace(spec: KernelSpec, target: Target, baked: Sequence[int | None], safepoints: bool = False) -> Module:
    """`void kernel(arguments, task, scratch)`, where `arguments` holds a word for each one that is not baked."""
    module = Module(target.attributes)
    k = module.function("kernel", VOID, PTR, I64, PTR)
    words, task, scratch = k.parameters
    values, places = iter(baked), iter(range(len(baked)))

    def value_of(argument: Argument) -> Any:
        value = next(values)
        return k.load(PTR if argument.buffer else I64, words + 8 * next(places), 8) if value is None else value

    vectors = Vectors(k, target, spec.compute_type)
    with k.safepoints(partial(signals.safepoint, k, words)) if safepoints else nullcontext():
        fill(spec, value_of).emit(vectors, task, scratch)
    return module


def exact(arguments: Sequence[Argument]) -> Baked:
    return tuple(argument.value if argument.is_specialized else None for argument in arguments)


def kernel_for(
    spec: KernelSpec, target: Target, general: bool = False, safepoints: bool = False, by_name: bool = False
) -> tuple[Loaded, list[Argument]]:
    """The kernel, and the arguments that it takes. The caller holds `llvm.LOCK`."""
    arguments: list[Argument] = []
    key, baked = (target.name, outline(spec, arguments), safepoints), exact(arguments)
    variants = _variants.get(key, [])
    kernel = next((v for v in variants if all(a is None or a == b for a, b in zip(v.baked, baked))), None)
    if kernel is None:
        if general:
            baked = (None,) * len(baked)
        elif len(variants) >= EXACT_VARIANTS:
            baked = tuple(
                value if all(v.baked[i] == value for v in variants) else None for i, value in enumerate(baked)
            )
        compiled = _object_code(spec, target, key, baked, safepoints, by_name)
        kernel = Loaded(llvm.Library(compiled.code, ["kernel"]), baked, compiled)
        _announce(kernel, f"{type(spec).__name__}:{target.name}")
        _recent[kernel] = key  # first, so that an interrupt leaves no kernel that is never evicted
        _variants[key] = [*variants, kernel]
    _recent.move_to_end(kernel)
    return kernel, [argument for argument, value in zip(arguments, kernel.baked) if value is None]


def _object_code(
    spec: KernelSpec, target: Target, key: Hashable, baked: Baked, safepoints: bool, by_name: bool
) -> disk.ObjectCode:
    def ir() -> str:
        return str(trace(spec, target, baked, safepoints))

    if by_name and (name := name_of((target, key, baked), _LOADED)):
        return disk.named_code(name, ir, target.machine)
    return disk.object_code(ir(), target.machine)


def _announce(kernel: Loaded, name: str) -> None:
    now, address, (key, code) = settings.current(), kernel.library["kernel"], kernel.compiled
    name = f"{name}:{key[:4].hex()}"
    notices.tell("debuginfo", f"loaded {name} at {address:#x} with {kernel.baked.count(None)} arguments")
    if now.jit_profile or now.jit_dump:
        from dnnjit.compiler.profilers import publish

        publish(name, address, code)


def trim() -> None:
    """Evict the least recently planned kernels. Their code is freed once no running call holds it."""
    if len(_recent) > (capacity := settings.current().cache_capacity):
        notices.tell("warn", f"evicting {len(_recent) - capacity} kernels, since cache_capacity is {capacity}")
    while len(_recent) > capacity:
        _evict(next(iter(_recent)))
    llvm.free_unused()


def _evict(kernel: Loaded) -> None:
    """Each step may be done twice, so the next trim finishes what an interrupt has cut short."""
    for forget in list(kernel.on_eviction.values()):
        forget()
    key = _recent[kernel]
    if others := [variant for variant in _variants.get(key, []) if variant is not kernel]:
        _variants[key] = others
    else:
        _variants.pop(key, None)
    del _recent[kernel]


def count() -> int:
    return len(_recent)
