"""Every kind of oneDNN's Graph operations, with the options that change its meaning, against bench's oracle."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import guarded

import dnnjit as dj
from dnnjit.bench.graphs import filling
from dnnjit.bench.oracles.graphs import check

ROW, NCX, NXC, C = (3, 19), (2, 6, 7, 5), (2, 7, 5, 6), (6,)
FIRST = {"data_format": "NCX"}
WINDOW = {"strides": [2, 1], "pads_begin": [1, 0], "pads_end": [0, 2]}
POOL = {**WINDOW, "kernel": [3, 3]}
ACTIVATIONS = {
    **{kind: {} for kind in ("Abs", "HardSwish", "Mish", "ReLU", "Sigmoid", "Sqrt", "Tanh")},
    "Clamp": {"min": -0.5, "max": 1.25},
    "Elu": {"alpha": 0.5},
    "GELU": {"mode": "gelu_tanh"},
    "HardSigmoid": {"alpha": 0.5, "beta": 0.25},
    "SoftPlus": {"beta": 2.0},
}
BINARY = ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference")
REDUCTIONS = ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")
SCALES = {"scales": [0.03, 0.05, 0.02], "zps": [3, 9, 0], "qtype": "per_channel", "axis": 0}

# The kind, each input's shape or (type, shape), the number or the types of the outputs, and the attributes.
CASES = [
    *((kind, [ROW], 1, options) for kind, options in ACTIVATIONS.items()),
    *((f"{kind}Backward", [ROW, ROW], 1, options) for kind, options in ACTIVATIONS.items()),
    *((kind, [ROW], 1, {}) for kind in ("Exp", "Log", "Reciprocal", "Round", "Square", "Reorder", "LogSoftmax")),
    ("TanhBackward", [ROW, ROW], 1, {"use_dst": False}),
    ("LeakyReLU", [ROW], 1, {"alpha": 0.25}),
    ("Pow", [ROW], 1, {"beta": 1.75}),
    *((kind, [(3, 1), (2, 1, 19)], 1, {}) for kind in BINARY),
    ("GreaterEqual", [ROW, (19,)], ["boolean"], {}),
    ("Select", [("boolean", (3, 1)), ROW, (19,)], 1, {}),
    *((f"Reduce{kind}", [NCX], 1, {"axes": [1, -1]}) for kind in REDUCTIONS),
    ("ReduceL2", [ROW], 1, {}),
    ("BiasAdd", [NCX, C], 1, FIRST),
    ("BiasAddBackward", [NXC], 1, {}),
    ("PReLU", [NCX, C], 1, FIRST),
    ("PReLU", [NCX, (5,)], 1, {**FIRST, "per_channel_broadcast": False}),
    ("PReLUBackward", [NCX, C, NCX], 2, FIRST),
    ("Dropout", [ROW, ("s64", ()), ("s64", ()), ()], ["f32", "u8"], {}),
    ("GenIndex", [NCX], ["s32"], {"axis": -2}),
    ("Concat", [ROW, (3, 2), (3, 1)], 1, {"axis": -1}),
    ("TypeCast", [ROW], ["bf16"], {}),
    ("StaticReshape", [NCX], 1, {"shape": [0, -1, 5], "special_zero": True}),
    ("StaticTranspose", [NCX], 1, {"order": [-1, 0, 2, 1]}),
    ("Quantize", [ROW], ["u8"], SCALES),
    ("Quantize", [ROW], ["f8_e4m3"], {"scales": [0.25]}),
    ("Dequantize", [("s8", ROW)], 1, SCALES),
    ("DynamicQuantize", [ROW, (19,), ("s32", (19,))], ["s8"], {"qtype": "per_channel"}),
    ("DynamicQuantize", [NCX, (2, 7)], ["s8"], {"mask": 5}),
    ("DynamicDequantize", [("u8", ROW), (1,)], 1, {}),
    ("DynamicDequantize", [("s4", (8, 3)), (2, 3), ("s4", (2, 3))], 1, {"qtype": "per_group", "group_shape": [4, 1]}),
    ("SoftMax", [NCX], 2, {}),
    ("SoftMax", [ROW], 2, {"mode": "inf_as_zero"}),
    ("SoftMaxBackward", [NCX, NCX], 1, {}),
    ("LogSoftmaxBackward", [ROW, ROW], 1, {}),
    ("MatMul", [(2, 19, 3), (5, 19), (5,)], 1, {"transpose_a": True, "transpose_b": True}),
    ("MatMul", [(19,), (2, 19, 3)], 1, {"transpose_a": True}),
    ("Convolution", [NXC, (3, 2, 3, 4), (4,)], 1, {**WINDOW, "groups": 2, "dilations": [1, 2]}),
    ("Convolution", [NCX, (4, 6, 2, 2)], 1, {**FIRST, "weights_format": "OIX", "auto_pad": "same_lower"}),
    ("ConvTranspose", [NXC, (3, 3, 2, 6), (4,)], 1, {**WINDOW, "groups": 2, "output_padding": [1, 0]}),
    ("ConvTranspose", [NXC, (3, 2, 4, 6)], 1, {"strides": [2, 1], "auto_pad": "SAME_UPPER"}),
    ("ConvolutionBackwardData", [(2, 3, 5, 4), (3, 3, 3, 4)], 1, {**WINDOW, "groups": 2, "dst_shape": NXC}),
    ("ConvolutionBackwardWeights", [NXC, (2, 3, 5, 4)], 1, {**WINDOW, "groups": 2, "weights_shape": [3, 3, 3, 4]}),
    ("ConvTransposeBackwardData", [NXC, (3, 3, 6, 4)], 1, WINDOW),
    ("ConvTransposeBackwardWeights", [(2, 3, 5, 4), NXC], 1, {**WINDOW, "weights_shape": [3, 3, 6, 4]}),
    ("MaxPool", [NXC], 1, {**POOL, "rounding_type": "ceil", "dilations": [1, 2]}),
    *(("AvgPool", [NXC], 1, {**POOL, "rounding_type": "ceil", "exclude_pad": flag}) for flag in (False, True)),
    ("MaxPoolBackward", [NXC, (2, 3, 5, 6)], 1, POOL),
    ("AvgPoolBackward", [(2, 3, 5, 6)], 1, {**POOL, "exclude_pad": True, "src_shape": NXC}),
    ("Interpolate", [NXC], 1, {"mode": "bilinear", "scales": [1.5, 0.5]}),
    ("InterpolateBackward", [NCX, (2, 6, 9, 4)], 1, {**FIRST, "mode": "nearest", "sizes": [9, 4]}),
    ("BatchNormInference", [NXC, C, C, C, C], 1, {"epsilon": 0.01}),
    *(("BatchNormForwardTraining", [NXC, *[C] * n], 5, {"epsilon": 0.01, "momentum": 0.9}) for n in (2, 4)),
    *(("BatchNormTrainingBackward", [NXC, NXC, *[C] * n], m, {"epsilon": 0.01}) for n, m in ((2, 1), (2, 3), (3, 2))),
    ("LayerNorm", [NCX, (7, 5), (5,)], 3, {"begin_norm_axis": 2}),
    ("LayerNormBackward", [NCX, NCX, (2, 6), (2, 6), (35,), (35,)], 3, {"begin_norm_axis": -2}),
    ("RMSNorm", [ROW, (19,)], 2, {}),
    ("GroupNorm", [NXC, C, C], 3, {"groups": 3}),
]


def single(kind, inputs, outputs, options):
    typed = [each if each and isinstance(each[0], str) else ("f32", each) for each in inputs]
    sources = [dj.LogicalTensor(i, *each) for i, each in enumerate(typed)]
    types = ["f32"] * outputs if isinstance(outputs, int) else outputs
    return dj.Op(kind, sources, [dj.LogicalTensor(100 + i, dtype) for i, dtype in enumerate(types)], **options)


def problem(graph, spoil=lambda array: array):
    """What the oracle finds wrong with the graph's one partition."""
    record, inputs = json.loads(graph.to_json()), {}
    for tensor in (each for op in record["graph"] for each in op["inputs"]):
        if declared := next((each for each in graph.inputs if each.id == tensor["id"]), None):
            filling.fill(record, tensor, array := np.empty(declared.shape, declared.desc.dtype))
            inputs[declared.id] = guarded(array)
    (partition,) = graph.partitions()
    results = partition.compile()(inputs)
    results = results if isinstance(results, tuple) else [results]
    return check(record, inputs, {tensor.id: spoil(result) for tensor, result in zip(partition.outputs, results)})


