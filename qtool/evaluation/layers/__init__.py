"""What each layer's quantization costs, found from the float and the quantized file alone."""
