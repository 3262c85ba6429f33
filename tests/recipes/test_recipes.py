"""Runs the commands of docs/recipes.md as they are printed."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from qtool.cli import main
from tests.recipes import stand_ins

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(part.split("\n", 1) for part in PAGE.split("\n## ")[1:])

# What fills the working folder, and the primary metric of each `qtool eval`.
RECIPES = {
    "Image classifier": (stand_ins.image_classifier, ["top1"]),
    "Detector": (stand_ins.detector, ["map", "map"]),
    "Embedding model": (stand_ins.embedding_model, ["spearman", "embedding_cosine"]),
    "Reranker": (stand_ins.reranker, ["ndcg"]),
    "Speech recognition": (stand_ins.speech_recognition, ["wer"]),
    "Whisper": (stand_ins.whisper, ["words_changed"]),
    "Language model": (stand_ins.language_model, ["perplexity"]),
    "scikit-learn": (stand_ins.scikit_learn, ["top1"]),
}


def commands_in(text):
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    lines = re.findall(r"^qtool (.*)$", script, re.MULTILINE)
    return list(map(shlex.split, lines))


def run(arguments, status):
    result = CliRunner().invoke(main, [*arguments, "--json", "--threads", "1"])
    assert result.exit_code == status, f"qtool {shlex.join(arguments)}\n{result.stderr}"
    return json.loads(result.stdout)


def damage(path, rng):
    """Sets most int8 weights to 0 and moves the rest, as a faulty converter might."""
    path = min(path.rglob("*.onnx")) if path.is_dir() else path
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        codes = numpy_helper.to_array(tensor)
        if codes.dtype.itemsize == 1 and codes.ndim > 1:
            shuffled = rng.permutation(codes.ravel()).reshape(codes.shape)
            shuffled[rng.random(codes.shape) < 0.9] = 0
            tensor.CopyFrom(numpy_helper.from_array(shuffled, tensor.name))
    onnx.save(model, path)


def test_every_command_belongs_to_a_tested_recipe():
    tested = [command for title in RECIPES for command in commands_in(SECTIONS[title])]
    assert tested == commands_in(PAGE)


@pytest.mark.parametrize("title", RECIPES)
def test_the_recipe_passes_and_a_damaged_model_fails(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (prepare, metrics), rng = RECIPES[title], np.random.default_rng(0)
    prepare(rng)
    if title == "scikit-learn":
        exec(re.search(r"```python\n(.*?)```", SECTIONS[title], re.DOTALL)[1], {})
    quantize, *gates = commands_in(SECTIONS[title])
    written = run(quantize, 0)
    assert written["coverage"]["int8_mac_fraction"] > 0.5

    for gate, metric in zip(gates, metrics, strict=True):
        report = run(gate, 0)
        assert report["data"]["measured_on"] == "held_out"
        assert next(iter(report["metrics"])) == metric
        perfect = 0 if metric in ("wer", "words_changed") else 1
        if metric != "perplexity":
            assert report["metrics"][metric]["float"] == pytest.approx(perfect, abs=0.05)

    damage(Path(quantize[quantize.index("-o") + 1]), rng)
    for gate in gates:
        *own_gates, _collapse = run(gate, 1)["gates"]
        assert own_gates
        assert not any(each["passed"] for each in own_gates)
