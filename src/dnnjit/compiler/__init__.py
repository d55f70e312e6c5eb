"""From traced forms to a native program."""
