"""`qtool eval`."""

from pathlib import Path

import click

from qtool.cli.data_options import data_options
from qtool.cli.eval_options import conclude, eval_options, gate_options, json_option, report_option
from qtool.cli.options import PATH, examples, grouped
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates, LayerOptions

_layer_options = grouped(
    "layer_options",
    LayerOptions,
    click.option(
        "--layers", is_flag=True, help="Rank the layers by what each costs at the output."
    ),
    click.option(
        "--layer-samples",
        type=click.IntRange(min=1),
        metavar="N",
        help="Samples for --layers. Default: 32, and down to 4 for a large model.",
    ),
)


@click.command(
    epilog=examples(
        "qtool eval model.onnx model.int8.onnx --data eval.npz --max-drop 1 --report report.html",
        "qtool eval model.onnx model.int8.onnx --data unlabelled.npz --min-agreement 99%",
    )
)
@click.argument("float_model", metavar="FLOAT", type=PATH)
@click.argument("quantized_model", metavar="QUANTIZED", type=PATH)
@click.option(
    "--data", type=PATH, required=True, help="Samples to compare on, with labels if you have them."
)
@_layer_options
@report_option
@json_option
@gate_options
@eval_options
@data_options
def command(
    float_model: Path,
    quantized_model: Path,
    data: Path,
    layer_options: LayerOptions,
    reports: tuple[Path, ...],
    as_json: bool,
    gates: Gates,
    eval_options: EvalOptions,
    data_options: DataOptions,
) -> None:
    """Compare a quantized model with its float original.

    Measures the task's metrics, how close each output stays, size, latency and the share of the
    work done in int8. Exits with 1 if a gate fails or the model has collapsed.
    """
    from qtool.api.evaluate import evaluate_with

    report = evaluate_with(
        float_model,
        quantized_model,
        data,
        reports,
        data_options,
        eval_options,
        gates,
        layer_options,
    )
    conclude(report, as_json)
