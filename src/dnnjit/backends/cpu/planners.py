"""Which planner takes each form, by its class. Each is imported on first need, to keep `import dnnjit` short."""

from collections.abc import Callable
from importlib import import_module

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.ir.adjoints import WeightGradient, WindowGather
from dnnjit.ir.attention import Attention, AttentionGradients
from dnnjit.ir.batches import BatchReduce
from dnnjit.ir.families import Contraction, Form, Nest, Scan, SparseProduct
from dnnjit.ir.filters import FilterTransform
from dnnjit.ir.indexed import Indexed
from dnnjit.ir.recurrence import Recurrence
from dnnjit.ir.segments import SegmentProduct
from dnnjit.ir.windows import ChannelSums, Convolution, Interpolation, Stencil


def _planner(module: str, name: str) -> Callable[[Schedule, Form], None]:
    return lambda schedule, form: getattr(import_module(f"dnnjit.backends.cpu.{module}"), name)(schedule, form)


PLANNERS: dict[type, Callable[[Schedule, Form], None]] = {
    Nest: _planner("nest.plan", "plan_nest"),
    Scan: _planner("nest.scans", "plan_scan"),
    Contraction: _planner("contraction.plan", "plan_contraction"),
    SparseProduct: _planner("contraction.sparse", "plan_sparse"),
    SegmentProduct: _planner("contraction.segments", "plan_segments"),
    BatchReduce: _planner("contraction.batches", "plan_batch_reduce"),
    Indexed: _planner("indexed", "plan_indexed"),
    AttentionGradients: _planner("attention.gradients", "plan_attention_gradients"),
    Attention: _planner("attention.plan", "plan_attention"),
    Recurrence: _planner("recurrence.plan", "plan_recurrence"),
    Convolution: _planner("windows.plan", "plan_convolution"),
    Stencil: _planner("windows.plan_stencil", "plan_stencil"),
    ChannelSums: _planner("windows.channels", "plan_channel_sums"),
    Interpolation: _planner("windows.interpolation", "plan_interpolation"),
    FilterTransform: _planner("windows.filters", "plan_filter_transform"),
    WeightGradient: _planner("backward.plan", "plan_weight_gradient"),
    WindowGather: _planner("backward.gather", "plan_window_gather"),
}
