"""Sessions: shapes, feeds, files, and the command line."""

import doctest
import gc
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.onnx_models import check, model, node, oracle
from support.processes import run_python
from test_export import call

import dnnjit as dj
from dnnjit import cli
from dnnjit.onnx import Backend, Session, operators

random = np.random.default_rng(0)
X, W = random.standard_normal((3, 64), np.float32), random.standard_normal((64, 16), np.float32)


def layer():
    return model([node("MatMul", "x,w", "p"), node("Relu", "p")], {"x": X}, {"w": W}, ["y", "p"])


def test_a_session_describes_itself_runs_and_pickles():
    session = Session(layer().SerializeToString(), providers=["CPUExecutionProvider"])
    assert [(p.name, p.shape, p.type) for p in session.get_inputs()] == [("x", ["x0", "x1"], "tensor(float)")]
    assert [p.name for p in session.get_outputs()] == ["y", "p"]
    for x in (X, X[:1], X[:0], X[::-1]):
        np.testing.assert_allclose(session.run(["p"], {"x": x})[0], x.astype(float) @ W, atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), session.run(None, {"x": X}))
    assert doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(Session.__doc__, {}, "", None, 0))[0] == 0


def test_importing_dnnjit_does_not_load_onnx():
    assert run_python("print('onnx' in sys.modules, dj.onnx.Session.__name__)").split() == ["False", "Session"]


def test_the_manual_lists_every_operator():
    words = set(re.findall(r"\w+", (Path(__file__).parents[1] / "docs" / "onnx.md").read_text()))
    assert {name.rpartition(".")[2] for name in operators()} <= words


def test_the_backend_runs_a_node():
    assert Backend.run_node(node("Neg", "x"), [np.float32([1])]).y == -1
    assert not Backend.supports_device("CUDA")
    assert not Backend.is_compatible(model([node("Det", "x")], {"x": X}))


def test_a_sessions_constants_end_with_it():
    session = Session(model([node("Mul", "x,c", "p"), node("Relu", "p")], {"x": X}, {"c": X}))
    session.run(None, {"x": X})
    constant = weakref.ref(session._model.constants["c"])
    del session
    for _ in range(2):  # the first ends the graph, whose finalizer lets the rest go
        gc.collect()
    assert constant() is None


def test_results_are_fresh():
    session = Session(model([node("Identity", "x"), node("Identity", "w", "c")], {"x": X}, {"w": W}, ["y", "c", "x"]))
    for y in session.run(None, {"x": (x := X.copy())}):
        y.fill(0)
    assert x.all() and session.run(["c"], {"x": x})[0].all()


def test_shape_arithmetic_runs_no_kernel():
    nodes = [
        node("Shape", "x", "s"),
        node("Gather", "s,one", "n"),
        node("Cast", "n", "f", to=TensorProto.FLOAT),
        node("Sqrt", "f", "r"),
        node("Cast", "r", "side", to=TensorProto.INT64),
        node("Concat", "rest,side,side", "shape", axis=0),
        node("Reshape", "x,shape", "square"),
        node("Relu", "square"),
    ]
    session = check(nodes, {"x": X}, {"one": np.int64([1]), "rest": np.int64([-1])})
    assert session.run(None, {"x": X[:2, :9]})[0].shape == (2, 3, 3)
    assert "in 1 steps" in session.explain({"x": X})


def test_values_that_decide_shapes_are_in_the_signature():
    nodes = [node("ReduceMax", "lengths", "n", keepdims=0), node("Range", "zero,n,one")]
    session = check(nodes, {"lengths": np.int64([2, 5])}, {"zero": np.int64(0), "one": np.int64(1)})
    assert session.run(None, {"lengths": np.int64([3, 1])})[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("conditions", [(True, True), (True, False), (False, True)])
def test_only_the_chosen_branch_is_traced(conditions):
    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("r", TensorProto.FLOAT, None)])

    inner = node(
        "If", "b", "i", then_branch=branch(node("MatMul", "x,w", "r")), else_branch=branch(node("Neg", "x", "r"))
    )
    outer = node(
        "If", "a", then_branch=branch(inner, node("Relu", "i", "r")), else_branch=branch(node("Abs", "x", "r"))
    )
    x = X if all(conditions) else X[:, :5].copy()
    check([outer], {"x": x, "a": np.array(conditions[0]), "b": np.array([conditions[1]])}, {"w": W})


