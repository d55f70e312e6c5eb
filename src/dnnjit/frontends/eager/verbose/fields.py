"""A call in oneDNN's terms: the propagation kind, descriptors, attributes, auxiliary field and problem of its line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeAlias

from dnnjit.core.dtypes import DType
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.frontends.eager.verbose.tensors import Tensor, activation, dims, post_ops
from dnnjit.ops.base import Backward, Op
from dnnjit.ops.channel_norms import BatchNorm, GroupNorm
from dnnjit.ops.convolution import Conv, Deconv
from dnnjit.ops.elementwise import Binary, Eltwise, Prelu, Select
from dnnjit.ops.grouped_products import GroupedMatmul
from dnnjit.ops.lrn import Lrn
from dnnjit.ops.movement import Concat, Reorder, Shuffle
from dnnjit.ops.normalization import LayerNorm, Norm, RmsNorm
from dnnjit.ops.operands import Array
from dnnjit.ops.options import as_axes
from dnnjit.ops.output import STOCHASTIC
from dnnjit.ops.pooling import Pool
from dnnjit.ops.products import BlasGemm, InnerProduct, Matmul
from dnnjit.ops.recurrent.forward import RecurrentOp
from dnnjit.ops.recurrent.network import OPERANDS
from dnnjit.ops.reduction import Reduce
from dnnjit.ops.resampling import Resample
from dnnjit.ops.softmax import Softmax
from dnnjit.ops.sums import Sum
from dnnjit.ops.ukernel import BatchReduceGemm, PackPanels
from dnnjit.ops.windows import Padding, PerAxis, per_axis, read_padding, slide
from dnnjit.storage import arrays

INFERENCE, TRAINING = "forward_inference", "forward_training"
RNN_ROLES = ("src_layer", "wei_layer", "wei_iter", "bias", "src_iter", "src_iter_c", "wei_peephole", "wei_proj")
RNN_DIRECTIONS = {"forward": "unidirectional_left2right", "reverse": "unidirectional_right2left"}
RNN_DIRECTIONS |= {"concat": "bidirectional_concat", "sum": "bidirectional_sum"}


@dataclass
class Line:
    """A describer fills in what the operation's own arguments say."""

    impl: str
    dst: Tensor
    propagation: str = "undef"
    inputs: list[tuple[str, Tensor]] = field(default_factory=list)
    auxiliary: str = ""
    problem: str = ""
    first_post_ops: list[Any] = field(default_factory=list)  # those that the operation itself amounts to
    axes: Callable[[View], View] = lambda view: view  # from the result's to those of oneDNN's destination

    def fit(self, given: object) -> Tensor:
        """An operand that broadcasts to the result, with the axes of oneDNN's destination."""
        tensor = given if isinstance(given, Tensor) else Tensor.of(given)
        return tensor.padded(self.dst.view.rank).map(self.axes).padded(1)

    def take(self, **operands: object) -> None:
        self.inputs += [(role, Tensor.of(given).padded(1)) for role, given in operands.items() if given is not None]


Describer: TypeAlias = Callable[[Line, Any], None]
_PRIMITIVES: dict[type, tuple[str, Describer]] = {}


def _describes(op: type[Op], primitive: str) -> Callable[[Describer], Describer]:
    """For an operation that oneDNN has: the name of its primitive, and the function that fills in its line."""
    return lambda describer: _PRIMITIVES.setdefault(op, (primitive, describer))[1]


def _image(given: object) -> Tensor:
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


def _windows(
    i: Shape, o: Shape, kernel: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, flip: bool = False
) -> str:
    strides, gaps = per_axis("stride", stride, len(i)), per_axis("dilation", dilation, len(i))
    steps, covered = (i, o) if flip else (o, i)
    totals = [max(0, (n - 1) * s + (k - 1) * d + 1 - c) for n, s, k, d, c in zip(steps, strides, kernel, gaps, covered)]
    before = [pair[0] for pair in read_padding(padding, totals)]
    return _spatial("_", i=i, o=o, k=kernel, s=strides, d=[d - 1 for d in gaps], p=before)


def _product(line: Line, a: Tensor, b: Tensor) -> None:
    rank = max(a.view.rank, b.view.rank)
    line.inputs += [("src", a := a.padded(rank)), ("wei", b := b.padded(rank))]
    line.problem = f"{dims(a.shape)}:{dims(b.shape)}"


@_describes(Matmul, "matmul")
def _matmul(line: Line, op: Matmul) -> None:
    a, b = Tensor.of(op.a), Tensor.of(op.b)
    row, column = a.view.rank == 1, b.view.rank == 1

    def as_matrix(view: View) -> View:
        view = view.insert(-1) if column else view
        return view.insert(-2) if row else view

    line.axes = as_matrix
    _product(line, a.padded(2), b.map(lambda view: view.insert(-1)) if column else b)
    line.inputs += [] if op.bias is None else [("bia", line.fit(op.bias))]


