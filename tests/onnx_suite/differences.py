"""Where dnnjit does not give ONNX Runtime's result, and why. The manual has the same list.

Each entry takes the case, both results and ONNX Runtime, and marks the elements that it excuses.
"""

from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from onnx_suite.cases import F32, F64, S64, is_float

DIFFERENCES = {}


def difference(*operators):
    def register(function):
        DIFFERENCES.update(dict.fromkeys(operators, function))
        return function

    return register


def _first(case):
    return case.operands["x0"].astype(F64)


def _copy(case):
    return NodeProto.FromString(case.nodes[0].SerializeToString())


def _attribute(case, name, default=None):
    return next((helper.get_attribute_value(each) for each in case.nodes[0].attribute if each.name == name), default)


@difference("Gelu", "FastGelu")
def doubled(case, ours, theirs, runtime):
    """ONNX Runtime spells these in primitives for f64, and 2 x overflows before it is halved."""
    return (ours.dtype == F64) & (ours > np.finfo(F64).max / 2) & (theirs == np.inf)


@difference("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Hardmax")
def nan_in_a_lane(case, ours, theirs, runtime):
    """Its vector loops keep or drop a NaN by the lane that it falls in. Either is right, then."""
    is_nan, sign = np.isnan(_first(case)), -1 if case.operator == "ReduceMin" else 1
    if len(case.outputs) > 1 or not is_nan.any():
        return False

    def result(x, operator=case.operator):
        node, dtype = _copy(case), F64 if ours.dtype == F64 and operator != "Softmax" else F32
        node.op_type = operator
        return runtime.run(replace(case, nodes=[node], operands=case.operands | {"x0": x.astype(dtype)}))[0]

    is_dropped = ours == result(np.where(is_nan, -sign * np.inf, _first(case))).astype(ours.dtype)
    if case.operator == "Hardmax":
        return is_dropped | (ours == 0) & np.isnan(result(np.where(is_nan, np.nan, 0), "Softmax"))
    return is_dropped | np.isnan(ours) & (result(is_nan * sign) == sign)


@difference("LayerNormalization")
def running_mean(case, ours, theirs, runtime):
    """Its mean is a running one, which an infinity turns into NaN unless that comes last."""
    return "mean" in case.outputs and np.isinf(_first(case)).any() and np.isinf(ours) & np.isnan(theirs)


@difference("LogSoftmax")
def clamped_sum(case, ours, theirs, runtime):
    """In f64 it takes 1e-20 for a sum that is NaN, which gives log-probabilities of up to 46. In f32 it gives NaN."""
    if ours.dtype != F64 or np.isfinite(_first(case)).all():
        return False
    kinds = np.where(np.isfinite(_first(case)), 0, _first(case)).astype(F32)
    return np.isnan(ours) & np.isnan(runtime.run(replace(case, operands={"x0": kinds}))[0])


@difference("ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare", "ReduceMean", "ReduceL2")
def exact_integers(case, ours, theirs, runtime):
    """ONNX Runtime takes int64 through f64. Our sums are exact, and our means and norms round in another order."""
    largest = max(abs(_first(case)).max(initial=0), abs(theirs.astype(F64)).max(initial=0))
    return (ours.dtype == S64) & (largest > 2**53) & (abs(ours.astype(F64) - theirs) <= largest * 2**-45)


@difference("Pow")
def integer_powers(case, ours, theirs, runtime):
    """Likewise, and where that overflows its result is undefined. Ours wrap."""
    base, exponent = case.operands.values()
    if is_float(base.dtype) or is_float(exponent.dtype):
        return False
    is_long = ~(abs(base.astype(F64) ** exponent) < min(2**53, np.iinfo(base.dtype).max)) | (abs(exponent / 2) > 2**52)
    return is_long & (
        (exponent < 0) | (ours == (base.astype(S64) ** np.maximum(exponent, 0).astype(S64)).astype(base.dtype))
    )


@difference("Resize", "Upsample")
def weights_of_zero(case, ours, theirs, runtime):
    """ONNX Runtime also multiplies some neighbours by a weight of 0, which spreads an infinity or a NaN to more."""
    return not case.exact and not np.isfinite(_first(case)).all() and np.isnan(theirs)


def restated(case):
    """What ONNX Runtime is asked: the same in other words, where it misreads the case."""
    node, operands = _copy(case), dict(case.operands)
    attributes = {each.name: each for each in node.attribute}
    if _attribute(case, "keep_aspect_ratio_policy", b"stretch") != b"stretch":  # it would leave a negative axis alone
        attributes["axes"].ints[:] = [axis % operands["x0"].ndim for axis in attributes["axes"].ints]
    elif case.operator == "FusedMatMul" and "transA" in attributes and operands["x1"].ndim == 1:  # it would reshape A
        attributes["transA"].i, operands["x0"] = 0, operands["x0"].swapaxes(-1, -2).copy()
    return replace(case, nodes=[node, *case.nodes[1:]], operands=operands)


def amended(runtime, case, results, expected):
    """The expected results, with ours in place of each element that is excused."""
    if len(case.nodes) > 1 or case.operator not in DIFFERENCES:
        return expected
    return [
        np.where(DIFFERENCES[case.operator](case, ours, theirs, runtime), ours, theirs).astype(theirs.dtype)
        if ours.shape == theirs.shape
        else theirs
        for ours, theirs in zip(results, expected)
    ]
