"""Weights in blocks of 4 or 8 bits, multiplied by activations that are rounded by block."""
