"""Forms on devices: rewritten into two core kernels, which OpenCL C and Triton spell."""
