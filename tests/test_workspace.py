"""The memory for a call's temporaries: how much there is, and how long it is kept."""

import ctypes

import numpy as np
import pytest
from support.arrays import normal, poisoned, wide
from support.checks import assert_close

import dnnjit as dj
from dnnjit.runtime import pool
from dnnjit.runtime.execute import IDLE_CALLS, KEPT_WORKSPACE
from dnnjit.runtime.native import runtime


def kept_bytes():
    block = ctypes.c_int64.from_address(runtime()._state_address + pool.WORKSPACE).value
    return block and ctypes.c_int64.from_address(block).value


def test_a_large_workspace_is_kept_until_calls_stop_needing_it():
    graph = dj.compile(lambda x: (x[:, None] * x).max(), fuse=False)
    small, large = np.ones(4, np.float32), np.ones(4400, np.float32)
    assert graph(large) == graph(small) == 1
    assert kept_bytes() > 4400 * 4400 * 4 > KEPT_WORKSPACE
    for _ in range(IDLE_CALLS):
        graph(small)
    assert kept_bytes() < KEPT_WORKSPACE


@pytest.mark.parametrize("axis", [0, 1])
def test_scratch_holds_what_many_functions_keep_between_passes(isa, axis):
    x, exponents = normal(40, 64), [1.01 + i / 100 for i in range(8)]
    want = np.exp(wide(x)) / np.exp(wide(x)).sum(axis, keepdims=True)
    primitive = dj.plan(dj.softmax, x, axis, post_ops=[("pow", 1, exponent) for exponent in exponents])
    scratchpad = poisoned([primitive.scratchpad_size], np.uint8)
    assert_close(primitive(x, scratchpad=scratchpad), want ** np.prod(exponents), 1)
