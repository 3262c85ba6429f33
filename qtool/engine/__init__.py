"""Runs quantized ONNX files on qtool's kernels."""
