"""The core kernels in OpenCL C, run through pyopencl or on SYCL queues."""
