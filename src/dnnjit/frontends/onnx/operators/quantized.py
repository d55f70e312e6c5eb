"""Quantized operators. Products and convolutions take what was dequantized as it is, and so sum integers exactly."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import S32, as_dtype
from dnnjit.expr.node import X
from dnnjit.expr.primitives import select
from dnnjit.frontends.onnx.conversions import saturated
from dnnjit.frontends.onnx.model import element_type
from dnnjit.frontends.onnx.operators import images, products
from dnnjit.frontends.onnx.rules import RULES, Call, Only, Value, along, as_type, constant, rule
from dnnjit.ops.options import as_axis


def _placed(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point with the rank of `x`, or with none. A vector runs along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim == 1:
        return along(parameter, axis, x.ndim)
    return parameter.reshape(*[1] * (x.ndim - parameter.ndim), *parameter.shape)


def _is_zero(node: Call, zero_point: Value) -> bool:
    known = node.known(zero_point)
    return zero_point is None or (known is not None and not known.astype(np.float32).any())


def _quantized(node: Call, x: Value, scale: Value, zero_point: Value, axis: int = 1, block: int = 0) -> dj.Quantized:
    """A `scale` of None is 1."""
    zero = None if _is_zero(node, zero_point) else _placed(zero_point, x, axis)
    group = (
        tuple(block if a == as_axis(axis, x.ndim) else 1 for a in range(x.ndim)) if block and scale.size != 1 else None
    )
    return dj.Quantized(x, 1.0 if scale is None else _placed(scale, x, axis), zero, group=group)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    node: Call,
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return node.dequantized(_quantized(node, x, scale, zero_point, axis, block_size), dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    node: Call,
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    """ONNX rounds before it adds the zero point, which decides ties."""

    def spread(parameter: Value) -> Value:
        if not block_size or parameter.size == 1:
            return _placed(parameter, x, axis)
        return dj.gather(parameter, dj.arange(x.shape[axis]) // block_size, axis)

    dtype = element_type(output_dtype) if output_dtype else np.uint8 if zero_point is None else zero_point.dtype
    y = dj.binary(x, spread(scale), "div", out_dtype="f32")
    if not _is_zero(node, zero_point):
        y = (y if as_dtype(dtype).is_float else np.rint(y)) + spread(zero_point)
    if as_dtype(dtype).kind == "signed":  # ONNX Runtime gives a NaN the least code, where a store gives it 0
        least = as_dtype(dtype).limits[0]
        y = dj.eltwise(y, select(least < X, X, least))
    return dj.reorder(saturated(y, dtype, saturate), out_dtype=dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(node: Call, x: Value) -> tuple[Value, ...]:
    q = dj.quantize(x, "u8")
    return q.values, q.scale.reshape(()), q.zero_point.reshape(())


@rule("MatMulInteger")
def integer_matmul(
    node: Call, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None, *, out_dtype: Any = S32
) -> Value:
    return dj.matmul(_quantized(node, a, None, a_zero, -2), _quantized(node, b, None, b_zero, -1), out_dtype=out_dtype)


@rule("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    node: Call,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
) -> Value:
    factors = _quantized(node, a, a_scale, a_zero, -2), _quantized(node, b, b_scale, b_zero, -1)
    return dj.matmul(*factors, bias, out_dtype=a_scale.dtype)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: Call, x: Value, b: Value, b_scale: Value, b_zero: Value = None, bias: Value = None) -> Value:
    return dj.matmul(dj.quantize(x, "u8"), _quantized(node, b, b_scale, b_zero, -1), bias, out_dtype=x.dtype)


@rule("ConvInteger")
def integer_conv(
    node: Call,
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    out_dtype: Any = S32,
    **attributes: Any,
) -> Value:
    factors = _quantized(node, x, None, x_zero), _quantized(node, w, None, w_zero, 0)
    return images.convolved(*factors, None, out_dtype, **attributes)


def _real(node: Call, x: Value, scale: Value, zero_point: Value, axis: int = 1) -> Value:
    return node.dequantized(_quantized(node, x, scale, zero_point, axis), "f32")


def _requantized(node: Call, y: Value, scale: Value, zero_point: Value, like: Value) -> Value:
    return quantize(node, y, scale, constant(0, like.dtype) if zero_point is None else zero_point)


@rule("QLinearMatMul")
def linear_matmul(
    node: Call,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    y = products.matmul(node, _real(node, a, a_scale, a_zero, -2), _real(node, b, b_scale, b_zero, -1))
    return quantize(node, y, scale, zero, axis=-2)


@rule("QLinearConv")
def linear_conv(
    node: Call,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value = None,
    **attributes: Any,
) -> Value:
    shift = None if bias is None else as_type(bias, np.float32) * (x_scale * w_scale)
    y = images.conv(node, _real(node, x, x_scale, x_zero), _real(node, w, w_scale, w_zero, 0), shift, **attributes)
    return quantize(node, y, scale, zero)


@rule("com.microsoft.QGemm")
def linear_gemm(
    node: Call,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    scale: Value = None,
    zero: Value = None,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
) -> Value:
    factors = _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero, 0 if transb else 1)
    shift = None if c is None else as_type(c, np.float32) * (a_scale * b_scale)
    y = products.gemm(node, *factors, shift, alpha=alpha, beta=alpha, transa=transa, transb=transb)
    return y if scale is None else _requantized(node, y, scale, zero, a)


def _linear_unary(operator: str) -> Callable[..., Value]:
    def apply(
        node: Call,
        x: Value,
        x_scale: Value,
        x_zero: Value,
        scale: Value,
        zero: Value = None,
        *,
        channels_last: Annotated[int, Only(0)] = 0,
        opset: int = 13,
        **attributes: Any,
    ) -> Value:
        attributes = {"axis": -1} | attributes if operator == "Softmax" else attributes
        real = _real(node, x, x_scale, x_zero)
        if operator == "AveragePool" and attributes.pop("count_include_pad", 0):
            y = images.whole_window_means(real, attributes.pop("ceil_mode", 0), images.Window(**attributes))
        else:
            y = RULES[operator].function(node.at_opset(opset), real, **attributes)
        return _requantized(node, y, scale, zero, x)

    return apply


def _linear_binary(algorithm: str) -> Callable[..., Value]:
    def apply(
        node: Call,
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        scale: Value,
        zero: Value = None,
    ) -> Value:
        y = dj.binary(_real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero), algorithm)
        return _requantized(node, y, scale, zero, a)

    return apply


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    rule(f"com.microsoft.QLinear{_name}")(_linear_unary(_name))
for _name in ("Add", "Mul"):
    rule(f"com.microsoft.QLinear{_name}")(_linear_binary(_name.lower()))


@rule("com.microsoft.QLinearConcat")
def linear_concat(node: Call, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [quantize(node, _real(node, *triples[i : i + 3]), scale, zero) for i in range(0, len(triples), 3)]
    return dj.concat(parts, axis)


@rule("com.microsoft.QLinearWhere")
def linear_where(
    node: Call,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    y = dj.select(condition, _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero))
    return quantize(node, y, scale, zero)
