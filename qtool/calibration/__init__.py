"""Mergeable statistics of a float model's tensors."""
