"""What to try next, from what a report shows."""

from collections.abc import Iterator

from qtool.report.schema import Report

WEAK_SQNR_DB = 15.0
WEAK_CHANNEL_DB = 3.0
LOW_INT8_SHARE = 0.5

_COST_GATES = ("min-int8-share", "max-size", "min-speedup")


def advice(report: Report) -> Iterator[str]:
    """Commands and options stand between backticks."""
    if report.data.measured_on == "unmeasured":
        return
    failed = {gate.name for gate in report.gates if not gate.passed}
    sqnrs = [o.sqnr_db for o in report.outputs.values() if o.sqnr_db is not None]
    weak = min(sqnrs, default=WEAK_SQNR_DB) < WEAK_SQNR_DB
    if report.collapsed or weak or failed.difference(_COST_GATES):
        yield from _for_accuracy(report)
    if (
        failed & {"min-int8-share", "max-size"}
        or report.coverage.int8_mac_fraction < LOW_INT8_SHARE
    ):
        yield "See which layers stayed float, and why, with `qtool inspect` on the quantized model."
    if "min-speedup" in failed:
        yield "See where the time goes with `qtool bench --profile`."
    if report.data.measured_on == "held_out" and not report.gates and not report.collapsed:
        gate = (
            "--max-drop 1%"
            if report.metrics
            else "--min-sqnr 20"
            if sqnrs
            else "--min-agreement 99%"
        )
        yield f"Add a gate, such as `{gate}`, to fail the build when accuracy is lost."


def _for_accuracy(report: Report) -> Iterator[str]:
    made = report.quantization
    for name, output in report.outputs.items():
        whole, worst = output.sqnr_db, output.worst_channel_sqnr_db
        if (
            whole is not None
            and worst is not None
            and worst < WEAK_CHANNEL_DB
            and whole > WEAK_SQNR_DB
        ):
            yield (
                f"Channel {output.worst_channel} of {name} is lost while the rest is sound. If its "
                "channels differ in range, keep the last operators float with `--exclude`."
            )
    if report.layers:
        yield (
            f"The layer {report.layers[0].name} costs most. "
            "Keep it float with `qtool quantize --exclude`."
        )
    else:
        yield "Find the layers that cost most with `qtool eval --layers`."
    if not made or made.options.get("effort") != "high":
        yield "Spend longer on rounding with `qtool quantize --effort high`."
    if made and made.budget:
        if not made.budget.met:
            yield (
                "Loosen the budget, give the search more samples, or let more of the work leave "
                "int8, as with `--min-int8-share 25%`."
            )
    elif "plan" in report.options or "search" in report.options:
        yield "Leave out `--plan` and `--no-search`, so that a budget can move layers."
    else:
        yield (
            "Give `qtool quantize` a budget, `--max-drop` or `--min-sqnr`: it moves the fewest "
            "layers out of int8 that meet it."
        )
