"""The core kernels and attention in Triton, run on torch's streams and memory."""