@pytest.mark.parametrize("order", [("x,half", "a,b"), ("x,b", "a,half"), ("b,half", "x,a")])
def test_gelu_in_primitives_is_one_activation(order):
    normal = [node("Div", "x,root", "d"), node("Erf", "d", "e"), node("Add", "e,one", "b")]
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    session = check([*normal, node("Mul", order[0], "a"), node("Mul", order[1])], {"x": X}, constants)
    assert "1 operations" in session.explain({"x": X})


@pytest.mark.parametrize(("scheme", "bound"), [("s8", 0.01), ("s4", 0.15)])
def test_weights_are_quantized_on_request(scheme, bound):
    proto = model([node("MatMul", "x,w"), node("Gemm", "x,t", "z", transB=1)], {"x": X}, {"w": W, "t": W.T}, "yz")
    for y in pickle.loads(pickle.dumps(Session(proto, weights=scheme))).run(None, {"x": X}):
        assert 1e-4 < np.linalg.norm(y - X @ W) / np.linalg.norm(X @ W) < bound


def test_unsupported_values_of_attributes_are_named_at_load():
    nodes = [node("ScatterND", "x,x,x", "a", reduction="mul"), node("Resize", "a,,x", antialias=1)]
    with pytest.raises(dj.Unimplemented, match=r"antialias is 1 \(use 0\), ScatterND where reduction is 'mul'"):
        Session(model(nodes, {"x": X}))


@pytest.mark.parametrize("scale", [np.float32(0.5), np.float32([0.5]), np.float32([[1], [2], [3]])])
def test_attention_as_pytorch_exports_it_is_one_step(scale):
    nodes = [
        node("Mul", "q,s", "a"),
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("Mul", "half,t", "b"),
        node("MatMul", "a,b", "p"),
        node("Add", "p,mask", "m"),
        node("Softmax", "m", "w", axis=-1),
        node("IsNaN", "w", "n"),
        node("Where", "n,zero,w", "z"),
        node("MatMul", "z,k"),
    ]
    mask = np.float32([[0, 0, -np.inf, 0, 0], [-np.inf] * 5, [0] * 5])
    feed = {"q": X[:, :16].reshape(2, 3, 8), "k": W[:5].reshape(2, 5, 8), "mask": mask}
    session = check(nodes, feed, {"s": scale, "half": np.float32(0.5), "zero": np.float32([0])})
    assert "attention" in session.explain(feed)
    assert "in 1 step" in session.explain(feed) or scale.size > 1


def test_everything_unsupported_is_named_at_load():
    nodes = [node("Det", "x", "a"), node("ms.Unknown", "a", "b"), node("Relu", "b", strange=1)]
    with pytest.raises(dj.Unimplemented, match=r"Det, Relu with strange, com\.microsoft\.Unknown"):
        Session(model(nodes, {"x": X}))


@pytest.mark.parametrize(
    "feed", [{}, None, {"x": X, "z": X}, {"x": X[0]}, {"x": X.astype(float)}, {"x": "text"}, {"x": X[:, :5]}]
)
def test_a_bad_feed_is_refused(feed):
    with pytest.raises(dj.InvalidArguments, match=r"'x'|MatMul 'p'"):
        Session(layer()).run(None, feed)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", "nowhere")], "nothing defines"),
        ([node("Relu", "y", "a"), node("Relu", "a")], "cycle"),
        ([node("Relu", "x"), node("Neg", "x")], "twice"),
        ([node("Add", "x")], "missing"),
        ([node("Softmax", "x", axis="last")], "Softmax 'y'"),
        ([node("ConstantOfShape", "huge")], "this machine has"),
        ([node("Expand", "x,huge")], "Expand 'y'"),
        ([node("ConstantOfShape", "wide", "s"), node("Reshape", "x,s")], "decides a shape"),
    ],
)
def test_an_inconsistent_graph_is_refused(nodes, message):
    proto = model(nodes, {"x": X}, {"huge": np.int64([1 << 25, 1 << 25]), "wide": np.int64([1 << 30])})
    with pytest.raises(dj.InvalidArguments, match=message):
        Session(proto).run(None, {"x": X})


