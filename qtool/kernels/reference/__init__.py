"""The arithmetic in NumPy. It defines the result of every kernel, bit for bit."""
