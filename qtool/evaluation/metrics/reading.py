"""What one output means, judged from its shape, its values, the graph and the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qtool.data.dataset import Dataset
from qtool.errors import QtoolError
from qtool.evaluation.layout import Layout, made_by
from qtool.evaluation.metrics.registry import Definition, Need, find, task_of
from qtool.evaluation.metrics.yolo import Head, head_of
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.samples import Sample
from qtool.graph.load import ModelFile
from qtool.graph.query import is_op
from qtool.signature import Array

_SCAN_BATCH = 16
_MOST_CENTRED_CLASSES = 5  # ratings such as -1, 0 and 1

VECTORS = Need("a vector of floats for each sample", lambda reading: reading.layout.channels > 1)
_NUMERIC_LABELS = Need(
    "labels that are numbers",
    lambda reading: all(label.dtype.kind in "biuf" for label in reading.evidence.labels),
)


@dataclass(frozen=True)
class Evidence:
    """What is known before the data is run through."""

    model: ModelFile
    sample: Sample
    """The first sample, with the float model's outputs."""
    labels: list[Array]
    """Of a few samples from all over the data, in twos; empty if it has none."""
    dataset: Dataset

    def has_label(self, value: int) -> bool:
        """Reads on through the data only while it has not found one."""
        if any((label == value).any() for label in self.labels):
            return True
        batches = (batch.labels for batch in self.dataset.batches(_SCAN_BATCH))
        return any(np.any(np.asarray(labels) == value) for labels in batches)


