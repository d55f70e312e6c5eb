"""Drivers: each turns a case into a call of the public interface, with data chosen to expose faults."""

from collections.abc import Callable
from importlib import import_module

from dnnjit.bench.backward import stochastic_role
from dnnjit.bench.call import Call
from dnnjit.bench.drivers import (
    brgemm,
    contractions,
    gradients,
    image_gradients,
    movement,
    pointwise,
    recurrent,
    reductions,
    rows,
    sdpa,
    stencils,
)
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.syntax.cases import Case

DRIVERS: dict[str, Callable[[Builder], Call]] = {
    "matmul": contractions.matmul,
    "brgemm": brgemm.brgemm,
    "ip": contractions.inner_product,
    "conv": contractions.convolution,
    "deconv": contractions.convolution,
    "eltwise": pointwise.eltwise,
    "binary": pointwise.binary,
    "softmax": rows.softmax,
    "lnorm": rows.layer_norm,
    "pool": stencils.pool,
    "resampling": stencils.resample,
    "lrn": stencils.lrn,
    "bnorm": rows.batch_norm,
    "gnorm": rows.group_norm,
    "prelu": pointwise.prelu,
    "reduction": reductions.reduction,
    "reorder": movement.reorder,
    "concat": movement.concat,
    "sum": movement.weighted_sum,
    "shuffle": movement.shuffle,
    "rnn": recurrent.rnn,
    "sdpa": sdpa.sdpa,
    "graph": lambda builder: import_module("dnnjit.bench.graphs.driver").graph(builder),  # it imports this package
    "zeropad": movement.zero_padding,
}
# Each makes a backward case's call from the forward one.
BACKWARD: dict[str, Callable[[Builder, Call], Call]] = {
    "ip": gradients.inner_product,
    "eltwise": gradients.eltwise,
    "softmax": gradients.softmax,
    "prelu": gradients.prelu,
    "shuffle": gradients.shuffle,
    "sdpa": sdpa.backward,
    "conv": image_gradients.convolution,
    "deconv": image_gradients.convolution,
    "pool": image_gradients.pool,
    "resampling": image_gradients.resample,
    "lrn": image_gradients.lrn,
    **dict.fromkeys(("lnorm", "bnorm", "gnorm"), gradients.normalization),
}


def build(case: Case, gentle: bool = False) -> Call:
    """The case's call. `gentle` data has no extreme values: it suits timing, and peers that saturate or flush."""
    lacking = {
        f"the {case.driver} driver": case.driver not in DRIVERS,
        "backward propagation": not case.is_forward and case.driver not in (*BACKWARD, "rnn"),
        "stochastic rounding of that argument": not {"dst", stochastic_role(case)}.issuperset(
            role for role, mode in case["attr-rounding-mode"].items() if mode == "stochastic"
        ),
    }
    for feature, wanted in lacking.items():
        if wanted:
            raise Unsupported(feature)
    builder = Builder(case, gentle)
    call = DRIVERS[case.driver](builder)
    return BACKWARD[case.driver](builder, call) if case.driver in BACKWARD and not case.is_forward else call
