"""`qtool quantize`."""

from typing import Any

import click

from qtool.api.options import ReportOptions
from qtool.cli.options import PATH, examples, options_from
from qtool.cli.verdict import conclude, json_option
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates
from qtool.quantization.options import PlanOptions, QuantizeOptions


@click.command(
    epilog=examples(
        "qtool quantize model.onnx --data calib.npz -o model.int8.onnx",
        "qtool quantize model.onnx --data calib.npz --eval-data eval.npz --max-drop 1 -o out.onnx",
        "qtool quantize retrained.onnx --data calib.npz --plan plan.json -o out.onnx",
    )
)
@click.argument("model", type=PATH)
@click.option("--data", type=PATH, help="Typical inputs to calibrate on; a hundred usually do.")
@click.option("--calibration", type=PATH, help="A file from `qtool calibrate`, to save that pass.")
@click.option("-o", "--output", type=PATH, required=True, help="The ONNX file to write.")
@click.option("--eval-data", type=PATH, help="Held-out samples to measure and gate the result on.")
@options_from(QuantizeOptions, PlanOptions, ReportOptions)
@json_option
@options_from(Gates, EvalOptions, DataOptions)
def command(as_json: bool, **given: Any) -> None:
    """Turn a float model into an int8 one.

    Writes OUT.onnx, OUT.report.json and OUT.report.html. If a gate fails or the model has
    collapsed, it goes to OUT.rejected.onnx instead and the exit status is 1.
    """
    from qtool.api.quantize import quantize

    conclude(quantize(**given), as_json)
