"""SYCL queues and USM memory, through dpctl. An operand is anything with `__sycl_usm_array_interface__`.

The kernels are the OpenCL engine's, which dpctl can build for queues of SYCL's OpenCL back end.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import dpctl
import dpctl.memory
import dpctl.program
import numpy as np
from numpy.typing import DTypeLike

from dnnjit.backends.gpu.device import Address, DeviceArray, Runner, byte_span
from dnnjit.backends.gpu.opencl.building import EXACT_DIVISION, MOST_QUEUES, SourceDevice
from dnnjit.backends.gpu.opencl.source import ENTRY
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.view import View
from dnnjit.jit import disk
from dnnjit.ops.operands import Array

if TYPE_CHECKING:
    from dpctl.memory._memory import _Memory as UsmMemory
    from dpctl.program import SyclKernel

USM_ORIGIN = 1 << 64  # added to an address, so that it equals none of the host's


def _bytes_at(pointer: int, nbytes: int, queue: dpctl.SyclQueue, owner: object) -> UsmMemory:
    interface = {"data": (pointer, True), "shape": (nbytes,), "strides": None, "typestr": "|u1", "version": 1}
    holder = SimpleNamespace(owner=owner, __sycl_usm_array_interface__=interface | {"syclobj": queue})
    return dpctl.memory.as_usm_memory(holder)


@dataclass(frozen=True)
class UsmArray:
    """A result in USM memory. dpnp takes it with no copy, and `np.asarray` waits for it and copies it."""

    _array: DeviceArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def __sycl_usm_array_interface__(self) -> dict[str, object]:
        """Its reader cannot know of the queued work, so that is finished first."""
        array = self._array
        array.device.wait()
        return {
            "data": (array.allocation._pointer + array.offset, True),
            "shape": array.shape,
            "strides": tuple(stride // array.dtype.itemsize for stride in array.strides),
            "typestr": array.dtype.str,
            "offset": 0,
            "version": 1,
            "syclobj": array.device.queue,
        }

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self._array.__array__(dtype, copy)


class SyclDevice(SourceDevice["SyclKernel"]):
    kind = "sycl"

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        super().__init__()
        device = queue.sycl_device
        if device.backend != dpctl.backend_type.opencl:
            raise Unimplemented(f"the queue's back end is {device.backend.name}; use a queue such as 'opencl:gpu'")
        self.queue, self.context, self.name = queue, queue.sycl_context, device.name
        self.index = _devices().index(device) if device in _devices() else 0
        self.most_threads, self.has_f64 = device.max_work_group_size, device.has_aspect_fp64
        self._queued: deque[tuple[dpctl.SyclEvent, object]] = deque()  # each launch's event, and the memory it needs

    def allocate(self, nbytes: int) -> UsmMemory:
        try:
            return dpctl.memory.MemoryUSMDevice(nbytes, queue=self.queue)
        except dpctl.memory.USMAllocationError:
            raise InvalidArguments(f"{self} could not allocate {nbytes:,} bytes; use smaller operands") from None

    def _part(self, address: Address, nbytes: int) -> UsmMemory:
        self.wait()
        return _bytes_at(address[0]._pointer + address[1], nbytes, self.queue, address[0])

    def upload(self, address: Address, data: np.ndarray) -> None:
        self._part(address, data.size).copy_from_host(data)

    def download(self, address: Address, nbytes: int) -> np.ndarray:
        self._part(address, nbytes).copy_to_host(data := np.empty(nbytes, np.uint8))
        return data

    def build(self, text: str) -> SyclKernel:
        disk.compiles += 1
        build = partial(dpctl.program.create_program_from_source, self.queue, text)
        # dpctl does not say whether the device divides exactly. One that cannot must refuse the option.
        with suppress(dpctl.program.SyclProgramCompilationError):
            return build(EXACT_DIVISION).get_sycl_kernel(ENTRY)
        try:
            return build().get_sycl_kernel(ENTRY)
        except dpctl.program.SyclProgramCompilationError as error:
            raise self.refusal(error) from None

    def threads_for(self, kernel: SyclKernel) -> int:
        return kernel.work_group_size

    def runner(self, kernel: SyclKernel, items: int, threads: int, sizes: UsmMemory) -> Runner:
        def run(addresses: Sequence[Address]) -> None:
            arguments = [sizes, *(part for memory, offset in addresses for part in (memory, ctypes.c_int64(offset)))]
            earlier = [self._queued[-1][0]] if self._queued else []  # a SYCL queue need not keep its order
            self._queued.append((self.queue.submit_async(kernel, arguments, [items], [threads], earlier), arguments))
            while self._queued and self._queued[0][0].execution_status == dpctl.event_status_type.complete:
                self._queued.popleft()

        return run

    def wait(self) -> None:
        with self.lock:
            self.queue.wait()
            self._queued.clear()

    def wrap(self, array: DeviceArray) -> UsmArray:
        return UsmArray(replace(array, origin=USM_ORIGIN + array.allocation._pointer))

    def before(self, arrays: Sequence[DeviceArray]) -> None:
        super().before(arrays)
        if any(array.owner is not None and not isinstance(array.owner, UsmArray) for array in arrays):
            self._fence()

    def after(self, arrays: Sequence[DeviceArray]) -> None:
        """On a queue that is out of order, as dpnp's are, what its owner queues next could overtake the kernels."""
        if not self.queue.is_in_order:
            self._fence()

    def _fence(self) -> None:
        self._queued.append((self.queue.submit_barrier(), None))


