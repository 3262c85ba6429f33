"""The task and the metrics that an output implies, where the user names none."""

from collections.abc import Sequence

import numpy as np

from qtool.data.texts.outputs import SENTENCE_EMBEDDING
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import find, task_of


def fit(reading: Reading, named: Sequence[str]) -> tuple[bool, ...]:
    """Greater for an output more likely to be the one that the user means."""
    task, implied = implied_by(reading)
    asked = any(name in implied or task == task_of(name) for name in named)
    uses_labels = any(metric and metric.needs_labels for metric in map(find, implied))
    is_preferred = (reading.layout.name == SENTENCE_EMBEDDING) != bool(reading.options.pooling)
    return asked, uses_labels, task is not None, bool(reading.head), is_preferred


def implied_by(reading: Reading) -> tuple[str | None, list[str]]:
    if reading.generates == "continuation":
        return "language modelling", ["perplexity", "kl", "token_agreement"]
    if reading.generates:
        return "text generation", [*reading.text_metrics, "words_changed", "kl", "token_agreement"]
    if reading.head:
        return "detection", [
            *(("map", "map50") if reading.has_boxes else ()),
            "detection_agreement",
        ]
    if reading.span_end:
        return "question answering", [*reading.text_metrics, "span_agreement"]
    if reading.writes_text:
        return "speech recognition", [*reading.text_metrics, "words_changed"]
    if found := _as_ranking(reading):
        return found
    if _predicts_next_token(reading):
        return "language modelling", ["perplexity", "token_accuracy"]
    if reading.labels and _fills_in_words(reading):
        return "masked language modelling", ["token_accuracy"]
    if reading.labels and (found := _from_labels(reading)):
        return found
    if reading.is_embedding():
        return "embedding", ["embedding_cosine", "neighbour_recall"]
    if reading.is_float and reading.output.ndim == 2 and reading.layout.channels > 1:
        return "classification", []
    return ("segmentation", ["mask_overlap"]) if reading.layout.is_map else (None, [])


def inferences(reading: Reading) -> list[str]:
    """What was worked out about this output for its metrics, as sentences."""
    layout, tasks, found = reading.layout, set(map(task_of, reading.names)), []
    if reading.head and "detection" in tasks and not reading.options.yolo_head:
        kind = "DETR" if reading.head.kind == "detr" else f"YOLO {reading.head.kind}"
        turned = ", with turned boxes" * reading.head.oriented
        found.append(f"Its head is read as {kind}{turned} (--yolo-head).")
    if "embedding" in tasks and len(reading.rows) > 1:
        stated = ", as its folder says" * bool(
            reading.hints.pooling and not reading.options.pooling
        )
        found.append(
            f"Its tokens are pooled by {' and '.join(reading.pooling)}{stated} (--pooling)."
        )
    if tasks & {"classification", "token classification", "segmentation"} and not reading.span_end:
        if layout.signed_labels:
            found.append("The label -1 is the first class, and 1 the second.")
        if layout.channels == 1 and reading.is_float:
            found.append(f"A value above {layout.threshold:g} chooses the second class.")
    return found


def _as_ranking(reading: Reading) -> tuple[str, list[str]] | None:
    if reading.ranks:
        closeness = "rank_correlation" if reading.gives_score else "embedding_cosine"
        return "ranking", [*(("ndcg", "mrr") if reading.labels else ()), closeness]
    feeds = reading.evidence.sample.feeds
    has_second_text = any("token_type" in name and feed.any() for name, feed in feeds.items())
    if not (reading.gives_score and (reading.hints.holds == "pairs" or has_second_text)):
        return None
    task, names = (reading.labels and _from_labels(reading)) or ("ranking", [])
    if task == "regression":
        task, names = "ranking", ["spearman"]
    return task, [*names, "rank_correlation"]


def _from_labels(reading: Reading) -> tuple[str, list[str]] | None:
    label, (positions, channels) = reading.labels[0], reading.rows.shape
    if reading.layout.class_labels:
        return "classification", ["top1"]
    if label.dtype.kind not in "biuf":
        return ("classification", ["top1"]) if reading.output.dtype.kind in "OUS" else None
    values = np.concatenate([label.ravel() for label in reading.labels]).astype(np.float64)
    whole = bool((values == np.rint(values)).all())
    ranked = ["top1", "top5"] if channels > 5 else ["top1", "f1"] if channels <= 2 else ["top1"]
    if reading.is_embedding() and (label.size == 1 or reading.layout.tokens):
        pairs = label.size == 1 and reading.has_paired_scores() and len(set(values)) > 1
        return (
            ("embedding", ["spearman", "embedding_cosine", "neighbour_recall"]) if pairs else None
        )
    if reading.is_multi_label():
        return "classification", ["f1"]
    if channels > 1 and label.size == channels and positions == 1 and set(values) <= {0, 1}:
        return "classification", ranked
    is_binary = reading.layout.signed_labels or set(values) <= {0, 1, 255}
    names_classes = whole and (channels > 1 or not reading.is_float or is_binary)
    image = (
        reading.output.ndim > 2 and positions > 1 and label.ndim > 1 and not reading.layout.tokens
    )
    like_output = label.squeeze().shape == reading.output.squeeze().shape
    one_each = label.size == positions or (image and not like_output)
    if names_classes and one_each:
        if positions == 1 or reading.output.ndim <= 2 - reading.layout.tokens:
            return "classification", ranked if reading.is_float else ["top1"]
        if image:
            return "segmentation", ["miou", *(["mask_overlap"] if reading.is_float else [])]
        return "token classification", ["token_accuracy", *(["f1"] if channels <= 1024 else [])]
    if reading.is_float and label.size == reading.output.size:
        return "regression", ["mae", "rmse"]
    if channels > 1 and label.size == 1 and not whole and reading.has_paired_scores():
        return "embedding", ["spearman", "embedding_cosine", "neighbour_recall"]
    return None


def _fills_in_words(reading: Reading) -> bool:
    return _has_word_logits(reading) and reading.is_over_vocabulary() and reading.sees_later_tokens


def _has_word_logits(reading: Reading) -> bool:
    ids = reading.evidence.sample.token_ids
    return ids is not None and reading.layout.tokens and reading.output.ndim == 3


def _predicts_next_token(reading: Reading) -> bool:
    sample = reading.evidence.sample
    ids, mask, label = sample.token_ids, sample.token_mask, sample.label
    if ids is None or mask is None or not _has_word_logits(reading):
        return False
    if label is not None and label.size == ids.size and label.dtype.kind in "iu":
        label = label.reshape(ids.shape)
        repeats_inputs = ((label == ids) | (label < 0))[mask].all()
        if repeats_inputs and ids.max(initial=0) < reading.layout.channels:
            return not reading.sees_later_tokens
        if not (label[:, :-1] == ids[:, 1:])[mask[:, 1:]].all():
            return False
    echoes = (reading.output.argmax(2) == ids)[mask].mean() >= 0.5
    return reading.is_over_vocabulary() and not (echoes or reading.sees_later_tokens)
