"""Run ONNX models: `Session("model.onnx").run(None, feeds)`."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError("dnnjit.onnx needs the onnx package: pip install 'dnnjit[onnx]'", name="onnx")

from dnnjit.frontends.onnx.backend import Backend
from dnnjit.frontends.onnx.rules import INTERNAL, RULES
from dnnjit.frontends.onnx.session import Session

__all__ = ["Backend", "Session", "operators"]


def operators() -> list[str]:
    """The names of the operators that a model may use. Those outside ONNX's own domain have theirs before them."""
    return sorted(name for name in (*RULES, "Constant") if not name.startswith(INTERNAL))
