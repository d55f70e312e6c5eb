"""The tracing layer over llvmlite, and the caches of compiled code."""
