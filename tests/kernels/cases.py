"""The conformance cases. Each draws its sizes and values from a seed and returns its outputs.

Outputs include the gaps between their rows, so a stray write shows as a difference.
"""

from typing import get_args

import numpy as np

from qtool.kernels import (
    BlockWeights,
    FloatWeights,
    IntegerWeights,
    KeyValueCache,
    LayerNorm,
    Quant,
    Quantize,
    Residual,
    RowSteps,
    ToCodes,
    ToFloat,
    ToInt32,
    Window,
    checks,
)
from qtool.kernels.formulas import Formula, Operation, Result, Term

CASES = {}
SIZES = [1, 2, 3, 5, 7, 8, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130]


def case(seeds):
    def register(function):
        CASES[function.__name__] = function, seeds
        return function

    return register


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.outputs = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, most=130):
        return self.pick(*(size for size in SIZES if size <= most))

    def ints(self, low, high, count):
        return tuple(int(n) for n in self.rng.integers(low, high + 1, count))

    def byte_type(self):
        return self.pick(np.uint8, np.uint8, np.int8)

    def place(self, shape, dtype, written=False):
        """An array that is dense, has gaps between rows, or has its axes in another order."""
        layout = self.pick("dense", "dense", "gaps", "planar")
        if layout == "planar" and len(shape) > 2:
            whole = np.full((shape[0], shape[-1], *shape[1:-1]), 77, dtype)
            view = np.moveaxis(whole, 1, -1)
        else:
            gap = 0 if layout == "dense" else 3
            whole = np.full((*shape[:-1], shape[-1] + gap), 77, dtype)
            view = whole[..., gap // 2 : gap // 2 + shape[-1]]
        if written:
            self.outputs.append(whole)
        return view

    def out(self, shape, dtype):
        return self.place(shape, dtype, written=True)

    def placed(self, values):
        array = self.place(values.shape, values.dtype)
        array[...] = values
        return array

    def quant(self, dtype=None, scale=0.05, channels=None, clamp=False):
        dtype = dtype or self.byte_type()
        low, high = Quant(dtype=dtype).limits
        zero = self.pick(low, high, *self.ints(low, high, 3))
        if channels:
            zero = self.pick(zero, self.rng.integers(low, high + 1, channels).astype(dtype))
        # Powers of two make ties.
        scale = self.pick(2 ** np.rint(np.log2(scale)), scale * self.rng.uniform(0.5, 2, channels))
        limits = self.pick((None, None), (low + 20, high - 30)) if clamp else (None, None)
        return Quant(scale, zero, dtype, *limits)

    def codes(self, shape, quant):
        low, high = Quant(dtype=quant.dtype).limits
        kind = self.pick("uniform", "extreme", "small", "small", "spiky")
        if kind == "uniform":
            values = self.rng.integers(low, high + 1, shape)
        elif kind == "extreme":
            values = self.rng.choice([low, high, high, high], shape)
        else:
            values = self.rng.normal(0, self.pick(4, 15, 30), shape) + quant.zero_point
            values[self.rng.random(shape) < (0.02 if kind == "spiky" else 0)] = high
        return self.placed(np.clip(values, low, high).astype(quant.dtype))

    def reals(self, shape, spread=3.0, special=False):
        values = self.rng.normal(0, spread, shape).astype(np.float32)
        values = self.pick(values, values, np.rint(values * 64) / 64)
        if special:
            odd = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-42, -0.0, 5e9]
            values.flat[self.rng.integers(values.size, size=len(odd))] = odd
        return self.placed(values)

    def vector(self, channels, mean=0.0):
        return self.pick(None, self.rng.normal(mean, 0.3, channels).astype(np.float32))

    def quantize(self, channels):
        quant = self.quant(channels=self.pick(None, None, channels), clamp=True)
        return Quantize(quant, self.vector(channels), self.vector(channels, 1))

    def weights(self, shape, axis):
        columns = shape[axis]
        kind = self.pick("safe", "safe", "safe", "full", "extreme", "zero points")
        scale = self.pick(2**-7, self.rng.uniform(0.005, 0.02, columns))
        bias = self.pick(None, self.rng.integers(-5000, 5000, columns).astype(np.int32))
        if kind == "zero points":
            quant = self.quant(channels=columns)
            values = self.rng.integers(0, 256, shape).astype(quant.dtype)
            return IntegerWeights(values, scale, quant.zero_point, bias)
        values = {
            "safe": np.clip(self.rng.normal(0, self.pick(10, 28, 90), shape), -64, 64),
            "full": self.rng.integers(-128, 128, shape),
            "extreme": self.rng.choice([-128, -127, 127], shape),
        }[kind]
        return IntegerWeights(values.astype(np.int8, order=self.pick("C", "F")), scale, 0, bias)

    def block_weights(self, depth, columns):
        bits, size = self.pick(4, 4, 8), self.pick(16, 32, 32, 48, 64, 128, 256)
        dtype, paired = self.byte_type(), bits == 4 and self.pick(False, True)
        grid, shape = (-(-depth // size), columns), (-(-depth // (1 + paired)), columns)
        extreme = self.rng.choice(self.pick([255], [0], [0x77, 0x88], [127, 128]), shape)
        values = self.pick(*[self.rng.integers(0, 256, shape)] * 2, extreme)
        zeros = self.rng.integers(0, 256, grid).astype(dtype, order=self.pick("C", "F"))
        scale = (self.rng.normal(0, 0.01, grid) * self.pick(1, 1, 1e-3, 1e5)).astype(np.float32)
        halves = scale.astype(np.float16)
        return BlockWeights(
            values.astype(dtype, order=self.pick("C", "F")),
            self.pick(scale, halves, halves.astype(np.float32, order="F")),
            self.pick(zeros, zeros, int(zeros[0, 0]), 0),
            bits,
            size,
            depth,
            paired,
        )

    def epilogue(self, shape, depth):
        """An epilogue, an output for it, and its residual."""
        columns, residual = shape[-1], None
        kind = self.pick("int32", "codes", "codes", "float", "float")
        if kind == "int32":
            epilogue = ToInt32()
        elif kind == "codes":
            second = self.pick(None, Residual(self.quant(), self.quant(scale=0.1, clamp=True)))
            table = self.pick(None, None, self.rng.permutation(256).astype(self.byte_type()))
            epilogue = ToCodes(self.quant(scale=0.02 * depth**0.5, clamp=True), second, table)
            residual = second and self.codes(shape, second.input)
        else:
            quantize = self.pick(None, self.quantize(columns))
            epilogue = ToFloat(self.vector(columns), self.pick(None, "erf", "tanh"), quantize)
            residual = self.pick(None, self.reals(shape))
        return epilogue, self.out(shape, checks.output_type(epilogue)), residual

    def params(self, quant):
        """Prepared parameters, and perhaps others that replace them at run time."""
        params = np.array([quant.scale, quant.zero_point], np.float32)
        return self.pick((quant, None), (Quant(dtype=quant.dtype), params))

    def window(self, rank, pooling=False):
        kernel = self.pick((1,) * rank, (3,) * rank, *[self.ints(1, 6 - rank, rank)] * 2)
        kernel = self.pick(kernel, kernel, kernel, (5,) * rank) if rank < 3 else kernel
        strides = self.pick((), (2,) * rank, self.ints(1, 4, rank))
        dilations = self.pick((), (), self.ints(1, 3, rank))
        pads = self.pick((), tuple(k // 2 for k in kernel) * 2, self.ints(0, 3, 2 * rank))
        window = Window(kernel, strides, dilations, pads, pooling and self.pick(False, True))
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, window.dilations, strict=True)]
        image = np.add(spans, self.ints(0, {1: 70, 2: 20, 3: 4}[rank], rank))
        return window, (self.pick(1, 1, 2), *map(int, image))


def run_layer(draw, prepare, x_shape, out_shape, depth):
    quant = draw.quant()
    x = draw.codes(x_shape, quant)
    epilogue, out, residual = draw.epilogue(out_shape, depth)
    prepared, params = draw.params(quant)
    steps = (
        draw.pick(None, draw.reals((*out_shape[:-1], 1))) if isinstance(epilogue, ToFloat) else None
    )
    prepare(prepared, epilogue).bind(x, out, residual=residual, params=params, row_steps=steps)()


def run_conv(backend, draw, geometry, groups, depth, columns):
    window, image = geometry
    weights = draw.weights((groups * columns, depth, *window.kernel), 0)
    shape = (image[0], *window.output_shape(image[1:]), groups * columns)
    run_layer(
        draw,
        lambda quant, epilogue: backend.conv(quant, weights, epilogue, window, groups),
        (*image, groups * depth),
        shape,
        weights.values[0].size,
    )


@case(150)
def gemm(backend, draw):
    rows = draw.pick((draw.size(),), (2, draw.size(17)), (197,))
    depth, columns = draw.pick(draw.size(), 144, 384, 1024), draw.size()
    weights = draw.weights((depth, columns), 1)
    run_layer(
        draw,
        lambda quant, epilogue: backend.gemm(quant, weights, epilogue),
        (*rows, depth),
        (*rows, columns),
        depth,
    )


@case(200)
def block_gemm(backend, draw):
    rows = draw.pick((), (1,), (draw.size(),), (2, draw.size(7)), (draw.pick(4, 6, 197),))
    depth, columns = draw.pick(draw.size(), draw.size(), 256, 576, 601), draw.size()
    layer = backend.block_gemm(draw.block_weights(depth, columns))
    x = draw.reals((*rows, depth), draw.pick(0, 1e-38, *[3] * 6), draw.pick(*[False] * 5, True))
    x = draw.pick(x, x, x, np.sign(x), np.ones_like(x))  # the last two give the largest sums
    quantize = draw.pick(None, None, None, draw.quantize(columns))
    epilogue = ToFloat(draw.vector(columns), draw.pick(None, None, "erf", "tanh"), quantize)
    layer.bind(
        x,
        draw.out((*rows, columns), checks.output_type(epilogue)),
        multiplier=draw.vector(depth, 1),
        residual=draw.pick(None, None, draw.reals((*rows, columns))),
        epilogue=epilogue,
    )()
    draw.outputs.append(layer.codes(draw.rng.integers(-columns, columns, (2, 3))))


@case(120)
def conv(backend, draw):
    groups = draw.pick(1, 1, 1, 2, 3)
    run_conv(
        backend,
        draw,
        draw.window(draw.pick(1, 2, 2, 2, 3)),
        groups,
        draw.size(33),
        draw.size(65 // groups),
    )


@case(40)
def conv_3x3(backend, draw):
    """Shapes where Winograd pays."""
    window = Window((3, 3), pads=draw.pick((1,) * 4, (), draw.ints(0, 3, 4)))
    image = (draw.pick(1, 1, 2), *draw.ints(10, 30, 2))
    depth, columns = draw.pick(20, 32, 64, 72, 136), draw.pick(16, 24, 33, 72)
    run_conv(backend, draw, (window, image), draw.pick(1, 1, 1, 2), depth, columns)


@case(100)
def depthwise(backend, draw):
    run_conv(
        backend,
        draw,
        draw.window(draw.pick(1, 2, 2, 2, 2, 3)),
        draw.size(),
        1,
        draw.pick(1, 1, 1, 1, 2),
    )


@case(60)
def matmul(backend, draw):
    rows, depth, columns = draw.size(33), draw.size(), draw.size()
    left, right = draw.pick(((), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((3,), ()), ((), (2,)))
    a_quant, b_quant = draw.quant(), draw.quant(scale=0.01)
    a, b = draw.codes((*left, rows, depth), a_quant), draw.codes((*right, depth, columns), b_quant)
    b = draw.pick(b, np.ascontiguousarray(b.swapaxes(-1, -2)).swapaxes(-1, -2))
    epilogue, out, residual = draw.epilogue(checks.matmul_shape(a, b), depth)
    a_quant, a_params = draw.params(a_quant)
    per_column = draw.quant(b.dtype, 0.01, columns), None
    b_quant, b_params = draw.pick(draw.params(b_quant), per_column)
    extras = {"residual": residual, "a_params": a_params, "b_params": b_params}
    backend.matmul(a, b, out, a_quant, b_quant, epilogue, **extras)()


def any_shape(draw):
    return (*draw.pick((), (draw.size(),), (2, 5, draw.size(65))), draw.pick(draw.size(), 3, 200))


@case(50)
def quantize(backend, draw):
    shape = draw.pick(any_shape(draw), any_shape(draw), (3, 9001))
    spec = draw.quantize(shape[-1])
    backend.quantize(draw.reals(shape, special=True), draw.out(shape, spec.output.dtype), spec)()


@case(40)
def dynamic_quantize(backend, draw):
    shape = any_shape(draw)
    x = draw.reals(shape, draw.pick(0, 1, 100), special=draw.pick(*[False] * 5, True))
    x = draw.pick(x, abs(x), -abs(x))
    smoothing = {"shift": draw.vector(shape[-1], 2), "multiplier": draw.vector(shape[-1], 1)}
    params = draw.out((2,), np.float32)
    backend.dynamic_quantize(x, draw.out(shape, np.uint8), params, **smoothing)()


@case(40)
def quantize_rows(backend, draw):
    shape = any_shape(draw)
    x = draw.reals(shape, draw.pick(0, 1, 100), special=draw.pick(*[False] * 5, True))
    x = draw.pick(x, abs(x), -abs(x))
    smoothing = {"shift": draw.vector(shape[-1], 2), "multiplier": draw.vector(shape[-1], 1)}
    zero = draw.pick(2, 32, 128, 253)
    spec = RowSteps(zero, -1 / zero, 1 / (255 - zero), 1e-20)
    steps = draw.out((*shape[:-1], 1), np.float32)
    backend.quantize_rows(x, draw.out(shape, np.uint8), steps, spec, **smoothing)()


@case(40)
def dequantize_and_requantize(backend, draw):
    shape = any_shape(draw)
    quant = draw.quant(channels=draw.pick(None, shape[-1]))
    x = draw.codes(shape, quant)
    if draw.pick(False, True):
        quant = Quant(quant.scale * 1e-7, quant.zero_point, np.int32)
        x = draw.placed(draw.rng.integers(-(2**31), 2**31, shape).astype(np.int32))
    target = draw.quant(channels=draw.pick(None, shape[-1]), clamp=True)
    backend.dequantize(x, draw.out(shape, np.float32), quant)()
    backend.requantize(x, draw.out(shape, target.dtype), quant, target)()


@case(40)
def add_multiply_and_lookup(backend, draw):
    shape = (2, draw.size(17), 3, draw.size())
    other = draw.pick(shape, shape, (2, 1, 1, shape[3]), shape[3:], (*shape[:3], 1), (1,))
    quants = draw.quant(), draw.quant(), draw.quant(scale=0.2, clamp=True)
    a, b = draw.codes(shape, quants[0]), draw.codes(other, quants[1])
    backend.add(a, b, draw.out(shape, quants[2].dtype), *quants)()
    backend.multiply(a, b, draw.out(shape, quants[2].dtype), *quants)()
    table = draw.rng.permutation(256).astype(draw.byte_type())
    backend.lookup(a, draw.out(shape, table.dtype), table)()


@case(24)
def casts_and_plain_arithmetic(backend, draw):
    shape, dtype = any_shape(draw), draw.pick(np.uint8, np.int8, np.int32)
    whole = draw.placed(draw.rng.integers(-(2**31), 2**31, shape).astype(dtype))
    backend.copy(whole, draw.out(shape, draw.pick(np.uint8, np.int8, np.int32, np.float32)))()
    backend.ufunc(draw.pick(np.add, np.multiply), [whole, whole[..., :1]], draw.out(shape, dtype))()
    reals = [draw.reals(shape, special=True), draw.reals(shape[-1:], special=True)]
    with np.errstate(all="ignore"):
        for function in (np.add, np.subtract, np.multiply, np.divide, np.maximum):
            backend.ufunc(function, reals, draw.out(shape, np.float32))()
        backend.ufunc(np.divide, [reals[0][..., :1], reals[0]], draw.out(shape, np.float32))()
        backend.ufunc(np.negative, reals[:1], draw.out(shape, np.float32))()
    backend.copy(draw.pick(*reals), draw.out(shape, np.float32))()


@case(60)
def pooling(backend, draw):
    window, image = draw.window(draw.pick(1, 2, 2, 3), pooling=True)
    window = draw.pick(window, window, window, Window(image[1:]))
    source, target = draw.quant(), draw.quant(clamp=True)
    x = draw.codes((*image, draw.size()), source)
    shape = (len(x), *window.output_shape(image[1:]), x.shape[-1])
    backend.max_pool(x, draw.out(shape, x.dtype), window)()
    out, padding = draw.out(shape, target.dtype), draw.pick(False, True)
    backend.average_pool(x, out, window, source, target, count_padding=padding)()


@case(40)
def layer_norm(backend, draw):
    shape = any_shape(draw)
    channels = shape[-1]
    spec = LayerNorm(
        draw.reals((channels,), 1), draw.vector(channels), 1e-5, draw.quantize(channels)
    )
    backend.layer_norm(
        draw.reals(shape, special=draw.pick(False, False, True)),
        draw.pick(None, *[draw.out(shape, np.float32)] * 2),
        spec,
        residual=draw.pick(None, draw.reals(shape)),
        total=draw.pick(None, draw.out(shape, np.float32)),
        codes=draw.pick(None, *[draw.out(shape, spec.quantize.output.dtype)] * 2),
    )()


@case(12)
def rms_norm(backend, draw):
    shape = any_shape(draw)
    spec = LayerNorm(draw.reals(shape[-1:], 1), centred=False)
    backend.layer_norm(draw.reals(shape), draw.out(shape, np.float32), spec)()


@case(20)
def float_gemm(backend, draw):
    rows, depth, columns = draw.size(33), draw.size(), draw.size()
    weights = FloatWeights(draw.reals((depth, columns), 1))
    x = draw.reals((rows, depth), special=draw.pick(False, False, True))
    backend.float_gemm(x, draw.out((rows, columns), np.float32), weights)()


@case(20)
def recurrent(backend, draw):
    steps, batch, width, gates = draw.pick(1, 2, 5), draw.size(9), draw.size(70), draw.pick(3, 4)
    weights = FloatWeights(draw.reals((width, gates * width), 0.3))
    x, bias = draw.reals((steps, batch, gates * width), 3), draw.reals((gates * width,), 1)
    first = [draw.reals((batch, width), 1) for _ in range(gates - 2)]
    cell = [draw.out((batch, width), np.float32)] if gates == 4 else []
    out, order = draw.out((steps, batch, width), np.float32), draw.pick(1, -1)
    backend.recurrent(x[::order], out[::order], weights, bias, *first, *cell)()


@case(30)
def softmax_gelu_and_sigmoid(backend, draw):
    shape = any_shape(draw)
    x = draw.reals(shape, draw.pick(1, 4, 50), special=draw.pick(False, True))
    backend.softmax(x, draw.out(shape, np.float32))()
    backend.sigmoid(x, draw.out(shape, np.float32))()
    spec = draw.pick(None, None, draw.quantize(shape[-1]))
    backend.gelu(x, draw.out(shape, checks.real_type(spec)), draw.pick("erf", "tanh"), spec)()


@case(20)
def embedding(backend, draw):
    rows, width = draw.size(), draw.size()
    quant = draw.quant(channels=draw.pick(None, rows))
    table = draw.codes((rows, width), Quant(dtype=quant.dtype))
    indices = draw.rng.integers(-rows, rows, (2, 9)).astype(draw.pick(np.int32, np.int64))
    out = draw.out((2, 9, width), np.float32)
    backend.embedding(draw.placed(indices), out, table, quant.scale, quant.zero_point)()


@case(40)
def attention(backend, draw):
    batch, heads, queries, keys = draw.pick(1, 2), draw.pick(1, 3), draw.size(65), draw.size(65)
    depth, width = draw.size(33), draw.size(64)
    q, k, v = (
        draw.reals((batch, tokens, heads, size), 1).swapaxes(1, 2)
        for tokens, size in ((queries, depth), (keys, depth), (keys, width))
    )
    hidden = np.float32(draw.pick(-np.inf, np.finfo(np.float32).min, -10000))
    mask_shape = draw.pick((batch, 1, 1, keys), (queries, keys), (batch, heads, queries, 1))
    mask = draw.pick(
        None, *[np.where(draw.rng.random(mask_shape) < 0.4, hidden, np.float32(0))] * 3
    )
    spec = draw.pick(None, draw.quantize(heads * width))
    out = draw.out((batch, queries, heads, width), checks.real_type(spec)).swapaxes(1, 2)
    backend.attention(q, k, v, out, depth**-0.5, mask=mask, quantize=spec)()


@case(30)
def cached_attention(backend, draw):
    shared, group, tokens = draw.pick(1, 2), draw.pick(1, 3, 4), draw.size(33)
    depth, width, past = draw.size(33), draw.size(96), draw.pick(0, draw.size(), draw.size())
    (cache,) = KeyValueCache.several(1, shared, depth, width, past + tokens)
    earlier = [draw.reals((shared, past + 1, size), 1) for size in (depth, width)]
    copies = draw.pick((), [draw.out(x.shape, np.float32) for x in earlier])
    backend.fill_cache(*earlier, cache, copies)()
    q, k = (draw.reals((tokens, heads, depth), 1) for heads in (shared * group, shared))
    v = draw.reals((tokens, shared, width), 1, special=draw.pick(False, False, True))
    count = draw.pick(tokens, tokens, tokens // 2 + 1)
    out, span = np.zeros((tokens, shared * group, width), np.float32), np.array([past, count])
    window = draw.pick(0, 0, 1, 5, 6, 40)
    backend.cached_attention(q, k, v, out, cache, span, depth**-0.5, window)()
    draw.outputs += [out, cache.keys, cache.values]


def outputs(name, seed, backend):
    draw = Draw(seed)
    CASES[name][0](backend, draw)
    return draw.outputs


def any_formula(draw, shape, operands):
    """Adds to `operands` some that broadcast in every way. Each term is of use to a later one."""
    for _ in range(draw.pick(1, 2, 4)):
        own = tuple(size if draw.pick(0, 1, 1) else 1 for size in shape)
        dtype = draw.pick(np.float32, np.float32, draw.byte_type())
        values = (
            draw.rng.normal(0, 3, own) if dtype == np.float32 else draw.rng.integers(1, 127, own)
        )
        operands.append(draw.placed(values.astype(dtype)))
    terms = []
    for place in range(draw.pick(0, 1, 3, 9)):
        earlier = int(draw.rng.integers(-len(operands), place))
        pair = draw.pick((place - 1, earlier), (earlier, place - 1))
        terms.append(Term(draw.pick(*get_args(Operation)), *pair))
    values = [len(terms) - 1, int(draw.rng.integers(-len(operands), len(terms)))][: draw.pick(1, 2)]
    results = [Result(value, draw.pick(None, draw.quant(clamp=True))) for value in values]
    outs = [draw.out(shape, x.codes.dtype if x.codes else np.float32) for x in results]
    return Formula(tuple(terms), tuple(results)), outs


@case(60)
def pointwise(backend, draw):
    shape, operands = (
        (draw.size(3), draw.size(7), draw.size(), draw.pick(draw.size(), draw.size(), 4100)),
        [],
    )
    shape = shape if shape[-1] < 4100 else (2, 1, 1, 4100)
    formula, outs = any_formula(draw, shape, operands)
    backend.pointwise(formula, operands, outs)()


@case(60)
def float_conv(backend, draw):
    depthwise = draw.pick(True, False)
    rank = draw.pick(1, 2, 2, 2 if depthwise else 3)
    kernel = draw.pick(
        draw.ints(1, 3, rank), (1,) * rank, (3,) * rank, (5,) * min(rank, 2) + (1,) * (rank - 2)
    )
    gaps = draw.pick((), (), draw.ints(1, 2, rank))
    window = Window(kernel, draw.ints(1, 2, rank), gaps, draw.pick((), draw.ints(0, 3, 2 * rank)))
    spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, window.dilations, strict=True)]
    image = [span + draw.size(2 if axis < rank - 1 else 48) - 1 for axis, span in enumerate(spans)]
    filters = draw.size()
    channels = filters if depthwise else draw.size(7)
    x = draw.placed(draw.rng.normal(size=(draw.size(2), *image, channels)).astype(np.float32))
    depth = int(np.prod(kernel)) * (1 if depthwise else channels)
    weights, operands = FloatWeights(draw.rng.normal(size=(depth, filters))), [None]
    formula, outs = any_formula(
        draw, (len(x), *window.output_shape(tuple(image)), filters), operands
    )
    backend.float_conv(formula, operands[1:], outs, x, weights, window, depthwise=depthwise)()
