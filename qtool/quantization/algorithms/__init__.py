"""Ways to make a plan more accurate, one a file."""
