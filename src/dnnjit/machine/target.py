"""What a kernel may know of a CPU."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache

from dnnjit.core.dtypes import BF16, F16, S8, S16, U8
from dnnjit.ir.dots import Dot
from dnnjit.jit.llvm import Machine
from dnnjit.machine.model import MachineModel

_UNALIGNED = "unaligned-scalar-mem"  # no feature of the CPU: Linux on RISC-V always allows such loads


def architecture_of(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    tile: tuple[int, int]  # MR, and NR in vectors: the largest tile of accumulators that leaves room for its operands
    register: str = "v"  # LLVM's constraint for a vector register; empty leaves their use to LLVM
    fused: bool = True  # has a fused multiply-add
    converts_f16: bool = True
    masks: bool = False  # loads and stores any lanes under a mask, at full speed
    dots: tuple[Dot, ...] = ()  # dot instructions; among those of one group size, the quickest comes first
    matrices: tuple[Dot, ...] = ()  # the instructions of a matrix unit
    outer: str = ""  # the intrinsic for a 4 x 4 outer product of f32
    lookup: str = ""  # the intrinsic that looks each byte up among the 16 of its block
    model: MachineModel = field(default_factory=MachineModel)
    has_libc: bool = True  # exported code may call none

    @property
    def architecture(self) -> str:
        return architecture_of(self.machine.triple)

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def is_legacy(self) -> bool:
        """Whether it is SSE, where a broadcast is a load and a shuffle, and an instruction overwrites an operand."""
        return self.is_x86 and "avx" not in self.features

    @property
    def big_endian(self) -> bool:
        return self.architecture == "s390x"

    @property
    def is_scalable(self) -> bool:
        """Whether its vectors are RISC-V's, or SVE's and wider than NEON's."""
        return self.register == "^vr" or (self.register == "w" and self.vector_bytes > 16)

    @property
    def swaps_bytes(self) -> bool:
        """Whether its byte order is not this machine's."""
        return self.big_endian != (sys.byteorder == "big")

    @property
    def features(self) -> set[str]:
        return {f[1:] for f in self.machine.features.split(",") if f[0] == "+"} - {_UNALIGNED}

    @property
    def attributes(self) -> str:
        """LLVM's attributes for every function.

        Without them it splits 512-bit vectors on some CPUs, and all of SVE's.
        """
        bits = 8 * self.vector_bytes
        if self.architecture == "riscv64":
            return f"vscale_range({bits // 64},1024)"
        if "sve" in self.features:
            return f"vscale_range({bits // 128},{bits // 128})"
        return f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"' if self.is_x86 else ""

    def on(self, triple: str, model: MachineModel) -> "Target":
        return replace(self, machine=replace(self.machine, triple=triple), model=model)


# Each system's triple for each architecture that it runs on.
SYSTEMS = {
    "linux": {name: f"{name}-unknown-linux-gnu" for name in ("x86_64", "aarch64", "riscv64", "powerpc64le", "s390x")},
    "macos": {"x86_64": "x86_64-apple-macosx10.15", "aarch64": "arm64-apple-macosx11.0"},
    "windows": {name: f"{name}-pc-windows-msvc" for name in ("x86_64", "aarch64")},
}


def _x86(*features: str) -> Machine:
    # Not one of LLVM's CPU names: those would bring in whatever else that CPU has.
    return Machine(SYSTEMS["linux"]["x86_64"], "x86-64", ",".join(f"+{f}" for f in features))


_SSE = ("sse3", "ssse3", "sse4.1")
_AVX2 = (*_SSE, "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")

SAFE_WEIGHT = 64  # two products of 255 and such a weight fit 16 bits


def _x86_dots(pairs: str, halves: str) -> tuple[Dot, ...]:
    pairs, halves = f"llvm.x86.{pairs}", f"llvm.x86.{halves}"
    return Dot(U8, S8, halves, "halves", pairs, SAFE_WEIGHT), Dot(S16, S16, pairs, "pairs")


def _vnni_dots(bits: int) -> tuple[Dot, ...]:
    return Dot(U8, S8, f"llvm.x86.avx512.vpdpbusd.{bits}"), Dot(S16, S16, f"llvm.x86.avx512.vpdpwssd.{bits}")


