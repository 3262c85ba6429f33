"""A layer's weights as int8 matrices, for backends that hand the product to another library."""

from dataclasses import dataclass

import numpy as np

from qtool.kernels import checks
from qtool.kernels.specs import Array, IntegerWeights, Window


@dataclass(frozen=True, eq=False)
class Columns:
    """One entry for each output channel. Zero points and sums are those of the int8 values."""

    scale: Array
    zero: Array
    bias: Array
    sums: Array


class SignedWeights:
    matrices: Array
    """[groups, taps * channels, columns of a group]"""

    def __init__(self, weights: IntegerWeights, window: Window | None, groups: int) -> None:
        self.channels = checks.check_weights(weights, window, groups)
        values, count = weights.values, self.channels[1]
        zero = checks.vector("weight zero point", weights.zero_point, count, np.int32)
        if values.dtype == np.uint8:
            values, zero = (values ^ np.uint8(128)).view(np.int8), zero - 128
        if window is None:
            self.matrices = values[None]
        else:
            by_column = np.moveaxis(values, 1, -1).reshape(groups, count // groups, -1)
            self.matrices = by_column.swapaxes(1, 2)
        self.columns = Columns(
            checks.vector("weight scale", weights.scale, count),
            zero,
            checks.vector("bias", 0 if weights.bias is None else weights.bias, count, np.int32),
            self.matrices.sum(axis=1, dtype=np.int32).ravel(),
        )
