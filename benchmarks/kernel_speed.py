"""Time the GEMMs and convolutions of quantized models beside ONNX Runtime's and the CPU's peak.

    python benchmarks/kernel_speed.py MODEL.onnx DATA.npz [MODEL.onnx DATA.npz ...]

Each model runs once on its first sample. One layer of every shape is then timed alone, on one
thread, from uint8 to uint8, with the weights and activations it really had: the speed of the int16
runs depends on them. Entrants take turns and each keeps its best time.
"""

import argparse
import ctypes
import functools
import math
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import qtool
from qtool.kernels import Backend, IntegerWeights, Kernel, Quant, ToCodes, Window, get_backend
from qtool.kernels.native.layers import NativeLayer
from qtool.kernels.specs import Array

LARGE_GEMM_MACS = 100e6
PEAK_FLAGS = {
    "avx2": ["-mavx2"],
    "avx512": ["-mavx512bw"],
    "avxvnni": ["-mavx2", "-mavxvnni"],
    "avx512vnni": ["-mavx512bw", "-mavx512vnni"],
}
OUTPUT = Quant(1.0, 128)


@dataclass(frozen=True)
class Sample:
    x: Array
    zero_point: int
    weights: IntegerWeights
    window: Window | None
    groups: int

    @property
    def out_shape(self) -> tuple[int, ...]:
        if self.window is None:
            return (len(self.x), self.weights.values.shape[1])
        spatial = self.window.output_shape(self.x.shape[1:-1])
        return (len(self.x), *spatial, len(self.weights.values))

    @property
    def macs(self) -> int:
        return math.prod(self.out_shape[:-1]) * self.weights.values.size

    @property
    def shape(self) -> str:
        """M x K x N; for a convolution also its kernel, stride and groups."""
        *rows, columns = self.out_shape
        text = f"{math.prod(rows)}x{self.weights.values.size // columns}x{columns}"
        if self.window is None or max(self.window.kernel + self.window.strides) == 1:
            return text
        text += f" {'x'.join(map(str, self.window.kernel))}/{self.window.strides[0]}"
        return text + (f" g{self.groups}" if self.groups > 1 else "")


