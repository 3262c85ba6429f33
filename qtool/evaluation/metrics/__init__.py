"""Task metrics. Each streams over the samples and merges across shards.

`--help` imports this file, so it must import nothing.
"""
