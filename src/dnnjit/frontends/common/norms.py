"""Batch norm with fixed statistics, for every front end."""

from typing import Any

from dnnjit.ops.functions import binary, cast, eltwise
from dnnjit.ops.operands import float_precision


def fixed_batch_norm(x: Any, scale: Any, shift: Any, mean: Any, variance: Any, eps: float) -> Any:
    """x * gain + offset, as PyTorch and ONNX Runtime compute it, on traced values.

    The two are found once for each channel, or folded if they are constant. So the epilogue of the convolution
    before has no root and no division.
    """
    real = float_precision(x.view.dtype)

    def by_channel(vector: Any) -> Any:
        wide = vector if vector.view.dtype is real else cast(vector, real)
        return wide.reshape(x.shape[1], *[1] * (x.ndim - 2))

    gain = (1.0 if scale is None else by_channel(scale)) / eltwise(by_channel(variance) + eps, "sqrt")
    offset = (0.0 if shift is None else by_channel(shift)) - by_channel(mean) * gain
    return binary(binary(x, gain, "mul", out_dtype=real), offset, "add", out_dtype=x.view.dtype)
