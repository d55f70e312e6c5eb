"""Parsers for the simple values of flags. Each takes text and raises ValueError on what it cannot read."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from dnnjit.bench.dtypes import DTYPES

Parser = Callable[[str], Any]
MAX_RANK = 12


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError(f"'{text}' is not an integer of at most 18 digits")
    return int(text)


def natural(text: str) -> int:
    if (value := integer(text)) < 0:
        raise ValueError(f"'{text}' is negative")
    return value


def real(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise ValueError(f"'{text}' is not a number")
    return value


def one_of(names: str | Iterable[str], *prefixes: str) -> Parser:
    """Reads one of `names`, in any case and with or without one of `prefixes`, as lower case."""
    known = names.split() if isinstance(names, str) else list(names)

    def parse(text: str) -> str:
        for prefix in ("", *prefixes):
            if (name := text.lower().removeprefix(prefix)) in known:
                return name
        raise ValueError(f"'{text}' is not one of {', '.join(known)}")

    return parse


def boolean(text: str) -> bool:
    return one_of("true false 1 0")(text) in ("true", "1")


dtype = one_of(DTYPES)
optional_dtype = one_of([*DTYPES, "undef"])


def letters(allowed: str) -> Parser:
    def parse(text: str) -> str:
        if unknown := set(text) - set(allowed):
            raise ValueError(f"'{min(unknown)}' is not one of the letters {allowed}")
        return text

    return parse


def several(parse: Parser, count: int | None = None) -> Parser:
    """Reads colon-separated values. With a `count`, one value stands for that many."""

    def parse_all(text: str) -> tuple[object, ...]:
        values = tuple(map(parse, text.split(":")))
        if count and len(values) not in (1, count):
            raise ValueError(f"expected 1 or {count} colon-separated values, not {len(values)}")
        return values * count if count and len(values) == 1 else values

    return parse_all


def dims(text: str) -> tuple[int, ...]:
    """Reads `2x3x4`; empty text has no dimensions."""
    values = tuple(map(natural, text.split("x"))) if text else ()
    if len(values) > MAX_RANK:
        raise ValueError(f"'{text}' has more than {MAX_RANK} dimensions")
    return values


def fields(text: str, *parsers: Parser, required: int = 0, separator: str = ":") -> list[Any]:
    """Reads up to one field for each parser; trailing fields may be left out."""
    parts = text.split(separator) if text else []
    if not required <= len(parts) <= len(parsers):
        raise ValueError(f"'{text}' has {len(parts)} fields, but {required} to {len(parsers)} are expected")
    return [parse(part) for parse, part in zip(parsers, parts)]


def pattern(regex: str, example: str) -> Parser:
    """Checks the form of a value that is kept as text."""

    def parse(text: str) -> str:
        if not re.fullmatch(regex, text):
            raise ValueError(f"'{text}' does not have the form of '{example}'")
        return text

    return parse


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"bad regular expression: {error}") from None
