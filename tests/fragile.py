"""Small models in which one layer cannot bear quantization, and data for them."""

import numpy as np
from onnx.helper import make_node

from qtool.calibration.sensitivity import Sensitivities
from qtool.cluster import passes
from qtool.runtime import OrtSession
from tests.evaluation.kit import save_model

WIDTH, CLASSES = 32, 10
LAYERS = [f"fc{index}" for index in range(5)]


def samples(count, seed=1):
    return {"x": np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)}


def labelled(model, count, seed=2):
    """With the float model's own answers."""
    feeds = samples(count, seed)
    return feeds | {"labels": OrtSession(model).run(feeds)["y"].argmax(1)}


def perceptron(path, fault=None, *, seed=0, names=LAYERS):
    """The fault is in fc2. No scale for a channel repairs either kind.

    "weights": it reads each of its inputs twice, with huge weights of opposite sign on top.
    "activations": all its inputs carry a large common signal, which its weights cancel exactly.
    """
    rng, nodes, weights, value = np.random.default_rng(seed), [], {}, "x"
    for index, name in enumerate(names):
        outputs = CLASSES if name == names[-1] else WIDTH
        weight = rng.standard_normal((WIDTH, outputs)) / np.sqrt(WIDTH)
        if index == 2 and fault == "weights":
            nodes.append(make_node("Concat", [value, value], ["twice"], axis=1))
            huge = 20 * rng.standard_normal(weight.shape)
            value, weight = "twice", np.concatenate([weight + huge, -huge])
        if index == 2 and fault == "activations":
            weights["gain"] = np.float32(1000)
            nodes += [
                make_node("ReduceMean", ["x"], ["mean"], axes=[1]),
                make_node("Mul", ["mean", "gain"], ["common"]),
                make_node("Add", [value, "common"], ["swamped"]),
            ]
            signs = np.repeat([1.0, -1.0], WIDTH // 2) / np.sqrt(WIDTH)
            value, weight = "swamped", np.stack([rng.permutation(signs) for _ in range(WIDTH)], 1)
        weights[f"{name}.w"] = weight.astype(np.float32)
        weights[f"{name}.b"] = 0.05 * rng.standard_normal(outputs, np.float32)
        result = "y" if name == names[-1] else f"{name}.out"
        nodes.append(make_node("Gemm", [value, f"{name}.w", f"{name}.b"], [result], name))
        if result != "y":
            value = f"{name}.tanh"
            nodes.append(make_node("Tanh", [result], [value]))
    return save_model(path, nodes, samples(1), {"y": np.zeros((1, CLASSES), np.float32)}, weights)


def miss_the_fault(monkeypatch):
    """Calibration measures no sensitivities, so that only a check can find the fragile layer."""
    monkeypatch.setattr(passes, "measure_sensitivities", lambda *_, **__: Sensitivities())


def treatments(report):
    return {layer.name: layer.treatment for layer in report.quantization.layers}
