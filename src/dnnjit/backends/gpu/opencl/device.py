"""OpenCL devices, through pyopencl. Its arrays are the operands, with their own context and queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache

import numpy as np
import pyopencl as cl
import pyopencl.array

from dnnjit.backends.gpu.device import Address, DeviceArray, Runner
from dnnjit.backends.gpu.opencl.building import EXACT_DIVISION, MOST_QUEUES, SourceDevice
from dnnjit.backends.gpu.opencl.source import ENTRY
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.jit import disk


@contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise InvalidArguments(f"the device is out of memory ({error}); use smaller operands") from None


@cache
def _devices() -> list[cl.Device]:
    """Those of every platform, the GPUs first."""
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


class OpenCLDevice(SourceDevice[cl.Kernel]):
    kind = "opencl"

    def __init__(self, queue: cl.CommandQueue) -> None:
        super().__init__()
        device = queue.device
        self.queue, self.context, self.name = queue, (self.kind, queue.context.int_ptr), device.name
        self.index = _devices().index(device) if device in _devices() else 0
        self.most_threads, self.has_f64 = device.max_work_group_size, "cl_khr_fp64" in device.extensions
        self._is_unordered = bool(queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = EXACT_DIVISION if is_exact else ""

    def _in_order(self) -> None:
        if self._is_unordered:
            cl.enqueue_barrier(self.queue)

    def allocate(self, nbytes: int) -> cl.Buffer:
        if nbytes > (most := self.queue.device.max_mem_alloc_size):
            raise InvalidArguments(f"it needs a buffer of {nbytes:,} bytes, and {self} allows {most:,}")
        with _driver_errors():
            return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, nbytes)

    def upload(self, address: Address, data: np.ndarray) -> None:
        self._in_order()
        with _driver_errors():
            # A blocking write may return before the bytes have arrived, and another queue may read them next.
            cl.enqueue_copy(self.queue, address[0], data, dst_offset=address[1]).wait()

    def download(self, address: Address, nbytes: int) -> np.ndarray:
        self._in_order()
        with _driver_errors():
            cl.enqueue_copy(self.queue, data := np.empty(nbytes, np.uint8), address[0], src_offset=address[1])
        return data

    def build(self, text: str) -> cl.Kernel:
        context, device = self.queue.context, self.queue.device

        def built(*source: object) -> cl._cl._Program:
            program = cl._cl._Program(context, *source)  # `cl.Program` would keep a second cache of its own
            try:
                program._build(self._options.encode(), [device])
            except cl.Error as error:
                raise self.refusal(program.get_build_info(device, cl.program_build_info.LOG) or error) from None
            return program

        made = []

        def binary() -> bytes:
            made.append(program := built(text))
            devices, binaries = (program.get_info(part) for part in (cl.program_info.DEVICES, cl.program_info.BINARIES))
            return bytes(binaries[devices.index(device)])

        driver = device.platform.version, device.name, device.version, device.driver_version, self._options
        code = disk.cached(f"{driver}\n{text}", binary).code
        if not made:
            with suppress(cl.Error, Unimplemented):  # a driver may refuse its own binary
                made.append(built([device], [code]))
        return cl.Kernel(made[0] if made else built(text), ENTRY)

    def threads_for(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)

    def runner(self, kernel: cl.Kernel, items: int, threads: int, sizes: cl.Buffer) -> Runner:
        def run(addresses: Sequence[Address]) -> None:
            kernel.set_arg(0, sizes)
            for number, (buffer, offset) in enumerate(addresses):
                kernel.set_arg(1 + 2 * number, buffer)
                kernel.set_arg(2 + 2 * number, np.int64(offset))
            self._in_order()
            with _driver_errors():
                cl.enqueue_nd_range_kernel(self.queue, kernel, (items,), (threads,))

        return run

    def wait(self) -> None:
        self.queue.finish()

    def wrap(self, array: DeviceArray) -> cl.array.Array:
        layout = {"data": array.allocation, "offset": array.offset, "strides": array.strides}
        return cl.array.Array(self.queue, array.shape, array.dtype, **layout)

    def before(self, arrays: Sequence[DeviceArray]) -> None:
        super().before(arrays)
        if events := [event for array in arrays for event in getattr(array.owner, "events", ())]:
            cl.enqueue_barrier(self.queue, events)

    def after(self, arrays: Sequence[DeviceArray]) -> None:
        self._in_order()
        done = cl.enqueue_marker(self.queue)
        self.queue.flush()
        for array in arrays:
            if isinstance(array.owner, cl.array.Array):
                array.owner.add_event(done)


@lru_cache(maxsize=MOST_QUEUES)
def _device_of(queue: cl.CommandQueue) -> OpenCLDevice:
    return OpenCLDevice(queue)


def adopt(queue: object) -> OpenCLDevice:
    if not isinstance(queue, cl.CommandQueue):
        raise InvalidArguments(f"queue is a {type(queue).__name__}; use a pyopencl.CommandQueue")
    return _device_of(queue)


@cache
def _default_queue(index: int) -> cl.CommandQueue:
    return cl.CommandQueue(cl.Context([_devices()[index]]))


def open_device(index: int) -> OpenCLDevice:
    if not (devices := _devices()):
        raise Unimplemented("there is no OpenCL driver; install your GPU's, or PoCL for the CPU")
    if index >= len(devices):
        raise InvalidArguments(f"index is {index}, but the OpenCL devices are {[device.name for device in devices]}")
    return _device_of(_default_queue(index))


def locate(array: cl.array.Array) -> DeviceArray:
    if array.queue is None:
        raise InvalidArguments("a pyopencl array has no queue; use its with_queue()")
    device, buffer, layout = _device_of(array.queue), array.base_data, (array.dtype, array.shape, tuple(array.strides))
    if not array.size:
        return DeviceArray(device, device.allocate(1), 0, *layout, 0, array)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise Unimplemented(f"a pyopencl array lies in a {type(buffer).__name__}; use one in a Buffer")
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    origin = ((parent or buffer).int_ptr << 64) + buffer.get_info(cl.mem_info.OFFSET)
    writeable = not buffer.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY
    found = DeviceArray(device, buffer, array.offset, *layout, origin, array, writeable)
    return found.within(buffer.get_info(cl.mem_info.SIZE))
