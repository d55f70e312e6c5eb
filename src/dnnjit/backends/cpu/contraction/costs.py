"""The cost model of a matrix product: the ways to run it, and the cycles of each."""

from dataclasses import dataclass, replace
from math import prod

from dnnjit.backends.cpu.epilogues import epilogue_cycles
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.view import View, ceil_div
from dnnjit.core.vnni import is_as
from dnnjit.ir.families import Contraction
from dnnjit.machine.target import Target

# Cycles for each element of B that is packed, by how it lies: along its rows, along its columns, or neither.
PACK_ROWS, PACK_COLUMNS, PACK_SCATTERED = 0.2, 0.5, 1.5


@dataclass(frozen=True)
class Method:
    name: str
    cycles: float
    form: Contraction
    dots: bool  # k in the lanes, not B's columns


def rated_methods(schedule: Schedule, form: Contraction) -> list[Method]:
    """Either side may fill the lanes: C transposed is B transposed times A transposed."""
    epilogue, dot = form.epilogue.map(lambda view: view.mT), form.dot and form.dot.transposed
    flipped = replace(form, a=form.b.mT, b=form.a.mT, epilogue=epilogue, dot=dot)
    sides = [(form, ""), (flipped, "_transposed")]
    if is_packable(form.b) and (runs_along_k(form.a) or form.a.shape[-2] < 2 * schedule.lanes(form.compute_type)):
        sides.pop()  # one layout serves every number of rows
    elif schedule.steady and not is_packable(form.a.mT) and form.b.shape[-1] > 1:
        sides.pop()  # rows in the lanes would need a kernel for each remainder
    methods = [Method(f"gemm{suffix}", outer_cycles(schedule, f), f, False) for f, suffix in sides]
    for f, suffix in sides:
        if runs_along_k(f.b.mT) and not is_packable(f.b):
            methods.append(Method(f"gemm_dots{suffix}", _dot_cycles(schedule, f), f, True))
    return methods


def is_packable(b: View) -> bool:
    return b.buffer.constant is not None and b.shape[-1] >= 4  # padding a thinner one would outweigh it


def runs_along_k(a: View) -> bool:
    return a.strides[-1] == a.dtype.size


def needs_copy(target: Target, form: Contraction) -> bool:
    """Whether A is better rewritten first: broadcasts convert slowly, and a stride along k wastes the cache."""
    a = form.a
    scattered = not runs_along_k(a) and abs(a.strides[-1]) * a.shape[-1] > target.caches.l1
    return not is_as(a.dtype, form.compute_type) or (scattered and a.shape[-2] > 1)


def _finish_cycles(form: Contraction) -> float:
    """For each vector of results."""
    crossed = sum(view.strides[-1] not in (0, view.dtype.size) for view in form.epilogue.views if view.shape[-1] > 1)
    return 1 + epilogue_cycles(form.epilogue) + 5 * crossed


def pack_cycles(b: View) -> float:
    if b.strides[-1] == b.dtype.size or b.shape[-1] == 1:
        return PACK_ROWS
    return PACK_COLUMNS if runs_along_k(b.mT) else PACK_SCATTERED


def outer_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), k_size = form.epilogue.shape, form.a.shape[-1]
    vectors = ceil_div(n, schedule.lanes(form.compute_type))
    multiply = k_size * max(m * vectors / 2 * (1.3 if vectors == 1 else 1), 4)
    pack = 0 if is_packable(form.b) else k_size * n * pack_cycles(form.b)
    rearrange = m * k_size * PACK_COLUMNS * needs_copy(schedule.target, form)
    rearrange *= (
        1 if m * k_size * form.compute_type.size < schedule.target.caches.l3 // 4 else 20
    )  # fresh pages, in memory
    return float(prod(batch) * (multiply + pack + rearrange + m * vectors * _finish_cycles(form)))


def _dot_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), k_size, lanes = form.epilogue.shape, form.a.shape[-1], schedule.lanes(form.compute_type)
    multiply = ceil_div(k_size, lanes) * max(m * n * 0.58, ceil_div(m, 3) * 4)
    rearrange = 0 if runs_along_k(form.a) else m * k_size * PACK_COLUMNS + 200
    return float(prod(batch) * (multiply + rearrange + m * (2 * n + ceil_div(n, 4) * _finish_cycles(form))))
