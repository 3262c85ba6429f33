"""One search over all of a plan's choices, by error at the outputs against time and size."""
