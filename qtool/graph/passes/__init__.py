"""Rewrites that keep a model's meaning. `normalise` lists them, and checks each one's result.

A pass takes an `Editor` and changes its model in place. It returns true if the nodes must be
sorted and their shapes inferred again.

Calibrations know tensors by name. So a pass that changes what a tensor holds gives it a new name,
and an earlier calibration then simply has no statistics for it.
"""
