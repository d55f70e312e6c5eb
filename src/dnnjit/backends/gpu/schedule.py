"""The list of launches that rules append to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dnnjit.backends.gpu.elements import Write, fold, write
from dnnjit.backends.gpu.indexing import ZERO, argument, size
from dnnjit.backends.gpu.kernels import COLUMN, GemmKernel, Launch, MapKernel, Numbering
from dnnjit.core.dtypes import F32, S32, DType
from dnnjit.core.errors import Unimplemented
from dnnjit.core.view import Buffer, View
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import to_integer
from dnnjit.ir.families import Form

Rule = Callable[["Schedule", Any], None]


@dataclass
class Schedule:
    rules: Mapping[type, Rule]
    misaligned: Collection[Buffer] = ()  # those that do not start on a multiple of their elements' size
    splits_k: bool = False  # as the device says
    launches: list[Launch] = field(default_factory=list)

    def add(self, *forms: Form) -> None:
        for form in forms:
            if type(form) not in self.rules:
                raise Unimplemented(f"there is no {type(form).__name__} kernel for devices; use the CPU")
            if any(view.size for view in form.epilogue.outputs):
                self.rules[type(form)](self, form)

    def launch(
        self, name: str, outline: MapKernel | GemmKernel, writes: Sequence[Write], grid: tuple[int, int, int], work: int
    ) -> None:
        if all(grid):
            numbering = Numbering(outline.compute_type, self.misaligned)
            kernel, outputs = numbering.kernel(outline, writes), frozenset(each.place.buffer for each in writes)
            sizes = tuple(each.value for each in numbering.sizes)
            self.launches.append(Launch(kernel, grid, tuple(numbering.buffers), outputs, sizes, name, work))

    def map(
        self,
        name: str,
        compute_type: DType,
        writes: Sequence[Write],
        rows: int,
        columns: int = 1,
        lanes: str = "rows",
        terms: int = 1,
    ) -> None:
        outline = MapKernel(compute_type, (), argument(rows), size(columns), lanes)
        self.launch(name, outline, writes, (1, rows, columns), rows * columns * terms)

    def check(self, count: int, is_wrong: Expr, message: str) -> None:
        """Refuses the call if a condition holds for any COLUMN below `count`. It comes before any output is written."""
        if count:
            verdict = fold("max", COLUMN, ZERO, argument(count), to_integer(is_wrong, 32))
            self.map("check", F32, [write(View.dense((), S32), (), verdict)], 1, lanes="columns")
            self.launches[-1] = replace(self.launches[-1], message=message, work=0)
