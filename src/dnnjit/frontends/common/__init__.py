"""What PyTorch's and ONNX's front ends share."""
