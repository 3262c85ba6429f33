"""What ten times the samples cost in `calibrate` and `eval`, read from one large .npz.

    python benchmarks/large_data.py [--samples 100] [--compressed] [--metric NAME]...

Fails over 1.15 times the peak memory or 11 times the time.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from footprint import measure

MAX_MEMORY_RATIO, MAX_TIME_RATIO = 1.15, 11
CLASSES, SIDE = 100, 128

_MODEL = f"""
<ir_version: 8, opset_import: ["": 17]>
small (float[N,3,{SIDE},{SIDE}] image) => (float[N,{CLASSES}] logits) {{
    a = Conv <strides = [2,2]> (image, first)
    b = Relu (a)
    c = Conv <strides = [2,2]> (b, second)
    d = GlobalMaxPool (c)
    e = Flatten (d)
    logits = MatMul (e, last)
}}"""
_WEIGHTS = {"first": (16, 3, 3, 3), "second": (32, 16, 3, 3), "last": (32, CLASSES)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=100, help="in the smaller run")
    parser.add_argument("--compressed", action="store_true")
    parser.add_argument("--metric", action="append", default=[], help="for eval")
    given, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        model, int8, few, many, calibration = (
            Path(name, file) for file in ("model.onnx", "int8.onnx", "few.npz", "many.npz", "calib")
        )
        proto = onnx.parser.parse_model(_MODEL)
        for key, shape in _WEIGHTS.items():
            weight = random.normal(0, 0.1, shape).astype(np.float32)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, key))
        onnx.save(proto, model)
        for path, count in ((few, given.samples), (many, 10 * given.samples)):
            (np.savez_compressed if given.compressed else np.savez)(
                path,
                image=random.random((count, 3, SIDE, SIDE), np.float32),
                labels=random.integers(0, CLASSES, count),
            )
        measure("quantize", model, "--data", few, "-o", int8)
        print(f"{given.samples} and {10 * given.samples} samples, {many.stat().st_size >> 20} MiB")
        passed, metrics = True, [f"--metric={metric}" for metric in given.metric]
        for command in (("calibrate", model, "-o", calibration), ("eval", model, int8, *metrics)):
            small, large = (measure(*command, "--data", data) for data in (few, many))
            time, memory = (after / before for before, after in zip(small, large, strict=True))
            print(
                f"{command[0]:10} time {small.seconds:.2f} to {large.seconds:.2f} s ({time:.2f}x), "
                f"peak {small.peak_bytes >> 20} to {large.peak_bytes >> 20} MiB ({memory:.3f}x)"
            )
            passed &= memory <= MAX_MEMORY_RATIO and time <= MAX_TIME_RATIO
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
