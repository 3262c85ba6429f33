"""What a model's folder says is followed with no flag."""

import numpy as np
import pytest
from PIL import Image

from qtool.errors import QtoolError
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.runners import float_runner
from qtool.graph.load import load_model
from tests.data.helpers import column, labels, written
from tests.folders import (
    TEXT_INPUTS,
    WORDS,
    Pair,
    data_for,
    embedder,
    image_model,
    save,
    write_json,
    write_tokenizer,
)


@pytest.fixture
def texts(tmp_path):
    return written(tmp_path / "d.txt", "".join(f"w{i} w{i + 1} w{i + 9}\n" for i in range(8)))


@pytest.mark.parametrize(
    ("sentence", "tokenizer", "positions", "expected"),
    [(12, 20, 99, 12), (None, 20, 99, 20), (None, 10**30, 99, 8), (None, 20, 16, 16)],
)
def test_where_texts_are_cut(tmp_path, sentence, tokenizer, positions, expected):
    folder = embedder(tmp_path / "m", "onnx/model.onnx")
    write_tokenizer(folder, stale_length=8)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": sentence})
    write_json(folder / "tokenizer_config.json", {"model_max_length": tokenizer})
    write_json(folder / "config.json", {"max_position_embeddings": positions})
    path = written(tmp_path / "d.txt", "w1 " * 50)
    for model in (folder, folder / "onnx" / "model.onnx"):
        assert column(data_for(model, path), "input_ids").shape == (1, expected)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({}, lambda x: x.mean(1)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[:, 0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[:, -1]),
        ({"pooling_mode": ["max", "mean"]}, lambda x: np.hstack([x.max(1), x.mean(1)])),
    ],
)
def test_the_pooling_file(tmp_path, texts, settings, pool):
    models = embedder(tmp_path / "a"), embedder(tmp_path / "b", seed=1)
    write_json(models[0] / "1_Pooling" / "config.json", settings)
    pair = Pair(*models, texts)
    feeds = next(pair.data.batches(8)).feeds
    runs = (float_runner(load_model(model), EvalOptions(threads=1)) for model in models)
    a, b = (pool(run(feeds)["last_hidden_state"]) for run in runs)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert pair.values()["embedding_cosine"][1] == pytest.approx(cosines.mean(), abs=1e-5)


def test_the_models_own_sentence_embedding_comes_first(tmp_path, texts):
    body = """(float[n, t, 32] token_embeddings, float[n, 32] sentence_embedding) {
        token_embeddings = Gather(table, input_ids)
        sentence_embedding = ReduceMax<axes = [1], keepdims = 0>(token_embeddings)
    }"""
    folder = embedder(tmp_path / "m")
    save(folder / "model.onnx", f"{TEXT_INPUTS} => {body}", table=np.eye(len(WORDS), 32))
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": "cls"})
    assert Pair(folder, folder, texts).scores().task_output == "sentence_embedding"
    assert Pair(folder, folder, texts, pooling="cls").scores().task_output == "token_embeddings"


@pytest.mark.parametrize("is_masked", [False, True])
def test_only_a_causal_model_gets_perplexity(tmp_path, texts, is_masked):
    body = f"""(float[n, t, {len(WORDS)}] logits) {{
        rows = Gather(table, input_ids)
        mixed = CumSum<reverse = {int(is_masked)}>(rows, axis)
        logits = MatMul(mixed, weight)
    }}"""
    table = np.random.default_rng(0).normal(size=(len(WORDS), 8))
    save(
        tmp_path / "m" / "model.onnx",
        f"{TEXT_INPUTS} => {body}",
        table=table,
        weight=table.T,
        axis=1,
    )
    write_tokenizer(tmp_path / "m")
    pair = Pair(tmp_path / "m", tmp_path / "m", texts)
    assert list(pair.values()) == ["perplexity"] * (not is_masked) + ["token_accuracy"]
    if is_masked:
        hidden = column(pair.data, "input_ids") == WORDS.index("[MASK]")
        assert (hidden.sum(1) == 1).all()
        assert np.array_equal(np.array(labels(pair.data)) >= 0, hidden)
        with pytest.raises(QtoolError, match="perplexity"):
            Pair(tmp_path / "m", tmp_path / "m", texts, metric=["perplexity"])


PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8))
PROCESSOR = {"size": {"height": 32, "width": 32}, "image_mean": 0.5, "image_std": 0.25}


def prepared(folder, name, settings, **options):
    image_model(folder / "m" / "model.onnx", np.zeros((1, 2)))
    write_json(folder / "m" / name, settings)
    PHOTO.save(written(folder / "photos" / "a.png", ""))
    data = data_for(folder / "m", folder / "photos", **options)
    return (column(data, "images")[0].transpose(1, 2, 0) * 0.25 + 0.5) * 255


def test_processor_config(tmp_path):
    found = prepared(tmp_path, "processor_config.json", {"image_processor": PROCESSOR})
    np.testing.assert_allclose(found, PHOTO.resize((32, 32), Image.BILINEAR), atol=0.01)


def test_timm_config(tmp_path):
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    found = prepared(tmp_path, "config.json", {"pretrained_cfg": settings})
    expected = PHOTO.resize((40, 40), Image.BICUBIC).crop((4, 4, 36, 36))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_processor_with_unknown_steps_is_refused_until_they_are_given(tmp_path):
    levit = "preprocessor_config.json", PROCESSOR | {"image_processor_type": "LevitImageProcessor"}
    with pytest.raises(QtoolError, match="is for LevitImageProcessor"):
        prepared(tmp_path, *levit)
    found = prepared(tmp_path, *levit, resize=80, crop=32, mean=[0.5], std=[0.25])
    np.testing.assert_allclose(found, PHOTO.crop((24, 24, 56, 56)), atol=0.01)


def test_class_names_come_from_config_json(tmp_path):
    folder = image_model(tmp_path / "m" / "model.onnx", np.zeros((1, 2))).parent
    write_json(folder / "config.json", {"model_type": "vit", "id2label": {"0": "dog", "1": "cat"}})
    for name in ("cat", "dog"):
        PHOTO.save(written(tmp_path / "photos" / name / "a.png", ""))
    assert labels(data_for(folder, tmp_path / "photos")) == [1, 0]
