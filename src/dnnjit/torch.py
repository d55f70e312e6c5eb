"""The back end of `torch.compile(model, backend="dnnjit")`, and its report. Importing this module loads PyTorch."""

from collections.abc import Callable, Mapping, Sequence

from torch.fx import GraphModule

from dnnjit.core.errors import InvalidArguments, named_errors, shown
from dnnjit.frontends.pytorch.backend import Options, compiled
from dnnjit.frontends.pytorch.reports import GRAPHS, Fallback, GraphReport, Report

__all__ = ["Fallback", "GraphReport", "Report", "backend", "report"]


def backend(
    module: GraphModule,
    examples: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """What the name "dnnjit" stands for. The options are "freeze", "weights" and "patience".

    >>> import torch
    >>> torch.compile(lambda x: x.relu() + 1, backend="dnnjit")(torch.tensor([-1.0, 2.0]))
    tensor([1., 3.])
    """
    with named_errors("torch.compile"):
        if mode is not None:
            raise InvalidArguments(f"mode is {shown(mode)}, but dnnjit has no modes; use options={{'freeze': True}}")
        checked = Options.of(options or {})
    return compiled(module, examples, checked)


def report(*, clear: bool = False) -> Report:
    """Each graph that has run since the last `clear`, with the operators that it leaves to PyTorch, and why.

    >>> import torch, dnnjit.torch
    >>> _ = dnnjit.torch.report(clear=True)
    >>> _ = torch.compile(lambda x: (x + 1).sort().values, backend="dnnjit")(torch.ones(3))
    >>> print(dnnjit.torch.report())
    inference: 2 operators, 1 native call
      in PyTorch: 1 x aten::sort.default: dnnjit has no such operator
    """
    found = Report(tuple(GRAPHS))
    if clear:
        GRAPHS.clear()
    return found
