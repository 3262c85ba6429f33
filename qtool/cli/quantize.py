"""`qtool quantize`."""

from pathlib import Path

import click

from qtool.cli.data_options import data_options
from qtool.cli.eval_options import conclude, eval_options, gate_options, json_option, report_option
from qtool.cli.options import PATH, Decorator, examples, grouped
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates
from qtool.quantization.options import CHOICES, PlanOptions, QuantizeOptions


def _choice(name: str, description: str) -> Decorator:
    return click.option(
        "--" + name.replace("_", "-"),
        type=click.Choice(CHOICES[name]),
        default=getattr(QuantizeOptions, name),
        show_default=True,
        help=description,
    )


_quantize_options = grouped(
    "options",
    QuantizeOptions,
    _choice("effort", "high rounds weights against the samples: slower, and closer to float."),
    _choice("target", "cpu is right on any CPU; vnni needs dot-product instructions."),
    _choice("format", "QuantizeLinear and DequantizeLinear around layers, or integer operators."),
    _choice(
        "activations",
        "Calibrated ranges, or one for each call; auto mixes calibrated ones and one for each row.",
    ),
    _choice("method", "How an activation's range is chosen."),
    click.option(
        "--percentile",
        type=float,
        default=QuantizeOptions.percentile,
        show_default=True,
        help="What --method percentile keeps at each end.",
    ),
    click.option(
        "--per-channel/--per-tensor",
        default=True,
        help="A weight scale for each output channel (the default), or one for a layer.",
    ),
    click.option(
        "--bias-correction/--no-bias-correction",
        default=True,
        help="Cancel the constant part of the weights' error. On by default.",
    ),
    click.option(
        "--rescale/--no-rescale",
        default=True,
        help="Even out channels by smoothing and equalisation. On by default.",
    ),
    _choice("input_type", "The type of the inputs that were float32."),
    _choice("output_type", "The type of the outputs that were float32."),
    click.option(
        "--exclude",
        multiple=True,
        metavar="PATTERN",
        help="Keep in float: a node name, a glob or an operator type. Repeatable.",
    ),
    click.option(
        "--include",
        multiple=True,
        metavar="PATTERN",
        help="Quantize only the layers that match. Repeatable; --exclude wins.",
    ),
)

_plan_options = grouped(
    "plan_options",
    PlanOptions,
    click.option(
        "--search/--no-search",
        default=True,
        help="Move layers to a safer treatment until --max-drop and --min-sqnr hold (the "
        "default), or only check them.",
    ),
    click.option(
        "--save-plan", type=PATH, metavar="FILE", help="Write each layer's treatment, for --plan."
    ),
    click.option(
        "--plan",
        type=PATH,
        metavar="FILE",
        help="Replay a saved plan: same treatments, new scales, no search.",
    ),
)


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
@_quantize_options
@_plan_options
@report_option
@json_option
@gate_options
@eval_options
@data_options
def command(
    model: Path,
    data: Path | None,
    calibration: Path | None,
    output: Path,
    eval_data: Path | None,
    options: QuantizeOptions,
    plan_options: PlanOptions,
    reports: tuple[Path, ...],
    as_json: bool,
    gates: Gates,
    eval_options: EvalOptions,
    data_options: DataOptions,
) -> None:
    """Turn a float model into an int8 one.

    Writes OUT.onnx, OUT.report.json and OUT.report.html. If a gate fails or the model has
    collapsed, it goes to OUT.rejected.onnx instead and the exit status is 1.
    """
    from qtool.api.quantize import quantize_with
    from qtool.api.request import QuantizeRequest

    request = QuantizeRequest(
        model=model,
        output=output,
        data=data,
        calibration=calibration,
        eval_data=eval_data,
        reports=reports,
        options=options,
        plan_options=plan_options,
        data_options=data_options,
        eval_options=eval_options,
        gates=gates,
    )
    conclude(quantize_with(request), as_json)
