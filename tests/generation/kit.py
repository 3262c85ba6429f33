import json
import shlex
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner

from qtool.cli import main
from qtool.evaluation import latency
from tests.quantization.kit import all_nodes


def qtool(command, status=0):
    words = shlex.split(command)
    threads = [] if words[0] in ("inspect", "merge") else ["--threads", "1"]
    result = CliRunner().invoke(main, [*words, *threads])
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def time_briefly(monkeypatch):
    """Latency takes longer to measure than these models take to quantize."""
    turns = latency.take_turns
    monkeypatch.setattr(latency, "take_turns", lambda entrants, *_: turns(entrants, 0, 1))


def report_of(output):
    return json.loads(Path(f"{output}.report.json").read_text(encoding="utf-8"))


def measured(output):
    return {name: x["quantized"] for name, x in report_of(output)["metrics"].items()}


def treatments(output):
    return {x["name"]: x["treatment"] for x in report_of(output)["quantization"]["layers"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def model_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.onnx*"))


def nodes_of(path, *op_types):
    return [node for node in all_nodes(onnx.load(path).graph) if node.op_type in op_types]


def constants_of(path):
    """Of every branch too."""
    graph = onnx.load(path).graph
    bodies = [x.g for node in all_nodes(graph) for x in node.attribute if x.HasField("g")]
    tensors = (tensor for each in (graph, *bodies) for tensor in each.initializer)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def float_matrices(path):
    """The shapes of those that are as large as a layer's weights."""
    found = constants_of(path).values()
    return [x.shape for x in found if x.dtype == np.float32 and x.size >= 64 * 64]
