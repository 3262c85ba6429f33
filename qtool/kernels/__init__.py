"""Integer arithmetic on arrays, behind one backend interface."""
