"""Cases of several nodes: control flow, the patterns that are rewritten or fused, and random chains."""

import numpy as np
from onnx import helper
from support.onnx_models import node

from onnx_suite.cases import BF16, BOOL, F16, F32, F64, S8, S32, S64, U8, code, generator, is_float

PATTERNS = (
    "gelu",
    "masked attention",
    "spelled softmax",
    "spelled norm",
    "scaled product",
    "integer product",
    "dequantized product",
    "chain",
    "round trip",
    "shape arithmetic",
)


def _body(nodes, inputs, outputs):
    """The ports are given by name, as their type and shape."""
    ports = [
        [helper.make_tensor_value_info(name, code(dtype), shape) for name, (dtype, shape) in side.items()]
        for side in (inputs, outputs)
    ]
    return helper.make_graph(nodes, "body", *ports)


def _carried_type(d):
    return d.pick(F32, F64, S32, S64, *[S8] * (d.opset >= 14))


@generator("If")
def branches(d):
    x = d.tensor(d.shape(), _carried_type(d))
    made = {
        f"{side}_branch": _body([node(operator, inputs, side)], {}, {side: (x.dtype, None)})
        for side, operator, inputs in (("then", "Mul", "x,x"), ("else", d.pick("Neg", "Identity"), "x"))
    }
    return d.graph([node("If", "c", **made)], {"x": x, "c": d.tensor(d.pick((), (1,)), BOOL)}, exact=True)


@generator("Loop")
def loop(d):
    x, flag = d.tensor(d.shape(), _carried_type(d)), (BOOL, [])
    d.opset = max(d.opset, 9)
    nodes = [node("Add", "h,x", "g"), node("Neg", "g", "s"), d.pick(node("Less", "i,n", "e"), node("Not", "c", "e"))]
    state = (x.dtype, x.shape)
    body = _body(nodes, {"i": (S64, []), "c": flag, "h": state}, {"e": flag, "g": state, "s": state})
    operands = {"x": x, "most": np.int64(d.between(-1, 4)), "go": np.bool_(d.flag(0.8)), "n": np.int64(d.between(0, 3))}
    inputs = d.pick("most,go,x", ",go,x", "most,,x")
    return d.graph([node("Loop", inputs, "y,all", body=body)], operands, exact=True)


@generator("Scan")
def scan(d):
    d.opset = max(d.opset, 9)
    x = d.tensor(d.shape(1, 3), _carried_type(d))
    axis, placed = d.axis(x.ndim), d.axis(x.ndim)
    state = (x.dtype, np.delete(x.shape, axis).tolist())
    body = _body([node("Add", "h,r", "g"), node("Mul", "g,r", "s")], {"h": state, "r": state}, {"g": state, "s": state})
    attributes = {"scan_input_axes": [axis], "scan_output_axes": [placed]}
    attributes |= {f"scan_{side}_directions": [d.between(0, 1)] for side in ("input", "output")}
    nodes = [node("Scan", "first,x", "y,all", body=body, num_scan_inputs=1, **attributes)]
    return d.graph(nodes, {"x": x, "first": d.tensor(tuple(state[1]), x.dtype)}, exact=True)


@generator("gelu")
def gelu(d):
    dtype = d.pick(F32, F32, F64)
    scaled, factor = d.pick(("Div", 2**0.5), ("Mul", 0.5**0.5), ("Div", 1.41421), ("Div", np.float32(2**0.5)))
    inner, outer = d.pick(("x,half", "a,b"), ("x,b", "a,half"), ("b,half", "x,a"))
    nodes = [node(scaled, "x,root", "s"), node("Erf", "s", "e"), node("Add", "e,one", "b"), node("Mul", inner, "a")]
    constants = {name: np.array(n, dtype) for name, n in (("root", factor), ("one", 1), ("half", 0.5))}
    case = d.graph([*nodes, node("Mul", outer)], {"x": d.tensor(d.shape(), dtype), **constants}, single=True)
    case.fed = {"x"}
    return case


