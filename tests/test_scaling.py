"""The work of real layers is shared evenly among many more threads than this machine has."""

import runpy
from pathlib import Path

import pytest

from dnnjit.machine.target import AVX2, AVX512, NEON

SCALING = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "scaling.py"))
LARGE = [name for name in SCALING["LAYERS"] if "batch 32" in name]


@pytest.mark.parametrize(("target", "threads"), [(AVX2, 16), (NEON, 64), (AVX512, 256)], ids=["16", "64", "256"])
def test_a_batch_keeps_every_thread_busy_with_one_barrier_a_layer(target, threads):
    splits = {name: SCALING["split"](SCALING["LAYERS"][name], target, threads) for name in LARGE}
    assert {name: s for name, s in splits.items() if s.balance < 0.75 or s.barriers > 1 or s.scratch > 16 << 20} == {}
