"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from dnnjit.onnx import Session


def node(operator, inputs, outputs="y", **attributes):
    """Names are separated by commas. `ms.` before the operator stands for com.microsoft."""
    domain = "com.microsoft" if operator.startswith("ms.") else ""
    names = (text.split(",") if text else [] for text in (inputs, outputs))
    return helper.make_node(operator.removeprefix("ms."), *names, domain=domain, **attributes)


def model(nodes, feed, constants=None, outputs=None, opset=21):
    """Every dimension is dynamic."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"{name}{axis}" for axis in range(x.ndim)]
        )
        for name, x in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output if name]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", inputs, results, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def oracle(source, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def check(nodes, feed, constants=None, **options):
    """Reals agree to f32's rounding over a short sum. Bytes may be a step apart in a few places, where ties fall."""
    data = model(nodes, feed, constants, **options).SerializeToString()
    session = Session(data)
    for y, expected in zip(session.run(None, feed), oracle(data, feed), strict=True):
        assert (y.dtype, y.shape, y.flags.c_contiguous) == (expected.dtype, expected.shape, True)
        if y.dtype in (np.int8, np.uint8):
            steps = abs(y.astype(int) - expected)
            assert steps.max() <= 1 and steps.mean() < 0.02
        elif y.dtype.kind == "f":
            np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * abs(expected).max())
        else:
            np.testing.assert_array_equal(y, expected)
    return session
