"""This machine, and the limits that no kernel can pass on it."""

import time
from dataclasses import dataclass

import numpy as np

from dnnjit.backends.cpu.probes import FmaProbe, StreamProbe
from dnnjit.backends.cpu.schedule import KernelSpec
from dnnjit.compiler.context import Context
from dnnjit.core import settings
from dnnjit.core.dtypes import F32
from dnnjit.core.memory import aligned_bytes
from dnnjit.core.view import Buffer
from dnnjit.jit.llvm import LOCK
from dnnjit.jit.specs import Argument, runtime
from dnnjit.machine import host
from dnnjit.runtime.native import thread_count


@dataclass(frozen=True)
class Bandwidth:
    level: str
    capacity: int  # bytes, over all threads
    read: float  # bytes a second
    copy: float  # bytes read plus bytes written, a second


@dataclass(frozen=True)
class Limits:
    flops: float  # f32, over all threads
    bandwidths: tuple[Bandwidth, ...]


def effective_isa() -> str:
    """The instruction set that kernels are compiled for: this CPU's best under `max_isa`.

    >>> import dnnjit as dj
    >>> dj.plan(dj.eltwise, dj.Desc((8,), "f32"), "relu").impl.endswith(dj.effective_isa())
    True
    """
    return host.target(settings.current().max_isa).name


def describe() -> dict[str, str]:
    target = host.target(settings.current().max_isa)
    model = target.model
    return {
        "CPU": f"{host.cpu_name()} ({target.machine.triple})",
        "ISA": f"{target.name} (this CPU runs {', '.join(level.name for level in host.levels())})",
        "Caches": f"L1 {model.l1.size >> 10} KB and L2 {model.l2.size >> 10} KB a core, L3 {model.l3.size >> 20} MB",
        "Threads": f"{thread_count()} (of {host.usable_cpus()} usable CPUs)",
    }


def _best_time(spec: KernelSpec, arrays: dict[Buffer, np.ndarray], seconds: float = 0.15) -> float:
    """Of one task for each thread."""
    with LOCK:
        planned = (context := Context.current()).schedule()
        planned.launch(spec, planned.threads, 1e9)
        program = context.bind(planned).link(list(arrays), {})
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        program.run(list(arrays.values()))
        times.append(time.perf_counter() - start)
    return min(times)


def measure_limits() -> Limits:
    """The FMA peak and each level's bandwidth, on the configured threads. It takes about two seconds."""
    target, threads, buffer = host.target(settings.current().max_isa), thread_count(), Buffer()
    model, steps = target.model, 500_000
    probe = FmaProbe(compute_type=F32, data=Argument(0, buffer), steps=runtime(steps))
    flops = threads * steps * probe.flops(target) / _best_time(probe, {buffer: aligned_bytes(4096)}, 0.4)
    # Each level's capacity, and a working set that is well inside it but far beyond the one before.
    levels = {
        "L1": (model.l1.size * threads, model.l1.size * threads // 2),
        "L2": (model.l2.size * threads, model.l2.size * threads // 2),
        "L3": (model.l3.size, max(model.l3.size // 4, 2 * model.l2.size * threads)),
        "memory": (2**62, max(8 * model.l3.size, 256 << 20)),
    }
    bandwidths = []
    for level, (capacity, total) in levels.items():
        each = total // threads // 4096 * 4096
        data, repeats = aligned_bytes(each * threads), max(1, (64 << 20) // each)
        data[:] = 0
        probes = (
            StreamProbe(
                compute_type=F32, data=Argument(0, buffer), length=runtime(each), repeats=runtime(repeats), copy=copy
            )
            for copy in (False, True)
        )
        read, copy = (data.nbytes * repeats / _best_time(probe, {buffer: data}) for probe in probes)
        bandwidths.append(Bandwidth(level, capacity, read, copy))
    return Limits(flops, tuple(bandwidths))
