"""What one output means, judged from its shape, its values, the graph and the labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qtool.data.masks import sees_later_tokens
from qtool.data.stated import Ultralytics
from qtool.errors import QtoolError
from qtool.evaluation.layout import Layout, made_by
from qtool.evaluation.metrics.evidence import Evidence
from qtool.evaluation.metrics.registry import Definition, Need, task_of
from qtool.evaluation.metrics.yolo import Head, head_of, may_be_head
from qtool.evaluation.options import EvalOptions
from qtool.graph.class_labels import class_labels
from qtool.graph.query import is_op

_MOST_CENTRED_CLASSES = 5  # ratings such as -1, 0 and 1

VECTORS = Need("a vector of floats for each sample", lambda reading: reading.layout.channels > 1)
_NUMERIC_LABELS = Need(
    "labels that are numbers",
    lambda reading: all(label.dtype.kind in "biuf" for label in reading.evidence.labels),
)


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
        self.rows = layout.all_rows(self.output)
        self.labels = evidence.labels
        self.has_boxes = any(label.ndim == 2 and label.shape[1] == 5 for label in self.labels)
        self.hints, self.generates = evidence.dataset.hints, evidence.model.generates
        self.head = self._find_head(named)
        own_labels = () if self.is_float else class_labels(evidence.model.model)
        if own_labels and own_labels == evidence.dataset.class_names:
            self.layout = replace(layout, class_labels=own_labels)
        if self._has_signed_labels():
            self.layout = replace(self.layout, signed_labels=True)

    @cached_property
    def span_end(self) -> str | None:
        """If this output scores the start of an answer, the name of the one that scores its end."""
        sample, name = self.evidence.sample, self.layout.name
        fits = sample.token_mask is not None and sample.token_mask.shape == self.output.shape
        ends = [
            n
            for n, x in sample.reference.items()
            if "end" in n.lower() and x.shape == self.output.shape
        ]
        return ends[0] if fits and ends and self.is_float and "start" in name.lower() else None

    @property
    def writes_text(self) -> bool:
        """Whether it generates text, or scores the alphabet at each step of a clip."""
        alphabet = self.hints.alphabet
        return bool(
            self.generates or (alphabet and self.output.shape[2:] == (len(alphabet.pieces),))
        )

    @property
    def gives_score(self) -> bool:
        """One number a sample, or two classes whose second means "relevant"."""
        most = 2 if self.hints.holds == "rankings" else 1
        return self.is_float and 0 < self.output.size <= most

    @property
    def ranks(self) -> bool:
        return self.hints.holds == "rankings" and (self.gives_score or self.is_embedding())

    @property
    def pooling(self) -> tuple[str, ...]:
        given = self.options.pooling
        return (given,) if given else self.hints.pooling or ("mean",)

    @cached_property
    def sees_later_tokens(self) -> bool:
        sample = self.evidence.sample
        if self.generates:
            return False
        ids = next(name for name, feed in sample.feeds.items() if feed is sample.token_ids)
        feeds = next(self.evidence.dataset.subset([0]).batches(1)).feeds
        return sees_later_tokens(self.evidence.run, feeds, ids, self.layout.name)

    @property
    def scores_next_token(self) -> bool:
        is_implied = self.task == "language modelling" and self.generates != "answer"
        return "perplexity" in self.names or is_implied

    @property
    def class_names(self) -> Sequence[str] | None:
        signs = ("-1", "1") if self.layout.signed_labels else None
        own = self.hints.model_classes or ()
        count = self.head.classes or len(own) if self.head else max(self.layout.channels, 2)
        fitting = own if self.is_float and len(own) == count else None
        return self.evidence.dataset.class_names or signs or fitting

    def _find_head(self, named: Sequence[str]) -> Head | None:
        evidence, name, kind = self.evidence, self.layout.name, self.options.yolo_head
        if not may_be_head(name, evidence.sample):
            return None
        asked = kind or any(task_of(metric) == "detection" for metric in named)
        stated = Ultralytics.of(evidence.model.model.metadata_props)
        return head_of(
            name, evidence.telling_sample(name), kind, stated, bool(asked or self.has_boxes)
        )

    @property
    def text_metrics(self) -> tuple[str, ...]:
        """Those that compare this output with labels that are sentences."""
        if not (self.labels and self.labels[0].dtype.kind == "U"):
            return ()
        if self.span_end:
            return "f1", "exact_match"
        return ("wer", "cer") if self.writes_text else ()

    def _has_signed_labels(self) -> bool:
        """Beside a 0, the label -1 marks what is unlabelled. With no 0 it names a class."""
        is_signed = all(x.dtype.kind in "if" and (np.abs(x) == 1).all() for x in self.labels)
        if not (self.labels and is_signed and self.layout.channels <= 2):
            return False
        return self.evidence.has_label(-1) and not self.evidence.has_label(0)

    def check_first_class(self) -> None:
        last, evidence = self.layout.channels - 1, self.evidence
        fits = 1 < last < _MOST_CENTRED_CLASSES and self.labels and self.labels[0].size == 1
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
            if not self.labels:
                raise QtoolError(
                    f"The metric {name} needs labels, and the data has none. Give labelled data, "
                    "or gate on --min-agreement or --min-sqnr, which need none."
                )
            if name not in self.text_metrics and (self.is_float or not metric.takes_text_labels):
                needs.append(_NUMERIC_LABELS)
        if unmet := next((need for need in needs if not need.is_met(self)), None):
            raise QtoolError(
                f"The metric {name} needs {unmet.what}. It was to read the output "
                f"{self.layout.name!r}, of shape {list(self.output.shape)}. "
                "Check --metric, --metric-output and the labels."
            )

    def is_multi_label(self) -> bool:
        """Each label marks any number of the classes with a 1."""
        labels, channels = self.labels, self.layout.channels
        marks = all(label.shape == (channels,) and np.isin(label, (0, 1)).all() for label in labels)
        return channels > 1 and marks and any(label.sum() != 1 for label in labels)

    def has_paired_scores(self) -> bool:
        pairs = zip(self.labels[::2], self.labels[1::2], strict=False)
        return all(first.size == 1 and np.array_equal(first, second) for first, second in pairs)

    def is_embedding(self) -> bool:
        if not self.is_float or self.layout.channels < 2 or self.is_over_vocabulary():
            return False
        value = next(
            v for v in self.evidence.model.model.graph.outputs if v.name == self.layout.name
        )
        if made_by(value, "LayerNormalization", "LpNormalization"):
            return True
        named = re.search("embed|hidden|feature|pooler", self.layout.name.lower())
        wide = self.layout.tokens and self.layout.channels >= 128
        per_token = any(label.size > 1 for label in self.labels)
        return bool(named and self.output.ndim <= 3) or (wide and not per_token)

    def is_over_vocabulary(self) -> bool:
        """Each token's output has one value for each row of the table that the tokens look up."""
        if not self.layout.tokens or self.output.ndim != 3 or "hidden" in self.layout.name:
            return False
        nodes = self.evidence.model.model.graph.all_nodes()
        tables = (node.inputs[0] for node in nodes if is_op(node, "Gather"))
        sizes = [t.const_value.shape for t in tables if t is not None and t.const_value is not None]
        ids = self.evidence.sample.token_ids
        fits = ids is not None and ids.max(initial=0) < self.layout.channels
        return fits and any(len(s) == 2 and s[0] == self.layout.channels != s[1] for s in sizes)
