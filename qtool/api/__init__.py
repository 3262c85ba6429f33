"""The jobs behind the commands and the exported functions."""
