"""A loaded model, with the interface of ONNX Runtime's `InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments, named_errors, shown
from dnnjit.core.memory import check_list
from dnnjit.core.pickles import ByState
from dnnjit.frontends.common.weights import as_weight_scheme
from dnnjit.frontends.onnx.model import Model, Port
from dnnjit.frontends.onnx.reading import read_model
from dnnjit.frontends.onnx.rewriting import rewritten
from dnnjit.frontends.onnx.tracing import LARGEST_STATIC, StaticInput, static_names, traced_model
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Array
from dnnjit.ops.options import describe
from dnnjit.storage import arrays


class Session(ByState):
    """An ONNX model, from a path, a file's bytes or a `ModelProto`. Each run is one native call.

    `weights` quantizes the constant weights of MatMul and Gemm, to "s8", "s4" or another scheme of `quantize`.
    `sess_options` and `providers` are there for code that was written for ONNX Runtime, and have no effect.

    >>> import numpy as np, onnx.parser, dnnjit.onnx
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> dnnjit.onnx.Session(onnx.parser.parse_model(text)).run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: object = None,
        providers: object = None,
        *,
        weights: str | None = None,
    ) -> None:
        with named_errors("Session"):
            scheme = as_weight_scheme(weights)
            self.__setstate__(rewritten(read_model(path_or_bytes), scheme))

    def __getstate__(self) -> Model:
        return self._model

    def __setstate__(self, state: Model) -> None:
        static, names = static_names(state), [port.name for port in state.outputs]

        def model(*inputs: Tracer | StaticInput, outputs: Sequence[str] | None = None) -> list[Tracer]:
            return traced_model(state, static, outputs or names, inputs)

        self._model, self._static, self._graph = state, static, dj.compile(model)
        self._dtypes, self._output_names = {port.name: port.dtype for port in state.inputs}, names

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `shape` and a `type`. Initializers are not among them."""
        return list(self._model.inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._model.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Array], run_options: object = None
    ) -> list[np.ndarray]:
        """The named outputs, or with None all of them, as fresh row-major arrays."""
        inputs = self._arguments(input_feed)
        is_list, names = isinstance(output_names, list | tuple), self._output_names
        if output_names is None or (is_list and not output_names):
            return self._graph(*inputs)
        if not is_list or not all(isinstance(name, str) and name in names for name in output_names):
            raise InvalidArguments(f"run: output_names is {shown(output_names)}; use None, or a list from {names}")
        return self._graph(*inputs, outputs=tuple(output_names))

    def explain(self, input_feed: Mapping[str, Array]) -> str:
        """The steps that these inputs run, after fusion."""
        return self._graph.explain(*self._arguments(input_feed))

    def profile(self, input_feed: Mapping[str, Array], repeats: int = 10) -> str:
        """`explain`, with each step's median time."""
        return self._graph.profile(*self._arguments(input_feed), repeats=repeats)

    def export(self, input_feed: Mapping[str, Array], **options: Any) -> Any:
        """`dnnjit.export` for inputs of these shapes. An input that decides shapes is fixed at its value."""
        return dj.export(self._graph, *self._arguments(input_feed), **options)

    def _arguments(self, feed: Mapping[str, Array]) -> list[object]:
        if not isinstance(feed, Mapping) or feed.keys() != self._dtypes.keys():
            given = f"has {shown(list(feed))}" if isinstance(feed, Mapping) else f"is {describe(feed)}"
            raise InvalidArguments(f"run: the feed {given}; use a dict with the inputs {list(self._dtypes)}")
        arguments: list[object] = []
        for port in self._model.inputs:
            x, dtype = feed[port.name], self._dtypes[port.name]
            if type(x) is not np.ndarray:
                x = _as_array(port, x)
            if x.dtype != dtype or not _fits(x.shape, port.shape):
                raise InvalidArguments(
                    f"run: {port.name!r} is {x.dtype} of shape {x.shape}; use {dtype} of shape {port.shape or '()'}"
                )
            if port.name in self._static and x.size > LARGEST_STATIC:
                raise InvalidArguments(f"run: {port.name!r} decides a shape, but has over {LARGEST_STATIC} elements")
            arguments.append(StaticInput(dtype, x.shape, x.tobytes()) if port.name in self._static else x)
        return arguments


def _as_array(port: Port, given: object) -> np.ndarray:
    if isinstance(given, np.generic):
        return np.asarray(given)
    if arrays.is_array(given):
        return arrays.as_numpy(given)
    check_list(given, f"run: the list {port.name!r}", with_arrays=True)
    try:
        if isinstance(given, list | tuple | int | float):
            with np.errstate(over="ignore"):
                return np.array(given, port.dtype)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArguments(f"run: {port.name!r} is {describe(given)}; use an array of {port.dtype}")


def _fits(shape: tuple[int, ...], declared: list[int | str | None] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(n == m or not isinstance(m, int) for n, m in zip(shape, declared))
