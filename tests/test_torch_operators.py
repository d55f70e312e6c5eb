"""The table of ATen operators, against eager in float64: values, types, strides and gradients."""

import pytest

torch = pytest.importorskip("torch")

from support.backend import assert_native, compiled, fresh_compiler  # noqa: E402, F401

F, aten = torch.nn.functional, torch.ops.aten
sdpa = F.scaled_dot_product_attention


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def views(x):
    y = x * 2
    parts = [*y.split(2, -1), *y.split([1, 2], 1), *y.unbind(0), y[:, 1:, ::2], y[-1, :, None].squeeze(), y[0].t()]
    return [part + 1 for part in (*parts, y.permute(2, 0, 1).reshape(5, 6), y[:1].expand(4, -1, -1))] + [y.mT, y]


def movement(x):
    changed = x.clone()
    changed[:, 1:] = 3 * x[:, :2]
    changed[0] = 1.5
    joined = [torch.cat([x, x[:, :1], x.new_zeros(0)], 1), torch.stack([x, -x], -1), x.repeat(2, 1, 2, 1)]
    return [changed, *joined, x.flip(0, 2), F.pad(x, (1, -1, 0, 2), value=0.1), x.tril(1), x.triu(), x.roll(1, 2)]


def borders(x):
    return [F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate")]


def creation(x):
    filled = [torch.full((2,), 0.1, dtype=x.dtype), torch.ones_like(x.mT), x.new_full((1,), 2), torch.zeros(2).long()]
    return [*filled, torch.arange(3), torch.arange(1, 2, 0.25), x.new_ones(2), torch.tensor([1.0, 2.0]) + 1, x.clone()]


def activations(x):
    names = "gelu silu relu mish tanh sigmoid hardsigmoid hardswish hardtanh leaky_relu elu softplus logsigmoid"
    return [getattr(F, name)(x) for name in names.split()] + [F.gelu(x, approximate="tanh")]


def functions(x):
    anywhere = [
        getattr(torch, name)(x)
        for name in ["abs", "neg", "exp", "expm1", "sin", "cos", "erf", "floor", "ceil", "round", "trunc", "sign"]
    ]
    positive = [
        getattr(torch, name)(x.abs()) for name in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"]
    ]
    return [*anywhere, *positive, x**2, x.abs() ** 0.3, 2**x]


def pairs(a, b):
    sums = [a + b, torch.sub(a, b, alpha=0.1), 1 - a, a * b, a / b, a / 3, a.abs() ** b, a % b, a.fmod(b)]
    return [*sums, a.maximum(b), a.minimum(b), a.clamp(-0.1, 0.3), a.where(a > b, b), a.masked_fill(a < 0, -2.0)]


def integers(x):
    n = (x * 100).long()
    small, mask = n.to(torch.int8), n > 0
    whole = [n // 7, n % 7, n.div(-7, rounding_mode="trunc"), n & 5, ~n, n**2, n.abs(), n.clamp(min=3), n.relu()]
    wrapped = [small * small, -small, small + 200, small.sum(), n.int() + n, n.cumsum(1), n.sign()]
    masks = [mask & (x < 1), mask | ~mask, mask + mask, mask.logical_not(), mask.any(1), mask.all(), mask.sum(0)]
    mixed = [n * x, n.double() / 3, n == 3, n < 0.5, x.float() >= 0.1, x.isnan(), (1 / n).isinf(), x.bool(), mask * x]
    return whole + wrapped + masks + mixed


def reductions(x):
    sums = [x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.amax(1), x.amin(), x.var(1), x.std(), x.logsumexp(0)]
    return [*sums, *x.max(1), *x.min(-1, keepdim=True), x.argmax(), x.argmin(0), x.norm(dim=1), x.cumsum(1)]


def indexing(x):
    rows, columns = torch.tensor([2, 0, 2]), torch.tensor([[-1], [1]])
    each, part = torch.tensor([[[1, 0], [0, 2]]]), x[:1, :2, :2]
    reads = [F.embedding(rows, x[0], padding_idx=0), x.index_select(1, rows), x.gather(1, each), x[:, rows]]
    reads += [x[:, rows, columns], x[columns, :, rows]]
    writes = [x.scatter(1, each, part), x.scatter(1, each, 2.0), x.scatter_add(1, each, part), x.index_add(1, rows, x)]
    return [*reads, *writes, x.index_copy(1, rows[:2], x[:, 1:]), x.index_put((columns, rows), x[0], True)]


def products(a, b):
    scaled = torch.addmm(b[0], a[0], b, beta=0.5, alpha=2)
    return [a @ b, F.linear(a, b.T, b[0]), a @ a.mT, scaled, a[0] @ b[:, 0], torch.baddbmm(a[..., :3], a, a.mT)]


def attention(q, k, mask):
    repeated = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    masked = sdpa(q, repeated, repeated, mask.detach() > -1, scale=0.3)
    return [masked, sdpa(q, k, 2 * k, is_causal=True, enable_gqa=True), sdpa(q, repeated, repeated, mask)]


def convolutions(x, w):
    plain = [F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[:, :2], dilation=2, groups=2)]
    return [*plain, F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv1d(x[..., 0], w[..., 0], padding=1)]


def poolings(x):
    largest = [*F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x[0], 4, ceil_mode=True)]
    means = [F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)]
    return [*largest, *means, F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_avg_pool2d(x, 1)]


def norms(x, w):
    mean, variance = w.detach() * 2, w.detach().exp()
    rows = [F.layer_norm(x, (4,), w, -w), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,), w), F.group_norm(x, 2, w, w)]
    batches = [F.batch_norm(x, mean, variance, w, -w), F.batch_norm(x, None, None, training=True)]
    running = [mean.clone(), variance.clone()]
    return [*rows, *batches, F.batch_norm(x, *running, w, w, True), *running, x.softmax(1), x.log_softmax(-1)]


def losses(x):
    labels = torch.tensor([1, -100, 4])
    return [F.cross_entropy(x, labels), F.mse_loss(x, x.flip(0)), F.binary_cross_entropy_with_logits(x, x.sigmoid())]


CASES = {
    **{case: [(2, 3, 5)] for case in (views, movement, borders, creation, integers, reductions, indexing)},
    **{case: [(3, 5)] for case in (activations, functions, losses)},
    pairs: [(3, 5), (5,)],
    products: [(2, 3, 5), (5, 4)],
    attention: [(2, 4, 3, 8), (2, 2, 3, 8), (3, 3)],
    convolutions: [(2, 4, 6, 6), (4, 4, 3, 3)],
    poolings: [(2, 3, 6, 6)],
    norms: [(2, 4, 3, 4), (4,)],
}
WITHOUT_GRADIENTS = (borders, creation, integers)
QUICK_GRADIENTS = (attention, norms, losses)


@pytest.mark.parametrize("case", CASES)
def test_results_match_eager(case):
    operands = [real(*shape) for shape in CASES[case]]
    found, expected = compiled(case)(*operands), case(*operands)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12, check_stride=True)
    assert_native()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case in QUICK_GRADIENTS else pytest.mark.slow)
        for case in CASES
        if case not in WITHOUT_GRADIENTS
    ],
)
def test_gradients_match_eager(case):
    operands, found = [real(*shape).requires_grad_() for shape in CASES[case]], []
    for run in (compiled(case), case):
        results = [y for y in run(*operands) if y.requires_grad]
        torch.manual_seed(1)
        found.append(torch.autograd.grad(results, operands, [real(*y.shape) for y in results]))
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)
    assert_native()
