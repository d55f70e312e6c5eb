"""What the OpenCL and the SYCL device have in common: they run the same source."""

from abc import abstractmethod
from typing import Generic, TypeVar

import numpy as np

from dnnjit.backends.gpu.device import Device, Runner
from dnnjit.backends.gpu.kernels import Launch
from dnnjit.backends.gpu.opencl import source
from dnnjit.core import settings
from dnnjit.core.errors import Unimplemented

EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
MOST_QUEUES = 16  # of the user's, whose kernels and arenas are kept


Built = TypeVar("Built")  # the driver's kernel object


class SourceDevice(Device, Generic[Built]):
    most_threads: int  # in a work-group
    has_f64: bool

    def __init__(self) -> None:
        super().__init__()
        self._kernels: dict[str, Built] = {}

    @abstractmethod
    def build(self, text: str) -> Built: ...

    @abstractmethod
    def threads_for(self, kernel: Built) -> int:
        """The most in a work-group. A kernel that needs many registers may be allowed fewer than the device's."""

    def refusal(self, error: Exception | str) -> Unimplemented:
        return Unimplemented(f"the driver of {self} could not build a kernel; use the CPU ({error})")

    @abstractmethod
    def runner(self, kernel: Built, items: int, threads: int, sizes: object) -> Runner: ...

    def listing(self, launch: Launch) -> str:
        return source.source_of(launch.kernel, len(launch.buffers), self.most_threads).text

    def _built(self, written: source.CSource) -> Built:
        if written.needs_f64 and not self.has_f64:
            raise Unimplemented(f"it needs f64 arithmetic, which {self} lacks; use other types, or the CPU")
        kernel = self._kernels.pop(written.text, None) or self.build(written.text)
        self._kernels[written.text] = kernel
        while len(self._kernels) > settings.current().cache_capacity:
            del self._kernels[next(iter(self._kernels))]
        return kernel

    def prepare(self, launch: Launch) -> Runner:
        most = self.most_threads
        while True:
            written = source.source_of(launch.kernel, len(launch.buffers), most)
            kernel = self._built(written)
            if (most := self.threads_for(kernel)) >= written.threads:
                break
        sizes = self.filled(np.array(source.arguments(launch), np.int64).view(np.uint8))
        return self.runner(kernel, source.work_items(launch, written), written.threads, sizes)
