import math
import sys

import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.data.helpers import column, labels, names, opened, scores, spec, written
from tests.folders import clip, write_json

WAVEFORM = [spec("x", "n", "s")]
SILENCE = clip(np.zeros(80))


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(("kind", "error"), [("WAV", 1e-3), ("FLAC", 1e-3), ("MP3", 2e-2)])
def test_clips_are_mixed_and_resampled(tmp_path, kind, error):
    stereo = tone(44100)[:, None] * [1.5, 0.5]
    written(tmp_path / f"a.{kind}", clip(stereo, 44100, kind))
    (found,) = column(opened(tmp_path, WAVEFORM, sample_rate=16000), "x")
    np.testing.assert_allclose(found[800:-800], tone(16000)[800:-800], atol=error)


def test_each_clip_is_standardised_and_keeps_its_length(tmp_path):
    for name, length in (("a", 800), ("b", 500)):
        written(tmp_path / "clips" / f"{name}.wav", clip(0.2 + tone(16000)[:length]))
    section = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
    write_json(tmp_path / "processor_config.json", {"feature_extractor": section})
    data = opened(tmp_path / "clips", WAVEFORM, preprocessor=tmp_path)
    found = [(x.size, x.mean(), x.std()) for x in (b.feeds["x"] for b in data.batches(2))]
    np.testing.assert_allclose(found, [(800, 0, 1), (500, 0, 1)], atol=1e-4)


def slow_log_mel(values, bands):
    """Whisper's recipe, term by term, for one second at 16 kHz."""

    def hertz(mel):
        return 200 * mel / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27)

    top = 15 + 27 * math.log(8) / math.log(6.4)
    edges = [hertz(top * index / (bands + 1)) for index in range(bands + 2)]
    filters = np.zeros((bands, 201))
    for band, k in np.ndindex(filters.shape):
        low, peak, high = edges[band : band + 3]
        height = min((40 * k - low) / (peak - low), (high - 40 * k) / (high - peak))
        filters[band, k] = max(height, 0) * 2 / (high - low)
    whole = [*values, *[0] * (16000 - len(values))]
    mirrored, n = np.array(whole[200:0:-1] + whole + whole[-2:-202:-1]), np.arange(400)
    waves = np.exp(-2j * np.pi * np.outer(np.arange(201), n) / 400) * np.sin(np.pi * n / 400) ** 2
    power = [abs(waves @ mirrored[160 * frame + n]) ** 2 for frame in range(100)]
    levels = np.log10((filters @ np.transpose(power)).clip(1e-10))
    return (levels.clip(levels.max() - 8) + 4) / 4


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel(tmp_path, bands):
    values = np.rint(tone(16000) * 2**15 + np.random.default_rng(0).normal(0, 200, 8000))
    written(tmp_path / "clips" / "a.wav", clip(values.astype(np.int16)))
    settings = {"sampling_rate": 16000, "feature_size": bands, "chunk_length": 1}
    path = write_json(
        tmp_path / "p.json", {"feature_extractor_type": "WhisperFeatureExtractor", **settings}
    )
    data = opened(tmp_path / "clips", [spec("x", "n", bands, 100)], preprocessor=path)
    np.testing.assert_allclose(column(data, "x")[0], slow_log_mel(values / 2**15, bands), atol=1e-5)


def test_each_sub_folder_has_its_own_metadata(tmp_path):
    for speaker in ("ann", "bob"):
        written(tmp_path / speaker / "wavs" / "1.wav", SILENCE)
        written(tmp_path / speaker / "metadata.csv", f'file_name,text\nwavs/1.wav,"I, {speaker}"\n')
    data = opened(tmp_path, WAVEFORM, sample_rate=16000)
    assert names(data) == ["ann/wavs/1.wav", "bob/wavs/1.wav"]
    assert labels(data) == ["I, ann", "I, bob"]


def test_ljspeech_has_bars_no_header_and_bare_quotes(tmp_path):
    for name in "ab":
        written(tmp_path / "wavs" / f"{name}.wav", SILENCE)
    written(tmp_path / "metadata.csv", 'a|"No," 2|"No," two\nb|"in 3|"in three\n')
    data = opened(tmp_path, WAVEFORM, sample_rate=16000, label_column="3")
    assert labels(data) == ['"No," two', '"in three']


def test_a_classifier_takes_classes_from_sub_folders(tmp_path):
    for name in ("no", "yes"):
        written(tmp_path / name / "1.wav", SILENCE)
    data = opened(tmp_path, WAVEFORM, scores(2), sample_rate=16000, classes="yes,no")
    assert labels(data) == [1, 0]


def test_nothing_is_guessed_or_skipped(tmp_path, monkeypatch):
    folder = written(tmp_path / "clips" / "a.wav", "no audio").parent
    with pytest.raises(QtoolError, match="--sample-rate 16000"):
        opened(folder, WAVEFORM)
    other = {"feature_extractor_type": "ASTFeatureExtractor", "sampling_rate": 16000}
    with pytest.raises(QtoolError, match="is for ASTFeatureExtractor"):
        opened(folder, WAVEFORM, preprocessor=write_json(tmp_path / "p.json", other))
    with pytest.raises(QtoolError, match=r"Cannot read the clip .*a\.wav"):
        column(opened(folder, WAVEFORM, sample_rate=16000), "x")
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(QtoolError, match=r"\[audio\]"):
        opened(folder, WAVEFORM, sample_rate=16000)
