"""Markdown tables for the pages of measured figures."""

import re
from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row holds the headings. The first column is aligned left and the others right."""
    lines = [[re.sub(r"([\\|*`<\[]|\b_|_\b)", r"\\\1", str(cell)) for cell in row] for row in rows]
    lines.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine(description: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in description.items())
