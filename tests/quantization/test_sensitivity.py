"""A plan's simulated cost is what the file written from it loses."""

import onnx
import pytest

import qtool
from qtool.data.sources import open_dataset
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise
from qtool.graph.save import save_model
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.planner import make_plan
from qtool.quantization.sensitivity.simulation import Simulation
from qtool.resources import ONE_THREAD
from tests.engine.models import oracle, parse, sqnr_db
from tests.quantization.kit import kernel, matrix, normal

CONV = "(float[N,4,6,6] x) => (float[N,8,4,4] y) { c = Conv (x, W, B)  y = Relu (c) }"
DENSE = "(float[N,5,32] x) => (float[N,5,16] y) { p = MatMul (x, W)  y = Add (p, B) }"
LSTM = """(float[N,5,32] x) => (float[5,1,N,16] y) {
    steps = Transpose <perm = [1, 0, 2]> (x)
    all, last = LSTM <hidden_size = 16> (steps, W, R)
    y = Add (all, last) }"""

CASES = {
    "conv": (CONV, {"W": kernel(8, 4, 3, 3), "B": normal(8)}, (4, 6, 6), {}),
    "static": (DENSE, {"W": matrix(32, 16), "B": normal(16)}, (5, 32), {"activations": "static"}),
    "tensorrt": (DENSE, {"W": matrix(32, 16), "B": normal(16)}, (5, 32), {"target": "tensorrt"}),
    "lstm": (LSTM, {"W": kernel(64, 32)[None], "R": kernel(64, 16)[None]}, (5, 32), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_and_its_file_cost_the_same(tmp_path, case):
    text, weights, shape, options = CASES[case]
    model, data = parse(text, **weights), {"x": normal(8, *shape)}
    onnx.save(model, source := tmp_path / "float.onnx")
    file, calibration = load_model(source), qtool.calibrate(source, data, threads=1)
    context = PlanningContext(normalise(file), calibration, QuantizeOptions(**options))
    plan, dataset = make_plan(context), open_dataset(data, file.inputs, outputs=file.outputs)

    simulation = Simulation(context.model, plan, ONE_THREAD)
    (cost,) = simulation.sensitivities(simulation.tally(dataset))
    assert simulation.local_sqnrs(dataset) == {cost.name: pytest.approx(cost.local_sqnr_db)}

    save_model(emit(context, plan), written := tmp_path / "int8.onnx")
    measured = sqnr_db(oracle(model, data)["y"], oracle(onnx.load(written), data)["y"])
    assert cost.output_sqnr_db == pytest.approx(measured, abs=0.05)
    (recovered,) = qtool.evaluate(source, written, data, layers=True, threads=1).layers
    assert recovered.output_sqnr_db == pytest.approx(measured, abs=0.05)
    assert recovered.accumulated_sqnr_db == pytest.approx(cost.local_sqnr_db, abs=0.05)
