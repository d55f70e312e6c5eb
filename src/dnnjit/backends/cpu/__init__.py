"""Kernels for CPUs, and the planners that block and parallelize them."""
