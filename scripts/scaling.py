"""Models how real networks' layers would be shared among many threads. Nothing is compiled, run or timed.

A launch ends with its busiest thread, and then costs a barrier. The cycles are the planners' own estimates.
*Balance* is the modelled speed-up over the one that the work could repay if it were cut evenly.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import dnnjit as dj
from dnnjit.backends.cpu.planners import PLANNERS
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.compiler.graph import Node
from dnnjit.core.view import ceil_div
from dnnjit.frontends.eager import dispatch
from dnnjit.machine.model import MachineModel
from dnnjit.machine.target import TARGETS, Target
from dnnjit.storage.arguments import Arguments

THREADS = (16, 64, 256)


def array(*shape: int) -> np.ndarray:
    """Its pages are never touched."""
    return np.empty(shape, np.float32)


def image(batch: int, channels: int, side: int) -> np.ndarray:
    return array(batch, side, side, channels).transpose(0, 3, 1, 2)


def conv(batch: int, ic: int, side: int, oc: int, taps: int, stride: int = 1, groups: int = 1) -> Callable[[], Any]:
    options = {"stride": stride, "padding": taps // 2, "groups": groups}
    return lambda: dj.conv(image(batch, ic, side), dj.pack(array(oc, ic // groups, taps, taps)), **options)


def linear(rows: int, depth: int, columns: int) -> Callable[[], Any]:
    return lambda: dj.matmul(array(rows, depth), dj.pack(array(depth, columns)))


def resnet(batch: int) -> dict[str, Callable[[], Any]]:
    layers = {
        "first": conv(batch, 3, 224, 64, 7, 2),
        "pool": lambda: dj.pool(image(batch, 64, 112), "max", 3, stride=2, padding=1),
        **{f"3x3 on {side}": conv(batch, 3584 // side, side, 3584 // side, 3) for side in (56, 28, 14, 7)},
        **{f"1x1 on {side}": conv(batch, 3584 // side, side, 14336 // side, 1) for side in (56, 7)},
    }
    return {f"ResNet-50, batch {batch}: {name}": layer for name, layer in layers.items()}


def bert(batch: int) -> dict[str, Callable[[], Any]]:
    layers = {
        "up": linear(128 * batch, 768, 3072),
        "down": linear(128 * batch, 3072, 768),
        "attention": lambda: dj.attention(*(array(batch, 12, 128, 64) for _ in "qkv")),
        "layer norm": lambda: dj.layer_norm(array(128 * batch, 768)),
    }
    return {f"BERT, batch {batch}: {name}": layer for name, layer in layers.items()}


LAYERS = {
    **resnet(1),
    **resnet(32),
    **{f"MobileNet, batch {n}: depthwise": conv(n, 144, 56, 144, 3, groups=144) for n in (1, 32)},
    **bert(1),
    **bert(32),
    "Llama decode: projection": linear(1, 2048, 8192),
    "Llama decode: attention": lambda: dj.attention(array(1, 32, 1, 64), array(1, 8, 4096, 64), array(1, 8, 4096, 64)),
}


@dataclass(frozen=True)
class Split:
    speed_up: float
    balance: float
    scratch: int  # bytes a thread
    barriers: int


def elapsed(cycles: float, team: int, model: MachineModel) -> float:
    return cycles + (model.handover_latency + team * model.slot_latency) * (team > 1)


def split(layer: Callable[[], Any], target: Target, threads: int) -> Split:
    with dispatch.recorded_by(lambda op: op):
        forms = Node.of(Arguments().convert(layer())).forms
    planned = Schedule(target, threads, PLANNERS, lambda source, layout: layout.allocate(source))
    planned.add(*forms)
    launches = planned.launches
    taken = sum(elapsed(x.cycles / x.tasks * ceil_div(x.tasks, x.threads), x.threads, target.model) for x in launches)
    even = sum(elapsed(x.cycles / planned.team(x.cycles), planned.team(x.cycles), target.model) for x in launches)
    scratch, barriers = max(x.scratch for x in launches), sum(x.threads > 1 for x in launches)
    return Split(sum(x.cycles for x in launches) / taken, even / taken, scratch, barriers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=list(TARGETS), default="avx512")
    target = TARGETS[parser.parse_args().target]
    print(f"{'':38}" + "".join(f"{f'{threads} threads':>34}" for threads in THREADS))
    print(f"{'':38}" + "  speed-up balance    KB  barriers" * len(THREADS))
    for name, layer in LAYERS.items():
        splits = [split(layer, target, threads) for threads in THREADS]
        cells = [f"{s.speed_up:10.1f}{s.balance:8.0%}{s.scratch >> 10:6}{s.barriers:10}" for s in splits]
        print(f"{name:38}" + "".join(cells))
    return 0


if __name__ == "__main__":
    sys.exit(main())
