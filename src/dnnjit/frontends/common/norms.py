"""Batch norm with given statistics, for every front end."""

from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import binary, cast, eltwise
from dnnjit.ops.operands import float_precision


def fixed_batch_norm(
    x: Tracer, scale: Tracer | None, shift: Tracer | None, mean: Tracer, variance: Tracer, eps: float
) -> Tracer:
    """x * gain + offset, as PyTorch and ONNX Runtime compute it, on traced values.

    Gain and offset are computed once for each channel, or folded if they are constant, so the epilogue of the
    preceding convolution has no square root and no division.
    """
    compute_type = float_precision(x.view.dtype)

    def by_channel(vector: Tracer) -> Tracer:
        wide = vector if vector.view.dtype is compute_type else cast(vector, compute_type)
        return wide.reshape(x.shape[1], *[1] * (x.ndim - 2))

    gain = (1.0 if scale is None else by_channel(scale)) / eltwise(by_channel(variance) + eps, "sqrt")
    offset = (0.0 if shift is None else by_channel(shift)) - by_channel(mean) * gain
    return binary(binary(x, gain, "mul", out_dtype=compute_type), offset, "add", out_dtype=x.view.dtype)
