"""Cases of the operators that make, view, move and index tensors."""

from math import prod

import numpy as np
from onnx import numpy_helper

from onnx_suite.cases import BOOL, EXACT, F32, F64, S32, S64, U8, code, generator, is_float

FAR = [2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 100, -100]


def _data(d, least=0, most=4, **options):
    return d.tensor(d.shape(least, most, **options), d.dtype())


@generator("Shape", "Size")
def measure(d):
    return d.node(_data(d), start=d.maybe(*range(-5, 6)), end=d.maybe(*range(-5, 6)))


@generator("Flatten")
def flatten(d):
    x = _data(d, 1)
    return d.node(x, axis=d.maybe(d.axis(x.ndim), x.ndim), judged=EXACT)


@generator("Transpose")
def transpose(d):
    x = _data(d, 0, 5)
    return d.node(x, perm=d.maybe(d.numpy.permutation(x.ndim)), judged=EXACT)


@generator("Reshape")
def reshape(d):
    x, allowzero = _data(d), d.maybe(0, 1) if d.has("allowzero") else None
    cut = d.between(0, x.ndim)
    shape = d.pick(
        [*x.shape[:cut], prod(x.shape[cut:])], [*x.shape[cut:], 1, *x.shape[:cut]], [] if x.size == 1 else [-1]
    )
    shape = [0 if not allowzero and x.shape[i : i + 1] == (n,) and d.flag() else n for i, n in enumerate(shape)]
    if shape and -1 not in shape and d.flag():
        shape[d.between(0, len(shape) - 1)] = -1
    return d.node(x, np.int64(shape), allowzero=allowzero, judged=EXACT)


@generator("Squeeze")
def squeeze(d):
    x = _data(d)
    axes = d.maybe(np.int64([a for a in d.axes(x.ndim) if x.shape[a] == 1]))
    return d.node(x, axes=axes, judged=EXACT | {"disputed": axes is not None and not axes.size})


@generator("Unsqueeze")
def unsqueeze(d):
    axes = d.axes(rank := d.between(1, 5))
    return d.node(_data(d, rank - len(axes), rank - len(axes)), axes=axes, judged=EXACT)


@generator("Expand")
def expand(d):
    shape = d.shape()
    return d.node(d.tensor(d.within(shape), d.dtype()), np.int64(d.within(shape)), judged=EXACT)


@generator("Tile")
def tile(d):
    x = _data(d)
    return d.node(x, np.int64([d.pick(0, 1, 1, 1, 2, 2, 2, 3, 3) for _ in x.shape]), judged=EXACT)


@generator("Concat")
def concat(d):
    shape, dtype = list(d.shape(1)), d.dtype()
    axis, parts = d.axis(len(shape)), []
    for _ in range(d.between(1, 4)):
        shape[axis] = d.size(0.2)
        parts.append(d.tensor(tuple(shape), dtype))
    return d.node(*parts, axis=axis, judged=EXACT)


@generator("Split")
def split(d):
    shape, count = list(d.shape(1)), d.between(1, 4)
    axis, is_listed = d.axis(len(shape)), d.flag()
    sizes = [d.size(0.2) for _ in range(count)] if is_listed else [d.size()] * count
    shape[axis] = sum(sizes) - (not is_listed and d.opset >= 18 and sizes[0] > 1 and count > 1 and d.flag())
    options = {"split": np.int64(sizes)} if is_listed else {"num_outputs": count}
    return d.node(
        d.tensor(tuple(shape), d.dtype()), axis=axis, outputs=",".join("abcd"[:count]), judged=EXACT, **options
    )


@generator("Slice")
def slice_(d):
    x, dtype = _data(d, 1), d.pick(S32, S64, S64)
    axes = d.maybe(d.axes(x.ndim))
    count, far = d.between(1, x.ndim) if axes is None else len(axes), [n for n in FAR if dtype == S64 or abs(n) < 2**32]

    def ends():
        return np.array([d.pick(*far) if d.flag(0.3) else d.between(-5, 5) for _ in range(count)], dtype)

    steps = d.maybe(np.array([d.pick(1, 1, 2, 3, -1, -1, -2, *far[:2]) for _ in range(count)], dtype))
    axes = axes if axes is None else axes.astype(dtype)
    return d.node(x, starts=ends(), ends=ends(), axes=axes, steps=steps, judged=EXACT)


@generator("Pad")
def pad(d):
    x = _data(d, 1, 3)
    mode = d.maybe("constant", "edge", "reflect", *["wrap"] * 2 * (d.opset >= 19))
    axes = d.maybe(d.axes(x.ndim)) if d.has("axes") else None
    least, most = d.pick(0, 0, -1, -2), d.pick(1, 2, 9)
    pads = d.integers(2 * (x.ndim if axes is None else len(axes)), least, most)
    value = d.maybe(d.tensor((), x.dtype))
    return d.node(x, pads=pads, mode=mode, axes=axes, constant_value=value, value=d.maybe(2.5), judged=EXACT)


@generator("DepthToSpace", "SpaceToDepth")
def blocks(d):
    (n, c, h, w), b = d.shape(4, 4), d.between(1, 3)
    shape = (n, c * b * b, h, w) if d.operator == "DepthToSpace" else (n, c, h * b, w * b)
    return d.node(d.tensor(shape, d.dtype()), blocksize=b, mode=d.maybe("DCR", "CRD"), judged=EXACT)


