"""Front ends: tables from the operators of PyTorch and ONNX onto the public operations."""
