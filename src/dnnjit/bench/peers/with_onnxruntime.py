"""ONNX Runtime as a peer: an optimised session with constant weights and its input and output bound beforehand."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from dnnjit.bench.call import Call, Contender, place
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers.frameworks import lookup, require_floats

OPSET, IR_VERSION, LOG_ERRORS_ONLY = 20, 9, 3
BINARY = {name: name.capitalize() for name in ("add", "sub", "mul", "div", "min", "max")}
UNARY: dict[tuple[object, ...], tuple[str, dict[str, Any]]] = {
    **{(name,): (name.capitalize(), {}) for name in ("abs", "exp", "log", "mish", "round", "sqrt", "tanh")},
    ("relu", 0.0): ("Relu", {}),
    ("elu", 1.0): ("Elu", {}),
    ("logistic",): ("Sigmoid", {}),
    ("gelu_erf",): ("Gelu", {}),
    ("gelu_tanh",): ("Gelu", {"approximate": "tanh"}),
}


class _Chain:
    """A graph in which each node takes the result of the one before."""

    def __init__(self, x: np.ndarray) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.feeds = {"value0": place(np.ascontiguousarray(x))}

    @property
    def last(self) -> str:
        return f"value{len(self.nodes)}"

    def add(self, kind: str, *arrays: np.ndarray, constant: bool = True, **attributes: object) -> None:
        inputs = [self.last]
        for array in arrays:
            inputs.append(f"{self.last}_operand{len(inputs)}")
            dense = place(np.ascontiguousarray(array, np.float32))
            if constant:
                self.constants.append(numpy_helper.from_array(dense, inputs[-1]))
            else:
                self.feeds[inputs[-1]] = dense
        self.nodes.append(helper.make_node(kind, inputs, [f"value{len(self.nodes) + 1}"], **attributes))

    def pointwise(self, name: str, *arguments: Any) -> None:
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            self.add(lookup(BINARY, name), *arguments, constant=False)
        else:
            kind, attributes = lookup(UNARY, (name, *arguments))
            self.add(kind, **attributes)


def _chain(call: Call) -> _Chain:
    options, (x, *others) = call.options, (operand.values for operand in call.given)
    chain = _Chain(x.reshape(len(x), -1) if call.op == "inner_product" else x)
    match call.op:
        case "matmul":
            chain.add("MatMul", others[0], constant=call.given[1].packed)
            for bias in others[1:]:
                chain.add("Add", bias)
        case "inner_product":
            chain.add("Gemm", others[0].reshape(len(others[0]), -1), *others[1:], transB=1)
        case "conv" | "deconv":
            before, after = zip(*options["padding"])
            pads = [*before, *(max(pad, 0) if call.op == "conv" else pad for pad in after)]
            if min(pads) < 0 or any(-pad >= stride for pad, stride in zip(after, options["stride"])):
                raise Unsupported("negative padding")
            geometry = {"strides": options["stride"], "dilations": options["dilation"], "group": options["groups"]}
            chain.add("Conv" if call.op == "conv" else "ConvTranspose", *others, pads=pads, **geometry)
        case "eltwise" | "binary":
            chain.pointwise(*options.values(), *others)
        case "softmax" | "log_softmax":
            chain.add("Softmax" if call.op == "softmax" else "LogSoftmax", axis=options["axis"])
        case "layer_norm":
            ones = [] if call.operands[1] else [np.ones(x.shape[-1])]
            chain.add("LayerNormalization", *ones, *others, epsilon=options["eps"])
        case _:
            raise Unsupported(call.op)
    for post_op in call.post_ops:
        chain.pointwise(*post_op)
    return chain


def prepare(call: Call) -> list[Contender]:
    require_floats(call, ("f32",))
    chain, out = _chain(call), place(np.zeros(call.dst.values.shape, np.float32))
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in (chain.feeds | {chain.last: out}).items()
    )
    graph = helper.make_graph(chain.nodes, call.op, inputs, [output], chain.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = LOG_ERRORS_ONLY
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in chain.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(chain.last, "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def run() -> dict[str, np.ndarray]:
        session.run_with_iobinding(binding)
        return {"dst": out}

    return [Contender("onnxruntime", run, run)]
