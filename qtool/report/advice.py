"""What to try next, from what a report shows. Commands and options stand between backticks."""

from collections.abc import Iterator

from pydantic import JsonValue

from qtool.evaluation.gates import COLLAPSE
from qtool.evaluation.sanity import guessing
from qtool.report import commands
from qtool.report.schema import Report
from qtool.report.wording import precision

WEAK_SQNR_DB = 15.0
WEAK_CHANNEL_DB = 3.0
LOW_INT8_SHARE = 0.5

_COST_GATES = ("min-int8-share", "max-size", "min-speedup")


def advice(report: Report) -> Iterator[str]:
    made, role = report.quantization, report.data.measured_on
    if report.command == "quantize" and made and not made.calibration:
        gain = "a" if made.has_blocks else "a faster and"
        yield f"Add `--data` with a hundred typical inputs, for {gain} more accurate model."
    failed = {gate.name for gate in report.gates if not gate.passed}
    is_weak = report.lowest_sqnr_db is not None and report.lowest_sqnr_db < WEAK_SQNR_DB
    if mistakes := list(_for_preprocessing(report)):
        yield from mistakes
    elif report.npu and report.npu.faults:
        yield (
            "The file is sound on a CPU, but Qualcomm's library gets it wrong. Try another "
            "`--activation-bits`, or keep the model's unusual operators float with `--exclude`."
        )
    elif report.collapsed or is_weak or failed.difference(_COST_GATES):
        yield from _for_accuracy(report)
    is_mostly_float = report.coverage.int8_mac_fraction < LOW_INT8_SHARE and role != "unmeasured"
    is_wide = made is not None and any(layer.treatment == "static16" for layer in made.layers)
    if (is_mostly_float and not (report.npu or is_wide)) or failed & {"min-int8-share", "max-size"}:
        yield _step("See which layers stayed float, and why", commands.inspect(report))
    if "min-speedup" in failed:
        yield _step("See where the time goes", commands.profile(report))
    if report.npu and report.engine.name != "qnn":
        command = commands.evaluate(report, engine="qnn", eval_samples=8)
        purpose = "Measure it on Qualcomm's simulator or NPU, which needs the extra qnn"
        if report.npu.source == "library":
            purpose = "Measure more samples on Qualcomm's simulator or NPU"
        yield _step(purpose, command or "--engine qnn")
    if role != "held_out":
        flag = "--eval-data" if report.command == "quantize" else "--data"
        yield f"Measure it on samples that calibration has not seen, by giving them as `{flag}`."
    elif report.passed and not report.collapsed and {g.name for g in report.gates} <= {COLLAPSE}:
        yield f"Add a gate, such as `{_suitable_gate(report)}`, to fail on a smaller loss too."


def _for_preprocessing(report: Report) -> Iterator[str]:
    """No choice of layers makes up for wrong data, so this advice replaces the rest."""
    if report.unlike_calibration:
        yield (
            f"The values of {', '.join(report.unlike_calibration)} are unlike the calibration's. "
            "Prepare both data sets as the model was trained, then calibrate and quantize again."
        )
    elif guessing(report, report.data.samples):
        yield (
            "The float model only guesses, so check the preprocessing and the labels. "
            "If the preprocessing was wrong, calibrate and quantize again."
        )


def _for_accuracy(report: Report) -> Iterator[str]:
    made = report.quantization
    options = made.options if made else {}
    if report.judged_in not in (None, report.engine.name) and options.get("target") == "vnni":
        yield _requantize(report, "Make a file that is right on every CPU", target="cpu")
        return
    if made and made.has_blocks:
        yield from _for_blocks(report)
        return
    if report.npu and options.get("activation_bits") == "8":
        yield _requantize(
            report, "Give 16 bits to the tensors that need them", activation_bits="auto"
        )
        return
    if options.get("activations") == "dynamic":
        yield _requantize(report, "Keep samples out of each other's ranges", activations="auto")
    for name, output in report.outputs.items():
        whole, worst = output.sqnr_db or 0, output.worst_channel_sqnr_db
        if worst is not None and worst < WEAK_CHANNEL_DB and whole > WEAK_SQNR_DB:
            yield (
                f"Channel {output.worst_channel} of {name} is lost while the rest is sound. If its "
                "channels differ in range, keep the last operators float with `--exclude`."
            )
    if report.layers:
        costliest = report.layers[0].name
        yield _requantize(report, "Keep the costliest layer float", exclude=[costliest])
    elif not report.npu:
        command = commands.evaluate(report, layers=True)
        yield _step("Find the layers that cost most", command or "--layers")
    if options.get("effort") != "high" and (report.command == "eval" or "data" in report.options):
        yield _requantize(report, "Spend longer on rounding", effort="high")
    if made and made.budget:
        if not made.budget.met:
            yield (
                "Loosen the budget, give the search more samples, or loosen `--min-int8-share` and "
                "`--max-size` if you gave them."
            )
    elif "plan" in report.options or "search" in report.options:
        yield "Leave out `--plan` and `--no-search`, so that a budget can move layers."
    elif report.lowest_sqnr_db is not None:
        goal = max(20, round(report.lowest_sqnr_db) + 3)
        yield _requantize(report, "Spend more time and size on accuracy", min_sqnr=goal)


def _for_blocks(report: Report) -> Iterator[str]:
    if precision(report) == "int4":
        share = min(round(125 * report.models.size_ratio) + 1, 100)
        yield _requantize(report, "Give more layers 8 bits", max_size=f"{share}%")
        yield _requantize(report, "Give all layers 8 bits", weights="int8")
    else:
        yield "Loosen the gates, or keep the costliest layers of the report float with `--exclude`."


def _requantize(report: Report, purpose: str, **changes: JsonValue) -> str:
    if command := commands.quantize_again(report, **changes):
        return _step(purpose, command)
    return f"{purpose}: quantize again with `{commands.as_flags(changes)}`."


def _step(purpose: str, command: str | None) -> str:
    return f"{purpose}: `{command}`"


def _suitable_gate(report: Report) -> str:
    if report.primary_metric == "words_changed":  # the float model's is 0, so it has no percent
        return "--max-drop words_changed=5"
    if report.metrics and not guessing(report, report.data.samples, report.primary_metric):
        return "--max-drop 1%"
    return "--min-agreement 99%" if report.lowest_sqnr_db is None else "--min-sqnr 20"
