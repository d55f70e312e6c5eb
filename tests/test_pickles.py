"""What users store: today's pickles name only the public loader, and those of version 0 still open."""

import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.arrays import normal
from support.checks import assert_equal

import dnnjit as dj
from dnnjit.formulas import X

STORED = Path(__file__).parents[2] / "shared" / "stored" / "check.py"
A, W, DY = normal(2, 32), normal(32, 3), normal(2, 3)
A_DESC, W_DESC, DY_DESC = (dj.Desc(x.shape, "f32") for x in (A, W, DY))


def doubled(x):
    return x * 2


def model(nodes="y = Relu(x)"):
    parser = pytest.importorskip("onnx.parser")
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g (float[2, 32] x) => (float y) {{ {nodes} }}')


def session(*nodes):
    proto = model(*nodes)
    return dj.onnx.Session(proto)


def prepared():
    proto = model()
    return dj.onnx.Backend.prepare(proto)


def report():
    pytest.importorskip("torch")
    from dnnjit.torch import Fallback, GraphReport, Report

    (graph := GraphReport("inference")).note(Fallback("aten::sort.default", "no such operator", True))
    return Report((graph,))


def graph_of_ops():
    return dj.Graph([dj.Op("ReLU", [dj.LogicalTensor(0, "f32")], [dj.LogicalTensor(1, "f32")])], fpmath="bf16")


SCAN = """y = Scan<num_scan_inputs=1, body=b (float[32] e) => (float[32] o) { o = Tanh(e) }>(x)"""
PORTS = [dj.LogicalTensor(0, "f32", A.shape)]

# How each is made, and what is asked of it.
CASES = {
    "Desc": (lambda: dj.Desc((2, 3), "f32", (8, 2)), lambda desc: desc.strides),
    "Memory": (lambda: dj.reorder(normal(1, 3, 2, 2), "nChw8c"), np.asarray),
    "Quantized": (lambda: dj.pack(dj.quantize(W, "s4", group=32)), partial(dj.matmul, A)),
    "Sparse": (lambda: dj.Sparse.packed(W), partial(dj.matmul, A)),
    "Dropout": (lambda: dj.Dropout(0.5, 3), lambda dropout: dj.matmul(A, W, dropout=dropout)),
    "Engine": (dj.Engine, lambda engine: engine.index),
    "Primitive": (lambda: dj.plan(dj.matmul, A_DESC, dj.pack(W), post_ops=[X * 2]), lambda layer: layer(A)),
    "backward": (lambda: dj.plan(dj.matmul, A_DESC, W, post_ops=["relu"]).backward(0), lambda back: back(DY, DY, A)[0]),
    "compiled": (lambda: dj.compile(doubled), lambda graph: graph(A)),
    "Graph": (graph_of_ops, lambda graph: graph(A)),
    "Session": (session, lambda opened: opened.run(None, {"x": A})[0]),
    "Body": (lambda: session(SCAN), lambda opened: opened.run(None, {"x": A})[0]),
    "Prepared": (prepared, lambda opened: opened.run([A])[0]),
    "Partition": (lambda: graph_of_ops().partitions()[0], lambda part: part.compile(PORTS)(A)),
    "CompiledPartition": (lambda: graph_of_ops().partitions()[0].compile(PORTS), lambda part: part(A)),
    "function's Partition": (lambda: dj.compile(doubled).partitions()[0], lambda part: part.compile(PORTS)(A)),
    "ConstantCacheInfo": (lambda: dj.Graph.constant_cache(), lambda info: info.capacity),
    "Report": (report, lambda found: len(str(found))),
    "Brgemm": (
        lambda: dj.ukernel.Brgemm(2, 3, 32),
        lambda kernel: kernel.execute(A, W, [(0, 0)], np.zeros((2, 3), "f")),
    ),
    "Exported": (lambda: dj.export(doubled, A), lambda exported: len(exported.code)),
}


