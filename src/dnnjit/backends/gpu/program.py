"""Forms to a program for one device: launches prepared, constants uploaded and temporaries placed in its arena."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from dnnjit.backends.gpu.device import Address, Device, DeviceArray, byte_span
from dnnjit.backends.gpu.kernels import Launch
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.placement import lifetimes_of, placed
from dnnjit.core.view import Buffer
from dnnjit.ir.families import Form

ALIGNMENT = 256  # of temporaries and of copies from the host: the widest that any device's loads prefer


@contextmanager
def mapped(held: DeviceArray, nbytes: int) -> Iterator[np.ndarray]:
    """Its first bytes, copied to the host once the queue has finished, and back at the end."""
    data = np.array(held)[:nbytes]
    data.flags.writeable = held.flags.writeable
    try:
        yield data
    finally:
        if nbytes and held.flags.writeable:
            with held.device.lock:
                held.device.upload((held.allocation, held.offset), data)


def uploaded(device: Device, arrays: Sequence[np.ndarray]) -> list[DeviceArray]:
    """Copies of host arrays, with their strides. Those that overlap on the host share memory on the device too."""
    starts = [array.__array_interface__["data"][0] for array in arrays]
    groups: list[tuple[int, int, list[int]]] = []  # first byte, end, members
    spans = ((start + byte_span(a)[0], start + byte_span(a)[1], i) for i, (a, start) in enumerate(zip(arrays, starts)))
    for low, high, number in sorted(spans):
        first, end, members = groups.pop() if groups and low < groups[-1][1] else (low, high, [])
        groups.append((first, max(end, high), [*members, number]))
    copies: dict[int, DeviceArray] = {}
    for low, high, members in groups:
        allocation = device.allocate(max(high - low, 1))
        if high > low:
            interface = {"version": 3, "data": (low, True), "shape": (high - low,), "typestr": "|u1"}
            device.upload((allocation, 0), np.asarray(SimpleNamespace(__array_interface__=interface)))
        for i in members:
            layout = arrays[i].dtype, arrays[i].shape, arrays[i].strides
            writeable = arrays[i].flags.writeable
            copies[i] = DeviceArray(device, allocation, starts[i] - low, *layout, id(allocation) << 64, None, writeable)
    return [copies[i] for i in range(len(arrays))]


def _checks_first(launches: Sequence[Launch], aliases: Mapping[Buffer, Buffer]) -> list[Launch]:
    """A check of memory that nothing writes goes ahead of all else, so that a refusal leaves all as it was."""
    written = {aliases.get(b, b) for launch in launches if not launch.message for b in launch.outputs}
    return sorted(launches, key=lambda x: not x.message or any(aliases.get(b, b) in written for b in x.buffers))


class DeviceProgram:
    """A call gives the `external` buffers. Those that are not `constants` either are temporaries."""

    def __init__(
        self,
        device: Device,
        forms: Sequence[Form],
        external: Sequence[Buffer],
        constants: Mapping[Buffer, DeviceArray],
        misaligned: Collection[Buffer] = (),
        aliases: Mapping[Buffer, Buffer] | None = None,
        relaxed: bool = False,
    ) -> None:
        schedule = Schedule(device.rules, misaligned, device.splits_k)
        schedule.add(*forms)
        self.device, self.external = device, tuple(external)
        self.launches = _checks_first(schedule.launches, aliases or {})
        self.constants = {buffer: (array.allocation, array.offset) for buffer, array in constants.items()}
        given = {*external, *constants}
        lifetimes = lifetimes_of([b for b in launch.buffers if b not in given] for launch in self.launches)
        self.offsets, self.workspace = placed(lifetimes, ALIGNMENT)
        ends = {len(self.launches), *(step + 1 for step, launch in enumerate(self.launches) if launch.message)}
        parts = [self.launches[start:stop] for start, stop in pairwise(sorted({0, *ends}))]  # a check ends its part
        runners = ([device.prepare(replace(launch, relaxed=relaxed)) for launch in part] for part in parts)
        self.batches = list(zip(parts, map(device.batch, runners)))

    @property
    def impl(self) -> str:
        heaviest = max(self.launches, key=lambda launch: launch.work, default=None)
        return f"{heaviest.name if heaviest else 'empty'}:{self.device.kind}"

    def run(self, arrays: Sequence[DeviceArray]) -> None:
        """Queue every launch. Only a check waits for the device."""
        device, addresses = self.device, dict[Buffer, Address](self.constants)
        addresses |= {buffer: (array.allocation, array.offset) for buffer, array in zip(self.external, arrays)}
        with device.lock:
            arena = device.arena(max(self.workspace, 1)) if self.offsets else None
            addresses |= {buffer: (arena, offset) for buffer, offset in self.offsets.items()}
            for launches, run in self.batches:
                run([[addresses[buffer] for buffer in launch.buffers] for launch in launches])
                last = launches[-1]
                if last.message and any(device.download(addresses[b], b.nbytes).any() for b in last.outputs):
                    raise InvalidArguments(last.message)
