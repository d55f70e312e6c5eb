"""A call in oneDNN's terms: the propagation kind, descriptors, attributes, auxiliary field and problem of its line."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

from dnnjit.api import arrays, verbose_tensors
from dnnjit.api.verbose_tensors import Tensor, activation, dims
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.ops.epilogue import STOCHASTIC
from dnnjit.ops.operands import Dropout
from dnnjit.ops.options import as_axes
from dnnjit.ops.windows import per_axis, read_padding, slide

INFERENCE, TRAINING = "forward_inference", "forward_training"
RNN_ROLES = ("src_layer", "wei_layer", "wei_iter", "bias", "src_iter", "src_iter_c", "wei_peephole", "wei_proj")
RNN_DIRECTIONS = {"forward": "unidirectional_left2right", "reverse": "unidirectional_right2left"}
RNN_DIRECTIONS |= {"concat": "bidirectional_concat", "sum": "bidirectional_sum"}


@dataclass
class Line:
    """A describer fills in what the operation's own arguments say."""

    impl: str
    dst: Tensor
    post_ops: Any
    propagation: str = "undef"
    inputs: list[tuple[str, Tensor]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    auxiliary: str = ""
    problem: str = ""
    first_post_ops: list[Any] = field(default_factory=list)  # those that the operation itself amounts to
    axes: Callable[[View], View] = lambda view: view  # from the result's to those of oneDNN's destination

    def fit(self, given: Any) -> Tensor:
        """An operand that broadcasts to the result, with the axes of oneDNN's destination."""
        tensor = given if isinstance(given, Tensor) else Tensor.of(given)
        return tensor.padded(self.dst.view.rank).map(self.axes).padded(1)

    def take(self, **operands: Any) -> None:
        self.inputs += [(role, Tensor.of(given).padded(1)) for role, given in operands.items() if given is not None]

    def modes(self, fpmath: Any, accumulation: Any) -> None:
        named = {"attr-fpmath": fpmath, "attr-acc-mode": accumulation}
        self.attributes += [f"{name}:{mode}" for name, mode in named.items() if mode not in (None, "strict")]


def _image(given: Any) -> Tensor:
    """With the two to five dimensions that a problem can name."""
    tensor = (given if isinstance(given, Tensor) else Tensor.of(given)).padded(2)
    return tensor.reshaped((*tensor.shape[:2], prod(tensor.shape[2:]))) if tensor.view.rank > 5 else tensor


def _spatial(separator: str, **sizes: Any) -> str:
    """Such as `ih5oh3_iw5ow3`, for the keywords `i` and `o`."""
    names = "dhw"[3 - len(sizes["i"]) :]
    return "".join(
        separator + "".join(f"{key}{name}{values[axis]}" for key, values in sizes.items())
        for axis, name in enumerate(names)
    )


def _sizes(x: Tensor) -> str:
    return f"mb{x.shape[0]}ic{x.shape[1]}{_spatial('', i=x.shape[2:])}"


def _windows(i: Shape, o: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any, flip: bool = False) -> str:
    strides, gaps = per_axis("stride", stride, len(i)), per_axis("dilation", dilation, len(i))
    steps, covered = (i, o) if flip else (o, i)
    totals = [max(0, (n - 1) * s + (k - 1) * d + 1 - c) for n, s, k, d, c in zip(steps, strides, kernel, gaps, covered)]
    before = [pair[0] for pair in read_padding(padding, totals)]
    return _spatial("_", i=i, o=o, k=kernel, s=strides, d=[d - 1 for d in gaps], p=before)


def _product(line: Line, a: Tensor, b: Tensor) -> None:
    rank = max(a.view.rank, b.view.rank)
    line.inputs += [("src", a := a.padded(rank)), ("wei", b := b.padded(rank))]
    line.problem = f"{dims(a.shape)}:{dims(b.shape)}"


def _matmul(line: Line, a: Any, b: Any, bias: Any, *modes: Any) -> None:
    a, b = Tensor.of(a), Tensor.of(b)
    row, column = a.view.rank == 1, b.view.rank == 1

    def as_matrix(view: View) -> View:
        view = view.insert(-1) if column else view
        return view.insert(-2) if row else view

    line.axes = as_matrix
    _product(line, a.padded(2), b.map(lambda view: view.insert(-1)) if column else b)
    line.inputs += [] if bias is None else [("bia", line.fit(bias))]
    line.modes(*modes[:2])


def _grouped_matmul(line: Line, a: Any, b: Any, offsets: Any, bias: Any, *_: Any) -> None:
    a, b, line.dst = replace(Tensor.of(a), encoding="grouped"), Tensor.of(b), replace(line.dst, encoding="grouped")
    line.inputs += [("src", a), ("wei", b)] + ([] if bias is None else [("bia", Tensor.of(bias).padded(2))])
    line.problem = f"{dims(a.shape)}:{dims(b.shape)}"


def _gemm(line: Line, a: Any, b: Any, c: Any, alpha: float, beta: float, *transposed: bool) -> None:
    a, b = (Tensor.of(x).map(lambda v: v.mT) if flip else Tensor.of(x) for x, flip in zip((a, b), transposed))
    _product(line, a, b)
    line.first_post_ops = [("linear", alpha)] * (alpha != 1) + [("add", c)] * bool(beta)


def _inner_product(line: Line, x: Any, w: Any, bias: Any, *modes: Any) -> None:
    line.inputs += [("src", x := _image(x)), ("wei", _image(w))]
    line.take(bia=bias)
    line.modes(*modes[:2])
    line.propagation, line.problem = INFERENCE, f"{_sizes(x)}oc{line.dst.shape[1]}"


def _convolution(line: Line, x: Any, w: Any, bias: Any, stride: Any, padding: Any, *rest: Any, flip: bool) -> None:
    dilation, groups, _, *modes = rest[flip:]  # a deconvolution's output_padding shows in its result's size

    def filters(view: View) -> View:
        """([G,] OC/G, IC/G, *kernel)"""
        parts = groups if view.shape[0] % groups == 0 else 1  # a scale may be the same for every group
        view = view.split(0, parts, view.shape[0] // parts)
        view = view.move(1, 2) if flip else view
        return view if groups > 1 else view.at(0, 0)

    x, w, (batch, channels, *extents) = Tensor.of(x), Tensor.of(w), line.dst.shape
    if not flip:  # a depthwise post-op gives the result other extents than the convolution's
        extents = list(slide(x.shape[2:], w.shape[2:], stride, padding, dilation)[1])
    line.inputs += [("src", x), ("wei", w.map(filters))]
    line.take(bia=bias)
    line.modes(*modes[:2])
    algorithm = "winograd" if "winograd" in line.impl else "direct"
    line.propagation, line.auxiliary = INFERENCE, f"alg:{'de' * flip}convolution_{algorithm}"
    line.problem = f"g{groups}" * (groups > 1) + f"mb{batch}_ic{x.shape[1]}oc{channels}"
    line.problem += _windows(x.shape[2:], tuple(extents), w.shape[2:], stride, padding, dilation, flip)


def _pool(line: Line, x: Any, algorithm: str, kernel: Any, stride: Any, padding: Any, dilation: Any, *_: Any) -> None:
    line.inputs.append(("src", x := Tensor.of(x)))
    taps = x.shape[2:] if kernel is None else per_axis("kernel", kernel, x.view.rank - 2)
    windows = _windows(x.shape[2:], line.dst.shape[2:], taps, taps if stride is None else stride, padding, dilation)
    line.propagation, line.auxiliary = INFERENCE, f"alg:pooling_{algorithm}"
    line.problem = f"mb{x.shape[0]}ic{x.shape[1]}{windows}"


def _resample(line: Line, x: Any, size: Any, algorithm: str, factors: Any) -> None:
    line.inputs.append(("src", x := Tensor.of(x)))
    line.propagation, line.auxiliary = INFERENCE, f"alg:resampling_{algorithm}"
    line.problem = f"mb{x.shape[0]}ic{x.shape[1]}{_spatial('_', i=x.shape[2:], o=line.dst.shape[2:])}"


def _lrn(line: Line, x: Any, size: int, alpha: float, beta: float, k: float, algorithm: str) -> None:
    line.inputs.append(("data", x := _image(x)))
    line.propagation, line.auxiliary, line.problem = INFERENCE, f"alg:lrn_{algorithm}", f"{_sizes(x)}ls{size}"
    line.problem += f"beta{float(beta):g}"


def _unary(line: Line, role: str, x: Any, auxiliary: str = "", propagation: str = INFERENCE) -> None:
    line.inputs.append((role, x := line.fit(x)))
    line.propagation, line.auxiliary, line.problem = propagation, auxiliary, dims(x.shape)


def _eltwise(line: Line, x: Any, *algorithm: Any) -> None:
    name, alpha, beta = activation(*algorithm)
    _unary(line, "data", x, f"alg:{name} alpha:{alpha:g} beta:{beta:g}")


def _several(line: Line, operands: Any, auxiliary: str = "", roles: tuple[str, ...] = ()) -> None:
    line.inputs += zip(roles or ["src"] * len(operands), map(line.fit, operands))
    line.auxiliary, line.problem = auxiliary, ":".join(dims(tensor.shape) for _, tensor in line.inputs)


def _prelu(line: Line, x: Any, w: Any) -> None:
    _several(line, (x, w), roles=("data", "wei"))
    line.propagation = INFERENCE


def _softmax(line: Line, x: Any, axis: int, accumulation: Any, *, algorithm: str) -> None:
    _unary(line, "src", x, f"alg:softmax_{algorithm} axis:{axis % line.dst.view.rank}")
    line.modes(None, accumulation)


def _flags(line: Line, scale: Any, shift: Any, eps: Any, mean: Any, variance: Any, stats: Any, *_: Any) -> None:
    letters = "".join(letter for letter, given in zip("GCH", (variance, scale, shift)) if given is not None)
    line.propagation, line.auxiliary = TRAINING if stats else INFERENCE, f"flags:{letters}"


def _layer_norm(line: Line, x: Any, *rest: Any, letter: str = "") -> None:
    line.dst = line.dst.padded(2)
    _unary(line, "src", x)
    _flags(line, *rest)
    line.auxiliary += letter


def _batch_norm(line: Line, x: Any, *rest: Any) -> None:
    line.inputs.append(("data", x := _image(x)))
    _flags(line, *rest)
    line.problem = _sizes(x)


def _group_norm(line: Line, x: Any, groups: int, *rest: Any) -> None:
    line.inputs.append(("src", x := _image(x)))
    _flags(line, *rest)
    line.dst, line.problem = _image(line.dst), f"g{groups}{_sizes(x)}"


def _sum(line: Line, operands: Any, *_: Any) -> None:
    _several(line, list(operands))
    line.problem = dims(line.fit(line.dst).shape)


def _shuffle(line: Line, x: Any, groups: int, axis: int) -> None:
    shape = line.dst.shape
    _unary(line, "data", x, f"axis:{axis % len(shape)} group:{shape[axis] // groups}", TRAINING)


def _reduce(line: Line, x: Any, algorithm: str, axis: Any, keepdims: bool, p: float, eps: float) -> None:
    line.inputs.append(("src", x := Tensor.of(x).padded(1)))
    rank = x.view.rank
    axes = as_axes(axis, rank)

    def with_reduced_axes(view: View) -> View:
        for position in axes if view.rank < rank else ():
            view = view.insert(position)
        return view

    line.axes, line.auxiliary = with_reduced_axes, f"alg:reduction_{algorithm} p:{float(p):g} eps:{float(eps):g}"
    line.problem = f"{dims(x.shape)}:{dims(line.fit(line.dst).shape)}"


def _matrix(rows: int, columns: int, leading: int, dtype: Any) -> Tensor:
    return Tensor(View(Buffer(), dtype, (rows, columns), (leading * dtype.size, dtype.size)))


def _brgemm(line: Line, a: Any, b: Any, offsets: Any, c: Any, scales: Any, description: Any) -> None:
    batch, (alpha, beta), of_a, of_b, of_c, of_d = description
    of_b = of_a[1], of_c[1], of_b[2] * of_c[1] // of_b[1], of_b[3]  # pack32 counts as plain rows
    parts = [None if part is None else Tensor.of(part).padded(2) for part in scales]
    a, b, line.dst = (
        replace(_matrix(*matrix), scale=scale, zero_point=zero_point)
        for matrix, scale, zero_point in zip((of_a, of_b, of_c if c is None else of_d), parts, parts[3:])
    )
    _product(line, a, b)
    line.auxiliary = f"bs:{batch} beta:{beta:g}" + (f" alpha:{alpha:g}" if alpha != 1 else "")


def _transform(line: Line, b: Any, stored: Any, transposed: bool, packed: Any, dtype: Any) -> None:
    source = _matrix(*stored).map(lambda view: view.mT if transposed else view)
    *_, width, shared = packed
    line.dst = Tensor(View.dense(source.shape, dtype), f"BA{width}b{shared}a" if shared > 1 else f"Ba{width}b")
    _unary(line, "src", source, propagation="undef")


def _rnn(line: Line, operands: Any, lengths: Any, options: Any, fpmath: Any, keep: Any) -> None:
    (cell, direction, function, _), line.propagation = options, TRAINING if keep else INFERENCE
    line.take(**dict(zip(RNN_ROLES, operands)))
    line.modes(fpmath, None)
    found = {role: tensor.shape for role, tensor in line.inputs}
    (steps, batch, channels), (layers, _, start, _, hidden) = found["src_layer"], found["wei_iter"]
    algorithm = cell if cell.startswith("lbr") else f"vanilla_{cell.replace('vanilla', 'rnn')}"
    function = f"eltwise_{function or 'tanh'}" if cell == "vanilla" else "undef"
    line.auxiliary = f"alg:{algorithm} direction:{RNN_DIRECTIONS[direction]} activation:{function}"
    width = found.get("wei_proj", (hidden,))[-1]
    line.problem = f"l{layers}t{steps}mb{batch}sic{start}slc{channels}dhc{hidden}dic{width}"


def _backward_rnn(line: Line, incoming: Any, operands: Any, workspace: Any, *rest: Any) -> None:
    _rnn(line, operands, *rest)
    line.propagation = "backward"


def _unknown(line: Line, *arguments: Any) -> None:
    line.inputs += [("src", Tensor.of(given).padded(1)) for given in arguments if arrays.is_array(given)]
    line.problem = ":".join(dims(tensor.shape) for _, tensor in line.inputs)


# Each function's primitive in oneDNN, and its describer, which takes the arguments that follow `post_ops`.
PRIMITIVES: dict[str, tuple[str, Callable[..., None]]] = {
    "matmul": ("matmul", _matmul),
    "grouped_matmul": ("matmul", _grouped_matmul),
    "gemm": ("matmul", _gemm),
    "inner_product": ("inner_product", _inner_product),
    "conv": ("convolution", partial(_convolution, flip=False)),
    "deconv": ("deconvolution", partial(_convolution, flip=True)),
    "pool": ("pooling", _pool),
    "resample": ("resampling", _resample),
    "lrn": ("lrn", _lrn),
    "eltwise": ("eltwise", _eltwise),
    "binary": ("binary", lambda line, a, b, name: _several(line, (a, b), f"alg:binary_{name}")),
    "select": ("binary", lambda line, condition, a, b: _several(line, (a, b, condition), "alg:binary_select")),
    "prelu": ("prelu", _prelu),
    "softmax": ("softmax", partial(_softmax, algorithm="accurate")),
    "log_softmax": ("softmax", partial(_softmax, algorithm="log")),
    "layer_norm": ("layer_normalization", _layer_norm),
    "rms_norm": ("layer_normalization", partial(_layer_norm, letter="M")),
    "batch_norm": ("batch_normalization", _batch_norm),
    "group_norm": ("group_normalization", _group_norm),
    "reorder": ("reorder", lambda line, x, *_: _unary(line, "src", x, propagation="undef")),
    "concat": ("concat", lambda line, xs, axis: _several(line, list(xs), f"axis:{axis % line.dst.view.rank}")),
    "sum": ("sum", _sum),
    "shuffle": ("shuffle", _shuffle),
    "reduce": ("reduction", _reduce),
    "rnn": ("rnn", _rnn),
    "backward.rnn": ("rnn", _backward_rnn),
    "brgemm": ("brgemm", _brgemm),
    "transform": ("transform", _transform),
}


def kind(name: str) -> str:
    return PRIMITIVES.get(name, (name,))[0]


def _quantization(tensors: list[tuple[str, Tensor]], name: str, attribute: str) -> list[str]:
    """The word for the tensors' "scale" or "zero_point", where any has one."""
    sources = [i for i, (role, _) in enumerate(tensors) if role in ("src", "data")]
    roles = [f"src{sources.index(i)}" if i in sources else role for i, (role, _) in enumerate(tensors)]
    if name in ("concat", "sum"):
        roles = [f"m{role}" if role.startswith("src") else role for role in roles]
    terms = [tensor.factors(role, attribute) for role, (_, tensor) in zip(roles, tensors) if getattr(tensor, attribute)]
    return [f"attr-{attribute.replace('_', '-')}s:{'+'.join(terms)}"] if terms else []


def fields(record: Any) -> str:
    """The five fields of a call's line between its implementation and its time."""
    result = next(iter(record.result), ()) if isinstance(record.result, tuple) else record.result
    line = Line(record.impl, Tensor.of(result), record.arguments[1])
    PRIMITIVES.get(record.name, ("", _unknown))[1](line, *record.arguments[2:])
    tensors, dst = list(line.inputs), line.fit(line.dst)
    if not any(role == "data" and tensor.dtype == dst.dtype and not dst.scale for role, tensor in tensors):
        tensors.append(("dst", dst))
    descriptors = [
        tensor.spelled(role) + (f"_mask{tensor.mask}" if (role, record.name) == ("bia", "matmul") else "")
        for role, tensor in tensors
    ]
    attributes = line.attributes
    for attribute in ("scale", "zero_point"):
        attributes += _quantization(tensors, record.name, attribute)
    terms = [
        term for given in (line.first_post_ops, line.post_ops) for term in verbose_tensors.post_ops(given, line.fit)
    ]
    if STOCHASTIC in terms:
        terms.remove(STOCHASTIC)
        attributes.append("attr-rounding-mode:dst:stochastic")
    if terms:
        attributes.append(f"attr-post-ops:{'+'.join(terms)}")
    if isinstance(record.outputs, tuple) and any(isinstance(item, Dropout) for item in record.outputs):
        attributes.append("attr-dropout")
    return ",".join([line.propagation, " ".join(descriptors), " ".join(attributes), line.auxiliary, line.problem])
