"""Quantized operators. Products and convolutions take what was dequantized as it is, and so sum integers exactly."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import S32, as_dtype
from dnnjit.expr.node import X
from dnnjit.expr.primitives import select
from dnnjit.frontends.common.indexing import along
from dnnjit.frontends.common.types import Maybe
from dnnjit.frontends.onnx.conversions import saturated
from dnnjit.frontends.onnx.model import element_type
from dnnjit.frontends.onnx.operators import images, products
from dnnjit.frontends.onnx.rules import RULES, NodeInfo, Only, as_type, constant, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import DTypeLike
from dnnjit.ops.options import as_axis


def _placed(parameter: Tracer, x: Tracer, axis: int) -> Tracer:
    """A scale or zero point with the rank of `x`, or with none. A vector runs along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim == 1:
        return along(parameter, axis, x.ndim)
    return parameter.reshape(*[1] * (x.ndim - parameter.ndim), *parameter.shape)


def _offset(node: NodeInfo, zero_point: Maybe) -> Maybe:
    """The zero point, or None if it is known to be all zeros."""
    known = node.known(zero_point)
    return zero_point if known is None or known.astype(np.float32).any() else None


def _quantized(
    node: NodeInfo, x: Tracer, scale: Maybe, zero_point: Maybe, axis: int = 1, block: int = 0
) -> dj.Quantized:
    """A `scale` of None is 1."""
    zero = None if (offset := _offset(node, zero_point)) is None else _placed(offset, x, axis)
    is_grouped = block and scale is not None and scale.size != 1
    group = tuple(block if a == as_axis(axis, x.ndim) else 1 for a in range(x.ndim)) if is_grouped else None
    return dj.Quantized(x, 1.0 if scale is None else _placed(scale, x, axis), zero, group=group)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    node: NodeInfo, x: Tracer, scale: Tracer, zero_point: Maybe = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Tracer:  # fmt: skip
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return node.dequantized(_quantized(node, x, scale, zero_point, axis, block_size), dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    node: NodeInfo, x: Tracer, scale: Tracer, zero_point: Maybe = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tracer:  # fmt: skip
    """ONNX rounds before it adds the zero point, which decides ties."""

    def spread(parameter: Tracer) -> Tracer:
        if not block_size or parameter.size == 1:
            return _placed(parameter, x, axis)
        return dj.gather(parameter, dj.arange(x.shape[axis]) // block_size, axis)

    dtype = element_type(output_dtype) if output_dtype else np.uint8 if zero_point is None else zero_point.dtype
    y = dj.binary(x, spread(scale), "div", out_dtype="f32")
    if (offset := _offset(node, zero_point)) is not None:
        y = (y if as_dtype(dtype).is_float else np.rint(y)) + spread(offset)
    if as_dtype(dtype).kind == "signed":  # ONNX Runtime gives a NaN the least code, where a store gives it 0
        least = as_dtype(dtype).limits[0]
        y = dj.eltwise(y, select(least < X, X, least))
    return dj.reorder(saturated(y, dtype, saturate), out_dtype=dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(node: NodeInfo, x: Tracer) -> tuple[Tracer, ...]:
    q = dj.quantize(x, "u8")
    return q.values, q.scale.reshape(()), q.zero_point.reshape(())


@rule("MatMulInteger")
def integer_matmul(
    node: NodeInfo, a: Tracer, b: Tracer, a_zero: Maybe = None, b_zero: Maybe = None, *, out_dtype: DTypeLike = S32
) -> Tracer:
    return dj.matmul(_quantized(node, a, None, a_zero, -2), _quantized(node, b, None, b_zero, -1), out_dtype=out_dtype)


@rule("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    node: NodeInfo, a: Tracer, b: Tracer, a_scale: Tracer, b_scale: Tracer, a_zero: Maybe = None, b_zero: Maybe = None,
    bias: Maybe = None,
) -> Tracer:  # fmt: skip
    factors = _quantized(node, a, a_scale, a_zero, -2), _quantized(node, b, b_scale, b_zero, -1)
    return dj.matmul(*factors, bias, out_dtype=a_scale.dtype)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: NodeInfo, x: Tracer, b: Tracer, b_scale: Tracer, b_zero: Maybe = None, bias: Maybe = None
) -> Tracer:
    return dj.matmul(dj.quantize(x, "u8"), _quantized(node, b, b_scale, b_zero, -1), bias, out_dtype=x.dtype)


@rule("ConvInteger")
def integer_conv(
    node: NodeInfo, x: Tracer, w: Tracer, x_zero: Maybe = None, w_zero: Maybe = None,
    *, out_dtype: DTypeLike = S32, **attributes: Any,
) -> Tracer:  # fmt: skip
    factors = _quantized(node, x, None, x_zero), _quantized(node, w, None, w_zero, 0)
    return images.convolved(*factors, None, out_dtype, **attributes)


def _dequantized(node: NodeInfo, x: Tracer, scale: Tracer, zero_point: Maybe, axis: int = 1) -> Tracer:
    return node.dequantized(_quantized(node, x, scale, zero_point, axis), "f32")


def _requantized(node: NodeInfo, y: Tracer, scale: Tracer, zero_point: Maybe, like: Tracer) -> Tracer:
    return quantize(node, y, scale, constant(0, like.dtype) if zero_point is None else zero_point)


@rule("QLinearMatMul")
def linear_matmul(
    node: NodeInfo, a: Tracer, a_scale: Tracer, a_zero: Tracer, b: Tracer, b_scale: Tracer, b_zero: Tracer,
    scale: Tracer, zero: Tracer,
) -> Tracer:  # fmt: skip
    y = products.matmul(node, _dequantized(node, a, a_scale, a_zero, -2), _dequantized(node, b, b_scale, b_zero, -1))
    return quantize(node, y, scale, zero, axis=-2)


@rule("QLinearConv")
def linear_conv(
    node: NodeInfo, x: Tracer, x_scale: Tracer, x_zero: Tracer, w: Tracer, w_scale: Tracer, w_zero: Tracer,
    scale: Tracer, zero: Tracer, bias: Maybe = None, **attributes: Any,
) -> Tracer:  # fmt: skip
    shift = None if bias is None else as_type(bias, np.float32) * (x_scale * w_scale)
    y = images.conv(
        node, _dequantized(node, x, x_scale, x_zero), _dequantized(node, w, w_scale, w_zero, 0), shift, **attributes
    )
    return quantize(node, y, scale, zero)


@rule("com.microsoft.QGemm")
def linear_gemm(
    node: NodeInfo, a: Tracer, a_scale: Tracer, a_zero: Tracer, b: Tracer, b_scale: Tracer, b_zero: Tracer,
    c: Maybe = None, scale: Maybe = None, zero: Maybe = None,
    *, alpha: float = 1.0, transa: int = 0, transb: int = 0,
) -> Tracer:  # fmt: skip
    factors = _dequantized(node, a, a_scale, a_zero), _dequantized(node, b, b_scale, b_zero, 0 if transb else 1)
    shift = None if c is None else as_type(c, np.float32) * (a_scale * b_scale)
    y = products.gemm(node, *factors, shift, alpha=alpha, beta=alpha, transa=transa, transb=transb)
    return y if scale is None else _requantized(node, y, scale, zero, a)


def _linear_unary(operator: str) -> Callable[..., Tracer]:
    def apply(
        node: NodeInfo, x: Tracer, x_scale: Tracer, x_zero: Tracer, scale: Tracer, zero: Maybe = None,
        *, channels_last: Annotated[int, Only(0)] = 0, opset: int = 13, **attributes: Any,
    ) -> Tracer:  # fmt: skip
        attributes = {"axis": -1} | attributes if operator == "Softmax" else attributes
        source = _dequantized(node, x, x_scale, x_zero)
        if operator == "AveragePool" and attributes.pop("count_include_pad", 0):
            y = images.whole_window_means(source, attributes.pop("ceil_mode", 0), images.WindowAttributes(**attributes))
        else:
            y = RULES[operator].function(node.at_opset(opset), source, **attributes)
        return _requantized(node, y, scale, zero, x)

    return apply


def _linear_binary(algorithm: str) -> Callable[..., Tracer]:
    def apply(
        node: NodeInfo, a: Tracer, a_scale: Tracer, a_zero: Tracer, b: Tracer, b_scale: Tracer, b_zero: Tracer,
        scale: Tracer, zero: Maybe = None,
    ) -> Tracer:  # fmt: skip
        y = dj.binary(_dequantized(node, a, a_scale, a_zero), _dequantized(node, b, b_scale, b_zero), algorithm)
        return _requantized(node, y, scale, zero, a)

    return apply


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    rule(f"com.microsoft.QLinear{_name}")(_linear_unary(_name))
for _name in ("Add", "Mul"):
    rule(f"com.microsoft.QLinear{_name}")(_linear_binary(_name.lower()))


@rule("com.microsoft.QLinearConcat")
def linear_concat(node: NodeInfo, scale: Tracer, zero: Tracer, *triples: Any, axis: int) -> Tracer:
    parts = [quantize(node, _dequantized(node, *triples[i : i + 3]), scale, zero) for i in range(0, len(triples), 3)]
    return dj.concat(parts, axis)


@rule("com.microsoft.QLinearWhere")
def linear_where(
    node: NodeInfo, condition: Tracer, a: Tracer, a_scale: Tracer, a_zero: Tracer, b: Tracer, b_scale: Tracer,
    b_zero: Tracer, scale: Tracer, zero: Tracer,
) -> Tracer:  # fmt: skip
    y = dj.select(condition, _dequantized(node, a, a_scale, a_zero), _dequantized(node, b, b_scale, b_zero))
    return quantize(node, y, scale, zero)
