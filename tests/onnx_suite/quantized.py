"""Cases of the quantized operators."""

import numpy as np

from onnx_suite.cases import BOOL, EXACT, F16, F32, S8, S32, U8, code, generator, is_float
from onnx_suite.images import convolution_shapes, crops, window
from onnx_suite.reductions import factor_shapes

LEAST_DEPTH = 1  # for a sum of no terms, ONNX Runtime gives whatever its memory held
REQUANTIZED = {"requantized": True, "magnitude": 16}


def _codes(d, shape, dtype):
    return d.integers(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


def _scales(d, shape=(), size=0.05):
    return np.asarray(d.numpy.uniform(size / 2, size, shape), F32)


def _quantized(d, shape, dtype, parameters=(), size=0.05):
    """Values, their scale and their zero point."""
    return _codes(d, shape, dtype), _scales(d, parameters, size), _codes(d, parameters, dtype)


def _parameters(d, shape):
    """The shape of a scale for the whole tensor, an axis or blocks, and the attributes that say so."""
    if not shape or not d.has("axis") or d.flag(0.3):
        return d.pick((), (1,)), {}
    axis, block = d.axis(len(shape)), d.pick(1, 2, 4) if d.has("block_size") and d.flag() else None
    blocked = tuple(-(-n // block) if a == axis % len(shape) else n for a, n in enumerate(shape)) if block else None
    return blocked or (shape[axis],), {"axis": axis, "block_size": block}


@generator("QuantizeLinear", "ms.QuantizeLinear")
def quantize(d):
    x, dtype = d.tensor(d.shape(), d.dtype(among=[F32, F16])), d.dtype(2)
    shape, attributes = _parameters(d, x.shape)
    scale = d.pick(_scales(d, shape), 2.0 ** d.integers(shape, -2, 1)).astype(x.dtype)
    zero = np.zeros(shape, dtype) if is_float(dtype) else d.tensor(shape, dtype)
    zero, named = d.pick((zero, None), (zero, None), (None, code(dtype)))
    judged = {"magnitude": 0, "disputed": d.has_edges}  # the reference overflows before it saturates
    return d.node(x, scale, zero, output_dtype=named, saturate=d.maybe(0, 1), judged=judged, **attributes)


@generator("DequantizeLinear", "ms.DequantizeLinear")
def dequantize(d):
    x = d.tensor(d.shape(), d.dtype())
    shape, attributes = _parameters(d, x.shape)
    scale = _scales(d, shape).astype(d.dtype(1))
    zero = np.zeros(shape, x.dtype) if is_float(x.dtype) or x.dtype == S32 else d.tensor(shape, x.dtype)
    return d.node(
        x, scale, d.maybe(zero), output_dtype=d.maybe(code(scale.dtype)), judged={"magnitude": 1e-30}, **attributes
    )


@generator("DynamicQuantizeLinear")
def dynamic_quantize(d):
    x = d.pick(d.reals(*(shape := d.shape())), d.integers(shape, -d.pick(0, 5), d.pick(0, 5, 250), F32))
    return d.node(x, outputs="y,scale,zero", judged=EXACT)


def _factors(d):
    """A for the whole tensor, and B for that or for each column."""
    (a, b), types = factor_shapes(d, LEAST_DEPTH), d.pick((U8, U8), (U8, S8), (S8, S8), (S8, U8))
    return _quantized(d, a, types[0]), _quantized(d, b, types[1], b[-1:] if len(b) == 2 and d.flag() else ())


@generator("MatMulInteger")
def integer_matmul(d):
    (a, _, a_zero), (b, _, b_zero) = _factors(d)
    return d.node(a, b, d.maybe(a_zero), d.maybe(b_zero))


@generator("ms.MatMulIntegerToFloat", "ms.DynamicQuantizeMatMul")
def scaled_matmul(d):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = _factors(d)
    options = {"a_scale": a_scale, "b_scale": b_scale, "a_zero_point": d.maybe(a_zero), "b_zero_point": d.maybe(b_zero)}
    bias = d.maybe(d.reals(b.shape[-1])) if b.ndim > 1 else None
    return d.node(
        d.reals(*a.shape) if "Dynamic" in d.operator else a, b, bias=bias, judged={"magnitude": 16}, **options
    )


@generator("QLinearMatMul")
def linear_matmul(d):
    a, b = _factors(d)
    return d.node(*a, *b, *_quantized(d, (), a[0].dtype, size=1)[1:], judged=REQUANTIZED)


@generator("ms.QGemm")
def linear_gemm(d):
    (rows, depth, columns), types = d.shape(3, 3), d.pick((U8, U8), (U8, S8), (S8, S8))
    depth, flags = max(depth, LEAST_DEPTH), {"transA": d.maybe(0, 1), "transB": d.maybe(0, 1)}
    a = _quantized(d, (depth, rows) if flags["transA"] else (rows, depth), types[0])
    b = _quantized(d, (columns, depth) if flags["transB"] else (depth, columns), types[1], d.pick((), (columns,)))
    c, result = d.maybe(d.integers(d.within((rows, columns)), -999, 999, S32)), _quantized(d, (), types[0], size=1)[1:]
    return d.node(*a, *b, c, *d.pick(result, ()), alpha=d.maybe(0.5), judged=REQUANTIZED, **flags)


@generator("ConvInteger", "QLinearConv")
def convolution(d):
    (image, filters, attributes), types = convolution_shapes(d), d.pick((U8, U8), (U8, S8), (S8, S8))
    x, (w, w_scale, w_zero) = _quantized(d, image, types[0]), _quantized(d, filters, types[1])
    if d.operator == "ConvInteger":
        return d.node(x[0], w, d.maybe(x[2]), d.maybe(w_zero), judged={"disputed": crops(attributes)}, **attributes)
    if d.flag():
        w_scale, w_zero = _scales(d, filters[:1]), np.full(filters[:1], w_zero)
    result, bias = _quantized(d, (), types[0], size=2)[1:], d.maybe(d.integers(filters[:1], -9999, 9999, S32))
    is_misplaced = w_scale.ndim > 0 and w.ndim != 4  # the reference lays these scales out for 2D
    judged = REQUANTIZED | {"disputed": is_misplaced or crops(attributes)}
    return d.node(*x, w, w_scale, w_zero, *result, bias, judged=judged, **attributes)


@generator("ms.MatMulNBits")
def narrow_matmul(d):
    bits, block, depth, columns = d.pick(2, 4, 4, 8), d.pick(16, 32, 64), d.pick(16, 40, 64, 100), d.pick(1, 5, 17)
    blocks, dtype = -(-depth // block), d.dtype(among=[F32, F16])
    w, scales = _codes(d, (columns, blocks, block * bits // 8), U8), _scales(d, (columns, blocks), 2.0**-bits)
    zeros = d.maybe(_codes(d, (columns, -(-blocks * bits // 8)), U8), d.integers(scales.shape, 0, 3, dtype))
    x, bias = d.terms((*d.shape(0, 2), depth), dtype), d.maybe(d.reals(columns, dtype=dtype))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": d.maybe(0, 1)}
    case = d.node(x, w, scales.astype(dtype), zeros, None, bias, judged={"magnitude": 8}, **sizes)
    case.fed -= {"x1", "x2", "x3"} if d.flag(0.95) else set()
    return case


def _optional(d, values, scale, zero):
    return values, scale, zero if d.flag(0.95) else None


@generator("ms.QLinearAdd", "ms.QLinearMul")
def linear_binary(d):
    shape, dtype = d.shape(), d.pick(S8, U8)
    a, b = (_optional(d, *_quantized(d, d.within(shape), dtype)) for _ in range(2))
    return d.node(*a, *b, *_optional(d, *_quantized(d, (), dtype, size=0.2))[1:], judged=REQUANTIZED)


@generator("ms.QLinearSigmoid", "ms.QLinearLeakyRelu")
def linear_function(d):
    dtype = d.pick(S8, U8)
    x, y = _optional(d, *_quantized(d, d.shape(), dtype)), _optional(d, *_quantized(d, (), dtype, size=0.01))
    return d.node(*x, *y[1:], alpha=d.maybe(0.2), judged=REQUANTIZED)


@generator("ms.QLinearSoftmax")
def linear_softmax(d):
    x = _quantized(d, d.shape(2), dtype := d.pick(S8, U8))
    result = np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype)
    return d.node(*x, *result, axis=d.maybe(d.axis(x[0].ndim)), opset=d.pick(11, 13), judged=REQUANTIZED)


@generator("ms.QLinearAveragePool", "ms.QLinearGlobalAveragePool")
def linear_pooling(d):
    (image, attributes), dtype = window(d, d.pick(1, 2, 2, 3), is_pooling=True), d.pick(S8, U8)
    attributes |= {"ceil_mode": d.maybe(0, 1), "count_include_pad": d.maybe(0, 1), "channels_last": int(d.flag(0.05))}
    x = _quantized(d, (d.size(), d.pick(1, 3, 17), *image), dtype)
    return d.node(*x, *_quantized(d, (), dtype, size=0.1)[1:], judged=REQUANTIZED, **attributes)


@generator("ms.QLinearConcat")
def linear_concat(d):
    shape, dtype = d.shape(1), d.pick(S8, U8)
    parts = [part for _ in range(d.between(1, 3)) for part in _quantized(d, shape, dtype)]
    result = d.pick(parts[1:3], _quantized(d, (), dtype)[1:])
    return d.node(*result, *parts, axis=d.axis(len(shape)), judged=REQUANTIZED)


@generator("ms.QLinearWhere")
def linear_where(d):
    shape, dtype = d.shape(), d.pick(S8, U8)
    a, b = (_quantized(d, d.within(shape), dtype) for _ in range(2))
    return d.node(d.tensor(d.within(shape), BOOL), *a, *b, *d.pick(a, _quantized(d, (), dtype))[1:], judged=REQUANTIZED)
