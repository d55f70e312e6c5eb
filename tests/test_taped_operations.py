"""Every operation that has a gradient, inside a compiled function."""

import numpy as np
import pytest
from support.arrays import normal
from support.autograd import check, torch

import dnnjit as dj

F = torch.nn.functional
NAMES = sorted(set(dj.backward.__all__) & set(dj.__all__))
IMAGE, MATRIX, INDICES = (2, 4, 5, 6), (5, 8), np.int64([2, 0, 2])
CONDITION = normal(*MATRIX, seed=7) > 0
KEPT = torch.tensor(dj.dropout(np.ones(MATRIX), 0.25, seed=3, offset=2))


def lstm(x, w, u, bias, h, c):
    ys, h, c = [], h[0, 0], c[0, 0]
    for step in x:
        i, f, g, o = (step @ w[0, 0].flatten(1) + h @ u[0, 0].flatten(1) + bias.flatten()).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        ys.append(h := o.sigmoid() * c.tanh())
    return torch.stack(ys) + h * c


def our_lstm(*operands):
    y, h, c = dj.rnn(*operands, cell="lstm")
    return y + h[0] * c[0]


def vanilla(x, w, u):
    ys = [torch.zeros(x.shape[1], u.shape[2], dtype=x.dtype)]
    for step in x.flip(0):
        ys.append((step @ w[0, 0, :, 0] + ys[-1] @ u[0, 0, :, 0]).tanh())
    return torch.stack(ys[:0:-1])


