"""A kernel that loads and stores each tail length of one type, and the check of which bytes it touched."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.compiler.context import Context
from dnnjit.core.dtypes import ALL, F32, F64, S8, S16, U8, U16, DType
from dnnjit.core.view import View
from dnnjit.jit import llvm
from dnnjit.jit.specs import Spec
from support.arrays import POISON, guarded, poisoned

PITCH = 96  # elements in a row of results: the widest vector has 32, and there are as many on each side of it
VALUES = np.random.default_rng(0).choice([1, 2, 4], 32)  # every type holds them


class Lanes(NamedTuple):
    """What a vector's lanes hold."""

    compute_type: DType
    raw: bool = False

    def __str__(self):
        return f"{self.compute_type}{' bits' * self.raw}"

    def takes(self, dtype):
        if self.compute_type is S16:
            return dtype in (S8, U8)
        return dtype.size <= self.compute_type.size if self.raw else True


LANES = [Lanes(F32), Lanes(F64), Lanes(S16), Lanes(F32, True), Lanes(F64, True)]


@dataclass(frozen=True)
class Tails(Spec):
    """For each count, the elements before the source's guard page go to the middle of a row of the result."""

    compute_type: DType
    raw: bool
    source: Ref
    result: Ref

    def emit(self, v, task, scratch):
        v = replace(v, raw=self.raw)
        for count in range(1, v.lanes + 1):
            value = v.load(self.source.moved(len(VALUES) - count).address, self.source.dtype, count)
            v.store(value, self.result.moved(count - 1, PITCH // 3).address, self.result.dtype, count)


def _check_move(lanes, source_type, result_type):
    source, result = guarded(VALUES.astype(source_type.numpy)), poisoned((32, PITCH), result_type.numpy)
    views = View.dense(source.shape, source_type), View.dense(result.shape, result_type)
    with llvm.LOCK:
        schedule = (context := Context.current()).schedule()
        schedule.launch(Tails(*lanes, *map(Ref.exact, views)), 1, 0)
        linked = context.bind(schedule).link([view.buffer for view in views], {})
    # U16 is a pair of bytes, whose order a big-endian emulator must not change.
    linked.run([x.view(np.uint8) if view.dtype is U16 else x for x, view in zip((source, result), views)])
    want = np.full(result.nbytes, POISON, np.uint8).view(result.dtype).reshape(result.shape)
    for count in range(1, schedule.lanes(lanes.compute_type) + 1):
        want[count - 1, PITCH // 3 :][:count] = source[-count:].astype(np.float64).astype(result.dtype)
    wrong = np.flatnonzero((result.view(np.uint8) != want.view(np.uint8)).any(axis=1)) + 1
    assert not wrong.size, f"{source_type} to {result_type} in lanes of {lanes}: tails of {wrong}"


def check(lanes):
    for dtype in filter(lanes.takes, (*ALL, U16, S16)):
        _check_move(lanes, dtype if lanes.raw else lanes.compute_type, dtype)
        if not lanes.raw and dtype is not lanes.compute_type:
            _check_move(lanes, dtype, lanes.compute_type)
