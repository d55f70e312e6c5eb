"""Drivers: each turns a case into a call of the public interface, with data chosen to expose faults."""

from collections.abc import Callable

from dnnjit.bench.call import Call
from dnnjit.bench.drivers import brgemm, contractions, gradients, movement, pointwise, recurrent, rows, sdpa, stencils
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.drivers.reductions import reduction
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.graphs.driver import graph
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
    "reduction": reduction,
    "reorder": movement.reorder,
    "concat": movement.concat,
    "sum": movement.weighted_sum,
    "shuffle": movement.shuffle,
    "rnn": recurrent.rnn,
    "sdpa": sdpa.sdpa,
    "graph": lambda builder: graph(builder.case),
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
    "conv": gradients.convolution,
    "deconv": gradients.convolution,
    "pool": gradients.pool,
    "resampling": gradients.resample,
    "lrn": gradients.lrn,
    **dict.fromkeys(("lnorm", "bnorm", "gnorm"), gradients.normalization),
}


def build(case: Case, gentle: bool = False) -> Call:
    """The case's call. `gentle` data has no extreme values: it suits timing, and peers that saturate or flush."""
    if case.driver not in DRIVERS:
        raise Unsupported(f"the {case.driver} driver")
    if not case.is_forward and case.driver not in (*BACKWARD, "rnn"):
        raise Unsupported("backward propagation")
    stochastic = {role for role, mode in case["attr-rounding-mode"].items() if mode == "stochastic"}
    if stochastic - {"dst", gradients.stochastic_role(case)}:
        raise Unsupported("stochastic rounding of that argument")
    builder = Builder(case, gentle)
    call = DRIVERS[case.driver](builder)
    return BACKWARD[case.driver](builder, call) if case.driver in BACKWARD and not case.is_forward else call
