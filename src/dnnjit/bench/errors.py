"""The ways in which a run, or one case of it, stops early."""


class UsageError(Exception):
    """The command cannot be carried out as written. Ends the run."""


class InvalidCase(Exception):
    """oneDNN itself calls this case invalid, so it is skipped."""


class Unsupported(Exception):
    """A valid case that the harness, the library or a peer cannot run."""
