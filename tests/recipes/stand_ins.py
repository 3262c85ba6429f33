"""For each recipe, its data and a tiny model that is laid out like the real export.

Each function fills the working folder. Each model solves its task by design, with no training.
"""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow
import soundfile
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from PIL import Image
from pyarrow import parquet
from tokenizers import BertWordPieceTokenizer

from tests.generation import models as generative
from tests.generation.clients import own_text

COLOURS = ("red", "green", "blue")  # not in alphabetical order, so the class names matter
WORDS = [f"word{number}" for number in range(60)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *(f"[unused{n}]" for n in range(36))]
TOKENS = ["batch_size", "sequence_length"]
BERT_INPUTS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), TOKENS)
ALPHABET = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONI"]
TONES = {letter: 800 * number for number, letter in enumerate(ALPHABET[4:], 1)}


def image_classifier(rng):
    """A photo's class is its strongest colour."""
    for split in ("train", "val"):
        for index in range(24):
            pixels = rng.integers(0, 100, (30, 40, 3), np.uint8)
            pixels[..., index % 3] += rng.integers(60, 150, dtype=np.uint8)
            Image.fromarray(pixels).save(new(f"photos/{split}/{COLOURS[index % 3]}/{index}.jpg"))
    Path("classes.txt").write_text("\n".join(COLOURS))
    nodes = [
        make_node("Conv", ["image", "filters"], ["maps"], strides=[8, 8]),
        make_node("Relu", ["maps"], ["active"]),
        make_node("GlobalAveragePool", ["active"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["features"]),
        make_node("Gemm", ["features", "classes"], ["linear"]),
    ]
    weights = {
        "filters": np.eye(8, 3)[..., None, None] / 64 + rng.normal(0, 0.001, (8, 3, 8, 8)),
        "classes": 4 * np.eye(8, 3) + rng.normal(0, 0.1, (8, 3)),
    }
    save_model("classifier.onnx", nodes, {"image": [1, 3, 224, 224]}, {"linear": [1, 3]}, weights)


def detector(rng):
    """It finds coloured squares that fill a cell of its finest grid."""
    for split in ("train", "val"):
        images, boxes = [], []
        for index in range(12):
            # Wider than high, so that the letterbox moves every box.
            pixels, lines = rng.integers(0, 40, (48, 64, 3), np.uint8), ""
            for cell in rng.choice(48, 3, replace=False).tolist():
                y, x, colour = 8 * (cell // 8), 8 * (cell % 8), int(rng.integers(3))
                pixels[y : y + 8, x : x + 8, colour] = 255
                lines += f"{colour} {(x + 4) / 64} {(y + 4) / 48} {8 / 64} {8 / 48}\n"
                boxes.append({"image_id": index, "category_id": 5 * colour, "bbox": [x, y, 8, 8]})
            Image.fromarray(pixels).save(new(f"images/{split}/{index}.png"))
            new(f"labels/{split}/{index}.txt").write_text(lines)
            images.append({"id": index, "file_name": f"{index}.png", "width": 64, "height": 48})
        categories = [{"id": 5 * index, "name": name} for index, name in enumerate(COLOURS)]
        write_json(
            f"instances_{split}.json", images=images, annotations=boxes, categories=categories
        )
    Path("data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(COLOURS)}\n")

    colours = np.pad(24 * np.eye(3) - 8, ((4, 0), (0, 13)))
    anchors = [
        (x + stride / 2, y + stride / 2, stride, stride)
        for stride in (8, 16, 32)
        for y in range(0, 64, stride)
        for x in range(0, 64, stride)
    ]
    weights = {
        "filters": np.eye(16, 3)[..., None, None] / 64 + rng.normal(0, 1e-4, (16, 3, 8, 8)),
        "head": colours[..., None, None] + rng.normal(0, 0.01, (7, 16, 1, 1)),
        "bias": np.array([0.0] * 4 + [-8.0] * 3),
        "shape": np.int64([1, 7, 64]),
        "coarser": np.repeat([0.0, -9.0], [4 * 20, 3 * 20]).reshape(1, 7, 20),
        "parts": np.int64([4, 3]),
        "anchors": np.transpose(anchors),
    }
    nodes = [
        make_node("Conv", ["images", "filters"], ["maps"], strides=[8, 8]),
        make_node("Relu", ["maps"], ["features"]),
        make_node("Conv", ["features", "head", "bias"], ["grid"]),
        make_node("Reshape", ["grid", "shape"], ["finest"]),
        make_node("Concat", ["finest", "coarser"], ["cells"], axis=2),
        make_node("Split", ["cells", "parts"], ["offsets", "logits"], axis=1),
        make_node("Add", ["offsets", "anchors"], ["boxes"]),
        make_node("Sigmoid", ["logits"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    metadata = {
        "author": "Ultralytics",
        "task": "detect",
        "head": "Detect",
        "stride": "32",
        "imgsz": "[64, 64]",
        "names": str(dict(enumerate(COLOURS))),
        "args": "{'batch': 1, 'nms': None, 'dynamic': False}",
        "end2end": "False",
    }
    shapes = {"images": [1, 3, 64, 64]}, {"output0": [1, 7, 84]}
    save_model("best.onnx", nodes, *shapes, weights, metadata)


def embedding_model(rng):
    """Each word has its own direction, so texts that share words lie close together."""
    for name in ("train", "test"):
        texts = [(*overlapping(rng, shared), shared / 5) for shared in rng.integers(6, size=48)]
        write_parquet(f"{name}.parquet", ("sentence1", "sentence2", "score"), texts)
    write_parquet("texts.parquet", ["text"], [overlapping(rng, 0)[:1] for _ in range(24)])
    write_bert_files("minilm", "BertModel")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in modules]
    Path("minilm/modules.json").write_text(json.dumps(listed))
    write_json("minilm/1_Pooling/config.json", embedding_dimension=64, pooling_mode="mean")
    write_json("minilm/sentence_bert_config.json", max_seq_length=16)
    nodes, weights = word_encoder(rng, "last_hidden_state")
    outputs = {"last_hidden_state": [*TOKENS, 64]}
    save_model("minilm/onnx/model.onnx", nodes, BERT_INPUTS, outputs, weights)


def reranker(rng):
    """A pair's score grows with the number of words that the query and the document share."""
    for name in ("train", "test"):
        rows = []
        for _ in range(16):
            words = rng.permutation(WORDS)
            query, positive, *negatives = (" ".join(words[n : n + 5]) for n in (0, 1, 3, 4, 20))
            rows.append((query, [positive], negatives))
        write_parquet(f"{name}.parquet", ("query", "positive", "negative"), rows)
    write_bert_files("reranker", "BertForSequenceClassification")
    nodes, weights = word_encoder(rng, "hidden")
    nodes += [
        make_node("Sub", ["attention_mask", "token_type_ids"], ["in_query"]),
        make_node("Mul", ["attention_mask", "token_type_ids"], ["in_document"]),
    ]
    for text in ("query", "document"):
        nodes += [
            make_node("Cast", [f"in_{text}"], [f"{text}_mask"], to=TensorProto.FLOAT),
            make_node("Einsum", [f"{text}_mask", "hidden"], [text], equation="bt,btw->bw"),
        ]
    nodes += [
        make_node("Mul", ["query", "document"], ["products"]),
        make_node("Gemm", ["products", "ones", "bias"], ["logits"]),
    ]
    weights |= {"ones": np.ones((64, 1)), "bias": np.array([-2.5])}
    save_model("reranker/model.onnx", nodes, BERT_INPUTS, {"logits": ["batch_size", 1]}, weights)


def speech_recognition(rng):
    """Each letter is a tone, and silence is the blank."""
    for split in ("train", "test"):
        rows = [("file_name", "transcription")]
        for index in range(8):
            words = ["".join(rng.choice(ALPHABET[5:], 3)) for _ in range(3)]
            # At 22,050 Hz, so that the tones are right only after resampling.
            times = np.arange(3 * 441) / 22050
            tones = [np.sin(2 * np.pi * TONES[letter] * times) for letter in "|".join(words)]
            clip = np.pad(tones, ((0, 0), (0, 441))).ravel() / 2
            clip += rng.normal(0, 0.005, clip.size)
            soundfile.write(new(f"clips/{split}/{index}.flac"), clip, 22050)
            rows.append((f"{index}.flac", ", ".join(words).capitalize() + "."))
        write_csv(f"clips/{split}/metadata.csv", rows)
    write_json("wav2vec2/config.json", model_type="wav2vec2", architectures=["Wav2Vec2ForCTC"])
    write_json("wav2vec2/vocab.json", **{letter: index for index, letter in enumerate(ALPHABET)})
    write_json("wav2vec2/tokenizer_config.json", pad_token="<pad>", word_delimiter_token="|")
    write_json(
        "wav2vec2/preprocessor_config.json",
        feature_extractor_type="Wav2Vec2FeatureExtractor",
        do_normalize=True,
        feature_size=1,
        sampling_rate=16000,
    )
    phases = 2 * np.pi * np.outer(list(TONES.values()), np.arange(320)) / 16000
    weights = {
        "axis": np.int64([1]),
        "filters": np.vstack([np.sin(phases), np.cos(phases)])[:, None] / 160,
        "letters": 4 * np.tile(np.eye(len(TONES), len(ALPHABET), 4), (2, 1)),
        "bias": 3 * np.eye(len(ALPHABET))[0],
    }
    nodes = [
        make_node("Unsqueeze", ["input_values", "axis"], ["channel"]),
        make_node("Conv", ["channel", "filters"], ["responses"], strides=[320]),
        make_node("Abs", ["responses"], ["levels"]),
        make_node("Transpose", ["levels"], ["steps"], perm=[0, 2, 1]),
        make_node("MatMul", ["steps", "letters"], ["heard"]),
        make_node("Add", ["heard", "bias"], ["logits"]),
    ]
    outputs = {"logits": ["batch_size", "steps", len(ALPHABET)]}
    save_model("wav2vec2/model.onnx", nodes, {"input_values": TOKENS}, outputs, weights)


def whisper(rng):
    generative.seq2seq(Path("whisper"), speech=True)
    for split in ("train", "test"):
        for index in range(6):
            soundfile.write(new(f"clips/{split}/{index}.wav"), rng.normal(0, 0.1, 8000), 16000)


def language_model(rng):
    """Its texts are its own, so that it predicts them better than chance."""
    folder = generative.llama(Path("smollm2"))
    for seed, split in enumerate(("train", "test")):
        Path(f"{split}.txt").write_text(own_text(folder, 12, seed=seed))


def scikit_learn(rng):
    """Only the data: three clusters, with one cell in twelve empty. The recipe trains the model."""
    centres, units = rng.normal(0, 3, (3, 8)), 10.0 ** np.arange(-3, 5)
    for name, order in (("train", 1), ("test", -1)):
        rows = [[*(f"sensor{number}" for number in range(8)), "label"]]
        for index in range(210):
            values = rng.normal(centres[index % 3]) * units
            rows.append([*("" if rng.random() < 1 / 12 else x for x in values), COLOURS[index % 3]])
        write_csv(f"{name}.csv", [row[::order] for row in rows])


def word_encoder(rng, output):
    """Gives each word a unit vector at right angles to the others, and each marker zeros."""
    table, turn = (np.linalg.qr(rng.normal(size=(64, 64)))[0] for _ in range(2))
    table[:4] = 0
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["words"]),
        make_node("MatMul", ["words", "turn"], [output]),
    ]
    return nodes, {"table": np.pad(table, ((0, len(VOCABULARY) - 64), (0, 0))), "turn": turn}


def overlapping(rng, shared):
    words = rng.permutation(WORDS)
    return " ".join(words[:5]), " ".join(words[5 - shared : 10 - shared])


def write_bert_files(folder, architecture):
    tokenizer = BertWordPieceTokenizer({word: index for index, word in enumerate(VOCABULARY)})
    tokenizer.save(str(new(f"{folder}/tokenizer.json")))
    write_json(f"{folder}/tokenizer_config.json", model_max_length=512, pad_token="[PAD]")
    write_json(f"{folder}/config.json", model_type="bert", architectures=[architecture])


def save_model(path, nodes, inputs, outputs, weights, metadata=None):
    """`inputs` and `outputs` map names to shapes."""

    def described(shapes):
        for name, shape in shapes.items():
            kind = TensorProto.INT64 if name in BERT_INPUTS else TensorProto.FLOAT
            yield helper.make_tensor_value_info(name, kind, shape)

    stored = [
        numpy_helper.from_array(np.float32(array) if array.dtype.kind == "f" else array, name)
        for name, array in weights.items()
    ]
    graph = helper.make_graph(nodes, "main", [*described(inputs)], [*described(outputs)], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, new(path))


def write_json(path, **content):
    new(path).write_text(json.dumps(content))


def write_csv(path, rows):
    with new(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_parquet(path, columns, rows):
    parquet.write_table(
        pyarrow.table(list(map(list, zip(*rows, strict=True))), list(columns)), path
    )


def new(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
