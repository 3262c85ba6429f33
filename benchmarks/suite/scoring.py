"""Scores a model in its own stock runtime, one sample a call, with none of qtool's evaluation."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from recipes import one_by_one
from scipy import special, stats

from qtool.signature import Array, Feeds


def answers(folder: Path, model: Path) -> Array:
    """One row a sample: logits, a mean-pooled embedding, or each next token's log-probability."""
    run, rows = _runner(model), []
    for feeds in one_by_one(folder / "eval.npz"):
        output = run(feeds)[0]
        if folder.name == "minilm":
            output = np.average(output, axis=0, weights=feeds["attention_mask"][0])
        elif folder.name == "distilgpt2":
            following = feeds["input_ids"][0, 1:, None]
            output = np.take_along_axis(special.log_softmax(output[:-1], -1), following, -1)[:, 0]
        rows.append(np.array(output, np.float64))
    return np.array(rows)


def task_metric(folder: Path, rows: Array) -> float:
    if folder.name == "distilgpt2":
        return float(np.exp(-rows.mean()))
    labels = np.load(folder / "eval.npz")["labels"]
    if folder.name == "minilm":
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        similarities = np.einsum("ij,ij->i", unit[0::2], unit[1::2])
        return 100 * float(stats.spearmanr(similarities, labels[0::2]).statistic)
    return 100 * float(np.mean(rows.argmax(1) == labels))


def sqnr_db(expected: Array, actual: Array) -> float:
    return 20 * float(np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected)))


def _runner(model: Path) -> Callable[[Feeds], Array]:
    if model.suffix == ".xml":
        import openvino

        compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda feeds: compiled(feeds)[0]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options)
    return lambda feeds: session.run(None, feeds)[0]
