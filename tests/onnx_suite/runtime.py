"""ONNX Runtime in a child process, since some edge values end it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

NATIVE = {f"tensor({name})" for name in ("float", "double", "float16", "int8", "uint8", "int32", "int64", "bool")}


class NoAnswer(Exception):
    """An oracle has no kernel for the case, refuses it, or fails on it."""


def _be_quiet():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # else sums of bytes saturate without VNNI
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def outputs_of(data, feed):
    """Its Python interface lacks ml_dtypes' types. So those go in as initializers, and come out as f32."""
    proto = onnx.ModelProto.FromString(data)
    for port in list(proto.graph.input):
        if feed[port.name].dtype.type.__module__ != "numpy":
            proto.graph.initializer.append(numpy_helper.from_array(feed.pop(port.name), port.name))
            proto.graph.input.remove(port)
    try:
        session = _session(proto)
        types = [port.type for port in session.get_outputs()]
        if not NATIVE.issuperset(types):
            for port, text in zip(proto.graph.output, types):
                if text not in NATIVE:
                    proto.graph.node.append(helper.make_node("Cast", [port.name], [port.name + " wide"], to=1))
                    port.name += " wide"
            session = _session(proto)
        results = session.run(None, feed)
    except Exception as error:
        raise NoAnswer(str(error)) from None
    codes = [TensorProto.DataType.Value(text[len("tensor(") : -1].upper()) for text in types]
    return [np.asarray(y).astype(helper.tensor_dtype_to_np_dtype(each)) for y, each in zip(results, codes)]


class Runtime:
    def __init__(self):
        self._pool = None

    def run(self, case):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _be_quiet)
        try:
            return self._pool.submit(outputs_of, case.model().SerializeToString(), case.feed).result()
        except NoAnswer as error:
            if "InferenceError" in str(error) and case.fed:  # it may want to see the values of sizes
                return self.run(replace(case, fed=set()))
            raise
        except BrokenProcessPool:
            self.close()
            raise NoAnswer("ONNX Runtime ended its process") from None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
