"""Builds the kernels of many cases as one OpenCL program. For a small kernel, most of PoCL's work is on its headers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import pyopencl as cl

import dnnjit as dj
from dnnjit.backends.gpu.opencl.device import OpenCLDevice
from dnnjit.backends.gpu.opencl.source import ENTRY
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.trial import Trial, run_case
from dnnjit.frontends.eager import devices

KERNELS = 40  # of one program


def sources(cases: Sequence[Case]) -> list[str]:
    """The distinct kernels, in the order of their first use. Nothing is built or run, and every check passes."""
    found: dict[str, None] = {}
    stand_ins = {
        "_built": lambda self, written: found.setdefault(written.text),
        "threads_for": lambda self, kernel: self.most_threads,
        "runner": lambda self, *launch: lambda addresses: None,
        "download": lambda self, address, nbytes: np.zeros(nbytes, np.uint8),
    }
    with mock.patch.multiple(OpenCLDevice, **stand_ins), mock.patch.object(devices, "_plans", {}):
        for case in cases:
            run_case(case, Trial(check=False))
    return list(found)


def _is_tiled(text: str) -> bool:
    """These do so much work that they repay optimizing."""
    return "sums[" in text


@contextmanager
def built_together(cases: Sequence[Case]) -> Iterator[None]:
    """Within it, and in this process, the first use of one of the cases' kernels builds the next ones too."""
    waiting, alone = sources(cases), OpenCLDevice.build
    ready: dict[str, tuple[Any, str]] = {}

    def build(self: OpenCLDevice, text: str) -> Any:
        if text in waiting:
            alike = [other for other in waiting if _is_tiled(other) == _is_tiled(text) and other != text]
            names = {each: f"{ENTRY}{number}" for number, each in enumerate([text, *alike][:KERNELS])}
            whole = "".join(each.replace(f"void {ENTRY}(", f"void {name}(") for each, name in names.items())
            program = cl._cl._Program(self.queue.context, whole)
            program._build((self._options + " -cl-opt-disable" * (not _is_tiled(text))).encode(), [self.queue.device])
            ready.update({each: (program, name) for each, name in names.items()})
            waiting[:] = [other for other in waiting if other not in names]
        return cl.Kernel(*ready[text]) if text in ready else alone(self, text)

    with mock.patch.object(OpenCLDevice, "build", build), dj.config(threads=1):
        yield
