"""Small models from ONNX's text syntax, and the oracle to compare the engine with."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from qtool import Session
from qtool.graph.load import ModelFile

SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"


def parse(text, opset=17, **constants):
    """Python floats become float32 constants, and Python ints int64 ones."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def open_session(model, **options):
    path = Path("model.onnx")
    return Session(ModelFile(path, ir.serde.deserialize_model(model), (path,)), **options)


def oracle(model, feeds, *, fused=False):
    """ONNX Runtime without saturation; unless `fused`, one operator at a time, as written."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not fused:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def kernels_of(session, feeds):
    return [timing.kernel for timing in session.profile(feeds)]


def compare(model, feeds, *, steps=None, atol=1e-4, fused=False):
    """Check every output against the oracle, and give the session.

    `steps` is the number of kernel calls that the model must come to, with no island among them.
    """
    session = open_session(model)
    actual = session.run(feeds)
    for name, expected in oracle(model, feeds, fused=fused).items():
        assert (actual[name].dtype, actual[name].shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual[name].astype(float), expected, rtol=1e-5, atol=atol)
    if steps is not None:
        kernels = kernels_of(open_session(model), feeds)
        assert "onnxruntime" not in kernels
        assert len(kernels) == steps, kernels
    return session


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def weights(*shape, seed=0):
    """Within ±64, which ONNX Runtime multiplies exactly on any CPU."""
    return codes(*shape, dtype=np.int8, seed=seed) // 2


def scales(count):
    return np.linspace(0.002, 0.004, count, dtype=np.float32)


def sqnr_db(expected, actual):
    noise = np.square(expected.astype(float) - actual).sum()
    return 10 * np.log10(np.square(expected.astype(float)).sum() / max(noise, 1e-30))
