"""Take a generated model with external data through every command, and report peak memory.

    python benchmarks/large_model.py [--gigabytes 3] [--transposed] [--weights int4] [--folder DIR]

Fails if `calibrate` or `quantize` peaks at 1.5 times the model's size, or if the result is far
from the float model in stock ONNX Runtime.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from footprint import measure
from onnx import TensorProto, helper

MAX_RATIO = 1.5
MIN_SQNR_DB = {"int8": 20, "int4": 10}
WIDTH, HIDDEN, VOCABULARY, TOKENS, SAMPLES = 2048, 8192, 32000, 8, 4


def write_model(path: Path, size: float, transposed: bool) -> int:
    """An embedding table and residual feed-forward blocks. Returns the weights' bytes."""
    random, graph = np.random.default_rng(0), onnx.GraphProto(name="large")
    data = path.with_name("weights.data")

    def node(op_type: str, *inputs: str) -> str:
        name = f"{op_type}_{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, [f"{name}_out"], name))
        return f"{name}_out"

    def weight(*shape: int, mean: float = 0, spread: float = 1) -> str:
        values = random.random(shape, np.float32)
        values *= 2 * spread
        values += mean - spread
        tensor = graph.initializer.add(
            name=f"weight_{len(graph.initializer)}", dims=shape, data_type=TensorProto.FLOAT
        )
        tensor.data_location = TensorProto.EXTERNAL
        with data.open("ab") as file:
            place = {"location": data.name, "offset": file.tell(), "length": values.nbytes}
            values.tofile(file)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor.name

    def linear(x: str, inputs: int, outputs: int) -> str:
        shape = (outputs, inputs) if transposed else (inputs, outputs)
        matrix = weight(*shape, spread=inputs**-0.5)
        product = node("MatMul", x, node("Transpose", matrix) if transposed else matrix)
        return node("Add", product, weight(outputs, spread=0.1))

    x = node("Gather", weight(VOCABULARY, WIDTH), "input_ids")
    for _ in range(math.ceil((size - 4 * VOCABULARY * WIDTH) / (8 * WIDTH * HIDDEN))):
        normal = node("LayerNormalization", x, weight(WIDTH, mean=1), weight(WIDTH))
        x = node("Add", x, linear(node("Gelu", linear(normal, WIDTH, HIDDEN)), HIDDEN, WIDTH))
    shape = ["batch", TOKENS]
    graph.input.append(helper.make_tensor_value_info("input_ids", TensorProto.INT64, shape))
    graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, [*shape, WIDTH]))
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return data.stat().st_size


def sqnr_in_onnxruntime(model: Path, quantized: Path, ids: np.ndarray) -> float:
    expected, found = (
        onnxruntime.InferenceSession(path).run(None, {"input_ids": ids})[0]
        for path in (model, quantized)
    )
    return float(10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--transposed", action="store_true", help="weights behind Transpose nodes")
    parser.add_argument("--weights", choices=MIN_SQNR_DB, default="int8")
    parser.add_argument("--folder", help="where the files go meanwhile")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as name:
        model, int8, data, calibration, merged, outputs = (
            Path(name, file)
            for file in ("model.onnx", "int8.onnx", "data.npz", "calib", "merged", "out.npz")
        )
        size = write_model(model, given.gigabytes * 1e9, given.transposed)
        ids = np.random.default_rng(1).integers(0, VOCABULARY, (SAMPLES, TOKENS))
        np.savez(data, input_ids=ids)
        print(f"Model: {size / 1e9:.2f} GB")
        passed = True
        for command in (
            ("calibrate", model, "--data", data, "--weights", given.weights, "-o", calibration),
            ("merge", calibration, "-o", merged),
            ("quantize", model, "--data", data, "--weights", given.weights, "-o", int8),
            ("eval", model, int8, "--data", data),
            ("run", int8, "--data", data, "-o", outputs),
            ("inspect", model),
            ("inspect", int8),
            ("bench", int8, "--runtime", "qtool", "--runtime", "onnxruntime"),
        ):
            peak = measure(*command).peak_bytes
            label = f"{command[0]} {command[1].name}"
            print(f"{label:22}{peak / 1e9:6.2f} GB  {peak / size:.2f} of the model", flush=True)
            passed &= command[0] not in ("calibrate", "quantize") or peak < MAX_RATIO * size
        sqnr = sqnr_in_onnxruntime(model, int8, ids)
        print(f"In ONNX Runtime: {sqnr:.1f} dB")
    return int(not (passed and sqnr > MIN_SQNR_DB[given.weights]))


if __name__ == "__main__":
    sys.exit(main())
