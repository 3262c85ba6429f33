"""Models that write text one token at a time, with a cache of keys and values."""
