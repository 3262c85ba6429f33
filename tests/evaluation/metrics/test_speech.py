import jiwer
import pytest

from tests.data.helpers import written
from tests.folders import Pair, recogniser, spoken

SAID = ["abba cab", "dad add a cad", "bad", "c d cc"]
TRUTH = ["abba cab", "dad a cad", "a bad cab", "c d cc"]
GARBLED = [" ".join(text.replace("d", " ").split()) for text in SAID]


@pytest.fixture
def pair(tmp_path):
    rows = "".join(f'{n}.wav,"{text.title()}, !"\n' for n, text in enumerate(TRUTH))
    written(tmp_path / "clips" / "metadata.csv", "file_name,transcription\n" + rows)
    for number, text in enumerate(SAID):
        written(tmp_path / "clips" / f"{number}.wav", spoken(text))
    models = recogniser(tmp_path / "a"), recogniser(tmp_path / "b", ["<pad>", *"|ABC|"])
    return lambda **data: Pair(*models, tmp_path / "clips", data)


def test_error_rates_match_jiwer(pair):
    found = pair().values()
    assert list(found) == ["wer", "cer", "words_changed"]
    assert found["wer"] == pytest.approx([jiwer.wer(TRUTH, x) for x in (SAID, GARBLED)])
    assert found["cer"] == pytest.approx([jiwer.cer(TRUTH, x) for x in (SAID, GARBLED)])
    assert pair().scores().metrics["wer"].drop > 0
    pair().check_shards_merge()


def test_without_transcripts_the_float_model_is_the_reference(pair):
    expected = pytest.approx(jiwer.wer(SAID, GARBLED))
    assert pair(no_labels=True).values() == {"words_changed": (0, expected)}
