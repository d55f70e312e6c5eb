"""Stand-ins for CPUs that this one is not: their vectors, registers and caches, in this CPU's instructions.

LLVM splits vectors that are too wide and spills registers that are too many, so the planners and the kernels' logic
are those of the real machine. Its instructions are not run.
"""

from dataclasses import replace
from pathlib import Path

from dnnjit.isa import host
from dnnjit.isa.target import NEON_BF16, TARGETS, Caches
from support import processes

# Zen 5, Sapphire Rapids and Graviton 3.
SHAPES = {
    "avx512": replace(TARGETS["avx512_bf16"], name="avx512", caches=Caches(48 << 10, 1 << 20, 32 << 20)),
    "amx": replace(TARGETS["avx512_amx"], caches=Caches(48 << 10, 2 << 20, 105 << 20)),
    "neon": replace(NEON_BF16, name="neon", caches=Caches(64 << 10, 1 << 20, 32 << 20)),
}


def stand_in(name):
    """Make it the only level of this CPU, here and in what `run_python` starts."""
    own = host.levels()[-1]
    level = replace(SHAPES[name], machine=own.machine, register="", fused=own.fused, converts_f16=own.converts_f16)
    dots, matrices = (
        tuple(replace(dot, intrinsic="", square="") for dot in rows) for rows in (level.dots, level.matrices)
    )
    level = replace(level, dots=dots, matrices=matrices, lookup="")
    host.levels = lambda: (level,)
    processes.PRELUDE += f"sys.path.append({str(Path(__file__).parent.parent)!r})\n"
    processes.PRELUDE += f"import support.shapes\nsupport.shapes.stand_in({name!r})\n"
