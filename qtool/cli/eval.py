"""`qtool eval`."""

from typing import Any

import click

from qtool.api.options import ReportOptions
from qtool.cli.options import PATH, examples, options_from
from qtool.cli.verdict import conclude, json_option
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates, LayerOptions

USUAL = ("data", "max_drop", "min_agreement", "min_sqnr", "preset", "labels", "layers", "report")


@click.command(
    epilog=examples(
        "qtool eval model.onnx model.int8.onnx --data eval.npz --max-drop 1 --report report.html",
        "qtool eval bert/ bert-int8/ --data test.parquet --max-drop 1",
        "qtool eval model.onnx model.int8.onnx --data unlabelled.npz --min-agreement 99%",
    )
)
@click.argument("float_model", metavar="FLOAT", type=PATH)
@click.argument("quantized_model", metavar="QUANTIZED", type=PATH)
@click.option(
    "--data", type=PATH, required=True, help="Samples to compare on, with labels if you have them."
)
@options_from(LayerOptions, ReportOptions)
@json_option
@options_from(Gates, EvalOptions, DataOptions)
def command(as_json: bool, **given: Any) -> None:
    """Compare a quantized model with its float original.

    Measures the task's metrics, how close each output stays, size, latency and the share of the
    work done in int8. Exits with 1 if a gate fails or the model has collapsed.
    """
    from qtool.api.evaluate import evaluate

    conclude(evaluate(**given), as_json)