class Reading:
    """One output, read as the answer to some task."""

    layout: Layout
    evidence: Evidence
    task: str | None = None
    names: Sequence[str] = ()
    """The task and its built-in metrics, once they are chosen."""

    def __init__(
        self, evidence: Evidence, layout: Layout, options: EvalOptions, named: Sequence[str]
    ) -> None:
        self.layout, self.evidence, self.options = layout, evidence, options
        self.output = evidence.sample.reference[layout.name]
        self.is_float = self.output.dtype.kind == "f"
        self._rows = layout.all_rows(self.output)
        self._labels = evidence.labels
        self._boxes = any(label.ndim == 2 and label.shape[1] == 5 for label in self._labels)
        asked = options.yolo_head or any(task_of(name) == "detection" for name in named)
        self.head: Head | None = head_of(
            layout.name, evidence.sample, options.yolo_head, bool(asked or self._boxes)
        )
        if self._has_signed_labels():
            self.layout = replace(layout, signed_labels=True)

    def fit(self, named: Sequence[str]) -> tuple[bool, ...]:
        """Greater for an output more likely to be the one that the user means."""
        task, implied = self.inferred()
        asked = any(name in implied or task == task_of(name) for name in named)
        uses_labels = any(metric and metric.needs_labels for metric in map(find, implied))
        return asked, uses_labels, task is not None

    def inferred(self) -> tuple[str | None, list[str]]:
        if self.head:
            return "detection", [*(("map", "map50") if self._boxes else ()), "detection_agreement"]
        if self._predicts_next_token():
            return "language modelling", ["perplexity", "token_accuracy"]
        if self._labels and (found := self._from_labels()):
            return found
        if self._is_embedding():
            return "embedding", ["embedding_cosine", "neighbour_recall"]
        if self.is_float and self.output.ndim == 2 and self.layout.channels > 1:
            return "classification", []
        return None, []

    @property
    def scores_next_token(self) -> bool:
        return "perplexity" in self.names or self.task == "language modelling"

    @property
    def class_names(self) -> Sequence[str] | None:
        signs = ("-1", "1") if self.layout.signed_labels else None
        return self.evidence.dataset.class_names or signs

    def inferences(self) -> list[str]:
        """What was worked out about this output for its metrics, as sentences."""
        layout, tasks, found = self.layout, set(map(task_of, self.names)), []
        if self.head and "detection" in tasks and not self.options.yolo_head:
            found.append(f"Its head is read as YOLO {self.head.kind} (--yolo-head).")
        if "embedding" in tasks and len(self._rows) > 1:
            found.append(f"Its tokens are pooled by {self.options.pooling} (--pooling).")
        if tasks & {"classification", "token classification", "segmentation"}:
            if layout.signed_labels:
                found.append("The label -1 is the first class, and 1 the second.")
            if layout.channels == 1 and self.is_float:
                found.append(f"A value above {layout.threshold:g} chooses the second class.")
        return found

    def _has_signed_labels(self) -> bool:
        """Beside a 0, the label -1 marks what is unlabelled. With no 0 it names a class."""
        is_signed = all(x.dtype.kind in "if" and (np.abs(x) == 1).all() for x in self._labels)
        if not (self._labels and is_signed and self.layout.channels <= 2):
            return False
        return self.evidence.has_label(-1) and not self.evidence.has_label(0)

    def check_first_class(self) -> None:
        last, evidence = self.layout.channels - 1, self.evidence
        fits = 1 < last < _MOST_CENTRED_CLASSES and self._labels and self._labels[0].size == 1
        if fits and not evidence.has_label(last) and evidence.has_label(-1):
            raise QtoolError(
                f"The labels hold -1 and no {last}, and the output {self.layout.name!r} has "
                f"{last + 1} classes. If -1 is the first class, count the labels from 0. If it "
                "means unlabelled, remove those samples. --no-labels ignores all labels."
            )

    def check(self, name: str, metric: Definition) -> None:
        """Refuse a metric that this output and these labels cannot give."""
        needs, rule = [*metric.needs], metric.needs_labels
        if rule(self) if callable(rule) else rule:
            if not self._labels:
                raise QtoolError(
                    f"The metric {name} needs labels, and the data has none. Give labelled data, "
                    "or gate on --min-agreement or --min-sqnr, which need none."
                )
            if self.is_float or not metric.takes_text_labels:
                needs.append(_NUMERIC_LABELS)
        if unmet := next((need for need in needs if not need.is_met(self)), None):
            raise QtoolError(
                f"The metric {name} needs {unmet.what}. It was to read the output "
                f"{self.layout.name!r}, of shape {list(self.output.shape)}. "
                "Check --metric, --metric-output and the labels."
            )

    def _from_labels(self) -> tuple[str, list[str]] | None:
        label, (positions, channels) = self._labels[0], self._rows.shape
        if label.dtype.kind not in "biuf":
            return ("classification", ["top1"]) if self.output.dtype.kind in "OUS" else None
        values = np.concatenate([label.ravel() for label in self._labels]).astype(np.float64)
        whole = bool((values == np.rint(values)).all())
        ranked = ["top1", "top5"] if channels > 5 else ["top1", "f1"] if channels <= 2 else ["top1"]
        if self._is_embedding() and (label.size == 1 or self.layout.tokens):
            pairs = label.size == 1 and self.has_paired_scores() and len(set(values)) > 1
            return (
                ("embedding", ["spearman", "embedding_cosine", "neighbour_recall"])
                if pairs
                else None
            )
        if self.is_multi_label():
            return "classification", ["f1"]
        if channels > 1 and label.size == channels and positions == 1 and set(values) <= {0, 1}:
            return "classification", ranked
        is_binary = self.layout.signed_labels or set(values) <= {0, 1, 255}
        names_classes = whole and (channels > 1 or not self.is_float or is_binary)
        image = self.output.ndim > 2 and positions > 1 and label.ndim > 1 and not self.layout.tokens
        like_output = label.squeeze().shape == self.output.squeeze().shape
        one_each = label.size == positions or (image and not like_output)
        if names_classes and one_each:
            if positions == 1 or self.output.ndim <= 2 - self.layout.tokens:
                return "classification", ranked if self.is_float else ["top1"]
            if image:
                return "segmentation", ["miou"]
            return "token classification", ["token_accuracy", *(["f1"] if channels <= 1024 else [])]
        if self.is_float and label.size == self.output.size:
            return "regression", ["mae", "rmse"]
        if channels > 1 and label.size == 1 and not whole and self.has_paired_scores():
            return "embedding", ["spearman", "embedding_cosine", "neighbour_recall"]
        return None

    def is_multi_label(self) -> bool:
        """Each label marks any number of the classes with a 1."""
        labels, channels = self._labels, self.layout.channels
        marks = all(label.shape == (channels,) and np.isin(label, (0, 1)).all() for label in labels)
        return channels > 1 and marks and any(label.sum() != 1 for label in labels)

    def has_paired_scores(self) -> bool:
        pairs = zip(self._labels[::2], self._labels[1::2], strict=False)
        return all(first.size == 1 and np.array_equal(first, second) for first, second in pairs)

    def _is_embedding(self) -> bool:
        if not self.is_float or self.layout.channels < 2 or self._over_vocabulary():
            return False
        value = next(
            v for v in self.evidence.model.model.graph.outputs if v.name == self.layout.name
        )
        if made_by(value, "LayerNormalization", "LpNormalization"):
            return True
        named = re.search("embed|hidden|feature|pooler", self.layout.name.lower())
        wide = self.layout.tokens and self.layout.channels >= 128
        per_token = any(label.size > 1 for label in self._labels)
        return bool(named and self.output.ndim <= 3) or (wide and not per_token)

    def _over_vocabulary(self) -> bool:
        """Each token's output has one value for each row of the table that the tokens look up."""
        if not self.layout.tokens or self.output.ndim != 3 or "hidden" in self.layout.name:
            return False
        nodes = self.evidence.model.model.graph.all_nodes()
        tables = (node.inputs[0] for node in nodes if is_op(node, "Gather"))
        sizes = [t.const_value.shape for t in tables if t is not None and t.const_value is not None]
        ids = self.evidence.sample.token_ids
        fits = ids is not None and ids.max(initial=0) < self.layout.channels
        return fits and any(len(s) == 2 and s[0] == self.layout.channels != s[1] for s in sizes)

    def _predicts_next_token(self) -> bool:
        sample = self.evidence.sample
        ids, mask, label = sample.token_ids, sample.token_mask, sample.label
        if ids is None or mask is None or not self.layout.tokens or self.output.ndim != 3:
            return False
        if label is not None and label.size == ids.size and label.dtype.kind in "iu":
            label = label.reshape(ids.shape)
            repeats_inputs = ((label == ids) | (label < 0))[mask].all()
            if repeats_inputs and ids.max(initial=0) < self.layout.channels:
                return True
            if not (label[:, :-1] == ids[:, 1:])[mask[:, 1:]].all():
                return False
        # A masked language model repeats its input, and has no perplexity of this kind.
        return self._over_vocabulary() and (self.output.argmax(2) == ids)[mask].mean() < 0.5
