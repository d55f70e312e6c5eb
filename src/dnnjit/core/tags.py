"""oneDNN's format tags, parsed.

A tag lists the axes from the outermost to the innermost, then any inner blocks: `aBcd16b`, or by the axes' roles,
`nChw16c`. A capital marks an axis that has blocks, and `x` stands for every axis that is not named.
"""

import re
from string import ascii_lowercase

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import MAX_RANK, Shape

Blocks = tuple[tuple[int, int], ...]  # (axis, size), the innermost last

# The logical order of each vocabulary of letters. A tag takes the first that has all of its own.
_VOCABULARIES = ("ncdhw", "tnc", "goidhw", "ldnc", "ldigo")
_TAG = re.compile(r"([a-zA-Z]{1,12})((?:[1-9]\d{0,5}[a-z]){0,12})")


def parse_tag(tag: str, rank: int) -> tuple[Shape, Blocks]:
    """The axes from the outermost in, and the inner blocks."""
    problem = f"the layout {tag[:60]!r} is not a tag for {rank} dimensions; use one such as 'abx', 'nhwc' or 'aBcd16b'"
    if not (match := _TAG.fullmatch(tag)):
        raise InvalidArguments(problem)
    outer, abstract = match[1].lower(), ascii_lowercase[:rank]
    if "x" in outer:
        outer = "".join(c for c in outer if c in abstract or c not in "ab")  # `abx` also names a single axis
        outer = outer.replace("x", "".join(letter for letter in abstract if letter not in outer), 1)
    vocabulary = next((v for v in (abstract, *_VOCABULARIES) if set(outer) <= set(v)), "")
    letters = [letter for letter in vocabulary if letter in outer]
    blocks = re.findall(r"(\d+)(.)", match[2])
    capitals = {letter.lower() for letter in match[1] if letter.isupper()}
    if not len(letters) == len(outer) == rank or capitals != {letter for _, letter in blocks} or capitals - {*letters}:
        raise InvalidArguments(problem)
    return tuple(map(letters.index, outer)), tuple((letters.index(letter), int(size)) for size, letter in blocks)


def format_tag(order: Shape, blocks: Blocks) -> str:
    letters, blocked = ascii_lowercase[:MAX_RANK], {axis for axis, _ in blocks}
    outer = "".join(letters[axis].upper() if axis in blocked else letters[axis] for axis in order)
    return outer + "".join(f"{size}{letters[axis]}" for axis, size in blocks)
