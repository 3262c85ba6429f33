"""Models in several files, whose decoders are merged or separate."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.data.helpers import written
from tests.engine.models import sqnr_db
from tests.generation.clients import Answerer, session
from tests.generation.kit import (
    constants_of,
    contents,
    float_matrices,
    measured,
    model_bytes,
    nodes_of,
    qtool,
    report_of,
    treatments,
)
from tests.generation.models import ENCODER, FIRST, LATER, MERGED, WORDS, sentences

pytestmark = pytest.mark.usefixtures("at_home")
LEAST_DB = {"int8": 33, "int4": 14}
UNSEEN = sentences(6, seed=1)


def closeness(name, folder):
    """In dB, along the float model's own answers."""
    before, after = (Answerer(Path(x), merged=name != "separate") for x in (name, folder))
    expected = [before.steps(text) for text in UNSEEN]
    found = [after.steps(t, x.argmax(1).tolist()) for t, x in zip(UNSEEN, expected, strict=True)]
    return sqnr_db(np.concatenate(expected), np.concatenate(found))


def edits(ours, theirs):
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        last, row = row, [count]
        for at, other in enumerate(theirs):
            row.append(min(last[at] + (word != other), last[at + 1] + 1, row[-1] + 1))
    return row[-1]


@pytest.mark.parametrize(("name", "weights"), [("merged", "int4"), ("separate", "int8")])
def test_the_folder_answers_alike_in_stock_onnx_runtime(made, name, weights):
    out = made(name, weights)
    assert LEAST_DB[weights] < closeness(name, out) < 60
    assert set(contents(out)) == set(contents(name))
    assert model_bytes(out) < 0.45 * model_bytes(name)


def test_without_data_every_file_is_quantized_or_left_out():
    for name in ("decoder_model_fp16.onnx", "encoder_model_quantized.onnx"):
        shutil.copy(Path("both", ENCODER), Path("both", name))
    assert "UNMEASURED" in qtool("quantize both -o out")
    assert closeness("both", "out") > LEAST_DB["int8"]
    found = {path.name: float_matrices(path) for path in Path("out").glob("*.onnx*")}
    assert found == {name: [] for name in (ENCODER, MERGED, FIRST, LATER)}


def test_every_branch_and_file_has_the_same_codes(made):
    out = made("both")
    merged, separate = Answerer(out), Answerer(out, merged=False)
    for text in UNSEEN:
        np.testing.assert_allclose(merged.steps(text), separate.steps(text), atol=1e-4)
    tables = [
        [x.tobytes() for x in constants_of(path).values() if x.ndim == 3 and len(x) == len(WORDS)]
        for path in out.glob("*.onnx")
    ]
    assert tables == [[tables[0][0]]] * 4


def test_branches_share_one_copy_of_their_weights(made):
    path = made("both") / MERGED
    assert not nodes_of(path, "DequantizeLinear")
    codes = [x.tobytes() for name, x in constants_of(path).items() if "codes" in name]
    assert len(set(codes)) == len(codes) == 9
    assert len(nodes_of(path, "MatMulNBits")) == 9 + 7


@pytest.mark.parametrize("name", [ENCODER, MERGED, FIRST, LATER])
def test_onnx_runtime_unpacks_no_layer(made, name):
    session(made("both") / name, "optimised.onnx")
    assert nodes_of("optimised.onnx", "MatMulNBits")
    assert not nodes_of("optimised.onnx", "DequantizeLinear")
    assert not float_matrices("optimised.onnx")


def test_word_errors_are_those_of_each_models_own_text(made):
    out, texts = made("merged"), sentences(12, seed=2)
    before, after = (
        [answer(text).split() for text in texts] for answer in map(Answerer, (Path("merged"), out))
    )
    right = [[*words[:-1], "w0", "w1"] for words in before]
    rows = (f"{text},{' '.join(words)}\n" for text, words in zip(texts, right, strict=True))
    written(Path("d.csv"), "text,target\n" + "".join(rows))
    command = f"eval merged '{out}' --data d.csv --engine onnxruntime --allow-collapse"
    qtool(f"{command} --max-drop words_changed=90 --max-drop wer=90 --report e.report.json")
    for metric, wanted in (("words_changed", before), ("wer", right)):
        expected = sum(map(edits, wanted, after)) / sum(map(len, wanted))
        assert measured("e")[metric] == pytest.approx(expected)
        assert expected > 0
        assert f"{metric} rise is" in qtool(f"{command} --max-drop {metric}=0.5", 1)


