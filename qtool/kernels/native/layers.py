"""GEMM, convolution and matrix products on the compiled kernels."""

import math

import numpy as np

from qtool.kernels import _native, checks
from qtool.kernels.native import arguments
from qtool.kernels.native.binder import Binder, fold
from qtool.kernels.prepared import Kernel, LayerCall, PreparedLayer
from qtool.kernels.reference.integer import with_params
from qtool.kernels.specs import Array, Epilogue, IntegerWeights, Quant, Window


class NativeLayer(PreparedLayer):
    def __init__(
        self,
        machine: _native.Machine,
        isa: str,
        x: Quant,
        weights: IntegerWeights,
        epilogue: Epilogue,
        window: Window | None,
        groups: int,
    ) -> None:
        depth, columns = checks.check_weights(weights, window, groups)
        super().__init__(x, (depth, columns), epilogue, window)
        self._machine, self._isa, self._groups = machine, isa, groups
        self._constants: arguments.Arguments = {
            "bias": arguments.padded("bias", weights.bias, columns, np.int32),
            "weight_scale": arguments.padded("weight scale", weights.scale, columns),
        }
        self._packed = None
        values = weights.values
        if window and depth == columns == groups and _suits_depthwise(window):
            self._constants["weights"] = _depthwise_pairs(weights)
            return
        zero = _signed_zero(weights.zero_point, values, columns)
        self._constants["weight_zero"] = zero if zero.any() else None
        if window is None:
            source = values.T[None, :, None]
        else:
            source = values.reshape(groups, columns // groups, values.shape[1], -1).swapaxes(2, 3)
        self._packed = machine.pack(weights=source)

    def _bind(self, call: LayerCall) -> Kernel:
        x, out, residual, params, row_steps, window, last = call
        binder = Binder(self._isa)
        groups = self._groups if self._packed else 1
        values = {
            **self._constants,
            **arguments.source(self._input, params),
            **arguments.epilogue(last, out.shape[-1]),
            "out": _in_groups(binder.output(out), groups),
            "residual": None if residual is None else _in_groups(binder.input(residual), groups),
            "row_steps": binder.input(row_steps),
        }
        if window and not (self._packed and _is_pointwise(window)):
            values["window"] = arguments.window(window, x, out)
        if self._packed is None:
            return binder.kernel("depthwise", self._machine.depthwise, x=binder.input(x), **values)
        name = "conv" if "window" in values else "gemm"
        rows = _in_groups(binder.input(x), groups)
        return binder.kernel(name, self._machine.gemm, self._packed, x=rows, **values)


def bind_matmul(
    machine: _native.Machine,
    binder: Binder,
    arrays: tuple[Array, Array, Array, Array | None],
    quants: tuple[Quant, Quant],
    params: tuple[Array | None, Array | None],
    epilogue: Epilogue,
) -> Kernel:
    a, b, out, residual = arrays
    checks.check_output(out, checks.matmul_shape(a, b), epilogue, residual)
    columns = out.shape[-1]
    # One right side serves all the rows of the left as a single matrix.
    batch = 0 if math.prod(b.shape[:-2]) == 1 else out.ndim - 2
    cuts = batch, out.ndim - 1
    a = np.broadcast_to(a, (*out.shape[:-1], a.shape[-1]))
    b = np.broadcast_to(b, (*out.shape[:-2], *b.shape[-2:]) if batch else b.shape)
    right = fold(b, b.ndim - 2, b.ndim - 1)
    right = binder.input(b, b.ndim - 2, b.ndim - 1) if right is None else right
    scale = arguments.padded("scale", quants[1].scale, columns).copy()
    zero = _signed_zero(quants[1].zero_point, b, columns)

    def read_params() -> None:
        quant = with_params(quants[1], params[1])
        scale[:], zero[:] = quant.scale, _signed_zero(quant.zero_point, b, 0)[0]

    if params[1] is not None:
        binder.before.append(read_params)
    return binder.kernel(
        "matmul",
        machine.matmul,
        x=binder.input(a, *cuts),
        weights=right.swapaxes(1, 2)[:, :, None],
        out=binder.output(out, *cuts),
        residual=binder.input(residual, *cuts),
        bias=arguments.padded("bias", 0, columns, np.int32),
        weight_scale=scale,
        weight_zero=zero if zero.any() or params[1] is not None else None,
        **arguments.source(quants[0], params[0]),
        **arguments.epilogue(epilogue, columns),
    )


def _signed_zero(zero_point: int | Array, values: Array, columns: int) -> Array:
    """Packing turns uint8 weights into int8."""
    zero = arguments.padded("weight zero point", zero_point, columns, np.int32)
    return zero - (128 if values.dtype == np.uint8 else 0)


def _in_groups(rows: Array, groups: int) -> Array:
    return rows.reshape(len(rows), groups, rows.shape[1] // groups).swapaxes(0, 1)


def _is_pointwise(window: Window) -> bool:
    return max(window.kernel + window.strides) == 1 and not any(window.pads)


def _suits_depthwise(window: Window) -> bool:
    """That kernel stages everything under a tile's windows, so they must not spread too far."""
    spans = [(k - 1) * d // 2 for k, d in zip(window.kernel, window.dilations, strict=True)]
    reach = max(*window.kernel, *window.strides, *window.dilations, *spans)
    return len(window.kernel) <= 2 and reach <= _native.DEPTHWISE_REACH


def _depthwise_pairs(weights: IntegerWeights) -> Array:
    """Centred weights as [rows * pairs, channels] of two horizontal neighbours in int16."""
    channels, width = len(weights.values), weights.values.shape[-1]
    zero = checks.vector("weight zero point", weights.zero_point, channels, np.int16)
    taps = weights.values.reshape(channels, -1, width).transpose(1, 2, 0) - zero
    even = np.zeros((len(taps), width + width % 2, channels + _native.VECTOR_SLACK), np.int16)
    even[:, :width, :channels] = taps
    pairs = even.reshape(-1, 2, even.shape[-1]).swapaxes(1, 2)
    return np.ascontiguousarray(pairs).view(np.int32)[..., 0]
