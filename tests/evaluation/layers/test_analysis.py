import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_graph, make_node, make_tensor_value_info

import qtool
from qtool.cli.eval import command
from qtool.data.sources import open_dataset
from qtool.errors import QtoolError
from qtool.evaluation.layers.analysis import LayerAnalysis
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise
from qtool.measure.error import sqnr_db
from qtool.runtime import OrtSession
from tests.evaluation.kit import save_model
from tests.fragile import LAYERS, WIDTH, perceptron, samples

RNG = np.random.default_rng(0)
IMAGES = {"x": RNG.standard_normal((16, 4, 8, 8), np.float32)}
IDS = RNG.integers(1, 200, (16, 6))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def convolutions(path):
    """Uneven channels, so that qtool rescales them, and a residual Add."""
    uneven = np.logspace(-1, 1, 8, dtype=np.float32).reshape(-1, 1, 1, 1)
    weights = {"a": normal(8, 4, 3, 3) * uneven, "b": normal(8, 1, 3, 3) / uneven}
    weights |= {"c": normal(4, 8, 1, 1) / 20, "d": normal(4, 3, 2, 2), "bias": normal(8)}
    nodes = [
        make_node("Conv", ["x", "a", "bias"], ["x1"], "first", pads=[1] * 4),
        make_node("Relu", ["x1"], ["x2"]),
        make_node("Conv", ["x2", "b"], ["x3"], "depthwise", pads=[1] * 4, group=8),
        make_node("Conv", ["x3", "c"], ["x4"], "project"),
        make_node("Add", ["x4", "x"], ["x5"]),
        make_node("Relu", ["x5"], ["x6"]),
        make_node("ConvTranspose", ["x6", "d"], ["y"], "up", strides=[2, 2]),
    ]
    return save_model(path, nodes, IMAGES, {"y": normal(1, 3, 16, 16)}, weights)


def encoder(path):
    """A table, and a LayerNorm whose uneven, shifted channels qtool smooths."""
    gain = np.logspace(-1, 1, 16, dtype=np.float32)
    weights = {"table": normal(200, 16), "gain": gain, "offset": 5 * gain}
    weights |= {"w1": normal(16, 24) / gain[:, None], "b1": normal(24), "w2": normal(24, 16) / 20}
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["rows"], "embed"),
        make_node("LayerNormalization", ["rows", "gain", "offset"], ["normal"]),
        make_node("MatMul", ["normal", "w1"], ["product"], "expand"),
        make_node("Add", ["product", "b1"], ["wide"]),
        make_node("Relu", ["wide"], ["positive"]),
        make_node("MatMul", ["positive", "w2"], ["y"], "shrink"),
    ]
    inputs = {"input_ids": IDS, "attention_mask": IDS}
    return save_model(path, nodes, inputs, {"y": normal(1, 6, 16)}, weights)


def text(ids=IDS, real=6):
    return {"input_ids": ids, "attention_mask": np.tile(np.arange(6) < real, (16, 1)).astype(int)}


def analysis_of(model, quantized, data):
    file = load_model(model)
    analysis = LayerAnalysis(normalise(file), load_model(quantized), EvalOptions())
    return analysis, open_dataset(data, file.inputs, outputs=file.outputs)


def costs(model, quantized, data):
    analysis, dataset = analysis_of(model, quantized, data)
    return {cost.name: cost for cost in analysis.run(dataset, len(dataset)).layers}


def measured_sqnr(model, quantized, data):
    """Sample by sample, with the arithmetic that the file states."""
    config = {"session.disable_quant_qdq": "1", "session.x64quantprecision": "1"}
    calls = [{name: x[i : i + 1] for name, x in data.items()} for i in range(16)]
    expected, actual = (
        np.concatenate([session.run(feeds)["y"] for feeds in calls])
        for session in (OrtSession(model), OrtSession(quantized, config=config))
    )
    return sqnr_db(np.sum(expected**2), np.sum((actual - expected) ** 2))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    model = perceptron(folder / "float.onnx", "weights")
    options = {"activations": "static", "min_int8_share": 1, "allow_collapse": True}
    qtool.quantize(model, folder / "int8.onnx", data=samples(64), **options)
    return model, folder / "int8.onnx"


