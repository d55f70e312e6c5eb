"""Memory format tags: `abcd`, `nhwc`, `axb`, `aBx16b`, `any`."""

import re
from dataclasses import dataclass

from dnnjit.bench.errors import InvalidCase, Unsupported

ABSTRACT = "abcdefghijkl"
# The logical order of the letters in oneDNN's named tags: activations, weights, RNN weights, RNN states.
NAMED = ("tncdhw", "goidhw", "ldigo", "ldnc")


@dataclass(frozen=True)
class Tag:
    text: str
    letters: str = ""  # abstract letters, outermost first; `x` stands for all those left out; empty for `any`
    blocked: bool = False

    @property
    def free(self) -> bool:
        """Whether the library chooses the layout."""
        return not self.letters

    def order(self, rank: int) -> tuple[int, ...]:
        """The logical dimensions from the outermost in memory to the innermost."""
        if self.blocked:
            raise Unsupported(f"blocked layout {self.text}")
        letters, present = self.letters, ABSTRACT[:rank]
        if "x" in letters:
            rest = "".join(letter for letter in present if letter not in letters)
            letters = "".join(letter for letter in letters.replace("x", rest) if letter in present)
        if len(letters) != rank:
            raise InvalidCase(f"tag {self.text} does not have {rank} dimensions")
        return tuple(map(ABSTRACT.index, letters))


def tag(text: str) -> Tag:
    if text in ("any", "undef"):
        return Tag(text)
    if match := re.fullmatch(r"([a-zA-Z]+)((?:[0-9]+[a-z])*)", text):
        outer, blocks = match[1].lower(), match[2]
        named = outer.replace("x", "")
        split_up = {letter.lower() for letter in match[1] if letter.isupper()}
        if len(set(outer)) == len(outer) and split_up == set(re.findall("[a-z]", blocks)):
            if set(named) == set(ABSTRACT[: len(named)]):
                return Tag(text, outer, bool(blocks))
            for logical in NAMED:
                if set(outer) <= set(logical):
                    ranked = sorted(outer, key=logical.index)
                    return Tag(text, "".join(ABSTRACT[ranked.index(letter)] for letter in outer), bool(blocks))
    raise ValueError(f"'{text}' is not a format tag, such as abx, nhwc, aBx16b or any")


ANY, ROW_MAJOR, CHANNELS_LAST = tag("any"), tag("abx"), tag("axb")
