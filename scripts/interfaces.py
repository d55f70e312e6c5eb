"""Times one block (linear, gelu, linear, layer norm) through every interface, cold and warm. Prints a Markdown table.

Each interface runs in two fresh processes, the first with an empty kernel cache. A first call includes packing,
tracing and compiling, but no import of PyTorch or ONNX.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit.bench.reports import markdown
from dnnjit.bench.timing import Budget, race

WIDTH, HIDDEN, ROWS = 80, 336, (3, 2900)
RANDOM = np.random.default_rng(0)
UP, DOWN = (RANDOM.standard_normal(shape, np.float32) / 9 for shape in ((WIDTH, HIDDEN), (HIDDEN, WIDTH)))

Prepare = Callable[[np.ndarray], Callable[[], object]]


def _block() -> Callable[[Any], Any]:
    up, down = dj.pack(UP), dj.pack(DOWN)
    return lambda x: dj.layer_norm(dj.matmul(dj.matmul(x, up, post_ops=["gelu_erf"]), down))


def functions() -> Prepare:
    return lambda x: (lambda block: lambda: block(x))(_block())


def plans() -> Prepare:
    def prepare(x: np.ndarray) -> Callable[[], object]:
        first = dj.plan(dj.matmul, dj.Desc(x.shape, "f32"), dj.pack(UP), post_ops=["gelu_erf"])
        second = dj.plan(dj.matmul, first.results[0], dj.pack(DOWN))
        third = dj.plan(dj.layer_norm, second.results[0])
        return lambda: third(second(first(x)))

    return prepare


def graph() -> Prepare:
    return lambda x: (lambda block: lambda: block(x))(dj.compile(_block()))


def _with_torch(compiled: bool) -> Prepare:
    import torch
    import torch._dynamo

    torch.set_grad_enabled(False)
    up, down, functional = torch.from_numpy(UP), torch.from_numpy(DOWN), torch.nn.functional

    def block(x: Any) -> Any:
        return functional.layer_norm(functional.gelu(x @ up) @ down, (WIDTH,))

    run = torch.compile(block, backend="dnnjit", dynamic=False) if compiled else block
    return lambda x: (lambda tensor: lambda: run(tensor))(torch.from_numpy(x))


def _onnx_model() -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    steps = [("MatMul", "x up", "a"), ("Gelu", "a", "b"), ("MatMul", "b down", "c"), ("LayerNormalization", "c s", "y")]
    nodes = [helper.make_node(kind, inputs.split(), [output]) for kind, inputs, output in steps]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", WIDTH]) for name in "xy")
    constants = {"up": UP, "down": DOWN, "s": np.ones(WIDTH, np.float32)}
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    model = helper.make_model(helper.make_graph(nodes, "block", [x], [y], tensors), ir_version=10)
    model.opset_import[0].version = 21
    return bytes(model.SerializeToString())


def _with_session(make: Callable[[bytes], Any]) -> Prepare:
    data = _onnx_model()
    return lambda x: (lambda session: lambda: session.run(None, {"x": x}))(make(data))


INTERFACES: dict[str, Callable[[], Prepare]] = {
    "functions": functions,
    "plans": plans,
    "compile": graph,
    "torch.compile": lambda: _with_torch(compiled=True),
    "ONNX session": lambda: _with_session(lambda data: dj.onnx.Session(data)),
    "PyTorch eager": lambda: _with_torch(compiled=False),
    "ONNX Runtime": lambda: _with_session(__import__("onnxruntime").InferenceSession),
}


def measure(name: str) -> list[float]:
    """The seconds of the first call, and of a warm one at each size."""
    prepare, inputs = INTERFACES[name](), [RANDOM.standard_normal((rows, WIDTH), np.float32) for rows in ROWS]
    start = time.perf_counter()
    (small := prepare(inputs[0]))()
    first = time.perf_counter() - start
    (large := prepare(inputs[1]))()
    return [first, *(race([("", call)], Budget(0.5))[0].best for call in (small, large))]


def _command(folder: str, environment: dict[str, str]) -> list[float]:
    """`dnnjit run`: its first figure is the whole process."""
    (path := Path(folder, "block.onnx")).write_bytes(_onnx_model())
    figures = []
    for rows in ROWS:
        command, start = [sys.executable, "-m", "dnnjit", "run", str(path), f"--dim=rows={rows}"], time.perf_counter()
        text = subprocess.check_output(command, env=environment, text=True)
        figures += [time.perf_counter() - start] * (not figures)
        figures.append(float(re.findall(r"([\d.]+) ms", text)[-1]) / 1e3)
    return figures


def _in_a_process(name: str, folder: str) -> list[float]:
    environment = os.environ | {"DNNJIT_CACHE_DIR": folder}
    if name not in INTERFACES:
        return _command(folder, environment)
    return list(json.loads(subprocess.check_output([sys.executable, __file__, name], env=environment)))


def main() -> None:
    table: list[list[object]] = [["Interface", "First call, s", "With a full cache", *(f"{n} rows, µs" for n in ROWS)]]
    for name in [*list(INTERFACES)[:-2], "dnnjit run", *list(INTERFACES)[-2:]]:
        with tempfile.TemporaryDirectory() as folder:
            cold, (cached, *warm) = _in_a_process(name, folder)[0], _in_a_process(name, folder)
        table.append([name, f"{cold:.2f}", f"{cached:.2f}", *(f"{1e6 * seconds:.1f}" for seconds in warm)])
    print(markdown.table(table))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
