"""Sizes past which a data file is refused. They are far above real use."""

MAX_SAMPLES = 10**9
MAX_ARRAY_BYTES = 4 << 30
"""Of what must be read whole: one sample, one --feeds array, or an array in Fortran order."""
MAX_EXPANSION = 200
"""How many times its own size an archive may unpack to, once that passes FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 1 << 30
MAX_IMAGE_PIXELS = 1 << 27