@pytest.mark.parametrize("dims", [[1 << 40], [-1, 16], [64, 15], [0, 1 << 62, 1 << 62]])
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_tensor_must_fit_its_data(dims, is_raw):
    proto = layer()
    if not is_raw:
        proto.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, W.shape, W.ravel()))
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(dj.InvalidArguments, match="the tensor 'w'"):
        Session(proto)


def test_truncated_and_damaged_files_give_errors():
    small = {"w": W[:2, :2], "shape": np.int64([-1])}
    data = model([node("Gemm", "x,w", "p", transB=1), node("Reshape", "p,shape")], {"x": X}, small).SerializeToString()
    outcomes = set()
    for place in range(len(data)):
        for byte in (None, 0, 0xFF, data[place] ^ 1):
            try:
                damaged = data[:place] if byte is None else data[:place] + bytes([byte]) + data[place + 1 :]
                Session(damaged).run(None, {"x": X[:, :2]})
                outcomes.add("ran")
            except dj.Error:
                outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def test_external_data_stays_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(W.tobytes())
    (folder / "inside").write_bytes(b"pad" + W.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)

    def saved(**entries):
        tensor = (proto := layer()).graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in entries.items())
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        return folder / "m.onnx"

    np.testing.assert_allclose(Session(saved(location="inside", offset=3)).run(["p"], {"x": X})[0], X @ W, atol=1e-4)
    with pytest.raises(dj.InvalidArguments, match="not its bytes"):
        Session(saved(location="inside").read_bytes())
    for location in ("../outside", tmp_path / "outside", folder / "inside", "link", "up/outside", "..\\outside"):
        with pytest.raises(dj.InvalidArguments, match="inside the model's folder"):
            Session(saved(location=location))
    for entries in ({"offset": 4}, {"offset": -1}, {"length": 1 << 50}, {"offset": "x"}, {"location": ""}):
        with pytest.raises(dj.InvalidArguments, match="cannot be read"):
            Session(saved(**{"location": "inside"} | entries))


def test_the_command_runs_and_exports(tmp_path, capsys):
    onnx.save(model([node("MatMul", "x,w", "../y")], {"x": X}, {"w": W}), path := str(tmp_path / "m.onnx"))
    np.save(given := str(tmp_path / "x.npy"), X)
    out = tmp_path / "out"
    assert cli.main(["run", path, "-i", f"x={given}", "-o", str(out), "--profile", "--vs", "onnxruntime"]) == 0
    np.testing.assert_allclose(np.load(out / "___y.npy"), X @ W, atol=1e-4)
    assert re.search(r"matmul.*onnxruntime: .*differs by up to", capsys.readouterr().out, re.DOTALL)
    assert cli.main(["run", path, "--dim", "x0=5", "--dim", "x1=64", "--weights", "s8", "--repeats", "1"]) == 0
    assert "float32[5, 16]" in capsys.readouterr().out
    assert cli.main(["export", path, "--dim", "x1=64", "--name", "net", "-o", str(out)]) == 0
    assert "float *result" in (out / "net.h").read_text()
    for words in (
        ["--dim", "n=1"],
        ["--dim", "x0=-1"],
        ["--dim", f"x0={10**15}"],
        ["-i", path],
        ["--repeats", "0"],
        [],
    ):
        assert cli.main(["run", path, *words]) == cli.USAGE_ERROR
    assert cli.main(["run", given]) == cli.USAGE_ERROR


