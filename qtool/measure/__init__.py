"""The error of a result against the float model's, measured in one way for every purpose."""
