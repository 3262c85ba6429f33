"""`qtool inspect`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import console, options
from qtool.cli.tables import print_table
from qtool.errors import some_of
from qtool.quantization.targets import TARGETS
from qtool.resources import Resources

if TYPE_CHECKING:
    from qtool.api.inspect import Inspection
    from qtool.evaluation.results import NpuPlacement


@click.command(
    epilog=options.examples(
        "qtool inspect model.onnx",
        "qtool inspect exported/",
        "qtool inspect model.int8.onnx --all-layers",
        "qtool inspect model.int8.onnx --target qnn",
    )
)
@click.argument("model", type=options.PATH)
@click.option("--all-layers", is_flag=True, help="List every layer, not only a summary.")
@click.option(
    "--target",
    type=click.Choice(list(TARGETS)),
    help="With qnn, name the nodes that cannot run on Qualcomm's NPU.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@options.options_from(Resources, only="op_libraries")
def command(model: Path, all_layers: bool, target: str | None, as_json: bool, **given: Any) -> None:
    """Show a model's inputs and size, what runs or would run in int8, and how to quantize it."""
    from qtool.api.inspect import inspect
    from qtool.report.wording import plural, size

    found = inspect(model, Resources(**given), target)
    if as_json:
        console.print_json(asdict(found) | {"npu": found.npu and found.npu.model_dump()})
        return
    kind = "quantized" if found.is_quantized else "float"
    parameters = plural(found.parameters, "parameter")
    console.out.print(
        f"{found.path}: {kind}, {size(found.size_bytes)}, {parameters}, opset {found.opset}",
        style="bold",
    )
    print_table(("Input", "Expects"), (), [(port.text, port.layout) for port in found.inputs])
    print_table(("Output",), (), [(port.text,) for port in found.outputs])
    _paragraph("Operators: " + ", ".join(f"{op} {n}" for op, n in found.operators.items()))
    (_print_layers if found.is_quantized else _print_plan)(found, all_layers)
    if found.npu:
        _print_npu(found.npu, found.is_quantized)
    if found.suggestion and found.planned:
        _paragraph(f"Data: {found.suggestion.data} Then run:")
        flag = f" --target {target}" * bool(target)
        console.out.print(f"  {found.suggestion.command}{flag}", style="bold", soft_wrap=True)


def _print_npu(found: "NpuPlacement", is_quantized: bool) -> None:
    from qtool.evaluation.npu import narrowing_sentence
    from qtool.report.wording import npu_sentences

    lead = "" if is_quantized else "After `qtool quantize --target qnn`: "
    _paragraph(lead + " ".join(npu_sentences(found)), "bold yellow" if found.fallbacks else "green")
    _print_reasons("Not on the NPU because", [(x.name, x.reason) for x in found.fallbacks])
    if found.narrowed:
        _paragraph(narrowing_sentence(found), "bold yellow")


def _paragraph(text: str, style: str | None = None) -> None:
    console.out.print(f"\n{text}", style=style)


def _print_reasons(heading: str, layers: Sequence[tuple[str, str]]) -> None:
    names = defaultdict(list)
    for name, reason in layers:
        names[reason].append(name)
    rows = [(reason, some_of(found), str(len(found))) for reason, found in names.items()]
    if rows:
        print_table((heading, "Layers"), ("Count",), rows)


def _print_plan(found: "Inspection", all_layers: bool) -> None:
    from qtool.report.wording import percent, plural

    planned, chosen = found.planned, [layer for layer in found.planned if layer.quantized]
    if not planned:
        _paragraph("The model has no layer with weights, so there is nothing to quantize.")
        return
    share = sum(layer.weights for layer in chosen) / max(sum(p.weights for p in planned), 1)
    _paragraph(
        f"`qtool quantize` would quantize {len(chosen)} of {plural(len(planned), 'layer')}, "
        f"which hold {percent(share)} of the weights.",
        "bold",
    )
    if all_layers:
        rows = [
            (p.name, p.op_type, "int8" if p.quantized else f"float: {p.reason}", f"{p.weights:,}")
            for p in planned
        ]
        print_table(("Layer", "Operator", "Would be"), ("Weights",), rows)
    else:
        _print_reasons("Stays float", [(p.name, p.reason) for p in planned if not p.quantized])


def _print_layers(found: "Inspection", all_layers: bool) -> None:
    from qtool.report.wording import plural

    layers = found.layers
    _paragraph(
        f"Of {plural(len(layers), 'layer')}, ONNX Runtime runs "
        f"{sum(layer.int8_in_onnxruntime for layer in layers)} in integers, and qtool runs "
        f"{sum(layer.int8_in_qtool for layer in layers)}.",
        "bold",
    )
    if all_layers:
        rows = [
            (
                layer.name,
                "int8" if layer.int8_in_qtool else "float",
                f"float: {layer.reason}" if layer.reason else layer.onnxruntime_kernel or "int8",
                f"{layer.saturating_channels} of {layer.channels}" if layer.channels else "",
            )
            for layer in layers
        ]
        print_table(("Layer", "qtool", "ONNX Runtime"), ("Saturating channels",), rows)
    else:
        fallen = [(layer.name, layer.reason) for layer in layers if layer.reason]
        _print_reasons("Float in ONNX Runtime because", fallen)
    for finding in found.portability:
        _paragraph(finding.text, "green" if finding.is_safe else "bold yellow")
