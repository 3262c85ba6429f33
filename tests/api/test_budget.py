import logging
from importlib import import_module

import numpy as np
import pytest
from click.testing import CliRunner

import qtool
from qtool.api import budget
from qtool.cli.quantize import command
from tests.fragile import labelled, miss_the_fault, perceptron, samples, treatments


def moved(report):
    return {layer.name: layer.after for layer in report.quantization.budget.moved}


@pytest.fixture(autouse=True)
def wrong_prediction(monkeypatch):
    miss_the_fault(monkeypatch)


@pytest.fixture
def fragile(tmp_path):
    return perceptron(tmp_path / "float.onnx", "weights")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def searched(monkeypatch):
    """The rows that any trial or the search's layer analysis may read."""
    rows, original = set(), budget.BudgetSearch._comparison

    def recording(self, dataset):
        comparison = original(self, dataset)
        rows.update(row.tobytes() for batch in dataset.batches(64) for row in batch.feeds["x"])
        return comparison

    monkeypatch.setattr(budget.BudgetSearch, "_comparison", recording)
    return rows


@pytest.mark.parametrize(("fault", "cure"), [("weights", "float"), ("activations", "weight_only")])
def test_a_planted_layer_ranks_first_and_moves_alone(tmp_path, out, caplog, fault, cure):
    model, held_out = perceptron(tmp_path / "float.onnx", fault), samples(64, seed=2)
    default = qtool.quantize(model, out, data=samples(96), allow_collapse=True, search=False)
    ranked = qtool.evaluate(model, out, held_out, layers=True).layers
    assert (ranked[0].name, ranked[0].blame) == ("fc2", fault)
    assert ranked[0].output_sqnr_db < 15 < 30 < ranked[1].output_sqnr_db

    caplog.clear()
    report = qtool.quantize(model, out, data=samples(96), eval_data=held_out, min_sqnr=25)
    assert report.passed
    assert report.quantization.budget.met
    assert moved(report) == {"fc2": cure}
    assert treatments(report) == treatments(default) | {"fc2": cure}
    assert qtool.evaluate(model, out, held_out, min_sqnr=25).passed
    assert not [r for r in caplog.records if r.levelno >= logging.WARNING], "of the discarded model"


def test_nothing_is_searched_when_the_default_holds(tmp_path, out, searched):
    model = perceptron(tmp_path / "float.onnx")
    qtool.quantize(model, tmp_path / "plain.onnx", data=samples(64))
    found = qtool.quantize(model, out, data=samples(64), min_sqnr=20).quantization.budget
    assert (found.met, found.moved, found.samples_searched) == (True, [], 0)
    assert found.samples_reported == 64
    assert not searched
    assert out.read_bytes() == (tmp_path / "plain.onnx").read_bytes()


@pytest.mark.parametrize(
    ("data_labels", "has_eval_data", "counts", "measured_on"),
    [
        (True, True, (60, 80), "held_out"),
        (False, True, (40, 40), "held_out"),
        (True, False, (30, 30), "calibration"),
    ],
)
def test_the_verdict_uses_no_sample_of_the_search(
    fragile, out, searched, monkeypatch, data_labels, has_eval_data, counts, measured_on
):
    judged, compare = [], qtool.api.quantize.compare

    def recording(comparison, *args, **options):
        judged.append(comparison.dataset)
        return compare(comparison, *args, **options)

    monkeypatch.setattr(qtool.api.quantize, "compare", recording)
    data = labelled(fragile, 60, seed=1) if data_labels else samples(60)
    held_out = labelled(fragile, 80) if has_eval_data else None
    report = qtool.quantize(fragile, out, data=data, eval_data=held_out, max_drop=15)
    found = report.quantization.budget
    assert report.passed
    assert moved(report) == {"fc2": "float"}
    assert (found.samples_searched, found.samples_reported) == counts
    assert report.data.measured_on == measured_on
    rows = {row.tobytes() for batch in judged[-1].batches(64) for row in batch.feeds["x"]}
    assert (len(searched), len(rows)) == counts
    assert searched.isdisjoint(rows)


def test_ranges_that_only_held_out_data_breaks_become_dynamic(tmp_path, out):
    model, louder = perceptron(tmp_path / "float.onnx"), {"x": 4 * samples(64, seed=2)["x"]}
    report = qtool.quantize(
        model, out, data=samples(64), eval_data=louder, min_sqnr=22, activations="static"
    )
    assert report.passed
    assert moved(report) == {"fc0": "dynamic"}
    assert report.coverage.int8_mac_fraction == 1


