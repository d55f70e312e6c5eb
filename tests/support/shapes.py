"""CPUs that this one is not, simulated: the planners and the kernels' logic are theirs, but not the instructions."""

from dataclasses import replace
from pathlib import Path

from dnnjit.machine import host
from dnnjit.machine.model import MachineModel
from dnnjit.machine.target import NEON_BF16, TARGETS
from support import processes

# Zen 5, Sapphire Rapids and Graviton 3.
SHAPES = {
    "avx512": replace(
        TARGETS["avx512_bf16"],
        name="avx512",
        model=MachineModel().with_cache_sizes(l1=48 << 10, l2=1 << 20, l3=32 << 20),
    ),
    "amx": replace(TARGETS["avx512_amx"], model=MachineModel().with_cache_sizes(l1=48 << 10, l2=2 << 20, l3=105 << 20)),
    "neon": replace(
        NEON_BF16, name="neon", model=MachineModel().with_cache_sizes(l1=64 << 10, l2=1 << 20, l3=32 << 20)
    ),
}


def simulate(name):
    """Make it the only level of this CPU, here and in what `run_python` starts."""
    level = replace(host.simulated(SHAPES[name]), name=SHAPES[name].name)
    host.levels = lambda: (level,)
    processes.PRELUDE += f"sys.path.append({str(Path(__file__).parent.parent)!r})\n"
    processes.PRELUDE += f"import support.shapes\nsupport.shapes.simulate({name!r})\n"
