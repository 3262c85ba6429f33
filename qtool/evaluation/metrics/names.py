"""The built-in metrics' names, and the task that each belongs to."""

import re

TASK_OF = {
    "top1": "classification",
    "top5": "classification",
    "f1": "classification",
    "token_accuracy": "token classification",
    "perplexity": "language modelling",
    "miou": "segmentation",
    "mae": "regression",
    "rmse": "regression",
    "spearman": "embedding",
    "embedding_cosine": "embedding",
    "neighbour_recall": "embedding",
    "map": "detection",
    "map50": "detection",
    "detection_agreement": "detection",
}
LABEL_FREE = ("perplexity", "embedding_cosine", "neighbour_recall", "detection_agreement")

_ALIASES = {"accuracy": "top1", "cosine": "embedding_cosine", "neighbor_recall": "neighbour_recall"}
TOP_K = re.compile(r"top([1-9][0-9]{0,5})")


def canonical(name: str) -> str:
    """A built-in metric's name as the report spells it; any other name as it is."""
    key = re.sub(r"^top_|@", lambda m: m[0].strip("_@"), name.lower().replace("-", "_"))
    key = _ALIASES.get(key, key)
    return key if is_built_in(key) else name


def is_built_in(name: str) -> bool:
    return name in TASK_OF or bool(TOP_K.fullmatch(name))