def test_a_search_lowers_the_divergence_and_its_plan_repeats_it(made):
    limit = measured(made("merged"))["kl"] / 4
    command = "quantize merged --data lines.txt"
    qtool(f"{command} --weights int4 --max-drop kl={limit} -o a --save-plan p")
    assert report_of("a")["quantization"]["budget"]["moved"]
    assert closeness("merged", "a") > closeness("merged", made("merged")) + 3
    qtool(f"{command} --plan p -o b")
    assert contents("b") == contents("a")


def test_a_size_budget_counts_every_file(made):
    limit = model_bytes(made("merged")) + 16000
    qtool(f"quantize merged --weights int4 --max-size {limit}B -o out")
    assert limit - 8000 < model_bytes("out") <= limit


def test_a_fault_that_only_later_tokens_meet_is_found(made):
    shutil.copytree(made("separate", "int8"), "broken")
    command = "eval separate broken --data lines.txt --max-drop kl=0.01"
    qtool(command)
    model = onnx.load(Path("broken", LATER))
    codes = next(x for x in model.graph.initializer if x.name.endswith("self.out/MatMul_codes"))
    codes.raw_data = codes.raw_data[::-1]
    onnx.save(model, Path("broken", LATER))
    qtool(command, 1)


def test_an_exclusion_holds_in_every_file_and_a_rerun_replaces_them_all(made):
    shutil.copytree(made("both"), "out")
    qtool("quantize both -o out --exclude '*self.key*'")
    found = {path.name: float_matrices(path) for path in Path("out").glob("*.onnx")}
    assert found == {ENCODER: [], **{name: [(64, 64)] for name in (MERGED, FIRST, LATER)}}
    assert closeness("both", "out") > LEAST_DB["int8"]


def test_two_steps_and_shards_write_the_same_bytes(made):
    qtool("calibrate merged --data lines.txt -o whole.calib")
    for index in (1, 2):
        qtool(f"calibrate merged --data lines.txt --shard {index}/2 -o {index}.calib")
    qtool("merge 2.calib 1.calib -o merged.calib")
    assert Path("merged.calib").read_bytes() == Path("whole.calib").read_bytes()
    qtool("quantize merged --calibration merged.calib --weights int4 -o out")
    assert contents("out") == contents(made("merged"))


def test_the_files_may_lie_in_a_folder_called_onnx(made):
    Path("merged/onnx").mkdir()
    for name in (ENCODER, MERGED):
        Path("merged", name).rename(Path("merged/onnx", name))
    qtool("quantize merged --data lines.txt --weights int4 -o out")
    assert contents("out/onnx") == {x: (made("merged") / x).read_bytes() for x in (ENCODER, MERGED)}
    assert Path("out/tokenizer.json").is_file()


def test_clips_need_no_transcripts(made):
    out = made("speech", "int8")
    assert measured(out)["words_changed"] < 0.1
    assert 0 < measured(out)["kl"] < 0.002
    assert treatments(out)["/conv/Conv"] == "weight_only"
    assert not float_matrices(out / ENCODER)


def test_only_the_page_shows_the_answers(made):
    out, answer = made("merged"), Answerer(Path("merged"))
    text = sentences(12)[report_of(out)["changes"]["listed"][0]["position"]]
    page = Path(f"{out}.report.html").read_text(encoding="utf-8")
    assert f"{text} Float {answer(text)} Int4" in " ".join(re.sub("<[^>]*>", " ", page).split())
    qtool(f"eval merged '{out}' --data lines.txt --hide-samples --report e.html --report e.md")
    for path in (f"{out}.report.json", "e.html", "e.md"):
        assert not re.search(r"\bw\d+ w\d+", Path(path).read_text(encoding="utf-8"))


def test_inspect_takes_the_folder(made):
    assert "would quantize 15 of 22 layers" in qtool("inspect merged")
    assert "MatMulNBits" in qtool(f"inspect '{made('merged')}'")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize merged -o out.onnx", "must be a folder"),
        ("quantize merged -o out --per-tensor", "--per-tensor does not apply"),
        ("quantize merged --data lines.txt -o out --metric perplexity", "use kl or words_changed"),
        (f"quantize merged/{MERGED} --data lines.txt -o out.onnx", "given the model's folder"),
        ("quantize separate -o out", f"has no {ENCODER}"),
        ("eval merged llama --data lines.txt", "not laid out like it"),
    ],
)
def test_wrong_use_is_explained(command, message):
    Path("separate", ENCODER).unlink()
    assert message in qtool(command, 2)
    assert not list(Path().glob("out*"))
