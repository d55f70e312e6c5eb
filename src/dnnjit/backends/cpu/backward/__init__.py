"""The kernels that only the gradients of convolution, pooling and resampling need."""