@cache
def _devices() -> list[dpctl.SyclDevice]:
    return sorted(dpctl.get_devices(backend="opencl"), key=lambda device: not device.is_gpu)


@lru_cache(maxsize=MOST_QUEUES)
def _device_of(queue: dpctl.SyclQueue) -> SyclDevice:
    return SyclDevice(queue)


def adopt(queue: object) -> SyclDevice:
    if not isinstance(queue, dpctl.SyclQueue):
        raise InvalidArguments(f"queue is a {type(queue).__name__}; use a dpctl.SyclQueue")
    return _device_of(queue)


@cache
def _default_queue(index: int) -> dpctl.SyclQueue:
    return dpctl.SyclQueue(_devices()[index], property="in_order")


def open_device(index: int) -> SyclDevice:
    if not (devices := _devices()):
        library = Path(sys.prefix, "lib", "libintelocl.so")
        is_unlisted = library.exists() and "OCL_ICD_FILENAMES" not in os.environ
        hint = f"; set OCL_ICD_FILENAMES={library}" if is_unlisted else ""
        raise Unimplemented(f"there is no SYCL device; install your GPU's driver, or intel-opencl-rt{hint}")
    if index >= len(devices):
        raise InvalidArguments(f"index is {index}, but the SYCL devices are {[device.name for device in devices]}")
    return _device_of(_default_queue(index))


def locate(given: Array) -> DeviceArray:
    if isinstance(given, UsmArray):
        return replace(given._array, owner=given)
    interface = given.__sycl_usm_array_interface__
    queue = getattr(given, "sycl_queue", interface["syclobj"])
    device, dtype, shape = adopt(queue), as_dtype(interface["typestr"], "an array"), tuple(interface["shape"])
    steps = interface.get("strides")
    strides = View.dense(shape, dtype).strides if steps is None else tuple(step * dtype.size for step in steps)
    pointer, writeable = interface["data"]
    array = DeviceArray(device, None, 0, dtype.numpy, shape, strides, 0, given, bool(writeable))
    if not array.size:
        return replace(array, allocation=device.allocate(1))
    (low, high), first = byte_span(array), pointer + interface.get("offset", 0) * dtype.size
    memory = _bytes_at(first + low, high - low, queue, given)
    return replace(array, allocation=memory, offset=-low, origin=USM_ORIGIN + first + low)
