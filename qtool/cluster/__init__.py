"""Spreading passes over the data across a Dask cluster."""