@generator("masked attention")
def masked_attention(d):
    heads, tokens, keys, width = d.size(), d.size(), d.pick(1, 3, 17, 70), d.pick(4, 17)
    nodes = [
        node("Mul", "q,s", "a"),
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("Mul", "t,s", "b"),
        node("MatMul", "a,b", "p"),
        node("Add", "p,mask", "m"),
        node("Softmax", "m", "w", axis=-1),
        node("IsNaN", "w", "n"),
        node("Where", "n,zero,w", "z"),
        node("MatMul", "z,v"),
    ]
    shapes = {"q": (heads, tokens, width), "k": (heads, keys, width), "v": (heads, keys, width), "mask": (tokens, keys)}
    operands = {name: (d.terms(shape, F32) if d.flag() else d.reals(*shape)) for name, shape in shapes.items()}
    operands["mask"][: d.flag()] = d.pick(-np.inf, -np.inf, np.finfo(F32).max, np.finfo(F32).min)
    operands |= {"s": np.float32(0.25), "zero": np.float32(d.pick(0, [0]))}
    case = d.graph(nodes, operands, d.pick(["y"], ["y"], ["y", "z"], ["y", "w"]), magnitude=8)
    case.fed = set(shapes)
    return case


@generator("spelled softmax")
def spelled_softmax(d):
    """At times between the products of attention."""
    d.opset, (tokens, keys, width) = 12, (d.size(), d.pick(1, 3, 17, 70), d.pick(4, 17))
    nodes = [node("MatMul", "q,k", "p"), node("Add", "p,mask", "m")]
    spelled = [node("ReduceMax", "m", "t", axes=[-1]), node("Sub", "m,t", "s"), node("Exp", "s", "e")]
    spelled += [node("ReduceSum", "e", "n", axes=[-1]), node("Div", "e,n", "w")]
    nodes += [*d.pick(spelled, spelled, [node("Softmax", "m", "w", axis=-1)]), node("MatMul", "w,v")]
    shapes = {"q": (2, tokens, width), "k": (2, width, keys), "v": (2, keys, width), "mask": (tokens, keys)}
    operands = {name: (d.terms(shape, F32) if d.flag() else d.reals(*shape)) / 2 for name, shape in shapes.items()}
    return d.graph(nodes, operands, d.pick(["y"], ["y"], ["w"]), magnitude=8)


@generator("spelled norm")
def spelled_norm(d):
    d.opset, x = 12, d.terms((d.size(), d.pick(17, 70)), F32)
    nodes = [node("ReduceMean", "x", "m", axes=[-1]), node("Sub", "x,m", "c"), node("Pow", "c,two", "s")]
    nodes += [node("ReduceMean", "s", "v", axes=[-1]), node("Add", "v,epsilon", "e"), node("Sqrt", "e", "r")]
    operands = {"x": x, "two": np.float32(2), "epsilon": np.float32(d.pick(0, 1e-5))}
    return d.graph([*nodes, node("Div", "c,r")], operands, d.pick(["y"], ["y", "v"]), magnitude=8)


@generator("dequantized product")
def dequantized_product(d):
    """Its reader takes the integers themselves, also where a scale runs along the sum."""
    rows, depth, columns = d.shape(3, 3)
    nodes, operands = [], {}
    for name, shape in (("a", (rows, depth)), ("b", (depth, columns))):
        dtype, axis = d.pick(S8, U8), d.between(0, 1)
        each = d.pick((), (shape[axis],))
        operands[name], operands[f"{name}z"] = (d.integers(size, 0, 255, dtype) for size in (shape, each))
        operands[f"{name}s"] = d.reals(*each) / 100
        nodes.append(node("DequantizeLinear", f"{name},{name}s,{name}z", f"{name}r", axis=axis))
    return d.graph([*nodes, node(d.pick("MatMul", "Gemm"), "ar,br")], operands, magnitude=16)


