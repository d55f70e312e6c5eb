"""Valid calls of every public name, for the fuzzers to spoil. Extents that need not be equal differ."""

import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import dnnjit as dj
from dnnjit import backward, formulas, ukernel
from dnnjit.formulas import X


class Call(NamedTuple):
    function: Callable
    arguments: tuple
    options: dict


def call(function, /, *arguments, **options):
    return Call(function, arguments, options)


def r(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


A, B, Y, ROWS, COLUMNS = r(5, 8), r(8, 6), r(5, 6), r(5), r(8)
IMAGE, FILTERS, CHANNELS, SMALL = r(5, 4, 9, 7), r(6, 4, 3, 3), r(4), r(5, 4, 4, 3)
Q, K, V = r(5, 4, 3, 8), r(5, 2, 7, 8), r(5, 2, 7, 6)
BYTES = dj.Quantized(r(5, 8, dtype=np.uint8), 0.5, 3)
WEIGHTS = dj.Quantized(r(8, 6, dtype=np.int8), r(2, 6), r(2, 6, dtype=np.int8), group=(4, 1))
INDICES, OFFSETS = np.int64([2, 0, 1]), np.int32([2, 2, 5])
LSTM = r(3, 5, 6), r(1, 1, 6, 4, 7), r(1, 1, 7, 4, 7), r(1, 1, 4, 7), r(1, 1, 5, 7), r(1, 1, 5, 7)
GRU = r(4, 5, 7), r(2, 2, 7, 3, 7), r(2, 2, 7, 3, 7)
POST_OPS = ["relu", ("clip", 0, 6.0), ("add", r(6)), ("prelu", r(6)), ("select", Y, Y > 0), X * 2]
DROPOUT = dj.Dropout(0.5, 1, 2, r(5, 6, dtype=np.uint8))
WINDOW = {"stride": 2, "padding": [(1, 0), 1], "dilation": (1, 2)}

FORWARD = [
    call(dj.matmul, A, B, r(6), post_ops=POST_OPS),
    call(dj.matmul, r(3, 5, 8), B),
    call(dj.matmul, A, WEIGHTS, dropout=DROPOUT),
    call(dj.matmul, BYTES, r(8, 6, dtype=np.int8), post_ops=[("sum", 0.5, 1, "s8")], out=r(5, 6, dtype=np.uint8)),
    call(dj.matmul, A, B, out=dj.Quantized(r(5, 6, dtype=np.int8), r(5, 1), dynamic=True)),
    call(dj.matmul, dj.Sparse.packed(A), B, post_ops=[("stochastic_round", 3)], out_dtype="bf16"),
    call(dj.grouped_matmul, A, r(3, 8, 6), OFFSETS, r(3, 6)),
    call(dj.gemm, A, B, Y, alpha=2.0, beta=1.0),
    call(dj.inner_product, IMAGE, r(6, 4, 9, 7), r(6)),
    call(dj.conv, IMAGE, FILTERS, r(6), **WINDOW),
    call(dj.conv, IMAGE, FILTERS, padding=1, algorithm="winograd"),
    call(dj.conv, IMAGE, r(4, 1, 3, 2), groups=4, padding="same"),
    call(dj.conv, IMAGE, r(6, 4, 1, 1), post_ops=[("depthwise", r(6, 1, 3, 3), r(6), 2, 1)]),
    call(dj.conv, dj.Quantized(IMAGE.astype(np.uint8), 0.5, 3), FILTERS.astype(np.int8), padding=2),
    call(dj.deconv, IMAGE, r(4, 6, 3, 3), r(6), output_padding=1, **WINDOW),
    call(dj.deconv, r(5, 4, 9), r(4, 1, 3), groups=4, stride=2),
    call(dj.pool, IMAGE, "max", 3, return_indices=True, **WINDOW),
    call(dj.pool, IMAGE, "avg_exclude_padding", (3, 2), padding=1, ceil_mode=True),
    call(dj.pool, IMAGE, "avg_include_padding", None),
    call(dj.resample, IMAGE, (11, 3), "linear"),
    call(dj.resample, r(5, 4, 9), 6),
    call(dj.resample, IMAGE, factors=(1.5, 2.0)),
    call(dj.lrn, IMAGE, 3),
    call(dj.lrn, IMAGE, 3, algorithm="within_channel"),
    call(dj.eltwise, Y, "clip", 0.0, 6.0, post_ops=POST_OPS),
    call(dj.eltwise, BYTES, X * X),
    call(dj.binary, A, COLUMNS, "mul"),
    call(dj.binary, INDICES, 2, "shl"),
    call(dj.select, A > 0, A, 1.5),
    call(dj.prelu, A, COLUMNS),
    call(dj.softmax, Y, 0, dropout=DROPOUT),
    call(dj.log_softmax, A),
    call(dj.safe_softmax, A, return_stats=True),
    call(dj.layer_norm, A, COLUMNS, COLUMNS, return_stats=True),
    call(dj.rms_norm, A, COLUMNS, variance=ROWS),
    call(dj.batch_norm, IMAGE, CHANNELS, CHANNELS),
    call(dj.batch_norm, IMAGE, mean=CHANNELS, variance=CHANNELS),
    call(dj.group_norm, IMAGE, 2, CHANNELS, CHANNELS),
    call(dj.group_norm, IMAGE, 4),
    call(dj.reorder, IMAGE, "nChw8c"),
    call(dj.reorder, A, [1, 5], out_dtype="s8", compensation=["s8s8"], channels=[0]),
    call(dj.concat, [A, Y], 1),
    call(dj.sum, [A, A], [1.0, 2.0]),
    call(dj.shuffle, IMAGE, 2),
    call(dj.reduce, IMAGE, "norm_lp_sum", (0, 2), p=3.0),
    call(dj.reduce, A, "max"),
    call(dj.quantize, B, "u4", group=4),
    call(dj.quantize, A, "nvfp4", axis=1),
    call(dj.dequantize, WEIGHTS),
    call(dj.attention, Q, K, V, r(3, 7), causal="bottom_right", softcap=2.0, key_length=np.int32([7] * 5)),
    call(dj.attention, Q, K, V, dropout=dj.Dropout(0.5, 1), return_stats=True),
    call(dj.gated_mlp, A, B, B, r(6, 3)),
    call(dj.gather, A, INDICES, 1),
    call(dj.gather, WEIGHTS, r(3, 6, dtype=np.int32), along=True),
    call(dj.scatter, r(3, 8), INDICES, accumulate=True, out=r(5, 8)),
    call(dj.dropout, A, 0.5, seed=1, return_mask=True),
    call(dj.rnn, *LSTM, cell="lstm", lengths=np.int32([3, 2, 1, 0, 3]), w_peephole=r(1, 1, 3, 7)),
    call(dj.rnn, *GRU, cell="gru", direction="concat"),
    call(dj.rnn, r(4, 5, 7), *[r(6, 1, 7, 1, 7)] * 2, cell="vanilla"),
    call(
        dj.rnn,
        dj.Quantized(r(4, 5, 7, dtype=np.uint8), 0.5, 3),
        *[dj.Quantized(r(1, 1, 7, 3, 7, dtype=np.int8), 0.5)] * 2,
        cell="gru",
    ),
    call(dj.conv, r(5, 4, 9), r(6, 4, 9), padding=8, dilation=2),
    call(dj.conv, r(5, 4, 9, 7, 8), r(4, 1, 9, 7, 8), groups=4),
    call(dj.pool, r(5, 4, 9), "max", 9, stride=1, padding=8),
    call(dj.cast, A, "s64"),
    call(dj.full, (2, 3), 0.5),
    call(dj.arange, 1, 9, 2),
    call(dj.arange, 0.5, 4.0, 0.25),
    call(dj.iota, (2, 3), 0),
    call(dj.pad, A, [(2, 1), 3], "reflect"),
    call(dj.pad, A, 2, "wrap"),
    call(dj.pad, A, 2, "constant", 1.5),
    call(dj.cumsum, A),
    call(dj.argmax, A, 1),
    call(dj.argmin, A),
]


def backward_calls():
    y, _, _, workspace = dj.rnn(*LSTM, cell="lstm", return_workspace=True)
    rnn_saved = r(*y.shape), None, None, r(*workspace.shape)
    attended, log_sum = dj.attention(Q, K, V, return_stats=True)
    return [
        call(backward.eltwise, A, A, "elu", 0.5),
        call(backward.binary, A, A, COLUMNS, "div", wrt=["a", "b"]),
        call(backward.select, A, A > 0, A, COLUMNS),
        call(backward.prelu, A, A, COLUMNS),
        call(backward.dropout, Y, DROPOUT.mask, 0.5),
        call(backward.post_ops, Y, Y, POST_OPS[:4]),
        call(backward.matmul, Y, A, B, r(6)),
        call(backward.grouped_matmul, Y, A, r(3, 8, 6), OFFSETS),
        call(backward.gemm, Y, A, B, Y, beta=1.0),
        call(backward.inner_product, Y, A, r(6, 8), r(6)),
        *(call(function, A, A) for function in (backward.softmax, backward.log_softmax, backward.safe_softmax)),
        *(call(function, A, A) for function in (backward.reorder, backward.cast)),
        call(backward.layer_norm, A, A, COLUMNS, COLUMNS, ROWS, ROWS),
        call(backward.rms_norm, A, A, COLUMNS, None, ROWS),
        call(backward.batch_norm, IMAGE, IMAGE, *[CHANNELS] * 4),
        call(backward.group_norm, IMAGE, IMAGE, 2, CHANNELS, CHANNELS, r(5, 2), r(5, 2)),
        call(backward.concat, r(5, 14), [A, Y], 1),
        call(backward.sum, A, [A, A], [1.0, 2.0]),
        call(backward.shuffle, IMAGE, 2),
        call(backward.reduce, ROWS, A, "max", 1),
        call(backward.cumsum, A),
        call(backward.pad, A, [(2, 1), 3]),
        call(backward.conv, r(5, 6, 9, 7), IMAGE, FILTERS, r(6), padding=1),
        call(backward.conv, IMAGE, IMAGE, r(4, 1, 3, 3), groups=4, padding="same"),
        call(backward.conv, r(5, 6, 1), r(5, 4, 9), r(6, 4, 9)),
        call(backward.conv, r(5, 6, 9), r(5, 4, 9), r(6, 4, 3), dilation=7, padding="same", wrt=["w"]),
        call(backward.deconv, r(5, 6, 9, 7), IMAGE, r(4, 6, 3, 3), padding=1),
        call(backward.pool, SMALL, IMAGE, "max", 2),
        call(backward.pool, IMAGE, IMAGE, "avg_exclude_padding", 3, stride=1, padding="same"),
        call(backward.resample, r(5, 4, 6, 3), IMAGE, "linear"),
        call(backward.lrn, IMAGE, IMAGE, 3),
        call(backward.rnn, *rnn_saved, *LSTM, cell="lstm"),
        call(backward.rnn, *rnn_saved, *LSTM, cell="lstm", wrt=["w_iter"], add_to={"w_iter": LSTM[2]}),
        call(backward.attention, r(*attended.shape), Q, K, V, r(*attended.shape), r(*log_sum.shape)),
        call(backward.gated_mlp, r(5, 3), A, B, B, r(6, 3)),
        call(backward.gather, r(3, 8), INDICES, (5, 8)),
    ]


def described(*arguments):
    desc = dj.Desc(*arguments)
    assert pickle.loads(pickle.dumps(desc)) in {desc}, desc
    return repr(desc), desc.padded_shape, desc.strides, desc.nbytes, np.asarray(dj.Memory(desc))


def configured(**settings):
    """Nothing is written under a spoilt `cache_dir`."""
    with dj.config(**settings), dj.config(cache_dir=False):
        return dj.eltwise(A, "relu"), dj.cache_info(), dj.effective_isa()


def in_memory(*arguments):
    memory = dj.Memory(*arguments)
    memory.zero_padding()
    return dj.eltwise(memory, "relu"), np.asarray(memory)


def in_stream(*arguments):
    with dj.Stream(*arguments):
        return dj.eltwise(A, "relu")


def multiplied(make):
    return lambda *arguments: dj.matmul(make(*arguments), COLUMNS)


def traced(function):
    return lambda *arguments: dj.compile(lambda x: function(x, *arguments))(A)


def formula(function):
    return lambda *arguments: dj.eltwise(A, function(*arguments))


def assigned(x, index, value):
    (y := x.copy())[index] = value
    return y


def pulled_back(function, x, dy, wrt):
    return dj.vjp(function, x, wrt=wrt)[1](dy)


def brgemm(*sizes, **options):
    kernel = ukernel.Brgemm(*sizes, **options)
    return kernel.execute(A, B, [(0, 0)], r(5, 6), r(5, 6))


def tensors(*shapes):
    return [dj.LogicalTensor(number, "f32", shape) for number, shape in enumerate(shapes)]


def object_calls():
    """By the public name that each covers."""
    a, b, y = tensors((5, 8), (8, 6), (5, 6))
    blocked, op = dj.Desc((5, 16, 3), "f32", "aBc8b"), dj.Op("MatMul", [a, b], [y], id=0)
    graph, primitive = dj.Graph([op]).finalize(), dj.plan(dj.matmul, dj.Desc((5, 8), "f32"), B)
    function, (partition,) = dj.compile(lambda x: dj.matmul(x, B)), graph.partitions()
    compiled, kernel = partition.compile([a, b], [y]), ukernel.Brgemm(5, 6, 8)
    return {
        "Desc": [
            call(described, (5, 3), "s4", "aB4b"),
            call(described, [5, 3], np.float32, (1, 8)),
            call(blocked.sub_memory, (2, 8, 3), (1, 8, 0)),
            call(blocked.permute, (2, 0, 1)),
            call(blocked.reshape, (5, 1, 16, 3)),
            call(dj.Desc((None, 3), "f32").resolved, (2, 3)),
        ],
        "Memory": [call(in_memory, blocked, r(5, 16, 3), None), call(in_memory, blocked, None, dj.Engine())],
        "Sparse": [
            call(multiplied(dj.Sparse.coo), r(3), INDICES, [7, 1, 1], (5, 8)),
            call(multiplied(dj.Sparse.csr), r(3), INDICES, [0, 1, 3], (2, 8)),
            call(multiplied(dj.Sparse.packed), A),
        ],
        "Quantized": [call(lambda q: (dj.dequantize(q), q.shape), WEIGHTS)],
        "Dropout": [call(lambda dropout: dj.eltwise(Y, "relu", dropout=dropout), DROPOUT)],
        "pack": [call(lambda w: dj.matmul(A, dj.pack(w)), w) for w in (B, WEIGHTS)],
        "Packed": [call(multiplied(dj.Packed), A)],
        "unpickle": [],  # only `pickle` calls it, with what a trusted file holds
        "Engine": [call(dj.Engine, "cpu", 0)],
        "Stream": [call(in_stream, dj.Engine(), None)],
        "config": [
            call(configured, threads=2, max_isa="all", fpmath="bf16", verbose="none", flush_subnormals=False),
            call(configured, runtime="sequential", cache_dir="folder", cache_capacity=100),
        ],
        "effective_isa": [call(configured, max_isa="all")],
        "cache_info": [call(configured, cache_capacity=100)],
        "Expr": [call(formula(lambda a, b: (X + a) ** b), 1.5, 2), call(formula(lambda a: ((X > 0) & a) * X), X < 1)],
        "formulas": [
            call(formula(found), *{1: [X], 2: [X, 1.5], 3: [X > 0, X, 1.5]}[found.__code__.co_argcount])
            for name in formulas.__all__
            if callable(found := getattr(formulas, name))
        ],
        "plan": [call(dj.plan, dj.softmax, A, cache_blob=primitive.cache_blob(), impl=None)],
        "Primitive": [
            call(primitive, A, out=r(5, 6), scratchpad=r(99999), stream=dj.Stream()),
            call(primitive.backward, [0, "b"]),
        ],
        "vjp": [call(dj.vjp, dj.matmul, A, B, wrt=[0, "b"]), call(pulled_back, function, A, Y, wrt=[0])],
        "compile": [
            call(lambda fn, x, fuse: dj.compile(fn, fuse=fuse)(x), dj.softmax, A, True),
            call(function, A, scratchpad=r(99999)),
            call(function.explain, A),
            call(traced(lambda x, shape: x.reshape(shape)), (-1, 4)),
            call(traced(lambda x, axes: x.transpose(axes)), (1, 0)),
            call(traced(lambda x, *axes: x.swapaxes(*axes)), 1, 0),
            call(traced(lambda x, axis: x[None].squeeze(axis)), (0,)),
            call(traced(lambda x, shape: x.broadcast_to(shape) + 1), (3, 5, 8)),
            call(traced(lambda x, axis, dtype: x.sum(axis).astype(dtype)), 0, "f16"),
            call(traced(lambda x, index, *steps: x[index, slice(*steps)]), 1, 0, 6, 2),
            call(traced(assigned), (1, 2), 1.5),
        ],
        "traced": [call(traced(lambda x, y: x + dj.traced(y)), COLUMNS)],
        "export": [call(dj.export, dj.cast, A, dtype="f16", name="f", target="neon", system="linux", threads=2)],
        "LogicalTensor": [call(lambda *fields: dj.LogicalTensor(*fields).desc, 0, "f32", (5, 8), (1, 5), "constant")],
        "Op": [call(dj.Op, "MatMul", [a, b], [y], id=3, name="product", transpose_a=False)],
        "Graph": [
            call(lambda ops, fuse, mode: dj.Graph(ops, fuse, fpmath=mode)(A, B), [op], True, "bf16"),
            call(graph, A, B),
            call(graph, {0: A, 1: B}),
            call(graph.partitions, "debug"),
            call(dj.Graph.from_json, graph.to_json()),
            call(dj.Graph.constant_cache, 100.0),
        ],
        "Partition": [
            call(dj.Partition, op, 0),
            call(partition.infer, [a, b]),
            call(partition.compile, [a, b], [y]),
            call(compiled, A, B, out=[r(5, 6)]),
            call(compiled.query, 2),
        ],
        "ukernel": [
            call(brgemm, 5, 6, 8, 1, lda=8, ldb=6, ldc=6, ldd=6, a_dtype="f32", alpha=2.0, post_ops=["relu"]),
            call(kernel.execute, A, B, np.int64([[0, 0]]), r(5, 6), r(5, 6), a_scale=0.5, b_scale=r(6)),
            call(lambda *sizes, **more: ukernel.Transform(*sizes, **more).execute(B), 8, 6, "no_trans", out_ld=16),
            call(ukernel.Transform(8, 6).execute, B, r(1, 8, 64)),
        ],
    }