@_describes(GroupedMatmul, "matmul")
def _grouped_matmul(line: Line, op: GroupedMatmul) -> None:
    a, b = replace(Tensor.of(op.a), encoding="grouped"), Tensor.of(op.b)
    line.inputs += [("src", a), ("wei", b)] + ([] if op.bias is None else [("bia", Tensor.of(op.bias).padded(2))])
    line.dst, line.problem = replace(line.dst, encoding="grouped"), f"{dims(a.shape)}:{dims(b.shape)}"


@_describes(BlasGemm, "matmul")
def _gemm(line: Line, op: BlasGemm) -> None:
    sides = (op.a, op.trans_a), (op.b, op.trans_b)
    _product(line, *(Tensor.of(x).map(lambda view: view.mT) if flip else Tensor.of(x) for x, flip in sides))
    line.first_post_ops = [("linear", op.alpha)] * (op.alpha != 1) + [("add", op.c)] * bool(op.beta)


@_describes(InnerProduct, "inner_product")
def _inner_product(line: Line, op: InnerProduct) -> None:
    line.inputs += [("src", x := _image(op.x)), ("wei", _image(op.w))]
    line.take(bia=op.bias)
    line.propagation, line.problem = INFERENCE, f"{_sizes(x)}oc{line.dst.shape[1]}"


