"""Memory format tags: `abcd`, `nhwc`, `axb`, `aBx16b`, `any`.

This parser is not `core/tags.py` on purpose. Blocked operands are built and read back from what it gives, so a tag that
the library misreads fails its case. It also takes a tag before the rank is known.
"""

import re
from dataclasses import dataclass

from dnnjit.bench.errors import InvalidCase

ABSTRACT = "abcdefghijkl"
# The logical order of the letters in oneDNN's named tags: activations, weights, RNN weights, RNN states.
NAMED = ("tncdhw", "goidhw", "ldigo", "ldnc")


@dataclass(frozen=True)
class Tag:
    text: str
    letters: str = ""  # abstract letters, outermost first; `x` stands for all those left out; empty for `any`
    blocks: tuple[tuple[int, int], ...] = ()  # the size and the dimension of each, outermost first

    @property
    def blocked(self) -> bool:
        return bool(self.blocks)

    @property
    def free(self) -> bool:
        """Whether the library chooses the layout."""
        return not self.letters

    def or_else(self, usual: "Tag") -> "Tag":
        return usual if self.free else self

    def order(self, rank: int) -> tuple[int, ...]:
        """The logical dimensions from the outermost in memory to the innermost, leaving the blocks aside."""
        letters, present = self.letters, ABSTRACT[:rank]
        if "x" in letters:
            rest = "".join(letter for letter in present if letter not in letters)
            letters = "".join(letter for letter in letters.replace("x", rest) if letter in present)
        if len(letters) != rank or any(axis >= rank for _, axis in self.blocks):
            raise InvalidCase(f"tag {self.text} does not have {rank} dimensions")
        return tuple(map(ABSTRACT.index, letters))

    def spelled(self, rank: int, names: str = ABSTRACT) -> str:
        """The tag without `x`, with `names` for its dimensions: `nChw16c` is `aBcd16b`."""
        split_up = {axis for _, axis in self.blocks}
        outer = "".join(names[axis].upper() if axis in split_up else names[axis] for axis in self.order(rank))
        return outer + "".join(f"{size}{names[axis]}" for size, axis in self.blocks)


def _dimensions(letters: str) -> str:
    """The letters that stand for the first dimension, the second and so on. Empty where they fit no scheme."""
    named = letters.replace("x", "")
    if set(named) == set(ABSTRACT[: len(named)]):
        return ABSTRACT
    return next(("".join(sorted(letters, key=scheme.index)) for scheme in NAMED if set(letters) <= set(scheme)), "")


def tag(text: str) -> Tag:
    if text in ("any", "undef"):
        return Tag(text)
    if match := re.fullmatch(r"([a-zA-Z]+)((?:[1-9][0-9]{0,3}[a-wyz])*)", text):
        outer, blocks = match[1].lower(), re.findall("([0-9]+)(.)", match[2])
        split_up = {letter.lower() for letter in match[1] if letter.isupper()}
        names = _dimensions(outer)
        if names and len(set(outer)) == len(outer) and split_up == {letter for _, letter in blocks}:
            letters = "".join(letter if letter == "x" else ABSTRACT[names.index(letter)] for letter in outer)
            return Tag(text, letters, tuple((int(size), names.index(letter)) for size, letter in blocks))
    raise ValueError(f"'{text}' is not a format tag, such as abx, nhwc, aBx16b or any")


ANY, ROW_MAJOR, CHANNELS_LAST = tag("any"), tag("abx"), tag("axb")
