"""The metric, gate and report options of `eval` and `quantize`, and how both of them end."""

from typing import TYPE_CHECKING

import click

from qtool.cli import console
from qtool.cli import options as shared
from qtool.evaluation.options import ENGINES, POOLINGS, YOLO_HEADS, EvalOptions, Gates

if TYPE_CHECKING:
    from qtool.report.schema import Report

GATE_FAILED = 1

eval_options = shared.grouped(
    "eval_options",
    EvalOptions,
    click.option(
        "--metric",
        multiple=True,
        metavar="NAME",
        help="top1, topK, f1, token_accuracy, perplexity, miou, mae, rmse, spearman, "
        "embedding_cosine, neighbour_recall, map, map50, detection_agreement or module:function. "
        "Repeatable. Default: from the outputs and the labels.",
    ),
    click.option(
        "--eval-samples",
        type=click.IntRange(min=1),
        metavar="N",
        help="Measure on a seeded subset of N samples. Default: all of them.",
    ),
    click.option("--metric-output", metavar="NAME", help="The output that the metrics read."),
    click.option(
        "--pooling",
        type=click.Choice(POOLINGS),
        default=EvalOptions.pooling,
        show_default=True,
        help="How token outputs become one embedding.",
    ),
    click.option(
        "--yolo-head",
        type=click.Choice(YOLO_HEADS),
        help="A detector's output layout. Default: from its shape.",
    ),
    click.option(
        "--score-threshold",
        type=float,
        default=EvalOptions.score_threshold,
        show_default=True,
        metavar="SCORE",
        help="The least score of a detection that counts in detection_agreement.",
    ),
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        default=EvalOptions.engine,
        show_default=True,
        help="Where the quantized model runs. With qtool it also runs in ONNX Runtime, and the "
        "worse result is judged.",
    ),
    shared.backend_option,
    shared.device_option,
    shared.cluster_option,
    shared.threads_option,
    shared.batch_size_option,
    shared.op_library_option,
)

gate_options = shared.grouped(
    "gates",
    Gates,
    click.option(
        "--max-drop",
        multiple=True,
        metavar="[METRIC=]N[%]",
        help="Gate: the metric may worsen by N points (its own units, if it is no percentage), "
        "or by N% of its float value. Repeatable.",
    ),
    click.option(
        "--min-metric",
        multiple=True,
        metavar="NAME=VALUE",
        help="Gate: the quantized model's metric is at least VALUE, as in top1=90%, or at most "
        "VALUE for an error or perplexity. Repeatable.",
    ),
    click.option(
        "--min-sqnr", type=float, metavar="DB", help="Gate: the least SQNR of any float output."
    ),
    click.option(
        "--min-channel-sqnr",
        type=float,
        metavar="DB",
        help="Gate: the least SQNR of any channel of any float output.",
    ),
    click.option(
        "--min-agreement",
        metavar="SHARE",
        help="Gate: the share of answers that stay the same, as 0.99 or 99%. Needs no labels.",
    ),
    click.option(
        "--min-int8-share",
        metavar="SHARE",
        help="Gate: the share of multiply-accumulates run in int8, as 0.9 or 90%.",
    ),
    click.option(
        "--max-size", metavar="SIZE", help="Gate: 12MB, or a share of the float size such as 0.3."
    ),
    click.option(
        "--min-speedup", type=float, metavar="X", help="Gate: float latency over int8 latency."
    ),
    click.option(
        "--baseline",
        type=shared.PATH,
        metavar="REPORT.json",
        help="Gate: lose no more than in this earlier report, on the same data.",
    ),
    click.option(
        "--baseline-tolerance",
        multiple=True,
        metavar="[METRIC=]N[%]",
        help="How much more may be lost; sqnr=DB for SQNR. Default: 0.5 points or 1%, and 3 dB.",
    ),
    click.option(
        "--confidence",
        type=float,
        metavar="LEVEL",
        help="Fail a gate only if its whole interval at this level, such as 0.95, is past it.",
    ),
    click.option(
        "--allow-collapse",
        is_flag=True,
        help="Accept a model that has lost most of its use, which otherwise always fails.",
    ),
)

report_option = click.option(
    "--report",
    "reports",
    type=shared.PATH,
    multiple=True,
    metavar="FILE",
    help="Write a report: .json, .html, .md or .xml (JUnit). Repeatable.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the JSON report in place of the summary."
)


def conclude(report: "Report", as_json: bool) -> None:
    """Print the report, and exit with its verdict."""
    from qtool.report.terminal import Summary
    from qtool.report.write import as_document

    if as_json:
        console.print_json(as_document(report))
    else:
        console.out.print(Summary(report), crop=False)
    if not report.passed:
        click.get_current_context().exit(GATE_FAILED)