class Names(pickle.Unpickler):
    def find_class(self, module, name):
        self.found.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("kind", CASES)
def test_a_pickle_names_only_the_public_loader(kind):
    make, use = CASES[kind]
    reader = Names(io.BytesIO(pickle.dumps(original := make())))
    reader.found = set()
    assert_equal(np.asarray(use(reader.load())), np.asarray(use(original)))
    assert {name for name in reader.found if name.startswith("dnnjit")} == {"dnnjit.unpickle"}


def test_a_later_format_is_refused():
    with pytest.raises(dj.Unimplemented, match="format 2"):
        dj.unpickle(2, "Desc", ((2,), "f32"))


def old_name(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_version_0_of_a_gradient_through_post_ops():
    plan, through = (
        old_name("dnnjit.api.primitive", "plan"),
        old_name("dnnjit.api.backward.epilogues", "through_epilogue"),
    )
    options = {"chain": [["relu"]], "kept": [None] * 3, "use_dst": True, "arrays_too": False, "wrt": ("a",)}
    inner = old_name("dnnjit.api.backward.products", "matmul")
    back = plan(through, DY_DESC, DY_DESC, A_DESC, W_DESC, None, impl="", pullback=inner, **options)
    assert_equal(back(DY, DY, A, W)[0], dj.matmul(np.maximum(DY, 0), W.T))


def test_version_0_names():
    assert old_name("dnnjit.api.opset.network", "Op") is dj.Op and old_name("dnnjit.api.movement", "sum") is dj.sum


def old_object(module, name, **state):
    """What a pickle of version 0 makes of a class's name and its attributes."""
    header = f"c{module}\n{name}\n)".encode() + pickle.NEWOBJ
    return pickle.loads(header + pickle.dumps(state, 2)[:-1] + pickle.BUILD + pickle.STOP)


def test_version_0_of_partitions():
    (op,), result = graph_of_ops().ops, dj.LogicalTensor(1, "f32", A.shape)
    edges = {"tensors": {0: op.inputs[0], 1: op.outputs[0]}, "producers": {1: op}, "readers": {0: [op]}}
    ports, module = {"inputs": op.inputs, "outputs": op.outputs}, "dnnjit.api.opset.partitions"
    network = old_object("dnnjit.api.opset.network", "Network", fpmath=None, ops=[op], **edges, **ports)
    partition = old_object(module, "Partition", _network=network, id=0, ops=(op,), **ports)
    assert_equal(partition.compile(PORTS)(A), np.maximum(A, 0))
    state = {"_network": network, "_allocator": None, "inputs": tuple(PORTS), "outputs": (result,), "_constant": []}
    assert_equal(old_object(module, "CompiledPartition", **state)(A), np.maximum(A, 0))
    named = {module: "_run", "dnnjit.core.view": "View Buffer", "dnnjit.api.opset.functions": "_Function"}
    assert all(callable(old_name(where, name)) for where, names in named.items() for name in names.split())


def test_version_0_of_a_session_with_a_scaled_product():
    """Loading no longer makes this node, but stored sessions have it."""
    pytest.importorskip("onnx")
    port, node, graph = (old_name("dnnjit.interop.onnx.model", name) for name in ("Port", "Node", "Model"))
    nodes = [node("\0ScaledMatMul", "", ("x", "s", "w", "s"), ("y",), {})]
    constants = {"s": dj.pack(np.array(2, "f")), "w": dj.pack(W)}
    opened = object.__new__(old_name("dnnjit.interop.onnx.session", "Session"))
    opened.__setstate__(graph([port("x", None, 1)], [port("y", None, 1)], nodes, constants, 17))
    np.testing.assert_allclose(opened.run(None, {"x": A})[0], 4 * A @ W, atol=1e-4)


@pytest.mark.skipif(not STORED.exists(), reason="needs ../shared/stored")
def test_the_stored_objects_of_version_0_open():
    pytest.importorskip("onnx")
    done = subprocess.run([sys.executable, STORED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
