"""Building graphs of oneDNN's operations, their partitions, the constant cache, and the JSON form."""

import codecs
import gc
import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import normal, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit import LogicalTensor as T
from dnnjit import Op
from dnnjit.frontends.graph_api import serial

X, W, RESIDUAL = T(0, "f32", (5, 8)), T(1, "f32", (8, 19), property="constant"), T(2, "f32", (5, 19))
PRODUCT, SUM, Y = (T(id, "f32") for id in (3, 4, 5))


def layer(**options):
    return dj.Graph([Op("ReLU", SUM, Y), Op("MatMul", [X, W], PRODUCT), Op("Add", [PRODUCT, RESIDUAL], SUM)], **options)


def operands(rows=5):
    return [np.rint(4 * normal(*shape)) for shape in ((rows, 8), (8, 19), (rows, 19))]


def right(x, w, residual):
    return np.maximum(x @ w + residual, 0)


@pytest.fixture(autouse=True)
def empty_cache():
    yield dj.Graph.constant_cache(math.inf)
    dj.Graph.constant_cache(math.inf)


def kinds(partitions):
    return [[op.kind for op in partition.ops] for partition in partitions]


def test_ops_in_any_order_run_as_one_call(isa):
    graph, (x, w, residual) = layer(fpmath="bf16"), operands()
    assert (graph.inputs, graph.outputs) == ((X, W, RESIDUAL), (Y,))
    assert_equal(same_on_any_threads(lambda: graph(x, w, residual)), right(x, w, residual))
    assert_equal(pickle.loads(pickle.dumps(graph))({2: residual, 0: x, 1: w}), right(x, w, residual))
    assert len(graph.steps(x, w, residual)) == 1


def test_policies():
    assert kinds(layer().partitions()) == [["MatMul", "Add", "ReLU"]]
    assert kinds(layer().partitions("debug")) == [["MatMul"], ["Add"], ["ReLU"]]


def test_a_wildcard_cuts_the_path_around_it_and_an_end_keeps_a_tensor():
    a, b, c, d, e = (T(id, "f32", (3,)) for id in range(5))
    ops = [Op("Exp", a, b), Op("Wildcard", b, c), Op("Add", [b, c], d), Op("Abs", d, e), Op("End", d)]
    first, middle, last = dj.Graph(ops).partitions()
    assert [each.is_supported for each in (first, middle, last)] == [True, False, True]
    assert (first.outputs, last.inputs, last.outputs) == ((b,), (b, c), (d, e))
    assert_equal(last.compile()(np.float32([1, 2, 3]), np.float32([-5, 0, 0])), [[-4, 2, 3], [4, 2, 3]])
    for run in (middle.compile, lambda: dj.Graph(ops)(normal(3))):
        with pytest.raises(dj.Unimplemented, match="Wildcard 1"):
            run()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=12))
def test_partitions_can_run_in_their_order(draws):
    ops = [Op("Wildcard" if wild else "Add", [T(a % n), T(b % n)], T(n)) for n, (wild, a, b) in enumerate(draws, 1)]
    partitions, known = dj.Graph(ops[::-1]).partitions(), {0}
    for partition in partitions:
        assert {tensor.id for tensor in partition.inputs} <= known
        assert partition.is_supported or len(partition.ops) == 1
        known |= {tensor.id for tensor in partition.outputs}
    assert sum(len(partition.ops) for partition in partitions) == len(ops)


def test_compiling_infers_shapes_and_takes_layouts():
    (partition,) = layer().partitions()
    inputs, arrays = [replace(X, shape=(7, 8)), replace(RESIDUAL, shape=(7, 19))], operands(7)
    assert partition.compile(inputs).query(Y.id) == T(Y.id, "f32", (7, 19), (19, 1))
    for layout, strides in (("ba", (4, 28)), ((32, 1), (128, 4)), ("any", (76, 4))):
        result = partition.compile(inputs, [replace(Y, layout=layout)])(*arrays)
        assert result.strides == strides
        assert_equal(result, right(*arrays))
    assert_equal(written(lambda out: partition.compile(inputs)(*arrays, out=out), (7, 19)), right(*arrays))


