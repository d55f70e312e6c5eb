"""Targets under oneDNN's ISA hints."""

from dataclasses import replace
from functools import cache

from dnnjit.machine.target import AVX2, AVX2_VNNI, Target


@cache
def in_ymm(level: Target) -> Target:
    """AVX-512's registers and masks on vectors of 256 bits. The AMX levels stay as they are."""
    if not level.is_x86 or level.vector_bytes != 64 or level.matrices:
        return level
    narrow = AVX2_VNNI if "avx512vnni" in level.features else AVX2
    return replace(level, name=f"{level.name}_ymm", vector_bytes=32, dots=narrow.dots, lookup=narrow.lookup)
