"""What a backend hands back: a kernel that is ready to run, and a layer to bind one from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qtool.kernels import checks
from qtool.kernels.specs import BlockWeights, Epilogue, Quant, ToFloat, Window
from qtool.signature import Array


@dataclass(frozen=True)
class Kernel:
    """An operation bound to its arrays. In a hot loop, call `run` itself."""

    name: str
    run: Callable[[], object]

    def __call__(self) -> None:
        self.run()


def run_all(steps: Sequence[Callable[[], object]]) -> None:
    for step in steps:
        step()


class LayerCall(NamedTuple):
    """The arguments of `bind` once they are checked, with the window and epilogue that hold."""

    x: Array
    out: Array
    residual: Array | None
    params: Array | None
    row_steps: Array | None
    window: Window | None
    epilogue: Epilogue


class PreparedLayer(ABC):
    """A GEMM or a convolution whose weights are packed."""

    def __init__(
        self, x: Quant, channels: tuple[int, int], epilogue: Epilogue, window: Window | None
    ) -> None:
        """`channels` are the input's and the output's."""
        self._input, self._channels, self._epilogue, self._window = x, channels, epilogue, window

    @property
    def window(self) -> Window | None:
        """None for a GEMM."""
        return self._window

    def bind(
        self,
        x: Array,
        out: Array,
        *,
        residual: Array | None = None,
        params: Array | None = None,
        row_steps: Array | None = None,
        pads: tuple[int, ...] | None = None,
        epilogue: Epilogue | None = None,
    ) -> Kernel:
        """A GEMM maps [..., K] to [..., N], a convolution [batch, *spatial, C] to [batch, ..., N].

        `residual` has the shape of `out`. `params` is the float32 pair (scale, zero point) that
        `dynamic_quantize` writes: it is read on every call and replaces the prepared input's.
        `row_steps` is what `quantize_rows` writes, for a float epilogue.
        `pads` and `epilogue` replace the prepared ones, where they depend on the shape.
        """
        last = epilogue or self._epilogue
        window = replace(self._window, pads=pads) if self._window and pads else self._window
        checks.expect_type("input", x, self._input.dtype)
        checks.check_output(out, checks.layer_shape(x, *self._channels, window), last, residual)
        if row_steps is not None:
            checks.check_row_steps(row_steps, out, last)
        return self._bind(LayerCall(x, out, residual, params, row_steps, window, last))

    @abstractmethod
    def _bind(self, call: LayerCall) -> Kernel:
        """The backend's own part of `bind`."""


class BlockLayer(ABC):
    """A product of float32 rows with block-quantized weights, which are packed."""

    def __init__(self, weights: BlockWeights) -> None:
        checks.check_block_weights(weights)
        self.depth, self.columns, self.bits = weights.depth, weights.values.shape[1], weights.bits
        self.packed_bytes = self.depth * self.columns * self.bits // 8 + weights.scale.nbytes

    def bind(
        self,
        x: Array,
        out: Array,
        *,
        multiplier: Array | None = None,
        residual: Array | None = None,
        epilogue: ToFloat | None = None,
    ) -> Kernel:
        """Map `x * multiplier`, [..., K], to [..., N]. The epilogue starts at its float bias."""
        epilogue = epilogue or ToFloat()
        checks.expect_type("input", x, np.float32)
        shape = checks.layer_shape(x, self.depth, self.columns, None)
        checks.check_output(out, shape, epilogue, residual)
        multiplier = np.ones(1, np.float32) if multiplier is None else multiplier
        return self._bind(x, out, multiplier, residual, epilogue)

    def codes(self, columns: Array) -> Array:
        """The weights' codes in these columns, as uint8 [..., K]; signed ones are raised to fit.

        So a table that is tied to the layer needs no copy. Indices may count from the end.
        """
        outside = columns[(columns < -self.columns) | (columns >= self.columns)]
        if outside.size:
            raise checks.bad_index(int(outside[0]), self.columns)
        chosen = columns.astype(np.int64).ravel() % self.columns
        return self._codes(chosen).reshape(*columns.shape, self.depth)

    @abstractmethod
    def _bind(
        self, x: Array, out: Array, multiplier: Array, residual: Array | None, epilogue: ToFloat
    ) -> Kernel:
        """The backend's own part of `bind`."""

    @abstractmethod
    def _codes(self, columns: Array) -> Array:
        """The backend's own part of `codes`, for a vector of indices from 0."""
