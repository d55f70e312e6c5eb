"""The public function of every operation: each family's `__all__`."""

# ruff: noqa: F403
import dnnjit.ops.post_ops
import dnnjit.ops.recurrent.backward  # noqa: F401 (it makes itself the backward operation of `rnn`)
from dnnjit.ops.attention import *
from dnnjit.ops.base import KINDS, Op
from dnnjit.ops.channel_norms import *
from dnnjit.ops.convolution import *
from dnnjit.ops.elementwise import *
from dnnjit.ops.gated_mlp import *
from dnnjit.ops.grouped_products import *
from dnnjit.ops.indexing import *
from dnnjit.ops.lrn import *
from dnnjit.ops.movement import *
from dnnjit.ops.normalization import *
from dnnjit.ops.padding import *
from dnnjit.ops.pooling import *
from dnnjit.ops.products import *
from dnnjit.ops.quantization import *
from dnnjit.ops.random import *
from dnnjit.ops.recurrent.forward import *
from dnnjit.ops.reduction import *
from dnnjit.ops.resampling import *
from dnnjit.ops.softmax import *
from dnnjit.ops.sums import *
from dnnjit.ops.tensors import *

PUBLIC = {name: value for name, value in globals().items() if hasattr(value, "op")}


def op_named(name: str, fields: dict[str, object]) -> Op:
    """From a pickle, which lacks the fields that were added since."""
    return KINDS[name].of(KINDS[name].defaults | fields)
