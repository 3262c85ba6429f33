"""Gradients through a float model, which tell how much an error at each tensor matters."""
