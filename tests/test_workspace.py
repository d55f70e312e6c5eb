"""How long the memory for a call's temporaries is kept."""

import ctypes

import numpy as np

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
