"""The ways in: each builds a graph of operations for the one pipeline."""
