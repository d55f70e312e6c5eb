"""The graph driver's problems, and its flags that rewrite tensors and ops by their ids."""

import re
from pathlib import Path

from dnnjit.bench.dtypes import DTYPES
from dnnjit.bench.syntax.problems import Problem
from dnnjit.bench.syntax.values import Parser, dims, one_of
from dnnjit.bench.syntax.words import Word

CASE = "--case="


def located(word: Word) -> Word:
    """A case's file is looked for here, and then in the batch file's folder and those above it."""
    if not word.text.startswith(CASE):
        raise word.error(f"bad graph problem '{word.text}': write it as {CASE}FILE.json")
    name = word.text.removeprefix(CASE)
    folders = [] if word.origin == "command line" else Path(word.origin.rpartition(":")[0]).absolute().parents
    try:
        found = next(path for path in (Path(name), *(folder / name for folder in folders)) if path.is_file())
    except (StopIteration, OSError, ValueError):
        raise word.error(f"no graph file '{name}'") from None
    return Word(f"{CASE}{found}", word.origin)


def problem(text: str) -> Problem:
    return Problem(text, Path(text.removeprefix(CASE)).stem)


def by_id(parse: Parser) -> Parser:
    """Reads `ID:VALUE+ID:VALUE`."""

    def parse_all(text: str) -> dict[int, object]:
        found = {}
        for term in re.split(r"\+(?=[0-9]+:)", text) if text else ():
            if not (parts := re.fullmatch(r"([0-9]{1,20}):(.+)", term)) or int(parts[1]) in found:
                raise ValueError(f"'{term}' does not have the form of 'ID:VALUE', with an id of its own")
            found[int(parts[1])] = parse(parts[2])
        return found

    return parse_all


def types(text: str) -> str | dict[int, str]:
    """One type for all floats, or one for each id."""
    if ":" in text:
        return dict(by_id(one_of([*DTYPES, "boolean"]))(text))
    name: str = one_of("undef f32 bf16 f16")(text)
    return {} if name == "undef" else name


def shape_and_layout(text: str) -> tuple[tuple[int, ...] | None, str | tuple[int, ...] | None]:
    """Reads `SHAPE`, `*TAG`, `*STRIDES`, or a shape with either."""
    shape, star, layout = text.partition("*")
    if star and not layout:
        raise ValueError(f"'{text}' has no tag or strides after its *")
    extents = () if shape in ("scalar", "-") else dims(shape) if shape else None
    return extents, layout if layout.isalpha() else dims(layout) if layout else None


def op_attributes(text: str) -> dict[str, str]:
    """Reads `NAME:VALUE*NAME:VALUE`."""
    pairs = [term.split(":") for term in text.split("*")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ValueError(f"'{text}' does not have the form of 'NAME:VALUE*NAME:VALUE'")
    return dict(pairs)
