"""ONNX's own node tests, for every operator that has a rule."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_models import oracle

import dnnjit as dj
from dnnjit.onnx import Backend, operators

# Each is listed in docs/onnx.md. Any other refusal is a failure.
DOCUMENTED = re.compile(
    r"has the type (u?int16|uint32|uint64|u?int2|string|float8\w+fnuz|float8e8m0);|is a (sequence|optional)_type"
    r"|lacks: (Optional|Sequence)|training_mode is True|'tf_crop_and_resize'"
    r"|antialias is 1|opset 8's batch axis|reduction is '(mul|max|min|mean)'"
)
# ONNX's reference counts what ceil_mode adds as padding. ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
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


def passes(case):
    """False for a documented refusal."""
    for inputs, outputs in case.data_sets:
        try:
            results = Backend.prepare(case.model).run([as_array(x) for x in inputs])
        except dj.Unimplemented as error:
            assert DOCUMENTED.search(str(error)), case.name
            return False
        if case.name == DISPUTED:
            case.model.ir_version, case.model.opset_import[0].version = 10, 22
            outputs = oracle(case.model.SerializeToString(), {"x": inputs[0]})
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
