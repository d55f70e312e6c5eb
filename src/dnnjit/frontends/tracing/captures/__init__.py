"""What a traced function reads besides its arguments, and the guard that tells whether a trace still holds.

`names` reads the function's bytecode, and `survey` follows those names to every place that it can reach. While it is
traced, `proxies` and `tensors` see what NumPy and PyTorch do with the arrays there. `watch` puts these together.
"""
