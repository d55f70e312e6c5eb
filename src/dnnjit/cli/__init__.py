"""The `dnnjit` command."""

from dnnjit.cli.commands import USAGE_ERROR, main

__all__ = ["USAGE_ERROR", "main"]
