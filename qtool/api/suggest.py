"""The `quantize` command that fits a model, going by its inputs, its metadata and its folder."""

from dataclasses import dataclass

from qtool.api.data import stated_by
from qtool.data.media.preprocessor import preprocessor_among
from qtool.data.stated import Stated
from qtool.data.texts.tokenizer import stated_tokenizer
from qtool.graph.load import ModelFile
from qtool.report.commands import joined
from qtool.signature import TensorSpec

_AUDIO_WORDS = ("audio", "wav", "speech", "input_values", "input_features")
_LEAST_ANCHORS = 100


@dataclass(frozen=True)
class Suggestion:
    data: str
    """What the data should hold, as a sentence."""
    command: str


def suggest(file: ModelFile, needs_feeds: bool) -> Suggestion:
    data, flags = _data_for(file, stated_by(file), needs_feeds)
    folder, path = file.folder, file.path
    output = f"{folder.absolute().name}-int8" if folder else f"{path.stem}.int8.onnx"
    return Suggestion(data, f"qtool quantize {joined([str(folder or path), *flags, '-o', output])}")


def image_layout(spec: TensorSpec) -> str | None:
    """Such as `colour images, channels first`."""
    shape = spec.shape or ()
    if len(shape) != 4:
        return None
    if not {shape[1], shape[3]} & {1, 3}:
        return "images" if isinstance(shape[1], str) and "channel" in shape[1] else None
    first = shape[1] in (1, 3)
    colour = "colour" if shape[1 if first else 3] == 3 else "grey"
    return f"{colour} images, channels {'first' if first else 'last'}"


def _data_for(file: ModelFile, stated: Stated, needs_feeds: bool) -> tuple[str, list[str]]:
    names = [spec.name for spec in file.inputs]
    arrays = f"arrays named {', '.join(map(repr, names))}, and 'labels' to measure accuracy"
    if needs_feeds or not names:
        return f"One .npz for each call, with {arrays}.", ["--data", "calls/", "--feeds"]
    first, has_preprocessor = file.inputs[0], bool(preprocessor_among(stated.side_files))
    if len(names) == 1 and image_layout(first):
        return _for_images(file, stated, has_preprocessor)
    if "input_ids" in names:
        tokenizer = [] if stated_tokenizer(stated.side_files) else ["--tokenizer", "tokenizer.json"]
        if file.generates == "continuation":
            what = "Running text, or a JSON Lines or Parquet file with a column called messages."
            return what, ["--data", "corpus.txt", *tokenizer]
        return f"A CSV, JSON Lines or Parquet file with {_text_columns(file)}.", [
            *("--data", "texts.csv"),
            *tokenizer,
        ]
    if any(word in first.name.lower() for word in _AUDIO_WORDS):
        rate = [] if has_preprocessor else ["--sample-rate", "16000"]
        what = "A folder of WAV, FLAC or MP3 files, with a metadata.csv to measure accuracy."
        return what, ["--data", "clips/", *rate]
    is_row = len(first.shape or ()) == 2 and first.dtype is not None and first.dtype.kind == "f"
    if "ai.onnx.ml" in file.model.opset_imports or (len(names) == 1 and is_row):
        what = "A CSV or Parquet file with a column for each feature, and one called label"
        or_arrays = f" An .npz with {arrays} also works." * (len(names) == 1)
        return f"{what}.{or_arrays}", ["--data", "rows.csv"]
    return f"An .npz with {arrays}.", ["--data", "calib.npz"]


def _for_images(file: ModelFile, stated: Stated, has_preprocessor: bool) -> tuple[str, list[str]]:
    model, dtype = stated.ultralytics, file.inputs[0].dtype
    shapes = [spec.shape for spec in file.outputs if spec.shape and len(spec.shape) == 3]
    has_anchors = any(isinstance(n, int) and n >= _LEAST_ANCHORS for s in shapes for n in s[1:])
    is_encoder = any("hidden" in spec.name for spec in file.outputs)
    detects = model.task != "classify" if model else has_anchors and not is_encoder
    is_known = has_preprocessor or model or (dtype is not None and dtype.kind != "f")
    is_known = is_known or "pretrained_cfg" in stated.side_files.settings("config.json")
    labels = (
        "a COCO file as --labels, or YOLO files" if detects else "one sub-folder for each class"
    )
    what = f"A folder of photos. To measure accuracy, give {labels}."
    if is_known:
        return what, ["--data", "photos/"]
    preset = ["--preset", "yolo" if detects else "imagenet"]
    return f"{what} Check that the preset is how the model was trained.", [
        "--data",
        "photos/",
        *preset,
    ]


def _text_columns(file: ModelFile) -> str:
    if file.generates:
        return "a column called text, and one called target if you have the right answers"
    if any("start" in spec.name for spec in file.outputs):
        return "the columns question, context and answers"
    if any(spec.shape and spec.shape[1:] == (1,) for spec in file.outputs):
        return "the columns query, positive and negative, or with pairs of texts and a score"
    return "a column called text, and one called label if you have labels"
