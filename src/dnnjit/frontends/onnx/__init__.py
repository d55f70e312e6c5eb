"""The ONNX front end: a file becomes a `Model`, whose nodes are traced through a table of rules."""
