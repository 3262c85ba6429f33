"""A language model's folder through the whole job."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.folders import write_lines
from tests.generation.clients import (
    divergence,
    log_chances,
    session,
    text_of,
    whole_logits,
    windows_of,
)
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
from tests.generation.models import END, POSITIONS, WORDS, sentences

pytestmark = pytest.mark.usefixtures("at_home")
INT4 = "quantize llama --data own.txt --weights int4 -o out"
MOST_KL = {"int8": 0.003, "int4": 0.25}


def kl_of(name, folder, data="held.txt"):
    text = Path(data).read_text()
    return divergence(log_chances(Path(name), text), log_chances(Path(folder), text))


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama", "genai", "odd"])
def test_the_folder_is_small_and_close_in_stock_onnx_runtime(made, name, weights):
    out = made(name, weights)
    assert 0 < kl_of(name, out) < MOST_KL[weights]
    assert f"{weights}_blocks" in treatments(out).values()
    assert model_bytes(out) < 0.45 * model_bytes(name)
    assert not float_matrices(out / "model.onnx")
    before, after = (
        {k: x for k, x in contents(folder).items() if ".onnx" not in k} for folder in (name, out)
    )
    assert after == before
    ours, theirs = (onnx.load(Path(folder, "model.onnx")).graph for folder in (name, out))
    assert (ours.input, ours.output) == (theirs.input, theirs.output)


@pytest.mark.parametrize(("name", "weights"), [("llama", "int8"), ("genai", "int4")])
def test_without_data_accuracy_is_said_to_be_unknown(name, weights):
    assert "UNMEASURED" in qtool(f"quantize {name} --weights {weights} -o out")
    assert not report_of("out")["metrics"]
    assert 0 < kl_of(name, "out") < 1.5 * MOST_KL[weights]


def test_data_makes_4_bits_closer(made):
    qtool("quantize genai --weights int4 -o out")
    assert kl_of("genai", made("genai")) < 0.9 * kl_of("genai", "out")


@pytest.mark.parametrize("name", ["llama", "genai"])
def test_metrics_through_the_cache_are_those_of_one_whole_call(made, name):
    qtool(f"eval {name} '{made(name)}' --data held.txt --engine onnxruntime --report e.report.json")
    text = Path("held.txt").read_text()
    before, after = log_chances(Path(name), text), log_chances(made(name), text)
    following = np.array(windows_of(text))[:, 1:, None]
    expected = {
        "perplexity": np.exp(-np.take_along_axis(after[:, :-1], following, 2).mean()),
        "kl": divergence(before, after),
        "token_agreement": np.mean(before.argmax(-1) == after.argmax(-1)),
    }
    assert measured("e") == pytest.approx(expected, rel=0.01)
    assert report_of("e")["data"]["measured_on"] == "held_out"


@pytest.mark.parametrize("name", ["llama", "genai", "odd"])
def test_qtools_engine_agrees_with_onnx_runtime(made, name):
    assert measured(made(name))["kl"] == pytest.approx(kl_of(name, made(name), "own.txt"), rel=0.03)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama", "genai"])
def test_a_tied_table_is_stored_once(made, name, weights):
    found = constants_of(made(name, weights) / "model.onnx").values()
    assert sum(len(WORDS) in x.shape and x.size >= 32 * len(WORDS) for x in found) == 1


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama", "genai", "odd"])
def test_onnx_runtime_runs_every_layer_in_blocks(made, name, weights):
    out = made(name, weights)
    session(out / "model.onnx", "optimised.onnx")
    layers = [x for x, how in treatments(out).items() if "MatMul" in x and "blocks" in how]
    assert len(nodes_of("optimised.onnx", "MatMulNBits")) == len(layers) > 5
    assert not nodes_of("optimised.onnx", "DequantizeLinear")
    assert bool(nodes_of(out / "model.onnx", "DequantizeLinear")) == (name == "llama")


def test_qoperator_writes_the_same_codes_with_no_dequantizer(made):
    qtool(f"{INT4} --format qoperator")
    assert not nodes_of("out/model.onnx", "DequantizeLinear")
    assert kl_of("llama", "out") == pytest.approx(kl_of("llama", made("llama")), rel=0.01)


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("--max-drop perplexity=50%", "--max-drop perplexity=0.1%"),
        ("--max-drop kl=0.3", "--max-drop kl=0.003"),
        ("--min-metric token_agreement=50%", "--min-metric token_agreement=99%"),
        ("--max-drop words_changed=99", "--max-drop words_changed=1"),
    ],
)
def test_each_metric_can_be_gated(made, holds, fails):
    command = f"eval llama '{made('llama')}' --data held.txt"
    assert "PASSED" in qtool(f"{command} {holds}")
    verdict = qtool(f"{command} {fails}", 1).split("FAILED")[1]
    assert re.split("[ =]", fails)[1] in verdict


def test_a_failed_gate_leaves_the_earlier_folder_and_a_rerun_replaces_it(made):
    shutil.copytree(made("llama", "int8"), "out")
    qtool(f"{INT4} --max-drop kl=0.003 --no-search", 1)
    assert contents("out") == contents(made("llama", "int8"))
    assert contents("out.rejected") == contents(made("llama"))
    qtool(INT4)
    assert contents("out") == contents(made("llama"))


def test_a_search_meets_a_budget_and_its_plan_repeats_it(made):
    assert kl_of("llama", made("llama")) > 0.03
    qtool(f"{INT4} --eval-data held.txt --max-drop kl=0.02 --save-plan plan.json")
    budget = report_of("out")["quantization"]["budget"]
    assert budget["met"]
    assert {(x["before"], x["after"]) for x in budget["moved"]} == {("int4_blocks", "int8_blocks")}
    assert kl_of("llama", "out") < 0.02
    qtool("quantize llama --data own.txt --plan plan.json -o again")
    assert contents("again") == contents("out")


def test_a_size_budget_is_spent(made):
    limit = model_bytes(made("llama")) + 8000
    qtool(f"{INT4} --max-size {limit}B")
    assert limit - 4000 < model_bytes("out") <= limit
    assert kl_of("llama", "out") < 0.7 * kl_of("llama", made("llama"))


def test_a_size_that_cannot_be_met_gives_no_larger_file(made):
    """Blocks of 128 have the fewest scales, but would be half empty here."""
    qtool("quantize llama --data own.txt -o out --max-size 5kB", 1)
    assert model_bytes("out.rejected") < 1.01 * model_bytes(made("llama", "int8"))


def test_a_broken_copy_fails_with_no_gate_set(made):
    shutil.copytree(made("genai", "int8"), "broken")
    qtool("eval genai broken --data held.txt")
    model = onnx.load("broken/model.onnx")
    for tensor in model.graph.initializer:
        if "codes" in tensor.name and "mlp" in tensor.name:
            tensor.raw_data = tensor.raw_data[::-1]
    onnx.save(model, "broken/model.onnx")
    assert "collapsed" in qtool("eval genai broken --data held.txt", 1)


@pytest.mark.parametrize(("pattern", "shape"), [("0.q/", (64, 64)), ("head", (64, len(WORDS)))])
def test_an_excluded_layer_stays_float_beside_those_that_share_with_it(pattern, shape):
    qtool(f"quantize llama --data own.txt -o out --exclude '*{pattern}*'")
    assert float_matrices("out/model.onnx") == [shape]
    assert kl_of("llama", "out") < MOST_KL["int8"]


def test_two_steps_and_shards_write_the_same_bytes(made):
    qtool("calibrate llama --data own.txt -o whole.calib")
    for index in (1, 2):
        qtool(f"calibrate llama --data own.txt --shard {index}/2 -o {index}.calib")
    qtool("merge 2.calib 1.calib -o merged.calib")
    assert Path("merged.calib").read_bytes() == Path("whole.calib").read_bytes()
    for weights in ("int8", "int4"):
        qtool(f"quantize llama --calibration merged.calib --weights {weights} -o {weights}")
        assert contents(weights) == contents(made("llama", weights))


def test_the_file_may_be_named_in_place_of_its_folder(made):
    qtool("quantize llama/model.onnx --data own.txt --weights int4 -o alone.onnx")
    assert Path("alone.onnx").read_bytes() == (made("llama") / "model.onnx").read_bytes()
    assert "token_agreement" in qtool("eval llama alone.onnx --data held.txt")


def test_conversations_calibrate_too():
    turns = ([{"role": "user", "content": text}] for text in sentences(8, 20))
    write_lines(Path("chats.jsonl"), ({"messages": messages} for messages in turns))
    assert "chat template" in qtool("quantize llama --data chats.jsonl -o out")
    assert kl_of("llama", "out") < MOST_KL["int8"]


def test_only_the_page_shows_texts_and_they_are_the_models_own(made):
    out = made("llama")
    first = report_of(out)["changes"]["listed"][0]["position"]
    ids = windows_of(Path("own.txt").read_text())[first][: POSITIONS // 2]
    page = Path(f"{out}.report.html").read_text(encoding="utf-8")
    words = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
    assert text_of(ids) in words
    for folder in (Path("llama"), out):
        model, written = session(folder / "model.onnx"), []
        while len(written) < 6 and END not in written:
            written.append(int(whole_logits(model, ids + written)[-1].argmax()))
        assert f"{'Int4' if folder == out else 'Float'} {text_of(written)}" in words
    qtool(f"{INT4} --hide-samples --report out.md --report out.xml")
    for path in (f"{out}.report.json", "out.report.html", "out.md", "out.xml"):
        assert not re.search(r"\bw\d+ w\d+", Path(path).read_text(encoding="utf-8"))


def test_inspect_asks_only_for_text(made):
    shown = qtool("inspect llama")
    assert "would quantize 9 of 11 layers" in shown
    assert "past_key_values" not in shown
    assert "quantized" in qtool(f"inspect '{made('llama')}'")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize llama --data own.txt --activations static", "--activations static does not"),
        ("quantize llama --data own.txt --target tensorrt", "--target tensorrt does not apply"),
        ("quantize llama --data own.txt --max-drop kl=10%", "Leave out the %"),
        ("quantize llama --data empty.txt", "holds no samples"),
        ("quantize llama --calibration other.calib", "made for another model"),
        ("quantize genai --calibration other.calib --per-tensor", "was made from text"),
        ("quantize quantized", "already quantized"),
        ("eval llama quantized --data own.txt --layers", "--layers cannot analyse"),
        ("eval llama merged --data own.txt", "different inputs"),
    ],
)
def test_wrong_use_is_explained(made, command, message):
    Path("empty.txt").touch()
    shutil.copytree(made("llama"), "quantized")
    if "other.calib" in command:
        qtool("calibrate genai --data own.txt --samples 2 -o other.calib")
    assert message in qtool(command + " -o out" * command.startswith("quantize"), 2)
    assert not Path("out").exists()


def test_a_cache_of_unknown_size_asks_for_the_config():
    Path("genai/genai_config.json").write_text("{}")
    assert "leaves the sizes of" in qtool("quantize genai --data own.txt -o out", 2)


def test_a_large_model_gets_the_same_verdict_from_one_runtime_at_a_time(made, monkeypatch):
    command = f"eval llama '{made('llama')}' --data held.txt --report"
    qtool(f"{command} together.report.json")
    monkeypatch.setattr("qtool.evaluation.compare.LARGE_MODEL_BYTES", 0)
    qtool(f"{command} apart.report.json")
    together, apart = report_of("together"), report_of("apart")
    assert set(apart["runtimes"]) == {"qtool", "onnxruntime"}
    assert (apart["runtimes"], apart["metrics"]) == (together["runtimes"], together["metrics"])
    assert apart["latency"]["onnxruntime_ms"] > 0


def test_four_bit_codes_go_into_the_data_file_of_a_large_model(made, monkeypatch):
    whole = made("llama")
    monkeypatch.setattr("qtool.graph.save.MAX_SINGLE_FILE_BYTES", 1 << 14)
    monkeypatch.setattr("qtool.graph.save._INLINE_BYTES", 1024)
    qtool("quantize llama --data own.txt --weights int4 -o split")
    tensors = onnx.load("split/model.onnx", load_external_data=False).graph.initializer
    codes = [
        x for x in tensors if x.data_type == onnx.TensorProto.UINT4 and x.name.endswith("codes")
    ]
    assert codes
    assert all(x.data_location == onnx.TensorProto.EXTERNAL for x in codes)
    assert measured("split") == measured(whole)
