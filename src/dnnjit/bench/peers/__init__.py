"""Other libraries that carry out the same calls, each in its fastest form. All are optional."""

import importlib
from functools import partial

from dnnjit.bench.call import STOCHASTIC, Call, Contender, Implementation
from dnnjit.bench.errors import Unsupported, UsageError

PEERS = ("onednn", "numpy", "torch", "onnxruntime")


def _if_comparable(prepare: Implementation, call: Call) -> list[Contender]:
    if call.dst.dynamic or "compensation" in call.options or any(name == STOCHASTIC for name, *_ in call.post_ops):
        raise Unsupported("dynamic scales, stochastic rounding and compensation are checked by the oracle alone")
    if call.op == "graph":
        raise Unsupported("graphs are checked by the oracle alone")
    return prepare(call)


def implementation(name: str) -> Implementation:
    """The `prepare` function of a peer, or of "dnnjit" itself."""
    module = "dnnjit.bench.library" if name == "dnnjit" else f"dnnjit.bench.peers.with_{name}"
    try:
        prepare = importlib.import_module(module).prepare
    except ImportError as error:
        raise UsageError(f"the {name} peer needs `pip install '.[peers]'` ({error})") from None
    return prepare if name == "dnnjit" else partial(_if_comparable, prepare)
