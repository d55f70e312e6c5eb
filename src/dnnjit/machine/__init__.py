"""Instruction sets and the host machine, as data."""
