"""Binds the compiled kernels to arrays."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from qtool.kernels import _native, checks
from qtool.kernels.backend import Backend
from qtool.kernels.cache import FloatWeights, KeyValueCache
from qtool.kernels.formulas import Formula
from qtool.kernels.native import arguments, arithmetic
from qtool.kernels.native.binder import Binder, Step, best_cuts, dense, fold
from qtool.kernels.native.blocks import NativeBlockLayer
from qtool.kernels.native.formulas import formula_arguments
from qtool.kernels.native.layers import NativeLayer, bind_matmul
from qtool.kernels.prepared import BlockLayer, Kernel, PreparedLayer, run_all
from qtool.kernels.specs import (
    BlockWeights,
    Epilogue,
    Gelu,
    IntegerWeights,
    LayerNorm,
    Quant,
    Quantize,
    RowSteps,
    Window,
)
from qtool.signature import Array


@dataclass(frozen=True)
class _Checked:
    """A kernel that leaves a note of any fault, and the function that raises it."""

    kernel: Kernel
    report: Step

    def __call__(self) -> None:
        self.kernel.run()
        self.report()


class NativeBackend(Backend):
    name = "native"

    def __init__(self, isa: str, threads: int) -> None:
        self.isa, self.threads = isa, threads
        self._machine = _native.Machine(isa, threads)

    def chain(self, kernels: Sequence[Kernel], last_readers: Sequence[int] = ()) -> Kernel:
        steps: list[Step] = []
        for _, alike in groupby((kernel.run for kernel in kernels), type):
            runs = list(alike)
            ops = [run for run in runs if isinstance(run, _native.Op)]
            steps += [_native.chain(ops)] if ops else runs
        return Kernel("chain", steps[0] if len(steps) == 1 else functools.partial(run_all, steps))

    def first_rows(self, kernel: Kernel, used: Array, rows: int) -> Kernel | None:
        if isinstance(kernel.run, _Checked):
            inner = self.first_rows(kernel.run.kernel, used, rows)
            return inner and Kernel(kernel.name, _Checked(inner, kernel.run.report))
        if not isinstance(kernel.run, _native.Op) or not kernel.run.shortens:
            return None
        return Kernel(kernel.name, kernel.run.first_rows(used=used, rows=rows))

    def copy(self, x: Array, out: Array) -> Kernel:
        op = arithmetic.bind_arithmetic(self._machine, arithmetic.COPY, x, x, out)
        return Kernel(f"copy_{self.isa}", op) if op else super().copy(x, out)

    def ufunc(self, function: np.ufunc, operands: Sequence[Array], out: Array) -> Kernel:
        kind, pair = arithmetic.KINDS.get(function), operands
        if function is np.negative:
            kind, pair = arithmetic.KINDS[np.subtract], [arithmetic.NEGATIVE_ZERO, *operands]
        if kind and (op := arithmetic.bind_arithmetic(self._machine, kind, pair[0], pair[1], out)):
            return Kernel(f"float_{function.__name__}_{self.isa}", op)
        return super().ufunc(function, operands, out)

    def gemm(self, x: Quant, weights: IntegerWeights, epilogue: Epilogue) -> PreparedLayer:
        return NativeLayer(self._machine, self.isa, x, weights, epilogue, None, 1)

    def conv(
        self, x: Quant, weights: IntegerWeights, epilogue: Epilogue, window: Window, groups: int = 1
    ) -> PreparedLayer:
        return NativeLayer(self._machine, self.isa, x, weights, epilogue, window, groups)

    def block_gemm(self, weights: BlockWeights) -> BlockLayer:
        return NativeBlockLayer(self._machine, self.isa, weights)

    def float_gemm(self, x: Array, out: Array, weights: FloatWeights) -> Kernel:
        checks.expect("output", out, checks.layer_shape(x, weights.depth, weights.columns, None))
        binder = Binder(self.isa)
        views = {"x": binder.input(x), "out": binder.output(out), "panels": weights.panels}
        make = self._machine.float_gemm
        return binder.kernel("float_gemm", make, columns=weights.columns, **views)

    def recurrent(
        self,
        x: Array,
        out: Array,
        weights: FloatWeights,
        bias: Array,
        first_state: Array,
        first_cell: Array | None = None,
        cell: Array | None = None,
    ) -> Kernel:
        super().recurrent(x, out, weights, bias, first_state, first_cell, cell)
        binder = Binder(self.isa)
        return binder.kernel(
            "recurrent",
            self._machine.recurrent,
            x=binder.input(x, 1, 2),
            out=binder.output(out, 1, 2),
            first_state=binder.input(first_state),
            first_cell=binder.input(first_cell),
            cell=binder.output(cell),
            sums=np.empty(x.shape[1:], np.float32),
            panels=weights.panels,
            bias=arguments.padded("bias", bias, weights.columns),
        )

    def pointwise(
        self, formula: Formula, operands: Sequence[Array], outs: Sequence[Array]
    ) -> Kernel:
        checked = super().pointwise(formula, operands, outs)
        if not outs[0].size:
            return checked
        binder = Binder(self.isa)
        values = formula_arguments(binder, formula, operands, outs)
        return binder.kernel("pointwise", self._machine.pointwise, **values)

    def float_conv(
        self,
        formula: Formula,
        operands: Sequence[Array],
        outs: Sequence[Array],
        x: Array,
        weights: FloatWeights,
        window: Window,
        *,
        depthwise: bool = False,
    ) -> Kernel:
        super().float_conv(formula, operands, outs, x, weights, window, depthwise=depthwise)
        if not outs[0].size:
            return Kernel(f"float_conv_{self.isa}", lambda: None)
        binder, held = Binder(self.isa), weights.panels
        if depthwise:
            held = np.pad(weights.matrix(), [(0, 0), (0, _native.VECTOR_SLACK)])
        return binder.kernel(
            "float_depthwise" if depthwise else "float_conv",
            self._machine.float_conv,
            x=binder.input(x),
            weights=np.ascontiguousarray(held),
            window=arguments.window(window, x, outs[0]),
            depthwise=depthwise,
            **formula_arguments(binder, formula, [None, *operands], outs, (1, x.ndim - 1)),
        )

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        a_quant: Quant,
        b_quant: Quant,
        epilogue: Epilogue,
        *,
        residual: Array | None = None,
        a_params: Array | None = None,
        b_params: Array | None = None,
    ) -> Kernel:
        operands = (a, b, out, residual), (a_quant, b_quant), (a_params, b_params)
        return bind_matmul(self._machine, Binder(self.isa), *operands, epilogue)

    def quantize(self, x: Array, out: Array, spec: Quantize) -> Kernel:
        checks.expect_type("input", x, np.float32)
        checks.expect("output", out, x.shape, spec.output.dtype)
        if x.ndim > 2 and x.shape[-1] > 1 and x.strides[-1] != x.itemsize:
            planes, codes = dense(np.moveaxis(x, -1, 1), 1, 2), fold(np.moveaxis(out, -1, 1), 1, 2)
            if planes is not None and codes is not None:
                values = arguments.quantizer(spec, x.shape[-1])
                return Binder(self.isa).kernel(
                    "quantize", self._machine.convert, x=planes, out=codes, planar=True, **values
                )
        return self._convert("quantize", x, out, None, spec)

    def dynamic_quantize(
        self,
        x: Array,
        out: Array,
        params: Array,
        *,
        shift: Array | None = None,
        multiplier: Array | None = None,
    ) -> Kernel:
        spec = Quantize(Quant(), shift, multiplier)
        return self._convert("dynamic_quantize", x, out, None, spec, params=params)

    def quantize_rows(
        self,
        x: Array,
        out: Array,
        steps: Array,
        spec: RowSteps,
        *,
        shift: Array | None = None,
        multiplier: Array | None = None,
    ) -> Kernel:
        checks.expect("output", out, x.shape, np.uint8)
        checks.check_row_steps(steps, out)
        binder = Binder(self.isa)
        quantize = Quantize(Quant(zero_point=spec.zero_point), shift, multiplier)
        return binder.kernel(
            "quantize_rows",
            self._machine.quantize_rows,
            x=binder.input(x),
            out=binder.output(out),
            steps=binder.output(steps),
            per_low=spec.per_low,
            per_high=spec.per_high,
            least=spec.least,
            **arguments.quantizer(quantize, x.shape[-1]),
        )

    def dequantize(self, x: Array, out: Array, quant: Quant) -> Kernel:
        return self._convert("dequantize", x, out, quant, None)

    def requantize(self, x: Array, out: Array, x_quant: Quant, out_quant: Quant) -> Kernel:
        return self._convert("requantize", x, out, x_quant, Quantize(out_quant))

    def gelu(self, x: Array, out: Array, kind: Gelu, quantize: Quantize | None = None) -> Kernel:
        return self._convert("gelu", x, out, None, quantize, gelu=arguments.GELU[kind])

    def sigmoid(self, x: Array, out: Array) -> Kernel:
        return self._convert("sigmoid", x, out, None, None, sigmoid=True)

    def add(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        values = arguments.addends(a_quant, b_quant, out_quant)
        return self._binary("add", a, b, out, out_quant, values)

    def multiply(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        a_scale, b_scale, scale = (arguments.single(q)[0] for q in (a_quant, b_quant, out_quant))
        values = arguments.addends(a_quant, b_quant, out_quant)
        values.update(multiply=True, a_ratio=arguments.ratio(a_scale * b_scale, scale))
        return self._binary("multiply", a, b, out, out_quant, values)

    def lookup(self, x: Array, out: Array, table: Array) -> Kernel:
        checks.expect("output", out, x.shape, table.dtype)
        binder, cuts = Binder(self.isa), best_cuts([x, out], keep_channels=False)
        views = {"x": binder.input(x, *cuts), "out": binder.output(out, *cuts)}
        return binder.kernel("lookup", self._machine.lookup, table=arguments.table(table), **views)

    def max_pool(self, x: Array, out: Array, window: Window) -> Kernel:
        checks.expect_type("output", out, x.dtype)
        return self._pool("max_pool", x, out, window, {})

    def average_pool(
        self,
        x: Array,
        out: Array,
        window: Window,
        x_quant: Quant,
        out_quant: Quant,
        *,
        count_padding: bool = False,
    ) -> Kernel:
        checks.expect_type("output", out, out_quant.dtype)
        values = {
            **arguments.source(x_quant),
            "output_scale": float(arguments.single(out_quant)[0]),
            "codes": arguments.codes(out_quant),
            "count_padding": bool(count_padding),
        }
        return self._pool("average_pool", x, out, window, values)

    def layer_norm(
        self,
        x: Array,
        out: Array | None,
        spec: LayerNorm,
        *,
        residual: Array | None = None,
        total: Array | None = None,
        codes: Array | None = None,
    ) -> Kernel:
        checks.check_layer_norm(x, out, spec, total, codes)
        binder, channels = Binder(self.isa), x.shape[-1]
        added = None if residual is None else checks.broadcast("residual", residual, x.shape)
        return binder.kernel(
            "layer_norm",
            self._machine.layer_norm,
            x=binder.input(x),
            residual=binder.input(added),
            total=binder.output(total),
            out=binder.output(out),
            codes=binder.output(codes),
            gamma=arguments.padded("gamma", spec.gamma, channels),
            beta=arguments.padded("beta", spec.beta, channels),
            epsilon=float(spec.epsilon),
            uncentred=not spec.centred,
            **arguments.quantizer(spec.quantize, channels),
        )

    def softmax(self, x: Array, out: Array) -> Kernel:
        checks.expect("output", out, x.shape, np.float32)
        binder = Binder(self.isa)
        views = {"x": binder.input(x), "out": binder.output(out)}
        return binder.kernel("softmax", self._machine.softmax, **views)

    def embedding(
        self, indices: Array, out: Array, table: Array, scale: Array, zero_point: int | Array = 0
    ) -> Kernel:
        checks.expect("output", out, (*indices.shape, table.shape[-1]), np.float32)
        binder, rows = Binder(self.isa), len(table)
        bad_index = np.full(1, -1, np.int64)

        def report() -> None:
            index, bad_index[0] = int(bad_index[0]), -1
            if not -rows <= index < rows:
                raise checks.bad_index(index, rows)

        kernel = binder.kernel(
            "embedding",
            self._machine.embedding,
            indices=binder.input(indices[..., None]),
            out=binder.output(out),
            table=np.ascontiguousarray(table),
            scales=checks.vector("scale", scale, rows),
            zeros=checks.vector("zero point", zero_point, rows, np.int32),
            bad_index=bad_index,
        )
        return Kernel(kernel.name, _Checked(kernel, report))

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        scale: float,
        *,
        mask: Array | None = None,
        quantize: Quantize | None = None,
    ) -> Kernel:
        checks.check_attention(q, k, v, out, quantize)
        binder = Binder(self.isa)
        if mask is not None:
            mask = checks.broadcast("mask", mask, (*q.shape[:3], k.shape[2]))
        inputs = {"q": q, "k": k, "v": v, "mask": mask}
        return binder.kernel(
            "attention",
            self._machine.attention,
            **{name: binder.input(array, 1, 2, 3) for name, array in inputs.items()},
            out=binder.output(out, 1, 2, 3),
            scale=float(scale),
            **arguments.quantizer(quantize, out.shape[1] * out.shape[3]),
        )

    def fill_cache(
        self, k: Array, v: Array, cache: KeyValueCache, copies: Sequence[Array] = ()
    ) -> Kernel:
        arrays = dict(zip(("k", "v", "k_copy", "v_copy"), (k, v, *copies), strict=False))
        if not k.size or not all(x.strides[-1] == 4 and x.flags.aligned for x in arrays.values()):
            return super().fill_cache(k, v, cache, copies)
        arrays.update(keys=cache.keys, values=cache.values)
        make = self._machine.fill_cache
        return Binder(self.isa).kernel("fill_cache", make, width=cache.width, **arrays)

    def cached_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        cache: KeyValueCache,
        span: Array,
        scale: float,
        window: int = 0,
    ) -> Kernel:
        checks.check_cached_attention(q, k, v, out, cache, span)
        binder = Binder(self.isa)
        return binder.kernel(
            "cached_attention",
            self._machine.cached_attention,
            **{name: binder.input(x, 1, 2) for name, x in zip("qkv", (q, k, v), strict=True)},
            out=binder.output(out, 1, 2),
            keys=cache.keys,
            values=cache.values,
            span=span,
            scale=float(scale),
            window=window,
        )

    def _convert(
        self,
        name: str,
        x: Array,
        out: Array,
        source: Quant | None,
        target: Quantize | None,
        **values: object,
    ) -> Kernel:
        checks.expect_type("input", x, np.float32 if source is None else source.dtype)
        checks.expect("output", out, x.shape, checks.real_type(target))
        vectors: list[float | Array | None] = [source.scale, source.zero_point] if source else []
        if target:
            vectors += (
                target.output.scale,
                target.output.zero_point,
                target.shift,
                target.multiplier,
            )
        uniform = arguments.is_uniform(*vectors)
        channels = 0 if uniform else x.shape[-1]
        if source:
            values["x_scales"] = arguments.padded("scale", source.scale, channels)
            values["x_zeros"] = arguments.padded(
                "zero point", source.zero_point, channels, np.int32
            )
        values.update(arguments.quantizer(target, channels))
        if "params" in values:
            values["scales"] = arguments.padded("scale", 1, channels).copy()  # set on each call
        binder, cuts = Binder(self.isa), best_cuts([x, out], keep_channels=not uniform)
        return binder.kernel(
            name,
            self._machine.dynamic_quantize if "params" in values else self._machine.convert,
            x=binder.input(x, *cuts),
            out=binder.output(out, *cuts),
            uniform=uniform,
            **values,
        )

    def _binary(
        self, name: str, a: Array, b: Array, out: Array, quant: Quant, values: arguments.Arguments
    ) -> Kernel:
        checks.expect_type("output", out, quant.dtype)
        a, b = (checks.broadcast("input", side, out.shape) for side in (a, b))
        binder, cuts = Binder(self.isa), best_cuts([a, b, out], keep_channels=False)
        values.update(a=binder.input(a, *cuts), b=binder.input(b, *cuts))
        values.update(out=binder.output(out, *cuts), codes=arguments.codes(quant))
        return binder.kernel(name, self._machine.binary, **values)

    def _pool(
        self, name: str, x: Array, out: Array, window: Window, values: arguments.Arguments
    ) -> Kernel:
        checks.expect("output", out, checks.layer_shape(x, x.shape[-1], x.shape[-1], window))
        binder = Binder(self.isa)
        values.update(x=binder.input(x), out=binder.output(out))
        values.update(window=arguments.window(window, x, out))
        return binder.kernel(name, self._machine.pooling, **values)
