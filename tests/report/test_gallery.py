"""Samples appear in the HTML page, and nowhere else."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from qtool.cli import main
from tests.data.helpers import written
from tests.evaluation.kit import yolo_head
from tests.folders import (
    answerer,
    embedder,
    image_model,
    png,
    recogniser,
    reranker,
    spoken,
    ultralytics,
    write_lines,
)

A, B, SECRET = Path("a"), Path("b"), "<script>secret</script>"
NOTICE = "This page holds samples of your data"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reports(before, after, data, *more):
    """The page, and all other output as one text."""
    paths = [Path(f"r.{kind}") for kind in ("html", "json", "md", "xml")]
    arguments = ["eval", before, after, "--data", data, "--threads=1", "--allow-collapse", *more]
    result = CliRunner().invoke(main, [*map(str, arguments), *(f"--report={x}" for x in paths)])
    assert result.exit_code == 0, result.output
    page, *others = (path.read_text("utf-8") for path in paths)
    return page, " ".join([result.output, *others])


def sentences():
    return embedder(A), embedder(B, seed=1), written(Path("d.txt"), f"w1 {SECRET}\nw2\n")


def rankings():
    rows = [{"query": "w0", "positive": ["w1"], "negative": [f"w2 {SECRET}"]}] * 2
    return reranker(A, {"w1": 1}), reranker(B, {"w2": 1}), write_lines(Path("d.jsonl"), rows)


def questions():
    context = "w9 " * 250 + f"w1 {SECRET} w2"
    rows = [{"question": "w0", "context": context, "answers": [SECRET]}] * 2
    models = answerer(A, {"w1": 5}, {"w2": 5}), answerer(B, {"w1": 5}, {"w1": 5})
    return *models, write_lines(Path("d.jsonl"), rows)


def speech():
    written(Path("clips/1.wav"), spoken("a cab"))
    written(Path("clips/metadata.csv"), f"file_name,text\n1.wav,{SECRET}\n")
    return recogniser(A), recogniser(B, ["<pad>", *"|ABDD"]), "clips"


@pytest.mark.parametrize("job", [sentences, rankings, questions, speech])
def test_texts_are_escaped_in_the_page_and_absent_elsewhere(job):
    page, others = reports(*job())
    assert NOTICE in page
    assert "&lt;script&gt;secret" in page
    assert "<script" not in page
    assert not re.search("secret|CAB", others)
    assert not re.search(f"secret|CAB|{NOTICE}", reports(*job(), "--hide-samples")[0])


def test_the_words_that_differ_are_marked():
    assert re.findall("<mark>(.*?)</mark>", reports(*speech())[0]) == ["CAB", "DAB"]


def test_a_long_context_is_shown_where_the_answer_is():
    assert "secret" in re.findall("<blockquote.*?</blockquote>", reports(*questions())[0])[1]


def test_a_changed_image_has_a_thumbnail_with_both_models_boxes():
    metadata, cat, dog = ultralytics(["cat", "<dog>"]), (0, 2, 2, 12, 12), (1, 16, 16, 30, 28)
    heads = ([[(*cat, 0.9)], [(*cat, 0.9), (*dog, score)]] for score in (0.8, 0))
    models = [
        image_model(x / "m.onnx", yolo_head(h, 2), metadata)
        for x, h in zip((A, B), heads, strict=True)
    ]
    for index in range(2):
        written(Path(f"images/{index}.png"), png(index))
    written(Path("labels/1.txt"), "1 0.71875 0.6875 0.4375 0.375")
    page, others = reports(*models, "images")
    stored = re.findall('src="data:image/jpeg;base64,(.*?)"', page)
    assert [Image.open(io.BytesIO(base64.b64decode(x))).size for x in stored] == [(32, 32)] * 2
    assert sorted(re.findall('<g class="(.*?)"', page)) == ["kept", "kept", "lone"]
    assert re.search(r'<td data-label="Class">&lt;dog&gt;</td>', page)
    assert "<dog>" not in page
    assert "base64" not in others + reports(*models, "images", "--hide-samples")[0]


def test_a_classifiers_answers_have_their_names():
    metadata = ultralytics(["cat", "dog"], "classify")
    models = (
        image_model(x / "m.onnx", np.eye(2)[order], metadata)
        for x, order in ((A, [0, 1]), (B, [0, 0]))
    )
    for index in range(2):
        written(Path(f"photos/{index}.png"), png(index))
    page, _ = reports(*models, "photos")
    assert re.findall(r'<dd dir="auto">(\w+)', page) == ["dog", "cat"]


def test_quantize_hides_samples_too():
    model, _, data = sentences()
    for flags in ([], ["--hide-samples"]):
        result = CliRunner().invoke(main, ["quantize", str(model), f"--data={data}", "-oq", *flags])
        assert result.exit_code == 0, result.output
        assert ("secret" in Path("q.report.html").read_text("utf-8")) != bool(flags)
        assert not any(b"secret" in path.read_bytes() for path in Path("q").iterdir())
