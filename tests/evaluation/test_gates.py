import json

import numpy as np
import pytest

import qtool
from qtool import QtoolError
from qtool.evaluation.gates import check_gates_without_data, judge, judge_accuracy
from qtool.evaluation.options import Gates
from tests.evaluation.kit import Echo, classifier, noisy, score, with_flips
from tests.report.sample import sample_report


def gate(scores, samples=200, **given):
    result, _collapse = judge_accuracy(Gates(**given), scores, samples)
    return result


def evaluate(echo, **options):
    return qtool.evaluate(echo.float_path, echo.other_path, echo.data, **options)


@pytest.mark.parametrize(
    ("limit", "passed"),
    [
        (2, True),
        (1.99, False),
        ("top1=2", True),
        ("2.23%", True),
        ("2.22%", False),
        ({"accuracy": 1}, False),
    ],
)
def test_a_drop_is_in_points_or_in_percent_of_float(tmp_path, limit, passed):
    assert gate(with_flips(tmp_path, 100, broke=2).scores(), max_drop=limit).passed == passed


def test_a_drop_knows_that_a_lower_error_is_better(tmp_path):
    labels = np.array([0.5, 10.5, 20.5])
    worse = Echo(tmp_path, labels + 1, labels + 1.25, labels).scores()
    better = Echo(tmp_path, labels + 1, labels + 0.5, labels).scores()
    assert gate(worse, max_drop="rmse=0.2").margin == pytest.approx(-0.05)
    assert gate(worse, max_drop="30%").passed
    assert gate(better, max_drop=0).passed


def test_with_confidence_only_a_significant_breach_fails(tmp_path):
    slight = with_flips(tmp_path, 200, broke=4, fixed=1).scores()
    plain, careful = (gate(slight, 200, max_drop=1, confidence=c) for c in (None, 0.95))
    assert (plain.passed, careful.passed, careful.decided) == (False, True, False)
    assert careful.samples_to_decide > 200
    clear = gate(with_flips(tmp_path, 200, broke=30).scores(), max_drop=1, confidence=0.95)
    assert (clear.passed, clear.decided) == (False, True)


@pytest.mark.parametrize(
    ("option", "holds", "fails"),
    [
        ("min_sqnr", 20, 60),
        ("min_channel_sqnr", 20, 60),
        ("min_int8_share", 0.5, "100%"),
        ("max_size", 0.5, "10%"),
        ("max_size", "1 MB", "10KiB"),
        ("min_speedup", 0.001, 100),
    ],
)
def test_each_gate_can_hold_and_fail(option, holds, fails):
    held, failed = (judge(Gates(**{option: x}), sample_report())[0] for x in (holds, fails))
    assert (held.passed, held.margin > 0, failed.passed, failed.margin < 0) == (
        True,
        True,
        False,
        True,
    )


def test_agreement_is_a_fraction_or_a_percentage(tmp_path):
    scores = with_flips(tmp_path, 100, broke=2, fixed=1).scores()
    assert [gate(scores, min_agreement=x).passed for x in (0.97, "97%", "97.1%")] == [
        True,
        True,
        False,
    ]


def test_a_gate_may_name_a_metric_that_is_not_a_default(tmp_path):
    echo = classifier(tmp_path)
    scores = score(echo.comparison(gates={"max_drop": "f1=1"}), echo.run)
    assert list(scores.metrics) == ["top1", "top5", "f1"]


def test_gates_that_cannot_be_computed_are_errors_before_the_run(tmp_path):
    floats, integers, labels = np.eye(3), np.arange(3), np.array([0.5, 1.5, 2.5])
    for arrays, gates, message in (
        ((floats, floats), {"max_drop": 1}, "needs a task metric"),
        ((floats, floats), {"max_drop": "top1=1"}, "needs labels"),
        ((floats, floats, integers), {"max_drop": "tpo1=1"}, "Did you mean 'top1'"),
        ((integers, integers), {"min_sqnr": 1}, "needs an output with floats"),
        ((labels, labels, labels), {"min_agreement": 0.5}, "choose no class"),
    ):
        with pytest.raises(QtoolError, match=message):
            Echo(tmp_path, *arrays).comparison(gates=gates)
    with pytest.raises(QtoolError, match="--min-sqnr cannot be checked without data"):
        check_gates_without_data(Gates(min_sqnr=0, max_size=0.3))


