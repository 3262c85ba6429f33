"""Planning for a target on which every operator works on codes of 8 or 16 bits."""
