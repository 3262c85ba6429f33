"""Tiny models in folders as Hugging Face's tools write them, and files of their data."""

import io
import json

import numpy as np
import onnx
import pyarrow
import soundfile
from PIL import Image
from pyarrow import parquet
from tokenizers import BertWordPieceTokenizer

from qtool.api.data import open_data_for
from qtool.data.options import DataOptions
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.runners import float_runner
from qtool.graph.load import load_model
from tests.data.helpers import written
from tests.engine.models import parse

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", ",", *(f"w{i}" for i in range(60))]
TEXT_INPUTS = "(int64[n, t] input_ids, int64[n, t] attention_mask)"
LETTERS = ["<pad>", "|", *"ABCD"]


def write_json(path, content):
    return written(path, json.dumps(content))


def write_lines(path, records):
    return written(path, "".join(json.dumps(record) + "\n" for record in records))


def write_parquet(path, columns, features=None, **options):
    table = pyarrow.table(columns)
    if features:
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    parquet.write_table(table, written(path, ""), **options)
    return path


def png(level, width=32, height=32):
    stored = io.BytesIO()
    Image.new("RGB", (width, height), (level,) * 3).save(stored, "PNG")
    return stored.getvalue()


def clip(values, rate=16000, kind="WAV"):
    stored = io.BytesIO()
    soundfile.write(stored, values, rate, format=kind)
    return stored.getvalue()


def save(path, text, metadata=None, **constants):
    model = parse(text, **constants)
    onnx.helper.set_model_props(model, metadata or {})
    return written(path, model.SerializeToString())


def write_tokenizer(folder, stale_length=None):
    tokenizer = BertWordPieceTokenizer({word: index for index, word in enumerate(WORDS)})
    if stale_length:
        tokenizer.enable_truncation(stale_length)
    return written(folder / "tokenizer.json", tokenizer.to_str())


def by_word(values, others=0.0):
    return np.array([values.get(word, others) for word in WORDS], np.float32)


def embedder(folder, name="model.onnx", seed=0):
    rng = np.random.default_rng(seed)
    body = """(float[n, t, 32] last_hidden_state) {
        rows = Gather(table, input_ids)
        last_hidden_state = MatMul(rows, weight)
    }"""
    table, weight = rng.normal(size=(len(WORDS), 32)), rng.normal(size=(32, 32))
    save(folder / name, f"{TEXT_INPUTS} => {body}", table=table, weight=weight)
    write_tokenizer(folder)
    return folder


def reranker(folder, scores):
    """A pair's score is the sum of its words' `scores`."""
    body = """(float[n, 1] logits) {
        each = Gather(table, input_ids)
        logits = ReduceSum(each, axes)
    }"""
    save(folder / "model.onnx", f"{TEXT_INPUTS} => {body}", table=by_word(scores), axes=[1])
    write_tokenizer(folder)
    return folder


def answerer(folder, starts, ends):
    body = """(float[n, t] start_logits, float[n, t] end_logits) {
        start_logits = Gather(starts, input_ids)
        end_logits = Gather(ends, input_ids)
    }"""
    tables = {"starts": by_word(starts, -5), "ends": by_word(ends, -5)}
    save(folder / "model.onnx", f"{TEXT_INPUTS} => {body}", **tables)
    write_tokenizer(folder)
    return folder


def recogniser(folder, heard=LETTERS):
    """Reads each value of a clip from `spoken` as a letter, and writes that of `heard`."""
    text = """(float[n, s] input_values) => (float[n, s, 6] logits) {
        scaled = Mul(input_values, steps)
        rounded = Round(scaled)
        index = Cast<to = 7>(rounded)
        logits = Gather(table, index)
    }"""
    table = np.eye(6)[[LETTERS.index(letter) for letter in heard]]
    save(folder / "model.onnx", text, steps=8.0, table=table)
    write_json(folder / "vocab.json", {letter: index for index, letter in enumerate(LETTERS)})
    write_json(folder / "preprocessor_config.json", {"sampling_rate": 16000, "do_normalize": False})
    return folder


def spoken(text):
    """Each letter lasts two steps, and a blank follows it."""
    letters = [LETTERS.index(letter) for letter in text.upper().replace(" ", "|")]
    return clip(np.array([[letter, letter, 0] for letter in letters]).ravel() / 8)


def image_model(path, outputs, metadata=None, size=32):
    """Gives `outputs[i]` for an image whose darkest grey is i."""
    shape = ", ".join(map(str, outputs.shape[1:]))
    text = f"""(float[n, 3, {size}, {size}] images) => (float[n, {shape}] output0) {{
        darkest = ReduceMin<axes = [1, 2, 3], keepdims = 0>(images)
        scaled = Mul(darkest, levels)
        rounded = Round(scaled)
        index = Cast<to = 7>(rounded)
        output0 = Gather(table, index)
    }}"""
    return save(path, text, metadata, levels=255.0, table=outputs.astype(np.float32))


def ultralytics(names, task="detect", **more):
    return {"names": str(dict(enumerate(names))), "task": task, "stride": "32", **more}


def data_for(model, source, **options):
    return open_data_for(load_model(model), source, DataOptions(**options), EvalOptions(threads=1))


class Pair:
    """Two float models, of which the second stands for the quantized one."""

    def __init__(self, before, after, source, data=None, **options):
        options = EvalOptions(threads=1, **options)
        self.data = data_for(before, source, **data or {})
        self.comparison = Comparison(load_model(before), self.data, options)
        self._run = float_runner(load_model(after), options)

    def scores(self, shards=1):
        """Shards take turns, so that they part every group."""
        first, *others = (
            self.comparison.tally({"": self._run}, shard=range(start, len(self.data), shards))
            for start in range(shards)
        )
        for other in others:
            first.merge(other)
        return first.scores(0.95)[""]

    def values(self):
        return {name: (x.float, x.quantized) for name, x in self.scores().metrics.items()}

    def check_shards_merge(self):
        whole, merged = self.scores(), self.scores(shards=3)
        assert merged.changes == whole.changes
        assert merged.classes == whole.classes
        assert list(merged.metrics) == list(whole.metrics)
        for a, b in zip(whole.metrics.values(), merged.metrics.values(), strict=True):
            np.testing.assert_allclose(
                (a.float, a.quantized, *a.drop_interval),
                (b.float, b.quantized, *b.drop_interval),
                atol=1e-12,
            )
