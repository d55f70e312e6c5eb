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
ONE_VECTOR_SLOWDOWN = 1.3  # A tile that is one vector wide has a broadcast for every FMA.
DOTS_SLOWDOWN = 1.16  # A tile of dot products loads whole vectors of both operands.
DOTS_ROWS = 3  # The height of that tile.
DOTS_REDUCE_CYCLES = 2  # For each dot product: the sum across its lanes.
DOTS_PER_STORE = 4  # So many dot products share one pass of the epilogue.
TRANSPOSED_OPERAND_CYCLES = 5  # For each vector of an epilogue's operand that is not contiguous along N.
LAUNCH_CYCLES = 200  # Of one more kernel in a program.
FRESH_PAGES_SLOWDOWN = 20  # Of a copy that outgrows the caches, and so touches new pages of memory.


@dataclass(frozen=True)
class Method:
    name: str
    cycles: float
    form: Contraction
    dots: bool  # whether the lanes hold K, and not B's columns


def rated_methods(schedule: Schedule, form: Contraction) -> list[Method]:
    """Each way to run the product, with its cycles. Either operand may fill the lanes, since C' = B' A'."""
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
    # Padding a narrower B to a panel would cost more than packing saves.
    return b.buffer.constant is not None and b.shape[-1] >= 4


def runs_along_k(a: View) -> bool:
    return a.strides[-1] == a.dtype.size


def needs_copy(target: Target, form: Contraction) -> bool:
    """Whether A should be copied first: broadcasts convert slowly, and a stride along K wastes the cache."""
    a = form.a
    scattered = not runs_along_k(a) and abs(a.strides[-1]) * a.shape[-1] > target.model.l1.size
    return not is_as(a.dtype, form.compute_type) or (scattered and a.shape[-2] > 1)


def _finish_cycles(schedule: Schedule, form: Contraction) -> float:
    """The epilogue's cycles for each vector of results."""
    crossed = sum(view.strides[-1] not in (0, view.dtype.size) for view in form.epilogue.views if view.shape[-1] > 1)
    return 1 + epilogue_cycles(schedule.model, form.epilogue) + TRANSPOSED_OPERAND_CYCLES * crossed


def pack_cycles(b: View) -> float:
    if b.strides[-1] == b.dtype.size or b.shape[-1] == 1:
        return PACK_ROWS
    return PACK_COLUMNS if runs_along_k(b.mT) else PACK_SCATTERED


def outer_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), k_size = form.epilogue.shape, form.a.shape[-1]
    vectors, model = ceil_div(n, schedule.lanes(form.compute_type)), schedule.model
    step = m * vectors * model.fma_cycles * (ONE_VECTOR_SLOWDOWN if vectors == 1 else 1)
    multiply = k_size * max(step, model.fma_latency)
    pack = 0 if is_packable(form.b) else k_size * n * pack_cycles(form.b)
    rearrange = m * k_size * PACK_COLUMNS * needs_copy(schedule.target, form)
    rearrange *= 1 if m * k_size * form.compute_type.size < model.l3.size // 4 else FRESH_PAGES_SLOWDOWN
    return float(prod(batch) * (multiply + pack + rearrange + m * vectors * _finish_cycles(schedule, form)))


def _dot_cycles(schedule: Schedule, form: Contraction) -> float:
    (*batch, m, n), k_size, lanes = form.epilogue.shape, form.a.shape[-1], schedule.lanes(form.compute_type)
    step = m * n * (DOTS_SLOWDOWN * schedule.model.fma_cycles)
    multiply = ceil_div(k_size, lanes) * max(step, ceil_div(m, DOTS_ROWS) * schedule.model.fma_latency)
    rearrange = 0 if runs_along_k(form.a) else m * k_size * PACK_COLUMNS + LAUNCH_CYCLES
    finish = DOTS_REDUCE_CYCLES * n + ceil_div(n, DOTS_PER_STORE) * _finish_cycles(schedule, form)
    return float(prod(batch) * (multiply + rearrange + m * finish))
