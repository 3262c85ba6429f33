"""Quantize models for Qualcomm's NPU, score them on its simulator, and print docs/npu.md's table.

Each folder holds model.onnx, calib.npz and eval.npz, as build.py writes them.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import qtool

SCORED_SAMPLES = 8


def row(folder: Path, path: Path) -> list[str]:
    model, arrays, cells = folder / "model.onnx", np.load(folder / "eval.npz"), [folder.name]
    data = {name: arrays[name][:SCORED_SAMPLES] for name in arrays if name != "labels"}
    calibration = qtool.calibrate(model, folder / "calib.npz")
    for bits in ("8", "16", "auto"):
        qtool.quantize(model, path, calibration=calibration, target="qnn", activation_bits=bits)
        report = qtool.evaluate(model, path, data, engine="qnn", batch_size=1)
        cells.append(f"{report.lowest_sqnr_db:.1f}")
    assert report.npu is not None
    return [*cells, f"{report.npu.eight_bit_fraction:.0%}", str(len(report.npu.fallbacks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    print("| Model | 8 | 16 | auto | Values in 8 bits | Fallbacks |")
    for folder in folders:
        with TemporaryDirectory() as scratch:
            print("|", " | ".join(row(folder, Path(scratch, "npu.onnx"))), "|", flush=True)


if __name__ == "__main__":
    main()
