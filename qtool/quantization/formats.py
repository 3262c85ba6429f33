"""How a tensor's numbers are held. Nothing else knows how many codes there are."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

Treatment = Literal[
    "static", "static16", "dynamic", "weight_only", "float", "int8_blocks", "int4_blocks"
]
"""What reports and plan files call a layer's formats."""


class Granularity(Enum):
    """What shares one scale."""

    TENSOR = auto()
    CHANNEL = auto()
    ROW = auto()
    BLOCK = auto()
    """Neighbours along the inputs."""


class RangeSource(Enum):
    STORED_VALUES = auto()
    CALIBRATION = auto()
    RUN = auto()


@dataclass(frozen=True)
class Format:
    dtype: str
    """As NumPy names it. `--help` imports this module, so it does not ask NumPy itself."""
    granularity: Granularity = Granularity.TENSOR
    source: RangeSource = RangeSource.STORED_VALUES
    symmetric: bool = False
    pair_safe: bool = False
    """No two neighbouring weights can saturate a 16-bit sum; see `pairs`."""
    block: int = 0
    """The size of a block, if it has blocks."""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def least_code(self) -> int:
        return 0 if self.dtype.startswith("u") else -self.steps_each_way - 1

    @property
    def steps(self) -> int:
        """From the least code to the greatest."""
        return (1 << self.bits) - 1

    @property
    def largest_factor(self) -> int:
        """In a sum of products. Wider codes are multiplied one byte at a time."""
        return min(self.steps, 255)

    @property
    def bits(self) -> int:
        return int(self.dtype.lstrip("ufloatin"))

    @property
    def bits_per_weight(self) -> float:
        """With each block's float16 scale and its zero point."""
        return self.bits + (16 + self.bits * (not self.symmetric)) / self.block

    @property
    def steps_each_way(self) -> int:
        """From the middle code to either end of a symmetric range."""
        return self.steps // 2


FLOAT = Format("float32")


@dataclass(frozen=True)
class LayerFormats:
    weights: Format = FLOAT
    input: Format = FLOAT

    @property
    def is_integer(self) -> bool:
        return not self.input.is_float

    @property
    def is_static(self) -> bool:
        return self.input.source is RangeSource.CALIBRATION

    @property
    def is_by_row(self) -> bool:
        return self.input.granularity is Granularity.ROW

    @property
    def treatment(self) -> Treatment:
        if self.weights.block:
            return "int4_blocks" if self.weights.bits == 4 else "int8_blocks"
        if self.is_integer:
            static: Treatment = "static16" if self.input.bits == 16 else "static"
            return static if self.is_static else "dynamic"
        return "float" if self.weights.is_float else "weight_only"
