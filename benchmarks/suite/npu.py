"""Quantize models for Qualcomm's NPU, score them on its simulator, and print docs/npu.md's table.

Each folder holds model.onnx, calib.npz and eval.npz, as build.py writes them.
"""

import argparse
import logging
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed
from recipes import one_by_one

import qtool
from qtool.report.schema import Report

SCORED_SAMPLES, PEER_CALIBRATION_SAMPLES = 8, 32
PEER_TYPES = quantization.QuantType.QUInt8, quantization.QuantType.QUInt16


def with_onnxruntime(folder: Path, path: Path, activations: quantization.QuantType) -> None:
    calls = list(islice(one_by_one(folder / "calib.npz"), PEER_CALIBRATION_SAMPLES))
    model, feeds = onnx.load(folder / "model.onnx"), iter(calls)
    for name, values in calls[0].items():
        make_input_shape_fixed(model.graph, name, values.shape)
    onnx.save(model, path)
    config = get_qnn_qdq_config(
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        activation_type=activations,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
    )
    quantization.quantize(path, path, config)


def scored(folder: Path, path: Path) -> Report:
    arrays = np.load(folder / "eval.npz")
    data = {name: arrays[name][:SCORED_SAMPLES] for name in arrays if name != "labels"}
    return qtool.evaluate(folder / "model.onnx", path, data, engine="qnn", batch_size=1)


def row(folder: Path, path: Path, with_peer: bool) -> list[str]:
    cells = [folder.name]
    for activations in PEER_TYPES if with_peer else ():
        with_onnxruntime(folder, path, activations)
        try:
            cells.append(f"{scored(folder, path).lowest_sqnr_db:.1f}")
        except qtool.QtoolError:
            cells.append("does not load")
    calibration = qtool.calibrate(folder / "model.onnx", folder / "calib.npz")
    for bits in ("8", "16", "auto"):
        options = {"calibration": calibration, "target": "qnn", "activation_bits": bits}
        qtool.quantize(folder / "model.onnx", path, **options)
        report = scored(folder, path)
        cells.append(f"{report.lowest_sqnr_db:.1f}")
    assert report.npu is not None
    return [*cells, f"{report.npu.eight_bit_fraction:.0%}", str(len(report.npu.fallbacks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--no-peer", action="store_true", help="leave out ONNX Runtime's recipe")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    peers = [] if arguments.no_peer else ["Peer, 8", "Peer, 16"]
    print("|", " | ".join(["Model", *peers, "8", "16", "auto", "In 8 bits", "Fallbacks"]), "|")
    for folder in arguments.folders:
        with TemporaryDirectory() as scratch:
            cells = row(folder, Path(scratch, "npu.onnx"), not arguments.no_peer)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
