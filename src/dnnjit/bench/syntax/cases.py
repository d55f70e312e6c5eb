"""Expands a command into its cases: one for each problem and each combination of the flags before it."""

import difflib
import itertools
import math
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnjit.bench.syntax import graphs
from dnnjit.bench.syntax.grammar import GRAMMARS, SYNONYMS, WITHOUT_EFFECT
from dnnjit.bench.syntax.problems import Problem
from dnnjit.bench.syntax.words import Word, expand

MAX_CASES = 1_000_000


class FlagValue(NamedTuple):
    text: str
    value: Any


@dataclass(frozen=True, slots=True)
class Case:
    driver: str
    chosen: dict[str, FlagValue]  # the flags that were given
    problem: Problem

    def __getitem__(self, flag: str) -> Any:
        return self.chosen[flag].value if flag in self.chosen else GRAMMARS[self.driver].flags[flag].default

    def get(self, flag: str, otherwise: object = None) -> Any:
        """The flag's value, or `otherwise` where this driver has no such flag."""
        return self[flag] if flag in GRAMMARS[self.driver].flags else otherwise

    def text(self, flag: str) -> str:
        """The flag's value as it was written."""
        known = GRAMMARS[self.driver].flags
        return self.chosen[flag].text if flag in self.chosen else known[flag].default_text if flag in known else ""

    @property
    def is_forward(self) -> bool:
        return self.get("dir", self.get("prop", "fwd")).startswith("fwd")

    def words(self) -> list[str]:
        """Arguments that give exactly this case."""
        flags = [f"--{name}={self.chosen[name].text}" for name in GRAMMARS[self.driver].flags if name in self.chosen]
        return [f"--{self.driver}", *flags, self.problem.text]

    def __str__(self) -> str:
        return shlex.join(self.words())


def _alternatives(driver: str, word: Word) -> tuple[str, list[FlagValue | None]]:
    """A flag's name and its values. An empty value, here None, asks for the default."""
    written, equals, value = word.text.removeprefix("--").partition("=")
    name, flags = SYNONYMS.get(written, written), GRAMMARS[driver].flags
    if name not in flags or not word.text.startswith("--"):
        close = difflib.get_close_matches(name, flags, 1)
        hint = f"; did you mean --{close[0]}?" if close else ""
        raise word.error(f"unknown flag '{word.text.partition('=')[0]}' for the {driver} driver{hint}")
    if not equals:
        raise word.error(f"--{name} needs a value, as in --{name}={flags[name].default_text or 'VALUE'}")
    texts = value.split(",") if flags[name].listed else [value]
    try:
        return name, [FlagValue(text, flags[name].parse(text)) if text else None for text in texts]
    except ValueError as error:
        raise word.error(f"--{name}: {error}") from None


def _combinations(driver: str, settings: dict[str, list[FlagValue | None]], word: Word) -> Iterator[Case]:
    try:
        problem = GRAMMARS[driver].problem(word.text)
    except ValueError as error:
        raise word.error(f"bad {driver} problem '{word.text}': {error}") from None
    varied = {name: choices for name, choices in settings.items() if name != "match"}
    wanted = settings.get("match", [None])[0]
    for choices in itertools.product(*varied.values()):
        case = Case(driver, {name: choice for name, choice in zip(varied, choices) if choice}, problem)
        if not wanted or wanted.value.search(" ".join(case.words())):
            yield case


def parse(arguments: Iterable[str]) -> list[Case]:
    """All cases of a command, in order. A flag holds until it is given again, `--reset` or the next driver."""
    driver, expanded = "", 0
    settings: dict[str, list[FlagValue | None]] = {}
    engine: dict[str, list[FlagValue | None]] = {}  # belongs to the run, so it outlives `--reset`
    cases: list[Case] = []
    for word in expand(arguments):
        if word.text.startswith("--") and word.text[2:] in GRAMMARS:
            driver, settings = word.text[2:], {}
        elif word.text == "--reset":
            settings = {}
        elif word.text.startswith("--engine="):
            engine = dict([_alternatives(driver or "conv", word)])
        elif not driver:
            raise word.error(f"'{word.text}' comes before a driver; start with one of --{', --'.join(GRAMMARS)}")
        elif word.text.startswith("-") and not (driver == "graph" and word.text.startswith(graphs.CASE)):
            name, choices = _alternatives(driver, word)
            if name not in WITHOUT_EFFECT:
                settings[name] = choices
        else:
            expanded += math.prod(map(len, settings.values()))
            if expanded > MAX_CASES:
                raise word.error(f"the flags expand to more than {MAX_CASES} cases")
            cases += _combinations(driver, engine | settings, graphs.located(word) if driver == "graph" else word)
    return cases
