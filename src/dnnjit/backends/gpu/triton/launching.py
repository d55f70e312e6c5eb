"""A launch on torch's current stream: its tile chosen once by timing, and whole programs recorded and replayed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

import torch
import triton
from triton.runtime.errors import OutOfResources

from dnnjit.backends.gpu.device import Address, Runner, run_in_turn
from dnnjit.backends.gpu.kernels import Launch
from dnnjit.backends.gpu.triton import building
from dnnjit.backends.gpu.triton.source import TritonSource, TritonTarget, power_of_two
from dnnjit.core.errors import Unimplemented
from dnnjit.jit import disk

if TYPE_CHECKING:
    from dnnjit.backends.gpu.triton.device import TritonDevice

TUNED_FROM = 1 << 23  # terms: a smaller launch takes about as long as starting it does
MOST_GRAPHS = 8  # of one program, each for one set of addresses
MOST_SIGHTINGS = 64

_tuned: dict[str, int] = {}


def as_bytes(address: Address, nbytes: int | None = None) -> torch.Tensor:
    """A tensor over an allocation's bytes."""
    storage, offset = address
    length = max(storage.nbytes() - offset, 0) if nbytes is None else nbytes
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, offset, (length,), (1,))


def _numbers(addresses: Sequence[Address]) -> list[int]:
    return [storage.data_ptr() + offset for storage, offset in addresses]


class Launcher:
    """A `Runner`. It builds on first use, since that is when the addresses' alignment is known."""

    def __init__(self, device: TritonDevice, launch: Launch, target: TritonTarget) -> None:
        self.device, self.launch, self.choices = device, launch, building.choices(launch, target)
        self._chosen: Sequence[TritonSource] | None = None
        self._kernels: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, addresses: Sequence[Address]) -> None:
        self._chosen = self._chosen or self._choose(addresses)
        self._run(self._chosen, addresses)

    def _run(self, sources: Sequence[TritonSource], addresses: Sequence[Address]) -> None:
        if sources[0].workspace:
            addresses = [*addresses, (self.device.allocate(sources[0].workspace), 0)]
        for source in sources:
            self._kernel(source, addresses)()

    def _kernel(self, source: TritonSource, addresses: Sequence[Address]) -> Callable[[], None]:
        sizes, compiler, numbers = self.launch.sizes, self.device.compiler, _numbers(addresses)
        if compiler is None:
            interpreted = building.function(source.text)[source.programs,]
            return partial(interpreted, *map(as_bytes, addresses), *sizes, *source.counts)
        key = id(source), *(not number % building.ALIGNMENT for number in numbers)
        if key not in self._kernels:
            self._kernels[key] = compiler(source, numbers, sizes)[source.programs, 1, 1]
        return partial(self._kernels[key], *numbers, *sizes, *source.counts)

    def _choose(self, addresses: Sequence[Address]) -> Sequence[TritonSource]:
        first = 0
        if len(self.choices) > 1 and self.launch.work >= TUNED_FROM and self.device.can_time():
            # Sizes within a factor of two share a verdict.
            sizes = [power_of_two(n, 1, 1 << 62) for n in (*self.launch.grid, self.launch.work)]
            texts = [(source.text, source.tile) for sources in self.choices for source in sources]
            recipe = f"tuning {triton.__version__} {self.device.name} {sizes} {texts}"
            if recipe not in _tuned:
                _tuned[recipe] = disk.cached(recipe, lambda: bytes([self._quickest(addresses)])).code[0]
            first = _tuned[recipe]
        for sources in (self.choices[first], *self.choices):
            with suppress(OutOfResources):
                for source in sources:
                    self._kernel(source, [*addresses, *[(self.device.allocate(1), 0)] * bool(source.workspace)])
                return sources
        raise Unimplemented(f"no tile of the {self.launch.name} kernel fits {self.device}; fuse less into it")

    def _quickest(self, addresses: Sequence[Address]) -> int:
        """The trials write to copies, since an output may be an input too."""
        try:
            trial = [
                (storage.clone() if buffer in self.launch.outputs else storage, offset)
                for buffer, (storage, offset) in zip(self.launch.buffers, addresses)
            ]
        except torch.OutOfMemoryError:
            return 0
        times = [inf] * len(self.choices)
        for number, sources in enumerate(self.choices):
            with suppress(OutOfResources, torch.OutOfMemoryError):  # the timer takes memory to clear the L2 cache
                times[number] = self.device.milliseconds(partial(self._run, sources, trial))
        return times.index(min(times))


class Replayer:
    """Runs launches in turn. Once it meets the same addresses again, it records them, and from then on replays.

    A recording holds only addresses. So whatever is in memory is read anew, dropout's seed included.
    """

    def __init__(self, device: TritonDevice, runners: Sequence[Runner]) -> None:
        self.device, self.runners = device, runners
        self._seen: set[Hashable] = set()
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def __call__(self, addresses: Sequence[Sequence[Address]]) -> None:
        run = partial(run_in_turn, self.runners, addresses)

        if not self.device.can_record():
            return run()
        key = tuple(number for own in addresses for number in _numbers(own))
        if key in self._seen and key not in self._replays and len(self._replays) < MOST_GRAPHS:
            self._replays[key] = self.device.recorded(run)
        self._replays.get(key, run)()
        if len(self._seen) >= MOST_SIGHTINGS:
            self._seen.clear()
        self._seen.add(key)
