"""Narrows a list of cases: `--only` and `--sample`."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from dnnjit.bench.dtypes import DTYPES
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.tags import Tag

T = TypeVar("T")


def _flatten(values: Iterable[object]) -> list[object]:
    return [item for value in values for item in (value if isinstance(value, tuple) else (value,))]


def _has_type(name: str, case: Case) -> bool:
    if case.driver == "graph":  # its types are in its file, unless one is given for all
        return bool(case["dt"] == name)
    return set(_flatten(case.get(flag, ()) for flag in ("dt", "sdt", "ddt", "cfg"))) == {name}


def _is_plain(case: Case) -> bool:
    values = _flatten(choice.value for choice in case.chosen.values())
    blocked = any(isinstance(value, Tag) and value.blocked for value in values)
    return not (blocked or case.get("encoding") or case.get("grouped"))


FILTERS: dict[str, Callable[[Case], bool]] = {
    "fwd": lambda case: case.is_forward,
    "bwd": lambda case: not case.is_forward,
    "plain": _is_plain,
    **{name: partial(_has_type, name) for name in DTYPES},
}


def meets(case: Case, filters: Iterable[str]) -> bool:
    return all(FILTERS[name](case) for name in filters)


def sample(items: Sequence[T], count: int, seed: int) -> list[T]:
    """`count` of the items, or all if there are fewer, in their original order."""
    chosen = random.Random(seed).sample(range(len(items)), min(count, len(items)))
    return [items[index] for index in sorted(chosen)]
