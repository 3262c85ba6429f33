"""The letters or pieces of words that a CTC model scores."""

from qtool.data.details import Alphabet
from qtool.data.request import ReadRequest
from qtool.data.stated import settings_in
from qtool.errors import QtoolError

_MARKERS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def find_alphabet(request: ReadRequest) -> Alphabet | None:
    """From vocab.json, for a model that scores its entries at each step of the clip."""
    shapes = [spec.shape for spec in request.outputs if spec.shape and len(spec.shape) == 3]
    path = request.side_files.find("vocab.json")
    if path is None or not shapes:
        return None
    settings = settings_in(path.with_name("tokenizer_config.json"))
    vocabulary = settings_in(path)
    if isinstance(nested := vocabulary.get(str(settings.get("target_lang"))), dict):
        vocabulary = nested
    if not all(isinstance(index, int) and 0 <= index < 1 << 20 for index in vocabulary.values()):
        raise QtoolError(f"{path} does not give each letter an index. Give the model's own file.")
    count = max(vocabulary.values(), default=0) + 1
    widths = [shape[2] if isinstance(shape[2], int) else count for shape in shapes]
    # The markers for start and end may have been added after the file was written.
    width = next((width for width in widths if count <= width <= count + len(_MARKERS)), None)
    if width is None:
        return None
    spelled = {_token(settings.get(key, usual)): "" for key, usual in _MARKERS.items()}
    spelled |= dict.fromkeys(("[PAD]", "[UNK]", "<blank>", "<blk>"), "")
    spelled[_token(settings.get("word_delimiter_token", "|"))] = " "
    pieces = {index: spelled.get(x, x.replace("\u2581", " ")) for x, index in vocabulary.items()}
    return Alphabet(tuple(pieces.get(index, "") for index in range(width)))


def _token(entry: object) -> str:
    return str(entry.get("content") if isinstance(entry, dict) else entry)
