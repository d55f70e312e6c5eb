"""What a kernel may know of a CPU."""

from dataclasses import dataclass, replace

from dnnjit.core.dtypes import BF16, S8, U8
from dnnjit.core.view import ceil_div
from dnnjit.forms.dots import S16, Dot
from dnnjit.jit.llvm import Machine


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache: L1 and L2 for one core, L3 for all that share it."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


LINE = 64  # bytes of a cache line
PAGE = 4096  # and of a small page: addresses that far apart share a set of the first level


def odd_lines(nbytes: int) -> int:
    """The least stride of `nbytes` or more whose multiples fall in different sets of the cache."""
    return int(ceil_div(nbytes, LINE) | 1) * LINE


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    tile: tuple[int, int]  # MR rows by so many vectors: the largest block of sums that leaves room for its operands
    register: str = "v"  # LLVM's constraint for a vector register; empty leaves their use to LLVM
    fused: bool = True  # has a fused multiply-add
    converts_f16: bool = True
    masks: bool = False  # loads and stores any lanes under a mask, at full speed
    dots: tuple[Dot, ...] = ()  # the quickest first
    lookup: str = ""  # the intrinsic that looks each byte up among the 16 of its block
    caches: Caches = Caches()

    @property
    def is_x86(self) -> bool:
        return self.machine.triple.startswith("x86_64")

    @property
    def big_endian(self) -> bool:
        return self.machine.triple.startswith("s390x")

    @property
    def features(self) -> set[str]:
        return {f[1:] for f in self.machine.features.split(",") if f[0] == "+"}

    @property
    def attributes(self) -> str:
        """For every function: without these, LLVM splits 512-bit vectors on some CPUs."""
        bits = 8 * self.vector_bytes
        return f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"' if self.is_x86 else ""

    def on(self, triple: str, caches: Caches) -> "Target":
        return replace(self, machine=replace(self.machine, triple=triple), caches=caches)


def _x86(*features: str) -> Machine:
    # Not one of LLVM's CPU names: those would bring in whatever else that CPU has.
    return Machine("x86_64-unknown-linux-gnu", "x86-64", ",".join(f"+{f}" for f in features))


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
NEON = Target(
    "neon",
    Machine("aarch64-unknown-linux-gnu", "generic", "+neon"),
    16,
    32,
    (6, 4),
    "w",
    lookup="llvm.aarch64.neon.tbl1.v16i8",
)

# For each architecture, from the narrowest level to the widest.
LEVELS = {
    "x86_64": (SSE41, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, AVX512_BF16),
    "aarch64": (NEON,),
    "arm64": (NEON,),
}
