"""The GPUs that torch and Triton reach. Memory comes from torch's allocator, and a queue is one of torch's streams.

With TRITON_INTERPRET=1 there is one device, Triton's interpreter, whose memory is the host's.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from subprocess import SubprocessError
from types import ModuleType

import numpy as np
import torch
import triton
import triton.testing

from dnnjit.backends.gpu.device import Address, Batch, Device, DeviceArray, Runner
from dnnjit.backends.gpu.kernels import Launch
from dnnjit.backends.gpu.rules.table import RULES
from dnnjit.backends.gpu.triton.attention import flash_rule
from dnnjit.backends.gpu.triton.building import Compiler, choices
from dnnjit.backends.gpu.triton.launching import Launcher, Replayer, as_bytes
from dnnjit.backends.gpu.triton.source import TritonTarget
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.view import View
from dnnjit.ir.attention import Attention
from dnnjit.ops.operands import Array

MOST_STREAMS = 256  # whose programs are kept: more than torch's pools hold
RECORDED_FROM = 3  # launches: fewer start as quickly one by one
ABOVE_HOST = 1 << 64  # added to addresses, so that none equals one of the host's
TUNING_MILLISECONDS = 20  # for each choice


class TritonDevice(Device):
    kind = "cuda"
    rules = RULES | {Attention: flash_rule}
    splits_k = True

    def __init__(self, stream: torch.Stream | None = None) -> None:
        """Without a stream, it is the interpreter."""
        super().__init__()
        self.queue, self.place = stream, torch.device("cpu") if stream is None else stream.device
        self.index, self.context = self.place.index or 0, (self.kind, self.place)
        self.name, self.target = "Triton's interpreter", TritonTarget("interpreter")
        self.compiler: Compiler | None = None
        if stream is not None:
            self.library = getattr(torch, self.place.type)  # torch.cuda, which serves AMD too, or torch.xpu
            with self.current():
                self.name, self.compiler = self.library.get_device_name(self.index), _compiler_of(self.place)
            gpu = self.compiler.gpu
            self.target = TritonTarget(gpu.backend, gpu.arch if isinstance(gpu.arch, int | str) else 0)

    def current(self) -> AbstractContextManager[object]:
        """Torch allocates, and Triton launches, on the current stream of the current device."""
        if self.queue is None or self.library.current_stream() == self.queue:
            return nullcontext()
        return self.library.stream(self.queue)

    def _memory(self, nbytes: int) -> torch.UntypedStorage:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.place).untyped_storage()
        except torch.OutOfMemoryError:
            raise InvalidArguments(f"{self} has no room for {nbytes:,} more bytes; use smaller operands") from None

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Torch reuses freed memory only on the stream that it was taken on, and so after any work queued there."""
        with nullcontext() if self._is_capturing() else self.current():
            return self._memory(nbytes)

    def arena(self, nbytes: int) -> torch.UntypedStorage:
        """Torch's allocator is the arena. One of our own would dangle in a graph that the caller records."""
        return self.allocate(nbytes)

    def empty(self, view: View) -> DeviceArray:
        array = super().empty(view)
        return replace(array, origin=ABOVE_HOST + array.allocation.data_ptr())

    def upload(self, address: Address, data: np.ndarray) -> None:
        self._check_uncaptured("copies from the host; use tensors on the GPU, and call it once before recording")
        with self.current():
            as_bytes(address, data.size).copy_(torch.from_numpy(np.require(data, requirements="W")))

    def download(self, address: Address, nbytes: int) -> np.ndarray:
        self._check_uncaptured("reads from the device, as a check of indices, offsets or lengths does; call it outside")
        with self.current():
            return as_bytes(address, nbytes).to("cpu", copy=True).numpy()

    def prepare(self, launch: Launch) -> Runner:
        return Launcher(self, launch, replace(self.target, relaxed=launch.relaxed))

    def listing(self, launch: Launch) -> str:
        return "\n".join(source.text for source in choices(launch, self.target)[0])

    def batch(self, runners: Sequence[Runner]) -> Batch:
        inner = Replayer(self, runners) if len(runners) >= RECORDED_FROM else super().batch(runners)

        def run(addresses: Sequence[Sequence[Address]]) -> None:
            with self.current():
                inner(addresses)

        return run

    def wait(self) -> None:
        if self.queue is not None:
            self.queue.synchronize()

    def before(self, arrays: Sequence[DeviceArray]) -> None:
        """Constants were whole when their upload returned. Other memory may still be in use on its own stream."""
        for array in arrays:
            if array.device.queue != self.queue and not self._is_capturing():
                if array.owner is not None:
                    self.queue.wait_stream(array.device.queue)
                as_bytes((array.allocation, 0)).record_stream(self.queue)

    def after(self, arrays: Sequence[DeviceArray]) -> None:
        """Inside `with stream:`, torch's current stream may be another, on which the caller goes on."""
        if self.queue is not None and (other := self.library.current_stream(self.index)) != self.queue:
            other.wait_stream(self.queue)
            for array in arrays:
                as_bytes((array.allocation, 0)).record_stream(other)

    def wrap(self, array: DeviceArray) -> torch.Tensor | DeviceArray:
        """A tensor on the CPU would not come back here, and torch has no 4-bit types."""
        return array if self.queue is None or as_dtype(array.dtype).bits == 4 else as_tensor(array)

    def _is_capturing(self) -> bool:
        return self.place.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _check_uncaptured(self, reason: str) -> None:
        """The driver would refuse the copy, and spoil the caller's whole recording."""
        if self._is_capturing():
            raise Unimplemented(f"it cannot be recorded in a CUDA graph, since it {reason}")

    def can_time(self) -> bool:
        return self.queue is not None and not self._is_capturing()

    def milliseconds(self, run: Callable[[], None]) -> float:
        """The median on the device, with its L2 cache cleared before each run."""
        return triton.testing.do_bench(run, warmup=0, rep=TUNING_MILLISECONDS, return_mode="median")

    def can_record(self) -> bool:
        return self.place.type == "cuda" and not self._is_capturing()

    def recorded(self, run: Callable[[], None]) -> Callable[[], None]:
        """Runs nothing. The default stream cannot be captured; a replay goes to the current one."""
        graph = torch.cuda.CUDAGraph()
        # A capture writes tensors of torch's generator, and those that were made in inference mode refuse a later one.
        with torch.inference_mode(False), torch.cuda.stream(torch.cuda.Stream(self.place)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay


def as_tensor(array: DeviceArray) -> torch.Tensor:
    size, dtype = array.dtype.itemsize, getattr(torch, array.dtype.name)
    empty = torch.empty(0, dtype=dtype, device=array.allocation.device)
    return empty.set_(array.allocation, array.offset // size, array.shape, [step // size for step in array.strides])


@cache
def _compiler_of(place: torch.device) -> Compiler:
    """`place` is torch's current device."""
    try:
        return Compiler(triton.runtime.driver.active.get_current_target())
    except (RuntimeError, OSError, AssertionError, SubprocessError) as error:
        needs = "it needs the GPU's driver, a C compiler and Python's headers"
        raise Unimplemented(f"Triton cannot start; {needs} ({error})") from None


@lru_cache(maxsize=MOST_STREAMS)
def _device_of(stream: torch.Stream | None) -> TritonDevice:
    return TritonDevice(stream)


@cache
def _library() -> ModuleType:
    for library in (torch.cuda, torch.xpu):
        if library.is_available():
            return library
    raise Unimplemented(
        f"torch {torch.__version__} finds no GPU; install the GPU's driver and torch's build for it, or set "
        "TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
    )


def open_device(index: int) -> TritonDevice:
    """On torch's current stream."""
    count = 1 if triton.knobs.runtime.interpret else _library().device_count()
    if index >= count:
        raise InvalidArguments(f"index is {index}, but the GPUs are numbered from 0 to {count - 1}")
    return _device_of(None if triton.knobs.runtime.interpret else _library().current_stream(index))


def adopt(queue: object) -> TritonDevice:
    if not isinstance(queue, torch.cuda.Stream | torch.xpu.Stream):
        raise InvalidArguments(f"queue is a {type(queue).__name__}; use a torch.cuda.Stream or a torch.xpu.Stream")
    return _device_of(queue)


def locate(array: Array) -> DeviceArray:
    """A DLPack producer is told the current stream, and orders its own work before it."""
    try:
        tensor = array if torch.is_tensor(array) else torch.from_dlpack(array)
        storage = tensor.untyped_storage()
        origin = ABOVE_HOST + storage.data_ptr()
    except (AssertionError, BufferError, TypeError, ValueError, RuntimeError) as error:  # torch asserts its CUDA
        raise InvalidArguments(f"a {type(array).__name__} cannot be read as a dense array: {error}") from None
    dtype, device = as_dtype(tensor.dtype, "a tensor"), open_device(tensor.device.index or 0)
    if tensor.device != device.place:
        raise Unimplemented(f"an array is on {tensor.device}, but the cuda engine runs on {device}")
    layout = dtype.numpy, tuple(tensor.shape), tuple(stride * dtype.size for stride in tensor.stride())
    found = DeviceArray(device, storage, tensor.storage_offset() * dtype.size, *layout, origin, array)
    return found.within(storage.nbytes())