def test_an_in_place_pair_and_any_other_overlap_are_right():
    compiled, (x, w, residual) = layer().partitions()[0].compile(), operands()
    want = right(x, w, residual)
    assert compiled.inplace_ports == [(RESIDUAL.id, Y.id)]
    assert_equal(compiled(x, w, residual, out={Y.id: residual}), want)
    square = T(0, "f32", (9, 9))
    turn = dj.Partition(Op("StaticTranspose", square, T(1), order=[1, 0])).compile()
    want = (values := normal(9, 9).copy()).T.copy()
    assert turn.inplace_ports == []
    assert_equal(turn(values, out=values), want)


def test_an_in_place_pair_needs_no_temporary():
    wide, sizes = T(0, "f32", (64, 512)), []
    partition = dj.Graph([Op("Exp", wide, SUM), Op("Add", [SUM, wide], Y)]).partitions()[0]
    compiled = partition.compile(allocator=lambda size, _: sizes.append(size) or bytearray(size))
    x = np.zeros(wide.shape, np.float32)
    assert_equal(compiled(x, out=x), np.ones(wide.shape))
    assert sizes[0] < x.nbytes


def test_a_host_scalar_is_read_at_each_call():
    compiled = dj.Partition(Op("Multiply", [X, T(1, "f32", property="host_scalar")], Y)).compile()
    compiles = dj.cache_info().compiles
    for factor in (2, 0.5):
        assert_equal(compiled(normal(5, 8), factor), normal(5, 8) * factor)
    assert dj.cache_info().compiles == compiles


def test_constants_are_read_once_and_end_with_their_array():
    compiled, (x, w, residual) = layer().partitions()[0].compile(), operands()
    want = right(x, w, residual)
    assert_equal(compiled(x, w, residual), want)
    w[...] = 0
    assert_equal(compiled(x, w[:], residual), want)
    assert dj.Graph.constant_cache().entries == 1
    for seed in range(5):  # the allocator hands out the same address again
        w = np.rint(normal(8, 19, seed=seed))
        assert_equal(compiled(x, w, residual), right(x, w, residual))
    assert dj.Graph.constant_cache().entries == 1
    del compiled
    gc.collect()
    assert dj.Graph.constant_cache().megabytes == 0


@pytest.mark.parametrize("capacity", [0, 1e-4])
def test_constants_that_do_not_fit_are_read_afresh(capacity):
    dj.Graph.constant_cache(capacity)
    compiled, (x, w, residual) = layer().partitions()[0].compile(), operands()
    for _ in range(2):
        w += 1
        assert_equal(compiled(x, w, residual), right(x, w, residual))
    assert dj.Graph.constant_cache().entries == 0


def test_the_users_scratchpad_and_allocator():
    ops = [Op("MatMul", [X, W], PRODUCT), Op("MatMul", [PRODUCT, W], Y, transpose_b=True)]
    (partition,), (x, w, _), asked = dj.Graph(ops).partitions(), operands(), []
    compiled = partition.compile()
    scratchpad = np.full(compiled.scratchpad_size, 0xFF, np.uint8)
    assert_equal(compiled(x, w, scratchpad=scratchpad), x @ w @ w.T)
    assert (scratchpad != 0xFF).any()
    compiled = partition.compile(allocator=lambda size, _: asked.append(size) or bytearray(size))
    assert_equal(compiled(x, w), x @ w @ w.T)
    assert len(asked) == 1


def test_quantized_constant_weights():
    ops = [
        Op(
            "Dequantize",
            T(9, "s8", (19, 8), property="constant"),
            T(1, "f32"),
            scales=[0.5] * 19,
            qtype="per_channel",
            axis=0,
        )
    ]
    ops += [
        Op("Dequantize", T(8, "u8", (5, 8)), X, scales=[0.25], zps=[7]),
        Op("MatMul", [X, T(1)], Y, transpose_b=True),
    ]
    x, w = abs(9 * normal(5, 8)).astype(np.uint8), (9 * normal(19, 8)).astype(np.int8)
    assert_close(dj.Graph(ops).partitions()[0].compile()(w, x), (x - 7.0) @ w.T / 8)


def test_torch_tensors_give_tensors():
    torch, arrays = pytest.importorskip("torch"), operands()
    assert_equal(layer().partitions()[0].compile()(*map(torch.tensor, arrays)).numpy(), right(*arrays))


