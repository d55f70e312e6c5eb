"""ONNX's Loop and Scan, against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.arrays import normal
from support.onnx_models import check, model, node

import dnnjit as dj
from dnnjit.onnx import Session

X, W = normal(3, 4), normal(4, 4, seed=1)
TYPES = {"i": TensorProto.INT64, "c": TensorProto.BOOL}  # by a name's first letter; any other is a float


def body(nodes, inputs, outputs, **constants):
    def ports(names):
        return [
            helper.make_tensor_value_info(name, TYPES.get(name[0], TensorProto.FLOAT), [] if name[0] in TYPES else None)
            for name in names.split(",")
        ]

    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    return helper.make_graph(nodes, "body", ports(inputs), ports(outputs), tensors)


def recurrence(condition):
    nodes = [node("MatMul", "h,w", "p"), node("Cast", "i", "f", to=1), node("Add", "p,f", "q"), node("Tanh", "q", "g")]
    return body([*nodes, *condition], "i,c,h", "c2,g,q", two=np.int64(2), bar=np.float32(11.5))


SAME = [node("Identity", "c", "c2")]
BY_COUNT = [node("Less", "i,two", "c2")]
BY_DATA = [node("ReduceSum", "g", "s", keepdims=0), node("Less", "s,bar", "c2")]


@pytest.mark.parametrize(("given", "condition"), [("n,", SAME), ("n,go", BY_COUNT), (",go", BY_DATA), ("n,go", SAME)])
def test_loops(given, condition):
    feed = {"x": X, "n": np.array(5), "go": np.array(True)}
    session = check([node("Loop", f"{given},x", "y,all", body=recurrence(condition))], feed, {"w": W})
    for got, want in zip(pickle.loads(pickle.dumps(session)).run(None, feed), session.run(None, feed), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_loop_of_no_turns_gives_its_inputs():
    loop = node("Loop", "n,,x", "y,all", body=recurrence(SAME))
    y, stacked = Session(model([loop], feed := {"x": X, "n": np.array(0)}, {"w": W})).run(None, feed)
    assert np.array_equal(y, X) and len(stacked) == 0


def test_nested_loops_that_grow_and_decide_a_shape():
    inner = body([*SAME, node("Concat", "h,x", "g", axis=0)], "i,c,h", "c2,g")
    outer = body([node("Identity", "c0", "c3"), node("Loop", "i0,,h0", "g0", body=inner)], "i0,c0,h0", "c3,g0")
    counter = body([*SAME, node("Add", "i1,i", "i2")], "i,c,i1", "c2,i2")
    nodes = [node("Loop", "n,,n", "total", body=counter), node("Range", "n,total,one", "r")]
    nodes.append(node("Loop", "n,,x", "y", body=outer))
    check(nodes, {"x": X, "n": np.array(3)}, {"one": np.int64(1)}, outputs=["y", "r"])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("direction", [0, 1])
def test_scans(axis, direction):
    step = body([node("MatMul", "a,w", "p"), node("Add", "p,h", "q"), node("Mul", "q,b", "g")], "h,a,b", "g,p,g")
    step.output[2].name, options = "q", {"scan_input_axes": [axis, 0], "scan_input_directions": [direction, 0]}
    options |= {"scan_output_axes": [axis, 0], "scan_output_directions": [0, direction], "num_scan_inputs": 2}
    scan = node("Scan", "h0,x,gains", "y,ps,qs", body=step, **options)
    check([scan], {"h0": W, "x": normal(4, 4, 4, seed=2), "gains": normal(4, 4, seed=3)}, {"w": W})


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (node("Loop", ",,x", body=body(SAME, "i,c,h", "c2,h")), "unrolled, to at most"),
        (node("Loop", ",,x", body=body(SAME, "i,c", "c2")), "needs a body with 3 inputs"),
        (node("Loop", ",,x"), "needs a body"),
        (node("Loop", ",,x", body=body([*SAME, node("Neg", "lost", "g")], "i,c,h", "c2,g")), "nothing defines"),
        (node("Scan", "x", body=body([], "a", "a")), "num_scan_inputs"),
        (node("Scan", "x,w", body=body([], "a,b", "a"), num_scan_inputs=2), r"lengths \[3, 4\]"),
        (node("Scan", "x", body=body([], "a", "a"), num_scan_inputs=1, scan_input_axes=[2]), "axis is 2"),
    ],
)
def test_refusals(loop, message):
    with pytest.raises(dj.Error, match=message):
        Session(model([loop], {"x": X}, {"w": W})).run(None, {"x": X})
