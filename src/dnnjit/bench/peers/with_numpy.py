"""NumPy as a peer: its BLAS and its ufuncs, writing into a result that is already allocated."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dnnjit.bench.call import Call, Contender
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.oracles.pointwise import BINARY
from dnnjit.bench.oracles.reductions import EXACT
from dnnjit.bench.peers.frameworks import lookup, require_floats

Step = Callable[[], object]
UNARY: dict[tuple[object, ...], Callable[..., object]] = {
    ("relu", 0.0): lambda x, out: np.maximum(x, 0, out=out),
    ("round",): np.rint,
    **{(name,): getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "square", "tanh")},
}
REDUCTIONS: dict[str, Callable[..., object]] = {name: fold.reduce for name, fold in EXACT.items()} | {"mean": np.mean}
UFUNCS = {name: function for name, function in BINARY.items() if isinstance(function, np.ufunc)}


def _pointwise(x: np.ndarray, out: np.ndarray, name: str, *arguments: np.ndarray | float) -> Step:
    if name in UFUNCS:
        return partial(UFUNCS[name], x, *arguments, out=out)
    if any(isinstance(argument, np.ndarray) for argument in arguments):
        raise Unsupported(name)
    return partial(lookup(UNARY, (name, *arguments)), x, out=out)


def _softmax(x: np.ndarray, out: np.ndarray, axis: int) -> None:
    np.exp(np.subtract(x, x.max(axis, keepdims=True), out=out), out=out)
    out /= out.sum(axis, keepdims=True)


def _steps(call: Call, out: np.ndarray) -> list[Step]:
    x, *others = (operand.values for operand in call.given)
    if call.op in ("matmul", "inner_product"):
        w, *bias = others
        if call.op == "inner_product":
            x, w = x.reshape(len(x), -1), w.reshape(len(w), -1).T
        return [partial(np.matmul, x, w, out=out), *(_pointwise(out, out, "add", values) for values in bias)]
    if call.op in ("eltwise", "binary"):
        return [_pointwise(x, out, *call.options.values(), *others)]
    if call.op == "softmax":
        return [partial(_softmax, x, out, call.options["axis"])]
    if call.op == "reorder":
        return [partial(np.copyto, out, x)]
    if call.op == "concat":
        return [partial(np.concatenate, [x, *others], call.options["axis"], out=out)]
    if call.op == "reduce":
        function = lookup(REDUCTIONS, call.options["algorithm"])
        return [partial(function, x, call.options["axis"], out=out, keepdims=True)]
    raise Unsupported(call.op)


def prepare(call: Call) -> list[Contender]:
    require_floats(call, ("f32", "f64"))
    call = call.fresh()
    out = call.dst.values
    steps = _steps(call, out) + [_pointwise(out, out, *post_op) for post_op in call.post_ops]

    def run() -> dict[str, np.ndarray]:
        for step in steps:
            step()
        return {"dst": out}

    return [Contender("numpy", run, run)]
