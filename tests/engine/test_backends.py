"""Whole models give the same bits on every backend."""

from pathlib import Path

import numpy as np
import pytest

import qtool
from tests.kernels.backends import DEVICE, OTHERS, open_backend

SAMPLES = Path(__file__).parents[2] / "sample_models"


@pytest.fixture(scope="module", params=["cnn", "transformer"])
def sample(request, tmp_path_factory):
    folder, path = SAMPLES / request.param, tmp_path_factory.mktemp("model") / "int8.onnx"
    qtool.quantize(folder / "model.onnx", data=folder / "calib.npz", output=path, samples=16)
    images = np.load(folder / "eval.npz")["image"]
    reference = qtool.Session(path, backend="reference")
    calls = [{"image": images[:3]}, {"image": images[3:6]}]
    return path, [(feeds, reference.run(feeds)["logits"]) for feeds in calls]


@pytest.mark.parametrize("backend", ["native", *OTHERS])
def test_a_sample_model_equals_the_reference(sample, backend):
    open_backend(backend)
    path, calls = sample
    session = qtool.Session(path, backend=backend, device=DEVICE if backend == "xla" else None)
    assert session.backend == backend
    for feeds, expected in calls:
        np.testing.assert_array_equal(session.run(feeds)["logits"], expected)
