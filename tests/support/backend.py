"""What the tests of the PyTorch back end share."""

import pytest
import torch

import dnnjit.torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    dnnjit.torch.report(clear=True)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="dnnjit", dynamic=dynamic, options=options or None)


def assert_native(integers_too=True):
    """Every graph so far has been one native call."""
    report = dnnjit.torch.report()
    assert report.graphs
    assert [each for each in report.fallbacks if each.is_floating or integers_too] == []
    assert all(graph.regions <= 1 for graph in report.graphs) or not integers_too


def assert_near(found, expected, tolerance):
    """Relative to the largest value."""
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)
