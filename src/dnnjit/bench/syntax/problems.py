"""Problem descriptors: lists of shapes (`10x30:30x20`) and named sizes (`mb2ic16ih7oc32kh3ph1`)."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnnjit.bench.syntax.values import dims, natural, real


@dataclass(frozen=True)
class Axis:
    """One spatial dimension of a sliding window."""

    source: int
    result: int = 0
    kernel: int = 1
    stride: int = 1
    dilation: int = 1  # 1 means none, where benchdnn writes 0
    padding: tuple[int, int] = (0, 0)

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Problem:
    text: str
    name: str
    shapes: tuple[tuple[int, ...], ...] = ()
    sizes: dict[str, Any] = field(default_factory=dict)
    axes: tuple[Axis, ...] = ()


ProblemParser = Callable[[str], Problem]
AxisRule = Callable[[dict[str, int]], Axis]


def _named(text: str) -> tuple[str, str]:
    """No size has an `n` in its key, so the first one starts the name."""
    body, _, name = text.partition("n")
    return body.rstrip("_"), name.strip('"')


def shapes(least: int = 1, most: int = 1) -> ProblemParser:
    def parse(text: str) -> Problem:
        body, name = _named(text)
        found = tuple(map(dims, body.split(":")))
        if not least <= len(found) <= most or not all(found):
            count = least if least == most else f"{least} to {most}"
            raise ValueError(f"expected {count} colon-separated shapes, such as {':'.join(['8x16'] * least)}")
        return Problem(text, name, found)

    return parse


def product_shapes(text: str) -> Problem:
    """`MxK:KxN[:MxN]`, after any batch dimensions, or `MxK:GROUPSxKxN` for `--grouped`."""
    problem = shapes(2, 3)(text)
    a, b, *given = problem.shapes
    if (len(a), len(b)) == (2, 3) and a[1] == b[1]:
        return replace(problem, shapes=(a, b, (a[0], b[2])))
    if len(a) != len(b) or len(a) < 2 or a[-1] != b[-2]:
        raise ValueError("the shapes must be [BATCHx]MxK:[BATCHx]KxN, of the same rank")
    result = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    if given and given[0] != result:
        raise ValueError(f"the result has shape {'x'.join(map(str, result))}")
    return replace(problem, shapes=(a, b, result))


def broadcast_shapes(text: str) -> Problem:
    """The operands' shapes, filled up with trailing ones to one rank, and then the result's."""
    problem = shapes(2, 3)(text)
    rank = max(map(len, problem.shapes))
    full = [shape + (1,) * (rank - len(shape)) for shape in problem.shapes]
    return replace(problem, shapes=(*full, np.broadcast_shapes(*full)))


def _require(given: Mapping[str, float], keys: list[str] | str) -> None:
    for key in keys:
        if not given.get(key):
            raise ValueError(f"'{key}' is missing or zero")


def extent(given: dict[str, int]) -> Axis:
    _require(given, "i")
    return Axis(given["i"], given["i"])


def resized(given: dict[str, int]) -> Axis:
    _require(given, "io")
    return Axis(given["i"], given["o"])


def window(given: dict[str, int], transposed: bool = False) -> Axis:
    """Deduces the result's size, or else the padding before; the padding after is whatever makes the sizes agree."""
    given = {"s": 1, "d": 0} | given
    _require(given, "iks")
    axis = Axis(given["i"], given.get("o", 0), given["k"], given["s"], given["d"] + 1)
    before, result = given.get("p"), axis.result
    if not result:
        before = before or 0
        if transposed:
            result = (axis.source - 1) * axis.stride + axis.reach - 2 * before
        else:
            result = int((axis.source + 2 * before - axis.reach) / axis.stride) + 1
        if result <= 0:
            raise ValueError("the window leaves no result")
    steps, covered = (axis.source, result) if transposed else (result, axis.source)
    total = (steps - 1) * axis.stride + axis.reach - covered
    before = int(total / 2) if before is None else before
    return replace(axis, result=result, padding=(before, total - before))


def transposed_window(given: dict[str, int]) -> Axis:
    return window(given, transposed=True)


def _axes(given: dict[str, Any], kinds: str, rule: AxisRule) -> tuple[Axis, ...]:
    """Depth alone describes a cube, and height alone a square."""
    found = [{kind: given[kind + name] for kind in kinds if kind + name in given} for name in "dhw"]
    neutral = {"s": 1}
    used = [any(value != neutral.get(kind, 0) for kind, value in axis.items()) for axis in found]
    if not any(used):
        return ()
    first = used.index(True)
    axes = []
    for name, axis, is_used in list(zip("dhw", found, used))[first:]:
        try:
            if is_used:
                axes.append(rule(axis))
            else:
                axes.append(axes[0] if sum(used) == 1 else Axis(1, 1))
        except ValueError as error:
            raise ValueError(f"in dimension {name}, {error}") from None
    return tuple(axes)


def sizes(required: str, defaults: dict[str, Any], kinds: str = "", rule: AxisRule = extent) -> ProblemParser:
    """Reads KEYvalue pairs. Each letter of `kinds` makes three spatial keys: `k` gives `kd`, `kh` and `kw`."""
    keys = [*required.split(), *defaults, *(kind + name for kind in kinds for name in "dhw")]
    pair = re.compile(rf"_*({'|'.join(sorted(keys, key=len, reverse=True))})(-?[0-9.]+(?:e[-+]?[0-9]+)?)")

    def parse(text: str) -> Problem:
        body, name = _named(text)
        given, position = dict(defaults), 0
        while position < len(body):
            if not (match := pair.match(body, position)):
                raise ValueError(f"cannot read '{body[position:]}'; the keys are {', '.join(keys)}")
            given[match[1]] = (real if isinstance(defaults.get(match[1]), float) else natural)(match[2])
            position = match.end()
        _require(given, required.split())
        groups = given.get("g") or 1
        if any(given.get(channels, 0) % groups for channels in ("ic", "oc")):
            raise ValueError(f"{groups} groups do not divide the channels")
        return Problem(text, name, sizes=given, axes=_axes(given, kinds, rule))

    return parse
