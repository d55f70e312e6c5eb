"""The kernels that a call plans for any target, and their assembly. Nothing is run."""

import re
from dataclasses import dataclass

from dnnjit.backends.cpu.planners import PLANNERS
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.compiler import kernels
from dnnjit.compiler.graph import Node
from dnnjit.frontends.eager import dispatch
from dnnjit.jit import llvm
from dnnjit.jit.specs import outline
from dnnjit.machine.target import Target
from dnnjit.storage.arguments import Arguments

# Each target's multiply on whole vectors: fused, wherever it has that.
MULTIPLY = {
    "sse41": r"mulp[sd]\s.*%xmm",
    "avx": r"vmulp[sd]\s.*%ymm",
    "avx2": r"vfn?m(add|sub)\d+p[sd]\s.*%ymm",
    "avx512": r"vfn?m(add|sub)\d+p[sd]\s.*%zmm",
    "avx10": r"vfn?m(add|sub)\d+p[sd]\s.*%zmm",
    "neon": r"fml[as]\s+v\d+\.(4s|2d)",
    "sve": r"(fml[as]|fmad|fmsb)\s+([zv])\d+\.[24]?[sd]",
    "rvv": r"vfn?m(acc|add|sac|sub)\.v[vf]",
    "vsx": r"xvn?m(add|sub)[am][sd]p",
    "mma": r"xvf32gerpp|xvn?m(add|sub)[am][sd]p",
    "vxe": r"vfm[as][sd]b",
}
CALL = r"(callq?|blr?|jalr?|brasl|basr)\s"
# A vector register that goes to or comes from the stack. RISC-V moves whole registers only for that.
SPILL = {
    "x86_64": r"(?=.*%[xyz]mm).*\(%rsp\)",
    "aarch64": r"(ld|st)\w+\s+([qz]\d|\{ [vz]).*\[(sp|x29, #-)|str\s+z",  # above it, x29 is no frame pointer
    "riscv64": r"v[ls]\dr",
    "powerpc64le": r"(st|l)x?v\w*\s.*\(1\)",
    "s390x": r"v(l|st)\s.*\(%r15\)",
}


def planned(call, target, threads=2):
    """The kernel specs, in order, of the one public function that `call()` calls and returns."""
    with dispatch.recorded_by(lambda op: op):
        forms = Node.of(Arguments().convert(call())).forms
    schedule = Schedule(target, threads, PLANNERS, lambda source, layout: layout.allocate(source))
    schedule.add(*forms)
    return [launch.spec for launch in schedule.launches]


def assembly(spec, target):
    arguments = []
    outline(spec, arguments)
    return llvm.assembly(str(kernels.trace(spec, target, kernels.exact(arguments))), target.machine)


@dataclass
class Loop:
    target: Target
    lines: list[str]

    def matching(self, pattern):
        return [line for line in self.lines if re.match(pattern, line)]

    @property
    def multiplies(self):
        return self.matching(MULTIPLY[self.target.name.split("_")[0]])

    @property
    def calls(self):
        return self.matching(CALL)

    @property
    def spills(self):
        advances = self.matching(r".*\[x29\], #|add\s+x29")  # then that is an operand's pointer, and no frame pointer
        return [line for line in self.matching(SPILL[self.target.architecture]) if not (advances and "x29" in line)]


def hot_loop(spec, target, instruction=None):
    """The branch-free loop with the most multiplies, or with the most of another instruction."""
    loops = []
    for label, block in re.findall(r"^(\.LBB\w+):.*\n((?:[^.].*\n)*)", assembly(spec, target), re.MULTILINE):
        lines = [line.strip() for line in block.splitlines()]
        loops += [Loop(target, lines[: i + 1]) for i, line in enumerate(lines) if line.endswith(label)]
    assert loops, "the kernel has no branch-free loop"
    return max(loops, key=lambda loop: len(loop.matching(instruction) if instruction else loop.multiplies))