SSE41 = Target(
    "sse41",
    _x86(*_SSE),
    16,
    16,
    (4, 2),
    fused=False,
    converts_f16=False,
    dots=_x86_dots("sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
    lookup="llvm.x86.ssse3.pshuf.b.128",
)
AVX = replace(
    SSE41,
    name="avx",
    machine=_x86(*_SSE, "sse4.2", "avx"),
    vector_bytes=32,
    dots=tuple(replace(dot, lanes=4) for dot in SSE41.dots),
    lookup="",
)
AVX2 = Target(
    "avx2",
    _x86(*_AVX2),
    32,
    16,
    (6, 2),
    dots=_x86_dots("avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    lookup="llvm.x86.avx2.pshuf.b",
)
AVX2_VNNI = replace(AVX2, name="avx2_vnni", machine=_x86(*_AVX2, "avxvnni"), dots=_vnni_dots(256))
AVX2_VNNI_2 = replace(
    AVX2,
    name="avx2_vnni_2",
    machine=_x86(*_AVX2, "avxvnni", "avxvnniint8", "avxneconvert"),
    dots=(*AVX2_VNNI.dots, Dot(S8, S8, "llvm.x86.avx2.vpdpbssd.256"), Dot(U8, U8, "llvm.x86.avx2.vpdpbuud.256")),
)
AVX512 = Target(
    "avx512",
    _x86(*_AVX512),
    64,
    32,
    (6, 4),
    masks=True,
    dots=_x86_dots("avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
    lookup="llvm.x86.avx512.pshuf.b.512",
)
AVX512_VNNI = replace(AVX512, name="avx512_vnni", machine=_x86(*_AVX512, "avx512vnni"), dots=_vnni_dots(512))
AVX512_BF16 = replace(
    AVX512_VNNI,
    name="avx512_bf16",
    machine=_x86(*_AVX512, "avx512vnni", "avx512bf16"),
    dots=(*AVX512_VNNI.dots, Dot(BF16, BF16, "llvm.x86.avx512bf16.dpbf16ps.512")),
)
_AVX512_FP16 = (*_AVX512, "avx512vnni", "avx512bf16", "avx512fp16")
AVX512_FP16 = replace(AVX512_BF16, name="avx512_fp16", machine=_x86(*_AVX512_FP16))
AVX10_2 = replace(
    AVX512_FP16,
    name="avx10_2",
    machine=_x86(*_AVX512_FP16, "avx10.2"),
    dots=(
        *AVX512_FP16.dots,
        Dot(S8, S8, "llvm.x86.avx10.vpdpbssd.512", untried=True),
        Dot(U8, U8, "llvm.x86.avx10.vpdpbuud.512", untried=True),
        Dot(F16, F16, "llvm.x86.avx10.vdpphps.512", untried=True),
    ),
)


def on_intel(target: Target) -> Target:
    """Intel's `vdpbf16ps` is no quicker than the two multiply-adds that it replaces, and on some cores slower."""
    return replace(target, dots=tuple(dot for dot in target.dots if dot.a is not BF16))


def on_apple(target: Target) -> Target:
    """Apple's `smmla` is no quicker than the two `sdot` that it replaces."""
    return replace(target, dots=tuple(replace(dot, mmla="") for dot in target.dots))


@cache
def in_ymm(level: Target) -> Target:
    """AVX-512's registers and masks on vectors of 256 bits. The AMX levels stay as they are."""
    if not level.is_x86 or level.vector_bytes != 64 or level.matrices:
        return level
    narrow = AVX2_VNNI if "avx512vnni" in level.features else AVX2
    return replace(level, name=f"{level.name}_ymm", vector_bytes=32, dots=narrow.dots, lookup=narrow.lookup)


def _with_amx(target: Target, name: str, *features: str) -> Target:
    rows = [(a, b, f"tdpb{a.name[0]}{b.name[0]}d") for a in (U8, S8) for b in (S8, U8)]
    rows += [(BF16, BF16, "tdpbf16ps"), *[(F16, F16, "tdpfp16ps")] * ("amx-fp16" in features)]
    matrices = tuple(Dot(a, b, f"llvm.x86.{instruction}", "matrix", untried=True) for a, b, instruction in rows)
    machine = _x86(*sorted(target.features), "amx-tile", "amx-int8", "amx-bf16", *features)
    return replace(on_intel(target), name=name, machine=machine, matrices=matrices)


AMX_LEVELS = (
    _with_amx(AVX512_FP16, "avx512_amx"),
    _with_amx(AVX512_FP16, "avx512_amx_fp16", "amx-fp16"),
    _with_amx(AVX10_2, "avx10_2_amx", "amx-fp16"),
)


def _machine(architecture: str, cpu: str, *features: str) -> Machine:
    return Machine(SYSTEMS["linux"][architecture], cpu, ",".join(f"+{f}" for f in features))


def _arm(*features: str) -> Machine:
    return _machine("aarch64", "generic", "neon", *features)


NEON = Target("neon", _arm(), 16, 32, (6, 4), "w", lookup="llvm.aarch64.neon.tbl1.v16i8")
NEON_DOT = replace(
    NEON,
    name="neon_dot",
    machine=_arm("dotprod", "fullfp16"),
    dots=(Dot(S8, S8, "llvm.aarch64.neon.sdot.v4i32.v16i8"), Dot(U8, U8, "llvm.aarch64.neon.udot.v4i32.v16i8")),
)
NEON_BF16 = replace(
    NEON,
    name="neon_bf16",
    machine=_arm("dotprod", "fullfp16", "i8mm", "bf16"),
    dots=(
        *(
            Dot(a, b, f"llvm.aarch64.neon.{signs}dot.v4i32.v16i8", mmla=f"llvm.aarch64.neon.{signs}mmla.v4i32.v16i8")
            for a, b, signs in ((S8, S8, "s"), (U8, U8, "u"), (U8, S8, "us"))
        ),
        Dot(BF16, BF16, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", mmla="llvm.aarch64.neon.bfmmla"),
    ),
)
_SVE_DOTS = tuple(Dot(t, t, f"llvm.aarch64.sve.{t.name[0]}dot.nxv4i32", "scalable") for t in (S8, U8))
SVE_128 = replace(NEON, name="sve_128", machine=_arm("fullfp16", "sve"), dots=_SVE_DOTS)
SVE_256, SVE_512 = (
    Target(f"sve_{bits}", SVE_128.machine, bits // 8, 32, (6, 4), "w", masks=True, dots=_SVE_DOTS)
    for bits in (256, 512)
)


def _rvv(name: str, bits: int, *features: str) -> Target:
    machine = _machine("riscv64", "generic-rv64", *"mafdcv", f"zvl{bits}b", _UNALIGNED, *features)
    return Target(name, machine, bits // 8, 32, (6, 4), "^vr", converts_f16=bool(features))


RVV_128, RVV_256, RVV_ZVFH = _rvv("rvv_128", 128), _rvv("rvv_256", 256), _rvv("rvv_zvfh", 256, "zfh", "zvfh")
VSX = Target(
    "vsx",
    _machine("powerpc64le", "pwr9", "vsx", "power9-vector"),
    16,
    32,  # only 32 of the 64 serve the integer instructions too
    (6, 4),
    "^wa",
    converts_f16=False,
    dots=(
        Dot(U8, S8, "llvm.ppc.altivec.vmsummbm", "last", swapped=True),
        Dot(U8, U8, "llvm.ppc.altivec.vmsumubm", "last"),
    ),
)
MMA = replace(
    VSX,
    name="mma",
    machine=_machine("powerpc64le", "pwr10", "vsx", "power9-vector", "mma"),
    registers=64,
    tile=(8, 4),  # all eight accumulators, which are the lower half of the registers
    dots=(replace(VSX.dots[0], outer="llvm.ppc.mma.xvi8ger4pp"), *VSX.dots[1:]),
    outer="llvm.ppc.mma.xvf32gerpp",
)
VXE = Target("vxe", _machine("s390x", "z14", "vector", "vector-enhancements-1"), 16, 32, (4, 4), converts_f16=False)

# For each architecture, with the one to prefer last. Up to 256 bits, SVE has no more multipliers than NEON.
LEVELS = {
    "x86_64": (
        *(SSE41, AVX, AVX2, AVX2_VNNI, AVX2_VNNI_2),
        *(AVX512, AVX512_VNNI, AVX512_BF16, AVX512_FP16, AVX10_2, *AMX_LEVELS),
    ),
    "aarch64": (NEON, NEON_DOT, SVE_128, SVE_256, NEON_BF16, SVE_512),
    "riscv64": (RVV_128, RVV_256, RVV_ZVFH),
    "powerpc64le": (VSX, MMA),
    "s390x": (VXE,),
}
TARGETS = {level.name: level for levels in LEVELS.values() for level in levels}