@_describes(Conv, "convolution")
@_describes(Deconv, "deconvolution")
def _convolution(line: Line, op: Conv | Deconv) -> None:
    flip, groups, geometry = isinstance(op, Deconv), op.groups, (op.stride, op.padding, op.dilation)

    def filters(view: View) -> View:
        """([G,] OC/G, IC/G, *kernel)"""
        parts = groups if view.shape[0] % groups == 0 else 1  # a scale may be the same for every group
        view = view.split(0, parts, view.shape[0] // parts)
        view = view.move(1, 2) if flip else view
        return view if groups > 1 else view.at(0, 0)

    x, w, (batch, channels, *extents) = Tensor.of(op.x), Tensor.of(op.w), line.dst.shape
    if not flip:  # a depthwise post-op gives the result other extents than the convolution's
        extents = list(slide(x.shape[2:], w.shape[2:], *geometry)[1])
    line.inputs += [("src", x), ("wei", w.map(filters))]
    line.take(bia=op.bias)
    algorithm = "winograd" if "winograd" in line.impl else "direct"
    line.propagation, line.auxiliary = INFERENCE, f"alg:{'de' * flip}convolution_{algorithm}"
    line.problem = f"g{groups}" * (groups > 1) + f"mb{batch}_ic{x.shape[1]}oc{channels}"
    line.problem += _windows(x.shape[2:], tuple(extents), w.shape[2:], *geometry, flip)


@_describes(Pool, "pooling")
def _pool(line: Line, op: Pool) -> None:
    line.inputs.append(("src", x := Tensor.of(op.x)))
    taps = x.shape[2:] if op.kernel is None else per_axis("kernel", op.kernel, x.view.rank - 2)
    geometry = taps if op.stride is None else op.stride, op.padding, op.dilation
    line.propagation, line.auxiliary = INFERENCE, f"alg:pooling_{op.algorithm}"
    line.problem = f"mb{x.shape[0]}ic{x.shape[1]}{_windows(x.shape[2:], line.dst.shape[2:], taps, *geometry)}"


@_describes(Resample, "resampling")
def _resample(line: Line, op: Resample) -> None:
    line.inputs.append(("src", x := Tensor.of(op.x)))
    line.propagation, line.auxiliary = INFERENCE, f"alg:resampling_{op.algorithm}"
    line.problem = f"mb{x.shape[0]}ic{x.shape[1]}{_spatial('_', i=x.shape[2:], o=line.dst.shape[2:])}"


@_describes(Lrn, "lrn")
def _lrn(line: Line, op: Lrn) -> None:
    line.inputs.append(("data", x := _image(op.x)))
    line.propagation, line.auxiliary = INFERENCE, f"alg:lrn_{op.algorithm}"
    line.problem = f"{_sizes(x)}ls{op.size}beta{float(op.beta):g}"


def _unary(line: Line, role: str, x: Array, auxiliary: str = "", propagation: str = INFERENCE) -> None:
    line.inputs.append((role, x := line.fit(x)))
    line.propagation, line.auxiliary, line.problem = propagation, auxiliary, dims(x.shape)


def _several(line: Line, operands: Sequence[Array], auxiliary: str = "", roles: tuple[str, ...] = ()) -> None:
    line.inputs += zip(roles or ["src"] * len(operands), map(line.fit, operands))
    line.auxiliary, line.problem = auxiliary, ":".join(dims(tensor.shape) for _, tensor in line.inputs)


_describes(Binary, "binary")(lambda line, op: _several(line, (op.a, op.b), f"alg:binary_{op.algorithm}"))
_describes(Select, "binary")(lambda line, op: _several(line, (op.a, op.b, op.condition), "alg:binary_select"))
_describes(Reorder, "reorder")(lambda line, op: _unary(line, "src", op.x, propagation="undef"))
_describes(Concat, "concat")(lambda line, op: _several(line, op.arrays, f"axis:{op.axis % line.dst.view.rank}"))


@_describes(Eltwise, "eltwise")
def _eltwise(line: Line, op: Eltwise) -> None:
    name, alpha, beta = activation(op.algorithm, op.alpha, op.beta)
    _unary(line, "data", op.x, f"alg:{name} alpha:{alpha:g} beta:{beta:g}")


@_describes(Prelu, "prelu")
def _prelu(line: Line, op: Prelu) -> None:
    _several(line, (op.x, op.w), roles=("data", "wei"))
    line.propagation = INFERENCE


@_describes(Softmax, "softmax")
def _softmax(line: Line, op: Softmax) -> None:
    _unary(
        line, "src", op.x, f"alg:softmax_{'log' if op.logarithm else 'accurate'} axis:{op.axis % line.dst.view.rank}"
    )


def _flags(line: Line, op: Norm) -> None:
    letters = "".join(letter for letter, name in zip("GCH", ("variance", "scale", "shift")) if op.get(name) is not None)
    line.propagation, line.auxiliary = TRAINING if op.return_stats else INFERENCE, f"flags:{letters}"


@_describes(LayerNorm, "layer_normalization")
@_describes(RmsNorm, "layer_normalization")
def _layer_norm(line: Line, op: LayerNorm | RmsNorm) -> None:
    line.dst = line.dst.padded(2)
    _unary(line, "src", op.x)
    _flags(line, op)
    line.auxiliary += "" if op.centre else "M"


@_describes(BatchNorm, "batch_normalization")
def _batch_norm(line: Line, op: BatchNorm) -> None:
    line.inputs.append(("data", x := _image(op.x)))
    _flags(line, op)
    line.problem = _sizes(x)


@_describes(GroupNorm, "group_normalization")
def _group_norm(line: Line, op: GroupNorm) -> None:
    line.inputs.append(("src", x := _image(op.x)))
    _flags(line, op)
    line.dst, line.problem = _image(line.dst), f"g{op.groups}{_sizes(x)}"


@_describes(Sum, "sum")
def _sum(line: Line, op: Sum) -> None:
    _several(line, op.arrays)
    line.problem = dims(line.fit(line.dst).shape)


@_describes(Shuffle, "shuffle")
def _shuffle(line: Line, op: Shuffle) -> None:
    shape = line.dst.shape
    _unary(line, "data", op.x, f"axis:{op.axis % len(shape)} group:{shape[op.axis] // op.groups}", TRAINING)


@_describes(Reduce, "reduction")
def _reduce(line: Line, op: Reduce) -> None:
    line.inputs.append(("src", x := Tensor.of(op.x).padded(1)))
    rank = x.view.rank

    def with_reduced_axes(view: View) -> View:
        for position in as_axes(op.axis, rank) if view.rank < rank else ():
            view = view.insert(position)
        return view

    line.axes = with_reduced_axes
    line.auxiliary = f"alg:reduction_{op.algorithm} p:{float(op.p):g} eps:{float(op.eps):g}"
    line.problem = f"{dims(x.shape)}:{dims(line.fit(line.dst).shape)}"


def _matrix(rows: int, columns: int, leading: int, dtype: DType) -> Tensor:
    return Tensor(View(Buffer(), dtype, (rows, columns), (leading * dtype.size, dtype.size)))


@_describes(BatchReduceGemm, "brgemm")
def _brgemm(line: Line, op: BatchReduceGemm) -> None:
    batch, (alpha, beta), of_a, of_b, of_c, of_d = op.description
    of_b = of_a[1], of_c[1], of_b[2] * of_c[1] // of_b[1], of_b[3]  # pack32 counts as plain rows
    parts = [None if part is None else Tensor.of(part).padded(2) for part in op.scales]
    a, b, line.dst = (
        replace(_matrix(*matrix), scale=scale, zero_point=zero_point)
        for matrix, scale, zero_point in zip((of_a, of_b, of_c if op.c is None else of_d), parts, parts[3:])
    )
    _product(line, a, b)
    line.auxiliary = f"bs:{batch} beta:{beta:g}" + (f" alpha:{alpha:g}" if alpha != 1 else "")


@_describes(PackPanels, "transform")
def _transform(line: Line, op: PackPanels) -> None:
    source = _matrix(*op.stored).map(lambda view: view.mT if op.transposed else view)
    *_, width, shared = op.packed
    line.dst = Tensor(View.dense(source.shape, op.dtype), f"BA{width}b{shared}a" if shared > 1 else f"Ba{width}b")
    _unary(line, "src", source, propagation="undef")


@_describes(RecurrentOp, "rnn")
def _rnn(line: Line, op: RecurrentOp) -> None:
    line.propagation = "backward" if isinstance(op, Backward) else TRAINING if op.get("return_workspace") else INFERENCE
    line.take(**dict(zip(RNN_ROLES, map(op.get, OPERANDS))))
    found = {role: tensor.shape for role, tensor in line.inputs}
    (steps, batch, channels), (layers, _, start, _, hidden) = found["src_layer"], found["wei_iter"]
    algorithm = op.cell if op.cell.startswith("lbr") else f"vanilla_{op.cell.replace('vanilla', 'rnn')}"
    function = f"eltwise_{op.activation or 'tanh'}" if op.cell == "vanilla" else "undef"
    line.auxiliary = f"alg:{algorithm} direction:{RNN_DIRECTIONS[op.direction]} activation:{function}"
    width = found.get("wei_proj", (hidden,))[-1]
    line.problem = f"l{layers}t{steps}mb{batch}sic{start}slc{channels}dhc{hidden}dic{width}"


def _without_primitive(line: Line, op: Op | None) -> None:
    given = op.arguments if op else ()
    line.inputs += [("src", Tensor.of(each).padded(1)) for each in given if arrays.is_array(each)]
    line.problem = ":".join(dims(tensor.shape) for _, tensor in line.inputs)


def _primitive(op: type[Op] | None) -> tuple[str, Describer]:
    return next(
        (_PRIMITIVES[each] for each in (op.__mro__ if op else ()) if each in _PRIMITIVES), ("", _without_primitive)
    )


def kind(name: str, op: type[Op] | None) -> str:
    """oneDNN's primitive for an operation, or else its own name."""
    return _primitive(op)[0] or name


def _quantization(tensors: list[tuple[str, Tensor]], is_list: bool, attribute: str) -> list[str]:
    """The word for the tensors' "scale" or "zero_point", where any has one."""
    sources = [i for i, (role, _) in enumerate(tensors) if role in ("src", "data")]
    roles = [f"src{sources.index(i)}" if i in sources else role for i, (role, _) in enumerate(tensors)]
    if is_list:
        roles = [f"m{role}" if role.startswith("src") else role for role in roles]
    terms = [tensor.factors(role, attribute) for role, (_, tensor) in zip(roles, tensors) if getattr(tensor, attribute)]
    return [f"attr-{attribute.replace('_', '-')}s:{'+'.join(terms)}"] if terms else []


def describe(op: Op | None, result: Array, impl: str) -> str:
    """The five fields of a call's line between its implementation and its time. A whole graph has no `op`."""
    first = next(iter(result), ()) if isinstance(result, tuple) else result
    line, own = Line(impl, Tensor.of(first)), vars(op) if op else {}
    _primitive(type(op) if op else None)[1](line, op)
    tensors, dst = list(line.inputs), line.fit(line.dst)
    if not any(role == "data" and tensor.dtype == dst.dtype and not dst.scale for role, tensor in tensors):
        tensors.append(("dst", dst))
    descriptors = [
        tensor.spelled(role) + (f"_mask{tensor.mask}" if role == "bia" and isinstance(op, Matmul) else "")
        for role, tensor in tensors
    ]
    modes = {"attr-fpmath": own.get("fpmath"), "attr-acc-mode": own.get("accumulation")}
    attributes = [f"{name}:{mode}" for name, mode in modes.items() if mode not in (None, "strict")]
    for attribute in ("scale", "zero_point"):
        attributes += _quantization(tensors, bool(op and op.lists), attribute)
    terms = [term for given in (line.first_post_ops, op and op.output.post_ops) for term in post_ops(given, line.fit)]
    if STOCHASTIC in terms:
        terms.remove(STOCHASTIC)
        attributes.append("attr-rounding-mode:dst:stochastic")
    if terms:
        attributes.append(f"attr-post-ops:{'+'.join(terms)}")
    if op and op.output.dropout is not None:
        attributes.append("attr-dropout")
    return ",".join([line.propagation, " ".join(descriptors), " ".join(attributes), line.auxiliary, line.problem])