def capture(model: Path, data: Path) -> list[Sample]:
    """The middle layer of each shape, as one run saw it."""
    seen: dict[str, list[Sample]] = defaultdict(list)

    class Watched(NativeLayer):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            self.weights = replace(args[3], values=args[3].values.copy())

        def bind(self, x: Array, out: Array, **extras: Any) -> Kernel:
            kernel, params = super().bind(x, out, **extras), extras.get("params")

            def run() -> None:
                zero = int(np.ravel(self._input.zero_point)[0] if params is None else params[1])
                rows = x.copy() if self._window else x.reshape(-1, x.shape[-1]).copy()
                window = self._window
                if window and extras.get("pads"):
                    window = replace(window, pads=extras["pads"])
                sample = Sample(rows, zero, self.weights, window, self._groups)
                if x.dtype == np.uint8:
                    seen[sample.shape].append(sample)
                kernel()

            return Kernel(kernel.name, run)

    with mock.patch("qtool.kernels.native.backend.NativeLayer", Watched), np.load(data) as arrays:
        session = qtool.Session(model, backend="native")
        session.run({spec.name: arrays[spec.name][:1] for spec in session.inputs})
    return [alike[len(alike) // 2] for alike in seen.values()]


def on_backend(backend: Backend, sample: Sample) -> Kernel:
    specs = Quant(1.0, sample.zero_point), sample.weights, ToCodes(OUTPUT)
    window = sample.window
    layer = backend.conv(*specs, window, sample.groups) if window else backend.gemm(*specs)
    return layer.bind(sample.x, np.empty(sample.out_shape, np.uint8))


def on_onnxruntime(sample: Sample) -> Callable[[], object]:
    """The operator that ONNX Runtime itself fuses such a layer to, channels-last like ours."""
    weights, columns = sample.weights, sample.out_shape[-1]
    constants = {
        "x_scale": np.float32(1),
        "x_zero": np.uint8(sample.zero_point),
        "w": weights.values,
        "w_scale": np.full(columns, np.ravel(weights.scale), np.float32),
        "w_zero": np.full(columns, np.ravel(weights.zero_point), weights.values.dtype),
        "y_scale": np.float32(OUTPUT.scale),
        "y_zero": np.uint8(OUTPUT.zero_point),
    }
    node = helper.make_node("QLinearMatMul", ["x", *constants], ["y"])
    if window := sample.window:
        node = helper.make_node(
            "QLinearConv",
            node.input,
            node.output,
            domain="com.microsoft",
            channels_last=1,
            group=sample.groups,
            strides=window.strides,
            dilations=window.dilations,
            pads=window.pads,
        )
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, sample.x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, sample.out_shape)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", sample.x)
    binding.bind_output("y")
    return functools.partial(session.run_with_iobinding, binding)


def peak_loops(isa: str, folder: Path) -> dict[str, Callable[[], int]]:
    """Register-only loops that return how many multiply-accumulates they did."""
    if isa not in PEAK_FLAGS:
        return {}
    source, built = Path(__file__).with_name("peak.cpp"), folder / "peak.so"
    compiler = os.environ.get("CXX", "c++")
    flags = ["-O2", "-shared", "-fPIC", *PEAK_FLAGS[isa]]
    subprocess.run([compiler, *flags, source, "-o", built], check=True)
    library, loops = ctypes.CDLL(str(built)), {}
    for width in (32, 16):
        if loop := getattr(library, f"int{width}_sums", None):
            loop.restype, loop.argtypes = ctypes.c_longlong, [ctypes.c_longlong]
            loops[f"int{width} peak"] = functools.partial(loop, 100_000)
    return loops


def best_seconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Rounds go over all calls, so that a spell of noise cannot cover all the tries of one."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            for _ in range(2):
                start = time.perf_counter()
                call()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="models, each followed by its data")
    parser.add_argument("--backend", action="append", default=[], help="also time this backend")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    if len(args.files) % 2:
        parser.error("every model needs a data file")
    backends = [get_backend(name, threads=1) for name in ("native", *args.backend)]
    pairs = zip(args.files[::2], args.files[1::2], strict=True)
    layers = [(model.stem, sample) for model, data in pairs for sample in capture(model, data)]
    entrants = [[*(on_backend(b, s) for b in backends), on_onnxruntime(s)] for _, s in layers]
    with tempfile.TemporaryDirectory() as folder:
        loops = peak_loops(backends[0].isa, Path(folder))
        calls = [call for row in entrants for call in row]
        seconds = best_seconds([*calls, *list(loops.values()) * 5], args.rounds)
        peaks = {
            name: loop() / min(seconds[len(calls) + i :: len(loops)]) / 1e9
            for i, (name, loop) in enumerate(loops.items())
        }
    macs = np.array([sample.macs for _, sample in layers])
    speeds = macs[:, None] / np.reshape(seconds[: len(calls)], (len(layers), -1)) / 1e9

    names = [*(backend.name for backend in backends), "onnxruntime"]
    header = ["model", "M x K x N", "kernel", *(f"{name} GMAC/s" for name in names), "ratio"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    kinds = defaultdict(list)
    for (model, sample), row, speed in zip(layers, entrants, speeds, strict=True):
        cells = [model, sample.shape, row[0].name, *(f"{s:.0f}" for s in speed)]
        print("|", " | ".join(cells), f"| {speed[0] / speed[-1]:.2f} |")
        large = row[0].name.startswith("gemm") and sample.macs >= LARGE_GEMM_MACS
        kinds[("large " if large else "") + row[0].name].append(speed)
    print(f"\nGeometric means in GMAC/s ({', '.join(names)}):")
    for kind, rows in sorted(kinds.items()):
        means = np.exp(np.log(rows).mean(axis=0))
        shares = "".join(f"; {means[0] / peak:.0%} of the {name}" for name, peak in peaks.items())
        print(f"- {kind}, {len(rows)} shapes: {', '.join(f'{m:.0f}' for m in means)}{shares}")
    for name, peak in peaks.items():
        print(f"- {name}: {peak:.0f}")


if __name__ == "__main__":
    main()
