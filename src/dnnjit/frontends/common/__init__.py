"""What the front ends for PyTorch, ONNX and the Graph API share."""
