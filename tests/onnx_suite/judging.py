"""What a case must give, and whether dnnjit gives it."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

import dnnjit as dj
from dnnjit.onnx import Session
from onnx_suite.cases import BF16, F16, F32, F64, is_float
from onnx_suite.differences import amended, restated
from onnx_suite.runtime import NoAnswer

MANUAL = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
# A refusal's message, and the words of the manual that announce it.
REFUSALS = {
    r"^Session: Scan .* opset 8's": "Scan before opset 9",
    r"Dropout .* training_mode is True": "| Dropout | training |",
    r"Resize where antialias": "`antialias`",
    r"Resize where .* 'tf_crop_and_resize'": "`tf_crop_and_resize`",
    r"(Resize|Upsample) .* or the mode 'nearest'": "integers unless the mode is `nearest`",
    r"Scatter(Elements|ND) where reduction": "reductions but `add`",
    r"(RNN|GRU|LSTM)( with clip| where input_forget| .* activations is)": "`clip`, `input_forget`, and other",
    r"MatMulNBits .* use constant weights": "weights that are not constant",
    r"QLinear\w*Pool where channels_last": "| QLinear poolings | `channels_last` |",
    r"MultiHeadAttention .* are packed": "packed keys and values in MultiHeadAttention",
}
# Of a result and its terms. ONNX Runtime's own functions are good to about 1e-6 in f32.
TOLERANCES = {F64: 1e-12, F32: 4e-6, F16: 2**-9, BF16: 2**-6}


def _reference(case):
    if case.disputed:
        raise NoAnswer("the reference differs from ONNX Runtime")
    try:
        return [np.asarray(y) for y in ReferenceEvaluator(case.model()).run(None, case.feed)]
    except Exception as error:
        raise NoAnswer(repr(error)) from None


def _mismatch(case, y, expected, coarsest=None):
    if y.dtype != expected.dtype or y.shape != expected.shape:
        return f"is {y.dtype}{list(y.shape)}, not {expected.dtype}{list(expected.shape)}"
    y, expected, dtype = y.ravel(), expected.ravel(), y.dtype
    if is_float(dtype):
        y, expected = y.astype(F64), expected.astype(F64)
        is_right = (y == expected) & (np.signbit(y) == np.signbit(expected)) | np.isnan(y) & np.isnan(expected)
        if not case.exact or coarsest:
            types = (dtype, F32 if case.single else coarsest, *(x.dtype for x in case.operands.values()))
            bound = max(TOLERANCES.get(each, 0) for each in types) * (abs(expected) + case.magnitude)
            is_right |= np.isfinite(expected) & (abs(y - expected) <= bound)
    elif case.requantized and (y != expected).sum() <= 1 + y.size // 25:
        is_right = abs(y.astype(int) - expected) <= 1
    else:
        is_right = y == expected
    wrong = np.flatnonzero(~is_right)
    if wrong.size:
        at = wrong[:5].tolist()
        return f"has {y[at].tolist()} for {expected[at].tolist()} at {at}, and {wrong.size} of {y.size} are wrong"
    return None


def _complaint(runtime, case, results, expected, coarsest=None):
    expected = amended(runtime, case, results, expected)
    found = (
        (name, _mismatch(case, *pair, coarsest)) for name, *pair in zip(case.outputs, results, expected, strict=True)
    )
    return "; ".join(f"{name} {text}" for name, text in found if text)


def _within_f32(x):
    """With 1 in place of each number that is beyond f32's range."""
    single = x.astype(F32)
    return np.where((np.isinf(single) == np.isinf(x)) & ((single == 0) == (x == 0)), single, 1).astype(x.dtype)


def _by_f32(runtime, case, dtype):
    """Against ONNX Runtime on the same numbers as f32, which is how it computes f16 itself."""
    operands = {name: _within_f32(x) if x.dtype == dtype else x for name, x in case.operands.items()}
    single = replace(case, operands={name: x.astype(F32) if x.dtype == dtype else x for name, x in operands.items()})
    expected = runtime.run(restated(single))
    results = _results(replace(case, operands=operands))
    if dtype == F64:  # the one's largest number stands for the other's
        results = [np.where(abs(y) == np.finfo(F64).max, np.sign(y) * np.finfo(F32).max, y) for y in results]
        results = [y.astype(z.dtype) for y, z in zip(results, expected)]
    expected = [z.astype(y.dtype) if z.dtype == F32 else z for y, z in zip(results, expected)]
    return _complaint(runtime, single, results, expected, F32)


def _without_a_kernel(runtime, case, results):
    """ONNX Runtime in f32 decides what a float operator means. The reference adds f64's digits, and the other types."""
    dtype = next((x.dtype for x in case.operands.values() if x.dtype in (F64, BF16, F16)), None)
    try:
        if dtype is None or (case.exact and not case.disputed):
            raise NoAnswer
        complaint = _by_f32(runtime, case, dtype)
    except NoAnswer:
        return _complaint(runtime, case, results, _reference(case))
    if dtype != F64:
        return complaint
    try:
        double = _reference(case)
    except NoAnswer:
        return complaint
    if _complaint(runtime, case, results, double, F32):  # the oracles differ by more than digits
        return complaint
    return _complaint(runtime, case, results, double)


def _results(case):
    return Session(case.model()).run(None, case.feed)


def _verdict(runtime, case):
    try:
        results = _results(case)
    except dj.Unimplemented as error:
        if any(re.search(pattern, str(error)) and words in MANUAL for pattern, words in REFUSALS.items()):
            return "refused"
        raise AssertionError(f"the manual does not list the refusal: {error}") from None
    except dj.InvalidArguments as error:
        try:
            runtime.run(case)
        except NoAnswer as theirs:
            if not re.search("NOT_IMPLEMENTED|official support", str(theirs)) or case.invalid:
                return "agreed" if case.invalid else "no oracle"
            _reference(case)
        raise AssertionError(f"a valid case is refused: {error}") from None
    assert not case.invalid, "invalid operands are accepted"
    try:
        complaint = _complaint(
            runtime, case, results, _reference(case) if case.stepwise else runtime.run(restated(case))
        )
    except NoAnswer as error:
        complaint = _without_a_kernel(runtime, case, results)
        complaint = complaint and f"{complaint} (without ONNX Runtime: {str(error)[-90:]})"
    assert not complaint, complaint
    return "agreed"


def verdict(runtime, case):
    """Gives "agreed", "refused" for what the manual lists, or "no oracle". Anything else fails an assertion."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _verdict(runtime, case)
        except NoAnswer:
            return "no oracle"
