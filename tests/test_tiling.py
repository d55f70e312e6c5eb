"""Cache tiling across steps changes no result, whatever the layouts."""

import numpy as np
import pytest
from support.arrays import normal

import dnnjit as dj
from dnnjit.compiler.passes import tiling

ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (1, 2, 3, 0), (2, 0, 3, 1)]


def laid_out(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def whole_and_tiled(monkeypatch, function, *arguments, **options):
    whole = dj.plan(function, *arguments, **options)
    monkeypatch.setattr(tiling, "MOST_CACHE", 4000)
    tiled = dj.plan(function, *arguments, **options)
    assert len(tiled._example.calls) > len(whole._example.calls)
    return whole, tiled


@pytest.mark.parametrize("order", ORDERS)
def test_a_chain_of_depthwise_post_ops_is_tiled_in_rows(monkeypatch, order):
    x, w = laid_out(normal(2, 4, 41, 6), order), normal(8, 4, 3, 3, seed=1)
    chain = [("depthwise", normal(8, 1, 3, 3, seed=stride), None, stride, 1) for stride in (1, 2)]
    whole, tiled = whole_and_tiled(monkeypatch, dj.conv, x, w, padding=1, post_ops=chain, algorithm="direct")
    np.testing.assert_allclose(tiled(), whole(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_interleaved_parts_are_finished_together(monkeypatch, order):
    parts = [normal(3, 5, 7, 6, seed=n)[(slice(None),) * order[-1] + (slice(n),)] for n in (3, 1, 2)]
    parts = [laid_out(part, order) for part in parts]
    _, tiled = whole_and_tiled(monkeypatch, dj.concat, parts, order[-1])
    np.testing.assert_array_equal(tiled(), np.concatenate(parts, order[-1]))


def in_place_backwards(x, wide, depthwise, narrow):
    y = dj.conv(x, wide, post_ops=[("depthwise", depthwise, None, 1, 1)])
    return dj.conv(y, narrow, padding=1, out=x[::-1]) * 2


def joined_backwards(x, wide, depthwise, narrow):
    y = dj.conv(x, wide)
    return dj.concat([dj.pool(y, "max", 3, stride=1, padding=1), y[::-1], x], 1)


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize("network", [in_place_backwards, joined_backwards])
def test_no_tile_reads_what_another_writes(monkeypatch, network, order):
    weights, results = [normal(*shape) / 3 for shape in ((16, 8, 1, 1), (16, 1, 3, 3), (8, 16, 3, 3))], []
    for cache in (tiling.MOST_CACHE, 6000):
        monkeypatch.setattr(tiling, "MOST_CACHE", cache)
        graph, x = dj.compile(network), laid_out(normal(3, 8, 19, 5), order)
        results.append((graph(x, *weights), len(graph.steps(x, *weights))))
    (whole, few), (tiled, many) = results
    assert many > few
    np.testing.assert_allclose(tiled, whole, atol=1e-4 * abs(whole).max())
