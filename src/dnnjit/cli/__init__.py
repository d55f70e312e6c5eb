"""The `dnnjit` command."""

from dnnjit.cli.commands import USAGE_ERROR, guarded, main

__all__ = ["USAGE_ERROR", "guarded", "main"]
