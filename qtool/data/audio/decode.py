"""From an audio file to one channel at the model's sample rate."""

from typing import Any

import numpy as np

from qtool.data import limits
from qtool.data.media.items import Item
from qtool.errors import QtoolError, brief, install_command
from qtool.signature import Array

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"})


def check_installed() -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ImportError:
        raise QtoolError(f"Audio needs soundfile and soxr: {install_command('audio')}") from None


def decode(item: Item, rate: int) -> Array:
    """Float32 values from -1 to 1. Several channels are averaged."""
    import soxr

    content = item.content
    values, own_rate = _stored(content, item) if isinstance(content, dict) else _read(item)
    if not values.size or not np.isfinite(values).all():
        raise _unreadable(item, "it is empty, or holds NaN or infinity.")
    _check_length(item, len(values), own_rate, 1)
    return values if own_rate == rate else np.asarray(soxr.resample(values, own_rate, rate))


def _read(item: Item) -> tuple[Array, int]:
    import soundfile

    try:
        with soundfile.SoundFile(item.source()) as file:
            _check_length(item, file.frames, file.samplerate, file.channels)
            return file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise _unreadable(item, error.error_string) from error
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        raise _unreadable(item, brief(error, 200)) from error


def _stored(clip: dict[str, Any], item: Item) -> tuple[Array, int]:
    """Hugging Face's decoded form, whose channels come first."""
    rate = clip.get("sampling_rate")
    try:
        values = np.atleast_2d(np.array(clip["array"], np.float32))
    except (ValueError, TypeError):
        values = np.zeros(0, np.float32)
    if not isinstance(rate, int) or rate < 1 or values.ndim != 2:
        raise _unreadable(item, "it needs an `array` of numbers and a `sampling_rate`.")
    if len(values) > values.shape[1] > 0:
        raise _unreadable(item, "its `array` needs one list for each channel, not for each moment.")
    return values.mean(0), rate


def _check_length(item: Item, frames: int, rate: int, channels: int) -> None:
    if frames > limits.MAX_AUDIO_SECONDS * rate or frames * channels > limits.MAX_AUDIO_VALUES:
        raise QtoolError(
            f"{item.where} lasts {frames / rate:,.0f} seconds. The limit is an hour, and "
            f"{limits.MAX_AUDIO_VALUES:,} values. Cut it into clips."
        )


def _unreadable(item: Item, why: str) -> QtoolError:
    return QtoolError(f"Cannot read the clip {item.where}: {why} Replace or remove it.")