# The operation that is tried, a function that calls it, the same in PyTorch, and the operands' shapes.
CASES = [
    ("eltwise", lambda x: dj.eltwise(x, "elu", 0.5), lambda x: F.elu(x, 0.5), MATRIX),
    ("eltwise", lambda x: dj.eltwise(x, "tanh", dropout=dj.Dropout(0.25, 3, 2)), lambda x: x.tanh() * KEPT, MATRIX),
    ("binary", lambda a, b: dj.binary(a, b, "max"), torch.maximum, MATRIX, (8,)),
    ("select", lambda a, b: dj.select(CONDITION, a, b), lambda a, b: a.where(torch.tensor(CONDITION), b), MATRIX, (8,)),
    ("prelu", dj.prelu, F.prelu, MATRIX, (8,)),
    ("dropout", lambda x: dj.dropout(x, 0.25, seed=3, offset=2), lambda x: x * KEPT, MATRIX),
    ("dropout", lambda x: dj.dropout(x, 0.25, seed=3, offset=2, return_mask=True)[0], lambda x: x * KEPT, MATRIX),
    ("matmul", dj.matmul, lambda a, b, c: a @ b + c, (2, 5, 3), (3, 8), (8,)),
    (
        "matmul",
        lambda a, b, c: dj.matmul(a, b, dropout=dj.Dropout(0.25, 3, 2), post_ops=[("mul", c), "tanh"]),
        lambda a, b, c: (a @ b * KEPT * c).tanh(),
        *[(5, 3), (3, 8), (8,)],
    ),
    (
        "grouped_matmul",
        lambda a, b, c: dj.grouped_matmul(a, b, np.int32([2, 5]), c),
        lambda a, b, c: torch.cat([a[:2] @ b[0] + c[0], a[2:] @ b[1] + c[1]]),
        *[MATRIX, (2, 8, 3), (2, 3)],
    ),
    (
        "gemm",
        lambda a, b, c: dj.gemm(a, b, c, alpha=2, beta=0.5, trans_b=True),
        lambda a, b, c: 2 * a @ b.T + 0.5 * c,
        *[MATRIX, (3, 8), (5, 3)],
    ),
    ("inner_product", dj.inner_product, F.linear, MATRIX, (3, 8), (3,)),
    ("softmax", lambda x: dj.softmax(x, 0), lambda x: x.softmax(0), MATRIX),
    ("log_softmax", lambda x: dj.log_softmax(x, 0), lambda x: x.log_softmax(0), MATRIX),
    ("safe_softmax", lambda x: dj.safe_softmax(x, return_stats=True)[0], lambda x: x.softmax(-1), MATRIX),
    (
        "layer_norm",
        lambda *given: dj.layer_norm(*given, eps=0.1, return_stats=True)[0],
        lambda x, g, b: F.layer_norm(x, (8,), g, b, 0.1),
        *[MATRIX, (8,), (8,)],
    ),
    ("rms_norm", lambda x, g: dj.rms_norm(x, g, eps=0.1), lambda x, g: F.rms_norm(x, (8,), g, 0.1), MATRIX, (8,)),
    ("batch_norm", dj.batch_norm, lambda x, g, b: F.batch_norm(x, None, None, g, b, True), IMAGE, (4,), (4,)),
    (
        "group_norm",
        lambda x, g, b: dj.group_norm(x, 2, g, b),
        lambda x, g, b: F.group_norm(x, 2, g, b),
        *[IMAGE, (4,), (4,)],
    ),
    ("reorder", lambda x: dj.reorder(x, "nhwc")[:, 1:3], lambda x: x[:, 1:3], IMAGE),
    ("reorder", lambda x: dj.eltwise(dj.reorder(x, "nChw8c"), "tanh"), torch.tanh, IMAGE),
    ("concat", lambda a, b: dj.concat((a, b, a), 1), lambda a, b: torch.cat((a, b, a), 1), MATRIX, (5, 3)),
    ("sum", lambda a, b: dj.sum([a, b, a], [1, 2, 4]), lambda a, b: 5 * a + 2 * b, MATRIX, MATRIX),
    ("sum", lambda a, b, s: dj.sum([a, b], s), lambda a, b, s: a * s[0] + b * s[1], MATRIX, MATRIX, (2,)),
    ("shuffle", lambda x: dj.shuffle(x, 2), lambda x: F.channel_shuffle(x, 2), (2, 6, 3)),
    ("reduce", lambda x: dj.reduce(x, "max", (0, 2)), lambda x: x.amax((0, 2)), IMAGE),
    ("cast", lambda x: dj.cast(dj.cast(x, "f64") * x, "f32"), torch.square, MATRIX),
    ("cumsum", lambda x: dj.cumsum(x, 0, reverse=True), lambda x: x.flip(0).cumsum(0).flip(0), MATRIX),
    ("pad", lambda x: dj.pad(x, [(1, 0), (2, 3)], value=4), lambda x: F.pad(x, (2, 3, 1, 0), value=4), MATRIX),
    (
        "conv",
        lambda *given: dj.conv(*given, stride=2, padding=1, groups=2),
        lambda *given: F.conv2d(*given, 2, 1, 1, 2),
        *[IMAGE, (6, 2, 3, 3), (6,)],
    ),
    (
        "deconv",
        lambda *given: dj.deconv(*given, stride=2, padding=1, output_padding=1),
        lambda *given: F.conv_transpose2d(*given, 2, 1, 1),
        *[IMAGE, (4, 3, 3, 3), (3,)],
    ),
    ("pool", lambda x: dj.pool(x, "max", 2, return_indices=True)[0], lambda x: F.max_pool2d(x, 2), IMAGE),
    ("pool", lambda x: dj.pool(x, "avg_include_padding", 3, padding=1), lambda x: F.avg_pool2d(x, 3, 3, 1), IMAGE),
    (
        "resample",
        lambda x: dj.resample(x, algorithm="linear", factors=1.5),
        lambda x: F.interpolate(x, (7, 9), mode="bilinear"),
        IMAGE,
    ),
    ("lrn", lambda x: dj.lrn(x, 3, alpha=0.5, k=2), lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2), IMAGE),
    ("rnn", our_lstm, lstm, (3, 2, 5), (1, 1, 5, 4, 3), (1, 1, 3, 4, 3), (1, 1, 4, 3), (1, 1, 2, 3), (1, 1, 2, 3)),
    (
        "rnn",
        lambda *given: dj.rnn(*given, cell="vanilla", direction="reverse")[0],
        vanilla,
        *[(3, 2, 5), (1, 1, 5, 1, 3), (1, 1, 3, 1, 3)],
    ),
    (
        "attention",
        lambda *given: dj.attention(*given, scale=0.3),
        lambda *given: F.scaled_dot_product_attention(*given, scale=0.3),
        *[(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 4), (3, 5)],
    ),
    (
        "gated_mlp",
        dj.gated_mlp,
        lambda x, gate, up, down: (F.silu(x @ gate) * (x @ up)) @ down,
        *[MATRIX, (8, 6), (8, 6), (6, 3)],
    ),
    ("gather", lambda x: dj.gather(x, INDICES, 1), lambda x: x[:, INDICES], MATRIX),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_against_autograd(case):
    _, function, reference, *shapes = case
    check(dj.compile(function), reference, *(normal(*shape, seed=seed) for seed, shape in enumerate(shapes)))


def test_every_rule_has_a_case():
    assert sorted({name for name, *_ in CASES}) == NAMES


def test_a_primitive_has_its_operations_gradient():
    layer = dj.plan(dj.matmul, dj.Desc(MATRIX, "f32"), dj.Desc((8, 3), "f32"))
    check(dj.compile(lambda a, b: layer(a, b)), torch.matmul, normal(*MATRIX), normal(8, 3))
