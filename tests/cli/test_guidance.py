"""What a newcomer is told first: the short help, and the command that `inspect` suggests."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

from qtool.api.suggest import suggest
from qtool.cli import main
from qtool.graph.load import load_model
from tests.folders import answerer, embedder, image_model, recogniser, reranker, save, ultralytics


def printed(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("command", ["quantize", "eval"])
def test_help_leads_with_examples_and_a_few_options(command):
    short, long = (printed(command, flag) for flag in ("--help", "--help-all"))
    few, every = (set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", x, re.M)) for x in (short, long))
    assert short.index("Examples:") < short.index("Options:")
    assert {"--data", "--max-drop", "--help-all"} <= few < every
    assert len(few) <= 10
    assert {"--hide-samples", "--sample-rate", "--threads"} <= every


HEAD, ROWS = np.zeros((1, 6, 336)), "(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("make", "command", "data"),
    [
        (lambda m: image_model(m, HEAD), "photos/ --preset yolo -o m.int8.onnx", "COCO"),
        (lambda m: image_model(m, HEAD, ultralytics("ab")), "photos/ -o m.int8.onnx", "COCO"),
        (lambda m: image_model(m, HEAD[..., 0]), "photos/ --preset imagenet", "sub-folder"),
        (lambda m: reranker(m.parent, {}), "texts.csv -o own-int8", "positive and negative"),
        (lambda m: answerer(m.parent, {}, {}), "texts.csv -o own-int8", "context and answers"),
        (lambda m: recogniser(m.parent), "clips/ -o own-int8", "metadata.csv"),
        (lambda m: save(m, ROWS), "rows.csv -o m.int8.onnx", "a column for each feature"),
    ],
)
def test_the_suggested_command_fits_the_model(tmp_path, make, command, data):
    found = suggest(load_model(make(tmp_path / "own" / "m.onnx")), needs_feeds=False)
    assert f"--data {command}" in found.command
    assert data in found.data


def test_inspect_prints_it(tmp_path):
    text = " ".join(printed("inspect", embedder(tmp_path / "own")).split())
    assert "--data texts.csv -o own-int8" in text