def test_a_budget_out_of_reach_exits_1_with_the_best_found(fragile, out, tmp_path):
    np.savez(tmp_path / "data.npz", **samples(64))
    plan = tmp_path / "plan.json"
    arguments = [fragile, "--data", tmp_path / "data.npz", "-o", out, "--save-plan", plan]
    result = CliRunner().invoke(command, [*map(str, arguments), "--min-sqnr", "80"])
    assert result.exit_code == 1
    assert not out.exists()
    assert not plan.exists()
    best = qtool.evaluate(fragile, tmp_path / "out.rejected.onnx", samples(64, seed=3))
    assert best.outputs["y"].sqnr_db > 28
    assert best.coverage.int8_mac_fraction >= 0.5
    assert '"met": false' in (tmp_path / "out.report.json").read_text()
    assert not list(tmp_path.glob(".*"))


def test_the_search_keeps_the_int8_share_that_is_demanded(fragile, out):
    report = qtool.quantize(fragile, out, data=samples(64), min_sqnr=25, min_int8_share=0.75)
    assert {gate.name: gate.passed for gate in report.gates} == {
        "min-sqnr": False,
        "min-int8-share": True,
        "collapse": False,
    }


def test_without_search_a_budget_is_a_plain_gate(fragile, out, searched):
    report = qtool.quantize(fragile, out, data=samples(64), min_sqnr=25, search=False)
    assert not report.passed
    assert report.quantization.budget is None
    assert not searched


def test_too_few_samples_to_split_are_not_searched(fragile, out, caplog):
    report = qtool.quantize(fragile, out, data=samples(3), min_sqnr=25)
    assert not report.passed
    assert not report.quantization.budget.met
    assert "Nothing was searched" in caplog.text
    assert all(warning in caplog.text for warning in report.warnings)


def test_a_choice_must_hold_with_room_to_spare(fragile, out):
    """The search and the verdict see equal samples here, so one move would just pass both."""
    one_move = qtool.quantize(fragile, out, data=samples(32), exclude="fc2").outputs["y"].sqnr_db
    options = {"data": samples(32), "eval_data": samples(32), "min_sqnr": one_move - 0.1}
    assert len(moved(qtool.quantize(fragile, out, **options))) > 1


def test_a_large_model_is_searched_though_its_plan_has_dropped_the_weights(
    fragile, out, monkeypatch
):
    monkeypatch.setattr(import_module("qtool.api.quantize"), "LARGE_MODEL_BYTES", 0)
    report = qtool.quantize(fragile, out, data=samples(96), min_sqnr=25)
    assert moved(report) == {"fc2": "float"}


def test_with_no_budget_a_check_below_20_db_is_searched_too(fragile, out):
    report = qtool.quantize(fragile, out, data=samples(64), eval_data=samples(40, seed=2))
    found = report.quantization.budget
    assert (report.passed, found.met, moved(report)) == (True, True, {"fc2": "float"})
    assert (found.target, found.samples_reported) == ("the default's aim of 20 dB", 40)
    assert [gate.name for gate in report.gates] == ["collapse"]


def test_with_no_budget_the_held_out_samples_change_no_model(tmp_path, out, searched):
    model, louder = perceptron(tmp_path / "float.onnx"), {"x": 4 * samples(64, seed=2)["x"]}
    options = {"data": samples(64), "activations": "static", "allow_collapse": True}
    qtool.quantize(model, tmp_path / "plain.onnx", **options)
    report = qtool.quantize(model, out, eval_data=louder, **options)
    assert report.outputs["y"].sqnr_db < 20
    assert out.read_bytes() == (tmp_path / "plain.onnx").read_bytes()
    assert searched.isdisjoint(row.tobytes() for row in louder["x"])


def test_a_searched_plan_replays_to_the_same_bytes(fragile, out, tmp_path):
    plan, again = tmp_path / "plan.json", tmp_path / "again.onnx"
    assert moved(qtool.quantize(fragile, out, data=samples(96), min_sqnr=34, save_plan=plan))
    qtool.quantize(fragile, again, data=samples(96), plan=plan)
    assert again.read_bytes() == out.read_bytes()


def test_with_no_budget_static_ranges_never_become_dynamic(tmp_path, out):
    model = perceptron(tmp_path / "float.onnx")
    calibration, louder = qtool.calibrate(model, samples(64)), {"x": 4 * samples(64, seed=2)["x"]}
    report = qtool.quantize(
        model, out, calibration=calibration, data=louder, activations="static", allow_collapse=True
    )
    assert moved(report) == {"fc0": "weight_only"}
