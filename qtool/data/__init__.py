"""Users' files to batches."""
