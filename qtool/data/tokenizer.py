"""A Hugging Face tokenizer, and the model inputs that its encodings fill."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.conform import FEEDS_HINT, is_mask
from qtool.data.textfiles import read_json
from qtool.errors import QtoolError, brief, install_command
from qtool.signature import Array, Feeds, TensorSpec

DEFAULT_MAX_TOKENS = 512


class TextEncoder:
    def __init__(self, path: Path, inputs: Sequence[TensorSpec]) -> None:
        if path.is_dir():
            path /= "vocab.txt" if _has_only_vocabulary(path) else "tokenizer.json"
        config = path.with_name("tokenizer_config.json")
        settings = _settings(config)
        self.path = path
        self.files = (path, config) if config.is_file() else (path,)
        self._tokenizer = _load(path, settings)
        self._inputs = {spec: _role(spec, len(inputs)) for spec in inputs}
        if list(self._inputs.values()).count("ids") != 1:
            raise QtoolError(
                f"Text needs one input of token ids, but the model has "
                f"{'; '.join(map(str, inputs))}. Use --loader."
            )
        self.vocabulary_size: int = self._tokenizer.get_vocab_size()
        self.masks = tuple(spec.name for spec, role in self._inputs.items() if role == "mask")
        lengths = [spec.shape[1] for spec in inputs if spec.shape]
        self.fixed_length = next((n for n in lengths if isinstance(n, int)), None)
        own_limit = (self._tokenizer.truncation or {}).get("max_length")
        limits = (own_limit, settings.get("model_max_length"), DEFAULT_MAX_TOKENS)
        # transformers writes a huge number for "no limit".
        self.limit: int = next(n for n in limits if isinstance(n, int) and 0 < n < 1 << 20)
        self._pad_id = self._find_pad_id(settings)
        self._tokenizer.no_padding()

    def truncate_at(self, length: int, *, pairs: bool) -> None:
        if length <= self._tokenizer.num_special_tokens_to_add(pairs):
            raise QtoolError(f"A length of {length} tokens leaves no room for text. Raise it.")
        self._tokenizer.enable_truncation(length)

    def encode(self, texts: Sequence[str], where: str) -> Any:
        """One text, or a pair joined as the tokenizer joins them."""
        try:
            encoding = self._tokenizer.encode(*texts)
        except Exception as error:  # tokenizers raises plain Exception
            raise QtoolError(f"{where}: {self.path} cannot encode it: {brief(error)}") from error
        if not len(encoding):
            raise QtoolError(f"{where}: the text gives no tokens. Fix or remove that row.")
        return encoding

    def arrays(self, encodings: Sequence[Any], length: int) -> tuple[Feeds, Array, Array]:
        """The feeds, the token ids and the mask, padded on the right."""
        ids = np.full((len(encodings), length), self._pad_id, np.int64)
        types, mask = np.zeros_like(ids), np.zeros_like(ids)
        for row, encoding in enumerate(encodings):
            ids[row, : len(encoding)] = encoding.ids
            types[row, : len(encoding)] = encoding.type_ids
            mask[row, : len(encoding)] = 1
        positions = np.tile(np.arange(length), (len(encodings), 1))
        roles = {"ids": ids, "types": types, "mask": mask, "positions": positions}
        feeds = {
            spec.name: roles[role].astype(np.float32) if _takes_floats(spec) else roles[role]
            for spec, role in self._inputs.items()
        }
        return feeds, ids, mask.astype(bool)

    def _find_pad_id(self, settings: dict[str, Any]) -> int:
        tokens = (settings.get("pad_token"), "[PAD]", "<pad>")
        ids = [self._tokenizer.token_to_id(token) for token in tokens if isinstance(token, str)]
        own = (self._tokenizer.padding or {}).get("pad_id")
        return next((int(found) for found in (own, *ids) if found is not None), 0)


def _has_only_vocabulary(folder: Path) -> bool:
    return (folder / "vocab.txt").is_file() and not (folder / "tokenizer.json").is_file()


def _settings(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.is_file() else None
    return settings if isinstance(settings, dict) else {}


def _load(path: Path, settings: dict[str, Any]) -> Any:
    try:
        from tokenizers import BertWordPieceTokenizer, Tokenizer
    except ImportError:
        raise QtoolError(f"Text needs the tokenizers package: {install_command('text')}") from None
    is_vocabulary = path.suffix.lower() == ".txt"
    if is_vocabulary and "do_lower_case" not in settings:
        raise QtoolError(
            f"{path} needs a tokenizer_config.json beside it that sets do_lower_case. "
            "Add that, or give a tokenizer.json."
        )
    try:
        if is_vocabulary:
            lowercase, accents = settings["do_lower_case"], settings.get("strip_accents")
            bert = BertWordPieceTokenizer(str(path), lowercase=lowercase, strip_accents=accents)
            return Tokenizer.from_str(bert.to_str())
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in its Rust code is no Exception
        raise QtoolError(
            f"Cannot load the tokenizer {path}: {brief(error)}. Give the model's tokenizer.json."
        ) from error


def _role(spec: TensorSpec, input_count: int) -> str:
    name = spec.name.lower()
    if spec.shape is None or len(spec.shape) == 2:
        if is_mask(name):
            return "mask"
        if "type" in name or "segment" in name:
            return "types"
        if "position" in name:
            return "positions"
        if "ids" in name or "token" in name or (input_count <= 2 and not _takes_floats(spec)):
            return "ids"
    raise QtoolError(
        f"A tokenizer cannot fill the model's input {spec}. Use --loader. {FEEDS_HINT}"
    )


def _takes_floats(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "f"