@pytest.mark.parametrize("file_format", ["qdq", "qoperator"])
@pytest.mark.parametrize(
    ("build", "data", "name", "activations"),
    [
        *((convolutions, IMAGES, name, "auto") for name in ("first", "project", "up")),
        (encoder, text(), "embed", "auto"),
        (encoder, text(), "expand", "static"),
        (encoder, text(), "shrink", "dynamic"),
    ],
)
def test_a_cost_is_that_of_quantizing_the_layer_alone(
    tmp_path, build, data, name, activations, file_format
):
    model, alone = build(tmp_path / "float.onnx"), tmp_path / "alone.onnx"
    options = {"include": name, "activations": activations, "format": file_format}
    qtool.quantize(model, alone, data=data, **options)
    (cost,) = costs(model, alone, data).values()
    assert cost.name == name
    assert cost.output_sqnr_db == pytest.approx(measured_sqnr(model, alone, data), abs=0.1)
    assert cost.accumulated_sqnr_db == pytest.approx(cost.local_sqnr_db, abs=0.1)


@pytest.mark.parametrize(
    ("build", "data", "first", "last"),
    [(convolutions, IMAGES, "first", "up"), (encoder, text(), "embed", "shrink")],
)
def test_rescaled_tensors_are_compared_in_the_float_models_terms(
    tmp_path, build, data, first, last
):
    model, quantized = build(tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    report = qtool.quantize(model, quantized, data=data)
    assert "qtool.channel_maps" in load_model(quantized).model.metadata_props
    found = costs(model, quantized, data)
    assert min(min(x.local_sqnr_db, x.accumulated_sqnr_db) for x in found.values()) > 25
    assert found[first].accumulated_sqnr_db == pytest.approx(found[first].local_sqnr_db, abs=0.1)
    whole = measured_sqnr(model, quantized, data)
    assert found[last].accumulated_sqnr_db == pytest.approx(whole, abs=0.1)
    in_report = {x.name: x.local_sqnr_db for x in report.quantization.layers}
    assert in_report == pytest.approx({x.name: x.local_sqnr_db for x in found.values()}, abs=0.01)


@pytest.mark.parametrize("file_format", ["qdq", "qoperator"])
@pytest.mark.parametrize(
    ("build", "data", "names"),
    [
        (convolutions, IMAGES, ["first", "depthwise", "project", "up"]),
        (encoder, text(), ["embed", "expand", "shrink"]),
    ],
)
def test_files_of_the_first_release(tmp_path, build, data, names, file_format):
    model = build(tmp_path / "float.onnx")
    stored = Path(__file__).with_name("fixtures") / f"{build.__name__}-{file_format}.onnx"
    found = costs(model, stored, data)
    assert found.keys() == set(names)
    assert min(cost.local_sqnr_db for cost in found.values()) > 28
    first, last = found[names[0]], found[names[-1]]
    assert first.accumulated_sqnr_db == pytest.approx(first.local_sqnr_db, abs=0.1)
    assert last.accumulated_sqnr_db == pytest.approx(measured_sqnr(model, stored, data), abs=0.1)


def test_padding_counts_nowhere(tmp_path):
    model, quantized = encoder(tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    qtool.quantize(model, quantized, data=text(real=3), activations="static")
    other_padding = np.where(np.arange(6) < 3, IDS, 0)
    assert costs(model, quantized, text(real=3)) == costs(model, quantized, text(other_padding, 3))


def test_clipping_is_counted_and_blamed(pair):
    louder = {"x": samples(16)["x"].clip(-1, 1)}
    louder["x"][:, : WIDTH // 4] = 50
    cost = costs(*pair, louder)["fc0"]
    assert (cost.clipping_rate, cost.blame) == (0.25, "activations")


def test_the_sums_of_shards_merge(pair):
    analysis, dataset = analysis_of(*pair, samples(6))
    merged, rest = (analysis.tally(dataset.subset(part)) for part in ([0, 3], [1, 2, 4, 5]))
    merged.merge(pickle.loads(pickle.dumps(rest)))
    whole, parts = analysis.rank(analysis.tally(dataset)), analysis.rank(merged)
    assert parts.samples == whole.samples == 6
    for ours, theirs in zip(parts.layers, whole.layers, strict=True):
        assert ours.model_dump() == pytest.approx(theirs.model_dump())


def test_the_command_says_how_many_seeded_samples_it_used(pair, tmp_path):
    np.savez(tmp_path / "data.npz", **samples(40))

    def run(*options):
        arguments = [*map(str, pair), "--data", str(tmp_path / "data.npz"), "--layers", *options]
        return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout

    assert "From 32 samples" in " ".join(run().split())
    first, again, other = (
        json.loads(run("--json", "--layer-samples", "6", "--seed", seed)) for seed in "112"
    )
    assert first["layer_samples"] == 6
    assert first["layers"] == again["layers"] != other["layers"]


def test_an_output_of_class_numbers_is_judged_by_the_scores_behind_it(tmp_path):
    proto = onnx.load(perceptron(tmp_path / "float.onnx", "weights"))
    proto.graph.node.append(make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0))
    proto.graph.output[0].CopyFrom(make_tensor_value_info("best", onnx.TensorProto.INT64, ["n"]))
    onnx.save(proto, tmp_path / "float.onnx")
    options = {"data": samples(32), "min_int8_share": 1, "allow_collapse": True}
    qtool.quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", **options)
    assert next(iter(costs(tmp_path / "float.onnx", tmp_path / "int8.onnx", samples(8)))) == "fc2"


def test_a_layer_in_a_branch_is_named_as_left_out(tmp_path):
    def branch(name, *node):
        result = make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return make_graph([make_node(*node, [name], f"{name}_node")], name, [], [result])

    bodies = {
        "then_branch": branch("taken", "MatMul", ["h", "v"]),
        "else_branch": branch("skipped", "Neg", ["h"]),
    }
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"], "outer"),
        make_node("ReduceL1", ["x"], ["total"], keepdims=0),
        make_node("Cast", ["total"], ["flag"], to=onnx.TensorProto.BOOL),
        make_node("If", ["flag"], ["y"], **bodies),
    ]
    weights = {"w": normal(WIDTH, WIDTH), "v": normal(WIDTH, WIDTH, seed=1)}
    model = save_model(tmp_path / "float.onnx", nodes, samples(1), {"y": normal(1, WIDTH)}, weights)
    qtool.quantize(model, tmp_path / "int8.onnx", data=samples(16))
    report = qtool.evaluate(model, tmp_path / "int8.onnx", samples(8), layers=True)
    assert [(x.name, 25 < x.output_sqnr_db < 60) for x in report.layers] == [("outer", True)]
    assert any("taken_node (inside an If" in warning for warning in report.warnings)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "16-bit"])
