"""Fused, quantized and old operators, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import check, model, node, oracle

import dnnjit as dj
from dnnjit.onnx import Session

random = np.random.default_rng(0)
F = np.float32


def reals(*shape):
    return random.standard_normal(shape, F)


def codes(*shape, dtype=np.uint8):
    """Signed ones have 7 bits, since ONNX Runtime's sums saturate without VNNI."""
    return random.integers(*((0, 256) if dtype is np.uint8 else (-63, 64)), shape).astype(dtype)


def scales(*shape):
    return random.uniform(0.01, 0.02, shape).astype(F)


def one(operator, inputs, outputs="y", fed=1, version=21, **attributes):
    """A node whose first `fed` inputs are given at run time. None leaves one out."""
    named = {f"i{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ",".join("" if x is None else f"i{i}" for i, x in enumerate(inputs))
    feed = dict(list(named.items())[:fed])
    constants = {name: x for name, x in named.items() if name not in feed}
    return lambda: check([node(operator, names, outputs, **attributes)], feed, constants, opset=version)


X, ROW = reals(2, 5, 16), reals(16)
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
IDS, ANGLES = np.int32(random.integers(0, 9, (2, 5))), [f(reals(12, 8)) for f in (np.cos, np.sin)]
U, Q = codes(2, 4, 6, 6), [F(0.05), np.uint8(121)]
WIDE, UNIT = [F(0.11), np.uint8(100)], [F(1 / 256), np.uint8(0)]
HEADS = {"num_heads": 4, "kv_num_heads": 2}
GQA = "ms.GroupQueryAttention"


def grouped(batch, tokens, past, last, packed=False):
    parts = [reals(batch, tokens, 16 * heads) for heads in (4, 2, 2)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    caches = [reals(batch, 2, past, 16) if past else None for _ in range(2)]
    for cache in caches if past else ():
        cache *= (np.arange(past) <= np.array(last)[:, None] - tokens)[:, None, :, None]
    return [*parts, *caches, np.int32(last), np.int32(past + tokens)]


CASES = {
    "gelu": one("ms.Gelu", [X]),
    "fast gelu": one("ms.FastGelu", [X, ROW]),
    "bias gelu": one("ms.BiasGelu", [X, ROW]),
    "quick gelu": one("ms.QuickGelu", [X], alpha=1.5),
    "rms": one("SimplifiedLayerNormalization", [X, ROW], epsilon=1e-3),
    "skip norm": one("ms.SkipLayerNormalization", [X, -X[::-1], ROW, -ROW, ROW * 2], "y,,,sum", 2, epsilon=1e-3),
    "skip rms": one("ms.SkipSimplifiedLayerNormalization", [X, X[::-1], ROW, -ROW], "y,,,sum", 2, epsilon=1e-3),
    "embed": one(
        "ms.EmbedLayerNormalization",
        [IDS, IDS % 2, reals(9, 16), reals(7, 16), reals(2, 16), ROW, -ROW, MASK],
        "y,lengths,sum",
        2,
    ),
    "fused conv": one(
        "ms.FusedConv",
        [reals(1, 4, 6, 6), reals(8, 4, 3, 3), reals(8), reals(1, 8, 6, 6)],
        pads=[1] * 4,
        activation="Clip",
        activation_params=[0.0, 6.0],
    ),
    "fused matmul": one("ms.FusedMatMul", [X, reals(2, 7, 16)], fed=2, alpha=0.5, transB=1),
    "turned batches": one("ms.FusedMatMul", [reals(5, 2, 3, 4), reals(2, 3, 5, 6)], fed=2, transBatchA=1, transA=1),
    "attention": one("ms.Attention", [X, reals(16, 48) / 4, reals(48), MASK], num_heads=2),
    "attention by lengths": one("ms.Attention", [X, reals(16, 48) / 4, reals(48), np.int32([3, 5])], num_heads=2),
    "attention with a past": one(
        "ms.Attention",
        [X, reals(16, 48) / 4, reals(48), None, reals(2, 2, 2, 3, 8)],
        "y,present",
        num_heads=2,
        unidirectional=1,
    ),
    "heads": one("ms.MultiHeadAttention", [X, -X, X * 2, reals(48), MASK, reals(1, 2, 5, 5)], fed=3, num_heads=2),
    "heads with a past": one(
        "ms.MultiHeadAttention",
        [X, -X, X * 2, None, None, None, reals(2, 2, 3, 8), reals(2, 2, 3, 8)],
        "y,k,v",
        num_heads=2,
        unidirectional=1,
    ),
    "prompt": one(GQA, [*grouped(2, 5, 0, [4, 4]), *ANGLES], "y,k,v", 5, **HEADS, do_rotary=1),
    "token": one(GQA, [*grouped(2, 1, 6, [6, 6], packed=True), *ANGLES], "y,k,v", 5, **HEADS, do_rotary=1),
    "unequal caches": one(GQA, [*grouped(2, 1, 6, [3, 6]), *ANGLES], "y,k,v", 5, **HEADS, do_rotary=1),
    "further prompt": one(GQA, grouped(1, 3, 4, [6]), "y,k,v", 7, **HEADS, softcap=2.0),
    "window": one(GQA, grouped(1, 6, 0, [5]), "y,k,v", 3, **HEADS, local_window_size=2),
    "rotary": one("ms.RotaryEmbedding", [reals(2, 5, 32), np.int64(IDS), *ANGLES], fed=2),
    "rotary from an offset": one("ms.RotaryEmbedding", [reals(2, 2, 5, 16), np.int64([3]), *ANGLES], interleaved=1),
    "4 bits": one("ms.MatMulNBits", [reals(3, 64), codes(24, 2, 16), scales(48)], K=64, N=24, bits=4, block_size=32),
    "4 bits, uneven": one(
        "ms.MatMulNBits",
        [reals(2, 3, 72), codes(10, 3, 16), scales(30), codes(20), None, reals(10)],
        K=72,
        N=10,
        bits=4,
        block_size=32,
    ),
    "8 bits": one(
        "ms.MatMulNBits", [reals(3, 64), codes(8, 2, 32), scales(16), codes(16)], K=64, N=8, bits=8, block_size=32
    ),
    "dynamic": one("ms.DynamicQuantizeMatMul", [X, codes(16, 8, dtype=np.int8), scales(8), np.zeros(8, np.int8)]),
    "to float": one("ms.MatMulIntegerToFloat", [codes(3, 16), codes(16, 8), F(0.1), scales(8), Q[1], codes(8)]),
    "qgemm": one(
        "ms.QGemm",
        [
            codes(9, 16),
            *Q,
            codes(8, 16, dtype=np.int8),
            scales(8),
            np.zeros(8, np.int8),
            np.int32(reals(8) * 99),
            *WIDE,
        ],
        transB=1,
        alpha=0.5,
    ),
    "qconv": one(
        "QLinearConv",
        [U, *Q, codes(8, 4, 3, 3, dtype=np.int8), scales(8), np.zeros(8, np.int8), *WIDE, np.int32(reals(8) * 999)],
        pads=[1] * 4,
    ),
    "qadd": one("ms.QLinearAdd", [U, *Q, codes(4, 1, 6), F(0.037), Q[1], *WIDE]),
    "qmul": one("ms.QLinearMul", [U, *Q, codes(4, 1, 6), F(0.037), Q[1], *WIDE]),
    "qsigmoid": one("ms.QLinearSigmoid", [U, *Q, *UNIT]),
    "qleaky": one("ms.QLinearLeakyRelu", [U, *Q, *WIDE], alpha=0.1),
    "qsoftmax": one("ms.QLinearSoftmax", [U, *Q, *UNIT], axis=-1, opset=13),
    "qpool": one("ms.QLinearAveragePool", [U, *Q, F(0.037), Q[1]], kernel_shape=[3, 3]),
    "qglobal": one("ms.QLinearGlobalAveragePool", [U, *Q, F(0.037), Q[1]]),
    "qconcat": one("ms.QLinearConcat", [*WIDE, U, *Q, U, *WIDE], fed=0, axis=1),
    "qwhere": one("ms.QLinearWhere", [U > 99, U, *Q, U[::-1], *WIDE, *WIDE]),
    "byte maxima": one("MaxPool", [U], kernel_shape=[3, 3], pads=[1] * 4),
    "old softmax": one("Softmax", [X], version=11),
    "old clip": one("Clip", [X], version=7, min=-0.5),
    "old slice": one("Slice", [X], version=9, starts=[1], ends=[-1], axes=[2]),
    "old pad": one("Pad", [X], version=9, pads=[0, 1, 2, 0, 0, 1], value=2.0),
    "old split": one("Split", [X], "a,b", version=11, axis=1, split=[2, 3]),
    "old resize": one("Resize", [reals(1, 2, 3, 4), F([1, 1, 2, 1.5])], version=10, mode="linear"),
    "old shrinking": one("Resize", [reals(1, 2, 7, 4), F([1, 1, 0.6, 1.5])], version=10),
    "nearest": one("Resize", [reals(1, 2, 6, 4), None, F([1, 1, 0.5, 3])]),
    "doubling": one("Resize", [reals(1, 2, 3, 4), None, F([1, 1, 2, 2])], mode="linear"),
    "corners": one(
        "Resize",
        [reals(1, 2, 3, 4), None, None, np.int64([1, 2, 7, 3])],
        mode="cubic",
        coordinate_transformation_mode="align_corners",
    ),
    "lstm": one(
        "LSTM",
        [
            X,
            reals(2, 12, 16),
            reals(2, 12, 3),
            reals(2, 24),
            np.int32([2, 1, 2, 1, 2]),
            *reals(2, 2, 5, 3),
            reals(2, 9),
        ],
        "y,h,c",
        hidden_size=3,
        direction="bidirectional",
    ),
    **{
        f"gru {early}": one(
            "GRU", [X, reals(1, 9, 16), reals(1, 9, 3), reals(1, 18)], "y,h", hidden_size=3, linear_before_reset=early
        )
        for early in (0, 1)
    },
    "einsum": one("Einsum", [X, reals(16, 3), reals(2, 3, 4)], fed=3, equation="btk,kj,bjn->nbt"),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_matches_onnx_runtime(name):
    CASES[name]()


@pytest.mark.parametrize(
    ("operator", "x", "w", "axis"),
    [
        ("MatMul", reals(9, 32), codes(32, 8, dtype=np.int8), 1),
        ("Conv", reals(1, 4, 6, 6), codes(8, 4, 3, 3, dtype=np.int8), 0),
    ],
)
def test_qdq_becomes_one_integer_kernel(operator, x, w, axis):
    nodes = [
        node("QuantizeLinear", "x,s,z", "xq"),
        node("DequantizeLinear", "xq,s,z", "xr"),
        node("DequantizeLinear", "w,ws", "wr", axis=axis),
        node(operator, "xr,wr", "p"),
        node("Relu", "p", "r"),
        node("QuantizeLinear", "r,s,z"),
    ]
    steps = check(nodes, {"x": x}, {"s": Q[0], "z": Q[1], "w": w, "ws": scales(8)}).explain({"x": x})
    assert "dequantize" not in steps
    assert f"{operator.lower()} + " in steps and "f32[" not in steps


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    "x",
    [
        np.float32([[-np.inf, 2, -np.inf, 2, np.inf], [np.inf, np.inf, 0, np.inf, 1]]),
        np.int64([[2**53 + 1, 2**53, -(2**63), 2**63 - 1, -(2**63)]]),
    ],
)
def test_top_k_takes_each_tie_once(x, largest):
    proto = model([node("TopK", "x,k", "y,i", largest=largest)], {"x": x}, {"k": np.int64([5])}).SerializeToString()
    for found, expected in zip(Session(proto).run(None, {"x": x}), oracle(proto, {"x": x}), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("operator", "constant", "attributes", "message"),
    [
        ("Resize", F([1, 2]), {"mode": "cubic", "cubic_coeff_a": np.inf}, "cubic_coeff_a is inf"),
        ("Expand", np.ones(33, np.int64), {}, "33"),
        ("Expand", np.int64([-1, 1]), {}, "-1"),
    ],
)
def test_a_senseless_node_is_refused(operator, constant, attributes, message):
    feed, names = {"x": reals(1, 4)}, "x,,c" if operator == "Resize" else "x,c"
    with pytest.raises(dj.InvalidArguments, match=message):
        Session(model([node(operator, names, "y", **attributes)], feed, {"c": constant})).run(None, feed)
