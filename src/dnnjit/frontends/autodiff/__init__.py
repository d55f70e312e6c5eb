"""Reverse-mode differentiation, of one operation or of a whole function."""
