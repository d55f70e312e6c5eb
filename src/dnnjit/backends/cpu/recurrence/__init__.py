"""Recurrences: a whole sequence in one kernel."""
