"""Plan small models for the NPU, and run them on the CPU and on Qualcomm's simulator."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import qtool
from qtool import qnn
from qtool.evaluation.npu import placement
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise
from qtool.graph.npu.form import npu_form
from qtool.graph.save import save_model
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.npu.planner import NpuPlanner
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.plan import Plan
from qtool.runtime import OrtSession
from tests.engine.models import oracle, sqnr_db
from tests.kernels.backends import STRICT

needs_simulator = pytest.mark.skipif(not (STRICT or qnn.is_usable()), reason="no onnxruntime-qnn")


@dataclass
class Result:
    source: onnx.ModelProto
    path: Path
    data: dict
    plan: Plan

    @property
    def ops(self):
        nodes = onnx.load(self.path).graph.node
        return [node.op_type for node in nodes if "uantizeLinear" not in node.op_type]

    @property
    def placement(self):
        return placement(load_model(self.path).model)

    def outputs(self, on_npu=False):
        """By name: the float model's and the file's, for three samples."""
        session = OrtSession(self.path, on_npu=on_npu)
        if on_npu:
            assert session.nodes_on_cpu() == set()
        calls = [{name: x[n : n + 1] for name, x in self.data.items()} for n in range(3)]
        runs = [oracle(self.source, feeds) for feeds in calls], [*map(session.run, calls)]
        return {
            name: tuple(np.concatenate([call[name] for call in run]) for run in runs)
            for name in session.output_names
        }

    def sqnrs(self, on_npu=False):
        return {name: sqnr_db(*pair) for name, pair in self.outputs(on_npu).items()}


def planned(folder, model, data, bits="auto", **options):
    onnx.save(model, source := folder / "float.onnx")
    calibration = qtool.calibrate(source, data, threads=1)
    options = QuantizeOptions(target="qnn", activation_bits=bits, **options)
    general = PlanningContext(normalise(load_model(source)), calibration, options)
    planner = NpuPlanner(NpuContext.of(general, _shapes(data)))
    plan = planner.plan(planner.decisions(planner.default()))
    path = folder / f"npu{len(list(folder.iterdir()))}.onnx"
    save_model(emit(planner.context, plan), path)
    onnx.checker.check_model(path, full_check=True)
    return Result(model, path, data, plan)


def formed(folder, model, data):
    """The operators of the model's float form for the NPU, which must compute the same."""
    onnx.save(model, source := folder / "float.onnx")
    save_model(npu_form(normalise(load_model(source)), _shapes(data)).model, folder / "form.onnx")
    result = Result(model, folder / "form.onnx", data, Plan())
    for expected, actual in result.outputs().values():
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
    return result.ops


def _shapes(data):
    return {name: (1, *values.shape[1:]) for name, values in data.items()}
