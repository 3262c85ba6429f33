"""Task metrics. Each streams over the samples and merges across shards."""
