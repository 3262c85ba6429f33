"""Models whose outputs a test dictates."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qtool.data.sources import open_dataset
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.options import EvalOptions, Gates
from qtool.graph.load import load_model


def save_model(path, nodes, inputs, outputs, weights=None, metadata=None):
    """`inputs` and `outputs` map names to example arrays. Axis 0 is open."""

    def info(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, ["batch", *array.shape[1:]])

    graph = helper.make_graph(
        nodes,
        "test",
        [info(*item) for item in inputs.items()],
        [info(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(w), name) for name, w in (weights or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


class Echo:
    """A float model that returns `before`, and a runner that returns `after`."""

    def __init__(self, folder, before, after, labels=None, *, output="out", feeds=None):
        before, after = (
            a.astype(np.float32) if a.dtype.kind == "f" else a
            for a in map(np.asarray, (before, after))
        )
        self.output, self.data = output, {**(feeds or {}), "before": before, "after": after}
        self.float_path, self.other_path = (
            save_model(
                folder / f"{source}.onnx",
                [helper.make_node("Identity", [source], [output])],
                self.data,
                {output: before},
            )
            for source in ("before", "after")
        )
        if labels is not None:
            self.data["labels"] = labels

    def run(self, feeds):
        return {self.output: feeds["after"]}

    def comparison(self, gates=None, keep=False, **options):
        model = load_model(self.float_path)
        dataset = open_dataset(self.data, model.inputs, outputs=model.outputs)
        options, gates = EvalOptions(**options), Gates(**gates or {})
        return Comparison(model, dataset, options, gates, keep_float_outputs=keep)

    def scores(self, **options):
        return score(self.comparison(**options), self.run)


def score(comparison, run, **how):
    return comparison.tally({"echo": run}, **how).scores(comparison.gates.level)["echo"]


def noisy(values, scale, seed=1):
    return values + scale * np.random.default_rng(seed).standard_normal(values.shape)


def classifier(folder, samples=200, classes=10, noise=0.5):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=samples)
    logits = rng.standard_normal((samples, classes)) + 2 * np.eye(classes)[labels]
    return Echo(folder, logits, noisy(logits, noise), labels)


def with_flips(folder, samples, broke, fixed=0):
    """Two classes. A tenth of the float answers are wrong; exactly `broke` and `fixed` change."""
    labels = np.arange(samples) % 2
    before = np.where(np.arange(samples) < samples // 10, 1 - labels, labels)
    after = before.copy()
    after[:fixed] ^= 1
    after[samples - broke :] ^= 1
    return Echo(folder, 10 + np.eye(2)[before], 10 + np.eye(2)[after], labels)


def text_feeds(lengths, width, vocabulary=50):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(2).integers(1, vocabulary, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask}


def yolo_head(objects, classes=3, anchors=24):
    """[images, 4 + classes, anchors] from rows of (class, x1, y1, x2, y2, score) for each image."""
    head = np.zeros((len(objects), 4 + classes, anchors), np.float32)
    head[:, :4] = 8
    for image, rows in enumerate(objects):
        for anchor, (kind, x1, y1, x2, y2, score) in enumerate(rows):
            head[image, :4, anchor] = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            head[image, 4 + int(kind), anchor] = score
    return head


def detector(folder, before, after, labels=None):
    images = {"images": np.zeros((len(before), 3, 32, 32), np.float32)}
    return Echo(folder, before, after, labels, feeds=images)
