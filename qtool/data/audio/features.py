"""What a model is given of a clip: its waveform, or Whisper's log-mel spectrogram."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
import pydantic

from qtool.data.media.preprocessor import given_preprocessor, preprocessor_among, read_preprocessor
from qtool.data.request import ReadRequest
from qtool.errors import QtoolError
from qtool.signature import Array

_TOP_HERTZ = 8000.0
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@dataclass(frozen=True)
class Waveform:
    rate: int
    standardised: bool = False
    """To a mean of 0 and a variance of 1."""
    length: int | None = None
    """In samples, if the model fixes it."""

    def __call__(self, values: Array) -> Array:
        if self.standardised:
            values = (values - values.mean()) / np.sqrt(values.var() + np.float32(1e-7))
        return values if self.length is None else np.pad(values, (0, self.length - len(values)))


@dataclass(frozen=True)
class LogMel:
    rate: int
    length: int
    bands: int
    window: int
    hop: int

    def __call__(self, values: Array) -> Array:
        """[bands, frames]"""
        whole = np.pad(values.astype(np.float64), (0, self.length - len(values)))
        centred = np.pad(whole, self.window // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.window)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(
            0, _KNEE_MELS + np.log(_TOP_HERTZ / _KNEE_HERTZ) / _LOG_STEP, self.bands + 2
        )
        edges = _KNEE_HERTZ * np.where(
            mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS))
        )
        hertz = np.linspace(0, self.rate // 2, self.window // 2 + 1)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.array([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners])


Features = Waveform | LogMel


class _Extractor(pydantic.BaseModel):
    feature_extractor_type: str = ""
    sampling_rate: Annotated[int, pydantic.Field(ge=1000, le=384_000)]
    feature_size: Annotated[int, pydantic.Field(ge=1, le=1024)] = 1
    do_normalize: bool = True
    chunk_length: Annotated[int, pydantic.Field(ge=1, le=600)] = 30
    n_fft: Annotated[int, pydantic.Field(ge=16, le=8192)] = 400
    hop_length: Annotated[int, pydantic.Field(ge=16, le=8192)] = 160


def features_for(request: ReadRequest, length: int | None) -> tuple[Features, str | None]:
    """The features and, if the user did not choose them, where they come from.

    `length` is the size of the input's last axis, if that is fixed.
    """
    given, rate = given_preprocessor(request), request.options.sample_rate
    if given and rate:
        raise QtoolError("--sample-rate and --preprocessor both say how clips are fed. Keep one.")
    if rate:
        return Waveform(rate, length=length), None
    path = given or preprocessor_among(request.side_files)
    if path is None:
        raise QtoolError(
            "Cannot tell how the model wants its audio. Give its preprocessor_config.json with "
            "--preprocessor, or the rate of a plain waveform, such as --sample-rate 16000."
        )
    config = read_preprocessor(path, _Extractor)
    rate, origin = config.sampling_rate, None if given else str(path)
    if config.feature_extractor_type == "WhisperFeatureExtractor":
        sizes = config.feature_size, config.n_fft, config.hop_length
        return LogMel(rate, config.chunk_length * rate, *sizes), origin
    if (
        config.feature_extractor_type in ("", "Wav2Vec2FeatureExtractor")
        and config.feature_size == 1
    ):
        return Waveform(rate, config.do_normalize, length), origin
    raise QtoolError(
        f"{path} is for {config.feature_extractor_type or 'a spectrogram'}, and qtool knows only "
        "the steps of wav2vec2 and of Whisper. Compute the features in a --loader."
    )
