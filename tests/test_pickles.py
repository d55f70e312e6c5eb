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


def session():
    parser = pytest.importorskip("onnx.parser")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2, 32] x) => (float[2, 32] y) { y = Relu(x) }'
    return dj.onnx.Session(parser.parse_model(text))


def graph_of_ops():
    return dj.Graph([dj.Op("ReLU", [dj.LogicalTensor(0, "f32")], [dj.LogicalTensor(1, "f32")])], fpmath="bf16")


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


@pytest.mark.skipif(not STORED.exists(), reason="needs ../shared/stored")
def test_the_stored_objects_of_version_0_open():
    pytest.importorskip("onnx")
    done = subprocess.run([sys.executable, STORED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
