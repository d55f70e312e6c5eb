"""Which planner takes each form."""

from collections.abc import Callable
from typing import Any

from dnnjit.cpu.contraction.batches import plan_batch_reduce
from dnnjit.cpu.contraction.plan import plan_contraction
from dnnjit.cpu.contraction.sparse import plan_sparse
from dnnjit.cpu.nest.plan import plan_nest
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.windows.interpolation import plan_interpolation
from dnnjit.cpu.windows.plan import plan_convolution
from dnnjit.cpu.windows.plan_stencil import plan_stencil
from dnnjit.forms.batches import BatchReduce
from dnnjit.forms.families import Contraction, Nest, SparseProduct
from dnnjit.forms.windows import Convolution, Interpolation, Stencil

PLANNERS: dict[type, Callable[[Schedule, Any], None]] = {
    Nest: plan_nest,
    Contraction: plan_contraction,
    SparseProduct: plan_sparse,
    BatchReduce: plan_batch_reduce,
    Convolution: plan_convolution,
    Stencil: plan_stencil,
    Interpolation: plan_interpolation,
}
