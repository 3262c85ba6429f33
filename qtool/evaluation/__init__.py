"""Compares a quantized model with its float original."""
