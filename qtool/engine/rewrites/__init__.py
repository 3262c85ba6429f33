"""Rewrites that need no shapes, done once when a model is loaded."""
