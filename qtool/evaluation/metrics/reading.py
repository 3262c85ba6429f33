"""What one output means, judged from its shape, its values, the graph and the labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qtool.data.masks import sees_later_tokens
from qtool.data.stated import Ultralytics
from qtool.data.texts.outputs import SENTENCE_EMBEDDING
from qtool.errors import QtoolError
from qtool.evaluation.layout import Layout, made_by
from qtool.evaluation.metrics.evidence import Evidence
from qtool.evaluation.metrics.registry import Definition, Need, find, task_of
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
        self._rows = layout.all_rows(self.output)
        self._labels = evidence.labels
        self._boxes = any(label.ndim == 2 and label.shape[1] == 5 for label in self._labels)
        self.hints = evidence.dataset.hints
        self.head = self._find_head(named)
        own_labels = () if self.is_float else class_labels(evidence.model.model)
        if own_labels and own_labels == evidence.dataset.class_names:
            self.layout = replace(layout, class_labels=own_labels)
        if self._has_signed_labels():
            self.layout = replace(self.layout, signed_labels=True)

    def fit(self, named: Sequence[str]) -> tuple[bool, ...]:
        """Greater for an output more likely to be the one that the user means."""
        task, implied = self.inferred()
        asked = any(name in implied or task == task_of(name) for name in named)
        uses_labels = any(metric and metric.needs_labels for metric in map(find, implied))
        is_preferred = (self.layout.name == SENTENCE_EMBEDDING) != bool(self.options.pooling)
        return asked, uses_labels, task is not None, bool(self.head), is_preferred

    def inferred(self) -> tuple[str | None, list[str]]:
        if self.head:
            return "detection", [*(("map", "map50") if self._boxes else ()), "detection_agreement"]
        if self.span_end:
            return "question answering", [*self._text_metrics, "span_agreement"]
        if self.writes_text:
            return "speech recognition", [*self._text_metrics, "words_changed"]
        if found := self._as_ranking():
            return found
        if self._predicts_next_token():
            return "language modelling", ["perplexity", "token_accuracy"]
        if self._labels and self._fills_in_words():
            return "masked language modelling", ["token_accuracy"]
        if self._labels and (found := self._from_labels()):
            return found
        if self._is_embedding():
            return "embedding", ["embedding_cosine", "neighbour_recall"]
        if self.is_float and self.output.ndim == 2 and self.layout.channels > 1:
            return "classification", []
        return ("segmentation", ["mask_overlap"]) if self.layout.is_map else (None, [])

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
        """Whether it scores the alphabet at each step of a clip."""
        alphabet = self.hints.alphabet
        return bool(alphabet and self.output.shape[2:] == (len(alphabet.pieces),))

    @property
    def gives_score(self) -> bool:
        """One number a sample, or two classes whose second means "relevant"."""
        most = 2 if self.hints.holds == "rankings" else 1
        return self.is_float and 0 < self.output.size <= most

    @property
    def ranks(self) -> bool:
        return self.hints.holds == "rankings" and (self.gives_score or self._is_embedding())

    @property
    def pooling(self) -> tuple[str, ...]:
        given = self.options.pooling
        return (given,) if given else self.hints.pooling or ("mean",)

    @cached_property
    def sees_later_tokens(self) -> bool:
        sample = self.evidence.sample
        ids = next(name for name, feed in sample.feeds.items() if feed is sample.token_ids)
        feeds = next(self.evidence.dataset.subset([0]).batches(1)).feeds
        return sees_later_tokens(self.evidence.run, feeds, ids, self.layout.name)

    @property
    def scores_next_token(self) -> bool:
        return "perplexity" in self.names or self.task == "language modelling"

    @property
    def class_names(self) -> Sequence[str] | None:
        signs = ("-1", "1") if self.layout.signed_labels else None
        own = self.hints.model_classes or ()
        count = self.head.classes or len(own) if self.head else max(self.layout.channels, 2)
        fitting = own if self.is_float and len(own) == count else None
        return self.evidence.dataset.class_names or signs or fitting

    def inferences(self) -> list[str]:
        """What was worked out about this output for its metrics, as sentences."""
        layout, tasks, found = self.layout, set(map(task_of, self.names)), []
        if self.head and "detection" in tasks and not self.options.yolo_head:
            kind = "DETR" if self.head.kind == "detr" else f"YOLO {self.head.kind}"
            turned = ", with turned boxes" * self.head.oriented
            found.append(f"Its head is read as {kind}{turned} (--yolo-head).")
        if "embedding" in tasks and len(self._rows) > 1:
            stated = ", as its folder says" * bool(self.hints.pooling and not self.options.pooling)
            found.append(
                f"Its tokens are pooled by {' and '.join(self.pooling)}{stated} (--pooling)."
            )
        if tasks & {"classification", "token classification", "segmentation"} and not self.span_end:
            if layout.signed_labels:
                found.append("The label -1 is the first class, and 1 the second.")
            if layout.channels == 1 and self.is_float:
                found.append(f"A value above {layout.threshold:g} chooses the second class.")
        return found

    def _find_head(self, named: Sequence[str]) -> Head | None:
        evidence, name, kind = self.evidence, self.layout.name, self.options.yolo_head
        if not may_be_head(name, evidence.sample):
            return None
        asked = kind or any(task_of(metric) == "detection" for metric in named)
        stated = Ultralytics.of(evidence.model.model.metadata_props)
        return head_of(
            name, evidence.telling_sample(name), kind, stated, bool(asked or self._boxes)
        )

    @property
    def _text_metrics(self) -> tuple[str, ...]:
        """Those that compare this output with labels that are sentences."""
        if not (self._labels and self._labels[0].dtype.kind == "U"):
            return ()
        if self.span_end:
            return "f1", "exact_match"
        return ("wer", "cer") if self.writes_text else ()

    def _as_ranking(self) -> tuple[str, list[str]] | None:
        if self.ranks:
            closeness = "rank_correlation" if self.gives_score else "embedding_cosine"
            return "ranking", [*(("ndcg", "mrr") if self._labels else ()), closeness]
        feeds = self.evidence.sample.feeds
        has_second_text = any("token_type" in name and feed.any() for name, feed in feeds.items())
        if not (self.gives_score and (self.hints.holds == "pairs" or has_second_text)):
            return None
        task, names = (self._labels and self._from_labels()) or ("ranking", [])
        if task == "regression":
            task, names = "ranking", ["spearman"]
        return task, [*names, "rank_correlation"]

    def _fills_in_words(self) -> bool:
        return self._has_word_logits and self._over_vocabulary() and self.sees_later_tokens

    @property
    def _has_word_logits(self) -> bool:
        ids = self.evidence.sample.token_ids
        return ids is not None and self.layout.tokens and self.output.ndim == 3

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
            if name not in self._text_metrics and (self.is_float or not metric.takes_text_labels):
                needs.append(_NUMERIC_LABELS)
        if unmet := next((need for need in needs if not need.is_met(self)), None):
            raise QtoolError(
                f"The metric {name} needs {unmet.what}. It was to read the output "
                f"{self.layout.name!r}, of shape {list(self.output.shape)}. "
                "Check --metric, --metric-output and the labels."
            )

    def _from_labels(self) -> tuple[str, list[str]] | None:
        label, (positions, channels) = self._labels[0], self._rows.shape
        if self.layout.class_labels:
            return "classification", ["top1"]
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
                return "segmentation", ["miou", *(["mask_overlap"] if self.is_float else [])]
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
        if ids is None or mask is None or not self._has_word_logits:
            return False
        if label is not None and label.size == ids.size and label.dtype.kind in "iu":
            label = label.reshape(ids.shape)
            repeats_inputs = ((label == ids) | (label < 0))[mask].all()
            if repeats_inputs and ids.max(initial=0) < self.layout.channels:
                return not self.sees_later_tokens
            if not (label[:, :-1] == ids[:, 1:])[mask[:, 1:]].all():
                return False
        echoes = (self.output.argmax(2) == ids)[mask].mean() >= 0.5
        return self._over_vocabulary() and not (echoes or self.sees_later_tokens)
