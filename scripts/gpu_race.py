"""Races the cuda engine against cuBLAS, cuDNN and PyTorch's eager mode, on a GPU.

Both sides are recorded as CUDA graphs and timed on the device with a cold L2 cache, unless a call waits for the host.
"call" is the time of the same calls from Python. Exits with 1 where a result is wrong or a goal is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from triton.testing import do_bench

import dnnjit as dj
from dnnjit.cli import guarded

LIBRARY_GOAL, EAGER_GOAL = 0.9, 2.0
TOLERANCE = 2**-5  # of the largest result: both sides round to bf16, and eager mode does so at every step
GROUP = 128


class Race(NamedTuple):
    name: str
    goal: float
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    waits: bool = False  # for the host, so that it cannot be recorded


def races(place: str, divisor: int) -> Iterator[Race]:
    """Every size is divided by `divisor`."""

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=place)

    tokens, width, hidden = 4096 // divisor, 4096 // divisor, 14336 // divisor
    for m, k, n in ((tokens, width, width), (tokens, width, hidden), (tokens // 8, hidden, width)):
        a, b = normal(m, k), normal(n, k).T
        yield Race(f"matmul {m}x{k}x{n}", LIBRARY_GOAL, partial(dj.matmul, a, b), partial(torch.matmul, a, b))
    for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        shapes = (max(64 // divisor, 1), channels // divisor, side, side), (channels // divisor,) * 2 + (3, 3)
        x, w = (normal(*shape).contiguous(memory_format=torch.channels_last) for shape in shapes)
        calls = (partial(conv, x, w, padding=1) for conv in (dj.conv, F.conv2d))
        yield Race(f"conv 3x3 {tuple(x.shape)}", LIBRARY_GOAL, *calls)

    x, weights = normal(1, width), dj.quantize(torch.randn(width, hidden).numpy(), "s4", group=(GROUP // divisor, 1))
    dense = torch.from_numpy(dj.dequantize(weights)).to(place, torch.bfloat16)
    yield Race(
        "int4 GEMV, against bf16", EAGER_GOAL, partial(dj.matmul, x, dj.pack(weights)), partial(torch.mm, x, dense)
    )

    rows, experts = normal(tokens, width // 2), normal(64 // divisor, width // 2, width // 4)
    ends = [*sorted(torch.randint(tokens, (len(experts) - 1,)).tolist()), tokens]

    def by_expert() -> Any:
        return torch.cat([rows[start:stop] @ w for (start, stop), w in zip(pairwise([0, *ends]), experts)])

    ours = partial(dj.grouped_matmul, rows, experts, torch.tensor(ends, device=place))
    yield Race("grouped matmul", EAGER_GOAL, ours, by_expert, waits=True)

    u, v, bias = normal(tokens, width), normal(tokens, width), normal(width)
    gate = dj.compile(lambda u, v, bias: dj.eltwise(u + bias, "swish") * v + u)
    yield Race("bias, swish, gate, add", EAGER_GOAL, partial(gate, u, v, bias), lambda: F.silu(u + bias) * v + u)
    norm = dj.compile(lambda u, v, bias: dj.layer_norm(u + v + bias))
    yield Race(
        "add, add, layer norm", EAGER_GOAL, partial(norm, u, v, bias), lambda: F.layer_norm(u + v + bias, [width])
    )


def recorded(call: Callable[[], Any]) -> Callable[[], None]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        call()  # so that all is built for this stream
    with torch.cuda.graph(graph, stream=side):
        call()
    return graph.replay


def error_of(race: Race) -> float:
    got, expected = race.ours().float(), race.theirs().float()
    return float((got - expected).abs().max() / expected.abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only compare results, at small sizes: no GPU is needed")
    options, engine, failures = parser.parse_args(), dj.Engine("cuda"), 0
    if not options.check and not torch.cuda.is_available():
        raise dj.Unimplemented("a race needs a GPU that torch.cuda reaches; without one, use --check")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(engine.name)
    for race in races("cuda" if torch.cuda.is_available() else "cpu", 32 if options.check else 1):
        with dj.Stream(engine):
            is_right = error_of(race) <= TOLERANCE
        line, is_met = f"{race.name:32} {'right' if is_right else 'WRONG'}", True
        if not options.check:
            sides = race.ours, race.theirs
            calls = [do_bench(side, return_mode="median") for side in sides]
            ours, theirs = calls if race.waits else (do_bench(recorded(side), return_mode="median") for side in sides)
            is_met = theirs / ours >= race.goal
            line += f"  {ours:8.4f} ms against {theirs:8.4f}: {theirs / ours:5.2f}x, call {calls[1] / calls[0]:5.2f}x"
            line += f", goal {race.goal}x {'met' if is_met else 'MISSED'}"
        print(line, flush=True)
        failures += not (is_right and is_met)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(guarded(main))