@generator("scaled product")
def scaled_product(d):
    """The scales keep the factors in range, and neither their own product nor the unscaled one is."""
    rows, depth, columns = d.shape(3, 3)
    size = np.float32(d.pick(1, 2.0**70, 2.0**-80))
    nodes = [node("Mul", "a,s", "p"), node("Mul", "s,b", "q"), node("MatMul", "p,q")]
    operands = {"a": d.terms((rows, depth), F32) * size, "b": d.terms((depth, columns), F32) * size, "s": 1 / size}
    return d.graph(nodes, operands, magnitude=16)


@generator("integer product")
def integer_product(d):
    rows, depth = d.size(), d.pick(3, 700)
    operands = {"a": d.integers((rows, depth), 200, 255, U8), "b": d.integers((depth, 3), 200, 255, U8)}
    nodes = [node("MatMulInteger", "a,b", "p"), node("Cast", "p", to=code(F32))]
    return d.graph(nodes, operands, d.pick(["y"], ["y", "p"]), exact=True)


@generator("chain")
def chain(d):
    """Operators with one right result, so that an omitted rounding or wrap shows. Any value may be an output too."""
    shape, dtype = d.shape(1, 2, 0), d.pick(F32, F64, F16, S8, U8, S32, S64)
    types, nodes = {"a": dtype, "b": dtype}, []
    for number in range(d.between(2, 5)):
        x, name = d.pick(*list(types)[-2:]), f"v{number}"
        peer = d.pick(*(each for each in types if types[each] == types[x]))
        operator = d.pick("Add", "Sub", "Mul", "Abs", "Cast", "Cast", *["Neg"] * (types[x] != U8))
        if operator == "Cast":
            types[name] = d.pick(F32, F64, *([] if is_float(types[x]) else [S8, U8, S32, S64]))
            nodes.append(node("Cast", x, name, to=code(types[name])))
        else:
            types[name] = types[x]
            nodes.append(node(operator, x if operator in ("Abs", "Neg") else f"{x},{peer}", name))
    outputs = [each.output[0] for each in nodes if d.flag(0.3) or each is nodes[-1]]
    if d.flag():
        nodes.append(node(d.pick("Equal", "Less"), f"{name},{d.pick(*(n for n in types if types[n] == types[name]))}"))
        outputs = [*outputs[:-1], "y"]
    operands = {"a": d.tensor(shape, dtype), "b": d.tensor(shape, dtype)}
    return d.graph(nodes, operands, outputs, exact=True, stepwise=dtype == F16)


@generator("round trip")
def round_trip(d):
    """What a Cast takes from a value."""
    wide = d.pick(F32, F64, S64)
    narrow = d.pick(F16, BF16, F32, S32, S8, BOOL)
    x = (d.reals(*d.shape(1, 2)) * 100).astype(F64) / 3
    nodes = [node("Add", "x,x", "s"), node("Cast", "s", "n", to=code(narrow)), node("Cast", "n", "w", to=code(wide))]
    x = np.clip(x, -60, 60) if narrow == S8 else x * 2**20 if wide == S64 and narrow != F16 else x
    return d.graph([*nodes, node("Sub", "s,w")], {"x": x.astype(wide)}, d.pick(["y"], ["y", "n"]), exact=True)


@generator("shape arithmetic")
def shape_arithmetic(d):
    """Integers that decide a shape are worked out while tracing, by other code than a run's."""
    operator = d.pick("Add", "Sub", "Mul", "Div", "Mod", "Max")
    nodes = [node(operator, "a,b", "p"), node("Mod", "p,five", "shape"), node("Expand", "x,shape")]
    a, b = d.tensor((2,), S64), d.tensor((2,), S64)
    b[(b == 0) | (b == -1)] = 7
    return d.graph(nodes, {"a": a, "b": b, "five": np.int64(5), "x": d.reals(1)}, ["y", "p"], exact=True)
