"""oneDNN's verbose log."""
