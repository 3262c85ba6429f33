"""Loading, saving and rewriting ONNX graphs."""
