"""The `dnnjit` command."""

from dnnjit.cli.commands import main

__all__ = ["main"]
