"""What a generator is told, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from dnnjit.core.dtypes import BF16, E4M3, E5M2, F16, S8, DType

FIRST_WITH_F8 = 89  # NVIDIA's compute capability
AMD_WITH_TF32 = "gfx942"
AMD_STAGES = 2  # its 64 KB of shared memory hold no more


class TileConfig(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1  # of the software pipeline


@dataclass(frozen=True)
class TritonTarget:
    backend: str  # Triton's name for it: "cuda", "hip" or "xpu"; or "interpreter"
    architecture: int | str = 0
    relaxed: bool = False  # whether `fpmath` allows tf32 products, and attention's weights in 16 bits

    @property
    def is_interpreter(self) -> bool:
        return self.backend == "interpreter"

    @property
    def native(self) -> tuple[DType, ...]:
        """The narrow types that Triton converts as promised. The others go through integer arithmetic.

        The interpreter truncates to bf16 and multiplies its codes. AMD's f8 formats are not all OCP's.
        """
        if self.is_interpreter:
            return F16, S8
        has_f8 = self.backend == "cuda" and int(self.architecture) >= FIRST_WITH_F8
        return BF16, F16, S8, *((E4M3, E5M2) if has_f8 else ())

    @property
    def f32_precision(self) -> str:
        """Of AMD's GPUs only one has tf32, and Triton refuses it for the others."""
        return "tf32" if self.relaxed and (self.backend != "hip" or self.architecture == AMD_WITH_TF32) else "ieee"

    def fitted(self, tile: TileConfig) -> TileConfig:
        return tile._replace(stages=min(tile.stages, AMD_STAGES)) if self.backend == "hip" else tile


class TritonSource(NamedTuple):
    """A module whose function `kernel` takes the launch's buffers, perhaps a workspace, its sizes, and the `counts`."""

    text: str
    programs: int
    counts: tuple[int, ...]
    tile: TileConfig
    workspace: int = 0  # bytes, which the sources of one launch share


def power_of_two(n: int, least: int, most: int) -> int:
    """The first that reaches `n`, within bounds."""
    return max(least, min(most, 1 << max(n - 1, 0).bit_length()))
