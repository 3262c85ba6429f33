"""A Hugging Face tokenizer, and the model inputs that its encodings fill."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.conform import FEEDS_HINT, is_mask
from qtool.data.request import ReadRequest
from qtool.data.stated import SideFiles, settings_in
from qtool.errors import QtoolError, brief, install_command
from qtool.signature import Array, Feeds, TensorSpec

DEFAULT_MAX_TOKENS = 512
_ONE_HIDDEN_IN = 7  # near the 15% that BERT was trained with
_IGNORED = -100


def stated_tokenizer(files: SideFiles) -> Path | None:
    return files.find("tokenizer.json") or files.find("vocab.txt")


class TextEncoder:
    def __init__(self, path: Path, request: ReadRequest) -> None:
        if path.is_dir():
            path /= "vocab.txt" if _has_only_vocabulary(path) else "tokenizer.json"
        inputs, config = request.inputs, path.with_name("tokenizer_config.json")
        settings = settings_in(config)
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
        self.ids = next(spec.name for spec, role in self._inputs.items() if role == "ids")
        self.masks = tuple(spec.name for spec, role in self._inputs.items() if role == "mask")
        self.length = _fixed_length(request)
        """What every sample is padded to, if the model or the user says so."""
        self.limit = self.length or self._stated_limit(settings, request.side_files)
        self.inferred = [f"Texts are cut at {self.limit} tokens."] * (
            not request.options.max_length
        )
        own_pad = (self._tokenizer.padding or {}).get("pad_id")
        pad = (
            self._id_of(settings.get("pad_token"), "[PAD]", "<pad>") if own_pad is None else own_pad
        )
        self._pad_id = pad or 0
        self._mask_id = self._id_of(settings.get("mask_token"), "[MASK]", "<mask>")
        self.can_hide = self._mask_id is not None
        self._prefix, self._overlap = _default_prompt(request.side_files), 0
        self.inferred += [f"Each text starts with {self._prefix!r}."] * bool(self._prefix)
        self._lowers = request.side_files.settings("sentence_bert_config.json").get("do_lower_case")
        self._tokenizer.no_padding()

    def truncate(self, *, pairs: bool) -> None:
        self._room(pairs=pairs)
        self._tokenizer.enable_truncation(self.limit)

    def cut_into_windows(self, tokens: int, overlap: int) -> None:
        """Prepare for `windows`."""
        self.limit = self.length or min(self.limit, tokens)
        self._overlap = min(overlap, self._room(pairs=True) // 3)
        self._tokenizer.no_truncation()

    def encode(self, texts: Sequence[str], where: str, *, bare: bool = False) -> Any:
        """One text, or a pair joined as the tokenizer joins them. `bare` adds no markers."""
        if not bare:
            texts = [self._prefix + texts[0], *texts[1:]]
            texts = [text.lower() for text in texts] if self._lowers else texts
        try:
            encoding = self._tokenizer.encode(*texts, add_special_tokens=not bare)
        except Exception as error:  # tokenizers raises plain Exception
            raise QtoolError(f"{where}: {self.path} cannot encode it: {brief(error)}") from error
        if not len(encoding):
            raise QtoolError(f"{where}: the text gives no tokens. Fix or remove that row.")
        return encoding

    def plain_ids(self, text: str, where: str) -> list[int]:
        """Of any length, and with no markers."""
        self._tokenizer.no_truncation()
        return list(self.encode([text], where, bare=True).ids) if text.strip() else []

    def leading_ids(self) -> list[int]:
        """The markers that the tokenizer puts before every text."""
        marked = self._tokenizer.encode("a")
        return list(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def windows(self, *texts: str, where: str) -> list[Any]:
        """A question joined with each window of its context."""
        question = self.encode(texts[:1], where, bare=True)
        if self._room(pairs=True) - len(question) <= self._overlap:
            raise QtoolError(f"{where}: the question leaves no room for its context. Shorten it.")
        self._tokenizer.enable_truncation(self.limit, stride=self._overlap, strategy="only_second")
        try:
            first = self.encode(texts, where)
        finally:
            self._tokenizer.no_truncation()
        return [first, *first.overflowing]

    def arrays(
        self, encodings: Sequence[Any], length: int, *, hide: bool = False
    ) -> tuple[Feeds, Array, Array]:
        """The feeds, the tokens to predict and the mask, padded on the right.

        With `hide`, some tokens are masked, and only those are to be predicted.
        """
        ids = np.full((len(encodings), length), self._pad_id, np.int64)
        types, mask, hidden = np.zeros_like(ids), np.zeros_like(ids), np.zeros(ids.shape, bool)
        for row, encoding in enumerate(encodings):
            ids[row, : len(encoding)] = encoding.ids
            types[row, : len(encoding)] = encoding.type_ids
            mask[row, : len(encoding)] = 1
            hidden[row, _tokens_to_hide(encoding) if hide else []] = True
        targets = np.where(hidden, ids, _IGNORED) if hide else ids
        ids = np.where(hidden, self._mask_id or 0, ids)
        positions = np.tile(np.arange(length), (len(encodings), 1))
        roles = {"ids": ids, "types": types, "mask": mask, "positions": positions}
        feeds = {
            spec.name: roles[role].astype(np.float32) if _takes_floats(spec) else roles[role]
            for spec, role in self._inputs.items()
        }
        return feeds, targets, mask.astype(bool)

    def _room(self, *, pairs: bool) -> int:
        room: int = self.limit - self._tokenizer.num_special_tokens_to_add(pairs)
        if room <= 0:
            raise QtoolError(f"A length of {self.limit} tokens leaves no room for text. Raise it.")
        return room

    def _stated_limit(self, settings: dict[str, Any], files: SideFiles) -> int:
        """tokenizer.json comes last, since it keeps whatever length it was last used with."""
        limits = (
            files.settings("sentence_bert_config.json").get("max_seq_length"),
            settings.get("model_max_length"),
            (self._tokenizer.truncation or {}).get("max_length"),
            DEFAULT_MAX_TOKENS,
        )
        # transformers writes a huge number for "no limit".
        limit = next(n for n in limits if isinstance(n, int) and 0 < n < 1 << 20)
        config = files.settings("config.json")
        positions = config.get("max_position_embeddings", config.get("n_positions"))
        return min(limit, positions) if isinstance(positions, int) and positions > 0 else limit

    def _id_of(self, *tokens: object) -> int | None:
        ids = (self._tokenizer.token_to_id(token) for token in tokens if isinstance(token, str))
        return next((int(found) for found in ids if found is not None), None)


def _fixed_length(request: ReadRequest) -> int | None:
    lengths = [spec.shape[1] for spec in request.inputs if spec.shape]
    fixed = next((n for n in lengths if isinstance(n, int)), None)
    if fixed and request.options.max_length not in (None, fixed):
        raise QtoolError(f"The model takes exactly {fixed} tokens. Leave --max-length out.")
    return fixed or request.options.max_length


def _default_prompt(files: SideFiles) -> str:
    settings = files.settings("config_sentence_transformers.json")
    prompts = settings.get("prompts")
    return (
        str(prompts.get(str(settings.get("default_prompt_name")), ""))
        if isinstance(prompts, dict)
        else ""
    )


def _tokens_to_hide(encoding: Any) -> list[int]:
    """The same ones for the same text, wherever it stands in the data."""
    words = [token for token, special in enumerate(encoding.special_tokens_mask) if not special]
    first = zlib.crc32(repr(encoding.ids).encode()) % min(_ONE_HIDDEN_IN, len(words) or 1)
    return words[first::_ONE_HIDDEN_IN]


def _has_only_vocabulary(folder: Path) -> bool:
    return (folder / "vocab.txt").is_file() and not (folder / "tokenizer.json").is_file()


def tokenizer_from(content: bytes, where: str) -> Any:
    with _loading(where) as tokenizers:
        return tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))


def _load(path: Path, settings: dict[str, Any]) -> Any:
    is_vocabulary = path.suffix.lower() == ".txt"
    if is_vocabulary and "do_lower_case" not in settings:
        raise QtoolError(
            f"{path} needs a tokenizer_config.json beside it that sets do_lower_case. "
            "Add that, or give a tokenizer.json."
        )
    with _loading(str(path)) as tokenizers:
        if not is_vocabulary:
            return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        how = {
            "lowercase": settings["do_lower_case"],
            "strip_accents": settings.get("strip_accents"),
        }
        return tokenizers.Tokenizer.from_str(
            tokenizers.BertWordPieceTokenizer(str(path), **how).to_str()
        )


@contextmanager
def _loading(where: str) -> Iterator[Any]:
    try:
        import tokenizers
    except ImportError:
        raise QtoolError(f"Text needs the tokenizers package: {install_command('text')}") from None
    try:
        yield tokenizers
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in its Rust code is no Exception
        raise QtoolError(
            f"Cannot load the tokenizer {where}: {brief(error)}. Give the model's tokenizer.json."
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
