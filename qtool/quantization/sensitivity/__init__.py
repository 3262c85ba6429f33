"""What each layer of a plan costs, simulated on the float model with no file written."""
