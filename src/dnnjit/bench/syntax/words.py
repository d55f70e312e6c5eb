"""Splits batch files into words, and follows `--batch` from file to file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dnnjit.bench.errors import UsageError

MAX_NESTING = 32
MAX_WORDS = 1_000_000  # files that each include the next one twice grow exponentially
MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class Word:
    text: str
    origin: str  # "file:line", or "command line"

    def error(self, message: object) -> UsageError:
        return UsageError(f"{self.origin}: {message}")


def split(text: str, file: Path) -> list[Word]:
    """`#` starts a comment, and a trailing backslash glues a word to the next one."""
    words: list[Word] = []
    glue = False
    for number, line in enumerate(text.split("\n"), 1):
        for piece in line.split():
            if piece.startswith("#"):
                break
            bare = piece.removesuffix("\\")
            if glue:
                words[-1] = Word(words[-1].text + bare, words[-1].origin)
            elif bare:
                words.append(Word(bare, f"{file}:{number}"))
            glue = bare != piece and bool(words)
    return words


def _read(word: Word, file: Path) -> list[Word]:
    try:
        if not file.is_file():
            raise word.error(f"no batch file '{file}'")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise word.error(f"batch file '{file}' is larger than {MAX_FILE_BYTES >> 20} MiB")
        return split(file.read_text(encoding="utf-8-sig"), file)
    except (OSError, ValueError) as error:
        raise word.error(f"cannot read batch file '{file}': {error}") from None


def expand(arguments: Iterable[str]) -> Iterator[Word]:
    """The command's words, with each `--batch=FILE` replaced by the words of that file."""
    count = 0

    def walk(words: Iterable[Word], including: tuple[Path, ...]) -> Iterator[Word]:
        nonlocal count
        for word in words:
            count += 1
            if count > MAX_WORDS:
                raise word.error(f"the batch files expand to more than {MAX_WORDS} words")
            if not word.text.startswith("--batch="):
                yield word
                continue
            name = word.text.removeprefix("--batch=")
            file = including[-1].parent / name if including else Path(name)
            inner = _read(word, file)
            if any(file.samefile(outer) for outer in including):
                raise word.error(f"batch file '{file}' includes itself")
            if len(including) == MAX_NESTING:
                raise word.error(f"batch files nest more than {MAX_NESTING} deep")
            yield from walk(inner, (*including, file))

    return walk((Word(text, "command line") for text in arguments), ())
