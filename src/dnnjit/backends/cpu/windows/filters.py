"""Winograd's transform of the weights, in one pass. Weights that are not packed go through it on every call."""

from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.contraction.tile import lane_counts
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.backends.cpu.windows.locality import FilterLimits
from dnnjit.backends.cpu.windows.toom_cook import Matrix
from dnnjit.backends.cpu.windows.winograd import transform_axes
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.ir.filters import FilterTransform
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import I16, Int, Value

POINT_CYCLES, PACK_CYCLES, LIMITS_CYCLES = 2.5, 5, 3  # for a vector: to transform it, to pack it, and to measure it
STACK_BYTES = 12 << 10  # the most stack for the half-transformed rows that are taken together


@dataclass(frozen=True, kw_only=True)
class TransformFilters(Spec):
    """Several rows of a panel go together, so that each point's results are written as a run of whole lines."""

    compute_type: DType
    w: Ref
    plain: Ref
    transformed: Ref
    matrices: tuple[Matrix, ...]
    width: int
    panels: Run
    height: int
    k_size: Int
    units: Int  # runs of rows, in all panels of all groups
    tasks: Int
    is_integer: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, taps = v.k, [len(matrix[0]) for matrix in self.matrices]
        for unit in k.loop(*share(task, self.tasks, self.units)):
            group, panel, run = k.digits(unit, [0, self.panels.total, ceil_div(self.k_size, self.height)])
            top = run * self.height
            rows = k.min(self.height, self.k_size - top)
            w = self.w.at(group).moved(top, panel * self.width)
            plain, transformed = (ref.at(group, panel).moved(top, 0) for ref in (self.plain, self.transformed))
            for _, columns in self.panels.each(k, self.width, panel, panel + 1):
                for row, *tap in k.grid([rows, *taps[:-1]]):
                    for last in k.loop(taps[-1], unroll=3):
                        self._copy(v, w.at(*tap, last, row), plain.at(*tap, last, row), columns)
            size, each = v.target.vector_bytes, self.width // v.lanes
            source, result = (
                Ref(ref.address, v.compute_type, (*ref.strides[:-2], size)) for ref in (plain, transformed)
            )
            integer = I16 if self.is_integer else None
            transform_axes(v, self.matrices, [*taps, self.height * each], source, result, rows * each, integer)

    def _copy(self, v: Vectors, w: Ref, plain: Ref, columns: int) -> None:
        counts = lane_counts(v, columns)
        for j in range(self.width // v.lanes):
            address = w.moved(j * v.lanes).address
            value = v.load(address, w.dtype, counts[j], w.strides[-1]) if j < len(counts) else v.constant(0)
            v.store(value, plain.moved(j * v.lanes).address)


def plan_filter_transform(schedule: Schedule, form: FilterTransform) -> None:
    transformed = form.epilogue.outputs[0]
    groups, panels, *points, k_size, width = transformed.shape
    halfway = prod(points[:-1]) * form.w.shape[-3] * width * form.compute_type.size
    height = max(1, min(k_size, STACK_BYTES // halfway))
    units = groups * panels * ceil_div(k_size, height)
    cycles = (transformed.size * POINT_CYCLES + form.plain.size * PACK_CYCLES) / schedule.lanes(form.compute_type)
    tasks = schedule.tasks(cycles, units)
    spec = TransformFilters(
        compute_type=form.compute_type,
        w=Ref.of(form.w, 1),
        plain=Ref.exact(form.plain),
        transformed=Ref.exact(transformed),
        matrices=form.matrices,
        width=width,
        panels=Run.of(form.w.shape[-1], width),
        height=height,
        k_size=runtime(k_size),
        units=runtime(units),
        tasks=runtime(tasks),
        is_integer=not form.error,
    )
    schedule.launch(spec, tasks, cycles, name="transform_filters")
    if form.error:
        _plan_limits(schedule, form)


def _plan_limits(schedule: Schedule, form: FilterTransform) -> None:
    groups, panels, *taps, k_size, width = form.plain.shape
    plain = form.plain.merge(2, 2 + len(taps))
    assert plain is not None
    cycles = LIMITS_CYCLES * form.plain.size / schedule.lanes(form.compute_type)
    tasks = schedule.tasks(cycles, groups * panels)
    spec = FilterLimits(
        compute_type=form.compute_type,
        plain=Ref.exact(plain),
        limits=Ref.exact(form.limits),
        taps=prod(taps),
        width=width,
        k_size=runtime(k_size),
        panels=runtime(panels),
        units=runtime(groups * panels),
        tasks=runtime(tasks),
        error=form.error,
    )
    schedule.launch(spec, tasks, cycles)
