"""Which rule takes each form. A back end may put kernels of its own in place of any."""

from dnnjit.backends.gpu.rules import attention, nests, products, windows
from dnnjit.backends.gpu.schedule import Rule
from dnnjit.ir.adjoints import WeightGradient, WindowGather
from dnnjit.ir.attention import Attention, AttentionGradients
from dnnjit.ir.families import Contraction, Nest, Scan, SparseProduct
from dnnjit.ir.indexed import Indexed
from dnnjit.ir.recurrence import Recurrence
from dnnjit.ir.segments import SegmentProduct
from dnnjit.ir.windows import ChannelSums, Convolution, Interpolation, Stencil

RULES: dict[type, Rule] = {
    Nest: nests.nest_rule,
    Scan: nests.scan_rule,
    Indexed: nests.indexed_rule,
    Contraction: products.contraction_rule,
    SegmentProduct: products.segments_rule,
    SparseProduct: products.sparse_rule,
    Recurrence: products.recurrence_rule,
    Convolution: windows.convolution_rule,
    WeightGradient: windows.weight_gradient_rule,
    Stencil: windows.stencil_rule,
    ChannelSums: windows.channel_sums_rule,
    Interpolation: windows.interpolation_rule,
    WindowGather: windows.window_gather_rule,
    Attention: attention.attention_rule,
    AttentionGradients: attention.attention_gradients_rule,
}