def test_every_kind_has_a_case():
    assert {case[0] for case in CASES} == set(dj.Op.KINDS) - {"End", "Wildcard"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_kind_alone(case):
    graph = dj.Graph([single(*case)])
    assert problem(graph) == ""
    assert "wrong" in problem(graph, lambda y: y * np.float32(1.01) if y.dtype == np.float32 else y[::-1, ::-1] * 0)


@pytest.mark.parametrize("case", [case for case in CASES if isinstance(case[2], int)][::7], ids=lambda case: case[0])
def test_a_kind_between_others_in_bf16(case):
    op = single(*case)
    before = dj.Op("TypeCast", dj.LogicalTensor(200, "bf16", op.inputs[0].shape), op.inputs[0])
    assert problem(dj.Graph([dj.Op("Tanh", op.outputs[0], dj.LogicalTensor(201, "bf16")), op, before])) == ""


@settings(max_examples=600)
@given(st.data())
def test_any_shape_or_attribute_gives_a_result_or_an_error(data):
    kind, inputs, outputs, options = data.draw(st.sampled_from(CASES))
    inputs, options = list(inputs), dict(options)
    if options and data.draw(st.booleans()):
        odd = [0, -1, 7, -9, 2**62, np.inf, np.nan, [], [0], [-1, -1], [2**62] * 2, [1] * 13, [0.0, np.inf], [0] * 4]
        options[data.draw(st.sampled_from(sorted(options)))] = data.draw(st.sampled_from(odd))
    else:
        shape = data.draw(st.sampled_from([(), (0,), (1,), (6,), (3, 0), ROW, (2, 0, 5, 6), NXC, (1,) * 6]))
        inputs[data.draw(st.integers(0, len(inputs) - 1))] = data.draw(st.sampled_from(["f32", "s8"])), shape
    try:
        assert all(tensor.is_known for tensor in dj.Partition(single(kind, inputs, outputs, options)).infer())
    except dj.Error as error:
        assert kind in str(error)


@pytest.mark.parametrize("mode", ["none", "inf_as_zero"])
def test_attention_is_one_kernel_and_keeps_its_softmax_mode(mode, isa):
    q, k, v, mask, scores, masked, weights, y = (dj.LogicalTensor(i, "f32") for i in range(8))
    graph = dj.Graph(
        [
            dj.Op("MatMul", [q, k], scores, transpose_b=True),
            dj.Op("Add", [scores, mask], masked),
            dj.Op("SoftMax", masked, weights, axis=-1, mode=mode),
            dj.Op("MatMul", [weights, v], y),
        ]
    )
    ones, hidden = np.ones((1, 2, 20, 8), np.float32), np.zeros((20, 20), np.float32)
    hidden[3] = -np.inf
    want = ones.copy()
    want[:, :, 3] = np.nan if mode == "none" else 0
    np.testing.assert_allclose(graph(ones, ones, hidden, ones), want, rtol=1e-6)
    assert ["attention" in step.kernel for step in graph.steps(ones, ones, hidden, ones)] == [True]
