"""Damaged files for qtool to read. See docs/scale.md."""
