"""From statistics to a plan, and from a plan to standard ONNX."""