@pytest.mark.parametrize(
    "given",
    [
        {"max_drop": "one"},
        {"max_drop": "nan"},
        {"max_drop": "top1="},
        {"min_sqnr": float("nan")},
        {"min_agreement": 99},
        {"max_size": 12},
        {"max_size": "12 parsecs"},
        {"confidence": 95},
        {"baseline_tolerance": 1},
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(given):
    with pytest.raises(QtoolError, match="--" + next(iter(given)).replace("_", "-")):
        Gates(**given)


def test_a_baseline_compares_drops_and_accepts_retrained_weights(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 4))
    labels = np.concatenate([x[:2].argmin(1), x[2:].argmax(1)])
    after = np.concatenate([x[:-2], -x[-2:]])  # a drop of one point
    echo, baseline = Echo(tmp_path, x, after, labels), tmp_path / "baseline.json"
    first = evaluate(echo, report=baseline)

    def verdicts(float_value, drop, more_sqnr=0, **options):
        old = json.loads(first.model_dump_json())
        old["models"]["float"]["sha256"] = "retrained since"
        old["metrics"]["top1"] |= {"float": float_value, "drop": drop}
        old["outputs"]["out"]["sqnr_db"] += more_sqnr
        baseline.write_text(json.dumps(old))
        return [g.passed for g in evaluate(echo, baseline=baseline, **options).gates[:2]]

    assert verdicts(0.99, 0.006) == [True, True]
    assert verdicts(0.99, 0.004) == [False, True]
    assert verdicts(0.99, 0.01, more_sqnr=4) == [True, False]
    assert verdicts(0.99, 0.004, more_sqnr=4, baseline_tolerance=[1, "sqnr=5"]) == [True, True]

    echo.data["labels"] = np.roll(labels, 1)
    with pytest.raises(QtoolError, match="different data"):
        evaluate(echo, baseline=baseline)


def test_a_lucky_baseline_does_not_fail_a_perfect_model(tmp_path):
    lucky, baseline = with_flips(tmp_path, 200, broke=0, fixed=6), tmp_path / "baseline.json"
    assert evaluate(lucky, report=baseline).metrics["top1"].drop == pytest.approx(-0.03)
    perfect = qtool.evaluate(lucky.float_path, lucky.float_path, lucky.data, baseline=baseline)
    assert perfect.passed
    assert perfect.baseline.metrics["top1"].quantized == pytest.approx(0.93)
    assert not any("got worse" in warning for warning in perfect.warnings)


def test_a_float_model_that_got_worse_than_the_baselines_is_named(tmp_path):
    echo, baseline = with_flips(tmp_path, 200, broke=20), tmp_path / "baseline.json"
    qtool.evaluate(echo.float_path, echo.float_path, echo.data, report=baseline)
    page = tmp_path / "now.md"
    now = qtool.evaluate(
        echo.other_path, echo.other_path, echo.data, baseline=baseline, report=page
    )
    assert any("top1 was 90% in the baseline, and is 80%" in warning for warning in now.warnings)
    assert "| top1 in float | 90.00% | 80.00% |" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("limit", "passed"),
    [("top1=88%", True), ("top1=88.1%", False), ("top1=0.89", False), ("accuracy=88", True)],
)
def test_a_floor_is_a_fraction_or_a_percentage(tmp_path, limit, passed):
    assert evaluate(with_flips(tmp_path, 100, broke=2), min_metric=limit).passed == passed


def test_for_an_error_the_floor_is_a_ceiling(tmp_path):
    labels = np.array([0.5, 10.5, 20.5])
    echo = Echo(tmp_path, labels + 1, labels + 1.25, labels)
    assert [evaluate(echo, min_metric={"mae": x}).passed for x in (1.25, 1.2)] == [True, False]


def test_a_drop_from_a_float_model_that_guesses_is_no_gate(tmp_path):
    echo = classifier(tmp_path)
    echo.data["labels"] = np.roll(echo.data["labels"], 1)
    with pytest.raises(QtoolError, match="--max-drop would mean nothing"):
        evaluate(echo, max_drop=1)
    assert evaluate(echo, min_sqnr=5, allow_collapse=True).passed


@pytest.mark.parametrize("wild", [1, 3])
@pytest.mark.parametrize("limit", [{"min_sqnr": 30}, {"max_drop": "mae=10%"}])
def test_confidence_does_not_excuse_a_few_wild_samples(tmp_path, wild, limit):
    labels = np.random.default_rng(0).normal(0, 10, 500)
    before = noisy(labels, 0.1)
    after = noisy(before, 0.01, seed=2)
    assert gate(Echo(tmp_path, before, after, labels).scores(), confidence=0.95, **limit).passed
    after[:wild] += 12
    scores = Echo(tmp_path, before, after, labels).scores()
    assert scores.collapse_signs == []
    assert not gate(scores, confidence=0.95, **limit).passed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a JSON report"),
        ('{"schema_version": 1}', "not a JSON report"),
        ('{"schema_version": 9}', "version 9"),
    ],
)
def test_a_baseline_must_be_a_report(tmp_path, content, message):
    (tmp_path / "b.json").write_text(content)
    with pytest.raises(QtoolError, match=message):
        classifier(tmp_path).comparison(gates={"baseline": tmp_path / "b.json"})
