"""Edge cases of ONNX's operators, each with ONNX Runtime's result written out."""

import numpy as np
import pytest
from support.onnx_models import model, node

from dnnjit.onnx import Session

NAN, INF, F = np.nan, np.inf, np.float32
LEAST = np.finfo(F).min
ROWS = [[[NAN, 1, 2], [2, NAN, 1], [-INF] * 3]]
RAMP = np.arange(8, dtype=F).reshape(1, 1, 8)
FLOORED = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
CASES = [
    ("Neg", [np.int8([-128, -5])], {}, [-128, 5]),
    ("Abs", [np.int32([-(2**31)])], {}, [-(2**31)]),
    ("MatMul", [np.int64([[2**53 + 1, 2]]), np.int64([[3], [4]])], {}, [3 * 2**53 + 11]),
    ("TopK", [F([1, NAN, 3]), np.int64([3])], {"largest": 0}, [1, 3, NAN]),
    ("ReduceMax", [F(ROWS), np.int64([2])], {}, [NAN, 2, -INF]),
    ("MaxPool", [F(ROWS)], {"kernel_shape": [3]}, [2, 2, LEAST]),
    ("MaxPool", [np.float64(ROWS)], {"kernel_shape": [3]}, [NAN, 2, -INF]),
    ("Gelu", [F([-INF, INF])], {}, [NAN, INF]),
    ("Pad", [F([1, 2]), np.int64([3, 0])], {"mode": "wrap"}, [2, 1, 2, 1, 2]),
    ("Pad", [F([1, 2]), np.int64([0, 3])], {"mode": "reflect"}, [1, 2, 1, 2, 1]),
    ("Resize", [np.arange(14, dtype=F), None, None, np.int64([18])], FLOORED, [p * 14 // 18 for p in range(18)]),
    ("Resize", [F([5, 5, 5]), None, F([7 / 3])], {}, [5] * 7),
    ("Resize", [np.zeros((0, 1, 2), F), None, None, np.int64([0, 1, 4])], {}, []),
    ("Conv", [RAMP, F([[[1]]])], {"strides": [4], "auto_pad": "SAME_UPPER"}, [1, 5]),
    ("Conv", [RAMP, F([[[1]]])], {"strides": [4], "auto_pad": "SAME_LOWER"}, [0, 4]),
    ("MaxPool", [np.float64(RAMP)], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_LOWER"}, [1, 5]),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes", "expected"), CASES, ids=[case[0] for case in CASES])
def test_an_edge_case(operator, inputs, attributes, expected):
    feed = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = ",".join("" if x is None else f"x{i}" for i, x in enumerate(inputs))
    (y,) = Session(model([node(operator, names, **attributes)], feed)).run(None, feed)
    np.testing.assert_array_equal(y.ravel(), np.array(expected, inputs[0].dtype), strict=True)


@pytest.mark.parametrize("score", [NAN, INF, -INF])
def test_fused_attention_gives_zeros_where_its_guard_would(score):
    nodes = [node("MatMul", "q,k", "p"), node("Add", "p,mask", "m"), node("Softmax", "m", "w"), node("IsNaN", "w", "n")]
    nodes += [node("Where", "n,zero,w", "z"), node("MatMul", "z,v")]
    feed = {name: np.ones((2, 2), F) for name in "qkv"} | {"mask": F([[-INF, score], [0, 0]])}
    session = Session(model(nodes, feed, {"zero": F(0)}))
    assert session.run(None, feed)[0].tolist() == [[0, 0], [1, 1]]
    assert "attention" in session.explain(feed)
