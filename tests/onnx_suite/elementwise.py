"""Cases of the element-wise operators."""

import platform

import numpy as np
from onnx import numpy_helper

from onnx_suite.cases import BOOL, DTYPES, EXACT, F32, F64, S64, SINGLE, code, generator, is_float

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _operand(d):
    return d.tensor(d.shape(), d.dtype())


def _operands(d, count=2, dtype=None, **options):
    shape, dtype = d.shape(), dtype or d.dtype()
    return [d.tensor(d.within(shape), dtype, **options) for _ in range(count)]


@generator("Abs", "Neg", "Ceil", "Floor", "Round", "Not", "BitwiseNot", "IsNaN", "Identity")
def exact_function(d):
    return d.node(_operand(d), judged=EXACT)


@generator("Sqrt", "Reciprocal", "Sign", "Relu", "Sinh", "Cosh", "Expm1", "Log1p", "Softsign")
def accurate_function(d):
    return d.node(_operand(d), judged={"magnitude": 1e-30})


@generator("Acosh", "Asinh", "Atanh", "Cos", "Erf", "Exp", "Log", "Sin", "Tan", "Tanh", "Sigmoid", "Softplus")
@generator("Mish", "HardSwish", "Gelu", "ms.Gelu", "IsInf")
def function(d):
    detects = {f"detect_{side}": d.maybe(0, 1) for side in ("negative", "positive")}
    judged = {"single": d.operator.endswith(("Erf", "Gelu", "HardSwish"))}
    return d.node(_operand(d), approximate=d.maybe("none", "tanh"), judged=judged, **detects)


@generator("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu", "ms.QuickGelu")
def activation(d):
    alpha = d.maybe(0.25, 1.0, 1.5, 2.5, -0.5, *[0.0] * (d.operator != "Celu"))
    return d.node(_operand(d), alpha=alpha, beta=d.maybe(0.0, 0.25, -1.0), gamma=d.maybe(2.0, -0.5), judged=SINGLE)


@generator("Shrink")
def shrink(d):
    return d.node(_operand(d), bias=d.maybe(0.0, 1.5, 2.0, -1.5), lambd=d.maybe(0.0, 1.0, 2.5), judged=SINGLE)


@generator("ms.BiasGelu", "ms.FastGelu")
def biased_gelu(d):
    x = d.tensor(d.shape(1), d.dtype())
    return d.node(x, d.reals(x.shape[-1], dtype=x.dtype) if "Bias" in d.operator or d.flag() else None, judged=SINGLE)


@generator("PRelu")
def prelu(d):
    x = _operand(d)
    return d.node(x, d.tensor(d.within(x.shape), x.dtype), judged={"magnitude": 0})


@generator("Clip")
def clip(d):
    x = _operand(d)
    low, high = (d.maybe(d.tensor((), F32 if d.opset < 11 else x.dtype)) for _ in range(2))
    has_nan = any(bound is not None and bound != bound for bound in (low, high))
    return d.node(x, min=low, max=high, judged={"magnitude": 0, "disputed": has_nan})


@generator("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@generator("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
def exact_binary(d):
    return d.node(*_operands(d), judged=EXACT)


@generator("Div", "Mod")
def division(d):
    a, b = _operands(d)
    if not is_float(a.dtype) and d.flag(0.85):
        b[b == 0] = 3
    invalid = not is_float(a.dtype) and np.broadcast(a, b).size > 0 and not b.all()
    fmod = 1 if is_float(a.dtype) and d.opset < 28 else d.maybe(0, 1)
    return d.node(a, b, fmod=fmod, judged={"exact": True, "invalid": invalid})


@generator("BitShift")
def shift(d):
    a, b = _operands(d)
    return d.node(a, b if d.flag(0.3) else d.integers(b.shape, 0, 9, b.dtype), direction=d.pick("LEFT", "RIGHT"))


@generator("Pow")
def power(d):
    shape, dtype = d.shape(), d.dtype()
    other = d.dtype(1) if d.opset >= 12 and d.flag() else dtype
    exponent = d.tensor(d.within(shape), other)
    if d.flag(0.4):
        exponent = np.array(d.pick(0, 1, 2, 2, 3, 4, 0.5, 1.5, -0.5, -1, -2)).astype(other)
    return d.node(d.tensor(shape, dtype), exponent, judged={"magnitude": 1e-30})


@generator("Min", "Max", "Sum", "Mean")
def variadic(d):
    count, is_sum = d.between(1, 4), d.operator in ("Sum", "Mean")
    operands = _operands(d, count, extremes=not is_sum)
    operands = operands if d.opset >= 8 else [x.copy() for x in np.broadcast_arrays(*operands)]
    return d.node(*operands, judged={"magnitude": 4 * is_sum})


@generator("Where")
def where(d):
    a, b = _operands(d, dtype=d.dtype(1))
    return d.node(d.tensor(d.within(np.broadcast(a, b).shape), BOOL), a, b, judged={"magnitude": 0})


@generator("Dropout")
def dropout(d):
    ratio, training = d.maybe(np.float32(0), np.float32(0.3)), d.maybe(np.False_, np.False_, np.True_)
    outputs = d.pick("y", "y,mask") if d.opset >= 12 else "y"
    return d.node(_operand(d), ratio=ratio, training_mode=training, seed=d.maybe(1), outputs=outputs, judged=EXACT)


@generator("Cast", "CastLike")
def cast(d):
    x, target = d.tensor(d.shape(0, 2), d.dtype()), d.dtype()
    if x.dtype == F64 and d.flag():  # just past a tie of each shorter float
        x = np.asarray(x * 0 + 1 + 2.0 ** -d.pick(8, 11, 24) + 2.0**-40)
    if is_float(x.dtype) and not is_float(target) and not IS_X86:  # each CPU has its own results out of range
        x = np.asarray(np.clip(np.nan_to_num(x.astype(F64)), 0, 7)).astype(x.dtype)
    inputs = [x] if d.operator == "Cast" else [x, np.zeros(1, target)]
    judged = EXACT | {"disputed": is_float(x.dtype) and "int" in target.name}  # out of range, and for 4 bits
    return d.node(*inputs, to=code(target), saturate=d.maybe(0, 1) if "float8" in target.name else None, judged=judged)


@generator("Constant")
def constant(d):
    dtype = d.pick(*list(DTYPES.values())[:3]) if d.opset < 9 else d.pick(F32, F64, S64, BOOL)
    values = {"value": numpy_helper.from_array(d.tensor(d.shape(), dtype))}
    if d.opset >= 12:
        values |= {"value_int": -(2**62) - 1, "value_ints": [2**53 + 1, 0], "value_float": -0.0, "value_floats": [0.1]}
    name = d.pick(*values)
    return d.node(**{name: values[name]}, judged=EXACT)