def test_files_of_onnx_runtimes_quantizer(tmp_path, form):
    peer = pytest.importorskip("onnxruntime.quantization")
    model, quantized = perceptron(tmp_path / "float.onnx", "weights"), tmp_path / "peer.onnx"
    calls = iter([samples(64), None])
    reader = type("Reader", (), {"get_next": lambda self: next(calls)})()
    if form == "dynamic":
        peer.quantize_dynamic(model, quantized, per_channel=True, reduce_range=True)
    elif form == "16-bit":
        types = {"activation_type": peer.QuantType.QUInt16, "weight_type": peer.QuantType.QInt16}
        peer.quantize_static(model, quantized, reader, per_channel=True, **types)
    else:
        options = {
            "per_channel": True,
            "reduce_range": True,
            "activation_type": peer.QuantType.QUInt8,
        }
        peer.quantize_static(model, quantized, reader, peer.QuantFormat[form], **options)
    found = costs(model, quantized, samples(16))
    assert sorted(found) == LAYERS
    assert next(iter(found)) == "fc2"
    assert found["fc0"].accumulated_sqnr_db == pytest.approx(found["fc0"].local_sqnr_db, abs=0.1)
    whole = measured_sqnr(model, quantized, samples(16))
    assert found["fc4"].accumulated_sqnr_db == pytest.approx(whole, abs=0.1)


def edited(path, folder, change) -> Path:
    proto = onnx.load(path)
    change(proto)
    onnx.save(proto, folder / "edited.onnx")
    return folder / "edited.onnx"


def test_a_file_with_other_names_is_refused_clearly(pair, tmp_path):
    def rename(proto):
        for index, node in enumerate(proto.graph.node):
            node.name = f"node{index}"

    with pytest.raises(QtoolError, match=r"no layer to analyse.*fc0, fc1, fc2 and 2 more.*name"):
        qtool.evaluate(pair[0], edited(pair[1], tmp_path, rename), samples(4), layers=True)


def test_another_float_model_is_noticed(pair, tmp_path):
    other = perceptron(tmp_path / "other.onnx", "weights", seed=9)
    analysis, dataset = analysis_of(other, pair[1], samples(4))
    assert "far from the float model's" in analysis.run(dataset).warnings[0]


@pytest.mark.parametrize(
    "maps",
    [
        "[",
        '{"maps": [], "layers": {"fc0": [3, null]}}',
        '{"maps": [{"log_scale": "AAA="}], "layers": {"fc0": [0, null]}}',
        json.dumps(
            {"maps": [{"scale": [0] * WIDTH, "shift": [0] * WIDTH}], "layers": {"fc0": [None, 0]}}
        ),
    ],
    ids=["syntax", "index", "length", "zero"],
)
def test_damaged_channel_maps_are_refused(pair, tmp_path, maps):
    def damage(proto):
        onnx.helper.set_model_props(proto, {"qtool.channel_maps": maps})

    with pytest.raises(QtoolError, match=r"channel maps .* are damaged"):
        analysis_of(pair[0], edited(pair[1], tmp_path, damage), samples(4))
