"""ONNX's own node tests, for every operator that has a rule."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_suite.runtime import outputs_of

import dnnjit as dj
from dnnjit.onnx import Backend, operators

# Each is listed in docs/onnx.md. Any other refusal is a failure.
DOCUMENTED = re.compile(
    r"has the type (u?int16|uint32|uint64|u?int2|string|float8\w+fnuz|float8e8m0);|is a (sequence|optional)_type"
    r"|lacks: (Optional|Sequence)|training_mode is True|'tf_crop_and_resize'"
    r"|antialias is 1|opset 8's batch axis|reduction is '(mul|max|min|mean)'"
)
# Here ONNX's reference and ONNX Runtime differ, and the latter is the oracle. docs/onnx.md says how.
DISPUTED = re.compile(
    r"test_averagepool_(3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True|1d_dilations_same_\w+)"
    r"|test_cast(like)?_FLOAT(16)?_to_U?INT4|test_attention_4d_with_past_and_present_qk_matmul_bias_\dd_mask_causal"
)
RUNTIME_OPSET = 24
UNTESTED_BY_ONNX = {"SimplifiedLayerNormalization"}
OPERATORS = [name for name in operators() if "." not in name and name not in UNTESTED_BY_ONNX]


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if "expanded" not in case.name]


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def runtime_outputs(model, inputs):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.ir_version, model.opset_import[0].version = 10, min(model.opset_import[0].version, RUNTIME_OPSET)
    feed = {port.name: as_array(x) for port, x in zip(model.graph.input, inputs)}
    for port in model.graph.output:
        port.ClearField("type")
    return outputs_of(model.SerializeToString(), feed)


def passes(case):
    """False for a documented refusal."""
    for inputs, outputs in case.data_sets:
        try:
            results = Backend.prepare(case.model).run([as_array(x) for x in inputs])
        except dj.Unimplemented as error:
            assert DOCUMENTED.search(str(error)), case.name
            return False
        if DISPUTED.fullmatch(case.name):
            outputs = runtime_outputs(case.model, inputs)
        for y, expected in zip(results, map(as_array, outputs), strict=True):
            assert (y.dtype, y.shape) == (expected.dtype, expected.shape), case.name
            rtol = max(case.rtol, 2**-6) if y.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner has it
            np.testing.assert_allclose(y.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name)
    return True


def cases_of(operator):
    return [case for case in cases() if [node.op_type for node in case.model.graph.node] == [operator]]


@pytest.mark.slow
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_node_test(operator):
    assert sum(map(passes, cases_of(operator)))


def test_a_sample_of_the_node_tests():
    assert len(OPERATORS) >= 100
    assert sum(passes(cases_of(operator)[0]) for operator in OPERATORS) >= 100
