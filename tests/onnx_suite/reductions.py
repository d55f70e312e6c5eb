"""Cases of the reductions, softmax, the norms and the products."""

from math import prod

import numpy as np

from onnx_suite.cases import EXACT, F32, S32, S64, SINGLE, generator, is_float

EPSILONS = (1e-3, 0.5)


@generator(*(f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()))  # noqa: SIM905
def reduction(d):
    shape, dtype, is_order = d.shape(empty=0.07), d.dtype(), d.operator in ("ReduceMax", "ReduceMin")
    x = d.tensor(shape, dtype) if is_order else d.terms(shape, dtype)
    if d.operator == "ReduceLogSum":
        x = np.asarray(abs(x) if is_float(dtype) else np.maximum(x, 0))
    if d.operator == "ReduceProd" and x.size > 30:  # whether a partial product overflows depends on the order
        x = np.where(d.numpy.random(shape) < 10 / x.size, x, np.ones_like(x))
    options = {"keepdims": d.maybe(0, 1), "noop_with_empty_axes": d.maybe(0, 1)}
    magnitude = 0 if is_order else 2 + x.size**0.5
    return d.node(x, axes=d.maybe(d.axes(x.ndim, 0)), judged={"magnitude": magnitude}, **options)


@generator("ArgMax", "ArgMin")
def position(d):
    x = d.tensor(d.shape(1), d.dtype())
    return d.node(x, axis=d.maybe(d.axis(x.ndim)), keepdims=d.maybe(0, 1), select_last_index=d.maybe(0, 1))


@generator("TopK")
def top_k(d):
    x = d.tensor(d.shape(1, 3), d.dtype())
    axis = d.axis(x.ndim)
    k = d.between(0 if d.opset >= 10 and d.flag(0.2) else min(1, x.shape[axis]), min(x.shape[axis], 5))
    options = {"largest": d.maybe(0, 0, 1), "sorted": d.maybe(1)}
    return d.node(x, k=k, K=np.int64([k]), axis=axis, outputs="y,i", judged=EXACT, **options)


@generator("CumSum")
def cumulative_sum(d):
    x = d.terms(d.shape(1), d.dtype())
    axis = np.array(d.axis(x.ndim), d.pick(S32, S64))
    return d.node(x, axis, exclusive=d.maybe(0, 1), reverse=d.maybe(0, 1), judged={"magnitude": 8})


@generator("Softmax", "LogSoftmax", "Hardmax")
def softmax(d):
    x = d.tensor(d.shape(1), d.dtype(), d.flag(), share=d.pick(0.05, 0.4))
    return d.node(x, axis=d.axis(x.ndim) if x.ndim < 2 or d.flag(0.7) else None)


def _spread(d, shape, dtype):
    """No two are close, since a norm of nearly equal values magnifies their rounding."""
    x, steps = d.terms(shape, dtype), d.numpy.permutation(prod(shape)).reshape(shape)
    return np.where(np.isfinite(x.astype(F32)), ((steps % 61 - 30) / 4).astype(dtype), x)


NORM = {"magnitude": 16}


@generator("LpNormalization")
def lp_normalization(d):
    x = d.terms(d.shape(1), d.dtype())
    return d.node(x, axis=d.maybe(d.axis(x.ndim)), p=d.maybe(1, 2))


@generator("MeanVarianceNormalization")
def mean_variance_normalization(d):
    axes = d.maybe(np.sort(d.axes(4) % 4))
    judged = {"magnitude": 64, "disputed": not d.has("epsilon")}  # the reference has one in every opset
    return d.node(_spread(d, d.shape(4, 4), d.dtype()), axes=axes, epsilon=d.maybe(*EPSILONS), judged=judged)


