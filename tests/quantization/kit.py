"""Quantize a small model, quickly with `planned` or whole with `quantized`, and look at it."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qtool
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise
from qtool.graph.save import save_model
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.planner import Planner
from qtool.quantization.search.limits import Limits
from qtool.report.schema import Report
from tests.engine.models import oracle, sqnr_db

_runs = itertools.count(1)


def normal(*shape, seed=0, std=1.0):
    return std * np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def kernel(*shape, seed=0):
    """Filters, outputs first, that keep a signal's size."""
    return normal(*shape, seed=seed + 100, std=math.prod(shape[1:]) ** -0.5)


def matrix(inputs, outputs, seed=0):
    return kernel(outputs, inputs, seed=seed).T.copy()


def all_nodes(graph):
    for node in graph.node:
        yield node
        for body in (a.g for a in node.attribute if a.HasField("g")):
            yield from all_nodes(body)


@dataclass
class Result:
    source: onnx.ModelProto
    path: Path
    data: dict
    layers: dict
    """Each weighted node's treatment and reason, by name."""
    report: Report | None = None

    @property
    def model(self):
        return onnx.load(self.path)

    @property
    def ops(self):
        return Counter(node.op_type for node in all_nodes(self.model.graph))

    @property
    def constants(self):
        return {t.name: onnx.numpy_helper.to_array(t) for t in self.model.graph.initializer}

    @property
    def treatments(self):
        return [layer.treatment for layer in self.layers.values() if "run time" not in layer.reason]

    @property
    def fused_ops(self):
        """What stock ONNX Runtime really runs."""
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(self.path.with_name("fused.onnx"))
        ort.InferenceSession(self.path, options)
        fused = onnx.load(options.optimized_model_filepath)
        return Counter(node.op_type for node in all_nodes(fused.graph))

    def outputs(self, data=None):
        """(float, stock ONNX Runtime, qtool's engine) for each output."""
        data = data or self.data
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        stock, engine = ort.InferenceSession(self.path, options), qtool.Session(self.path, 1)
        fixed = stock.get_inputs()[0].shape[0]
        count = len(next(iter(data.values())))
        step = fixed if isinstance(fixed, int) else count
        calls = [
            {name: value[start : start + step] for name, value in data.items()}
            for start in range(0, min(count - step + 1, 8 * step), step)
        ]
        source = onnx.ModelProto.FromString(self.source.SerializeToString())
        for node in source.graph.node:
            node.name = ""  # ONNX Runtime refuses repeated names
        runs = [
            [list(oracle(source, feeds).values()) for feeds in calls],
            [stock.run(None, feeds) for feeds in calls],
            [list(engine.run(feeds).values()) for feeds in calls],
        ]
        return [
            tuple(np.concatenate([call[index] for call in run]) for run in runs)
            for index in range(len(self.source.graph.output))
        ]

    def sqnr_db(self, data=None, stock=True):
        """Of the worst output, in the worse of the two runtimes or on the engine alone."""
        figures = []
        for expected, *results in self.outputs(data):
            for actual in results if stock else results[1:]:
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                figures.append(sqnr_db(expected, actual))
        return min(figures)


ALL_INT8 = Limits(float_macs=0)


def planned(folder, model, data, /, limits=None, **options):
    """Only calibrates, plans and emits: there is no verdict, timing or report."""
    source, path = _saved(folder, model)
    samples = options.pop("data", data)
    calibration = None if samples is None else qtool.calibrate(source, samples, threads=1)
    context = PlanningContext(
        normalise(load_model(source)), calibration, QuantizeOptions(**options)
    )
    planner = Planner(context)
    plan = planner.plan(planner.decisions(planner.default(limits)))
    save_model(emit(context, plan), path)
    onnx.checker.check_model(path, full_check=True)
    return Result(model, path, data, {node.name: node for node in plan.nodes()})


def quantized(folder, model, data, /, **options):
    source, path = _saved(folder, model)
    options.setdefault("data", data)
    report = qtool.quantize(source, path, threads=1, **options)
    onnx.checker.check_model(path, full_check=True)
    layers = {layer.name: layer for layer in report.quantization.layers}
    return Result(model, path, data, layers, report)


def _saved(folder, model):
    """The float model's path, and one for the result."""
    run = next(_runs)
    onnx.save(model, source := folder / f"float{run}.onnx")
    return source, folder / f"int8_{run}.onnx"
