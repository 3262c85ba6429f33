"""How a folder's model generates, from its config.json and its kin."""

from dataclasses import dataclass
from typing import Any

from qtool.data.stated import SideFiles

LANGUAGE = -1
"""In `Settings.start`: the likeliest of the languages."""

_MOST_TEXT_TOKENS, _MOST_SPEECH_TOKENS = 48, 224


@dataclass(frozen=True)
class Settings:
    heads: int | None = None
    head_size: int | None = None
    """With `heads`: the cache's sizes, for a model that leaves them open."""
    start: tuple[int, ...] = (0,)
    """The tokens that an encoder-decoder's text begins with."""
    languages: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_at_first: tuple[int, ...] = ()
    most_tokens: int = _MOST_TEXT_TOKENS
    """That are generated for one sample."""
    tokenizer: bytes | None = None
    """The content of tokenizer.json, so that a worker needs no such file."""


def read_settings(files: SideFiles) -> Settings:
    genai = _section(files.settings("genai_config.json"), "model")
    config = files.settings("config.json")
    found = genai | _section(genai, "decoder") | config | _section(config, "text_config")
    found |= {k: x for k, x in files.settings("generation_config.json").items() if x is not None}

    def number(*keys: str) -> int | None:
        return next((found[key] for key in keys if isinstance(found.get(key), int)), None)

    heads, width = number("num_attention_heads", "n_head"), number("hidden_size", "n_embd")
    languages = _ids([*_section(found, "lang_to_id").values()])
    start = [number("decoder_start_token_id", "bos_token_id", "pad_token_id") or 0]
    start += [LANGUAGE, *_ids(_section(found, "task_to_id").get("transcribe"))] * bool(languages)
    start += _ids([found.get("forced_bos_token_id"), found.get("no_timestamps_token_id")])
    most = _MOST_SPEECH_TOKENS if "num_mel_bins" in found else _MOST_TEXT_TOKENS
    positions = number("max_target_positions", "max_position_embeddings", "n_positions")
    tokenizer = files.find("tokenizer.json")
    return Settings(
        heads=number("num_key_value_heads") or heads,
        head_size=number("head_size", "head_dim", "d_kv") or (heads and width and width // heads),
        start=tuple(start),
        languages=languages,
        ends=_ids(found.get("eos_token_id")),
        suppressed=_ids(found.get("suppress_tokens")),
        suppressed_at_first=_ids(found.get("begin_suppress_tokens")),
        most_tokens=max(min(most, (positions or 1 << 20) - len(start)), 1),
        tokenizer=None if tokenizer is None else tokenizer.read_bytes(),
    )


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    found = settings.get(key)
    return found if isinstance(found, dict) else {}


def _ids(value: object) -> tuple[int, ...]:
    listed = value if isinstance(value, list) else [value]
    return tuple(token for token in listed if isinstance(token, int) and token >= 0)
