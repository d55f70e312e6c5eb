"""ONNX's own interface for back ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.pickles import ByState
from dnnjit.frontends.onnx.session import Session
from dnnjit.ops.operands import Array


class Prepared(ByState, base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Array, **kwargs: object) -> tuple[np.ndarray, ...]:
        """`inputs` is a dict, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise InvalidArguments(f"run: there are {len(listed)} inputs; give one for each of {names}")
            inputs = dict(zip(names, listed))
        outputs = base.namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    """`onnx.backend.base.Backend`, on `Session`."""

    __module__ = "dnnjit.onnx"  # the name that a pickle stores

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Unimplemented:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise Unimplemented(f"prepare: device is {device!r}; use 'CPU'")
        return Prepared(Session(model, weights=kwargs.get("weights")))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Array, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[np.ndarray, ...]:
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        types = {name: helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype) for name, x in feed.items()}
        sources = [helper.make_tensor_value_info(name, code, None) for name, code in types.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", sources, results), opset_imports=[opset])
        return cls.prepare(model, device).run(feed)
