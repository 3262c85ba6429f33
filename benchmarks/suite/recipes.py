"""Ways to quantize a suite model. Each takes its folder and the path to write."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

import qtool
from qtool.signature import Feeds

TRANSFORMERS = ("vit", "distilbert", "minilm", "distilgpt2")


def one_by_one(path: Path) -> Iterator[Feeds]:
    with np.load(path) as archive:
        arrays = {name: archive[name] for name in archive if name != "labels"}
    for rows in zip(*arrays.values(), strict=True):
        yield {name: row[None] for name, row in zip(arrays, rows, strict=True)}


def with_qtool(folder: Path, path: Path, effort: str) -> None:
    qtool.quantize(folder / "model.onnx", path, data=folder / "calib.npz", effort=effort)


def with_onnxruntime(folder: Path, path: Path, *, dynamic: bool, seven_bits: bool) -> None:
    from onnxruntime import quantization

    prepared = path.with_suffix(".prepared")
    quantization.quant_pre_process(folder / "model.onnx", prepared, skip_symbolic_shape=True)
    model = onnx.load(prepared)
    prepared.unlink()
    if min(entry.version for entry in model.opset_import if entry.domain == "") < 13:
        model = onnx.version_converter.convert_version(model, 13)
    settings = {"per_channel": True, "reduce_range": seven_bits}
    if dynamic:
        quantization.quantize_dynamic(model, path, ["MatMul", "Gather"], **settings)
    else:
        reader = SimpleNamespace(get_next=partial(next, one_by_one(folder / "calib.npz"), None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, reader, activation_type=unsigned, **settings)


def with_nncf(folder: Path, path: Path) -> None:
    import nncf
    import openvino

    samples = list(one_by_one(folder / "calib.npz"))
    settings = {"model_type": nncf.ModelType.TRANSFORMER} if folder.name in TRANSFORMERS else {}
    model = openvino.Core().read_model(folder / "model.onnx")
    model = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), **settings)
    openvino.save_model(model, path.with_suffix(".xml"), compress_to_fp16=False)


def recipes_for(name: str) -> dict[str, Callable[[Path, Path], None]]:
    """ONNX Runtime advises static ranges for convolutional networks, dynamic ones for the rest."""
    onnxruntime = partial(with_onnxruntime, dynamic=name in TRANSFORMERS)
    return {
        "ort": partial(onnxruntime, seven_bits=False),
        "ort_7bit": partial(onnxruntime, seven_bits=True),
        "nncf": with_nncf,
        "qtool": partial(with_qtool, effort="default"),
        "qtool_high": partial(with_qtool, effort="high"),
    }