@generator("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization(d):
    x = _spread(d, d.shape(1), d.dtype())
    axis = d.axis(x.ndim) if d.opset >= 11 else -1
    shape = d.pick(x.shape[axis:], x.shape[axis:], d.within(x.shape))
    is_centred, is_own = d.operator == "LayerNormalization", d.operator == "RMSNormalization"
    scale = d.reals(*shape, dtype=d.dtype(1) if is_own and d.flag(0.3) else x.dtype)
    shift = d.maybe(d.reals(*shape, dtype=x.dtype)) if is_centred else None
    outputs = (
        d.pick("y", "y,mean", "y,mean,inverse", "y,,inverse") if is_centred else d.pick("y", "y" if is_own else "y,i")
    )
    options = {"axis": axis, "epsilon": d.maybe(*EPSILONS), "stash_type": d.maybe(1)}
    return d.node(x, scale, shift, outputs=outputs, judged=NORM, **options)


@generator("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")
def skip_normalization(d):
    x = _spread(d, d.shape(2, 3), d.dtype())
    skip = d.reals(*d.pick(x.shape, x.shape[-2:], (1, *x.shape[1:]) if x.ndim == 3 else x.shape), dtype=x.dtype)
    gamma, beta, bias = d.reals(3, x.shape[-1], dtype=x.dtype)
    options = {"beta": d.maybe(beta), "bias": d.maybe(bias), "epsilon": d.maybe(*EPSILONS)}
    return d.node(x, skip, gamma, outputs=d.pick("y", "y,,,sum"), judged=NORM, **options)


@generator("ms.EmbedLayerNormalization")
def embed_normalization(d):
    batch, tokens, width, dtype = d.size(0), d.size(0), d.pick(4, 17), d.dtype(2)
    ids, has_segments = (d.integers((batch, tokens), 0, 8, S32) for _ in range(3)), d.flag()
    words, positions, segments = d.reals(3, 9, width, dtype=dtype)
    mask = d.maybe((np.arange(tokens) < d.integers((batch, 1), 0, tokens)).astype(S32))
    inputs = [next(ids), next(ids) if has_segments else None, words, positions, segments if has_segments else None]
    inputs += [*d.reals(2, width, dtype=dtype), mask, d.maybe(next(ids)[: d.pick(1, batch)])]
    options = {"epsilon": d.maybe(*EPSILONS), "mask_index_type": d.maybe(1)}
    return d.node(*inputs, outputs=d.pick("y,lengths", "y,lengths,sum"), judged=NORM, **options)


@generator("BatchNormalization")
def batch_normalization(d):
    x = _spread(d, d.shape(2), d.dtype())
    scale, shift, mean, variance = d.reals(4, x.shape[1], dtype=x.dtype)
    is_training = d.has("training_mode") and d.flag(0.4)
    options = {"epsilon": d.maybe(*EPSILONS), "momentum": d.maybe(0.5), "training_mode": int(is_training)}
    outputs = "y,mean,variance" if is_training else "y"
    return d.node(
        x, scale, shift, mean, abs(variance), spatial=d.maybe(1), outputs=outputs, judged={"magnitude": 64}, **options
    )


@generator("InstanceNormalization", "GroupNormalization")
def group_normalization(d):
    (batch, channels, *image), groups = d.shape(3), d.between(1, 3)
    x = _spread(d, (batch, channels * groups, *image), d.dtype())
    scale, shift = d.reals(2, groups if d.has("num_groups") and d.opset < 21 else x.shape[1], dtype=x.dtype)
    return d.node(x, scale, shift, num_groups=groups, epsilon=d.pick(*EPSILONS), judged=NORM | SINGLE)


PRODUCT = {"magnitude": 16}


def factor_shapes(d, least_depth=0):
    """Of two operands that np.matmul takes."""
    batch, (rows, depth, columns) = d.shape(0, 2), d.shape(3, 3)
    depth = max(depth, least_depth)
    a, b = (*d.within(batch), rows, depth), (*d.within(batch), depth, columns)
    return a[-1:] if d.flag(0.15) else a, b[-2:-1] if d.flag(0.15) else b


@generator("MatMul")
def matmul(d):
    dtype = d.dtype()
    return d.node(*(d.terms(shape, dtype) for shape in factor_shapes(d)), judged=PRODUCT)


@generator("ms.FusedMatMul")
def fused_matmul(d):
    dtype, flags, shapes = d.dtype(), {}, factor_shapes(d)
    operands = [d.terms(shape, dtype) for shape in shapes]
    for i, side in enumerate("AB"):
        if operands[i].ndim > 1 and d.flag():
            operands[i], flags[f"trans{side}"] = operands[i].swapaxes(-1, -2).copy(), 1
        if len(shapes[0]) == len(shapes[1]) > 2 and d.flag():
            operands[i], flags[f"transBatch{side}"] = np.moveaxis(operands[i], -2, 0).copy(), 1
    return d.node(*operands, alpha=d.maybe(0.5, -2.0), judged=PRODUCT, **flags)


@generator("Gemm")
def gemm(d):
    (rows, depth, columns), dtype, flags = d.shape(3, 3), d.dtype(), {"transA": d.maybe(0, 1), "transB": d.maybe(0, 1)}
    d.has_edges &= is_float(dtype)  # only the reference has integers, and it scales them in f64
    a = d.terms((depth, rows) if flags["transA"] else (rows, depth), dtype)
    b = d.terms((columns, depth) if flags["transB"] else (depth, columns), dtype)
    c = d.terms(d.within((rows, columns)), dtype) if d.opset < 11 or d.flag(0.7) else None
    return d.node(a, b, c, alpha=d.maybe(1.0, 0.5, -2.0), beta=d.maybe(0.0, 1.0, 0.5, 3.0), judged=PRODUCT, **flags)


@generator("Einsum")
def einsum(d):
    sizes, dtype, batch = dict(zip("abcD", d.shape(4, 4))), d.dtype(), d.shape(0, 2) if d.flag(0.3) else None
    d.has_edges &= is_float(dtype)  # ONNX Runtime wraps its products but saturates its sums, in an order of its own
    terms, operands = [], []
    for _ in range(d.between(1, 3)):
        labels = (
            d.random.choices("abcD", k=d.between(0, 3)) if d.flag(0.3) else d.random.sample("abcD", d.between(1, 3))
        )
        leading = () if batch is None else tuple(d.pick(n, n, 1) for n in batch)
        terms.append(("" if batch is None else "...") + "".join(labels))
        operands.append(d.terms((*leading, *map(sizes.get, labels)), dtype))
    used = sorted(set("".join(terms)) - {"."})
    result = "->" + ("" if batch is None else "...") + "".join(d.random.sample(used, d.between(0, len(used))))
    equation = d.pick(",", ", ").join(terms) + (result if d.flag(0.75) else "")
    return d.node(*operands, equation=equation or "->", judged={"magnitude": 4.0 ** (1 + len(terms))})