@generator("ConstantOfShape")
def constant_of_shape(d):
    value = numpy_helper.from_array(d.tensor((1,), d.pick(F32, F64, np.dtype("f2"), S64, S32, U8, BOOL), share=0.9))
    return d.node(np.int64(d.shape()), value=d.maybe(value), judged=EXACT)


@generator("Range")
def range_(d):
    dtype = d.dtype()
    if is_float(dtype):
        start, delta = d.pick(0, 1, -0.3, 0.7), d.pick(0.1, 0.3, 1, -0.1, -0.7, 0.5)
        limit = round(start + delta * d.pick(-2, 0, 3, 7, 10, 10.5, 20), 6)
    else:
        start, delta = d.pick(0, -3, np.iinfo(dtype).max - 200, np.iinfo(dtype).min + 200), d.pick(1, 3, -1, -4)
        limit = start + d.between(-30, 30)
    return d.node(*(np.array(n, dtype) for n in (start, limit, delta)), stash_type=d.maybe(1))


@generator("EyeLike")
def eye_like(d):
    return d.node(_data(d, 2, 2), k=d.maybe(*range(-3, 4), 100), dtype=d.maybe(code(d.dtype())), judged=EXACT)


@generator("Trilu")
def triangle(d):
    k = d.maybe(np.int64(d.between(-4, 4)), np.int64(d.pick(*FAR[:2], 100, -100)))
    return d.node(_data(d, 2), k, upper=d.maybe(0, 1), judged=EXACT)


@generator("OneHot")
def one_hot(d):
    types = d.pick((S64, S64, S64), (F32, S64, S64), (S64, S64, F32), (F32, F32, F32), (S32, F32, F32), None, None)
    types = types or [d.dtype(i, [F32, F64, S32, S64, U8]) for i in range(3)]
    depth, shape = d.between(1, 5), d.shape(0, 3)
    indices = d.integers(shape, 0 if d.opset < 11 or types[0] == U8 else -depth - 2, depth + 1, types[0])
    depth = np.array(d.pick(depth, [depth]), types[1])
    return d.node(indices, depth, d.tensor((2,), types[2]), axis=d.maybe(d.axis(len(shape) + 1)), judged=EXACT)


def _indices(d, shape, extent, dtype=None):
    return d.integers(shape, -extent if d.opset >= 11 else 0, max(extent - 1, 0), dtype or d.pick(S32, S64))


def _spoiled(d, indices, extent, x):
    """At times one index is put out of range."""
    if invalid := d.flag(0.08) and indices.size > 0 and x.size > 0:
        indices.flat[-1] = d.pick(extent, -extent - 1)
    return {"invalid": invalid}


@generator("Gather")
def gather(d):
    x = _data(d, 1)
    axis = d.axis(x.ndim)
    indices = _indices(d, d.shape(0, 2) if x.shape[axis] else (0,), x.shape[axis])
    return d.node(x, indices, axis=axis, judged=EXACT | _spoiled(d, indices, x.shape[axis], x))


def _reduction(d, x):
    options = ["none", "add", "add", "add", "mul", "max"][: 5 + (d.opset >= 18)]
    return d.maybe(*options) if d.has("reduction") else None


def _scatter(d, x, indices, shape, judged, **attributes):
    """ONNX Runtime adds no short floats, and the reference rounds after each term."""
    reduction = _reduction(d, x)
    is_short_sum = reduction == "add" and is_float(x.dtype) and x.dtype.itemsize < 4
    x, updates = (
        (d.terms(each, x.dtype) for each in (x.shape, shape)) if is_short_sum else (x, d.tensor(shape, x.dtype))
    )
    judged |= {"exact": not is_short_sum, "magnitude": 16}
    return d.node(x, indices, updates, reduction=reduction, judged=judged, **attributes)


@generator("GatherElements", "ScatterElements", "Scatter")
def by_elements(d):
    x = _data(d, 1)
    axis = d.axis(x.ndim)
    shape = [d.pick(n, n, min(n, d.size())) for n in x.shape]
    shape[axis] = d.size() if x.shape[axis] else 0
    indices = _indices(d, shape, x.shape[axis])
    judged = _spoiled(d, indices, x.shape[axis], x)
    if d.operator == "GatherElements":
        return d.node(x, indices, axis=axis, judged=EXACT | judged)
    return _scatter(d, x, indices, indices.shape, judged, axis=axis)


def _tuples(d, shape, extents):
    shape = shape if all(extents) else (*shape, 0)
    columns = [_indices(d, shape, n, S64) for n in extents]
    return np.stack(columns, -1) if columns else np.zeros((*shape, 0), S64)


@generator("GatherND")
def gather_nd(d):
    x = _data(d, 1)
    batches = d.between(0, x.ndim - 1) if d.has("batch_dims") else 0
    end = d.between(batches + 1, x.ndim)
    indices = _tuples(d, (*x.shape[:batches], *d.shape(0, 2)), x.shape[batches:end])
    return d.node(x, indices, batch_dims=batches, judged=EXACT | _spoiled(d, indices, x.shape[end - 1], x))


@generator("ScatterND")
def scatter_nd(d):
    x = _data(d, 1)
    depth = d.between(d.flag(0.9), x.ndim)
    indices = _tuples(d, d.shape(0, 2), x.shape[:depth])
    return _scatter(d, x, indices, indices.shape[:-1] + x.shape[depth:], _spoiled(d, indices, x.shape[depth - 1], x))