def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(tmp_path):
    text = layer(fpmath="tf32").to_json(path := tmp_path / "clean.json")
    (marked := tmp_path / "marked.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    for source in (path, str(marked), text, "\ufeff" + text, marked.read_bytes(), json.loads(text)):
        assert dj.Graph.from_json(source).to_json() == text
    assert_equal(dj.Graph.from_json(marked)(*operands()), right(*operands()))


def changed(*path):
    *keys, last, value = path
    place = document = json.loads(layer().to_json())
    for key in ("graph", *keys):
        place = place[key]
    place[last] = value
    return document


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: layer().to_json()[:-40], "not whole, valid JSON"),
        (lambda: "", "not whole, valid JSON"),
        (lambda: b"\xff\x00\xfe{", "not whole, valid JSON"),
        (lambda: "[" * 100_000, "not whole, valid JSON"),
        (lambda: "absent.json", "no file"),
        (lambda: "{}", "'graph' is missing"),
        (lambda: b" " * (serial.MOST_BYTES + 1), "larger than 64 MiB"),
        (lambda: changed(1, "kind", "Matmul"), r"graph\[1\].*did you mean MatMul"),
        (lambda: changed(1, "id", 0), "give each op its own"),
        (lambda: changed(1, "attrs", {"transposed": {"value": 1}}), "no attribute 'transposed'"),
        (lambda: changed(1, "inputs", 0, "shape", [5, 9]), "MatMul 1: matmul: "),
        (lambda: changed(0, "outputs", 0, "shape", [5, 20]), r"declared \(5, 20\), but is \(5, 19\)"),
        (lambda: changed(0, "inputs", 0, "dtype", "bf16"), "one type and shape"),
        (lambda: changed(0, "outputs", 0, "id", 3), "a result of both"),
        (lambda: changed(2, "inputs", 1, "id", 5), "has a cycle"),
        (lambda: changed(1, "inputs", 0, "stride", [2**45, 1]), "this machine has"),
    ],
)
def test_a_bad_file_is_explained(source, message):
    with pytest.raises(dj.InvalidArguments, match=f"from_json: .*{message}"):
        dj.Graph.from_json(source())


def places(node, path=()):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*path, key)
        yield from places(node[key], (*path, key))


@settings(max_examples=300)
@given(st.data())
def test_any_damage_to_a_file_gives_a_graph_or_an_error(data):
    path = data.draw(st.sampled_from(list(places(json.loads(layer().to_json())["graph"]))))
    value = data.draw(
        st.sampled_from([None, -1, 0, 3, 2**70, 1.5, math.nan, "", "f16", [], [[]], [0, 2**61], {}, True])
    )
    try:
        assert len(dj.Graph.from_json(changed(*path, value)).ops) == 3
    except dj.Error as error:
        assert str(error).startswith("from_json: ")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Op("Clamp", X, Y, min=0), "max has no default"),
        (lambda: Op("Add", X, Y), "1 inputs; use 2"),
        (lambda: Op("SoftMax", X, Y, mode="fast"), "use one of none, inf_as_zero"),
        (lambda: T(0, "f32", (2, 3), "aB8b"), "blocked"),
        (lambda: layer().finalize().add_op(Op("Abs", Y, T(9))), "finalized"),
        (lambda: layer()(*operands()[:2]), "give the 3 tensors"),
        (lambda: layer()(*(x.astype(np.float16) for x in operands())), "input 0 has type f16"),
        (lambda: layer().partitions("fastest"), "use one of fusion, debug"),
        (lambda: layer().partitions()[0].compile([Y]), "the partition's are"),
        (lambda: layer().partitions()[0].compile([], [T(5, "f32", (5, 3))]), "the inputs make it"),
        (lambda: layer().partitions()[0].compile()(*operands(6)), "was compiled for"),
        (lambda: dj.Partition(Op("Abs", T(0, "f32", (None, 3)), Y)).compile(), "give all of both"),
        (lambda: dj.Partition(Op("Add", [X, T(1, "f32", (8,))], Y, auto_broadcast="none")).compile(), "is none"),
        (lambda: dj.Graph.constant_cache(-1), "use megabytes"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        call()
