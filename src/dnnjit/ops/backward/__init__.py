"""Backward operations: each takes a result's gradient and what was saved, and gives the operands' gradients."""
