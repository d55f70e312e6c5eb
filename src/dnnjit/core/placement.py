"""Temporaries in an arena."""

from collections.abc import Iterable, Mapping

from dnnjit.core.view import Buffer, round_up


def placed(lifetimes: Mapping[Buffer, tuple[int, int]], alignment: int) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, at the lowest gap among those still alive, and the bytes that they take in all."""
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, end and last step
    total = 0
    for buffer, (first, last) in lifetimes.items():
        alive, start, size = sorted(span for span in alive if span[2] >= first), 0, round_up(buffer.nbytes, alignment)
        for low, high, _ in alive:
            if start + size <= low:
                break
            start = high
        offsets[buffer], total = start, max(total, start + size)
        alive.append((start, start + size, last))
    return offsets, total


def lifetimes_of(steps: Iterable[Iterable[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step to use each buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(steps):
        for buffer in buffers:
            first, _ = spans.get(buffer, (step, step))
            spans[buffer] = first, step
    return spans
