"""`qtool quantize`."""

from typing import Any

import click

from qtool.api.options import ReportOptions
from qtool.cli.options import PATH, examples, options_from
from qtool.cli.verdict import conclude, json_option
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates
from qtool.quantization.options import PlanOptions, QuantizeOptions

USUAL = ("data", "output", "eval_data", "max_drop", "preset", "labels", "samples", "report")


@click.command(
    epilog=examples(
        "qtool quantize resnet.onnx --data photos/ --preset imagenet -o resnet.int8.onnx",
        "qtool quantize yolo.onnx --data data.yaml --samples 200 --max-drop 1 -o yolo.int8.onnx",
        "qtool quantize bert/ --data calib.csv --eval-data test.csv --max-drop 1 -o bert-int8/",
        "qtool quantize model.onnx --data calib.npz -o model.int8.onnx",
    )
)
@click.argument("model", type=PATH)
@click.option(
    "--data",
    type=PATH,
    help="About 100 typical inputs: images, audio, a table, a text file or an .npz.",
)
@click.option("--calibration", type=PATH, help="A file from `qtool calibrate`, to save that pass.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="The ONNX file to write, or a folder if MODEL is one.",
)
@click.option("--eval-data", type=PATH, help="Held-out samples to measure and gate the result on.")
@options_from(QuantizeOptions, PlanOptions, ReportOptions)
@json_option
@options_from(Gates, EvalOptions, DataOptions)
def command(as_json: bool, **given: Any) -> None:
    """Turn a float model into an int8 one.

    MODEL is an .onnx file or a Hugging Face folder. The reports OUT.report.html and
    OUT.report.json are written beside the output. If a gate fails or the model has collapsed,
    the output is named OUT.rejected.onnx or OUT.rejected instead, and the exit status is 1.
    """
    from qtool.api.quantize import quantize

    conclude(quantize(**given), as_json)
