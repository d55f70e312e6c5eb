"""What any layer may tell verbose mode, which listens once it is in use."""

from collections.abc import Callable

listeners: list[Callable[[str, str], None]] = []


def tell(kind: str, text: str) -> None:
    """`kind` is "warn" or "debuginfo"."""
    for listener in listeners:
        listener(kind, text)
