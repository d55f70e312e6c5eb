"""Snapshots of a graph's frozen weights, each of which lasts until the model's weights change.

Each call looks at three things. An address tells of `.data = t` and `assign=True`, and a version counter of most writes
in place. Fused optimizers, `.data`, NumPy and batch norm write without counting, so samples of each weight count too.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch

from dnnjit.compiler.constants import Packed
from dnnjit.compiler.passes import Folded
from dnnjit.frontends.common.weights import quantized_weights
from dnnjit.frontends.pytorch.nodes import address, array_at, guard, span
from dnnjit.ops.operands import Quantized
from dnnjit.storage import arrays
from dnnjit.storage.packing import pack

SAMPLES = 1024  # elements that a call reads, shared among the weights
LEAST_SAMPLES = 8  # of one weight. Each may miss the caches, since the program itself reads only the snapshot
_PIECE = 1024  # words that share one sum in a digest
_GOLDEN_RATIO = 0.6180339887498949
_version = attrgetter("_version")
_Copy = TypeVar("_Copy", Packed, Quantized)


@cache
def _sampled(size: int, count: int) -> np.ndarray:
    """Row-major indices: the ends, and multiples of the golden ratio, which line up with no row or column."""
    if size <= count:
        return np.arange(size)
    return np.append((np.arange(count - 1) * _GOLDEN_RATIO % 1 * size).astype(np.int64), size - 1)


def _offsets(w: torch.Tensor, count: int) -> np.ndarray:
    """The offsets of the sampled elements, counted in elements."""
    indices = np.unravel_index(_sampled(w.numel(), count), w.shape or (1,))
    return sum((index * stride for index, stride in zip(indices, w.stride())), np.zeros_like(indices[0]))


def _host_sampler(weights: Sequence[torch.Tensor], count: int) -> Callable[[Sequence[torch.Tensor]], bytes]:
    """One gather from the whole address space, of the aligned words that hold the samples.

    Such a word lies in its element's page, so reading it is safe. A mask hides the bytes that are not the weight's.
    """
    places, masks = [], []
    for w in weights:
        words = (address(w) + _offsets(w, count) * w.element_size()) // 8
        covered = (words * 8 - address(w))[:, None] + np.arange(8)
        is_dense = span(w) == w.nbytes
        own = 0 if is_dense else _offsets(w, count)[:, None] * w.element_size()
        is_own = (own <= covered) & (covered < own + (w.nbytes if is_dense else w.element_size()))
        places.append(words)
        masks.append((is_own * np.uint8(255)).view(np.uint64).ravel())
    indices, mask = np.concatenate(places), np.concatenate(masks)
    first = int(indices.min())
    indices -= first
    take = array_at(first * 8, shape=(int(indices.max()) + 1,), typestr="=u8").take
    return lambda _: (take(indices) & mask).tobytes()


def _device_sampler(weights: Sequence[torch.Tensor], count: int) -> Callable[[Sequence[torch.Tensor]], bytes]:
    """The host cannot read this memory, so it waits for a copy of the samples."""
    indices = [torch.from_numpy(_sampled(w.numel(), count)).to(w.device) for w in weights]

    def sample(now: Sequence[torch.Tensor]) -> bytes:
        parts = [w.detach().take(index).view(torch.uint8).to(now[0].device) for w, index in zip(now, indices)]
        return bytes(torch.cat(parts).cpu().numpy())

    return sample


def _digest(array: np.ndarray) -> int:
    """A hash of all of a weight's bits, which runs at the speed of memory."""
    data = array.ravel("K").view(np.uint8)
    whole = data.size - data.size % (8 * _PIECE)
    return hash((data[:whole].view(np.uint64).reshape(-1, _PIECE).sum(1).tobytes(), data[whole:].tobytes()))


class WeightSample:
    """The packed copies of some weights and of the graph's own constants, and all that is folded from them."""

    def __init__(self, weights: Sequence[torch.Tensor] = (), on_free: Callable[[object], object] | None = None) -> None:
        self.folded = Folded()
        self._packed: dict[Hashable, Any] = {}
        self._digests: dict[Hashable, int] = {}
        self._is_outdated = False
        self._storages = [weakref.ref(w.untyped_storage(), on_free) for w in weights]
        if weights:
            self._fits = guard(weights)
            self._has_versions = [not w.is_inference() for w in weights]
            sampler = _host_sampler if all(w.is_cpu for w in weights) else _device_sampler
            self._sample = sampler(weights, max(SAMPLES // len(weights), LEAST_SAMPLES))
            self._state = self._state_of(weights)
            _LIVE.add(self)

    def _state_of(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], bytes]:
        return list(map(_version, compress(weights, self._has_versions))), self._sample(weights)

    def stands_for(self, weights: Sequence[torch.Tensor]) -> bool:
        """For weights at the addresses that it was taken from. Their shapes come first: the samples must lie inside."""
        return not self._is_outdated and self._fits(*weights) and self._state_of(weights) == self._state

    def plain(self, tensor: torch.Tensor) -> Packed:
        return self._copy(tensor, None, pack)

    def quantized(self, tensor: torch.Tensor, is_transposed: bool, scheme: str) -> Quantized:
        return self._copy(tensor, is_transposed, lambda w: quantized_weights(w.T if is_transposed else w, scheme))

    def _copy(self, tensor: torch.Tensor, use: Hashable, make: Callable[[np.ndarray], _Copy]) -> _Copy:
        place = address(tensor), tensor.shape, tensor.stride(), tensor.dtype
        if (place, use) not in self._packed:
            array = arrays.as_numpy(tensor.detach().cpu())
            self._note(place, _digest(array))
            self._packed[place, use] = make(array)
        return self._packed[place, use]

    def _note(self, place: Hashable, digest: int) -> None:
        """A write may pass between the samples. Once any graph has seen it, no other goes on with the old values."""
        for snapshot in list(_LIVE):
            if snapshot._digests.get(place, digest) != digest:
                snapshot._is_outdated = True
        self._digests[place] = digest


_LIVE: weakref.WeakSet[WeightSample] = weakref.WeakSet()


class Snapshots:
    """One graph may serve many modules of one shape, so it has a snapshot for each set of addresses."""

    def __init__(self) -> None:
        self._by_address: dict[tuple[int, ...], WeightSample] = {}

    def of(self, weights: Sequence[torch.Tensor]) -> WeightSample:
        addresses, known = tuple(map(address, weights)), self._by_address
        snapshot = known.get(addresses)
        if snapshot is None or not snapshot.stands_for(weights):
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                """Once a weight's memory is freed, its address may come to mean other weights."""
                if alive := owner():
                    alive._by_address.pop(addresses, None)

            snapshot = known[addresses] = WeightSample(weights, forget)
        return snapshot
