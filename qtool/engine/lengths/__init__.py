"""Serving a text of any length from one plan, which is made for a long one."""
