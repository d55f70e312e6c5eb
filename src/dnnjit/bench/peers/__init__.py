"""Other libraries that carry out the same calls, each in its fastest form. All are optional."""

import importlib

from dnnjit.bench.call import Implementation
from dnnjit.bench.errors import UsageError

PEERS = ("onednn", "numpy", "torch", "onnxruntime")


def implementation(name: str) -> Implementation:
    """The `prepare` function of a peer, or of "dnnjit" itself."""
    module = "dnnjit.bench.library" if name == "dnnjit" else f"dnnjit.bench.peers.with_{name}"
    try:
        return importlib.import_module(module).prepare
    except ImportError as error:
        raise UsageError(f"the {name} peer needs `pip install '.[peers]'` ({error})") from None
