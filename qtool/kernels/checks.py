"""Argument checks and error messages that all backends share."""

import numpy as np
from numpy.typing import DTypeLike

from qtool.errors import QtoolError
from qtool.kernels.cache import KeyValueCache
from qtool.kernels.specs import (
    BLOCK_SIZES,
    Array,
    BlockWeights,
    Epilogue,
    IntegerWeights,
    LayerNorm,
    Quantize,
    ToCodes,
    ToFloat,
    ToInt32,
    Window,
)


def expect(name: str, array: Array, shape: tuple[int, ...], *dtypes: DTypeLike) -> None:
    if array.shape != shape:
        raise QtoolError(f"The kernel's {name} has shape {array.shape}, but {shape} is needed.")
    expect_type(name, array, *dtypes)


def expect_type(name: str, array: Array, *dtypes: DTypeLike) -> None:
    if dtypes and array.dtype not in dtypes:
        wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise QtoolError(f"The kernel's {name} is {array.dtype}, but {wanted} is needed.")


def broadcast(name: str, value: float | Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise QtoolError(
            f"The kernel's {name} has shape {np.shape(value)}, which does not fit {shape}."
        ) from None


def vector(name: str, value: float | Array, size: int, dtype: DTypeLike = np.float32) -> Array:
    """A scalar or one value per channel, as a new dense vector."""
    return np.array(broadcast(name, np.ravel(value), (size,)), dtype)


def check_weights(weights: IntegerWeights, window: Window | None, groups: int) -> tuple[int, int]:
    """The layer's input and output channels. A GEMM has no window."""
    shape = weights.values.shape
    expect_type("weights", weights.values, np.int8, np.uint8)
    if window is None:
        if len(shape) == 2 and all(shape):
            return shape[0], shape[1]
    elif shape[2:] == window.kernel and all(shape) and groups >= 1 and shape[0] % groups == 0:
        return shape[1] * groups, shape[0]
    layer = "a GEMM" if window is None else f"a {window.kernel} kernel in {groups} groups"
    raise QtoolError(f"Weights of shape {shape} do not fit {layer}.")


def check_block_weights(weights: BlockWeights) -> None:
    values, depth, size = weights.values, weights.depth, weights.block_size
    if (weights.bits, weights.paired) not in ((4, False), (4, True), (8, False)):
        raise QtoolError("Block weights have 4 or 8 bits, and only those of 4 can be paired.")
    if size not in BLOCK_SIZES:
        raise QtoolError(f"The block size is {size}, but a multiple of 16 up to 256 is needed.")
    if values.ndim != 2 or not values.size:
        raise QtoolError(f"Weights of shape {values.shape} do not fit a GEMM.")
    columns, rows = values.shape[1], -(-depth // 2) if weights.paired else depth
    expect("weights", values, (rows, columns), np.int8, np.uint8)
    expect("scale", weights.scale, (-(-depth // size), columns), np.float32, np.float16)
    if np.ndim(weights.zero_point):
        expect("zero point", np.asarray(weights.zero_point), weights.scale.shape, values.dtype)


def layer_shape(x: Array, depth: int, columns: int, window: Window | None) -> tuple[int, ...]:
    """The shape that a layer makes of `x`."""
    expect("input", x, (*x.shape[:-1], depth))
    if window is None:
        return (*x.shape[:-1], columns)
    return (len(x), *window.output_shape(x.shape[1:-1]), columns)


def matmul_shape(a: Array, b: Array) -> tuple[int, ...]:
    try:
        if min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2]:
            return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        pass
    raise QtoolError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")


def real_type(quantize: Quantize | None) -> DTypeLike:
    """The type in which a float kernel writes."""
    return np.float32 if quantize is None else quantize.output.dtype


def output_type(epilogue: Epilogue) -> DTypeLike:
    if isinstance(epilogue, ToInt32):
        return np.int32
    if isinstance(epilogue, ToFloat):
        return real_type(epilogue.quantize)
    if epilogue.table is not None:
        return epilogue.table.dtype
    return (epilogue.residual or epilogue).output.dtype


def check_row_steps(steps: Array, out: Array, epilogue: Epilogue | None = None) -> None:
    expect("row steps", steps, (*out.shape[:-1], 1), np.float32)
    if not isinstance(epilogue, ToFloat | None):
        raise QtoolError("Row steps need a float epilogue.")


def check_output(
    out: Array, shape: tuple[int, ...], epilogue: Epilogue, residual: Array | None
) -> None:
    expect("output", out, shape, output_type(epilogue))
    if isinstance(epilogue, ToCodes) and epilogue.residual is not None:
        if residual is None:
            raise QtoolError("The epilogue adds a residual, but none was bound.")
        expect("residual", residual, shape, epilogue.residual.input.dtype)
    elif residual is not None:
        if not isinstance(epilogue, ToFloat):
            raise QtoolError("A residual was bound, but the epilogue adds none.")
        expect("residual", residual, shape, np.float32)


def check_layer_norm(
    x: Array, out: Array | None, spec: LayerNorm, total: Array | None, codes: Array | None
) -> None:
    for name, array in {"input": x, "output": out, "total": total}.items():
        if array is not None:
            expect(name, array, x.shape, np.float32)
    if codes is not None:
        if spec.quantize is None:
            raise QtoolError("LayerNorm has an output for codes, but no way to quantize.")
        expect("codes", codes, x.shape, spec.quantize.output.dtype)


def check_attention(q: Array, k: Array, v: Array, out: Array, quantize: Quantize | None) -> None:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise QtoolError("Attention needs [batch, heads, tokens, width] arrays.")
    expect_type("queries", q, np.float32)
    expect("keys", k, (*q.shape[:2], k.shape[2], q.shape[3]), np.float32)
    expect("values", v, (*k.shape[:3], v.shape[3]), np.float32)
    expect("output", out, (*q.shape[:3], v.shape[3]), real_type(quantize))


def bad_index(index: int, rows: int) -> QtoolError:
    return QtoolError(
        f"Index {index} is outside an embedding table of {rows} rows. "
        "Check that the data was made with this model's vocabulary."
    )


def check_cached_attention(
    q: Array, k: Array, v: Array, out: Array, cache: KeyValueCache, span: Array
) -> None:
    if q.ndim != 3 or not q.shape[1] or q.shape[1] % cache.heads:
        raise QtoolError(f"Queries of shape {q.shape} cannot share {cache.heads} heads of keys.")
    tokens, heads, _ = q.shape
    expect("queries", q, (tokens, heads, cache.depth), np.float32)
    expect("keys", k, (tokens, cache.heads, cache.depth), np.float32)
    expect("values", v, (tokens, cache.heads, cache.width), np.float32)
    expect("output", out, (tokens, heads, cache.width), np.float32)
    expect("span", span, (2,), np.int64)
