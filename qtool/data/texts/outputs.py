"""What a text model does, as far as its outputs and its folder show."""

from qtool.data.request import ReadRequest
from qtool.data.stated import settings_in
from qtool.errors import QtoolError

SENTENCE_EMBEDDING = "sentence_embedding"

# An output row at least this wide is an embedding; a pair classifier has a few scores.
_MIN_EMBEDDING_WIDTH = 32
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def embeds_separately(request: ReadRequest) -> bool:
    """Whether the texts of a pair are two samples."""
    if request.options.pairs:
        return request.options.pairs == "separate"
    if any(spec.name == SENTENCE_EMBEDDING for spec in request.outputs):
        return True
    widths = [spec.shape[-1] for spec in request.outputs[:1] if spec.shape]
    if widths and isinstance(widths[0], int):
        return widths[0] >= _MIN_EMBEDDING_WIDTH
    if stated_pooling(request):
        return True
    raise QtoolError(
        "The data has sentence pairs. Pass --pairs joint for a model that reads both at once, "
        "or --pairs separate for one that embeds each."
    )


def finds_spans(request: ReadRequest) -> bool:
    """Whether the model scores each token as the start and as the end of an answer."""
    rows = [spec for spec in request.outputs if spec.shape is None or len(spec.shape) == 2]
    return all(any(word in spec.name.lower() for spec in rows) for word in ("start", "end"))


def scores_vocabulary(request: ReadRequest, vocabulary_size: int) -> bool:
    """Whether the first output scores every word at each position. Some round the count up."""
    shape = request.outputs[0].shape if request.outputs else None
    width = shape[2] if shape and len(shape) == 3 else None
    return isinstance(width, int) and vocabulary_size <= width <= 1.1 * vocabulary_size + 128


def stated_pooling(request: ReadRequest) -> tuple[str, ...]:
    """As the pooling file of sentence-transformers says, in its old form or its new one."""
    names = [
        f"{path}/config.json" for path, kind in request.side_files.modules() if kind == "Pooling"
    ]
    path = request.side_files.find(*names, "1_Pooling/config.json")
    settings = settings_in(path)
    modes = settings.get("pooling_mode") or [
        x for k, x in _POOLING_FLAGS.items() if settings.get(k)
    ]
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS.values()]:
        raise QtoolError(f"{path} has the pooling mode {unknown[0]!r}, which qtool does not know.")
    return tuple("last" if mode == "lasttoken" else mode for mode in modes)
