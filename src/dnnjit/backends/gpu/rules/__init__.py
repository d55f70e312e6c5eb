"""Each form as core kernels, once for every back end."""
