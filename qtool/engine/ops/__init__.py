"""Lowering of each operator, once its input shapes are known."""
