"""Random ONNX models for every supported operator, judged by ONNX Runtime. `test_onnx_differential.py` runs them."""