@pytest.mark.parametrize("saved", [np.asfortranarray(X), X.astype(float), X.astype(">f4")])
def test_the_command_takes_floats_as_numpy_saves_them(tmp_path, saved):
    onnx.save(model([node("Neg", "x")], {"x": X}), path := str(tmp_path / "m.onnx"))
    np.save(given := str(tmp_path / "x.npy"), saved)
    assert cli.main(["run", path, "-i", given, "-o", str(tmp_path), "--repeats", "1"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), -X)


@pytest.mark.parametrize(("old", "new"), [(b"}", b"("), (b"'descr'", b"[1,2,3]"), (b"{'", b" \n")])
def test_the_command_refuses_a_damaged_array(tmp_path, old, new):
    onnx.save(model([node("Neg", "x")], {"x": X}), path := str(tmp_path / "m.onnx"))
    np.save(given := tmp_path / "x.npy", X)
    given.write_bytes(given.read_bytes().replace(old, new, 1))
    assert cli.main(["run", path, "-i", str(given)]) == cli.USAGE_ERROR


@pytest.mark.parametrize(("value", "fits"), [(7, True), (7.0, True), (2**31, False), (0.5, False), (np.nan, False)])
def test_the_command_takes_only_integers_that_fit(tmp_path, value, fits):
    onnx.save(model([node("Neg", "x")], {"x": np.int32([0])}), path := str(tmp_path / "m.onnx"))
    np.save(given := str(tmp_path / "x.npy"), [value])
    assert cli.main(["run", path, "-i", given, "--repeats", "1"]) == (0 if fits else cli.USAGE_ERROR)


def test_an_exported_model_runs():
    session, results = Session(layer()), [np.empty((3, 16), np.float32) for _ in range(2)]
    assert call(session.export({"x": X}), X, *results) == 0
    np.testing.assert_array_equal(results, session.run(None, {"x": X}))


def minilm(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences(batch, tokens):
    ids = np.random.default_rng(tokens).integers(1000, 20000, (batch, tokens))
    mask = (np.arange(tokens) < tokens - 3 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}


@pytest.mark.slow
def test_minilm_matches_onnx_runtime():
    session = Session(path := minilm("model"))
    for feed in (sentences(1, 7), sentences(2, 16), sentences(3, 50)):
        np.testing.assert_allclose(session.run(None, feed), oracle(path, feed), atol=2e-5)
    steps = session.explain(feed)
    assert steps.count("attention:") == 6 and int(re.search(r"in (\d+) steps", steps)[1]) <= 46


@pytest.mark.slow
def test_quantized_minilm_matches_onnx_runtime():
    """A last bit can move a value to its next code, after which all later layers round differently.

    So each quantizer is also given ONNX Runtime's own operand, and then every stretch between two must agree closely.
    """
    proto, feed = onnx.load(minilm("model_quantized")), sentences(3, 50)
    (y,), (expected,) = Session(proto).run(None, feed), oracle(proto.SerializeToString(), feed)
    (plain,) = oracle(minilm("model"), feed)
    assert np.linalg.norm(y - plain) < 1.1 * np.linalg.norm(expected - plain)
    quantizers = [each for each in proto.graph.node if each.op_type == "DynamicQuantizeLinear"]
    proto.graph.output.extend(helper.make_empty_tensor_value_info(each.input[0]) for each in quantizers)
    expected = oracle(proto.SerializeToString(), feed)
    for each, operand in zip(quantizers, expected[1:], strict=True):
        each.input[0] += " given"
        feed[each.input[0]] = operand
        proto.graph.input.append(helper.make_tensor_value_info(each.input[0], TensorProto.FLOAT, operand.shape))
    for y, z in zip(Session(proto).run(None, feed), expected, strict=True):
        np.testing.assert_allclose(y, z, atol=1e-5 * abs(z).max())
