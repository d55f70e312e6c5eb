"""What a back end provides, and arrays in its memory.

A back end is a module with `open_device(index)` and `adopt(queue)`, which give a `Device`, and `locate(array)`, which
gives a `DeviceArray` over the same memory.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from math import prod
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dnnjit.backends.gpu.kernels import Launch
from dnnjit.backends.gpu.rules.table import RULES
from dnnjit.backends.gpu.schedule import Rule
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.view import Shape, View, reach
from dnnjit.ops.operands import Array

Address = tuple[Any, int]  # an allocation, and bytes into it
Runner = Callable[[Sequence[Address]], None]
Batch = Callable[[Sequence[Sequence[Address]]], None]  # takes the addresses of each of its runners

BACK_ENDS = {"opencl": "opencl.device", "sycl": "opencl.sycl", "cuda": "triton.device"}


def back_end(kind: str) -> ModuleType:
    try:
        return import_module(f"dnnjit.backends.gpu.{BACK_ENDS[kind]}")
    except (ImportError, OSError) as error:
        raise Unimplemented(f"the {kind} engine needs `pip install 'dnnjit[{kind}]'` ({error})") from None


def run_in_turn(runners: Sequence[Runner], addresses: Sequence[Sequence[Address]]) -> None:
    for runner, own in zip(runners, addresses):
        runner(own)


class Device(ABC):
    """One queue of one device. Its work runs in the order in which it was given."""

    kind: str
    name: str
    index: int
    queue: Any  # the driver's own object
    context: Hashable  # equal for queues that can reach each other's memory
    rules: Mapping[type, Rule] = RULES
    splits_k = False  # whether its `GemmKernel` handles few rows, and splits a long K, by itself

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while a program is queued, since programs share the arena
        self._arena: tuple[object, int] = None, 0

    @abstractmethod
    def allocate(self, nbytes: int) -> object:
        """At least one byte, aligned for every type. It must outlive any queued work that uses it."""

    @abstractmethod
    def upload(self, address: Address, data: np.ndarray) -> None:
        """Copy contiguous bytes. `data` may change once this has returned."""

    @abstractmethod
    def download(self, address: Address, nbytes: int) -> np.ndarray:
        """Bytes, as they are once the queue has finished."""

    @abstractmethod
    def prepare(self, launch: Launch) -> Runner:
        """Build the kernel. The result queues it, given the address of each of the launch's buffers."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def wrap(self, array: DeviceArray) -> Array:
        """As the kind of array that this engine's users hold."""

    def batch(self, runners: Sequence[Runner]) -> Batch:
        """Queues them in turn, with nothing read back in between."""

        return partial(run_in_turn, runners)

    def listing(self, launch: Launch) -> str:
        """A kernel's source."""
        raise Unimplemented(f"the {self.kind} engine does not list its kernels")

    def before(self, arrays: Sequence[DeviceArray]) -> None:
        """Make what is queued next wait for work on these arrays that this queue does not know of."""
        for other in {array.device for array in arrays} - {self}:
            other.wait()

    def after(self, arrays: Sequence[DeviceArray]) -> None:  # noqa: B027
        """Tell the owners of arrays that the work just queued writes them."""

    def arena(self, nbytes: int) -> object:
        if nbytes > self._arena[1]:
            self._arena = self.allocate(nbytes), nbytes
        return self._arena[0]

    def filled(self, data: np.ndarray) -> object:
        """A new allocation that holds contiguous bytes."""
        allocation = self.allocate(max(data.size, 1))
        if data.size:
            self.upload((allocation, 0), data)
        return allocation

    def empty(self, view: View) -> DeviceArray:
        """For a dense view."""
        allocation = self.allocate(max(view.buffer.nbytes, 1))
        return DeviceArray(self, allocation, 0, view.dtype.numpy, view.shape, view.strides, id(allocation) << 64)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index} ({self.name})"


def byte_span(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    """An array's bytes, counted from its first element."""
    low, high = reach(array.shape, array.strides)
    return (low, high + array.dtype.itemsize) if array.size else (0, 0)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Strided elements in a device's memory. `np.asarray` waits for the queue, and gives a copy."""

    device: Device
    allocation: Any = field(repr=False)
    offset: int
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in bytes
    origin: int = field(repr=False)  # a number for the allocation's first byte, by which overlaps are found
    owner: object = field(default=None, repr=False)  # the user's object
    writeable: bool = True

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(writeable=self.writeable, forc=View.of(self).is_dense)  # type: ignore[arg-type]

    @property
    def address(self) -> int:
        return self.origin + self.offset

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = byte_span(self)
        return self.address + low, self.address + high

    def within(self, nbytes: int) -> DeviceArray:
        """Checks that it lies in an allocation of this size."""
        low, high = byte_span(self)
        if self.size and not 0 <= self.offset + low <= self.offset + high <= nbytes:
            raise InvalidArguments(f"an array's shape and strides reach outside its buffer of {nbytes} bytes")
        return self

    def viewed(self, dtype: DTypeLike, shape: Shape, strides: Shape, shift: int = 0) -> DeviceArray:
        return replace(self, offset=self.offset + shift, dtype=np.dtype(dtype), shape=shape, strides=strides)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on a device can only be read through a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        low, high = byte_span(self)
        with self.device.lock:
            data = self.device.download((self.allocation, self.offset + low), high - low)
        return np.asarray(np.ndarray(self.shape, self.dtype, data, -low, self.strides), dtype)
