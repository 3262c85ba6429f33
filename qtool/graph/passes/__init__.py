"""Rewrites that keep a model's meaning, one a file."""
