"""Whole calls of a model: one NumPy file each, or ONNX's `test_data_set_*` folders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from qtool.data import conform
from qtool.data.arrays import checked_labels
from qtool.data.dataset import Batch
from qtool.data.npy import stored_arrays
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.errors import QtoolError, brief
from qtool.signature import Array, TensorSpec, fits

TEST_DATA_INPUT = re.compile(r"(?:(test_data_set_\d+)/)?input_\d+\.pb")


class CallReader(Reader):
    whole_calls = True

    def __init__(
        self, calls: Mapping[str, Sequence[Path]], request: ReadRequest, where: str
    ) -> None:
        """`calls` has each call's name and its files."""
        self.where = where
        self.count = len(calls)
        self.files = tuple(file for files in calls.values() for file in files)
        self._calls = list(calls.items())
        self._request = request

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        inputs = self._request.inputs
        for name, files in (self._calls[index] for index in indices):
            if files[0].suffix == ".pb":
                arrays, where = _test_data(files, inputs), str(files[0].parent)
            else:
                stored, where = stored_arrays(files[0]), str(files[0])
                keys = {*conform.keys_for(inputs, stored, where).values(), "labels"}
                arrays = {key: array.whole() for key, array in stored.items() if key in keys}
            yield whole_call(arrays, self._request, name, where)


def whole_call(arrays: Mapping[str, Array], request: ReadRequest, name: str, where: str) -> Batch:
    keys = conform.keys_for(request.inputs, arrays, where)
    feeds = {input_name: arrays[key] for input_name, key in keys.items()}
    for spec in request.inputs:
        if not fits(shape := feeds[spec.name].shape, spec.shape):
            raise conform.wrong_shape(spec, shape, where, "A whole call must match it exactly.")
    labels = arrays.get("labels") if request.with_labels else None
    if labels is not None:
        labels = checked_labels(labels if labels.shape[:1] == (1,) else labels[None], where)
    return Batch(feeds, (name,), labels, whole_call=True)


def _test_data(files: Sequence[Path], inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Tensors are matched by their own names where those fit, else by position."""
    tensors = [_tensor(file) for file in files]
    if {spec.name for spec in inputs} <= {name for name, _ in tensors}:
        return dict(tensors)
    if len(tensors) != len(inputs):
        raise QtoolError(
            f"{files[0].parent} has {len(tensors)} input files, but the model takes "
            f"{len(inputs)} inputs. Use the test data that came with this model."
        )
    return {spec.name: array for spec, (_, array) in zip(inputs, tensors, strict=True)}


def _tensor(path: Path) -> tuple[str, Array]:
    import onnx

    with _valid_tensor(path):
        proto = onnx.TensorProto.FromString(path.read_bytes())
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise QtoolError(f"{path} keeps its values in another file. Save it with them inside.")
    with _valid_tensor(path):
        values = onnx.numpy_helper.to_array(proto)
    return proto.name, np.array(values)


@contextmanager
def _valid_tensor(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # protobuf and onnx raise many kinds for a damaged file
        raise QtoolError(
            f"{path} is not a valid ONNX tensor ({brief(error, 200)}). Copy it again."
        ) from error
